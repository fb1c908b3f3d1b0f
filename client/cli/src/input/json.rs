//! JSON objects, one after another or in one array.

use std::io::BufRead;

use anyhow::{Context, Result};
use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use lakerun_decoders::json::{columns, observe_members};
use lakerun_decoders::shape::Members;
use serde::Deserializer;
use serde::de::{SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::text::TextFile;
use super::{BATCH_BYTES, BATCH_ROWS, Emit};

/// Hands over an array's items one at a time, since the array may be larger than memory.
struct Items<F>(F);

impl<'a, F: FnMut(Box<RawValue>) -> Result<()>> Visitor<'a> for Items<F> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            (self.0)(item).map_err(|error| serde::de::Error::custom(format!("{error:#}")))?;
        }
        Ok(())
    }
}

fn each_record(mut text: impl BufRead, mut visit: impl FnMut(Box<RawValue>) -> Result<()>) -> Result<()> {
    let is_array = text.fill_buf()?.trim_ascii_start().starts_with(b"[");
    let mut reader = serde_json::Deserializer::from_reader(text);
    if is_array {
        reader.deserialize_seq(Items(visit))?;
        return Ok(reader.end()?);
    }
    reader.into_iter().try_for_each(|record| visit(record?))
}

/// Adds the file's keys to `members`, and returns the number of its records.
pub fn inspect(file: &TextFile, members: &mut Members) -> Result<u64> {
    let mut number = 0;
    each_record(file.open()?.0, |record| {
        number += 1;
        observe_members(members, &record, 0).with_context(|| place_of(file, number - 1).unwrap_or_default())
    })?;
    Ok(number)
}

/// Where a record starts: its line, if every record has a line to itself. The first record is 0.
pub fn place_of(file: &TextFile, record: u64) -> Result<String> {
    let mut seen = 0;
    for (at, line) in file.open()?.0.lines().enumerate() {
        match line?.trim().trim_end_matches(',') {
            "" | "[" => {}
            text if !text.starts_with('{') || serde_json::from_str::<&RawValue>(text).is_err() => break,
            _ if seen == record => return Ok(format!("line {}", at + 1)),
            _ => seen += 1,
        }
    }
    Ok(format!("record {}", record + 1))
}

pub fn read(file: &TextFile, schema: &SchemaRef, emit: Emit) -> Result<()> {
    let (text, position) = file.open()?;
    let mut flush = |records: Vec<Box<RawValue>>| {
        let objects: Vec<_> = records.iter().map(|record| Some(&**record)).collect();
        let shape = RecordBatchOptions::new().with_row_count(Some(records.len()));
        emit(
            RecordBatch::try_new_with_options(schema.clone(), columns(&objects, schema.fields())?, &shape)?,
            position.get()?,
        )
    };
    let mut records = Vec::new();
    let mut bytes = 0;
    each_record(text, |record| {
        bytes += record.get().len() + 8 * schema.fields().len();
        records.push(record);
        if bytes >= BATCH_BYTES || records.len() >= BATCH_ROWS {
            bytes = 0;
            flush(std::mem::take(&mut records))?;
        }
        Ok(())
    })?;
    flush(records)
}
