//! Freezing a run, recording its tries, and ending it.

use lakerun_base::Result;
use lakerun_model::history::Base;
use lakerun_tables::merge::Counts;

use super::turns::Contender;
use super::{Ledger, rows};
use crate::database::{Session, args};
use crate::records::{
    Attempt, CommitRequest, Ending, Frozen, NewTry, Run, RunState, Spec, StoredName, Totals, TryRecord,
};
use crate::selection;

/// How long a commit has before any server's reaper may take it up.
const SETTLE_AFTER_MS: i64 = 5_000;
/// How long after a run ends its files are swept again, for stragglers.
const SWEEP_AFTER_MS: i64 = 60_000;

#[must_use]
#[derive(Debug, PartialEq)]
pub enum Recorded {
    Yes,
    /// This run is no longer as it was seen, or has a try that the caller has not looked for.
    Outdated {
        run_id: String,
    },
    /// Another replica has the turn at the table.
    AnothersTurn,
}

/// The indices of `items` by their runs' ids. Transactions that lock several runs in this order cannot deadlock.
pub(super) fn in_lock_order<T>(items: &[T], id_of: impl Fn(&T) -> &str) -> Vec<usize> {
    let mut indices: Vec<_> = (0..items.len()).collect();
    indices.sort_by_key(|index| id_of(&items[*index]));
    indices
}

impl Session {
    pub(super) async fn freeze(&mut self, id: &str, request: &CommitRequest) -> Result<Run> {
        let mut run = self.lock_run(id).await?;
        let attempts = self.attempts(id).await?;
        match run.state {
            RunState::Committed => {
                // The ledger does not know what a recovered run was frozen with.
                if !run.spec.recovered {
                    selection::check_repeats(&run, &attempts, request)?;
                }
                return Ok(run);
            }
            RunState::Committing => selection::check_repeats(&run, &attempts, request)?,
            RunState::Open | RunState::Aborted => {
                run.check_open()?;
                run.totals = self.choose(id, &attempts, &selection::choose(&run, &attempts, request)?).await?;
                run.state = RunState::Committing;
                run.sequence = request.sequence.clone();
            }
        }
        let sql =
            "UPDATE runs SET state = 'committing', error = '', sequence = $2, due_ms = {now} + $3, row_count = $4,
                   file_count = $5, byte_count = $6, frozen_ms = CASE state WHEN 'open' THEN {now} ELSE frozen_ms END
                   WHERE id = $1";
        let sequence = serde_json::to_string(&run.sequence)?;
        let Totals { rows, files, bytes } = run.totals;
        self.run(sql, args![id, sequence, SETTLE_AFTER_MS, rows, files, bytes]).await?;
        Ok(run)
    }

    /// For a frozen run that is locked, and has made no try.
    pub(super) async fn reopen(&mut self, mut run: Run, why: &str) -> Result<()> {
        let id = &run.id.clone();
        let attempts = self.attempts(id).await?;
        run.totals = self.choose(id, &attempts, &selection::latest_sealed(&attempts)).await?;
        run.error = why.into();
        self.run("UPDATE runs SET reopenings = reopenings + 1 WHERE id = $1", args![id]).await?;
        self.save_open_run(&run).await?;
        Ok(())
    }

    /// False if the run, which is locked, is no longer as it was seen, or has a try of that number.
    pub(super) async fn record_try(&mut self, run: &Run, base: Option<&Base>, new: &NewTry) -> Result<bool> {
        let sql = "INSERT INTO tries (run_id, number, state, base, files) VALUES ($1, $2, 'live', $3, $4) ON CONFLICT DO NOTHING";
        let values = args![&run.id, new.number, serde_json::to_string(&base)?, serde_json::to_string(&new.files)?];
        Ok(new.run.is(run) && self.run(sql, values).await? == 1)
    }

    pub(super) async fn tries(&mut self, id: &str) -> Result<Vec<TryRecord>> {
        self.all("SELECT * FROM tries WHERE run_id = $1 ORDER BY number", args![id], rows::try_record).await
    }

    pub(super) async fn finish(
        &mut self,
        id: &str,
        state: RunState,
        version: Option<i64>,
        skipped: bool,
        why: &str,
    ) -> Result<()> {
        let sql = "UPDATE runs SET state = $2, version = $3, skipped = $4, error = $5, finished_ms = {now}, due_ms = {now} + $6,
                   live_key = CASE $2 WHEN 'aborted' THEN NULL ELSE live_key END WHERE id = $1";
        self.run(sql, args![id, state.name(), version, skipped, why, SWEEP_AFTER_MS]).await.map(drop)
    }

