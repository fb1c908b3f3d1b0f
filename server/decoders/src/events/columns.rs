//! JSON events as Arrow batches, one for each source table and set of keys.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow::array::{
    Array, ArrayRef, BinaryArray, Int64Array, ListArray, RecordBatch, StringArray, StructArray, new_null_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use lakerun_base::envelope::unescaped;
use num_bigint::BigInt;
use serde_json::value::{RawValue, to_raw_value};

use crate::json::{self, entries, items, text_of};
use crate::shape::{Shape, convert};

/// Tells the server that a column's type is a guess, and which type a new column should have.
const GUESSED_TYPE: &str = "lakerun.guessed_type";

/// About 250,000 years.
const MAX_SECONDS: u64 = 8_000_000_000_000;
/// As PostgreSQL's JDBC driver counts them.
const INFINITIES: [i64; 2] = [9_223_372_036_825_200_000, -9_223_372_036_832_400_000];
const MAX_DECIMAL_BYTES: usize = 512;

/// How JSON spells a column's values.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Spelling {
    /// Sent as text, which converts to whatever the table has, with a guess for a new column.
    #[default]
    Unknown,
    /// As JSON itself would: numbers as numbers, and dates in ISO 8601.
    Plain(DataType),
    Instant,
    /// In ISO 8601, with a `Z` that means nothing. It has the name of the type.
    Iso(&'static str),
    Base64,
    /// In base64, or as a number. With no precision it has too many digits for a table's decimal, and is text.
    Decimal(Option<u8>, i8),
    /// An object with its own scale.
    VariableDecimal,
    /// Days or parts of a second since 1970.
    Count(DataType),
    /// Since midnight, in units of this many nanoseconds. It becomes text, since Delta has no type for it.
    Time(i64),
    List(Box<Spelling>),
    /// An object whose members are spelled as the event's columns are.
    Row,
    /// Any JSON, in the types that it seems to have.
    Native,
}

pub type Spellings = HashMap<String, Spelling>;

pub struct Event {
    pub position: i64,
    pub table: String,
    /// The source table's, and the envelope's other than its table and position.
    pub columns: Vec<(String, Box<RawValue>)>,
    pub spellings: Arc<Spellings>,
}

impl Event {
    /// An event that the pipe halts at, or keeps as a dead letter.
    pub fn bad(position: i64, table: String, why: &anyhow::Error, text: &str) -> Result<Self> {
        let columns = vec![("_error".into(), to_raw_value(&format!("{why:#}"))?), ("line".into(), to_raw_value(text)?)];
        Ok(Self { position, table, columns, spellings: Arc::default() })
    }
}

fn spelling<'a>(name: &str, spellings: &'a Spellings) -> Cow<'a, Spelling> {
    Cow::Owned(match name {
        "_op" | "_column" | "_new_name" | "_error" => Spelling::Plain(DataType::Utf8),
        "_time" => Spelling::Plain(DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))),
        "_keys" | "_unsent" => Spelling::List(Spelling::Plain(DataType::Utf8).into()),
        "_previous_key" => Spelling::Row,
        "_metadata" => Spelling::Native,
        _ => return spellings.get(unescaped(name)).map_or(Cow::Owned(Spelling::Unknown), Cow::Borrowed),
    })
}

type Values<'a> = Vec<Option<&'a RawValue>>;

fn each<'a, T, A: FromIterator<Option<T>>>(values: &Values<'a>, read: impl Fn(&'a RawValue) -> Result<T>) -> Result<A> {
    values.iter().map(|value| value.map(&read).transpose()).collect()
}

fn base64(value: &RawValue) -> Result<Vec<u8>> {
    STANDARD.decode(&*text_of(value)?).context("a value is not base64")
}

