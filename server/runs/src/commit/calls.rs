//! `CommitRun`, `AbortRun` and `ResolveRun`.

use std::collections::BTreeSet;

use futures::future::BoxFuture;
use lakerun_base::{Error, Reason, Result, error, fail};
use lakerun_ledger::{CommitRequest, Ending, Mode, Receipt, Run, RunOptions, RunState, RunView, check_name};
use lakerun_tables::alter::Alteration;

use super::decide::Purpose;
use crate::access::{Caller, Grant};
use crate::lookup::{ADOPTED, Finding};
use crate::request::{NewRun, Resolution};
use crate::service::Runs;

const MAX_REASON_CHARS: usize = 1024;
/// The pipeline of a version that only settles another run.
pub const OUTDATES: &str = "settles an abandoned statement";

/// For the failure of a step that may have taken effect, or still may, in a call that takes effect each time that it
/// is made. Callers and proxies repeat a call that fails for one of these reasons.
pub fn may_have_landed(error: Error) -> Error {
    match error.reason {
        Reason::Unavailable | Reason::StorageFull | Reason::Internal => {
            error!(OutcomeUnknown, "the change may have landed, or still may, so do not just repeat it: {error}")
        }
        _ => error,
    }
}

impl Runs {
    /// Waits for the outcome. The caller must not drop this half-way, or the reaper has to finish it.
    pub async fn commit(&self, caller: &Caller, id: &str, request: &CommitRequest) -> Result<RunView> {
        self.check_run(caller, &[Grant::Commit], id).await?;
        request.sequence.as_ref().map_or(Ok(()), |sequence| check_name("the sequence's writer", &sequence.writer))?;
        let run = match async { self.ledger.freeze(id, &self.adopt(caller, id, request).await?).await }.await {
            // A ledger that has gone back may lack the seals, or think that the lease has run out.
            Err(refusal) if matches!(refusal.reason, Reason::IncompleteRun | Reason::WrongState) => {
                let run = self.ledger.run(id).await?;
                if run.state != RunState::Open || !self.recover(&run).await? {
                    return Err(refusal);
                }
                self.ledger.run(id).await?
            }
            frozen => frozen?,
        };
        if run.state == RunState::Committing
            && let Err(error) = self.settle(&run, Purpose::Commit).await
            // Another server may have committed it while this one was making its files.
            && !self.ledger.run(id).await.is_ok_and(|run| run.state == RunState::Committed)
        {
            return Err(error.about_table(run.spec.table.as_str()));
        }
        let view = self.ledger.view(id).await?;
        self.sweep_after_commit(&view).await;
        if view.run.state == RunState::Committed { Ok(view) } else { Err(view.run.wrong_state()) }
    }

    /// Deletes the files of the attempts that a committed run has not published.
    pub(super) async fn sweep_after_commit(&self, RunView { run, attempts, .. }: &RunView) {
        if run.state == RunState::Committed && (run.skipped || attempts.iter().any(|attempt| !attempt.counts)) {
            self.sweep_or_warn(&run.id).await;
        }
    }

    /// Takes a committing run to its end, for a caller that has begun its commit earlier.
    /// It is no error if the commit loses a conflict, or if someone else ends the run first.
    pub async fn finish_commit(&self, run: &Run) -> Result<()> {
        match self.settle(run, Purpose::Commit).await {
            Err(error) if matches!(error.reason, Reason::Conflict | Reason::WrongState) => Ok(()),
            finished => finished,
        }
    }

    /// Makes a version that changes nothing, after which no earlier try can land. That settles a run whose try has
    /// got lost, and whose files cannot be written again.
    pub(super) fn outdate_tries<'a>(&'a self, run: &'a Run) -> BoxFuture<'a, Result<()>> {
        let options = RunOptions {
            mode: Mode::Append,
            alterations: vec![Alteration::Fit { columns: vec![], widens: false }],
            pipeline: Some(OUTDATES.into()),
            branch: run.spec.options.branch.clone(),
            needs_existing_table: true,
            ..RunOptions::default()
        };
        let request = NewRun { table: run.spec.table.clone(), format: None, options, schema: None, lease_seconds: 60 };
        Box::pin(async move {
            let server = Caller::anyone();
            let empty = self.begin(&server, request).await?.run;
            self.commit(&server, &empty.id, &CommitRequest::default()).await.map(drop)
        })
    }

    /// Moves the attempts of other runs' receipts into the run, and returns the request with their new names.
    pub async fn adopt(&self, caller: &Caller, id: &str, request: &CommitRequest) -> Result<CommitRequest> {
        if request.receipts.iter().any(|receipt| receipt.run_id != id) {
            self.check_run(caller, &[Grant::Commit], id).await?;
            self.end_landed_donors(id, &request.receipts).await?;
            self.ledger.adopt(id, &request.receipts, &self.limits).await?;
        }
        Ok(CommitRequest {
            receipts: request.receipts.iter().map(|receipt| receipt.within(id)).collect(),
            ..request.clone()
        })
    }

    /// Files that are in the table already must not be adopted into it again.
    async fn end_landed_donors(&self, id: &str, receipts: &[Receipt]) -> Result<()> {
        let run = self.ledger.run(id).await?;
        if run.state != RunState::Open {
            return Ok(());
        }
        let ids: BTreeSet<_> = receipts.iter().map(|receipt| &receipt.run_id).filter(|other| **other != id).collect();
        let mut donors = self.ledger.unfinished(Some(run.spec.place.key())).await?;
        donors.retain(|donor| donor.state == RunState::Open && ids.contains(&donor.id));
        let Some(head) = self.head_for(&run).await? else { return Ok(()) };
        for donor in donors {
            let ending = match self.look_up(&donor, &[], &*head).await? {
                Finding::Landed(landed) => landed,
                Finding::Adopted => Ending::Aborted(ADOPTED.into()),
                Finding::Absent | Finding::Inconclusive => continue,
            };
            self.end(&donor.id, None, 0, &ending).await?;
        }
        Ok(())
    }

    /// The run, if a commit by this caller would be the one to freeze it.
    pub async fn awaiting_commit(&self, caller: &Caller, id: &str) -> Result<Option<Run>> {
        self.check_run(caller, &[Grant::Commit], id).await?;
        let run = self.ledger.run(id).await?;
        let awaits = run.state == RunState::Open && !self.recover(&run).await?;
        Ok(awaits.then_some(run))
    }

    pub async fn abort(&self, caller: &Caller, id: &str, reason: &str) -> Result<RunView> {
        self.check_run(caller, &[Grant::Commit], id).await?;
        let reason = if reason.is_empty() { "aborted by the caller" } else { reason };
        let ending = Ending::Aborted(reason.chars().take(MAX_REASON_CHARS).collect());
        if !self.abort_unless_landed(id, &ending).await? {
            // Looking at the table may show that every try is dead.
            let run = self.ledger.run(id).await?;
            if run.state == RunState::Committing {
                let looked = self.settle(&run, Purpose::Inspect).await;
                looked.map_err(|cause| {
                    error!(WrongState, "run {id} may have landed, so it cannot be aborted: {cause}")
                })?;
                self.abort_unless_landed(id, &ending).await?;
            }
        }
        if self.ledger.run(id).await?.state == RunState::Aborted {
            self.sweep(id).await.map_err(|error| error.about("the run is aborted, but its files remain"))?;
        }
        let view = self.ledger.view(id).await?;
        match view.run.state {
            RunState::Aborted => {}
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
        self.settle(&run, Purpose::Inspect).await.err().ok_or_else(|| {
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
