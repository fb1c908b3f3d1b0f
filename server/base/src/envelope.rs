//! The columns that say what a pipe's event is, and how a source column with one of their names travels.

pub const TABLE: &str = "_table";
pub const POSITION: &str = "_position";
pub const OPERATION: &str = "_op";
pub const TIME: &str = "_time";
pub const KEYS: &str = "_keys";
pub const UNSENT: &str = "_unsent";
pub const PREVIOUS_KEY: &str = "_previous_key";
pub const METADATA: &str = "_metadata";
pub const COLUMN: &str = "_column";
pub const NEW_NAME: &str = "_new_name";
/// The producer's own word that an event is bad.
pub const ERROR: &str = "_error";
const ENVELOPE: [&str; 11] =
    [TABLE, POSITION, OPERATION, TIME, KEYS, UNSENT, PREVIOUS_KEY, METADATA, COLUMN, NEW_NAME, ERROR];
/// A column named with this prefix is the source's column with the rest of the name, which may be the envelope's.
pub const DATA_PREFIX: &str = "_lakerun_data.";

/// Whether a source's column cannot be sent under its own name.
pub fn is_reserved(name: &str) -> bool {
    ENVELOPE.contains(&name) || name.starts_with(DATA_PREFIX)
}

/// The name under which a source's column is sent.
pub fn escaped(name: String) -> String {
    if is_reserved(&name) { format!("{DATA_PREFIX}{name}") } else { name }
}

/// The inverse of [`escaped`].
pub fn unescaped(sent: &str) -> &str {
    sent.strip_prefix(DATA_PREFIX).unwrap_or(sent)
}

/// The source's name for a column of a batch. `None` for the envelope's columns.
pub fn source_name(sent: &str) -> Option<&str> {
    (!ENVELOPE.contains(&sent)).then(|| unescaped(sent))
}
