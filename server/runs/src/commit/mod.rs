//! `CommitRun`, `AbortRun` and `ResolveRun`.

mod conflict;
mod make;
pub(crate) mod select;
mod settle;

use lakerun_tables::{Result, error, fail};

pub(crate) use self::settle::Purpose;
use crate::ledger::Ending;
use crate::limits::check_name;
use crate::model::*;
use crate::{Caller, Grant, Runs};

const MAX_REASON_CHARS: usize = 1024;

impl Runs {
    /// Waits for the outcome. The caller must not drop this half-way, or the reaper has to finish it.
    pub async fn commit(&self, caller: &Caller, id: &str, request: &CommitRequest) -> Result<RunView> {
        self.check_run(caller, &[Grant::Commit], id).await?;
        request.sequence.as_ref().map_or(Ok(()), |sequence| check_name("the sequence's writer", &sequence.writer))?;
        let run = self.ledger.freeze(id, &self.adopt(caller, id, request).await?).await?;
        if run.state == RunState::Committing
            && let Err(error) = self.settle(&run, Purpose::Commit).await
            // Another server may have committed it while this one was making its files.
            && !self.ledger.run(id).await.is_ok_and(|run| run.state == RunState::Committed)
        {
            return Err(error.about(&run.spec.table));
        }
        let view = self.ledger.view(id).await?;
        match view.run.state {
            RunState::Committed if view.run.skipped || view.attempts.iter().any(|attempt| !attempt.counts) => {
                self.sweep_or_warn(id).await;
                Ok(view)
            }
            RunState::Committed => Ok(view),
            _ => Err(view.run.wrong_state()),
        }
    }

    /// Moves the attempts of other runs' receipts into the run, and returns the request with their new names.
    pub async fn adopt(&self, caller: &Caller, id: &str, request: &CommitRequest) -> Result<CommitRequest> {
        if request.receipts.iter().any(|receipt| receipt.run_id != id) {
            self.check_run(caller, &[Grant::Commit], id).await?;
            self.ledger.adopt(id, &request.receipts, &self.limits).await?;
        }
        Ok(CommitRequest {
            receipts: request.receipts.iter().map(|receipt| receipt.within(id)).collect(),
            ..request.clone()
        })
    }

    /// The run, if a commit by this caller would be the one to freeze it.
    pub async fn awaiting_commit(&self, caller: &Caller, id: &str) -> Result<Option<Run>> {
        self.check_run(caller, &[Grant::Commit], id).await?;
        Ok(Some(self.ledger.run(id).await?).filter(|run| run.state == RunState::Open))
    }

    pub async fn abort(&self, caller: &Caller, id: &str, reason: &str) -> Result<RunView> {
        self.check_run(caller, &[Grant::Commit], id).await?;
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
        let view = self.ledger.view(id).await?;
        match view.run.state {
            RunState::Aborted => {
                self.sweep(id).await.map_err(|error| error.about("the run is aborted, but its files remain"))?;
            }
            RunState::Committed => return Err(view.run.wrong_state()),
            _ => fail!(WrongState, "run {id} may still land, so it cannot be aborted; CommitRun settles it"),
        }
        tracing::info!(run_id = id, reason = ?view.run.error, "aborted");
        Ok(view)
    }

    /// The operator's word counts only for what the table's history cannot tell.
    pub async fn resolve(&self, caller: &Caller, id: &str, word: Resolution) -> Result<RunView> {
        self.check_run(caller, &[Grant::Admin], id).await?;
        let run = self.ledger.run(id).await?;
        if run.state != RunState::Committing {
            return Err(run.wrong_state());
        }
        self.settle(&run, Purpose::Look).await.err().ok_or_else(|| {
            error!(WrongState, "the table's history can tell what became of run {id}; commit or abort it")
        })?;
        self.settle(&run, Purpose::Resolve(word)).await?;
        let view = self.ledger.view(id).await?;
        if (view.run.state == RunState::Committed) == (word == Resolution::NotLanded) {
            return Err(view.run.wrong_state());
        }
        tracing::warn!(run_id = id, principal = &*caller.name, ?word, "resolved by an operator");
        Ok(view)
    }
}
