//! Copies tables from a snapshot into runs that replace their mirrors. Nothing here commits.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::datatypes::Schema;
use futures::future::try_join_all;
use lakerun_base::budget::MIB;
use lakerun_base::{Error, Reason, Result};
use lakerun_ledger::Run;
use lakerun_model::format::Format;
use lakerun_model::layout::Layout;
use lakerun_pipes::{Lease, Opening, Target, is_permanent};
use parking_lot::Mutex;

use super::catalog::{Catalog, SourceTable};
use super::connection::Connection;
use super::shape::Difference;
use super::snapshot::{Piece, Snapshot, pieces};
use super::source::PostgresSource;

/// What the budget must have for each connection that reads.
const BYTES_PER_READER: usize = 64 * MIB;
const MAX_READERS: usize = 8;

/// Whether an error is of one table, and would come again.
pub fn is_trouble_of_table(error: &Error) -> bool {
    use Reason::{
        AccessDenied, CatalogManaged, CorruptTable, LimitExceeded, PathNotAllowed, RequestRefused, UnsafeStore,
    };
    is_permanent(error)
        || [AccessDenied, CatalogManaged, CorruptTable, LimitExceeded, PathNotAllowed, RequestRefused, UnsafeStore]
            .contains(&error.reason)
}

/// A run whose streams are all sealed.
pub struct Staged {
    pub target: Target,
    pub run: Run,
    pub layout: Layout,
    pub streams: usize,
}

pub enum Outcome {
    Staged(Box<Staged>),
    /// The table has changed in a way that may have spoiled the copy.
    Outdated,
    Failed(Error),
}

struct Job {
    table: Arc<SourceTable>,
    run: Run,
    layout: Layout,
    pieces: Vec<Piece>,
    failure: Mutex<Option<Error>>,
}

struct Copier<'a> {
    lease: &'a Lease,
    source: &'a PostgresSource,
    snapshot: &'a Snapshot,
    readers: usize,
}

impl Copier<'_> {
    async fn begin(&self, connection: &mut Connection, table: &Arc<SourceTable>) -> Result<(Job, Target)> {
        let writer = &self.lease.writer;
        let pieces = pieces(connection, table, self.readers as u64).await?;
        let mut target = Target::find(writer, table.destination.table.clone(), false).await?;
        let format = target.layout.as_ref().map(|layout| layout.format).or(writer.definition.format);
        let columns = table.shape.fields(format.unwrap_or(Format::Iceberg));
        let opening = Opening { columns, partition_by: table.destination.partition_by.clone(), keys: None };
        let run = target.begin_copy(writer, &opening).await?;
        let layout = run.layout().cloned().ok_or_else(|| Error::internal("a copy's run has no layout"))?;
        Ok((Job { table: table.clone(), run, layout, pieces, failure: Mutex::default() }, target))
    }

    async fn copy_piece(&self, connection: &mut Connection, job: &Job, piece: Piece) -> Result<()> {
        let Lease { writer, presence, .. } = self.lease;
        let Job { run, layout, table, .. } = job;
        let schema = Arc::new(Schema::new(job.table.shape.fields(layout.format)));
        let mut attempt =
            writer.runs.start_attempt(&writer.caller, &run.id, &format!("piece-{}", piece.number)).await?;
        attempt.set_schema(&schema).await?;
        let mut rows = self.snapshot.read(connection, &job.table, piece, schema).await?;
        let mut count = 0;
        while let Some(batch) = rows.next().await? {
            let more = batch.num_rows() as u64;
            attempt.write(batch).await?;
            count += more;
            presence.note(|progress| {
                progress.tables.entry(table.destination.table.clone()).or_default().copied_rows += more
            });
        }
        attempt.seal(count).await.map(drop)
    }

    async fn read_pieces(&self, waiting: &Mutex<VecDeque<(&Job, Piece)>>) -> Result<()> {
        let mut idle = None;
        loop {
            let Some((job, piece)) = waiting.lock().pop_front() else { return Ok(()) };
            if job.failure.lock().is_some() {
                continue;
            }
            let mut connection = match idle.take() {
                Some(connection) => connection,
                None => Connection::open(&self.source.address).await?,
            };
            match self.copy_piece(&mut connection, job, piece).await {
                Ok(()) => idle = Some(connection),
                Err(error) if is_trouble_of_table(&error) => *job.failure.lock() = Some(error),
                Err(error) => return Err(error),
            }
        }
    }

    /// `now` was read after the table's rows.
    async fn finish(&self, job: Job, target: Target, now: &Catalog) -> Result<Outcome> {
        let Job { table, run, layout, pieces, failure } = job;
        let staged = Staged { target, run, layout, streams: pieces.len() };
        let difference = now.table(&table.destination.table).map(|now| {
            let mut before = table.shape.clone();
            // Partitions that are new since the snapshot take no row of it away.
            before.files.extend(before.new_partitions(&now.shape));
            before.files.sort();
            before.difference_to(&now.shape, &[])
        });
        let outcome = match (failure.into_inner(), difference) {
            (None, Some(Difference::None | Difference::InPlace)) => return Ok(Outcome::Staged(staged.into())),
            (Some(error), Some(Difference::None)) => Outcome::Failed(error),
            _ => Outcome::Outdated,
        };
        let writer = &self.lease.writer;
        writer.runs.abort(&writer.caller, &staged.run.id, "the copy was given up").await.map(|_| outcome)
    }
}

/// `tables` are of the snapshot's catalog. An error leaves open runs, which end with the lease.
pub async fn copy(
    lease: &Lease,
    source: &PostgresSource,
    snapshot: &Snapshot,
    tables: Vec<Arc<SourceTable>>,
) -> Result<Vec<(Arc<SourceTable>, Outcome)>> {
    let runs = &lease.writer.runs;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let readers = (cores + 1).min(runs.budget().bytes() / BYTES_PER_READER).clamp(1, MAX_READERS);
    let copier = Copier { lease, source, snapshot, readers };
    let mut control = Connection::open(&source.address).await?;
    let mut outcomes = Vec::new();
    let mut jobs = Vec::new();
    let mut targets = Vec::new();
    for table in tables {
        match copier.begin(&mut control, &table).await {
            Ok((job, target)) => {
                jobs.push(job);
                targets.push(target);
            }
            Err(error) if is_trouble_of_table(&error) => outcomes.push((table, Outcome::Failed(error))),
            Err(error) => return Err(error),
        }
    }
    let mut waiting = Vec::new();
    for job in &jobs {
        waiting.extend(job.pieces.iter().map(|piece| (job, *piece)));
    }
    // The large tables go first, so that no reader is left with one at the end.
    waiting.sort_by_key(|(job, _)| std::cmp::Reverse(job.table.estimated_rows));
    let waiting = Mutex::new(waiting.into());
    let open: Vec<_> = jobs.iter().map(|job| &job.run).collect();
    let reads: Vec<_> = (0..readers).map(|_| copier.read_pieces(&waiting)).collect();
    runs.renewing_all(&open, try_join_all(reads)).await?;
    drop(waiting);

    let now = Catalog::read_now(&mut Connection::open(&source.address).await?, source, &lease.mapping).await?;
    for (job, target) in jobs.into_iter().zip(targets) {
        outcomes.push((job.table.clone(), copier.finish(job, target, &now).await?));
    }
    Ok(outcomes)
}
