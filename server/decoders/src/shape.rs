//! The narrowest type that holds every value of a text column without changing one.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, StringArray};
use arrow::compute::kernels::cast_utils::{Parser, string_to_timestamp_nanos};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Date32Type, Field, Fields, TimeUnit};

use crate::variants;

/// Marks a field that ends up as text in the table.
const VERBATIM: &str = "lakerun.verbatim";

pub fn is_verbatim(field: &Field) -> bool {
    field.metadata().contains_key(VERBATIM)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Shape {
    #[default]
    Null,
    Bool,
    /// `long` integers would be rounded as doubles.
    Int {
        long: bool,
    },
    Double,
    Date,
    Timestamp {
        zoned: bool,
    },
    Text,
    List(Box<Shape>),
    Struct(Members),
}

/// Named shapes, in order of first appearance.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Members {
    shapes: Vec<(String, Shape)>,
    positions: HashMap<String, usize>,
}

impl Members {
    pub fn entry(&mut self, name: &str) -> &mut Shape {
        let at = self.positions.get(name).copied().unwrap_or_else(|| {
            self.positions.insert(name.into(), self.shapes.len());
            self.shapes.push((name.into(), Shape::Null));
            self.shapes.len() - 1
        });
        &mut self.shapes[at].1
    }

    pub fn has(&self, name: &str) -> bool {
        self.positions.contains_key(name)
    }

    /// What to send, given the table's own fields.
    pub fn fields(&self, table: Option<&Fields>) -> Fields {
        let field = |(name, shape): &(String, Shape)| {
            let known = || table.into_iter().flatten();
            let like = || known().find(|field| field.name().to_lowercase() == name.to_lowercase());
            let wanted = known().find(|field| field.name() == name).or_else(like);
            if wanted.is_some_and(|wanted| variants::is_variant(wanted)) {
                let mut field = variants::text_field(name);
                field.metadata_mut().insert(VERBATIM.into(), String::new());
                return field;
            }
            let field = Field::new(name, shape.data_type(wanted.map(|field| field.data_type())), true);
            match wanted.map_or(field.data_type(), |wanted| wanted.data_type()) {
                DataType::Utf8 | DataType::Binary => field.with_metadata([(VERBATIM.into(), String::new())].into()),
                _ => field,
            }
        };
        self.shapes.iter().map(field).collect()
    }
}

/// The digits of a number without the zeros at either end.
fn significant(number: &str) -> String {
    let digits: String =
        number.split(['e', 'E']).next().unwrap_or_default().chars().filter(char::is_ascii_digit).collect();
    digits.trim_matches('0').into()
}

impl Shape {
    /// A leading zero or plus marks a code or a telephone number, not a quantity.
    pub fn of_number(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix('-').unwrap_or(text).as_bytes();
        if !matches!(unsigned, [b'0'] | [b'0', b'.' | b'e' | b'E', ..] | [b'1'..=b'9' | b'.', ..]) {
            return None;
        }
        if unsigned.iter().all(u8::is_ascii_digit) {
            return text.parse::<i64>().ok().map(|value| Self::Int { long: value.unsigned_abs() > 1 << 53 });
        }
        let value: f64 = text.parse().ok()?;
        let survives = || {
            let digits = significant(text);
            let places = digits.len().clamp(1, 100) - 1;
            value.is_finite()
                && [format!("{value:e}"), format!("{value:.places$e}")].iter().any(|back| significant(back) == digits)
        };
        ((text.len() <= 15 && value.is_normal()) || survives()).then_some(Self::Double)
    }

    /// Only ISO 8601 counts: other spellings can be read two ways.
    pub fn of_moment(text: &str) -> Option<Self> {
        let [b'0'..=b'9', _, _, _, b'-', _, _, b'-', _, _, time @ ..] = text.as_bytes() else { return None };
        if time.is_empty() {
            return Date32Type::parse(text).map(|_| Self::Date);
        }
        let fraction = text.split_once('.').map_or("", |(_, fraction)| fraction);
        let fits = fraction.bytes().take_while(u8::is_ascii_digit).skip(6).all(|digit| digit == b'0');
        let is_leap_second = time.get(6..9) == Some(b":60");
        let zoned = time[1..].iter().any(|byte| !matches!(byte, b'0'..=b'9' | b':' | b'.'));
        let parses = string_to_timestamp_nanos(text).is_ok()
            || convert(StringArray::from(vec![text]), &timestamp(zoned)).is_ok();
        (fits && !is_leap_second && parses).then_some(Self::Timestamp { zoned })
    }

