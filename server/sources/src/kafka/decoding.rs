//! From a record's bytes to a pipe's event, with a schema registry's help.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use lakerun_base::{Error, Result, error, fail};
use lakerun_decoders::avro::{Schema, Types};
use lakerun_decoders::events::{Debezium, Event, Record, Records};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use tokio::runtime::Handle;

use super::source::{KafkaSource, RecordFormat, Tombstones};

const REGISTRY_TIMEOUT: Duration = Duration::from_secs(30);
/// Past this many, schemas are fetched afresh.
const MAX_SCHEMAS: usize = 4096;
const MAX_REFERENCES: usize = 100;
/// The registry's code for an id that it does not have. Any other 404 is of a wrong URL.
const NO_SUCH_SCHEMA: u32 = 40403;

#[derive(Deserialize)]
struct Reference {
    subject: String,
    version: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reply {
    schema: String,
    schema_type: Option<String>,
    references: Vec<Reference>,
    #[serde(rename = "error_code")]
    error_code: u32,
}

struct Registry {
    url: String,
    http: reqwest::Client,
    runtime: Handle,
    /// Or why no record of that id can be read.
    schemas: HashMap<u32, Result<Arc<Schema>, String>>,
}

impl Registry {
    /// `None` if there is no such schema.
    fn get(&self, path: &str) -> Result<Option<Reply>> {
        let failed = |cause: reqwest::Error| {
            error!(Unavailable, "the schema registry failed: {:#}", anyhow!(cause.without_url()))
        };
        self.runtime.block_on(async {
            let response = self.http.get(format!("{}/{path}", self.url)).send().await.map_err(failed)?;
            let status = response.status();
            match response.json::<Reply>().await {
                Ok(reply) if status.is_success() && !reply.schema.is_empty() => Ok(Some(reply)),
                Ok(reply) if reply.error_code == NO_SUCH_SCHEMA => Ok(None),
                _ => fail!(Unavailable, "the schema registry answers {status}, with no schema"),
            }
        })
    }

    /// Adds the texts that a schema refers to, and then its own.
    fn gather(&self, reply: Reply, seen: &mut HashSet<String>, texts: &mut Vec<String>) -> Result<()> {
        for Reference { subject, version } in reply.references {
            let path = format!("subjects/{}/versions/{version}", utf8_percent_encode(&subject, NON_ALPHANUMERIC));
            if seen.len() < MAX_REFERENCES
                && seen.insert(path.clone())
                && let Some(referred) = self.get(&path)?
            {
                self.gather(referred, seen, texts)?;
            }
        }
        texts.push(reply.schema);
        Ok(())
    }

    fn fetch(&self, id: u32) -> Result<anyhow::Result<Schema>> {
        let mut texts = Vec::new();
        match self.get(&format!("schemas/ids/{id}"))? {
            Some(Reply { schema_type: Some(other), .. }) if other != "AVRO" => {
                return Ok(Err(anyhow!("it is {other}")));
            }
            Some(reply) => self.gather(reply, &mut HashSet::new(), &mut texts)?,
            None => {}
        }
        let mut types = Types::default();
        let schemas: anyhow::Result<Vec<_>> = texts.iter().map(|text| types.add(text)).collect();
        Ok(schemas.and_then(|mut schemas| schemas.pop().context("the registry does not have it")))
    }

