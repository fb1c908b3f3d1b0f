//! Keys and values as Kafka Connect's JSON converter writes them, with or without their schemas.

use std::collections::HashMap;

use anyhow::{Context, Result};
use arrow::datatypes::{DataType, TimeUnit};
use serde_json::Value;
use serde_json::value::RawValue;

use super::columns::{Spelling, Spellings};
use crate::json::entries;

const MAX_DIGITS: u8 = 38;
/// Past this many, the schemas that a decoder knows are read afresh.
pub const MAX_SCHEMAS: usize = 4096;

pub type Members<'a> = HashMap<String, &'a RawValue>;

pub fn members(object: &RawValue) -> Result<Members<'_>> {
    Ok(entries(object)?.into_iter().filter(|(_, value)| value.get() != "null").collect())
}

/// The payload of a key or a value, and its schema if it has one. A tombstone has no payload.
pub fn unwrapped(text: &str) -> Result<(Option<&RawValue>, Option<&RawValue>)> {
    if ["", "null"].iter().any(|nothing| text.trim().eq_ignore_ascii_case(nothing)) {
        return Ok((None, None));
    }
    let whole: &RawValue = serde_json::from_str(text)?;
    let mut names: Vec<_> = entries(whole)?.into_iter().map(|(name, _)| name).collect();
    names.sort();
    let parts = members(whole)?;
    Ok(if names == ["payload", "schema"] && parts.get("schema").is_none_or(|schema| schema.get().starts_with('{')) {
        (parts.get("payload").copied(), parts.get("schema").copied())
    } else {
        (Some(whole), None)
    })
}

fn decimal(precision: u8, scale: i8) -> Spelling {
    let fits = precision <= MAX_DIGITS && (0..=precision as i8).contains(&scale);
    Spelling::Decimal(fits.then_some(precision), scale)
}

impl Spelling {
    /// By the last part of a logical type's name, or by what `--column-type` says.
    pub fn named(name: &str) -> Option<Spelling> {
        let moment = |unit| Spelling::Count(DataType::Timestamp(unit, None));
        Some(match name.to_lowercase().replace(' ', "").as_str() {
            "date" => Spelling::Count(DataType::Date32),
            "timestamp" => moment(TimeUnit::Millisecond),
            "microtimestamp" => moment(TimeUnit::Microsecond),
            "nanotimestamp" => moment(TimeUnit::Nanosecond),
            "zonedtimestamp" => Spelling::Instant,
            "isodate" => Spelling::Iso("date"),
            "isotimestamp" => Spelling::Iso("timestamp"),
            "isotime" => Spelling::Iso("string"),
            "time" => Spelling::Time(1_000_000),
            "microtime" => Spelling::Time(1000),
            "nanotime" => Spelling::Time(1),
            "variablescaledecimal" => Spelling::VariableDecimal,
            "bytes" => Spelling::Base64,
            other => {
                let (precision, scale) = other.strip_prefix("decimal(")?.strip_suffix(')')?.split_once(',')?;
                decimal(precision.parse().ok()?, scale.parse().ok()?)
            }
        })
    }
}

fn spelling(field: &Value) -> Result<Spelling> {
    let name = field["name"].as_str().unwrap_or_default();
    let parameter = |key| field["parameters"][key].as_str();
    let is_logical = name.starts_with("io.debezium.") || name.starts_with("org.apache.kafka.connect.data.");
    let instant = |unit| Ok(Spelling::Count(DataType::Timestamp(unit, Some("UTC".into()))));
    match name.rsplit('.').next().filter(|_| is_logical) {
        None if name == "avro.timestamp-millis" => return instant(TimeUnit::Millisecond),
        None if name == "avro.timestamp-micros" => return instant(TimeUnit::Microsecond),
        None if name == "avro.timestamp-nanos" => return instant(TimeUnit::Nanosecond),
        Some("Decimal") => {
            let precision =
                parameter("connect.decimal.precision").map_or(MAX_DIGITS, |it| it.parse().unwrap_or(u8::MAX));
            return Ok(decimal(precision, parameter("scale").context("a decimal has no scale")?.parse()?));
        }
        Some(last) if let Some(known) = Spelling::named(last) => return Ok(known),
        _ => {}
    }
    Ok(Spelling::Plain(match field["type"].as_str().unwrap_or_default() {
        "int8" | "int16" => DataType::Int16,
        "int32" => DataType::Int32,
        "int64" => DataType::Int64,
        "float" | "float32" => DataType::Float32,
        "double" | "float64" => DataType::Float64,
        "boolean" => DataType::Boolean,
        "bytes" => return Ok(Spelling::Base64),
        "array" => return Ok(Spelling::List(spelling(&field["items"])?.into())),
        // Structs and maps stay JSON.
        _ => DataType::Utf8,
    }))
}

/// Adds the columns of a schema of the type `struct`.
pub fn add_spellings(spellings: &mut Spellings, row: &Value) -> Result<()> {
    for field in row["fields"].as_array().into_iter().flatten() {
        spellings.insert(field["field"].as_str().context("a field has no name")?.into(), spelling(field)?);
    }
    Ok(())
}
