//! The Debezium decoder, as its fuzz target calls it.

use anyhow::Result;
use arrow::array::RecordBatch;

use super::columns;
use super::debezium::Debezium;

/// Lines that are no events are left out.
#[doc(hidden)]
pub fn debezium_batches(lines: &str) -> Result<Vec<RecordBatch>> {
    let mut decoder = Debezium::new(vec![]);
    let events = lines.lines().zip(1..).filter_map(|(line, position)| decoder.event(line, position).ok()?);
    columns::batches(&events.collect::<Vec<_>>())
}
