//! Operations and their leases. Starting one, and beginning a run, both take the table's turn, so a drop meets neither.

use lakerun_base::ambient::random_uuid;
use lakerun_base::{Error, Result, error, fail};
use lakerun_lake::{OutsideFolder, Place};
use lakerun_model::layout::Layout;
use sqlx::any::AnyRow;

use super::{Ledger, rows};
use crate::database::{Session, args};
use crate::records::{OperationKind, Plan, StoredName};

/// How many operations that are due one look returns.
const DUE_AT_ONCE: i64 = 100;

/// One replica's hold on an operation.
pub struct Lease {
    table_key: String,
    holder: String,
    /// What an earlier holder has left undone.
    pub unfinished: Option<Plan>,
    /// How long ago that was planned.
    pub unfinished_for_ms: i64,
}

impl Lease {
    pub fn lost(&self) -> Error {
        error!(Unavailable, "this server was held up for too long, and has left the rest of the work to another")
    }
}

struct Row {
    kind: OperationKind,
    plan: Option<Plan>,
    is_held: bool,
    age_ms: i64,
}

fn operation(row: &AnyRow) -> Result<Row> {
    let now_ms: i64 = rows::column(row, "now_ms")?;
    let has_holder = !rows::column::<String>(row, "holder")?.is_empty();
    Ok(Row {
        kind: rows::named(row, "kind")?,
        plan: rows::json(row, "plan")?,
        is_held: has_holder && rows::column::<i64>(row, "due_ms")? > now_ms,
        age_ms: now_ms - rows::column::<i64>(row, "created_ms")?,
    })
}

impl Session {
    pub(super) async fn take_table(&mut self, table_key: &str) -> Result<()> {
        self.0.take_turn(&format!("operations on {table_key}")).await
    }

    pub(super) async fn is_dropping(&mut self, table_key: &str) -> Result<bool> {
        let sql = "SELECT COUNT(*) FROM operations WHERE table_key = $1 AND kind = 'drop'";
        Ok(self.number(sql, args![table_key]).await? > 0)
    }

    pub(super) async fn note_outside_folders(&mut self, place: &Place, layout: &Layout) -> Result<()> {
        for folder in layout.outside_folders() {
            let sql =
                "INSERT INTO outside_folders (table_key, folder, place) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
            self.run(sql, args![place.key(), folder, serde_json::to_string(place)?]).await?;
        }
        Ok(())
    }

    async fn check_no_run(&mut self, table_key: &str) -> Result<()> {
        // The `||` keeps the database from going through all of the table's finished runs.
        let sql = "SELECT id FROM runs WHERE state IN ('open', 'committing') AND table_key || '' = $1 LIMIT 1";
        match self.all(sql, args![table_key], |row| rows::column::<String>(row, "id")).await?.pop() {
            Some(id) => fail!(WrongState, "run {id} is writing to it; commit or abort that first"),
            None => Ok(()),
        }
    }

    async fn set_plan(&mut self, lease: &Lease, plan: Option<&Plan>) -> Result<()> {
        let sql = "UPDATE operations SET plan = $3, created_ms = {now} WHERE table_key = $1 AND holder = $2";
        let plan = plan.map(serde_json::to_string).transpose()?;
        match self.run(sql, args![&lease.table_key, &lease.holder, plan]).await? {
            0 => Err(lease.lost()),
            _ => Ok(()),
        }
    }
}

impl Ledger {
    /// `None` while another operation is in the way: one of the same kind, or any if either is a drop.
    pub async fn lease(&self, table_key: &str, kind: OperationKind, for_ms: i64) -> Result<Option<Lease>> {
        let mut db = self.transaction().await?;
        db.take_table(table_key).await?;
        let sql = "SELECT *, {now} AS now_ms FROM operations WHERE table_key = $1 {lock}";
        let others = db.all(sql, args![table_key], operation).await?;
        let drops = kind == OperationKind::Drop;
        let is_in_the_way = |other: &Row| match other.kind {
            OperationKind::Drop if !drops => true,
            _ => other.is_held && (drops || other.kind == kind),
        };
        if others.iter().any(is_in_the_way) {
            return Ok(None);
        }
        if drops {
            db.check_no_run(table_key).await?;
            // Those whose leases have lapsed must not wake up and go on.
            db.run("UPDATE operations SET holder = '' WHERE table_key = $1", args![table_key]).await?;
        }
        let holder = random_uuid().to_string();
        let sql = "INSERT INTO operations (table_key, kind, holder, due_ms, created_ms) VALUES ($1, $2, $3, {now} + $4, {now})
                   ON CONFLICT (table_key, kind) DO UPDATE SET holder = $3, due_ms = {now} + $4";
        db.run(sql, args![table_key, kind.name(), &holder, for_ms]).await?;
        db.commit().await?;
        let earlier = others.into_iter().find(|other| other.kind == kind);
        let unfinished_for_ms = earlier.as_ref().map_or(0, |earlier| earlier.age_ms);
        Ok(Some(Lease {
            table_key: table_key.into(),
            holder,
            unfinished: earlier.and_then(|it| it.plan),
            unfinished_for_ms,
        }))
    }