    pub fn of_text(text: &str) -> Self {
        let is_bool = ["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word));
        Self::of_number(text).or_else(|| Self::of_moment(text)).unwrap_or(if is_bool { Self::Bool } else { Self::Text })
    }

    pub fn widen(&mut self, other: Self) {
        use Shape::{Date, Double, Int, List, Null, Struct, Text, Timestamp};
        *self = match (std::mem::take(self), other) {
            (Null, shape) | (shape, Null) => shape,
            (Int { long: a }, Int { long: b }) => Int { long: a || b },
            (Int { long: false }, Double) | (Double, Int { long: false }) => Double,
            (Date, Timestamp { zoned: false }) | (Timestamp { zoned: false }, Date) => Timestamp { zoned: false },
            (List(mut a), List(b)) => {
                a.widen(*b);
                List(a)
            }
            (Struct(mut a), Struct(b)) => {
                b.shapes.into_iter().for_each(|(name, shape)| a.entry(&name).widen(shape));
                Struct(a)
            }
            (a, b) if a == b => a,
            _ => Text,
        };
    }

    /// What a pipe calls this type, unless it is null or has parts.
    pub fn name(&self) -> Option<&'static str> {
        Some(match self {
            Self::Bool => "boolean",
            Self::Int { .. } => "long",
            Self::Double => "double",
            Self::Date => "date",
            Self::Timestamp { zoned: false } => "timestamp",
            Self::Timestamp { zoned: true } => "timestamptz",
            Self::Text => "string",
            Self::Null | Self::List(_) | Self::Struct(_) => return None,
        })
    }

    pub fn data_type(&self, table: Option<&DataType>) -> DataType {
        let own = match (self, table) {
            (Self::Null, Some(wanted)) => return wanted.clone(),
            (Self::List(item), None) => return DataType::new_list(item.data_type(None), true),
            (Self::List(_), Some(DataType::List(wanted))) if variants::is_variant(wanted) => {
                return DataType::List(variants::text_field(wanted.name()).into());
            }
            (Self::List(item), Some(DataType::List(wanted))) => {
                return DataType::new_list(item.data_type(Some(wanted.data_type())), true);
            }
            (Self::Struct(members), None) if !members.shapes.is_empty() => DataType::Struct(members.fields(None)),
            (Self::Struct(members), Some(DataType::Struct(wanted))) => {
                return DataType::Struct(members.fields(Some(wanted)));
            }
            (Self::Struct(members), Some(DataType::Map(entries, _))) => {
                let mut values = Self::Null;
                members.shapes.iter().for_each(|(_, shape)| values.widen(shape.clone()));
                let wanted = if let DataType::Struct(pair) = entries.data_type() { pair.last() } else { None };
                let value = Field::new("value", values.data_type(wanted.map(|field| field.data_type())), true);
                let pair = vec![Field::new("key", DataType::Utf8, false), value];
                return DataType::Map(Arc::new(Field::new_struct("entries", pair, false)), false);
            }
            (Self::Bool, _) => DataType::Boolean,
            (Self::Int { .. }, _) => DataType::Int64,
            (Self::Double, _) => DataType::Float64,
            (Self::Date, _) => DataType::Date32,
            (Self::Timestamp { zoned }, _) => timestamp(*zoned),
            _ => DataType::Utf8,
        };
        if table.is_none_or(|wanted| *wanted == own) { own } else { DataType::Utf8 }
    }
}

fn timestamp(zoned: bool) -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, zoned.then(|| "UTC".into()))
}

/// Turns text into the type that [`Members::fields`] chose for it.
pub fn convert(text: StringArray, data_type: &DataType) -> Result<ArrayRef> {
    use arrow::array::Array;
    if text.null_count() == text.len() {
        return Ok(arrow::array::new_null_array(data_type, text.len()));
    }
    Ok(cast_with_options(&text, data_type, &CastOptions { safe: false, ..Default::default() })?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(values: &[&str]) -> Shape {
        let mut shape = Shape::Null;
        values.iter().for_each(|value| shape.widen(Shape::of_text(value)));
        shape
    }

    #[test]
    fn text_that_a_narrower_type_would_change_stays_text() {
        let lone = ["007", "+49301234", "9223372036854775808", "0.12345678901234567890", "1e999", "1e-999", "NaN", "."];
        let moments = ["2026-02-30", "01/02/2026", "2026-01-02T03:04:05.1234567", "2016-12-31T23:59:60Z"];
        for text in lone.into_iter().chain(moments) {
            assert_eq!(shape(&[text]), Shape::Text, "{text}");
        }
        assert_eq!(shape(&["9007199254740993", "0.5"]), Shape::Text);
        assert_eq!(shape(&["2026-01-02T03:04:05Z", "2026-01-02T03:04:05"]), Shape::Text);
    }

    #[test]
    fn values_widen_to_their_common_type() {
        assert_eq!(shape(&["1", "-0.5", "0.30000000000000004", "0.0", "1E5"]), Shape::Double);
        assert_eq!(shape(&["2026-01-02", "9999-12-31 03:04:05.123456000"]), Shape::Timestamp { zoned: false });
        assert_eq!(shape(&["2026-01-02T03:04:05Z", "2026-01-02 03:04:05-08:00"]), Shape::Timestamp { zoned: true });
    }
}