/// Kafka Connect writes the unscaled value in two's complement, or a number, which may have an exponent.
pub fn decimal_text(value: &RawValue, scale: i32) -> Result<String> {
    if value.get().starts_with('"') {
        let bytes = base64(value)?;
        ensure!((1..=MAX_DECIMAL_BYTES).contains(&bytes.len()), "a decimal has no digits, or too many");
        return with_point(&BigInt::from_signed_bytes_be(&bytes).to_string(), scale);
    }
    let Some((mantissa, exponent)) = value.get().split_once(['e', 'E']) else { return Ok(value.get().into()) };
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    with_point(&format!("{whole}{fraction}"), i32::try_from(fraction.len())?.saturating_sub(exponent.parse()?))
}

fn with_point(number: &str, scale: i32) -> Result<String> {
    ensure!(scale.unsigned_abs() <= 1000, "a decimal has too many digits");
    let places = scale.unsigned_abs() as usize;
    let (sign, digits) = number.split_at(number.starts_with('-').into());
    if scale <= 0 {
        return Ok(format!("{number}{}", "0".repeat(places)));
    }
    let digits = format!("{digits:0>width$}", width = places + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places);
    Ok(format!("{sign}{whole}.{fraction}"))
}

/// Debezium sends PostgreSQL's infinities as counts that no reader can show.
fn finite(count: i64, ty: &DataType) -> Result<i64> {
    let seconds = match ty {
        DataType::Timestamp(TimeUnit::Millisecond, _) => count / 1000,
        DataType::Timestamp(TimeUnit::Microsecond, _) => count / 1_000_000,
        DataType::Timestamp(..) => count / 1_000_000_000,
        _ => count.saturating_mul(86_400),
    };
    let is_finite = seconds.unsigned_abs() < MAX_SECONDS && !INFINITIES.contains(&count);
    ensure!(is_finite, "the time {count} is infinite, or out of range");
    Ok(count)
}

/// For the envelope's `_time`.
pub fn time_value(ms: Option<i64>) -> Result<Box<RawValue>> {
    let time = ms.and_then(arrow::temporal_conversions::timestamp_ms_to_datetime);
    Ok(to_raw_value(&time.map(|time| format!("{time:?}Z")))?)
}

fn time_text(nanos: i64) -> String {
    let sign = if nanos < 0 { "-" } else { "" };
    let nanos = nanos.unsigned_abs();
    let seconds = nanos / 1_000_000_000;
    let text = format!(
        "{sign}{:02}:{:02}:{:02}.{:09}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60,
        nanos % 1_000_000_000
    );
    text.trim_end_matches('0').trim_end_matches('.').into()
}

fn shape_of(values: &Values) -> Result<Shape> {
    let mut shape = Shape::Null;
    values.iter().flatten().try_for_each(|value| json::observe(&mut shape, value, 0)).map(|()| shape)
}

