//! A `[sources.NAME]` of the type `kafka`.

use std::collections::BTreeMap;

use lakerun_base::error::quoted;
use lakerun_base::{Error, Properties, Result, error, fail};
use lakerun_decoders::events::{Debezium, Placeholder, Spelling};
use regex::Regex;
use serde::Deserialize;

/// The tables' offsets are the truth, and only committed records are read. No setting may say otherwise.
pub const FIXED_PROPERTIES: [(&str, &str); 5] = [
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.partition.eof", "false"),
    ("auto.offset.reset", "error"),
    ("isolation.level", "read_committed"),
];

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RecordFormat {
    #[default]
    Json,
    Debezium,
    /// In a schema registry's framing. Its schema tells whether a record is Debezium's.
    Avro,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tombstones {
    #[default]
    Ignore,
    Delete,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of host:port, or one text with commas")]
pub enum Brokers {
    Joined(String),
    List(Vec<String>),
}

/// Has no `Debug`, since it holds secrets.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KafkaSource {
    pub(super) brokers: Brokers,
    #[serde(default)]
    pub(super) topics: Vec<String>,
    topic_pattern: Option<String>,
    #[serde(default)]
    pub(super) format: RecordFormat,
    pub(super) schema_registry: Option<String>,
    #[serde(default)]
    pub(super) tombstones: Tombstones,
    pub(super) key_column: Option<String>,
    /// As `pipe feed --column-type`, and so is the next.
    #[serde(default)]
    column_types: BTreeMap<String, String>,
    unavailable_value_placeholder: Option<String>,
    /// librdkafka's.
    #[serde(default)]
    pub(super) properties: Properties,
}

pub fn not_built() -> Error {
    error!(InvalidRequest, "this build has no Kafka; use the image or the wheel, or build with --features kafka")
}

impl KafkaSource {
    /// It must match a topic's whole name.
    pub(super) fn pattern(&self) -> Result<Option<Regex>> {
        let compile = |pattern: &String| Regex::new(&format!("^(?:{pattern})$"));
        self.topic_pattern
            .as_ref()
            .map(compile)
            .transpose()
            .map_err(|cause| error!(InvalidRequest, "topic_pattern: {cause}"))
    }

    pub(super) fn debezium(&self) -> Result<Debezium> {
        let declare = |(column, name): (&String, &String)| {
            let unknown = || error!(InvalidRequest, "column_types: {} is no type that Debezium writes", quoted(name));
            Ok((column.clone(), Spelling::named(name).ok_or_else(unknown)?))
        };
        let placeholder = self.unavailable_value_placeholder.as_deref().map(Placeholder::parse).transpose();
        let placeholder =
            placeholder.map_err(|cause| error!(InvalidRequest, "unavailable_value_placeholder: {cause}"))?;
        let declared = self.column_types.iter().map(declare).collect::<Result<_>>()?;
        Ok(Debezium::new(declared).with_placeholder(placeholder.unwrap_or_default()))
    }

    pub(crate) fn check_options(&self) -> Result<()> {
        if !cfg!(feature = "kafka") {
            return Err(not_built());
        } else if self.topics.is_empty() && self.pattern()?.is_none() {
            fail!(InvalidRequest, "a Kafka source needs topics or a topic_pattern");
        } else if (self.format == RecordFormat::Avro) != self.schema_registry.is_some() {
            fail!(InvalidRequest, "the format avro and schema_registry go together");
        } else if let Some((key, _)) = FIXED_PROPERTIES.iter().find(|(key, _)| self.properties.contains_key(*key)) {
            fail!(InvalidRequest, "the property {key} is lakerun's to set");
        }
        self.pattern().and(self.debezium()).map(drop)
    }
}
