//! Debezium's change events, as Kafka Connect's JSON converter writes them, with or without schemas.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use lakerun_base::envelope::{escaped, unescaped};
use lakerun_base::join_name;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::columns::{Event, Spelling, Spellings, time_value};
use super::connect::{MAX_SCHEMAS, add_spellings, members, unwrapped};
use super::placeholder::Placeholder;
use crate::json::entries;

pub struct Debezium {
    /// From `--column-type`, by `column` or `table.column`.
    declared: Vec<(String, Spelling)>,
    /// By a table and the text of its schema.
    schemas: HashMap<(String, String), Arc<Spellings>>,
    placeholder: Placeholder,
    /// The places in `declared` of the types that no event has needed so far.
    unused: Vec<usize>,
}

/// The column that a name from `--column-type` stands for in `table`, if any.
fn declared_column<'a>(name: &'a str, table: &str) -> Option<&'a str> {
    match name.rsplit_once('.') {
        Some((of, column)) => format!(".{table}").ends_with(&format!(".{of}")).then_some(column),
        None => Some(name),
    }
}

impl Debezium {
    pub fn new(declared: Vec<(String, Spelling)>) -> Self {
        let unused = (0..declared.len()).collect();
        Self { declared, schemas: HashMap::new(), placeholder: Placeholder::default(), unused }
    }

    pub fn with_placeholder(self, placeholder: Placeholder) -> Self {
        Self { placeholder, ..self }
    }

    /// The declared types that no event has needed so far.
    pub fn unused_types(&self) -> impl Iterator<Item = &str> {
        self.unused.iter().map(|at| self.declared[*at].0.as_str())
    }

    fn spellings(&mut self, table: &str, schema: Option<&RawValue>) -> Result<Arc<Spellings>> {
        let key = (table.to_owned(), schema.map_or("null", RawValue::get).to_owned());
        if let Some(known) = self.schemas.get(&key) {
            return Ok(known.clone());
        }
        let own =
            |(name, spelling): &(String, Spelling)| Some((declared_column(name, table)?.into(), spelling.clone()));
        let (mut spellings, schema): (Spellings, Value) =
            (self.declared.iter().filter_map(own).collect(), serde_json::from_str(&key.1)?);
        let row = schema["fields"].as_array().into_iter().flatten().find(|field| field["field"] == "after");
        add_spellings(&mut spellings, row.unwrap_or(&Value::Null))?;
        if self.schemas.len() >= MAX_SCHEMAS {
            self.schemas.clear();
        }
        Ok(self.schemas.entry(key).or_insert(spellings.into()).clone())
    }

    /// `line` is a value, or a key and a value with a tab between. `None` for what changes no table.
    pub fn event(&mut self, line: &str, position: i64) -> Result<Option<Event>> {
        let (key, value) =
            line.split_once('\t').filter(|_| serde_json::from_str::<&RawValue>(line).is_err()).unwrap_or(("", line));
        self.record(key, value, position)
    }

    /// An empty `key` or `value` stands for none.
    pub fn record(&mut self, key: &str, value: &str, position: i64) -> Result<Option<Event>> {
        let (Some(payload), schema) = unwrapped(value)? else { return Ok(None) };
        let has_member = |wanted: &str| entries(payload).is_ok_and(|all| all.iter().any(|(name, _)| name == wanted));
        let payload = members(payload)?;
        let operation: String = match payload.get("op") {
            Some(operation) => serde_json::from_str(operation.get())?,
            // Schema history, a transaction's edge, or a heartbeat.
            None if has_member("ddl") || payload.contains_key("status") || payload.keys().eq(["ts_ms"]) => {
                return Ok(None);
            }
            None => bail!("it has no op, so it is no Debezium change event"),
        };
        let source = payload.get("source").context("it has no source")?;
        let named: Value = serde_json::from_str(source.get())?;
        if named["connector"] == "mongodb" {
            bail!(
                "it is of MongoDB, whose events hold documents and not rows; flatten them with ExtractNewDocumentState"
            );
        }
        let parts =
            ["db", "schema", "table"].iter().filter_map(|part| named[part].as_str()).filter(|part| !part.is_empty());
        let table = join_name(parts);
        let (name, row) = match operation.as_str() {
            "c" | "r" => ("insert", Some("after")),
            "u" => ("update", Some("after")),
            "d" => ("delete", Some("before")),
            "t" => ("truncate", None),
            "m" => return Ok(None),
            other => bail!("its op is {other:?}"),
        };
        let row = row.map(|row| entries(payload.get(row).with_context(|| format!("it has no {row}"))?)).transpose()?;
        let mut columns = Vec::new();
        let mut unsent = Vec::new();
        for (name, value) in row.unwrap_or_default() {
            let is_unsent = self.placeholder.matches(value);
            unsent.extend(is_unsent.then(|| name.clone()));
            columns.push((escaped(name), if is_unsent { RawValue::NULL } else { value }.to_owned()));
        }
        if schema.is_none() {
            let is_sent = |column: &str| columns.iter().any(|(name, _)| unescaped(name) == column);
            self.unused.retain(|at| !declared_column(&self.declared[*at].0, &table).is_some_and(is_sent));
        }
        let keys = unwrapped(key)?.0.map(entries).transpose()?.unwrap_or_default();
        let before = payload.get("before").copied().filter(|_| name == "update").unwrap_or(RawValue::NULL);
        columns.extend([
            ("_op".into(), to_raw_value(name)?),
            ("_time".into(), time_value(named["ts_ms"].as_i64())?),
            ("_keys".into(), to_raw_value(&keys.iter().map(|(name, _)| name).collect::<Vec<_>>())?),
            ("_unsent".into(), to_raw_value(&unsent)?),
            ("_previous_key".into(), before.to_owned()),
            ("_metadata".into(), (*source).to_owned()),
        ]);
        Ok(Some(Event { spellings: self.spellings(&table, schema)?, position, table, columns }))
    }
}