/// With the name of the guessed type, if it is a guess.
fn column(
    mut values: Values,
    spelling: &Spelling,
    shape: &Shape,
    row: &Spellings,
) -> Result<(ArrayRef, Option<&'static str>)> {
    values.iter_mut().for_each(|value| _ = value.take_if(|value| value.get() == "null"));
    let texts = || each::<_, StringArray>(&values, text_of);
    let counts = |ty: &DataType| each::<_, Int64Array>(&values, |value| finite(text_of(value)?.parse()?, ty));
    let nulls = Some(values.iter().map(Option::is_some).collect());
    let array: ArrayRef = match spelling {
        Spelling::Unknown | Spelling::Native if *shape == Shape::Null => new_null_array(&DataType::Null, values.len()),
        Spelling::Unknown if let Some(name) = shape.name() => return Ok((Arc::new(texts()?), Some(name))),
        Spelling::Unknown | Spelling::Native => return Ok((json::column(values, &shape.data_type(None))?, Some(""))),
        Spelling::Plain(ty) => convert(texts()?, ty)?,
        Spelling::Instant => return Ok((Arc::new(texts()?), Some("timestamptz"))),
        Spelling::Iso(name) => {
            let texts: StringArray = each(&values, |value| Ok(text_of(value)?.trim_end_matches('Z').to_owned()))?;
            return Ok((Arc::new(texts), Some(name)));
        }
        Spelling::Base64 => Arc::new(each::<_, BinaryArray>(&values, base64)?),
        Spelling::Decimal(precision, scale) => {
            let texts = each(&values, |value| decimal_text(value, (*scale).into()))?;
            convert(texts, &precision.map_or(DataType::Utf8, |precision| DataType::Decimal128(precision, *scale)))?
        }
        Spelling::VariableDecimal => Arc::new(each::<_, StringArray>(&values, |value| {
            let members: HashMap<_, _> = entries(value)?.into_iter().collect();
            let (value, scale) = members.get("value").zip(members.get("scale")).context("a decimal has no scale")?;
            decimal_text(value, scale.get().parse()?)
        })?),
        Spelling::Count(DataType::Date32) => {
            cast(&cast(&counts(&DataType::Date32)?, &DataType::Int32)?, &DataType::Date32)?
        }
        Spelling::Count(ty) => cast(&counts(ty)?, ty)?,
        Spelling::Time(unit) => Arc::new(each::<_, StringArray>(&values, |value| {
            value.get().parse::<i64>()?.checked_mul(*unit).map(time_text).context("a time is too large")
        })?),
        Spelling::List(item) => {
            let lists = values.iter().map(|value| value.map_or(Ok(vec![]), items)).collect::<Result<Vec<_>>>()?;
            let offsets = OffsetBuffer::from_lengths(lists.iter().map(Vec::len));
            let (items, _) = column(lists.into_iter().flatten().map(Some).collect(), item, &Shape::Text, row)?;
            Arc::new(ListArray::try_new(
                Field::new_list_field(items.data_type().clone(), true).into(),
                offsets,
                items,
                nulls,
            )?)
        }
        Spelling::Row => {
            let mut members = std::collections::BTreeMap::<_, Values>::new();
            for (at, value) in values.iter().enumerate() {
                for (name, member) in value.map(entries).transpose()?.unwrap_or_default() {
                    members.entry(name).or_insert_with(|| vec![None; values.len()])[at] = Some(member);
                }
            }
            let member = |(name, values): (String, Values)| {
                let (array, _) = column(values, row.get(&name).unwrap_or(&Spelling::Unknown), &Shape::Text, row)?;
                Ok((Field::new(name, array.data_type().clone(), true), array))
            };
            let (fields, arrays): (Vec<_>, _) = members.into_iter().map(member).collect::<Result<_>>()?;
            Arc::new(StructArray::try_new_with_length(fields.into(), arrays, nulls, values.len())?)
        }
    };
    Ok((array, None))
}

/// The events have the same table, spellings and column names. A guess goes by all of the table's events at hand.
fn batch<'a>(
    events: &[&'a Event],
    shapes: &mut HashMap<(&'a str, &'a str, u8), Shape>,
    kind_of: KindOf,
) -> Result<RecordBatch> {
    let first = events[0];
    let mut columns: Vec<(_, ArrayRef)> = vec![
        (Field::new("_table", DataType::Utf8, false), Arc::new(StringArray::from(vec![&*first.table; events.len()]))),
        (
            Field::new("_position", DataType::Int64, false),
            Arc::new(Int64Array::from_iter_values(events.iter().map(|it| it.position))),
        ),
    ];
    for (at, (name, value)) in first.columns.iter().enumerate() {
        let values = events.iter().map(|event| Some(&*event.columns[at].1)).collect();
        let spelling = spelling(name, &first.spellings);
        let shape = shapes.entry((&first.table, name, kind_of(value))).or_default();
        let mut make = || {
            if matches!(*spelling, Spelling::Unknown | Spelling::Native) {
                shape.widen(shape_of(&values)?);
            }
            column(values.clone(), &spelling, shape, &first.spellings)
        };
        let (array, guess) = make().with_context(|| format!("column {name:?}"))?;
        let metadata = guess.map(|guess| (GUESSED_TYPE.into(), guess.into())).into_iter().collect();
        columns.push((Field::new(name, array.data_type().clone(), true).with_metadata(metadata), array));
    }
    let (fields, arrays): (Vec<_>, _) = columns.into_iter().unzip();
    Ok(RecordBatch::try_new(Schema::new(fields).into(), arrays)?)
}

