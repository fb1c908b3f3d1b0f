//! Runs that are committed together. Each change locks the rows of them all, in the order of their ids.

use lakerun_base::{Result, fail};
use lakerun_model::history::Base;

use super::tries::{Recorded, in_lock_order};
use super::turns::Contender;
use super::{Ledger, rows};
use crate::database::{Session, args};
use crate::records::{CommitRequest, Ending, Frozen, Joint, NewTry, Run, RunState, Spec};

impl Session {
    async fn joint_runs(&mut self, joint_id: &str) -> Result<Vec<String>> {
        let sql = "SELECT run_id FROM joint_runs WHERE joint_id = $1";
        let mut ids = self.all(sql, args![joint_id], |row| rows::column::<String>(row, "run_id")).await?;
        ids.sort();
        Ok(ids)
    }

    async fn lock_joint(&mut self, joint_id: &str) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        for id in self.joint_runs(joint_id).await? {
            runs.push(self.lock_run(&id).await?);
        }
        Ok(runs)
    }

    /// `None` unless all are still bound.
    async fn lock_bound(&mut self, joint_id: &str) -> Result<Option<Vec<Run>>> {
        let runs = self.lock_joint(joint_id).await?;
        let is_bound = |run: &Run| run.bond().is_some_and(|joint| joint.id == joint_id);
        Ok((!runs.is_empty() && runs.iter().all(is_bound)).then_some(runs))
    }

    async fn set_joint(&mut self, run: &Run, joint: Option<Joint>) -> Result<()> {
        self.run("DELETE FROM joint_runs WHERE run_id = $1", args![&run.id]).await?;
        if let Some(joint) = &joint {
            self.run("INSERT INTO joint_runs (run_id, joint_id) VALUES ($1, $2)", args![&run.id, &joint.id]).await?;
        }
        self.save_spec(&run.id, &Spec { joint, ..run.spec.clone() }).await
    }

    async fn release(&mut self, runs: &[Run]) -> Result<()> {
        for run in runs {
            let joint = run.spec.joint.clone().map(|joint| Joint { is_bound: false, ..joint });
            self.save_spec(&run.id, &Spec { joint, ..run.spec.clone() }).await?;
        }
        Ok(())
    }
}

impl Ledger {
    /// Freezes open runs as `joint`, or checks that they were frozen together with the same attempts.
    pub async fn freeze_together(&self, requests: &[(String, CommitRequest)], joint: &Joint) -> Result<()> {
        let mut db = self.transaction().await?;
        let mut opened = Vec::new();
        let mut earlier = Vec::new();
        for index in in_lock_order(requests, |(id, _)| id) {
            let (id, request) = &requests[index];
            let was_open = db.lock_run(id).await?.state == RunState::Open;
            let run = db.freeze(id, request).await.map_err(|error| error.with_run(id))?;
            // A ledger that has gone back has forgotten what a recovered run was frozen with.
            if was_open {
                opened.push(run);
            } else if !run.spec.recovered {
                earlier.push(run);
            }
        }
        if let Some(first) = earlier.first() {
            let members = match &first.spec.joint {
                Some(own) => db.joint_runs(&own.id).await?,
                None => vec![],
            };
            let is_asked = |id: &String| requests.iter().any(|(asked, _)| asked == id);
            let is_repeat = opened.is_empty()
                && members.iter().all(is_asked)
                && earlier.iter().all(|run| members.contains(&run.id));
            // Of runs that are not atomic, one may have been reopened and mended while the others went on.
            let goes_on =
                !joint.is_atomic && earlier.iter().all(|run| run.spec.joint.is_some() && run.bond().is_none());
            if !is_repeat && !goes_on {
                fail!(WrongState, "the commit of run {} has begun already, and not with just these runs", first.id);
            }
        }
        for run in &opened {
            db.set_joint(run, Some(joint.clone())).await?;
        }
        db.commit().await
    }

    /// In the order of their ids.
    pub async fn joint_runs(&self, joint_id: &str) -> Result<Vec<String>> {
        self.session().await?.joint_runs(joint_id).await
    }

    /// Records one try for several tables, each with its own base.
    ///
    /// `left_out` has the other runs, each with the number of tries that it was seen to have. Runs are read one by one, so
    /// a run that another server's try has just taken in can seem to have been left out of it.
    pub async fn record_joint_try(
        &self,
        joint_id: &str,
        tries: &[(Contender<'_>, Option<Base>, NewTry)],
        left_out: &[(&str, usize)],
    ) -> Result<Recorded> {
        let mut db = self.transaction().await?;
        let runs = db.lock_bound(joint_id).await?.unwrap_or_default();
        for (id, known_tries) in left_out {
            if db.tries(id).await?.len() != *known_tries {
                return Ok(Recorded::Outdated { run_id: (*id).into() });
            }
        }
        for (who, base, new) in tries {
            if db.is_anothers_turn(*who).await? {
                return Ok(Recorded::AnothersTurn);
            }
            match runs.iter().find(|run| run.id == new.run.id) {
                Some(run) if db.record_try(run, base.as_ref(), new).await? => {}
                _ => return Ok(Recorded::Outdated { run_id: new.run.id.clone() }),
            }
        }
        db.commit().await.map(|()| Recorded::Yes)
    }

    /// From here on each run goes on alone. Those in `endings` end so, each with the number of its tries, which are all dead.
    pub async fn release_joint(
        &self,
        joint_id: &str,
        endings: &[(&Frozen, usize, Ending)],
    ) -> Result<Vec<Option<Run>>> {
        let mut db = self.transaction().await?;
        let runs = db.lock_joint(joint_id).await?;
        db.release(&runs).await?;
        let mut ended = Vec::new();
        for (seen, dead, ending) in endings {
            ended.push(db.end(&seen.id, Some(seen), *dead, ending).await?);
        }
        db.commit().await.map(|()| ended)
    }

    /// Ends all the runs with no commit, or none of them. `Ledger::end` has the conditions.
    pub async fn end_joint(&self, joint_id: &str, endings: &[(&Frozen, usize, Ending)]) -> Result<Option<Vec<Run>>> {
        let mut db = self.transaction().await?;
        let Some(runs) = db.lock_bound(joint_id).await?.filter(|runs| runs.len() == endings.len()) else {
            return Ok(None);
        };
        db.release(&runs).await?;
        for (seen, dead, ending) in endings {
            if db.end(&seen.id, Some(seen), *dead, ending).await?.is_none() {
                return Ok(None);
            }
        }
        db.commit().await.map(|()| Some(runs))
    }

    /// Opens all the runs again, unless one has made a try.
    pub async fn reopen_joint(&self, joint_id: &str, why: &str) -> Result<()> {
        let mut db = self.transaction().await?;
        for run in db.lock_bound(joint_id).await?.unwrap_or_default() {
            if !db.tries(&run.id).await?.is_empty() {
                return Ok(());
            }
            db.set_joint(&run, None).await?;
            db.reopen(run, why).await?;
        }
        db.commit().await
    }
}
