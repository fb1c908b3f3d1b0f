//! The names of the envelope's columns, and how a source column with such a name travels.

/// The server takes a column named with this prefix for the source's column with the rest of the name.
const DATA_PREFIX: &str = "_lakerun_data.";
const ENVELOPE: [&str; 11] = [
    "_table",
    "_position",
    "_op",
    "_time",
    "_keys",
    "_unsent",
    "_previous_key",
    "_metadata",
    "_column",
    "_new_name",
    "_error",
];

pub fn is_reserved(name: &str) -> bool {
    ENVELOPE.contains(&name) || name.starts_with(DATA_PREFIX)
}

/// The name under which a source's column is sent.
pub fn escaped(name: String) -> String {
    if is_reserved(&name) { format!("{DATA_PREFIX}{name}") } else { name }
}

/// The source's own name for a column that is sent.
pub fn unescaped(name: &str) -> &str {
    name.strip_prefix(DATA_PREFIX).unwrap_or(name)
}

/// A source table's name, as a pipe's mapping reads it.
pub fn table_name<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let quote =
        |part: &str| if part.contains(['.', '`']) { format!("`{}`", part.replace('`', "``")) } else { part.into() };
    parts.into_iter().map(quote).collect::<Vec<String>>().join(".")
}
