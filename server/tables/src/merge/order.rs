//! Encodes the values of a merge's order column as bytes that sort as the values do.
//!
//! Streams may differ in the width of an integer or the unit of a time, and still compare. Each value starts with its
//! kind, and only values of one kind compare. Change files hold this encoding, so it must stay.

use arrow::array::{ArrayRef, AsArray, BinaryArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, TimeUnit};
use lakerun_base::Result;
use lakerun_model::arrays::words;
use lakerun_model::nan::with_one_nan;
use lakerun_model::schema::value_type;

const KIND_BYTES: usize = 2;
type Kind = [u8; KIND_BYTES];

/// Followed by the scale, which is zero for an integer.
const EXACT_NUMBER: u8 = b'n';
const FLOAT: Kind = *b"f ";
/// In nanoseconds since 1970.
const TIME: Kind = *b"t ";
const BYTES: Kind = *b"b ";

pub(super) fn can_order(ty: &DataType) -> bool {
    use DataType::{Date32, Date64, Decimal128, FixedSizeBinary, Timestamp};
    let is_other = matches!(ty, Date32 | Date64 | Timestamp(..) | Decimal128(..) | FixedSizeBinary(_));
    ty.is_integer() || ty.is_floating() || ty.is_string() || ty.is_binary() || is_other
}

/// Whether two encoded values are of one kind.
pub(super) fn are_comparable(a: &[u8], b: &[u8]) -> bool {
    a[..KIND_BYTES] == b[..KIND_BYTES]
}

/// `values` have no null, and a type that [`can_order`].
pub(super) fn encode(values: &ArrayRef) -> Result<BinaryArray> {
    use DataType::{Binary, Date32, Date64, Decimal128, Float64, Timestamp};
    let ty = value_type(values.data_type());
    let values = cast(values, ty)?;
    Ok(match ty {
        _ if ty.is_integer() || ty.is_decimal() => {
            let scale = if let Decimal128(_, scale) = ty { *scale } else { 0 };
            let decimals = cast(&values, &Decimal128(38, scale))?;
            let unscaled = decimals.as_primitive::<Decimal128Type>().values();
            encode_integers([EXACT_NUMBER, scale as u8], unscaled.iter().copied())
        }
        _ if ty.is_floating() => {
            let floats = with_one_nan(&cast(&values, &Float64)?)?;
            encode_integers(FLOAT, floats.as_primitive::<Float64Type>().values().iter().copied().map(total_order))
        }
        Date32 => encode(&cast(&values, &Date64)?)?,
        Date64 | Timestamp(..) => {
            let nanos_per_unit = match ty {
                Timestamp(TimeUnit::Second, _) => 1_000_000_000,
                Timestamp(TimeUnit::Microsecond, _) => 1000,
                Timestamp(TimeUnit::Nanosecond, _) => 1,
                _ => 1_000_000,
            };
            encode_integers(TIME, words::<i64>(&values).iter().map(|count| i128::from(*count) * nanos_per_unit))
        }
        _ => {
            let bytes = cast(&values, &Binary)?;
            let encoded = bytes.as_binary::<i32>().iter().map(|value| [&BYTES[..], value.unwrap_or(b"")].concat());
            BinaryArray::from_iter_values(encoded)
        }
    })
}

/// Big-endian with the sign bit flipped, so that negative numbers come first.
fn encode_integers(kind: Kind, numbers: impl Iterator<Item = i128>) -> BinaryArray {
    BinaryArray::from_iter_values(numbers.map(|number| [&kind[..], &(number ^ i128::MIN).to_be_bytes()].concat()))
}

/// An integer that sorts as [`f64::total_cmp`] sorts `value`.
fn total_order(value: f64) -> i128 {
    let bits = value.to_bits() as i64;
    i128::from(if bits < 0 { bits ^ i64::MAX } else { bits })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Array, Date32Array, Float64Array, Int8Array, Int64Array, StringArray, TimestampSecondArray};

    use super::{ArrayRef, are_comparable, encode};

    fn encoded(values: impl Array + 'static) -> Vec<Vec<u8>> {
        encode(&(Arc::new(values) as ArrayRef)).unwrap().iter().flatten().map(Vec::from).collect()
    }

    #[test]
    fn bytes_sort_as_their_values() {
        let integers = encoded(Int64Array::from(vec![i64::MIN, -1, 0, 1, 256, i64::MAX]));
        let floats = encoded(Float64Array::from(vec![f64::NEG_INFINITY, -2.5, -1.0, 0.0, 0.5, f64::INFINITY]));
        let texts = encoded(StringArray::from(vec!["", "a", "ab", "b"]));
        for values in [integers, floats, texts] {
            assert!(values.is_sorted_by(|a, b| a < b), "{values:?}");
        }
    }

    #[test]
    fn width_and_unit_do_not_matter_and_kind_does() {
        let integer = encoded(Int8Array::from(vec![-3]));
        let day = encoded(Date32Array::from(vec![1]));
        assert_eq!(integer, encoded(Int64Array::from(vec![-3])));
        assert_eq!(day, encoded(TimestampSecondArray::from(vec![86_400])));
        assert!(!are_comparable(&integer[0], &day[0]));
    }
}
