//! Conversions between primitive types. Each is lossless or fails at the first value that would change.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Decimal128Array, FixedSizeBinaryArray, Float32Array,
    Float64Array, Int32Array, Int64Array, StringArray, timezone,
};
use arrow::compute::cast;
use arrow::compute::kernels::cast_utils::{Parser, string_to_datetime, string_to_time_nanoseconds};
use arrow::datatypes::{ArrowNativeType, DataType, Date32Type, Float64Type, TimeUnit};
use chrono::{DateTime, Offset, TimeZone, Utc};
use lakerun_base::Result;

use super::number::{Exact, parse_float};
use super::{ConformError, Conversion, Fitted};
use crate::arrays::words;
use crate::schema::Type;

const NANOS_PER_SECOND: i64 = 1_000_000_000;
const NANOS_PER_DAY: i64 = 86_400 * NANOS_PER_SECOND;

pub(super) struct Scalar {
    kind: Kind,
    ty: Type,
    truncate: bool,
    zone: Option<timezone::Tz>,
}

#[derive(Clone, Copy)]
enum Kind {
    /// Arrow's cast is exact, and gives null where a value does not fit.
    Cast,
    /// Arrow's cast may round, so the result is cast back and compared.
    RoundTrip,
    /// Through exact decimal text.
    Parse,
    /// From counts of this many nanoseconds. `wall` is set if they have no zone.
    Rescale {
        nanos: i64,
        wall: bool,
    },
    UuidText,
}

fn nanos_in(unit: &TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => NANOS_PER_SECOND,
        TimeUnit::Millisecond => 1_000_000,
        TimeUnit::Microsecond => 1_000,
        TimeUnit::Nanosecond => 1,
    }
}

impl Scalar {
    /// `None` if no value of `sent` could be stored as `ty`.
    pub fn plan(sent: &DataType, uuid: bool, ty: &Type, conversion: &Conversion) -> Result<Option<Self>> {
        use DataType::{
            Binary, BinaryView, Boolean, Date32, Date64, Decimal32, Decimal64, Decimal128, FixedSizeBinary, Float16,
            Float32, Float64, LargeBinary, LargeUtf8, Time32, Time64, Timestamp, Utf8, Utf8View,
        };
        let text = matches!(sent, Utf8 | LargeUtf8 | Utf8View);
        let binary = matches!(sent, Binary | LargeBinary | BinaryView | FixedSizeBinary(_));
        let whole = matches!(ty, Type::Byte | Type::Short | Type::Int | Type::Long);
        let float = matches!(ty, Type::Float | Type::Double);
        let decimal = matches!(ty, Type::Decimal { .. });
        let instant = matches!(ty, Type::Date | Type::Timestamp { .. });
        let kind = match (sent, ty) {
            (_, Type::Struct(_) | Type::List(_) | Type::Map(..) | Type::Variant | Type::Opaque(_)) => return Ok(None),
            (Timestamp(_, Some(_)), Type::Date | Type::Timestamp { zoned: false, .. }) => return Ok(None),
            (Timestamp(unit, zone), _) if instant => Kind::Rescale { nanos: nanos_in(unit), wall: zone.is_none() },
            (Date32, Type::Date) | (Boolean, Type::Boolean) => Kind::Cast,
            (Date32, _) if instant => Kind::Rescale { nanos: NANOS_PER_DAY, wall: true },
            (Date64, _) if instant => Kind::Rescale { nanos: 1_000_000, wall: true },
            (Time32(unit) | Time64(unit), Type::Time) => Kind::Rescale { nanos: nanos_in(unit), wall: true },
            (_, Type::String) if uuid => Kind::UuidText,
            (Boolean | Date32, Type::String) => Kind::Cast,
            (_, Type::String) if text || binary || sent.is_integer() || sent.is_decimal() => Kind::Cast,
            (_, Type::Binary) if text || binary => Kind::Cast,
            (FixedSizeBinary(sent), Type::Fixed(length)) if sent != length => return Ok(None),
            (FixedSizeBinary(length), Type::Uuid) if *length != 16 => return Ok(None),
            (_, Type::Fixed(_) | Type::Uuid) if binary => Kind::Cast,
            (_, Type::Fixed(_)) => return Ok(None),
            _ if text => Kind::Parse,
            (Float16 | Float32, _) if float => Kind::Cast,
            (Float64, Type::Double) => Kind::Cast,
            _ if sent.is_integer() && (whole || decimal) => Kind::Cast,
            (Decimal32(_, from) | Decimal64(_, from) | Decimal128(_, from), Type::Decimal { scale, .. })
                if *from == *scale as i8 =>
            {
                Kind::Cast
            }
            _ if (sent.is_decimal() && float) || (sent.is_floating() && decimal) => Kind::Parse,
            _ if sent.is_numeric() && (whole || float || decimal) => Kind::RoundTrip,
            _ => return Ok(None),
        };
        Ok(Some(Self { kind, ty: ty.clone(), truncate: conversion.truncate_timestamps, zone: conversion.zone()? }))
    }

