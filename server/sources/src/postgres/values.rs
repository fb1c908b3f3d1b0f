//! Values as PostgreSQL prints them, as Arrow columns. `COPY` and the stream print them alike.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BinaryArray, BinaryBuilder, BooleanArray, FixedSizeBinaryArray, ListArray, PrimitiveArray,
    PrimitiveBuilder, RecordBatch, StringArray, StringBuilder,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::kernels::cast_utils::{Parser, parse_decimal, string_to_datetime};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Field, FieldRef, Float32Type, Float64Type, Int32Type,
    Int64Type, SchemaRef, Time64MicrosecondType, TimestampMicrosecondType,
};
use lakerun_base::error::quoted;
use lakerun_base::{Error, Result, error};

/// A value that its column's type cannot hold.
struct Misfit(String);

fn each<T>(texts: &StringArray, read: impl Fn(&str) -> Option<T>) -> impl Iterator<Item = Result<Option<T>, Misfit>> {
    texts.iter().map(move |text| text.map(|text| read(text).ok_or_else(|| Misfit(text.into()))).transpose())
}

fn primitives<T: ArrowPrimitiveType>(
    texts: &StringArray,
    ty: &DataType,
    read: impl Fn(&str) -> Option<T::Native>,
) -> Result<ArrayRef, Misfit> {
    let mut values = PrimitiveBuilder::<T>::with_capacity(texts.len());
    for value in each(texts, read) {
        values.append_option(value?);
    }
    Ok(Arc::new(PrimitiveArray::with_data_type(values.finish(), ty.clone())))
}

/// Appends the elements of an array, and returns how many. `None` if it has several dimensions, or does not start at 1.
fn split_array(text: &str, elements: &mut StringBuilder) -> Option<usize> {
    let mut rest = text.strip_prefix('{')?.strip_suffix('}')?;
    let mut count = 0;
    while !rest.is_empty() {
        if let Some(in_quotes) = rest.strip_prefix('"') {
            let mut letters = in_quotes.chars();
            let mut element = String::new();
            loop {
                match letters.next()? {
                    '"' => break,
                    '\\' => element.push(letters.next()?),
                    letter => element.push(letter),
                }
            }
            elements.append_value(element);
            rest = letters.as_str().strip_prefix(',').unwrap_or_default();
        } else if rest.starts_with('{') {
            return None;
        } else {
            let (element, after) = rest.split_once(',').unwrap_or((rest, ""));
            elements.append_option(Some(element).filter(|element| *element != "NULL"));
            rest = after;
        }
        count += 1;
    }
    Some(count)
}

fn lists(texts: &StringArray, element: &FieldRef) -> Result<ArrayRef, Misfit> {
    let mut elements = StringBuilder::new();
    let mut length = |text: &str| split_array(text, &mut elements).ok_or_else(|| Misfit(text.into()));
    let lengths: Vec<_> = texts.iter().map(|text| text.map_or(Ok(0), &mut length)).collect::<Result<_, _>>()?;
    let elements = parse(elements.finish(), element.data_type())?;
    let lists =
        ListArray::try_new(element.clone(), OffsetBuffer::from_lengths(lengths), elements, texts.nulls().cloned());
    Ok(Arc::new(lists.map_err(|_| Misfit("NULL".into()))?))
}

fn parse(texts: StringArray, ty: &DataType) -> Result<ArrayRef, Misfit> {
    match ty {
        DataType::Boolean => Ok(Arc::new(each(&texts, |text| Some(text == "t")).collect::<Result<BooleanArray, _>>()?)),
        DataType::Int32 => primitives::<Int32Type>(&texts, ty, |text| text.parse().ok()),
        DataType::Int64 => primitives::<Int64Type>(&texts, ty, |text| text.parse().ok()),
        DataType::Float32 => primitives::<Float32Type>(&texts, ty, |text| text.parse().ok()),
        DataType::Float64 => primitives::<Float64Type>(&texts, ty, |text| text.parse().ok()),
        DataType::Decimal128(precision, scale) => primitives::<Decimal128Type>(&texts, ty, |text| {
            parse_decimal::<Decimal128Type>(text, *precision, *scale).ok()
        }),
        // A longer one is before Christ, or after the year 9999.
        DataType::Date32 => primitives::<Date32Type>(&texts, ty, |text| {
            Some(text).filter(|it| it.len() == 10).and_then(Date32Type::parse)
        }),
        DataType::Time64(_) => primitives::<Time64MicrosecondType>(&texts, ty, Time64MicrosecondType::parse),
        DataType::Timestamp(..) => primitives::<TimestampMicrosecondType>(&texts, ty, |text| {
            let moment = string_to_datetime(&chrono::Utc, text.strip_suffix("+00").unwrap_or(text));
            moment.ok().map(|moment| moment.timestamp_micros())
        }),
        DataType::FixedSizeBinary(_) => {
            let uuids = each(&texts, |text| uuid::Uuid::try_parse(text).ok()).collect::<Result<Vec<_>, _>>()?;
            let uuids = FixedSizeBinaryArray::try_from_sparse_iter_with_size(uuids.into_iter(), 16);
            Ok(Arc::new(uuids.map_err(|cause| Misfit(cause.to_string()))?))
        }
        DataType::Binary => {
            let bytes = each(&texts, |text| hex::decode(text.strip_prefix("\\x")?).ok());
            Ok(Arc::new(bytes.collect::<Result<BinaryArray, _>>()?))
        }
        DataType::List(element) => lists(&texts, element),
        _ => Ok(Arc::new(texts)),
    }
}

