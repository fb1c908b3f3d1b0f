//! The `[sources]` of the configuration.

use std::collections::BTreeMap;
use std::sync::Arc;

use lakerun_base::error::quoted;
use lakerun_base::{Result, fail};
use lakerun_ledger::PipeDefinition;
use serde::Deserialize;

use crate::kafka::{self, KafkaSource};
use crate::postgres::{self, PostgresSource};

#[derive(Clone, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Source {
    Postgres(Arc<PostgresSource>),
    Kafka(Arc<KafkaSource>),
}

/// By name.
#[derive(Clone, Default, Deserialize)]
pub struct SourceConfigs(pub BTreeMap<String, Source>);

impl SourceConfigs {
    pub(crate) fn of(&self, pipe: &PipeDefinition) -> Option<&Source> {
        self.0.get(pipe.source.as_ref()?)
    }

    /// Refuses a pipe that its source could never serve.
    pub fn complete(&self, mut pipe: PipeDefinition) -> Result<PipeDefinition> {
        match (&pipe.source, self.of(&pipe)) {
            (None, _) => {}
            (Some(name), None) => fail!(InvalidRequest, "the configuration has no source {}", quoted(name)),
            (_, Some(Source::Kafka(source))) => source.check_options()?,
            (_, Some(Source::Postgres(_))) => {
                postgres::check_definition(&pipe)?;
                pipe.merges = true;
            }
        }
        Ok(pipe)
    }

    /// Tries each source, and the tables that these pipes would take from it. It changes nothing.
    pub async fn check(&self, pipes: &[PipeDefinition]) -> Vec<(String, Result<String>)> {
        let mut findings = Vec::new();
        for pipe in pipes {
            findings.extend(self.complete(pipe.clone()).err().map(|error| (format!("pipe {}", pipe.name), Err(error))));
        }
        for (name, source) in &self.0 {
            let own: Vec<_> = pipes.iter().filter(|pipe| pipe.source.as_ref() == Some(name)).collect();
            match source {
                Source::Postgres(source) => findings.extend(postgres::check(name, source, &own).await),
                Source::Kafka(source) => findings.push((format!("source {name}"), kafka::check(source.clone()).await)),
            }
        }
        findings
    }
}
