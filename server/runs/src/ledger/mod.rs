//! The database of runs, attempts, files and tries.
//!
//! Every change to a run is one transaction that first locks the run's row, so changes to one run are serial on
//! any number of servers. A change is durable when its call returns.

mod attempts;
mod rows;
mod runs;
mod sql;
mod tries;

use std::time::Duration;

use lakerun_tables::{Result, error, fail};
use sqlx::any::AnyPoolOptions;
use sqlx::{AnyPool, Executor};

pub(crate) use self::attempts::{AttemptId, Which};
use self::sql::{Dialect, Session, args, failure};
pub(crate) use self::tries::Ending;

/// In order. A released migration never changes.
const MIGRATIONS: &[&str] = &[include_str!("../../migrations/0001_runs.sql")];

#[derive(Clone)]
pub struct Ledger {
    pool: AnyPool,
    dialect: Dialect,
}

impl Ledger {
    /// Opens `sqlite://PATH` or `postgres://...`, and brings its tables up to date.
    pub async fn open(url: &str) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let options = AnyPoolOptions::new().acquire_timeout(Duration::from_secs(60));
        let (dialect, pool) = match url.split_once(':') {
            Some(("sqlite", path)) => {
                let path = std::path::absolute(path.strip_prefix("//").unwrap_or(path))?;
                let path = path.to_string_lossy().replace('%', "%25").replace('?', "%3F").replace('#', "%23");
                // SQLite takes one writer at a time, and queueing here is quicker than its own polling.
                let options =
                    options.max_connections(1).test_before_acquire(false).idle_timeout(None).max_lifetime(None);
                let pragmas = "PRAGMA busy_timeout = 30000; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
                let options =
                    options.after_connect(move |db, _| Box::pin(async move { db.execute(pragmas).await.map(drop) }));
                (Dialect::Sqlite, options.connect(&format!("sqlite://{path}?mode=rwc")).await)
            }
            Some(("postgres" | "postgresql", _)) => (Dialect::Postgres, options.max_connections(16).connect(url).await),
            _ => fail!(InvalidRequest, "the ledger's URL must start with sqlite: or postgres:"),
        };
        let ledger = Self { pool: pool.map_err(failure)?, dialect };
        ledger.migrate().await?;
        Ok(ledger)
    }

    /// Servers that start together take turns.
    async fn migrate(&self) -> Result<()> {
        let mut db = self.transaction().await?;
        if self.dialect == Dialect::Postgres {
            db.script("SELECT pg_advisory_xact_lock(hashtext('lakerun migrations'))").await?;
        }
        db.script("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)").await?;
        let applied = db.number("SELECT COUNT(*) FROM migrations", args![]).await?;
        let pending = MIGRATIONS.get(applied as usize..).ok_or_else(|| {
            error!(
                WrongState,
                "the ledger has version {applied}, and this lakerun knows only {}: upgrade it",
                MIGRATIONS.len()
            )
        })?;
        for (script, version) in pending.iter().zip(applied + 1..) {
            db.script(script).await?;
            db.run("INSERT INTO migrations (version) VALUES ($1)", args![version]).await?;
        }
        db.commit().await
    }

    async fn session(&self) -> Result<Session> {
        Session::plain(&self.pool, self.dialect).await
    }

    async fn transaction(&self) -> Result<Session> {
        Session::transaction(&self.pool, self.dialect).await
    }
}
