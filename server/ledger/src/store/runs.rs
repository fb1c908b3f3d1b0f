//! Making, finding, renewing and forgetting runs.

use lakerun_base::error::quoted;
use lakerun_base::{Error, Result, error, fail};
use lakerun_model::layout::Layout;

use super::{Ledger, rows};
use crate::database::{Session, args};
use crate::limits::Limits;
use crate::records::{Attempt, Run, RunFilter, RunView, Spec, StoredName, Totals};

pub enum Inserted {
    Yes,
    /// The table has a run with this idempotency key, or the transaction has a run.
    KeyTaken,
    TableIsBeingDropped,
}

/// The unfinished runs of the whole ledger.
#[derive(Clone, Copy)]
pub struct Census {
    pub open_runs: i64,
    pub oldest_unsettled_ms: i64,
}

/// The principal that begins a run.
#[derive(Default)]
pub struct Owner<'a> {
    pub name: &'a str,
    /// How many runs it may have open.
    pub open_runs: Option<i64>,
    /// Names the Flight SQL transaction that the run is, among those of all principals.
    pub transaction_key: Option<String>,
}

impl Session {
    async fn find(&mut self, sql: &'static str, id: &str) -> Result<Run> {
        let found = self.all(sql, args![id], rows::run).await?.pop();
        found.ok_or_else(|| error!(RunNotFound, "there is no run {}", quoted(id)))
    }

    pub(super) async fn read_run(&mut self, id: &str) -> Result<Run> {
        self.find("SELECT *, {now} AS now_ms FROM runs WHERE id = $1", id).await
    }

    pub(super) async fn lock_run(&mut self, id: &str) -> Result<Run> {
        self.find("SELECT *, {now} AS now_ms FROM runs WHERE id = $1 {lock}", id).await
    }

    pub(super) async fn lock_open_run(&mut self, id: &str) -> Result<Run> {
        let run = self.lock_run(id).await?;
        run.check_open()?;
        Ok(run)
    }

    pub(super) async fn attempts(&mut self, id: &str) -> Result<Vec<Attempt>> {
        self.all("SELECT * FROM attempts WHERE run_id = $1 ORDER BY stream, attempt", args![id], rows::attempt).await
    }

    pub(super) async fn save_spec(&mut self, id: &str, spec: &Spec) -> Result<()> {
        self.run("UPDATE runs SET spec = $2 WHERE id = $1", args![id, serde_json::to_string(spec)?]).await.map(drop)
    }

    /// Stores an open run's counts, and starts its lease afresh.
    pub(super) async fn save_open_run(&mut self, run: &Run) -> Result<()> {
        let Totals { rows, files, bytes } = run.totals;
        let expires_ms = (run.now_ms + run.lease_ms).min(run.deadline_ms);
        let sql = "UPDATE runs SET state = 'open', lease_ms = $2, expires_ms = $3, due_ms = $3, stream_count = $4,
                   named_files = $5, row_count = $6, file_count = $7, byte_count = $8, error = $9 WHERE id = $1";
        let values =
            args![&run.id, run.lease_ms, expires_ms, run.stream_count, run.named_files, rows, files, bytes, &run.error];
        self.run(sql, values).await.map(drop)
    }
}