    /// Notes which of `tries` has landed, or that none of them explains the commit.
    async fn credit(&mut self, run: &Run, tries: &[TryRecord], mark: Option<&String>) -> Result<()> {
        let id = &run.id;
        if let Some(landed) = mark.and_then(|mark| tries.iter().find(|made| made.has_mark(id, mark))) {
            // At most one try of a run lands.
            let sql = "UPDATE tries SET state = CASE number WHEN $2 THEN 'landed' ELSE 'dead' END WHERE run_id = $1";
            self.run(sql, args![id, landed.number]).await?;
        } else if mark.is_some() || !tries.iter().any(TryRecord::is_live) {
            tracing::warn!(run_id = id, "the table has a commit of this run that the ledger did not know");
            self.save_spec(id, &Spec { recovered: true, ..run.spec.clone() }).await?;
        }
        Ok(())
    }

    pub(super) async fn end(
        &mut self,
        id: &str,
        seen: Option<&Frozen>,
        dead: usize,
        ending: &Ending,
    ) -> Result<Option<Run>> {
        let run = self.lock_run(id).await?;
        let is_out_of_date = match ending {
            Ending::Landed { .. } => run.state == RunState::Committed,
            _ => run.has_ended() || run.bond().is_some() || seen.is_some_and(|seen| !seen.is(&run)),
        };
        if is_out_of_date {
            return Ok(None);
        }
        let tries = self.tries(id).await?;
        let (state, version, why) = match ending {
            Ending::Landed { version, mark } => {
                self.credit(&run, &tries, mark.as_ref()).await?;
                (RunState::Committed, *version, "")
            }
            _ if tries.len() != dead || tries.iter().any(TryRecord::is_live) => return Ok(None),
            Ending::Unchanged | Ending::Skipped => (RunState::Committed, None, ""),
            Ending::Aborted(why) => (RunState::Aborted, None, why.as_str()),
            Ending::Expired if !run.has_expired() => return Ok(None),
            Ending::Expired if run.now_ms >= run.deadline_ms => {
                (RunState::Aborted, None, "it reached its greatest age")
            }
            Ending::Expired => (RunState::Aborted, None, "its lease expired"),
        };
        let why = match ending {
            Ending::Expired if !run.error.is_empty() => format!("{why}; its last commit was refused: {}", run.error),
            _ => why.to_owned(),
        };
        self.finish(id, state, version, matches!(ending, Ending::Skipped), &why).await?;
        Ok(Some(run))
    }

    /// Makes exactly `chosen` count, and returns their totals.
    pub(super) async fn choose(&mut self, id: &str, attempts: &[Attempt], chosen: &[&Attempt]) -> Result<Totals> {
        let keys: std::collections::HashSet<_> =
            chosen.iter().map(|attempt| (&attempt.stream, attempt.number)).collect();
        for attempt in
            attempts.iter().filter(|attempt| attempt.counts != keys.contains(&(&attempt.stream, attempt.number)))
        {
            let sql = "UPDATE attempts SET counts = $4 WHERE run_id = $1 AND stream = $2 AND attempt = $3";
            self.run(sql, args![id, &attempt.stream, attempt.number, !attempt.counts]).await?;
        }
        let sum = |part: fn(&Totals) -> i64| chosen.iter().map(|attempt| part(&attempt.totals)).sum();
        Ok(Totals {
            rows: sum(|totals| totals.rows),
            files: sum(|totals| totals.files),
            bytes: sum(|totals| totals.bytes),
        })
    }
}

impl Ledger {
    /// Moves an open run to `committing` and fixes its attempts, or checks that it was frozen with the same.
    pub async fn freeze(&self, id: &str, request: &CommitRequest) -> Result<Run> {
        let mut db = self.grouped_transaction().await?;
        let run = db.freeze(id, request).await?;
        db.commit().await.map(|()| run)
    }

    /// The tries are read first, so a run that is still committing has at least these.
    pub async fn with_tries(&self, id: &str) -> Result<(Run, Vec<TryRecord>)> {
        let mut db = self.session().await?;
        let tries = db.tries(id).await?;
        Ok((db.read_run(id).await?, tries))
    }