    /// Returns false if the lease has gone to another.
    pub async fn renew_lease(&self, lease: &Lease, for_ms: i64) -> Result<bool> {
        let sql = "UPDATE operations SET due_ms = {now} + $3 WHERE table_key = $1 AND holder = $2";
        Ok(self.session().await?.run(sql, args![&lease.table_key, &lease.holder, for_ms]).await? == 1)
    }

    /// From here on any replica may finish the `plan`. `None` says that nothing is left to do.
    pub async fn set_plan(&self, lease: &Lease, plan: Option<&Plan>) -> Result<()> {
        self.session().await?.set_plan(lease, plan).await
    }

    /// An operation that still has a plan comes up again after `pause_ms`.
    pub async fn end_lease(&self, lease: &Lease, pause_ms: i64) -> Result<()> {
        let mut db = self.transaction().await?;
        let sql = "DELETE FROM operations WHERE table_key = $1 AND holder = $2 AND plan IS NULL";
        db.run(sql, args![&lease.table_key, &lease.holder]).await?;
        let sql = "UPDATE operations SET holder = '', due_ms = {now} + $3 WHERE table_key = $1 AND holder = $2";
        db.run(sql, args![&lease.table_key, &lease.holder, pause_ms]).await?;
        db.commit().await
    }

    /// Those that nobody is at work on, by table.
    pub async fn due_operations(&self) -> Result<Vec<(String, OperationKind)>> {
        let sql = "SELECT table_key, kind FROM operations WHERE due_ms <= (SELECT {now}) ORDER BY due_ms LIMIT $1";
        let read = |row: &AnyRow| Ok((rows::column(row, "table_key")?, rows::named(row, "kind")?));
        self.session().await?.all(sql, args![DUE_AT_ONCE], read).await
    }

    pub async fn is_dropping(&self, table_key: &str) -> Result<bool> {
        self.session().await?.is_dropping(table_key).await
    }

    /// Ends a drop's plan, and all that would wrongly apply to a later table of the same name.
    pub async fn forget_table(&self, lease: &Lease) -> Result<()> {
        let mut db = self.transaction().await?;
        db.set_plan(lease, None).await?;
        for sql in [
            "UPDATE runs SET live_key = NULL WHERE table_key = $1 AND live_key IS NOT NULL",
            "DELETE FROM operations WHERE table_key = $1 AND kind <> 'drop'",
            "DELETE FROM claims WHERE table_key = $1",
            "DELETE FROM turns WHERE table_key = $1",
            // A server notes a client at most once a minute, so a fresh row may stand for the next table's clients too.
            // Such a row goes with a later drop, once it is too old to hold anything back.
            "DELETE FROM client_visits WHERE seen_ms < {now} - CASE WHEN table_key = $1 THEN 120000 ELSE 172800000 END",
            "DELETE FROM policies WHERE table_key = $1",
            "DELETE FROM outside_folders WHERE table_key = $1",
            "DELETE FROM pipe_sources WHERE table_key = $1",
            "DELETE FROM post_keys WHERE table_key = $1",
        ] {
            db.run(sql, args![&lease.table_key]).await?;
        }
        db.commit().await
    }

    /// For a table that is written to by other means than a run.
    pub async fn note_outside_folders(&self, place: &Place, layout: &Layout) -> Result<()> {
        if layout.outside_folders().is_empty() {
            return Ok(());
        }
        self.session().await?.note_outside_folders(place, layout).await
    }

    pub async fn outside_folders(&self) -> Result<Vec<OutsideFolder>> {
        let read =
            |row: &AnyRow| Ok(OutsideFolder { table: rows::json(row, "place")?, folder: rows::column(row, "folder")? });
        self.session().await?.all("SELECT place, folder FROM outside_folders", args![], read).await
    }
}
