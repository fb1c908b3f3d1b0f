//! The real statements on a real SQLite in memory, by the simulation's clock. A transaction happens in one instant.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use lakerun_base::{Result, error};
use lakerun_ledger::database::{Access, Arg, Connection, Database, bind, failure};
use parking_lot::Mutex;
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, Connection as _, Row};

use crate::world::{Bug, Fate, Node, World, at_once};

type Watcher = Box<dyn Fn(&Sqlite) + Send + Sync>;

pub struct Sqlite {
    world: Arc<World>,
    connection: Mutex<AnyConnection>,
    /// Lets hours pass without simulating each second of them.
    pub skipped_ms: AtomicI64,
    watcher: OnceLock<Watcher>,
}

impl Sqlite {
    pub fn new(world: Arc<World>) -> Arc<Self> {
        sqlx::any::install_default_drivers();
        let connection = at_once(AnyConnection::connect("sqlite::memory:")).unwrap().into();
        Arc::new(Self { world, connection, skipped_ms: 0.into(), watcher: OnceLock::new() })
    }

    /// Calls `watcher` after each transaction, before anyone else can see its changes.
    pub fn watch(&self, watcher: impl Fn(&Sqlite) + Send + Sync + 'static) {
        assert!(self.watcher.set(Box::new(watcher)).is_ok(), "the ledger has a watcher already");
    }

    fn script(&self, sql: &'static str) {
        at_once(sqlx::raw_sql(sql).execute(&mut *self.connection.lock())).unwrap();
    }

    fn tables(&self) -> Vec<String> {
        let sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'backup%'";
        self.fetch(sql, vec![]).unwrap().iter().map(|row| row.get(0)).collect()
    }

    /// The first replica that starts makes it.
    pub fn has_schema(&self) -> bool {
        self.tables().iter().any(|table| table == "runs")
    }

    pub fn back_up(&self) {
        for table in self.tables() {
            self.execute(&format!("CREATE TABLE backup_{table} AS SELECT * FROM {table}"), vec![]).unwrap();
        }
    }

    pub fn put_back(&self) {
        for table in self.tables() {
            self.execute(&format!("DELETE FROM {table}"), vec![]).unwrap();
            self.execute(&format!("INSERT INTO {table} SELECT * FROM backup_{table}"), vec![]).unwrap();
        }
    }

    fn spell(&self, sql: &str, args: &mut Vec<Arg>) -> String {
        let (right, wrong) = match self.world.bug {
            Some(Bug::FailsSealedAttempts) => (" AND state <> 'sealed'", ""),
            Some(Bug::ForgetsTries) => ("$2, 'live', $3", "$2, 'dead', $3"),
            Some(Bug::SweepsSealedAttemptsOnly) => ("OR $2 = 1)", "OR $2 = 1) AND state = 'sealed'"),
            Some(Bug::TakesStagedFilesForOrphans) => ("AND kind <> 'staged'\n", "AND kind = ''\n"),
            _ => ("", ""),
        };
        if sql.contains("{now}") {
            args.push((self.world.now_ms() + self.skipped_ms.load(Relaxed)).into());
        }
        let sql = sql.replace(right, wrong).replace("{now}", &format!("(0 + ${})", args.len()));
        sql.replace("{lock}", "").replace("{skip}", "")
    }

    fn execute(&self, sql: &str, mut args: Vec<Arg>) -> Result<u64> {
        let done = at_once(bind(self.spell(sql, &mut args), args).execute(&mut *self.connection.lock()));
        done.map(|done| done.rows_affected()).map_err(failure)
    }

    fn claim_turn(&self, sql: &str, args: Vec<Arg>) -> Result<u64> {
        let has_expired_turn = !self.fetch("SELECT 1 FROM turns WHERE until_ms <= {now}", vec![])?.is_empty();
        let claimed = self.execute(sql, args)?;
        if claimed > 0 {
            self.world.note(if has_expired_turn { "TURN expired" } else { "TURN claimed" });
        }
        Ok(claimed)
    }

    pub fn fetch(&self, sql: &str, mut args: Vec<Arg>) -> Result<Vec<AnyRow>> {
        at_once(bind(self.spell(sql, &mut args), args).fetch_all(&mut *self.connection.lock())).map_err(failure)
    }
}

/// A replica's way to the database, and each connection that it makes.
#[derive(Clone)]
pub struct Link {
    pub node: Arc<Node>,
    pub sqlite: Arc<Sqlite>,
}

struct Session {
    link: Link,
    /// Of the transaction, while one is open.
    fate: Option<Fate>,
}

fn no_answer<T>() -> Result<T> {
    Err(error!(Unavailable, "the ledger gave no answer"))
}

#[async_trait]
impl Database for Link {
    async fn connect(&self, access: Access) -> Result<Box<dyn Connection>> {
        let mut session = Session { link: self.clone(), fate: None };
        if access != Access::Statements {
            let decides = self.node.world.chance(0.3);
            session.fate = Some(self.node.request("a ledger transaction", decides).await);
            self.sqlite.script("BEGIN");
        }
        Ok(Box::new(session))
    }
}

impl Session {
    async fn ask<T>(&self, sql: &str, serve: impl FnOnce(&Sqlite) -> Result<T> + Send + 'static) -> Result<T> {
        let Link { node, sqlite } = self.link.clone();
        let what = sql.lines().next().unwrap_or_default().into();
        match self.fate {
            Some(_) => serve(&sqlite),
            None => node.call(what, false, move || serve(&sqlite)).await.unwrap_or_else(no_answer),
        }
    }
}

#[async_trait]
impl Connection for Session {
    async fn script(&mut self, sql: &'static str) -> Result<()> {
        self.link.sqlite.script(sql);
        Ok(())
    }

    async fn execute(&mut self, sql: &'static str, args: Vec<Arg>) -> Result<u64> {
        // This bug needs a seal's reply to be lost just as its run is frozen, which the dice alone seldom bring about.
        let world = &self.link.node.world;
        if world.bug == Some(Bug::FailsSealedAttempts) && sql.contains("SET state = 'sealed'") && world.chance(0.5) {
            self.fate = Some(Fate::LosesReply);
        }
        let is_claim = sql.starts_with("INSERT INTO turns");
        self.ask(sql, move |sqlite| if is_claim { sqlite.claim_turn(sql, args) } else { sqlite.execute(sql, args) })
            .await
    }

    async fn fetch(&mut self, sql: &'static str, args: Vec<Arg>) -> Result<Vec<AnyRow>> {
        self.ask(sql, move |sqlite| sqlite.fetch(sql, args)).await
    }

    async fn take_turn(&mut self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn commit(mut self: Box<Self>) -> Result<()> {
        let fate = self.fate.take().unwrap();
        self.link.sqlite.script(if fate == Fate::Fails { "ROLLBACK" } else { "COMMIT" });
        if let Some(watcher) = self.link.sqlite.watcher.get() {
            watcher(self.link.sqlite.as_ref());
        }
        if self.link.node.reply(fate).await { Ok(()) } else { no_answer() }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.fate.is_some() {
            self.link.sqlite.script("ROLLBACK");
        }
    }
}
