//! Rows of JSON or CSV that are wholly in memory, such as the body of a request.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{FieldRef, Fields, Schema};
use csv::StringRecord;
use serde_json::value::RawValue;

use crate::json::{columns, observe_members};
use crate::shape::{Members, Shape, convert, is_verbatim};

enum Records<'a> {
    Json(Vec<&'a RawValue>),
    Csv { names: Vec<String>, rows: Vec<StringRecord> },
}

pub struct Body<'a> {
    text: &'a str,
    records: Records<'a>,
}

/// An open quote swallows whatever follows the last record.
fn has_open_quote(last_record: &[u8], delimiter: u8) -> bool {
    let with_more = std::io::Read::chain(last_record, &b"\n\nmore"[..]);
    let mut reader =
        csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).has_headers(false).from_reader(with_more);
    !last_record.trim_ascii().is_empty() && reader.byte_records().count() == 1
}

impl<'a> Body<'a> {
    /// Objects, one after another or in one array.
    pub fn of_json(text: &'a str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let records = match text.trim_start().starts_with('[') {
            true => serde_json::from_str(text),
            false => serde_json::Deserializer::from_str(text).into_iter().collect(),
        };
        let records = records.context("it is not JSON")?;
        Ok(Self { text, records: Records::Json(records) })
    }

    /// With a header. An empty field is null, and a row with nothing in it is left out.
    pub fn of_csv(text: &'a str, delimiter: u8) -> Result<Self> {
        let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).from_reader(text.as_bytes());
        let names: Vec<_> = reader.headers()?.iter().map(|name| name.trim().to_owned()).collect();
        let mut seen = std::collections::HashSet::new();
        for (index, name) in names.iter().enumerate() {
            ensure!(!name.is_empty(), "line 1, column {}: the header has no name there", index + 1);
            ensure!(seen.insert(name), "line 1: the header has the column {name:?} twice");
        }
        let has_other_delimiter = matches!(&names[..], [only] if only.contains([',', ';', '\t', '|']));
        ensure!(!has_other_delimiter, "line 1: the header seems to have another delimiter; give it as ?delimiter=");
        let mut rows: Vec<_> = reader.records().collect::<Result<_, _>>()?;
        let width = names.len();
        // With one column, only `""` can say null.
        rows.retain(|row| width == 1 || !row.as_slice().trim().is_empty());
        let uneven = rows.iter().map(StringRecord::len).enumerate().find(|(_, fields)| *fields != width);
        let last_row = rows.len().checked_sub(1);
        let last_start = rows.last().and_then(StringRecord::position).map_or(0, |position| position.byte() as usize);
        let body = Self { text, records: Records::Csv { names, rows } };
        if has_open_quote(&text.as_bytes()[last_start.min(text.len())..], delimiter) {
            anyhow::bail!("line {}: a quote is never closed", last_row.map_or(1, |row| body.line_of(row)));
        }
        match uneven {
            None => Ok(body),
            Some((row, fields)) => anyhow::bail!(
                "line {}, column {}: the line has {fields} fields, and the header has {width}",
                body.line_of(row),
                fields.min(width) + 1
            ),
        }
    }

    pub fn row_count(&self) -> usize {
        match &self.records {
            Records::Json(records) => records.len(),
            Records::Csv { rows, .. } => rows.len(),
        }
    }

    /// The line on which a row starts. The first row is 0.
    pub fn line_of(&self, row: usize) -> usize {
        let start = match &self.records {
            Records::Json(records) => records.get(row).map(|it| it.get().as_ptr().addr() - self.text.as_ptr().addr()),
            Records::Csv { rows, .. } => rows.get(row).and_then(|it| Some(it.position()?.byte() as usize)),
        };
        let (before, rest) = self.text.as_bytes().split_at(start.unwrap_or(0).min(self.text.len()));
        let blank = rest.iter().take_while(|byte| b"\r\n".contains(byte));
        1 + before.iter().chain(blank).filter(|byte| **byte == b'\n').count()
    }

    /// The first `count` rows. A column whose values do not all have the type that `table` gives it stays text.
    pub fn batch(&self, count: usize, table: Option<&Fields>) -> Result<RecordBatch> {
        let mut members = Members::default();
        let (fields, arrays) = match &self.records {
            Records::Json(records) => {
                for (row, record) in records.iter().take(count).enumerate() {
                    observe_members(&mut members, record, 0).with_context(|| format!("line {}", self.line_of(row)))?;
                }
                let fields = members.fields(table);
                let cells = fields.len().saturating_mul(count);
                ensure!(cells <= self.text.len().max(1 << 20), "its rows have too few of their keys in common");
                let arrays = columns(&Vec::from_iter(records.iter().take(count).copied().map(Some)), &fields)?;
                (fields, arrays)
            }
            Records::Csv { names, rows } => {
                let texts = |at| rows.iter().take(count).map(move |row| row.get(at).filter(|text| !text.is_empty()));
                for (at, name) in names.iter().enumerate() {
                    let shape = members.entry(name);
                    texts(at).flatten().for_each(|text| shape.widen(Shape::of_text(text.trim())));
                }
                let fields = members.fields(table);
                // Padding around a number, date or boolean is not part of it. Text keeps its own.
                let column = |(at, field): (usize, &FieldRef)| {
                    let is_verbatim = is_verbatim(field);
                    let values = texts(at).map(|text| text.map(|text| if is_verbatim { text } else { text.trim() }));
                    convert(values.collect(), field.data_type())
                };
                let arrays = fields.iter().enumerate().map(column).collect::<Result<_>>()?;
                (fields, arrays)
            }
        };
        let shape = RecordBatchOptions::new().with_row_count(Some(count));
        Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &shape)?)
    }
}

#[cfg(test)]
mod tests {
    use super::Body;

    #[test]
    fn a_row_is_found_on_its_line() {
        let lines = |body: Body| Vec::from_iter((0..body.row_count()).map(|row| body.line_of(row)));
        assert_eq!(lines(Body::of_json("{}\n\n{\n}\n{}").unwrap()), [1, 3, 5]);
        assert_eq!(lines(Body::of_json("[\n{},{},\n{}]").unwrap()), [2, 2, 3]);
        assert_eq!(lines(Body::of_csv("a,b\r\n1,\"x\ny\"\r\n\r\n2,z\r\n", b',').unwrap()), [2, 5]);
    }
}
