//! Runs the pipes' sources, each on one replica at a time, and carries operators' calls to that replica.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use lakerun_base::ambient::ordered_uuid;
use lakerun_base::{Error, Reason, Result, fail};
use lakerun_ledger::{Pipe, PipeDefinition, PipeState, Producer, SOURCE_PRODUCER};
use lakerun_pipes::{Lease, PipeStatus, Pipes};
use lakerun_runs::{Caller, Grant, Runs};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::config::{Source, SourceConfigs};
use crate::orders::{Answer, Comparison, Order};
use crate::{gauges, kafka, postgres};

const CLAIM_EVERY: Duration = Duration::from_millis(500);
/// After a failure, so that another replica has its turn.
const REST: Duration = Duration::from_secs(2);
const COLLECT_EVERY: Duration = Duration::from_millis(100);
/// How long a call waits for a source that nobody reads. It is more than a lease takes to run out.
const ABSENCE: Duration = Duration::from_secs(20);

/// Clones are the same service.
#[derive(Clone)]
pub struct Sources {
    runs: Arc<Runs>,
    pipes: Pipes,
    configs: Arc<SourceConfigs>,
}

async fn hold(runs: Arc<Runs>, source: Source, pipe: Pipe, producer: Producer, stop: CancellationToken) {
    let name = pipe.definition.name.clone();
    tracing::info!(pipe = name, "took the lease of a source");
    let why: Error = match source {
        Source::Kafka(source) => kafka::consume(runs, source, pipe, producer, stop.clone()).await,
        Source::Postgres(source) => match Lease::new(runs, pipe, producer) {
            Ok(lease) => postgres::mirror(lease, source, stop.clone()).await,
            Err(error) => error,
        },
    };
    if stop.is_cancelled() || matches!(why.reason, Reason::PipeStopped | Reason::PipeHalted | Reason::PipeNotFound) {
        return tracing::info!(pipe = name, %why, "gave up the lease of a source");
    }
    tracing::warn!(pipe = name, error = %why, "a source is no longer read, and will be tried again");
    stop.run_until_cancelled(tokio::time::sleep(REST)).await;
}

impl Sources {
    pub fn new(runs: Arc<Runs>, configs: SourceConfigs) -> Self {
        Self { pipes: Pipes::new(runs.clone()), configs: configs.into(), runs }
    }

    /// Makes these the pipes that belong to the configuration.
    pub async fn configure(&self, pipes: Vec<PipeDefinition>) -> Result<()> {
        let complete = |pipe: PipeDefinition| {
            let key = format!("pipes.{}", pipe.name);
            self.configs.complete(pipe).map_err(|error| error.about(key))
        };
        self.pipes.configure(pipes.into_iter().map(complete).collect::<Result<_>>()?).await
    }

    /// Only a caller who may use sources learns which there are.
    fn complete(&self, caller: &Caller, pipe: PipeDefinition) -> Result<PipeDefinition> {
        if pipe.source.is_some() {
            caller.check_definition(&pipe)?;
        }
        self.configs.complete(pipe)
    }

    pub async fn create_pipe(&self, caller: &Caller, pipe: PipeDefinition) -> Result<PipeStatus> {
        self.pipes.create(caller, self.complete(caller, pipe)?).await
    }

    pub async fn update_pipe(&self, caller: &Caller, pipe: PipeDefinition) -> Result<PipeStatus> {
        self.pipes.update(caller, self.complete(caller, pipe)?).await
    }

    /// Deletes a pipe, and what its source has made for it. Returns a warning if some of that is left.
    pub async fn delete_pipe(&self, caller: &Caller, name: &str) -> Result<Option<String>> {
        let pipe = self.pipes.get(caller, name).await.ok().map(|status| status.pipe.definition);
        self.pipes.delete(caller, name).await?;
        let source = match pipe.as_ref().and_then(|pipe| self.configs.of(pipe)) {
            Some(Source::Postgres(source)) => Some(&**source),
            _ => None,
        };
        postgres::release(self.runs.ledger(), name, source).await
    }

    /// Returns once the replica that runs the source has answered.
    pub async fn order(&self, caller: &Caller, name: &str, order: Order) -> Result<(PipeStatus, Vec<Comparison>)> {
        let pipe = self.pipes.get(caller, name).await?.pipe;
        caller.check_pipe(&[if matches!(order, Order::Recopy(_)) { Grant::Admin } else { Grant::Commit }], name)?;
        if matches!(&order, Order::Recopy(tables) if !tables.is_empty()) {
            // It may replace another writer's table.
            caller.check_everywhere(&[Grant::Admin])?;
        }
        if pipe.definition.source.is_none() {
            fail!(InvalidRequest, "pipe {name} has no source");
        }
        let ledger = self.runs.ledger();
        let id = ordered_uuid().to_string();
        let ends_halt = pipe.state == PipeState::Halted && matches!(&order, Order::Recopy(tables) if tables.is_empty());
        if !ends_halt {
            pipe.check_running()?;
        }
        ledger.place_order(&id, name, &order).await?;
        if ends_halt {
            ledger.steer_pipe(name, PipeState::Running, false).await?;
        }
        let mut last_read = Instant::now();
        loop {
            let answer = ledger.collect_answer::<Answer>(&id).await?;
            let status = self.pipes.get(caller, name).await?;
            if let Some(answer) = answer {
                return Ok((status, answer?));
            }
            status.pipe.check_running()?;
            let holder = status.producers.iter().find(|producer| producer.name == SOURCE_PRODUCER);
            match holder.map(|holder| (holder.connected, holder.progress.error.as_str())) {
                Some((true, "")) => last_read = Instant::now(),
                _ if last_read.elapsed() < ABSENCE => {}
                None | Some((_, "")) => fail!(WrongState, "no server is running the source of pipe {name}"),
                Some((_, failure)) => fail!(WrongState, "the source of pipe {name} is not being read: {failure}"),
            }
            tokio::time::sleep(COLLECT_EVERY).await;
        }
    }

    async fn claim_free(&self, held: &mut HashMap<String, JoinHandle<()>>, stop: &CancellationToken) -> Result<()> {
        held.retain(|_, task| !task.is_finished());
        let ledger = self.runs.ledger();
        for Pipe { definition, state, .. } in ledger.pipes().await? {
            let is_wanted = state == PipeState::Running && self.configs.of(&definition).is_some();
            if is_wanted
                && !held.contains_key(&definition.name)
                && let Some((pipe, producer)) = ledger.claim_source(&definition.name).await?
                && let Some(source) = self.configs.of(&pipe.definition).cloned()
            {
                held.insert(
                    definition.name,
                    tokio::spawn(hold(self.runs.clone(), source, pipe, producer, stop.clone())),
                );
            }
        }
        Ok(())
    }

    /// Runs the sources that no other replica runs, and measures all pipes, until `stop`.
    pub async fn run(self, stop: CancellationToken) {
        tokio::spawn(stop.clone().run_until_cancelled_owned(gauges::observe(self.runs.ledger().clone())));
        let mut held = HashMap::new();
        while !self.configs.0.is_empty() && !stop.is_cancelled() {
            if let Err(error) = self.claim_free(&mut held, &stop).await {
                tracing::warn!(%error, "the pipes' sources were not looked at");
            }
            stop.run_until_cancelled(tokio::time::sleep(CLAIM_EVERY)).await;
        }
        futures::future::join_all(held.into_values()).await;
    }
}
