//! Work on several tables at once.

use futures::StreamExt;

const TABLES_AT_ONCE: usize = 16;

/// Runs each to its end, even if another has failed. The results are in the order of the work.
pub async fn side_by_side<T>(work: Vec<impl Future<Output = T>>) -> Vec<T> {
    futures::stream::iter(work).buffered(TABLES_AT_ONCE).collect().await
}
