//! Bad events, as rows of a table of their own.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use arrow::json::LineDelimitedWriter;
use arrow::util::display::array_value_to_string;
use lakerun_base::{Error, Result};

use crate::envelope::Events;
use crate::lanes::Offset;
use crate::writer::Writer;

pub(crate) struct DeadLetter {
    /// One event.
    pub event: Events,
    pub target: Option<String>,
    pub why: Error,
}

/// The whole event as JSON, with every value as text if JSON has no form for one of them.
fn json(event: &RecordBatch) -> String {
    let mut writer = LineDelimitedWriter::new(Vec::new());
    if writer.write(event).and_then(|()| writer.finish()).is_ok() {
        return String::from_utf8_lossy(writer.into_inner().trim_ascii_end()).into();
    }
    let values =
        event.columns().iter().map(|array| array_value_to_string(array, 0).unwrap_or_else(|it| it.to_string()));
    serde_json::Value::from_iter(event.schema_ref().fields().iter().map(|field| field.name()).zip(values)).to_string()
}

/// Events for the dead-letter table. `letters` are in order of position.
/// For a source with lanes, the lane stands as the producer, and the offset as the position.
pub(crate) fn as_events(writer: &Writer, producer: &str, now_ms: i64, letters: &[DeadLetter]) -> Result<Vec<Events>> {
    let text = |text: &dyn Fn(&DeadLetter) -> Option<String>| {
        Arc::new(StringArray::from_iter(letters.iter().map(text))) as ArrayRef
    };
    let positions: ArrayRef = Arc::new(Int64Array::from_iter_values(letters.iter().map(|it| it.event.first())));
    let origin = |letter: &DeadLetter| {
        let position = letter.event.first();
        writer.offset_at(position).unwrap_or_else(|| Offset { lane: producer.into(), offset: position })
    };
    let now = TimestampMicrosecondArray::from_value(now_ms * 1000, letters.len()).with_timezone("UTC");
    Events::split(&RecordBatch::try_from_iter([
        ("_table", text(&|_| Some("lakerun.dead_letters".into()))),
        ("_position", positions),
        ("pipe", text(&|_| Some(writer.definition.name.clone()))),
        ("producer", text(&|it| Some(origin(it).lane.to_string()))),
        ("position", Arc::new(Int64Array::from_iter_values(letters.iter().map(|it| origin(it).offset)))),
        ("source_table", text(&|it| Some(it.event.source.to_string()))),
        ("target_table", text(&|it| it.target.clone())),
        ("reason", text(&|it| Some(it.why.to_string()))),
        ("event", text(&|it| Some(json(&it.event.batch)))),
        ("rejected_at", Arc::new(now)),
    ])?)
}
