//! Plain JSON events, whose keys are the source's columns and the envelope's.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use lakerun_base::envelope::escaped;
use lakerun_decoders::events::{Event, Spellings};
use lakerun_decoders::json::entries;
use serde_json::value::RawValue;

use crate::unused::no_effect;

/// The keys that only a schema change reads.
const OF_SCHEMA_CHANGES: [&str; 2] = ["_column", "_new_name"];

#[derive(Default)]
pub struct Plain {
    /// From `--table`.
    table: Option<String>,
    /// From `--source-column`.
    source_columns: Vec<String>,
    no_spellings: Arc<Spellings>,
    /// Whether any line so far has had a `_position`.
    pub has_own_positions: bool,
    has_used_table: bool,
    has_warned_of_key: bool,
}

impl Plain {
    pub fn new(table: Option<String>, source_columns: Vec<String>) -> Self {
        Self { table, source_columns, ..Self::default() }
    }

    fn is_source_column(&self, name: &str) -> bool {
        self.source_columns.iter().any(|own| own == name)
    }

    /// Whether a line that cannot be read has a position, or should have had one.
    pub fn expects_position(&self, line: &str) -> bool {
        self.has_own_positions || (line.contains("\"_position\"") && !self.is_source_column("_position"))
    }

    /// `line_position` is the event's unless it has its own.
    pub fn event(&mut self, line: &str, line_position: i64) -> Result<Event> {
        let mut own_table: Option<Option<String>> = None;
        let mut own_position = None;
        let mut columns = Vec::new();
        for (name, value) in entries(serde_json::from_str::<&RawValue>(line)?)? {
            match name.as_str() {
                _ if self.is_source_column(&name) => columns.push((escaped(name), value.to_owned())),
                "_table" => own_table = Some(serde_json::from_str(value.get()).context("_table is not text")?),
                "_position" => own_position = Some(value.get().parse().context("_position is no integer")?),
                _ => columns.push((name, value.to_owned())),
            }
        }
        self.has_own_positions |= own_position.is_some();
        if self.has_own_positions && own_position.is_none() {
            bail!("it has no _position");
        }
        let mut names: Vec<_> = columns.iter().map(|(name, _)| name).collect();
        names.sort();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!("the key {:?} appears twice", pair[0]);
        }
        self.warn_of_unread_key(&columns);
        self.has_used_table |= own_table.is_none();
        let table = own_table.unwrap_or_else(|| self.table.clone());
        let table = table.context("it has no _table, and there is no --table")?;
        let position = own_position.unwrap_or(line_position);
        Ok(Event { position, table, columns, spellings: self.no_spellings.clone() })
    }

    /// Such a key in a row is most likely the source's own column.
    fn warn_of_unread_key(&mut self, columns: &[(String, Box<RawValue>)]) {
        let value = |key: &str| columns.iter().find(|(name, _)| name == key).map(|(_, value)| value.get());
        let changes_column = || value("_op").is_some_and(|operation| operation.to_lowercase().contains("_column"));
        if !self.has_warned_of_key
            && let Some(key) = OF_SCHEMA_CHANGES.iter().find(|key| value(key).is_some_and(|value| value != "null"))
            && !changes_column()
        {
            eprintln!("warning: {key} is left out, since only a schema change has it; --source-column {key} keeps it");
            self.has_warned_of_key = true;
        }
    }

    /// Call it once the input has ended, if it had events.
    pub fn warn_of_unused_flags(&self) {
        if self.table.is_some() && !self.has_used_table {
            no_effect("--table", "every line has a _table");
        }
    }
}
