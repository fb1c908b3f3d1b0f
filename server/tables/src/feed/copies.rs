//! Cancels the rows that a commit has copied from old files to new ones, while both are being read.
//!
//! A copy keeps the order of the rows, so the two sides are walked in step, a batch of each at a time. This only saves
//! work: whatever it does not cancel goes on to the matching, which finds equal rows in any order.

use std::hash::BuildHasher;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::row::Rows;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use lakerun_base::Result;
use lakerun_base::cpu::compute;
use lakerun_rows::read::Batches;

use super::matching::{Matching, encode};
use crate::buckets::Side;

const SIDES: [Side; 2] = [Side::Old, Side::Changes];

/// The rows of a batch that are not yet cancelled or passed on.
struct Tail {
    batch: RecordBatch,
    values: Rows,
    hashes: Vec<u64>,
    start: usize,
}

impl Tail {
    fn new(batch: RecordBatch) -> Result<Self> {
        let values = encode(batch.columns())?;
        let hasher = foldhash::fast::FixedState::default();
        let hashes = values.iter().map(|row| hasher.hash_one(row.data())).collect();
        Ok(Self { batch, values, hashes, start: 0 })
    }

    fn rows(&self) -> std::ops::Range<usize> {
        self.start..self.batch.num_rows()
    }

    fn rest(&self) -> RecordBatch {
        self.batch.slice(self.start, self.rows().len())
    }

    /// Moves past the last cancelled row, and returns the others that lay before it.
    fn pass(&mut self, is_cancelled: &[bool]) -> Result<RecordBatch> {
        let end = is_cancelled.iter().rposition(|it| *it).map_or(self.start, |last| last + 1);
        let others = (self.start..end).filter(|row| !is_cancelled[*row]).map(|row| row as u32);
        self.start = end;
        Ok(take_record_batch(&self.batch, &UInt32Array::from_iter_values(others))?)
    }
}

/// Cancels equal rows in pairs, and returns what each tail has moved past. `None` if no two are equal.
fn cancel([old, new]: &mut [Tail; 2]) -> Result<Option<[RecordBatch; 2]>> {
    // Rows with one hash form a chain, the earliest first.
    let mut first = foldhash::HashMap::with_capacity_and_hasher(old.rows().len(), Default::default());
    let mut next = vec![None; old.hashes.len()];
    for row in old.rows().rev() {
        next[row] = first.insert(old.hashes[row], Some(row)).flatten();
    }
    let mut old_cancelled = vec![false; old.hashes.len()];
    let mut new_cancelled = vec![false; new.hashes.len()];
    for row in new.rows() {
        if let Some(chain) = first.get_mut(&new.hashes[row])
            && let Some(twin) = *chain
            && old.values.row(twin).data() == new.values.row(row).data()
        {
            old_cancelled[twin] = true;
            new_cancelled[row] = true;
            *chain = next[twin];
        }
    }
    if !new_cancelled.contains(&true) {
        return Ok(None);
    }
    Ok(Some([old.pass(&old_cancelled)?, new.pass(&new_cancelled)?]))
}

/// Brings the sides back in step. It moves each in turn, twice as far as the other has just gone.
struct Search {
    side: usize,
    stride: usize,
    moved: usize,
}

impl Search {
    fn start(tails: &[Tail; 2]) -> Self {
        let side = usize::from(tails[1].rows().len() < tails[0].rows().len());
        Self { side, stride: tails[side].rows().len(), moved: 0 }
    }

    fn after(self, rows: usize) -> Self {
        match self.moved + rows {
            moved if moved < self.stride => Self { moved, ..self },
            moved => Self { side: 1 - self.side, stride: 2 * moved, moved: 0 },
        }
    }
}

fn tails_of(batches: Batches) -> BoxStream<'static, Result<Tail>> {
    batches.map_ok(|batch| compute(move || Tail::new(batch))).try_buffered(2).fuse().boxed()
}

/// Gives `matching` the rows of both sides, less pairs of equal rows.
pub(super) async fn take_without_copies(matching: &mut Matching, removed: Batches, added: Batches) -> Result<()> {
    let mut streams = [tails_of(removed), tails_of(added)];
    let mut held = [None, None];
    let mut search = None;
    loop {
        for (tail, stream) in held.iter_mut().zip(&mut streams) {
            if tail.is_none() {
                *tail = stream.try_next().await?;
            }
        }
        let [Some(old), Some(new)] = held else { break };
        let mut tails = [old, new];
        let (mut tails, passed) = compute(move || cancel(&mut tails).map(|passed| (tails, passed))).await?;
        if let Some(passed) = passed {
            search = None;
            for (side, batch) in SIDES.into_iter().zip(passed).filter(|(_, batch)| batch.num_rows() > 0) {
                matching.take_batch(side, batch).await?;
            }
        } else {
            let step = search.unwrap_or_else(|| Search::start(&tails));
            let rest = tails[step.side].rest();
            tails[step.side].start += rest.num_rows();
            matching.take_batch(SIDES[step.side], rest.clone()).await?;
            search = Some(step.after(rest.num_rows()));
        }
        held = tails.map(|tail| (!tail.rows().is_empty()).then_some(tail));
    }
    for ((side, tail), mut stream) in SIDES.into_iter().zip(held).zip(streams) {
        let mut next = tail;
        while let Some(tail) = next {
            matching.take_batch(side, tail.rest()).await?;
            next = stream.try_next().await?;
        }
    }
    Ok(())
}
