//! A topic's records as the events of one table. The value is the row, and the key names its key columns.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use lakerun_base::envelope::escaped;
use lakerun_base::join_name;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::columns::{Event, Spellings, time_value};
use super::connect::{MAX_SCHEMAS, add_spellings, unwrapped};
use crate::json::entries;

pub struct Record<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: i64,
    pub time_ms: Option<i64>,
    /// JSON, or any other text. Empty if there is none.
    pub key: &'a str,
    /// JSON. Empty in a tombstone.
    pub value: &'a str,
}

impl Record<'_> {
    pub fn table(&self) -> String {
        join_name(["kafka", self.topic])
    }
}

type Columns = Vec<(String, Box<RawValue>)>;

pub struct Records {
    /// Takes a key that is no object.
    key_column: Option<String>,
    deletes_on_tombstones: bool,
    /// By the texts of the key's schema and the value's.
    schemas: HashMap<[String; 2], Arc<Spellings>>,
}

fn owned(object: &RawValue) -> Result<Columns> {
    Ok(entries(object)?.into_iter().map(|(name, value)| (name, value.to_owned())).collect())
}

impl Records {
    pub fn new(key_column: Option<String>, deletes_on_tombstones: bool) -> Self {
        Self { key_column, deletes_on_tombstones, schemas: HashMap::new() }
    }

    fn spellings(&mut self, schemas: [Option<&RawValue>; 2]) -> Result<Arc<Spellings>> {
        let texts = schemas.map(|schema| schema.map_or("null", RawValue::get).to_owned());
        if let Some(known) = self.schemas.get(&texts) {
            return Ok(known.clone());
        }
        let mut spellings = Spellings::new();
        for text in &texts {
            add_spellings(&mut spellings, &serde_json::from_str::<Value>(text)?)?;
        }
        if self.schemas.len() >= MAX_SCHEMAS {
            self.schemas.clear();
        }
        Ok(self.schemas.entry(texts).or_insert(spellings.into()).clone())
    }

    /// With the key's schema, if it has one.
    fn key_columns<'a>(&self, key: &'a str) -> Result<(Columns, Option<&'a RawValue>)> {
        let alone = |value: Box<RawValue>| Vec::from_iter(self.key_column.clone().map(|name| (name, value)));
        if key.is_empty() {
            return Ok((vec![], None));
        } else if !key.starts_with('{') {
            let quoted = key.starts_with('"').then(|| RawValue::from_string(key.into()).ok()).flatten();
            return Ok((alone(quoted.map_or_else(|| to_raw_value(key), Ok)?), None));
        }
        Ok(match unwrapped(key).context("its key")? {
            (Some(payload), schema) if payload.get().starts_with('{') => (owned(payload)?, schema),
            (Some(payload), _) => (alone(payload.to_owned()), None),
            (None, _) => (vec![], None),
        })
    }

    /// `None` for a tombstone that is passed over.
    pub fn event(&mut self, record: &Record, position: i64) -> Result<Option<Event>> {
        let (row, row_schema) = unwrapped(record.value)?;
        if row.is_none() && !self.deletes_on_tombstones {
            return Ok(None);
        }
        let (key, key_schema) = self.key_columns(record.key)?;
        let mut columns = row.map(owned).transpose()?.unwrap_or_default();
        let mut names: Vec<_> = columns.iter().map(|(name, _)| name.to_lowercase()).collect();
        names.sort();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!("the key {:?} appears twice", pair[0]);
        }
        ensure!(row.is_some() || !key.is_empty(), "the tombstone's key is no object, and key_column is not set");
        let key_names = to_raw_value(&Vec::from_iter(key.iter().map(|(name, _)| name)))?;
        for (name, value) in key {
            if names.binary_search(&name.to_lowercase()).is_err() {
                columns.push((name, value));
            }
        }
        // Of the envelope's names, only the operation's keeps its meaning.
        let mut columns: Columns = columns
            .into_iter()
            .map(|(name, value)| (if name == "_op" { name } else { escaped(name) }, value))
            .collect();
        if row.is_none() {
            columns.push(("_op".into(), to_raw_value("delete")?));
        }
        let metadata = json!({"topic": record.topic, "partition": record.partition, "offset": record.offset});
        columns.extend([
            ("_time".into(), time_value(record.time_ms)?),
            ("_keys".into(), key_names),
            ("_metadata".into(), to_raw_value(&metadata)?),
        ]);
        Ok(Some(Event {
            position,
            table: record.table(),
            columns,
            spellings: self.spellings([key_schema, row_schema])?,
        }))
    }
}
