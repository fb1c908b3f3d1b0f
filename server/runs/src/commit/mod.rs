//! `CommitRun` and `AbortRun`.

mod conflict;
pub(crate) mod select;
mod settle;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use lakerun_tables::{Result, error, fail};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

pub(crate) use self::settle::Purpose;
use crate::Runs;
use crate::ledger::Ending;
use crate::limits::check_name;
use crate::model::*;

const MAX_REASON_CHARS: usize = 1024;

/// Makes this server's commits to one table take turns, so that they do not overtake each other.
#[derive(Default)]
pub(crate) struct Queues(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Queues {
    async fn turn(&self, table_key: String) -> OwnedMutexGuard<()> {
        let queue = {
            let mut queues = self.0.lock();
            queues.retain(|_, queue| queue.strong_count() > 0);
            let queue = queues.get(&table_key).and_then(Weak::upgrade).unwrap_or_default();
            queues.insert(table_key, Arc::downgrade(&queue));
            queue
        };
        queue.lock_owned().await
    }
}

impl Runs {
    /// Waits for the outcome. The caller must not drop this half-way, or the reaper has to finish it.
    pub async fn commit(&self, id: &str, request: &CommitRequest) -> Result<RunView> {
        request.sequence.as_ref().map_or(Ok(()), |sequence| check_name("the sequence's writer", &sequence.writer))?;
        let run = self.ledger.freeze(id, request).await?;
        if run.state == RunState::Committing {
            self.settle(&run, Purpose::Commit).await.map_err(|error| error.about(&run.spec.table))?;
        }
        let view = self.get(id).await?;
        match view.run.state {
            RunState::Committed if view.run.skipped || view.attempts.iter().any(|attempt| !attempt.counts) => {
                self.sweep_or_warn(id).await;
                Ok(view)
            }
            RunState::Committed => Ok(view),
            _ => Err(view.run.wrong_state()),
        }
    }

    pub async fn abort(&self, id: &str, reason: &str) -> Result<RunView> {
        let reason = if reason.is_empty() { "aborted by the caller" } else { reason };
        let ending = Ending::Aborted(reason.chars().take(MAX_REASON_CHARS).collect());
        if !self.ledger.end(id, None, &ending).await? {
            // Looking at the table may show that every try is dead.
            let run = self.ledger.run(id).await?;
            if run.state == RunState::Committing {
                let looked = self.settle(&run, Purpose::Look).await;
                looked.map_err(|cause| {
                    error!(WrongState, "run {id} may have landed, so it cannot be aborted: {cause}")
                })?;
                self.ledger.end(id, None, &ending).await?;
            }
        }
        let view = self.get(id).await?;
        match view.run.state {
            RunState::Aborted => {
                self.sweep(id).await.map_err(|error| error.about("the run is aborted, but its files remain"))?
            }
            RunState::Committed => return Err(view.run.wrong_state()),
            _ => fail!(WrongState, "run {id} may still land, so it cannot be aborted; CommitRun settles it"),
        }
        tracing::info!(run = id, reason = ?view.run.error, "aborted");
        Ok(view)
    }
}