/// In the type that the table's `field` has.
pub fn column(texts: BinaryArray, field: &Field) -> Result<ArrayRef> {
    let name = field.name();
    let texts =
        StringArray::try_from_binary(texts).map_err(|_| error!(BadValue, "it is not UTF-8").about_column(name))?;
    parse(texts, field.data_type()).map_err(|Misfit(text)| {
        error!(BadValue, "its type cannot hold {}; change the value, or mirror the column as text", quoted(&text))
            .about_column(name)
    })
}

fn unescape(field: &[u8], plain: &mut Vec<u8>) {
    plain.clear();
    let mut bytes = field.iter().copied();
    while let Some(byte) = bytes.next() {
        plain.push(match (byte == b'\\').then(|| bytes.next()).flatten() {
            None => byte,
            Some(b'b') => 8,
            Some(b't') => 9,
            Some(b'n') => 10,
            Some(b'v') => 11,
            Some(b'f') => 12,
            Some(b'r') => 13,
            Some(other) => other,
        });
    }
}

/// Whole lines of `COPY`'s text format.
pub fn rows_of_copy(lines: &[u8], row_count: usize, schema: &SchemaRef) -> Result<RecordBatch> {
    let width = schema.fields().len();
    let mut columns: Vec<_> =
        (0..width).map(|_| BinaryBuilder::with_capacity(row_count, lines.len() / width)).collect();
    let mut plain = Vec::new();
    let mut start = 0;
    let mut at = 0;
    let mut has_escape = false;
    for end in memchr::memchr3_iter(b'\t', b'\n', b'\\', lines) {
        if lines[end] == b'\\' {
            has_escape = true;
            continue;
        }
        let field = &lines[start..end];
        if !has_escape {
            columns[at].append_value(field);
        } else if field == b"\\N" {
            columns[at].append_null();
        } else {
            unescape(field, &mut plain);
            columns[at].append_value(&plain);
        }
        at = if at + 1 == width { 0 } else { at + 1 };
        if (at == 0) != (lines[end] == b'\n') {
            return Err(Error::internal("COPY sent a row of another width"));
        }
        (start, has_escape) = (end + 1, false);
    }
    let arrays = columns.iter_mut().zip(schema.fields()).map(|(texts, field)| column(texts.finish(), field));
    Ok(RecordBatch::try_new(schema.clone(), arrays.collect::<Result<_>>()?)?)
}

#[cfg(test)]
mod tests {
    use arrow::array::AsArray;
    use arrow::datatypes::Schema;

    use super::{DataType, Field, StringBuilder, rows_of_copy, split_array};

    #[test]
    fn an_array_keeps_its_quoted_elements_apart_from_null() {
        let mut elements = StringBuilder::new();
        assert_eq!(split_array(r#"{a,NULL,"NULL","","x,\"\\}"}"#, &mut elements), Some(5));
        let expected = [Some("a"), None, Some("NULL"), Some(""), Some(r#"x,"\}"#)];
        assert_eq!(Vec::from_iter(&elements.finish()), expected);
        assert_eq!(
            ["{}", "{{1},{2}}", "[0:0]={1}"].map(|text| split_array(text, &mut elements)),
            [Some(0), None, None]
        );
    }

    #[test]
    fn a_copied_backslash_is_no_null() {
        let schema = Schema::new(["a", "b"].map(|name| Field::new(name, DataType::Utf8, true)).to_vec()).into();
        let rows = rows_of_copy(b"\\N\t\\\\N\n\tx\\t\\n\n", 2, &schema).unwrap();
        assert_eq!(Vec::from_iter(rows.column(0).as_string::<i32>()), [None, Some("")]);
        assert_eq!(Vec::from_iter(rows.column(1).as_string::<i32>()), [Some("\\N"), Some("x\t\n")]);
    }
}
