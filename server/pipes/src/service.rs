//! The calls that define, inspect and steer pipes, and that connect a producer.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use lakerun_base::error::quoted;
use lakerun_base::{Result, fail};
use lakerun_ledger::{MirrorState, Pipe, PipeDefinition, PipeState, Producer, SOURCE_PRODUCER, check_name};
use lakerun_runs::{Caller, Grant, Runs, SEE};

use crate::definition::{check_pipe_name, complete, warnings_about};
use crate::feed::Feed;
use crate::writer::writer_name;

/// How long a quiesce or a stop waits for the pipe's connections to end.
const WAIT: Duration = Duration::from_secs(600);
const LOOK_EVERY: Duration = Duration::from_millis(100);
const SHOWN_WARNINGS: usize = 100;

pub struct PipeStatus {
    pub pipe: Pipe,
    pub producers: Vec<Producer>,
}

impl PipeStatus {
    /// Those of its definition, then the first of its tables'.
    pub fn warnings(&self) -> Vec<String> {
        let mut halts = Vec::new();
        let mut of_tables = BTreeSet::new();
        for (name, table) in self.producers.iter().flat_map(|producer| &producer.progress.tables) {
            if table.state == Some(MirrorState::Halted) {
                halts.push(format!("table {} has halted: {}", quoted(name), table.error));
            }
            of_tables.extend(table.warnings.iter().map(|warning| format!("table {}: {warning}", quoted(name))));
        }
        let mut warnings = warnings_about(&self.pipe.definition);
        if let Some(source) = self.pipe.definition.source.as_ref().filter(|_| self.pipe.state == PipeState::Running) {
            let holder = self.producers.iter().find(|producer| producer.name == SOURCE_PRODUCER);
            warnings.extend(holder.iter().flat_map(|it| &it.progress.source).flat_map(|it| it.warnings.clone()));
            let failure = holder.filter(|holder| !holder.is_reading()).map(|holder| &holder.progress.error);
            if let Some(failure) = failure.filter(|failure| !failure.is_empty()) {
                warnings.push(format!("the source {} is not being read: {failure}", quoted(source)));
            }
        }
        warnings.extend(halts.into_iter().chain(of_tables).take(SHOWN_WARNINGS));
        warnings
    }
}

/// Clones are the same service.
#[derive(Clone)]
pub struct Pipes {
    runs: Arc<Runs>,
}

impl Pipes {
    pub fn new(runs: Arc<Runs>) -> Self {
        Self { runs }
    }

    /// Fences the producer's earlier connection, and settles what that has left.
    pub async fn open_feed(&self, caller: &Caller, pipe: &str, producer: &str) -> Result<Feed> {
        check_pipe_name(pipe)?;
        check_name("the producer name", producer)?;
        check_name("pipe and producer", &writer_name(pipe, producer))?;
        caller.check_pipe(&[Grant::Write], pipe)?;
        let (pipe, producer) = self.runs.ledger().connect_producer(pipe, producer).await?;
        Feed::open(self.runs.clone(), caller.clone(), pipe, producer).await
    }

    async fn status_of(&self, name: &str) -> Result<PipeStatus> {
        self.runs.ledger().pipe(name).await.map(|(pipe, producers)| PipeStatus { pipe, producers })
    }

    /// Makes these the pipes that belong to the configuration.
    pub async fn configure(&self, definitions: Vec<PipeDefinition>) -> Result<()> {
        let mut completed = Vec::new();
        for definition in definitions {
            let key = format!("pipes.{}", definition.name);
            completed.push(complete(definition).map_err(|error| error.about(key))?);
        }
        self.runs.ledger().configure_pipes(&completed).await
    }

    pub async fn create(&self, caller: &Caller, definition: PipeDefinition) -> Result<PipeStatus> {
        let definition = complete(definition)?;
        caller.check_definition(&definition)?;
        self.runs.ledger().create_pipe(&definition).await?;
        self.status_of(&definition.name).await
    }

    /// Its connections commit what they have and end, so that their producers connect again.
    pub async fn update(&self, caller: &Caller, definition: PipeDefinition) -> Result<PipeStatus> {
        let definition = complete(definition)?;
        caller.check_definition(&definition)?;
        self.runs.ledger().update_pipe(&definition).await?;
        self.status_of(&definition.name).await
    }

    pub async fn delete(&self, caller: &Caller, name: &str) -> Result<()> {
        check_pipe_name(name)?;
        caller.check_pipe(&[Grant::Admin], name)?;
        self.runs.ledger().delete_pipe(name).await
    }

    pub async fn list(&self, caller: &Caller) -> Result<Vec<PipeStatus>> {
        let mut pipes = self.runs.ledger().pipes_in_full().await?;
        pipes.retain(|(pipe, _)| caller.check_pipe(SEE, &pipe.definition.name).is_ok());
        Ok(pipes.into_iter().map(|(pipe, producers)| PipeStatus { pipe, producers }).collect())
    }

    pub async fn get(&self, caller: &Caller, name: &str) -> Result<PipeStatus> {
        check_pipe_name(name)?;
        caller.check_pipe(SEE, name)?;
        self.status_of(name).await
    }

    /// Unless it resumes the pipe, this returns once no producer is connected.
    pub async fn set_state(&self, caller: &Caller, name: &str, state: PipeState, skip: bool) -> Result<PipeStatus> {
        check_pipe_name(name)?;
        caller.check_pipe(&[Grant::Commit], name)?;
        self.runs.ledger().steer_pipe(name, state, skip).await?;
        tracing::info!(pipe = name, principal = &*caller.name, ?state, skip, "steered a pipe");
        let began = tokio::time::Instant::now();
        loop {
            let status = self.status_of(name).await?;
            if status.pipe.state == PipeState::Running || !status.producers.iter().any(|it| it.connected) {
                return Ok(status);
            } else if began.elapsed() > WAIT {
                fail!(Unavailable, "pipe {name} takes no more events, and its last commits are still under way");
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}
