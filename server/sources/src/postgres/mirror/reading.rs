//! Hands the stream's changes to the tables that follow it.

use lakerun_base::budget::MIB;
use lakerun_base::tasks::side_by_side;
use lakerun_base::{Error, Result};
use pgwire_replication::protocol::ReplicationCopyData;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{CHANGED_WITHOUT_KEY, Mirror, Transaction};
use crate::postgres::copy::is_trouble_of_table;
use crate::postgres::follower::Obstacle;
use crate::postgres::pgoutput::{Change, Message, Relation};
use crate::postgres::slot;
use crate::postgres::stream::Stream;

const BATCH_BYTES: usize = 2 * MIB;
/// For all tables together.
const MAX_GATHERED_BYTES: usize = 16 * MIB;

impl Mirror {
    async fn fill_inbox(&mut self) -> Result<()> {
        if self.stream.is_none() {
            // Only the newest holder may end another's connection.
            self.lease.writer.fence.check().await?;
            slot::evict(&mut self.control, &self.record).await?;
            self.stream = Some(Stream::open(&self.source, &self.saved, self.received).await?);
        }
        if let Some(stream) = &mut self.stream
            && let Ok(chunk) = timeout_at(self.next_attention, stream.next()).await
        {
            self.inbox = chunk?.into();
        }
        Ok(())
    }

    /// Reads until it is time to attend, if possible to the end of a transaction. It never passes an errand's barrier.
    pub(super) async fn read(&mut self) -> Result<()> {
        if self.is_paused() {
            sleep_until(self.next_attention).await;
            return Ok(());
        }
        let barrier = self.errand.barrier().unwrap_or(u64::MAX);
        while self.received < barrier {
            let Some(message) = self.inbox.pop_front() else {
                if Instant::now() >= self.next_attention {
                    break;
                }
                self.fill_inbox().await?;
                continue;
            };
            let data = match &message {
                ReplicationCopyData::XLogData { data, .. } => data,
                ReplicationCopyData::KeepAlive { wal_end, .. } => {
                    if self.transaction.is_none() {
                        self.received = self.received.max(wal_end.as_u64().min(barrier));
                    }
                    continue;
                }
            };
            match Message::parse(data)? {
                Message::Begin { lsn, .. } if lsn >= barrier => {
                    self.received = barrier;
                    self.inbox.push_front(message);
                }
                Message::Begin { lsn, time_ms } => self.transaction = Some(Transaction { lsn, time_ms }),
                Message::Commit { lsn } => {
                    self.transaction = None;
                    self.received = self.received.max(lsn);
                    if self.waiting_events >= self.lease.policy.events || Instant::now() >= self.next_attention {
                        break;
                    }
                }
                Message::Change { oid, change } => self.take_change(oid, &change).await?,
                Message::Truncate { oids } => {
                    for oid in oids {
                        if self.is_new_to(oid) {
                            self.demote(oid, "it was truncated").await?;
                        }
                    }
                }
                Message::Relation(relation) => self.take_relation(&relation).await?,
                Message::Other => {}
            }
        }
        Ok(())
    }

    /// Whether a table follows, and does not yet have the transaction.
    fn is_new_to(&self, oid: u32) -> bool {
        let both = self.followers.get(&oid).zip(self.transaction);
        both.is_some_and(|(follower, transaction)| !follower.is_lost && transaction.lsn >= follower.followed.position)
    }

    async fn take_relation(&mut self, relation: &Relation) -> Result<()> {
        let oid = relation.oid;
        if let Some(root) = self.described_root.take().and_then(|root| self.followers.get_mut(&root)) {
            root.partitions.insert(oid);
        }
        let Some(follower) = self.followers.get(&oid).filter(|_| self.is_new_to(oid)) else { return Ok(()) };
        self.described_root = follower.followed.shape.files.iter().all(|file| file.table != oid).then_some(oid);
        if follower.has_key_of(relation) { Ok(()) } else { self.demote(oid, "its key has changed").await }
    }

    async fn take_change(&mut self, oid: u32, change: &Change<'_>) -> Result<()> {
        self.described_root = None;
        let is_new = self.is_new_to(oid);
        let Some(follower) = self.followers.get_mut(&oid).filter(|_| is_new) else { return Ok(()) };
        let before = follower.gathered_bytes;
        match follower.take(change) {
            Ok(()) => {}
            Err(Obstacle::NoKey) => return self.demote(oid, CHANGED_WITHOUT_KEY).await,
            Err(Obstacle::UnknownColumns) => {
                follower.is_lost = true;
                return Ok(());
            }
        }
        self.gathered_bytes += follower.gathered_bytes - before;
        self.waiting_events += 1;
        let is_full = follower.gathered_bytes >= BATCH_BYTES;
        if follower.waiting_events == 1 {
            let name = follower.target.name.clone();
            self.waiting_since.get_or_insert_with(Instant::now);
            self.note_table(&name, |table| table.waiting_since_ms = self.transaction.map(|it| it.time_ms));
        }
        if self.gathered_bytes >= MAX_GATHERED_BYTES {
            self.flush_all().await
        } else if is_full {
            self.flush(vec![oid]).await
        } else {
            Ok(())
        }
    }

    pub(super) async fn flush_all(&mut self) -> Result<()> {
        self.flush(self.followers.keys().copied().collect()).await
    }

    async fn flush(&mut self, oids: Vec<u32>) -> Result<()> {
        let writer = &self.lease.writer;
        let mut flushes = Vec::new();
        for (oid, follower) in self.followers.iter_mut().filter(|(oid, it)| it.gathered_bytes > 0 && oids.contains(oid))
        {
            flushes.push(async move { (*oid, follower.flush(writer).await) });
        }
        for (oid, flushed) in side_by_side(flushes).await {
            if let Err(error) = flushed {
                self.contain(oid, error).await?;
            }
        }
        self.gathered_bytes = self.followers.values().map(|follower| follower.gathered_bytes).sum();
        Ok(())
    }

    /// One table's trouble leads to a copy of that table, which either mends it or halts it.
    pub(super) async fn contain(&mut self, oid: u32, error: Error) -> Result<()> {
        if is_trouble_of_table(&error) { self.demote(oid, &error.to_string()).await } else { Err(error) }
    }

    /// Gives up every change that is not committed, and has the stream send it again.
    pub(super) async fn rewind(&mut self) -> Result<()> {
        for follower in self.followers.values_mut() {
            follower.discard(&self.lease.writer, "the mirror reads these changes again").await?;
        }
        self.stream = None;
        self.inbox.clear();
        self.transaction = None;
        self.received = self.committed;
        // `waiting_since` stays, so that frequent DDL cannot put the commit off for ever.
        self.waiting_events = 0;
        self.gathered_bytes = 0;
        Ok(())
    }
}
