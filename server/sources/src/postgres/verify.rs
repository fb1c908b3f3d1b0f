//! Compares tables with their source, at one place in its WAL.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::row::{RowConverter, SortField};
use futures::TryStreamExt;
use lakerun_base::cpu::compute;
use lakerun_base::{Result, error, fail};
use lakerun_model::predicate::Predicate;
use lakerun_model::table::State;
use lakerun_pipes::Lease;
use lakerun_rows::read::{Scan, Split};

use super::catalog::{Catalog, SourceTable};
use super::connection::Connection;
use super::shape::Difference;
use super::snapshot::{Piece, Snapshot};
use super::source::PostgresSource;
use crate::orders::{Comparison, Digest};

fn digest_of(batch: &RecordBatch) -> Result<Digest> {
    let fields = batch.columns().iter().map(|column| SortField::new(column.data_type().clone()));
    let rows = RowConverter::new(fields.collect())?.convert_columns(batch.columns())?;
    let hasher = foldhash::quality::FixedState::default();
    let checksum = rows.iter().map(|row| hasher.hash_one(row.as_ref())).fold(0, u64::wrapping_add);
    Ok(Digest { rows: batch.num_rows() as u64, checksum })
}

impl Digest {
    async fn add(&mut self, batch: RecordBatch) -> Result<()> {
        let more = compute(move || digest_of(&batch)).await?;
        *self = Self { rows: self.rows + more.rows, checksum: self.checksum.wrapping_add(more.checksum) };
        Ok(())
    }
}

pub struct Verification {
    pub lease: Arc<Lease>,
    pub source: Arc<PostgresSource>,
    pub snapshot: Snapshot,
}

impl Verification {
    /// Of the source, and of the lake.
    async fn digests(&self, table: &SourceTable, state: &dyn State) -> Result<[Digest; 2]> {
        if !table.shape.is_shape_of(state.layout()) {
            fail!(SchemaMismatch, "its columns are not those of its source");
        }
        let listing = state.view()?.list(&Predicate::Anything).await?;
        let budget = self.lease.writer.runs.budget().clone();
        let scan = Scan::new(listing, state.layout().fields.clone(), Predicate::Anything, budget)?;
        let [mut of_source, mut of_lake] = [Digest::default(); 2];
        let mut connection = Connection::open(&self.source.address).await?;
        let mut rows = self.snapshot.read(&mut connection, table, Piece::default(), scan.schema()).await?;
        while let Some(batch) = rows.next().await? {
            of_source.add(batch).await?;
        }
        let mut batches = scan.read(Split::default());
        while let Some(batch) = batches.try_next().await? {
            of_lake.add(batch).await?;
        }
        if of_source != of_lake {
            let now = Catalog::read_now(&mut connection, &self.source, &self.lease.mapping).await?;
            let is_same = |now: &Arc<SourceTable>| table.shape.difference_to(&now.shape, &[]) == Difference::None;
            if !now.table(&table.destination.table).is_some_and(is_same) {
                fail!(Conflict, "its source was altered during the comparison");
            }
        }
        Ok([of_source, of_lake])
    }

    /// Each table comes with its version at the snapshot, or with why it has none.
    pub async fn compare(self, tables: Vec<(String, Result<Box<dyn State>>)>) -> Vec<Comparison> {
        let mut comparisons = Vec::new();
        for (table, state) in tables {
            let digests = match (self.snapshot.catalog.table(&table), state) {
                (_, Err(error)) => Err(error),
                (None, _) => Err(error!(TableNotFound, "its source is gone")),
                (Some(source), Ok(state)) => self.digests(source, &*state).await,
            };
            comparisons.push(Comparison { table, digests: digests.map_err(|error| error.to_string()) });
        }
        comparisons
    }
}