    pub fn apply(&self, sent: &ArrayRef, column: &str) -> Fitted {
        let target = self.ty.to_arrow();
        let converted = match self.kind {
            Kind::Cast if self.ty == Type::String || self.ty == Type::Binary => cast(&own_bytes(sent)?, &target)?,
            Kind::Cast if matches!(target, DataType::FixedSizeBinary(_)) && sent.data_type() != &target => {
                cast(&cast(&own_bytes(sent)?, &DataType::Binary)?, &target)?
            }
            Kind::Cast | Kind::RoundTrip => cast(sent, &target)?,
            Kind::Parse => self.parse(cast(&own_bytes(sent)?, &DataType::Utf8)?.as_string())?,
            Kind::Rescale { nanos, wall } => self.rescale(sent, nanos, wall)?,
            Kind::UuidText => {
                let text = |bytes| uuid::Uuid::from_slice(bytes).ok().map(|uuid| uuid.to_string());
                Arc::new(sent.as_fixed_size_binary().iter().map(|bytes| text(bytes?)).collect::<StringArray>())
            }
        };
        let lost = (converted.null_count() > sent.null_count())
            .then(|| (0..sent.len()).find(|&index| converted.is_null(index) && sent.is_valid(index)))
            .flatten();
        let rounded = match self.kind {
            Kind::RoundTrip => first_difference(sent, &cast(&converted, sent.data_type())?)?,
            _ => None,
        };
        match [lost, rounded, self.first_out_of_range(&converted)].into_iter().flatten().min() {
            Some(index) => Err(ConformError::value(sent, index, column, self.refusal())),
            None => Ok(converted),
        }
    }

    fn refusal(&self) -> String {
        let hint = match self.kind {
            Kind::Rescale { nanos: 1, .. } if !self.truncate && self.ty != Type::Date => {
                "; truncate_timestamps allows dropping nanoseconds"
            }
            Kind::Rescale { wall: true, .. } if self.zone.is_some() => {
                "; a local time that the run's time zone skips or repeats is refused"
            }
            _ => "",
        };
        format!("cannot be stored exactly as {}{hint}", self.ty)
    }

    /// Arrow does not hold decimals to their precision, or times to one day.
    fn first_out_of_range(&self, array: &ArrayRef) -> Option<usize> {
        fn find<T: ArrowNativeType>(array: &ArrayRef, outside: impl Fn(T) -> bool) -> Option<usize> {
            let values = words::<T>(array);
            let any = values.iter().fold(false, |any, value| any | outside(*value));
            any.then(|| (0..values.len()).find(|&index| outside(values[index]) && array.is_valid(index))).flatten()
        }
        match self.ty {
            Type::Decimal { precision, .. } => {
                let max = 10_i128.pow(precision.into()) - 1;
                find(array, |value: i128| value.wrapping_add(max) as u128 > 2 * max as u128)
            }
            Type::Time => find(array, |micros: i64| !(0..NANOS_PER_DAY / 1000).contains(&micros)),
            _ => None,
        }
    }

    fn unit(&self) -> i64 {
        match self.ty {
            Type::Date => NANOS_PER_DAY,
            Type::Timestamp { nanos: true, .. } => 1,
            _ => 1000,
        }
    }

    /// A moment as a count of the column's unit.
    fn count(&self, mut nanos: i128, wall: bool) -> Option<i64> {
        if let (true, Some(zone), Type::Timestamp { zoned: true, .. }) = (wall, &self.zone, &self.ty) {
            let local = DateTime::from_timestamp(nanos.div_euclid(NANOS_PER_SECOND.into()).try_into().ok()?, 0)?;
            let offset = zone.offset_from_local_datetime(&local.naive_utc()).single()?.fix().local_minus_utc();
            nanos -= i128::from(offset) * i128::from(NANOS_PER_SECOND);
        }
        let unit = i128::from(self.unit());
        let may_round = self.truncate && self.ty != Type::Date;
        (may_round || nanos % unit == 0).then(|| nanos.div_euclid(unit).try_into().ok()).flatten()
    }

