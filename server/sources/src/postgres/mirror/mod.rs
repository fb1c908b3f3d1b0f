//! One replica's time as the holder of a mirror's lease.
//!
//! It reads the stream, and between transactions attends to all else: the catalog, commits, copies and operators' orders.
//! So no commit has part of a transaction.

mod committing;
mod errands;
mod looking;
mod opening;
mod ordering;
mod reading;

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use lakerun_base::{Error, Result, error};
use lakerun_ledger::TableProgress;
use lakerun_pipes::{Lease, Shutdown};
use pgwire_replication::protocol::ReplicationCopyData;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::errands::Errand;
use self::ordering::Orders;
use super::catalog::SourceTable;
use super::connection::Connection;
use super::follower::Follower;
use super::record::Record;
use super::source::PostgresSource;
use super::stream::Stream;

const ATTEND_EVERY: Duration = Duration::from_millis(50);
const CHANGED_WITHOUT_KEY: &str = "a row was updated or deleted, and it has no key";

/// The transaction that the stream is in.
#[derive(Clone, Copy)]
struct Transaction {
    lsn: u64,
    time_ms: i64,
}

struct Mirror {
    lease: Arc<Lease>,
    source: Arc<PostgresSource>,
    control: Connection,
    record: Record,
    /// What the ledger has.
    saved: Record,
    /// By their oids.
    followers: HashMap<u32, Follower>,
    /// The tables that need a copy and can have one, as of the last look at the catalog.
    wanted: Vec<Arc<SourceTable>>,
    /// When and where in the WAL each table was last copied.
    copies: HashMap<String, (Instant, u64)>,
    /// Tables in the lake that are another writer's.
    foreign: HashMap<String, Instant>,

    /// It is opened when it is needed.
    stream: Option<Stream>,
    inbox: VecDeque<ReplicationCopyData>,
    transaction: Option<Transaction>,
    /// The partitioned table that the stream has just described.
    described_root: Option<u32>,
    /// The followers have taken every transaction before this.
    received: u64,
    /// And they have committed every one before this.
    committed: u64,
    gathered_bytes: usize,
    waiting_events: usize,
    waiting_since: Option<Instant>,

    errand: Errand,
    /// Until then the followers wait for an errand, so that its tables land together with them.
    patience: Option<Instant>,
    orders: Orders,
    next_attention: Instant,
    next_look: Instant,
    next_acknowledgement: Instant,
}

/// Returns once the lease must end.
async fn ended(lease: &Lease, stop: &CancellationToken) -> Error {
    loop {
        match shutdown(lease, stop) {
            Some(Shutdown::AtOnce(why) | Shutdown::AfterCommit(why)) => return why,
            None => tokio::time::sleep(ATTEND_EVERY).await,
        }
    }
}

fn shutdown(lease: &Lease, stop: &CancellationToken) -> Option<Shutdown> {
    let stopping = || Shutdown::AfterCommit(error!(Unavailable, "its server has stopped"));
    lease.presence.shutdown().or_else(|| stop.is_cancelled().then(stopping))
}

/// Returns why it has ended.
pub async fn mirror(lease: Lease, source: Arc<PostgresSource>, stop: CancellationToken) -> Error {
    let lease = Arc::new(lease);
    let run = async {
        let mut mirror = tokio::select! {
            opened = Mirror::open(lease.clone(), source) => opened?,
            why = ended(&lease, &stop) => return Err(why),
        };
        mirror.run(&stop).await
    };
    let Err(why) = run.await;
    lease.give_up(why).await
}

impl Mirror {
    async fn run(&mut self, stop: &CancellationToken) -> Result<Infallible> {
        // Orders need a look at the catalog. Both come before the stream is read, which may fail at its first change.
        if self.look().await? {
            self.rewind().await?;
        }
        loop {
            match shutdown(&self.lease, stop) {
                Some(Shutdown::AfterCommit(why)) if self.transaction.is_none() => {
                    self.attend(true).await?;
                    return Err(why);
                }
                Some(Shutdown::AtOnce(why)) => return Err(why),
                _ if self.transaction.is_none() => self.attend(false).await?,
                _ => {}
            }
            self.next_attention = Instant::now() + ATTEND_EVERY;
            self.read().await?;
        }
    }

    /// Between two transactions. If this `is_last`, what has arrived is committed whatever the policy says.
    async fn attend(&mut self, is_last: bool) -> Result<()> {
        if !self.attend_to_errand().await? {
            return Ok(());
        }
        self.take_orders().await?;
        let is_due = is_last || self.is_commit_due();
        let is_in_doubt = self.followers.values().any(|follower| follower.is_lost);
        if is_due || is_in_doubt || Instant::now() >= self.next_look {
            if self.look().await? {
                return self.rewind().await;
            }
            if !is_last && self.start_errand() {
                return Ok(());
            }
        }
        self.patience = None;
        if (is_due && self.has_caught_up()) || self.waiting_events == 0 {
            self.commit(vec![]).await?;
        }
        self.answer_syncs().await
    }

    fn note_table<T>(&self, table: &str, change: impl FnOnce(&mut TableProgress) -> T) -> T {
        self.lease.presence.note(|progress| change(progress.tables.entry(table.into()).or_default()))
    }

    fn pipe_name(&self) -> &str {
        &self.lease.pipe.definition.name
    }

    async fn save(&mut self) -> Result<()> {
        if self.record != self.saved {
            let ledger = self.lease.writer.runs.ledger();
            ledger.save_source_state(self.pipe_name(), self.lease.presence.producer(), &self.record).await?;
            self.saved = self.record.clone();
        }
        Ok(())
    }
}