impl Ledger {
    pub async fn insert(
        &self,
        id: &str,
        spec: &Spec,
        layout: Option<&Layout>,
        lease_ms: i64,
        limits: &Limits,
        owner: Owner<'_>,
    ) -> Result<Inserted> {
        let mut db = self.grouped_transaction().await?;
        db.take_table(&spec.place.key()).await?;
        if db.is_dropping(&spec.place.key()).await? {
            return Ok(Inserted::TableIsBeingDropped);
        }
        if let Some(layout) = layout.or(spec.found.as_ref().map(|found| &found.layout)) {
            db.note_outside_folders(&spec.place, layout).await?;
        }
        if db.number("SELECT COUNT(*) FROM runs WHERE state IN ('open', 'committing')", args![]).await?
            >= limits.open_runs
        {
            fail!(
                LimitExceeded,
                limit = "open_runs",
                "{} runs are open, which is the limit (limits.open_runs)",
                limits.open_runs
            );
        }
        if let Some(limit) = owner.open_runs {
            db.0.take_turn(&format!("runs of {}", owner.name)).await?;
            let sql = "SELECT COUNT(*) FROM runs WHERE state IN ('open', 'committing') AND principal = $1";
            if db.number(sql, args![owner.name]).await? >= limit {
                let name = quoted(owner.name);
                fail!(LimitExceeded, "principal {name} has {limit} runs open, which is its limit (open_runs)");
            }
        }
        let age_ms = i64::from(limits.run_age_seconds) * 1000;
        let sql = "INSERT INTO runs (id, table_key, live_key, pipeline, state, spec, layout, created_ms, lease_ms, expires_ms,
                   due_ms, deadline_ms, principal, transaction_key)
                   VALUES ($1, $2, $3, $4, 'open', $5, $6, {now}, $7, {now} + $7, {now} + $7, {now} + $8, $9, $10)
                   ON CONFLICT DO NOTHING";
        let key = spec.options.idempotency_key.clone();
        let pipeline = spec.options.pipeline.clone().unwrap_or_default();
        let json = serde_json::to_string(spec)?;
        let layout = layout.map(serde_json::to_string).transpose()?;
        let table = spec.place.key();
        let lease_ms = lease_ms.min(age_ms);
        let inserted = db
            .run(
                sql,
                args![id, table, key, pipeline, json, layout, lease_ms, age_ms, owner.name, owner.transaction_key],
            )
            .await?;
        db.commit().await.map(|()| if inserted == 1 { Inserted::Yes } else { Inserted::KeyTaken })
    }

    pub async fn find_by_transaction(&self, key: &str) -> Result<Option<Run>> {
        let sql = "SELECT *, {now} AS now_ms FROM runs WHERE transaction_key = $1";
        Ok(self.session().await?.all(sql, args![key], rows::run).await?.pop())
    }

    pub async fn run(&self, id: &str) -> Result<Run> {
        self.session().await?.read_run(id).await
    }

    pub async fn view(&self, id: &str) -> Result<RunView> {
        let mut db = self.session().await?;
        Ok(RunView { run: db.read_run(id).await?, attempts: db.attempts(id).await?, replayed: false })
    }

    /// One more than a page, if there are as many.
    pub async fn list(&self, filter: &RunFilter, table_key: Option<String>) -> Result<Vec<Run>> {
        let sql =
            "SELECT *, {now} AS now_ms FROM runs WHERE ($1 IS NULL OR table_key = $1) AND ($2 IS NULL OR state = $2)
                   AND ($3 IS NULL OR pipeline = $3) AND ($4 IS NULL OR id < $4) ORDER BY id DESC LIMIT $5";
        let state = filter.state.map(|state| state.name().to_owned());
        let limit = filter.page_size as i64 + 1;
        self.session()
            .await?
            .all(sql, args![table_key, state, filter.pipeline.clone(), filter.before.clone(), limit], rows::run)
            .await
    }

    pub async fn renew(&self, id: &str, lease_ms: Option<i64>) -> Result<()> {
        let mut db = self.transaction().await?;
        let mut run = db.lock_open_run(id).await?;
        run.lease_ms = lease_ms.unwrap_or(run.lease_ms);
        db.save_open_run(&run).await?;
        db.commit().await
    }

    /// Returns false, and changes nothing, if the layout is no longer the one in `seen`.
    pub async fn replace_layout(&self, seen: &Run, layout: &Layout) -> Result<bool> {
        let mut db = self.transaction().await?;
        let stored = |run: &Run| run.own_layout.as_ref().map(|(json, _)| json.clone());
        if stored(&db.lock_open_run(&seen.id).await?) != stored(seen) {
            return Ok(false);
        }
        db.run("UPDATE runs SET layout = $2 WHERE id = $1", args![&seen.id, serde_json::to_string(layout)?]).await?;
        db.note_outside_folders(&seen.spec.place, layout).await?;
        db.commit().await.map(|()| true)
    }

    pub async fn census(&self) -> Result<Census> {
        let sql = "SELECT COUNT(*) AS open_runs, COALESCE({now} - MIN(CASE state WHEN 'committing' THEN frozen_ms END), 0) AS age
                   FROM runs WHERE state IN ('open', 'committing')";
        let read = |row: &_| {
            Ok(Census { open_runs: rows::column(row, "open_runs")?, oldest_unsettled_ms: rows::column(row, "age")? })
        };
        self.session().await?.all(sql, args![], read).await?.pop().ok_or_else(|| Error::internal("a count has no row"))
    }

    /// Takes runs that are due for the reaper, and keeps other servers off them for `hold_ms`.
    pub async fn claim_due(&self, count: usize, hold_ms: i64) -> Result<Vec<String>> {
        let sql = "UPDATE runs SET due_ms = {now} + $2 WHERE id IN
                   (SELECT id FROM runs WHERE due_ms <= (SELECT {now}) ORDER BY due_ms LIMIT $1 {lock} {skip}) RETURNING id";
        self.session().await?.all(sql, args![count as i64, hold_ms], |row| rows::column(row, "id")).await
    }

    /// Sets when the reaper next looks at a run, unless its state has changed.
    pub async fn look_again(&self, run: &Run, due_ms: i64) -> Result<()> {
        let sql = "UPDATE runs SET due_ms = $3 WHERE id = $1 AND state = $2";
        self.session().await?.run(sql, args![&run.id, run.state.name(), due_ms]).await.map(drop)
    }

    /// Drops a finished run's files, and then either all of it, or nothing more until `keep_until_ms`.
    /// Its tries stay as long, because a paused server may still write the files of one.
    pub async fn forget(&self, id: &str, keep_until_ms: Option<i64>) -> Result<()> {
        let mut db = self.transaction().await?;
        db.run("DELETE FROM files WHERE run_id = $1", args![id]).await?;
        if let Some(due_ms) = keep_until_ms {
            db.run("UPDATE runs SET due_ms = $2 WHERE id = $1", args![id, due_ms]).await?;
        } else {
            db.run("DELETE FROM tries WHERE run_id = $1", args![id]).await?;
            db.run("DELETE FROM attempts WHERE run_id = $1", args![id]).await?;
            db.run("DELETE FROM joint_runs WHERE run_id = $1", args![id]).await?;
            db.run("DELETE FROM post_keys WHERE run_id = $1", args![id]).await?;
            db.run("DELETE FROM undone_runs WHERE run_id = $1", args![id]).await?;
            db.run("DELETE FROM runs WHERE id = $1", args![id]).await?;
        }
        db.commit().await
    }
}
