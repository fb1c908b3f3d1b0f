//! Joins small batches, each of which would cost its next stage more than its rows do.

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use futures::stream::Fuse;
use futures::{StreamExt, TryStreamExt};
use lakerun_base::Error;
use lakerun_base::budget::MIB;
use lakerun_base::cpu::compute;
use lakerun_rows::read::Batches;

pub(crate) const MIN_BATCH_BYTES: usize = MIB;

pub fn join_small_batches(batches: Batches) -> Batches {
    let next = |mut batches: Fuse<Batches>| async move {
        let mut small = Vec::<RecordBatch>::new();
        let mut bytes = 0;
        while bytes < MIN_BATCH_BYTES
            && let Some(batch) = batches.try_next().await?
        {
            bytes += batch.get_array_memory_size();
            small.push(batch);
        }
        let joined = match small.len() {
            0 | 1 => small.pop(),
            _ => Some(compute(move || Ok(concat_batches(small[0].schema_ref(), &small)?)).await?),
        };
        Ok::<_, Error>(joined.map(|batch| (batch, batches)))
    };
    futures::stream::try_unfold(batches.fuse(), next).boxed()
}