    fn rescale(&self, sent: &ArrayRef, nanos: i64, wall: bool) -> Result<ArrayRef> {
        let counts = match sent.data_type().primitive_width() {
            Some(4) => Int32Array::new(words(sent), sent.nulls().cloned()).unary(i64::from),
            _ => Int64Array::new(words(sent), sent.nulls().cloned()),
        };
        let unit = self.unit();
        let shifts = wall && self.zone.is_some();
        let counts: Int64Array = if !shifts && nanos == unit {
            counts
        } else if !shifts && nanos > unit {
            counts.unary_opt(|count| count.checked_mul(nanos / unit))
        } else if !shifts && nanos == 1 && unit == 1000 {
            counts.unary_opt(|count| (self.truncate || count % 1000 == 0).then(|| count.div_euclid(1000)))
        } else {
            counts.unary_opt(|count| self.count(i128::from(count) * i128::from(nanos), wall))
        };
        Ok(cast(&counts, &self.ty.to_arrow())?)
    }

    fn parse(&self, text: &StringArray) -> Result<ArrayRef> {
        fn each<'a, T, A: FromIterator<Option<T>>>(text: &'a StringArray, parse: impl Fn(&'a str) -> Option<T>) -> A {
            text.iter().map(|text| parse(text?.trim())).collect()
        }
        let parsed: ArrayRef = match &self.ty {
            Type::Boolean => Arc::new(each::<bool, BooleanArray>(text, |text| match text.to_lowercase().as_str() {
                // The letters are PostgreSQL's.
                "true" | "t" => Some(true),
                "false" | "f" => Some(false),
                _ => None,
            })),
            Type::Float => Arc::new(each::<f32, Float32Array>(text, parse_float)),
            Type::Double => Arc::new(each::<f64, Float64Array>(text, parse_float)),
            Type::Decimal { scale, .. } => {
                let unscaled: Decimal128Array = each(text, |text| Exact::parse(text)?.unscaled(*scale));
                Arc::new(unscaled.with_data_type(self.ty.to_arrow()))
            }
            Type::Uuid => {
                let uuids: Vec<_> = each(text, |text| uuid::Uuid::try_parse(text).ok());
                Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(uuids.into_iter(), 16)?)
            }
            Type::Date | Type::Time | Type::Timestamp { .. } => {
                Arc::new(each::<i64, Int64Array>(text, |text| self.parse_moment(text)))
            }
            _ => Arc::new(each::<i64, Int64Array>(text, |text| {
                text.parse().ok().or_else(|| Exact::parse(text)?.unscaled(0)?.try_into().ok())
            })),
        };
        Ok(cast(&parsed, &self.ty.to_arrow())?)
    }

    fn parse_moment(&self, text: &str) -> Option<i64> {
        // Arrow's parser drops digits past the ninth.
        let fraction = text.split_once('.').map_or("", |(_, fraction)| fraction);
        if fraction.bytes().take_while(u8::is_ascii_digit).skip(9).any(|digit| digit != b'0') && !self.truncate {
            return None;
        }
        if self.ty == Type::Time {
            return self.count(text.contains(':').then(|| string_to_time_nanoseconds(text).ok())??.into(), true);
        }
        if !text.contains(':') && text.len() <= 10 {
            return self.count(i128::from(Date32Type::parse(text)?) * i128::from(NANOS_PER_DAY), true);
        }
        let moment = string_to_datetime(&Utc, text).ok()?;
        // Text that has its own zone means the same whichever zone is assumed.
        let wall = string_to_datetime(&chrono::FixedOffset::east_opt(3600)?, text).ok()? != moment;
        if !wall && !matches!(self.ty, Type::Timestamp { zoned: true, .. }) {
            return None;
        }
        let seconds = i128::from(moment.timestamp()) * i128::from(NANOS_PER_SECOND);
        self.count(seconds + i128::from(moment.timestamp_subsec_nanos()), wall)
    }
}

/// Arrow casts these by their whole buffers, not by the slice, or not at all.
fn own_bytes(array: &ArrayRef) -> Result<ArrayRef> {
    Ok(match array.data_type() {
        DataType::FixedSizeBinary(_) => Arc::new(array.as_fixed_size_binary().iter().collect::<BinaryArray>()),
        DataType::LargeBinary => Arc::new(array.as_binary::<i64>().iter().collect::<BinaryArray>()),
        _ => array.clone(),
    })
}

fn first_difference(sent: &ArrayRef, back: &ArrayRef) -> Result<Option<usize>> {
    if !sent.data_type().is_floating() {
        return Ok(arrow::compute::kernels::cmp::distinct(sent, back)?.values().set_indices().next());
    }
    let sent = cast(sent, &DataType::Float64)?;
    let back = cast(back, &DataType::Float64)?;
    let mut pairs = sent.as_primitive::<Float64Type>().iter().zip(back.as_primitive::<Float64Type>());
    Ok(pairs.position(|(a, b)| a != b && !(a.is_some_and(f64::is_nan) && b.is_some_and(f64::is_nan))))
}
