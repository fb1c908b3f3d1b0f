//! The statements, a file for each kind of record.
//!
//! Every change to a run is one transaction that first locks the run's row, so changes to one run are serial on
//! any number of servers. A change is durable when its call returns.

mod adoption;
mod attempts;
mod joint;
mod keys;
mod maintenance;
mod operations;
mod pipes;
mod pointers;
mod posts;
mod rows;
mod runs;
mod sessions;
mod sources;
#[cfg(test)]
mod tests;
mod tries;
mod turns;
mod visits;

use std::sync::Arc;

use lakerun_base::{Result, error};

pub use self::attempts::{AttemptId, FileSet};
pub use self::maintenance::PolicyRound;
pub use self::operations::Lease;
pub use self::pipes::ProducerStanding;
pub use self::posts::KeyedPost;
pub use self::runs::{Census, Inserted, Owner};
pub use self::tries::Recorded;
pub use self::turns::Contender;
use crate::database::{Access, Database, Session, args, pool};

/// In order. A released migration never changes.
const MIGRATIONS: &[&str] = &[
    include_str!("../../migrations/0001_runs.sql"),
    include_str!("../../migrations/0002_transactions.sql"),
    include_str!("../../migrations/0003_pipes.sql"),
    include_str!("../../migrations/0004_maintenance.sql"),
    include_str!("../../migrations/0005_operations.sql"),
    include_str!("../../migrations/0006_sessions.sql"),
    include_str!("../../migrations/0007_turns.sql"),
    include_str!("../../migrations/0008_catalog.sql"),
    include_str!("../../migrations/0009_sources.sql"),
];

#[derive(Clone)]
pub struct Ledger(Arc<dyn Database>);

impl Ledger {
    /// Opens `sqlite://PATH` or `postgres://...`, and brings its tables up to date.
    pub async fn open(url: &str) -> Result<Self> {
        Self::on(pool::open(url).await?).await
    }

    pub async fn on(database: Arc<dyn Database>) -> Result<Self> {
        let ledger = Self(database);
        ledger.migrate().await?;
        Ok(ledger)
    }

    async fn migrate(&self) -> Result<()> {
        let mut db = self.transaction().await?;
        db.0.take_turn("migrations").await?;
        db.0.script("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)").await?;
        let applied = db.number("SELECT COALESCE(MAX(version), 0) FROM migrations", args![]).await?;
        let pending = MIGRATIONS.get(applied as usize..).ok_or_else(|| {
            error!(
                WrongState,
                "the ledger has version {applied}, and this lakerun knows only {}: upgrade it",
                MIGRATIONS.len()
            )
        })?;
        for (script, version) in pending.iter().zip(applied + 1..) {
            db.0.script(script).await?;
            db.run("INSERT INTO migrations (version) VALUES ($1)", args![version]).await?;
        }
        db.commit().await
    }

    async fn session(&self) -> Result<Session> {
        self.0.connect(Access::Statements).await.map(Session)
    }

    async fn transaction(&self) -> Result<Session> {
        self.0.connect(Access::Transaction).await.map(Session)
    }

    /// For the steps that every run takes. [`Access::GroupedTransaction`] has the rule that they must keep.
    async fn grouped_transaction(&self) -> Result<Session> {
        self.0.connect(Access::GroupedTransaction).await.map(Session)
    }
}
