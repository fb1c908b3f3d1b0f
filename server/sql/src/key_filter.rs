//! Keeps from a join the rows of a table whose keys the other side lacks, so that they never travel to a worker.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::DataType;
use futures::{StreamExt, TryStreamExt};
use lakerun_base::Result;
use lakerun_base::budget::{Budget, Loan};
use lakerun_base::cpu::compute;
use lakerun_rows::read::Batches;
use lakerun_tables::merge::hash_keys;

use crate::input::Input;

/// The memory for each key's hash, in a hash table that may be half empty.
const BYTES_PER_KEY: usize = 20;

/// A column of the table and one of the source that must be equal, by their indices.
pub(crate) struct KeyPart {
    pub in_table: usize,
    pub in_source: usize,
    /// Both can be cast to it without loss.
    pub common_type: DataType,
}

pub(crate) struct KeyFilter {
    parts: Vec<KeyPart>,
    hashes: foldhash::HashSet<u64>,
    _loan: Loan,
}

fn hashes_of(batch: &RecordBatch, indices: impl Iterator<Item = usize>, parts: &[KeyPart]) -> Result<Vec<u64>> {
    let key = indices.zip(parts).map(|(index, part)| cast(batch.column(index), &part.common_type));
    hash_keys(&key.collect::<Result<Vec<_>, _>>()?)
}

impl KeyFilter {
    /// `None` if there is no key, or the source has too many rows.
    pub async fn of(source: &Input, parts: Vec<KeyPart>, budget: &Arc<Budget>) -> Result<Option<Arc<Self>>> {
        let bytes = (source.rows as usize).saturating_mul(BYTES_PER_KEY);
        let mut loan = Loan::new(budget.clone());
        if parts.is_empty() || bytes > budget.lendable_bytes() / 16 || !loan.try_resize(bytes) {
            return Ok(None);
        }
        let mut hashes = foldhash::HashSet::default();
        let mut batches = source.read((0..source.schema.fields().len()).collect());
        while let Some(batch) = batches.try_next().await? {
            hashes.extend(hashes_of(&batch, parts.iter().map(|part| part.in_source), &parts)?);
        }
        Ok(Some(Arc::new(Self { parts, hashes, _loan: loan })))
    }

    /// `batches` have these `columns` of the table. If part of the key is not among them, no row is left out.
    pub fn apply(self: Arc<Self>, batches: Batches, columns: &[usize]) -> Batches {
        let place = |part: &KeyPart| columns.iter().position(|column| *column == part.in_table);
        let Some(indices) = self.parts.iter().map(place).collect::<Option<Arc<[usize]>>>() else { return batches };
        let filter = move |batch: RecordBatch| {
            let this = self.clone();
            let indices = indices.clone();
            compute(move || {
                let hashes = hashes_of(&batch, indices.iter().copied(), &this.parts)?;
                let may_match = BooleanBuffer::collect_bool(hashes.len(), |row| this.hashes.contains(&hashes[row]));
                Ok(filter_record_batch(&batch, &BooleanArray::new(may_match, None))?)
            })
        };
        lakerun_tables::join_small_batches(batches.and_then(filter).boxed())
    }
}
