//! The replication connection. A task of its own keeps it alive during long commits.

use std::time::Duration;

use lakerun_base::Result;
use lakerun_base::ambient::now_ms;
use lakerun_base::budget::KIB;
use pgwire_replication::Lsn;
use pgwire_replication::protocol::{ReplicationCopyData, parse_copy_data, unix_to_pg_timestamp};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, SILENCE, lost};
use super::record::Record;
use super::source::PostgresSource;

/// Each is one read of the socket, or one large row.
const CHUNKS_AHEAD: usize = 16;
/// Each status asks for a keepalive, which tells how far the database has read.
const STATUS_EVERY: Duration = Duration::from_millis(200);
/// The database sends each change on its own. After a read of less than this, more are left to gather.
const SMALL_READ_BYTES: usize = 32 * KIB;
const GATHER: Duration = Duration::from_millis(2);

type Chunk = Vec<ReplicationCopyData>;

pub struct Stream {
    chunks: mpsc::Receiver<Result<Chunk>>,
    acknowledged: watch::Sender<u64>,
    _pumping: AbortOnDropHandle<()>,
}

struct Pump {
    connection: Connection,
    /// How far the database has sent.
    seen: u64,
}

impl Pump {
    /// A database that shuts down waits until its client has flushed all, or, if that is 0, has written all. So `flushed`
    /// is sent only when it moves.
    async fn send_status(&mut self, flushed: u64) -> Result<()> {
        let mut status = vec![b'r'];
        status.extend([self.seen, flushed, flushed].into_iter().flat_map(u64::to_be_bytes));
        status.extend(unix_to_pg_timestamp(now_ms() * 1000).to_be_bytes());
        status.push(1);
        self.connection.send_copy_data(&status).await
    }

    fn drain(&mut self) -> Result<Chunk> {
        let mut chunk = Vec::new();
        while let Some(message) = self.connection.arrived()? {
            match message.tag {
                b'd' => chunk.push(parse_copy_data(message.payload).map_err(lost)?),
                b'c' | b'C' | b'Z' => return Err(lost("the server has ended the stream")),
                _ => {}
            }
            if let Some(ReplicationCopyData::KeepAlive { wal_end, .. }) = chunk.last() {
                self.seen = wal_end.as_u64();
            }
        }
        Ok(chunk)
    }

    async fn run(mut self, to: &mpsc::Sender<Result<Chunk>>, mut acknowledged: watch::Receiver<u64>) -> Result<()> {
        let mut ticks = tokio::time::interval(STATUS_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut heard = Instant::now();
        loop {
            let has_message = self.connection.has_message();
            tokio::select! {
                _ = ticks.tick() => {
                    if !has_message && heard.elapsed() > SILENCE {
                        return Err(lost("it does not answer"));
                    }
                    self.send_status(0).await?;
                }
                Ok(()) = acknowledged.changed() => {
                    let flushed = *acknowledged.borrow();
                    self.send_status(flushed).await?;
                }
                Ok(room) = to.reserve(), if has_message => {
                    room.send(Ok(self.drain()?));
                    heard = Instant::now();
                }
                count = self.connection.fill(), if !has_message => {
                    heard = Instant::now();
                    if count? < SMALL_READ_BYTES {
                        tokio::time::sleep(GATHER).await;
                    }
                }
            }
        }
    }
}

impl Stream {
    /// It has the transactions whose commit records start at `from` or later.
    pub async fn open(source: &PostgresSource, record: &Record, from: u64) -> Result<Self> {
        let mut connection = Connection::open_for_replication(&source.address).await?;
        let options = format!("proto_version '1', publication_names '{}'", record.publications().join(","));
        connection
            .send(&format!("START_REPLICATION SLOT {} LOGICAL {} ({options})", record.slot, Lsn::from_u64(from)))
            .await?;
        connection.await_tag(b'W').await?;
        let (to, chunks) = mpsc::channel(CHUNKS_AHEAD);
        let (acknowledged, mut acknowledgements) = watch::channel(record.acknowledged);
        acknowledgements.mark_changed();
        let pumping = tokio::spawn(async move {
            if let Err(error) = (Pump { connection, seen: from }).run(&to, acknowledgements).await {
                let _ = to.send(Err(error)).await;
            }
        });
        Ok(Self { chunks, acknowledged, _pumping: AbortOnDropHandle::new(pumping) })
    }

    /// Nothing is lost if it is dropped.
    pub async fn next(&mut self) -> Result<Chunk> {
        self.chunks.recv().await.unwrap_or_else(|| Err(lost("the stream has ended")))
    }

    /// Lets the database drop the WAL before `lsn`.
    pub fn acknowledge(&self, lsn: u64) {
        self.acknowledged.send_if_modified(|known| std::mem::replace(known, lsn) != lsn);
    }
}