    /// Records one try for all of its runs, or for none.
    pub async fn record_tries(&self, who: Contender<'_>, base: Option<&Base>, tries: &[NewTry]) -> Result<Recorded> {
        let mut db = self.transaction().await?;
        if db.is_anothers_turn(who).await? {
            return Ok(Recorded::AnothersTurn);
        }
        for index in in_lock_order(tries, |new| &new.run.id) {
            let new = &tries[index];
            let run = db.lock_run(&new.run.id).await?;
            if run.bond().is_some() || !db.record_try(&run, base, new).await? {
                return Ok(Recorded::Outdated { run_id: run.id });
            }
        }
        db.commit().await.map(|()| Recorded::Yes)
    }

    /// Notes what the try that follows will do.
    pub async fn note_merged(&self, id: &str, counts: Counts) -> Result<()> {
        let sql = "UPDATE runs SET merged = $2 WHERE id = $1 AND state = 'committing'";
        self.session().await?.run(sql, args![id, serde_json::to_string(&counts)?]).await.map(drop)
    }

    /// Keeps the reaper off a run that is being committed.
    pub async fn hold(&self, id: &str, for_ms: i64) -> Result<()> {
        let sql = "UPDATE runs SET due_ms = {now} + $2 WHERE id = $1 AND state = 'committing'";
        self.session().await?.run(sql, args![id, for_ms]).await.map(drop)
    }

    /// Takes each try's run and number.
    pub async fn mark_dead(&self, tries: &[(&str, i64)]) -> Result<()> {
        let sql = "UPDATE tries SET state = 'dead' WHERE run_id = $1 AND number = $2 AND state IN ('live', 'refused')";
        self.mark(sql, tries).await
    }

    pub async fn mark_refused(&self, tries: &[(&str, i64)]) -> Result<()> {
        self.mark("UPDATE tries SET state = 'refused' WHERE run_id = $1 AND number = $2 AND state = 'live'", tries)
            .await
    }

    async fn mark(&self, sql: &'static str, tries: &[(&str, i64)]) -> Result<()> {
        let mut db = self.transaction().await?;
        for index in in_lock_order(tries, |(id, _)| id) {
            let (id, number) = tries[index];
            db.run(sql, args![id, number]).await?;
        }
        db.commit().await
    }

    /// Notes what stopped a commit. The reaper takes it up at `due_ms`.
    pub async fn note_failure(&self, id: &str, why: &str, due_ms: i64) -> Result<()> {
        let sql = "UPDATE runs SET error = $2, due_ms = $3 WHERE id = $1 AND state = 'committing'";
        self.session().await?.run(sql, args![id, why, due_ms]).await.map(drop)
    }

    /// Notes why the commit of a run that stays open was refused.
    pub async fn note_refusal(&self, id: &str, why: &str) -> Result<()> {
        let sql = "UPDATE runs SET error = $2 WHERE id = $1 AND state = 'open'";
        self.session().await?.run(sql, args![id, why]).await.map(drop)
    }

    /// Opens a frozen run again, unless it has made a try.
    pub async fn reopen(&self, id: &str, why: &str) -> Result<()> {
        let mut db = self.transaction().await?;
        let run = db.lock_run(id).await?;
        if run.state != RunState::Committing || run.bond().is_some() || !db.tries(id).await?.is_empty() {
            return Ok(());
        }
        db.reopen(run, why).await?;
        db.commit().await
    }

    /// Ends a run, and returns it as it was. A landing also corrects an abort.
    ///
    /// `None` if it has ended already, if `seen` is out of date, or if it may be in the table: the caller has looked
    /// there for as many tries as are `dead`.
    pub async fn end(&self, id: &str, seen: Option<&Frozen>, dead: usize, ending: &Ending) -> Result<Option<Run>> {
        let mut db = self.transaction().await?;
        let ended = db.end(id, seen, dead, ending).await?;
        if ended.is_some() {
            db.commit().await?;
        }
        Ok(ended)
    }

    /// As [`Self::end`], for the runs of a try that has landed.
    pub async fn end_landed(&self, endings: &[(&str, &Ending)]) -> Result<Vec<Option<Run>>> {
        let mut ended = vec![None; endings.len()];
        let mut db = self.transaction().await?;
        for index in in_lock_order(endings, |(id, _)| id) {
            let (id, ending) = endings[index];
            ended[index] = db.end(id, None, 0, ending).await?;
        }
        db.commit().await.map(|()| ended)
    }
}
