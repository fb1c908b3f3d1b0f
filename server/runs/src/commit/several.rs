//! `CommitRuns`.

use std::collections::HashSet;

use lakerun_base::ambient::random_uuid;
use lakerun_base::{Reason, Result, fail};
use lakerun_ledger::{CommitRequest, Joint, RunState, RunView, check_name};

use super::conflict::judge;
use super::decide::Purpose;
use crate::access::{Caller, Grant};
use crate::service::Runs;

pub const MAX_JOINT_RUNS: usize = 1000;

pub struct Committed {
    /// In the order of the request. Unless the commit `is_atomic`, some may not have landed.
    pub runs: Vec<RunView>,
    pub is_atomic: bool,
}

impl Runs {
    /// Refuses runs that cannot be committed together, and returns whether one commit can carry them all.
    pub async fn check_together(&self, caller: &Caller, ids: &[&str], allow_partial: bool) -> Result<bool> {
        match ids.len() {
            0 => fail!(InvalidRequest, "runs is required"),
            1..=MAX_JOINT_RUNS => {}
            _ => fail!(LimitExceeded, "at most {MAX_JOINT_RUNS} runs are committed together"),
        }
        let mut runs = Vec::new();
        let mut tables = HashSet::new();
        for id in ids {
            self.check_run(caller, &[Grant::Commit], id).await?;
            let run = self.ledger.run(id).await?;
            if run.spec.options.task().is_some() {
                fail!(InvalidRequest, "run {id} maintains its table, and commits alone");
            }
            if !tables.insert(run.spec.place.key()) {
                fail!(InvalidRequest, "{} has two of the runs; send its rows as streams of one", run.spec.table);
            }
            runs.push(run);
        }
        let tables: Vec<_> = runs.iter().map(|run| (&run.spec.place, run.spec.format, run.base().is_some())).collect();
        match self.lake().why_not_atomic(&tables).await? {
            Some(why) if !allow_partial => {
                fail!(
                    UnsupportedTable,
                    "the runs cannot land at once: {why}; use one ledger catalog, or set allow_partial"
                )
            }
            why => Ok(why.is_none()),
        }
    }

    /// Refuses an open run whose commit would be refused now, as far as that shows without writing a file.
    pub async fn check_commit(&self, caller: &Caller, id: &str, request: &CommitRequest) -> Result<RunView> {
        self.check_run(caller, &[Grant::Commit], id).await?;
        let staged = self.staged_files(id, Some(request)).await?;
        let head = self.head_for(&staged.run).await?;
        let verdict = judge(&staged.run, &staged.layout, &staged.files, head.as_deref()).await;
        verdict.map_err(|error| error.about_table(staged.run.spec.table.as_str()).with_run(id))?;
        self.ledger.view(id).await
    }

    /// As [`Self::commit`], for runs on several tables.
    pub async fn commit_runs(
        &self,
        caller: &Caller,
        requests: &[(String, CommitRequest)],
        allow_partial: bool,
    ) -> Result<Committed> {
        let ids: Vec<_> = requests.iter().map(|(id, _)| id.as_str()).collect();
        let is_atomic = self.check_together(caller, &ids, allow_partial).await?;
        if let [(id, request)] = requests {
            return Ok(Committed { runs: vec![self.commit(caller, id, request).await?], is_atomic });
        }
        self.freeze_runs(caller, requests, &Joint { id: random_uuid().to_string(), is_atomic, is_bound: true }).await?;
        let mut failure = None;
        for id in &ids {
            let run = self.ledger.run(id).await?;
            // The first call settles all the runs that are bound.
            if run.state == RunState::Committing
                && (failure.is_none() || (run.bond().is_none() && run.error.is_empty()))
            {
                failure = failure.or(self.settle(&run, Purpose::Commit).await.err());
            }
        }
        let mut runs = Vec::new();
        for id in ids {
            let view = self.ledger.view(id).await?;
            self.sweep_after_commit(&view).await;
            runs.push(view);
        }
        let is_committed = |view: &&RunView| view.run.state == RunState::Committed;
        match runs.iter().find(|view| !is_committed(view)) {
            Some(view) if is_atomic || !runs.iter().any(|view| is_committed(&view)) => {
                Err(failure.unwrap_or(view.run.wrong_state()))
            }
            _ => Ok(Committed { runs, is_atomic }),
        }
    }

    async fn freeze_runs(&self, caller: &Caller, requests: &[(String, CommitRequest)], joint: &Joint) -> Result<()> {
        let freeze = || async {
            let mut adopted = Vec::new();
            for (id, request) in requests {
                request
                    .sequence
                    .as_ref()
                    .map_or(Ok(()), |sequence| check_name("the sequence's writer", &sequence.writer))?;
                adopted.push((id.clone(), self.adopt(caller, id, request).await?));
            }
            self.ledger.freeze_together(&adopted, joint).await
        };
        match freeze().await {
            // A ledger that has gone back may lack the seals, or think that a lease has run out.
            Err(refusal) if matches!(refusal.reason, Reason::IncompleteRun | Reason::WrongState) => {
                let mut has_recovered = false;
                for (id, _) in requests {
                    let run = self.ledger.run(id).await?;
                    has_recovered |= run.state == RunState::Open && self.recover(&run).await?;
                }
                if has_recovered { freeze().await } else { Err(refusal) }
            }
            frozen => frozen,
        }
    }
}