    /// The record as JSON, and whether it is Debezium's. The outer error is the registry's, and the inner the record's.
    fn read(&mut self, bytes: &[u8]) -> Result<anyhow::Result<(String, bool)>> {
        let [0, a, b, c, d, record @ ..] = bytes else {
            return Ok(Err(anyhow!("it does not start with a schema's id")));
        };
        let id = u32::from_be_bytes([*a, *b, *c, *d]);
        // A registry's ids are signed, and it may not answer for a larger one as it does for a missing schema.
        if i32::try_from(id).is_err() {
            return Ok(Err(anyhow!("it does not start with a schema's id")));
        }
        if !self.schemas.contains_key(&id) {
            let schema = self.fetch(id)?.map(Arc::new).map_err(|why| format!("schema {id}: {why:#}"));
            if self.schemas.len() >= MAX_SCHEMAS {
                self.schemas.clear();
            }
            self.schemas.insert(id, schema);
        }
        let schema = self.schemas[&id].as_ref().map_err(|why| anyhow!("{why}"));
        Ok(schema.and_then(|schema| Ok((schema.to_json(record)?, schema.is_debezium))))
    }
}

fn empties_table(event: &Event) -> bool {
    let empties =
        |operation: &str| ["\"truncate\"", "\"drop_table\""].iter().any(|it| it.eq_ignore_ascii_case(operation));
    event.columns.iter().any(|(name, value)| name == "_op" && empties(value.get()))
}

pub struct Decoder {
    source: Arc<KafkaSource>,
    registry: Option<Registry>,
    debezium: Debezium,
    records: Records,
}

impl Decoder {
    pub fn new(source: Arc<KafkaSource>, runtime: Handle) -> Result<Self> {
        let registry = source.schema_registry.as_ref().map(|url| {
            let http = reqwest::Client::builder().timeout(REGISTRY_TIMEOUT).build().map_err(Error::internal)?;
            Ok::<_, Error>(Registry { url: url.trim_end_matches('/').into(), http, runtime, schemas: HashMap::new() })
        });
        let records = Records::new(source.key_column.clone(), source.tombstones == Tombstones::Delete);
        Ok(Self { registry: registry.transpose()?, debezium: source.debezium()?, records, source })
    }

    /// As JSON or text, and whether it is Debezium's.
    fn text<'a>(&mut self, bytes: &'a [u8], is_avro: bool) -> Result<anyhow::Result<(Cow<'a, str>, bool)>> {
        Ok(match self.registry.as_mut().filter(|_| is_avro) {
            Some(registry) => registry.read(bytes)?.map(|(json, is_debezium)| (json.into(), is_debezium)),
            None => std::str::from_utf8(bytes)
                .context("it is not UTF-8")
                .map(|text| (text.trim_start_matches('\u{feff}').into(), self.source.format == RecordFormat::Debezium)),
        })
    }

    /// `record` has no key or value yet. One that cannot be read becomes a bad event, and `None` changes no table.
    pub fn event(
        &mut self,
        record: Record,
        key: &[u8],
        value: &[u8],
        position: i64,
        partitions: usize,
    ) -> Result<Option<Event>> {
        let key_text = match self.text(key, key.starts_with(&[0]))? {
            Ok((text, _)) => Ok(text),
            // A binary key matters only if it is to be a column.
            Err(_) if self.source.key_column.is_none() => Ok("".into()),
            Err(why) => Err(why.context("its key")),
        };
        let value_text = self.text(value, !value.is_empty())?;
        let table = record.table();
        let read = value_text.and_then(|(value, is_debezium)| match (key_text?, is_debezium) {
            (key, true) => self.debezium.record(&key, &value, position),
            (key, false) => self.records.event(&Record { key: &key, value: &value, ..record }, position),
        });
        let read = read.and_then(|event| match event {
            Some(event) if partitions > 1 && empties_table(&event) => {
                Err(anyhow!("a truncate or a drop has no order among the {partitions} partitions of its topic"))
            }
            event => Ok(event),
        });
        read.or_else(|why| {
            let shown =
                std::str::from_utf8(value).map_or_else(|_| format!("hex:{}", hex::encode(value)), str::to_owned);
            // Debezium's events name their own tables, so a bad one cannot be known to be of a table that is left out.
            let table = if self.source.format == RecordFormat::Json { table } else { String::new() };
            Event::bad(position, table, &why, &shown).map(Some).map_err(Error::internal)
        })
    }
}
