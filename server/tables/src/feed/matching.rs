//! Matches the rows that a commit has removed with those that it has added, within the memory budget.
//!
//! It goes in rounds, and each takes the rows that the one before has left: by row id, then by all values, then by key.
//! Two rows that match are no change if they are equal, and otherwise an update. The rest are deletes and inserts.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt64Array};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::row::{RowConverter, Rows, SortField};
use futures::TryStreamExt;
use lakerun_base::Result;
use lakerun_base::budget::Budget;
use lakerun_base::cpu::compute;
use lakerun_model::size::bytes_of;
use lakerun_rows::read::Batches;
use lakerun_rows::write::Limits;

use crate::buckets::{Buckets, LoadedBucket, ROUTE, Side};
use crate::rewrite::ChangeType;
use crate::small_batches::MIN_BATCH_BYTES;

/// Bytes that are equal exactly when the values are.
pub(super) fn encode(columns: &[ArrayRef]) -> Result<Rows> {
    let types = columns.iter().map(|column| SortField::new(column.data_type().clone()));
    Ok(RowConverter::new(types.collect())?.convert_columns(columns)?)
}

/// What rows must have in common to match. Batches have the table's columns, then any row id, and then their route.
#[derive(Clone)]
enum Round {
    /// At this index. A row that has none matches no other.
    RowId(usize),
    Columns(Vec<usize>),
}

impl Round {
    fn encode(&self, batch: &RecordBatch) -> Result<Rows> {
        let indices = match self {
            Self::RowId(index) => std::slice::from_ref(index),
            Self::Columns(indices) => indices,
        };
        let columns: Vec<_> = indices.iter().map(|index| batch.column(*index).clone()).collect();
        encode(&columns)
    }

    fn can_match(&self, batch: &RecordBatch, row: usize) -> bool {
        !matches!(self, Self::RowId(index) if batch.column(*index).is_null(row))
    }

    /// With this round's routes, in place of any that it has.
    fn routed(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let hasher = foldhash::quality::FixedState::default();
        let keys = self.encode(batch)?;
        // Rows that can match none are spread, so that they do not make one large bucket.
        let route =
            |row| if self.can_match(batch, row) { hasher.hash_one(keys.row(row).data()) } else { hasher.hash_one(row) };
        let routes: ArrayRef = Arc::new(UInt64Array::from_iter_values((0..batch.num_rows()).map(route)));
        let own = batch.schema_ref().fields().iter().cloned().zip(batch.columns().iter().cloned());
        let all = own
            .filter(|(field, _)| field.name() != ROUTE)
            .chain([(Field::new(ROUTE, DataType::UInt64, false).into(), routes)]);
        let (fields, columns): (Vec<_>, _) = all.unzip();
        Ok(RecordBatch::try_new(Schema::new(fields).into(), columns)?)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Unmatched,
    Unchanged,
    Updated,
}

/// For each batch, the fate of each of its rows.
type Fates = Vec<Vec<Fate>>;

/// Returns the fates of the old rows and of the new ones. `values` compares whole rows.
fn match_rows(bucket: &LoadedBucket, round: &Round, values: &Round) -> Result<[Fates; 2]> {
    let encode =
        |batches: &[RecordBatch], by: &Round| batches.iter().map(|batch| by.encode(batch)).collect::<Result<Vec<_>>>();
    let [old_keys, new_keys] = [encode(&bucket.old, round)?, encode(&bucket.changes, round)?];
    let by_values = matches!((round, values), (Round::Columns(a), Round::Columns(b)) if a == b);
    let whole = if by_values { None } else { Some([encode(&bucket.old, values)?, encode(&bucket.changes, values)?]) };
    let [mut old, mut new] = [&bucket.old, &bucket.changes]
        .map(|side| Fates::from_iter(side.iter().map(|batch| vec![Fate::Unmatched; batch.num_rows()])));

    let mut waiting = foldhash::HashMap::<&[u8], Vec<(usize, usize)>>::default();
    for (index, batch) in bucket.old.iter().enumerate() {
        for row in (0..batch.num_rows()).filter(|row| round.can_match(batch, *row)) {
            waiting.entry(old_keys[index].row(row).data()).or_default().push((index, row));
        }
    }
    for (index, keys) in new_keys.iter().enumerate() {
        for (row, key) in keys.iter().enumerate() {
            let Some((old_index, old_row)) = waiting.get_mut(key.data()).and_then(Vec::pop) else { continue };
            let is_equal = whole
                .as_ref()
                .is_none_or(|[old, new]| old[old_index].row(old_row).data() == new[index].row(row).data());
            let fate = if is_equal { Fate::Unchanged } else { Fate::Updated };
            old[old_index][old_row] = fate;
            new[index][row] = fate;
        }
    }
    Ok([old, new])
}

/// Small batches are joined. Each split has cut them into many, and the next round would cut them again.
fn with_fate(batches: &[RecordBatch], fates: &Fates, wanted: Fate) -> Result<Vec<RecordBatch>> {
    let mut groups: Vec<(usize, Vec<RecordBatch>)> = Vec::new();
    for (batch, fates) in batches.iter().zip(fates).filter(|(_, fates)| fates.contains(&wanted)) {
        let rows = filter_record_batch(batch, &fates.iter().map(|fate| *fate == wanted).collect::<BooleanArray>())?;
        match groups.last_mut().filter(|(bytes, _)| *bytes < MIN_BATCH_BYTES) {
            Some((bytes, group)) => {
                *bytes += bytes_of(&rows);
                group.push(rows);
            }
            None => groups.push((bytes_of(&rows), vec![rows])),
        }
    }
    groups.into_iter().map(|(_, group)| Ok(concat_batches(group[0].schema_ref(), &group)?)).collect()
}

/// The changes that one bucket has shown.
pub(super) struct Changes {
    pub batches: Vec<(ChangeType, RecordBatch)>,
    /// Holds the memory that they take.
    _bucket: LoadedBucket,
}

pub(super) struct Matching {
    /// The first is in progress. Each has the rows that have come to it.
    rounds: VecDeque<(Round, Buckets)>,
    values: Round,
}

impl Matching {
    pub fn new(columns: usize, has_row_ids: bool, keys: &[usize], budget: &Arc<Budget>, limits: &Limits) -> Self {
        let values = Round::Columns((0..columns).collect());
        let by_key = (!keys.is_empty()).then(|| Round::Columns(keys.into()));
        let rounds = [has_row_ids.then_some(Round::RowId(columns)), Some(values.clone()), by_key];
        Self {
            rounds: rounds.into_iter().flatten().map(|round| (round, Buckets::new(budget, limits))).collect(),
            values,
        }
    }

