//! Variant columns as JSON text, for the file formats that people read.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::Array;
use arrow::array::StringArray;
use arrow::array::{ArrayRef, AsArray, ListArray, MapArray, RecordBatch, RecordBatchOptions, StructArray};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use lakerun_decoders::variants::{is_json, is_variant, text_field};

/// Writes a field of JSON text into JSON output as the value that it is, and not as a string.
#[derive(Debug)]
pub struct Unquoted;

struct RawText<'a>(&'a StringArray);

impl Encoder for RawText<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        out.extend_from_slice(self.0.value(row).as_bytes());
    }
}

/// The JSON writer would not tell such a map's keys from its values.
struct MapOfJson<'a> {
    map: &'a MapArray,
    keys: NullableEncoder<'a>,
    values: NullableEncoder<'a>,
}

impl Encoder for MapOfJson<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let [start, end] = [row, row + 1].map(|at| self.map.value_offsets()[at] as usize);
        out.push(b'{');
        for entry in start..end {
            if entry > start {
                out.push(b',');
            }
            self.keys.encode(entry, out);
            out.push(b':');
            if self.values.is_null(entry) { out.extend(b"null") } else { self.values.encode(entry, out) }
        }
        out.push(b'}');
    }
}

/// For the elements of a list, the JSON writer names the list's field.
fn innermost(field: &Field) -> &Field {
    match field.data_type() {
        DataType::List(item) => innermost(item),
        _ => field,
    }
}

impl EncoderFactory for Unquoted {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        if let Some(map) = array.as_map_opt()
            && let [key, value] = &map.entries().fields()[..]
            && *key.data_type() == DataType::Utf8
            && is_json(innermost(value))
        {
            let keys = make_encoder(key, map.keys(), options)?;
            let values = make_encoder(value, map.values(), options)?;
            return Ok(Some(NullableEncoder::new(Box::new(MapOfJson { map, keys, values }), map.nulls().cloned())));
        }
        let texts = array.as_string_opt::<i32>().filter(|_| is_json(innermost(field)));
        Ok(texts.map(|texts| NullableEncoder::new(Box::new(RawText(texts)), texts.nulls().cloned())))
    }
}

fn members(fields: &Fields, arrays: &[ArrayRef]) -> Result<(Fields, Vec<ArrayRef>)> {
    let pairs = fields.iter().zip(arrays).map(|(field, array)| column(field, array));
    let (fields, arrays): (Vec<_>, _) = pairs.collect::<Result<_>>()?;
    Ok((fields.into(), arrays))
}

fn column(field: &FieldRef, array: &ArrayRef) -> Result<(FieldRef, ArrayRef)> {
    let shown: ArrayRef = match array.data_type() {
        _ if is_variant(field) => {
            return Ok((text_field(field.name()).into(), Arc::new(parquet_variant_compute::variant_to_json(array)?)));
        }
        DataType::Struct(fields) if !fields.is_empty() => {
            let (fields, arrays) = members(fields, array.as_struct().columns())?;
            Arc::new(StructArray::try_new(fields, arrays, array.nulls().cloned())?)
        }
        DataType::List(_) => {
            let (item, offsets, values, nulls) = array.as_list::<i32>().clone().into_parts();
            let (item, values) = column(&item, &values)?;
            Arc::new(ListArray::try_new(item, offsets, values, nulls)?)
        }
        DataType::Map(..) => {
            let (entry, offsets, entries, nulls, is_sorted) = array.as_map().clone().into_parts();
            let (entry, entries) = column(&entry, &(Arc::new(entries) as ArrayRef))?;
            Arc::new(MapArray::try_new(entry, offsets, entries.as_struct().clone(), nulls, is_sorted)?)
        }
        _ => array.clone(),
    };
    if shown.data_type() == field.data_type() {
        return Ok((field.clone(), shown));
    }
    Ok((Arc::new(Field::new(field.name(), shown.data_type().clone(), field.is_nullable())), shown))
}

pub fn as_text(batch: &RecordBatch) -> Result<RecordBatch> {
    let (fields, columns) = members(batch.schema_ref().fields(), batch.columns())?;
    let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), columns, &rows)?)
}
