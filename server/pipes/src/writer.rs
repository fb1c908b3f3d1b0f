//! A connection as the writer of runs, and what becomes of those that it leaves.

use std::sync::Arc;

use lakerun_base::{Error, Reason, Result, error};
use lakerun_ledger::{Pipe, PipeDefinition, Run, RunFilter, RunState};
use lakerun_runs::{Caller, Grant, Runs};
use parking_lot::Mutex;

use crate::lanes::{Lanes, Offset};
use crate::presence::{Fence, Presence};

/// The tables of one producer.
pub const MAX_TABLES: usize = 1000;

/// What a connection's targets share.
pub struct Writer {
    pub runs: Arc<Runs>,
    pub caller: Caller,
    pub definition: Arc<PipeDefinition>,
    /// Of the producer, in commits and as the label of its runs.
    pub name: String,
    pub fence: Fence,
    /// For a source with lanes, where its uncommitted events are from.
    pub(crate) lanes: Option<Mutex<Lanes>>,
}

pub(crate) fn writer_name(pipe: &str, producer: &str) -> String {
    format!("pipe/{pipe}/{producer}")
}

impl Writer {
    pub(crate) fn new(runs: Arc<Runs>, caller: Caller, pipe: &Pipe, presence: &Presence) -> Self {
        let name = writer_name(&pipe.definition.name, &presence.producer().name);
        Self { runs, caller, definition: pipe.definition.clone().into(), name, fence: presence.fence(), lanes: None }
    }

    pub(crate) fn offset_at(&self, position: i64) -> Option<Offset> {
        self.lanes.as_ref()?.lock().at(position).cloned()
    }

    /// Ends a connection that has failed. Returns what to tell its producer.
    pub(crate) async fn leave_after(&self, presence: &Presence, error: Error) -> Error {
        let mut error = fenced_or(self.abort_runs(presence, &error).await, error);
        // The run was aborted under this connection, or another writer was in its way.
        if matches!(error.reason, Reason::Conflict | Reason::WrongState) {
            error = error!(Unavailable, "connect again: {error}");
        }
        presence.note(|progress| {
            progress.error = error.to_string();
            for table in progress.tables.values_mut() {
                table.waiting_events = 0;
            }
        });
        fenced_or(presence.leave().await, error)
    }

    /// The producer's runs in `state` that this caller may end.
    ///
    /// A fenced connection must leave its successor's runs alone, so the fence is checked after they are listed.
    async fn runs_in(&self, state: RunState, presence: &Presence) -> Result<Vec<Run>> {
        let filter = RunFilter {
            table: None,
            state: Some(state),
            pipeline: Some(self.name.clone()),
            before: None,
            page_size: 2 * MAX_TABLES,
        };
        let mut found = self.runs.ledger().list(&filter, None).await?;
        if !found.is_empty() {
            presence.report().await?;
        }
        found.retain(|run| self.caller.has(&[Grant::Commit], &run.spec.place, self.runs.lake()));
        Ok(found)
    }

    /// Aborts the runs of the producer's earlier connection, and settles those that may have landed.
    pub async fn end_earlier_runs(&self, presence: &Presence) -> Result<()> {
        for state in [RunState::Open, RunState::Committing] {
            for run in self.runs_in(state, presence).await? {
                if let Err(refusal) = self.runs.abort(&self.caller, &run.id, "its producer has connected again").await {
                    self.settle(&run.id, refusal).await?;
                }
            }
        }
        Ok(())
    }

    /// For a run whose abort has met this `refusal`.
    async fn settle(&self, id: &str, refusal: Error) -> Result<()> {
        let run = self.runs.ledger().run(id).await?;
        match run.state {
            RunState::Open => Err(refusal),
            RunState::Committing => self.runs.finish_commit(&run).await,
            RunState::Committed | RunState::Aborted => Ok(()),
        }
    }

    /// Aborts this connection's runs. Those that cannot be aborted are left to the next connection.
    pub async fn abort_runs(&self, presence: &Presence, why: &Error) -> Result<()> {
        for state in [RunState::Open, RunState::Committing] {
            for run in self.runs_in(state, presence).await? {
                if let Err(error) = self.runs.abort(&self.caller, &run.id, &why.to_string()).await {
                    tracing::debug!(run_id = run.id, %error, "a run is left to the producer's next connection");
                }
            }
        }
        Ok(())
    }
}

/// A fenced connection is told so, whatever else has gone wrong.
fn fenced_or(outcome: Result<()>, error: Error) -> Error {
    match outcome {
        Err(fenced) if fenced.reason == Reason::Fenced => fenced,
        _ => error,
    }
}