/// An event whose values cannot be read becomes a bad one.
pub fn batches(events: &[Event]) -> Result<Vec<RecordBatch>> {
    grouped(events, |_| 0)
}

/// As [`batches`], but objects, arrays and other values of one column stay apart. So one odd event spoils no other.
pub fn batches_by_kind(events: &[Event]) -> Result<Vec<RecordBatch>> {
    grouped(events, |value| value.get().bytes().next().filter(|first| b"{[".contains(first)).unwrap_or(0))
}

/// Tells values apart that must not share a batch.
type KindOf = fn(&RawValue) -> u8;

fn grouped(events: &[Event], kind_of: KindOf) -> Result<Vec<RecordBatch>> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    let mut shapes = HashMap::new();
    let mut batches = Vec::new();
    for event in events {
        let names: Vec<_> = event.columns.iter().map(|(name, value)| (name, kind_of(value))).collect();
        groups.entry((&event.table, Arc::as_ptr(&event.spellings), names)).or_default().push(event);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group[0].position));
    if groups.len() > 1 {
        // Only for the guesses, which the first group must already have.
        groups
            .iter()
            .filter(|group| group[0].spellings.is_empty())
            .for_each(|group| drop(batch(group, &mut shapes, kind_of)));
    }
    while let Some(mut group) = groups.pop() {
        match (batch(&group, &mut shapes, kind_of), &group[..]) {
            (Ok(batch), _) => batches.push(batch),
            (Err(why), [event]) => {
                let values: Vec<_> = event.columns.iter().map(|(name, value)| format!("{name:?}:{value}")).collect();
                let bad = Event::bad(event.position, event.table.clone(), &why, &format!("{{{}}}", values.join(",")))?;
                batches.push(batch(&[&bad], &mut HashMap::new(), kind_of)?);
            }
            (Err(_), _) => groups.extend([group.split_off(group.len() / 2), group]),
        }
    }
    Ok(batches)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_keep_their_sign_and_scale() {
        let text = |bytes: &[u8], scale| decimal_text(&to_raw_value(&STANDARD.encode(bytes)).unwrap(), scale).unwrap();
        assert_eq!([text(&[0x30, 0x39], 2), text(&[0xfb], 3), text(&[0, 0x80], -2)], ["123.45", "-0.005", "12800"]);
    }

    #[test]
    fn decimals_are_written_out_in_full() {
        let text = |json| decimal_text(serde_json::from_str(json).unwrap(), 8).unwrap();
        assert_eq!(["0E-8", "-1.5E+3", "12.50", "1.25e-3"].map(text), ["0.00000000", "-1500", "12.50", "0.00125"]);
        let mut bytes = [0; 33];
        bytes[0] = 1;
        let large = decimal_text(&to_raw_value(&STANDARD.encode(bytes)).unwrap(), 0).unwrap();
        assert_eq!(large, "115792089237316195423570985008687907853269984665640564039457584007913129639936");
    }

    #[test]
    fn decimals_with_an_absurd_scale_are_refused() {
        let one = to_raw_value(&STANDARD.encode([1])).unwrap();
        for scale in [i32::MIN, -1001, 1001, i32::MAX] {
            assert!(decimal_text(&one, scale).is_err(), "{scale}");
        }
    }

    #[test]
    fn times_keep_their_whole_seconds() {
        assert_eq!([0, 36_000_500_000_000, -1].map(time_text), ["00:00:00", "10:00:00.5", "-00:00:00.000000001"]);
    }
}
