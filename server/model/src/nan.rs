//! Spark has one NaN, which is above every number. Arrow compares a NaN by its bits, and puts one whose sign is set below
//! every number. That is the NaN which x86 makes of `0.0 / 0.0`, so values pass through here before they are compared.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, make_array};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float32Type, Float64Type};
use arrow::error::ArrowError;

fn replace<T: ArrowPrimitiveType>(array: &ArrayRef, is_odd: impl Fn(T::Native) -> bool, nan: T::Native) -> ArrayRef {
    let floats = array.as_primitive::<T>();
    if !floats.values().iter().any(|value| is_odd(*value)) {
        return array.clone();
    }
    Arc::new(floats.unary::<_, T>(|value| if is_odd(value) { nan } else { value }))
}

/// The same values, with every NaN at any depth made the usual one. Nothing is copied if there is no other.
pub fn with_one_nan(array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    match array.data_type() {
        DataType::Float32 => {
            Ok(replace::<Float32Type>(array, |it| it.is_nan() && it.to_bits() != f32::NAN.to_bits(), f32::NAN))
        }
        DataType::Float64 => {
            Ok(replace::<Float64Type>(array, |it| it.is_nan() && it.to_bits() != f64::NAN.to_bits(), f64::NAN))
        }
        nested if nested.is_nested() => {
            let data = array.to_data();
            let old: Vec<_> = data.child_data().iter().cloned().map(make_array).collect();
            let new = old.iter().map(with_one_nan).collect::<Result<Vec<_>, _>>()?;
            if old.iter().zip(&new).all(|(old, new)| Arc::ptr_eq(old, new)) {
                return Ok(array.clone());
            }
            data.into_builder().child_data(new.iter().map(|child| child.to_data()).collect()).build().map(make_array)
        }
        _ => Ok(array.clone()),
    }
}

/// [`with_one_nan`] for each column.
pub fn rows_with_one_nan(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let columns = batch.columns().iter().map(with_one_nan).collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(batch.schema(), columns, &options)
}

#[cfg(test)]
mod tests {
    use arrow::array::{ListArray, StructArray};

    use super::*;

    #[test]
    fn a_signed_nan_in_a_sliced_struct_of_lists_becomes_the_usual_one() {
        let nested = |nan: f32| -> ArrayRef {
            let lists = [Some(vec![Some(1.0)]), None, Some(vec![Some(nan), None, Some(-0.0)])];
            let lists: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(lists));
            Arc::new(StructArray::try_from(vec![("x", lists)]).unwrap().slice(1, 2))
        };
        let signed = nested(-f32::NAN);
        let usual = nested(f32::NAN);

        assert_ne!(&signed, &usual);
        assert_eq!(&with_one_nan(&signed).unwrap(), &usual);
        assert!(Arc::ptr_eq(&with_one_nan(&usual).unwrap(), &usual));
    }
}