    pub async fn take(&mut self, removed: Batches, added: Batches) -> Result<()> {
        let mut both = futures::stream::select(
            removed.map_ok(|batch| (Side::Old, batch)),
            added.map_ok(|batch| (Side::Changes, batch)),
        );
        while let Some((side, batch)) = both.try_next().await? {
            self.push(0, side, batch).await?;
        }
        Ok(())
    }

    pub async fn take_batch(&mut self, side: Side, batch: RecordBatch) -> Result<()> {
        self.push(0, side, batch).await
    }

    async fn push(&mut self, round: usize, side: Side, batch: RecordBatch) -> Result<()> {
        let will_wait = self.rounds[0].1.has_waiting();
        let (round, buckets) = &mut self.rounds[round];
        let round = round.clone();
        let batch = compute(move || round.routed(&batch)).await?;
        if will_wait { buckets.push_to_disk(side, batch).await } else { buckets.push(side, batch).await }
    }

    /// Drop each result before asking for the next.
    pub async fn next(&mut self) -> Result<Option<Changes>> {
        let (round, bucket) = loop {
            let Some((round, buckets)) = self.rounds.front_mut() else { return Ok(None) };
            match buckets.next().await? {
                Some(bucket) => break (round.clone(), bucket),
                None => self.rounds.pop_front(),
            };
        };
        let values = self.values.clone();
        let (bucket, [old, new]) =
            compute(move || match_rows(&bucket, &round, &values).map(|fates| (bucket, fates))).await?;
        let mut batches = Vec::new();
        let sides = [
            (Side::Old, &bucket.old, old, ChangeType::UpdatePreimage, ChangeType::Delete),
            (Side::Changes, &bucket.changes, new, ChangeType::UpdatePostimage, ChangeType::Insert),
        ];
        for (side, rows, fates, if_updated, if_unmatched) in sides {
            batches.extend(with_fate(rows, &fates, Fate::Updated)?.into_iter().map(|batch| (if_updated, batch)));
            for batch in with_fate(rows, &fates, Fate::Unmatched)? {
                if self.rounds.len() > 1 {
                    self.push(1, side, batch).await?;
                } else {
                    batches.push((if_unmatched, batch));
                }
            }
        }
        Ok(Some(Changes { batches, _bucket: bucket }))
    }
}
