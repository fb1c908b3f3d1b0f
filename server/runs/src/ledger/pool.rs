//! Connections to SQLite and PostgreSQL.

use std::time::Duration;

use async_trait::async_trait;
use lakerun_tables::secret::redact;
use lakerun_tables::{Result, error, fail};
use sqlx::any::{AnyPoolOptions, AnyRow};
use sqlx::pool::PoolConnection;
use sqlx::{Any, AnyConnection, AnyPool, Connection as _, Executor, Transaction};

use super::sql::{Arg, Connection, Database, args, bind, failure};

const POSTGRES_CONNECTIONS: u32 = 16;
const POSTGRES_WAIT: Duration = Duration::from_secs(20);
/// A database that vanishes without closing its connections must not hold a call for ever.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(120);
const SQLITE_SETUP: &str = "PRAGMA busy_timeout = 30000; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
/// A paused replica must not keep a run locked, and a receipt must outlive a crash of the database.
const POSTGRES_SETUP: &str = "SET idle_in_transaction_session_timeout = '30s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub(super) struct Pool {
    connections: AnyPool,
    postgres: bool,
}

impl Pool {
    pub async fn open(url: &str) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let options = |setup: &'static str| {
            AnyPoolOptions::new().after_connect(move |db, _| Box::pin(async move { db.execute(setup).await.map(drop) }))
        };
        let (postgres, connections) = match url.split_once(':') {
            Some(("sqlite", path)) => {
                let path = std::path::absolute(path.strip_prefix("//").unwrap_or(path))?;
                let path = path.to_string_lossy().replace('%', "%25").replace('?', "%3F").replace('#', "%23");
                // SQLite takes one writer at a time, and queueing here is quicker than its own polling.
                let options = options(SQLITE_SETUP).max_connections(1).acquire_timeout(Duration::from_secs(60));
                let options = options.test_before_acquire(false).idle_timeout(None).max_lifetime(None);
                (false, options.connect(&format!("sqlite://{path}?mode=rwc")).await)
            }
            Some(("postgres" | "postgresql", _)) => {
                let options = options(POSTGRES_SETUP).max_connections(POSTGRES_CONNECTIONS);
                match options.acquire_timeout(POSTGRES_WAIT).connect(url).await {
                    // The pool waits for a database that is starting, but does not say what it met.
                    Err(sqlx::Error::PoolTimedOut) => {
                        let cause = within(Duration::from_secs(5), AnyConnection::connect(url)).await.err();
                        return Err(cause.unwrap_or_else(|| failure(sqlx::Error::PoolTimedOut)));
                    }
                    Err(sqlx::Error::Configuration(cause)) => {
                        fail!(InvalidRequest, "the ledger's URL is not valid: {}", redact(cause))
                    }
                    connections => (true, connections),
                }
            }
            _ => fail!(InvalidRequest, "the ledger's URL must start with sqlite: or postgres:"),
        };
        Ok(Self { connections: connections.map_err(failure)?, postgres })
    }
}

async fn within<T>(limit: Duration, call: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(limit, call).await;
    answer.map_err(|_| error!(Unavailable, "the ledger gave no answer in {} s", limit.as_secs()))?.map_err(failure)
}

#[async_trait]
impl Database for Pool {
    async fn connect(&self, transaction: bool) -> Result<Box<dyn Connection>> {
        let begin = if self.postgres { "BEGIN" } else { "BEGIN IMMEDIATE" };
        let held = match transaction {
            true => Held::Transaction(within(STATEMENT_TIMEOUT, self.connections.begin_with(begin)).await?),
            false => Held::Plain(self.connections.acquire().await.map_err(failure)?),
        };
        Ok(Box::new(Pooled { held, postgres: self.postgres }))
    }
}

enum Held {
    Plain(PoolConnection<Any>),
    Transaction(Transaction<'static, Any>),
}

struct Pooled {
    held: Held,
    postgres: bool,
}

impl Pooled {
    fn connection(&mut self) -> &mut AnyConnection {
        match &mut self.held {
            Held::Plain(connection) => connection,
            Held::Transaction(transaction) => transaction,
        }
    }

    fn spell(&self, sql: &str) -> String {
        let [now, lock, skip] = match self.postgres {
            true => ["CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)", "FOR UPDATE", "SKIP LOCKED"],
            false => ["CAST(unixepoch('subsec') * 1000 AS BIGINT)", "", ""],
        };
        sql.replace("{now}", now).replace("{lock}", lock).replace("{skip}", skip)
    }
}

#[async_trait]
impl Connection for Pooled {
    async fn script(&mut self, sql: &'static str) -> Result<()> {
        sqlx::raw_sql(sql).execute(self.connection()).await.map(drop).map_err(failure)
    }

    async fn execute(&mut self, sql: &'static str, args: Vec<Arg>) -> Result<u64> {
        Ok(within(STATEMENT_TIMEOUT, bind(self.spell(sql), args).execute(self.connection())).await?.rows_affected())
    }

    async fn fetch(&mut self, sql: &'static str, args: Vec<Arg>) -> Result<Vec<AnyRow>> {
        within(STATEMENT_TIMEOUT, bind(self.spell(sql), args).fetch_all(self.connection())).await
    }

    async fn take_turn(&mut self, name: &str) -> Result<()> {
        if self.postgres {
            self.execute("SELECT 1 FROM pg_advisory_xact_lock(hashtext('lakerun ' || $1))", args![name]).await?;
        }
        Ok(())
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        match self.held {
            Held::Transaction(transaction) => within(STATEMENT_TIMEOUT, transaction.commit()).await,
            Held::Plain(_) => Ok(()),
        }
    }
}
