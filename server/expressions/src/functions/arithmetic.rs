//! Arithmetic that fails where DataFusion's would wrap around, and divides as Spark does.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array};
use arrow::compute::kernels::numeric;
use arrow::compute::try_binary;
use arrow::datatypes::DataType::{
    self, Decimal128, Float64, Int8, Int16, Int32, Int64, LargeUtf8, Null, UInt8, UInt16, UInt32, UInt64, Utf8,
    Utf8View,
};
use arrow::datatypes::{Decimal128Type, Float64Type, Int64Type, i256};
use arrow::error::ArrowError;
use datafusion_common::{DFSchema, Result, exec_err};
use datafusion_expr::{BinaryExpr, Expr, ExprSchemable, Operator};
use lakerun_model::nan::with_one_nan;

use super::udf::{Function, Typed, fixed};
use crate::types::MAX_DIGITS;

pub(super) const ALL: &[Function] = &[DIVIDE, DIV, SUMMAND, CHECKED_TOTAL, POSITIVE_OR_NULL, MODEST, FROM_ONE];

/// No table or literal has this scale, so it marks integers that are being summed in 128 bits.
const INTEGER_MARK: i8 = -37;
const LEAST_QUOTIENT_SCALE: i32 = 6;
const MAX_REPEATS: i64 = 10_000;

/// The arguments keep their types, and the result has that of the first.
fn like_first(given: &[DataType]) -> Typed {
    Some((given.to_vec(), given.first()?.clone()))
}

/// Hides its argument from the optimizer.
pub(crate) const AS_IS: Function = Function { name: "as_is", typed: like_first, run: |it, _| Ok(it[0].clone()) };

pub(crate) const ONE_NAN: Function =
    Function { name: "one_nan", typed: like_first, run: |it, _| Ok(with_one_nan(&it[0])?) };

const ADD: Function = Function { name: "add", typed: like_first, run: |it, _| Ok(numeric::add(&it[0], &it[1])?) };
const SUBTRACT: Function =
    Function { name: "subtract", typed: like_first, run: |it, _| Ok(numeric::sub(&it[0], &it[1])?) };
const MULTIPLY: Function =
    Function { name: "multiply", typed: like_first, run: |it, _| Ok(numeric::mul(&it[0], &it[1])?) };
const NEGATE: Function = Function { name: "negate", typed: like_first, run: |it, _| Ok(numeric::neg(&it[0])?) };

/// If `node` is integer arithmetic, the function that computes it and fails on overflow, and its arguments.
///
/// The operands must have been coerced to one type, and constants not yet folded.
pub(crate) fn checked(node: &Expr, schema: &DFSchema) -> Option<(Function, Vec<Expr>)> {
    let (function, operands) = match node {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus, right }) => (ADD, vec![left, right]),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) => (SUBTRACT, vec![left, right]),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Multiply, right }) => (MULTIPLY, vec![left, right]),
        Expr::Negative(value) => (NEGATE, vec![value]),
        _ => return None,
    };
    // The result's type would not tell, since one date minus another is an integer too.
    if !operands.iter().all(|operand| operand.get_type(schema).is_ok_and(|ty| ty.is_integer())) {
        return None;
    }
    Some((function, operands.into_iter().map(|operand| Expr::clone(operand)).collect()))
}

/// The precision and scale that hold every value of an exact type.
fn digits(ty: &DataType) -> Option<(u8, i8)> {
    match ty {
        Decimal128(precision, scale @ 0..) => Some((*precision, *scale)),
        Null | Int8 | UInt8 => Some((3, 0)),
        Int16 | UInt16 => Some((5, 0)),
        Int32 | UInt32 => Some((10, 0)),
        Int64 | UInt64 => Some((20, 0)),
        _ => None,
    }
}

fn is_number(ty: &DataType) -> bool {
    ty.is_numeric() || matches!(ty, Null | Utf8 | LargeUtf8 | Utf8View)
}

/// Spark's rule: a decimal if both operands are exact and one is a decimal, and otherwise a double.
fn quotient_type(given: &[DataType]) -> Typed {
    let [a, b] = given else { return None };
    let Some(((p1, s1), (p2, s2))) = digits(a).zip(digits(b)).filter(|_| a.is_decimal() || b.is_decimal()) else {
        return (is_number(a) && is_number(b)).then(|| (vec![Float64, Float64], Float64));
    };
    let whole = i32::from(p1) - i32::from(s1) + i32::from(s2);
    let wanted = LEAST_QUOTIENT_SCALE.max(i32::from(s1) + i32::from(p2) + 1);
    let scale = wanted.min(i32::from(MAX_DIGITS) - whole).max(LEAST_QUOTIENT_SCALE);
    Some((
        vec![Decimal128(p1, s1), Decimal128(p2, s2)],
        Decimal128((whole + scale).min(MAX_DIGITS.into()) as u8, scale as i8),
    ))
}

/// Unscaled quotients at `scale`, rounded half away from zero or cut towards it.
fn decimal_quotients(given: &[ArrayRef], scale: i8, round: bool) -> Result<Decimal128Array> {
    let a = given[0].as_primitive::<Decimal128Type>();
    let b = given[1].as_primitive::<Decimal128Type>();
    let shift = i32::from(scale) - i32::from(a.scale()) + i32::from(b.scale());
    let power_of_ten = |places: i32| i256::from(10).checked_pow(places.max(0) as u32);
    let up = power_of_ten(shift);
    let down = power_of_ten(-shift);
    let divide = |a: i128, b: i128| {
        let a = i256::from_i128(a).checked_mul(up?)?;
        let b = i256::from_i128(b).checked_mul(down?)?;
        let is_half = round && (a % b).wrapping_abs() * i256::from(2) >= b.wrapping_abs();
        (a / b + if is_half { a.signum() * b.signum() } else { i256::ZERO }).to_i128()
    };
    Ok(try_binary(a, b, |a, b| match b {
        0 => Err(ArrowError::DivideByZero),
        _ => divide(a, b).ok_or_else(|| ArrowError::ArithmeticOverflow("a quotient is too large".into())),
    })?)
}

const DIVIDE: Function = Function {
    name: "divide",
    typed: quotient_type,
    run: |given, ty| {
        if let Decimal128(precision, scale) = ty {
            let quotients = decimal_quotients(given, *scale, true)?.with_data_type(ty.clone());
            quotients.validate_decimal_precision(*precision)?;
            return Ok(Arc::new(quotients));
        }
        let a = given[0].as_primitive::<Float64Type>();
        let b = given[1].as_primitive::<Float64Type>();
        let quotients: Float64Array =
            try_binary(a, b, |a, b| if b == 0.0 { Err(ArrowError::DivideByZero) } else { Ok(a / b) })?;
        Ok(Arc::new(quotients))
    },
};

fn to_bigint(values: &Decimal128Array) -> Result<ArrayRef> {
    let overflow = |value| ArrowError::ArithmeticOverflow(format!("{value} does not fit in BIGINT"));
    Ok(Arc::new(values.try_unary::<_, Int64Type, _>(|value| value.try_into().map_err(|_| overflow(value)))?))
}

const DIV: Function = Function {
    name: "div",
    typed: |given| {
        let exact = given.iter().map(|ty| digits(ty).map(|(precision, scale)| Decimal128(precision, scale)));
        Some((exact.collect::<Option<Vec<_>>>().filter(|all| all.len() == 2)?, Int64))
    },
    run: |given, _| to_bigint(&decimal_quotients(given, 0, false)?),
};

/// Widens the integers that `sum` adds, so that their total cannot wrap around.
const SUMMAND: Function = Function {
    name: "summand",
    typed: |given| match given {
        [ty] if ty.is_integer() => Some((vec![Int64], Decimal128(20, INTEGER_MARK))),
        [ty] if is_number(ty) && !ty.is_decimal() => Some((vec![Float64], Float64)),
        other => like_first(other),
    },
    run: |given, ty| match given[0].as_primitive_opt::<Int64Type>() {
        Some(integers) => Ok(Arc::new(integers.unary::<_, Decimal128Type>(i128::from).with_data_type(ty.clone()))),
        None => Ok(given[0].clone()),
    },
};

/// Takes the result of `sum`, and fails if it does not fit in its type.
const CHECKED_TOTAL: Function = Function {
    name: "checked_total",
    typed: |given| {
        if let [Decimal128(_, INTEGER_MARK)] = given { Some((given.to_vec(), Int64)) } else { like_first(given) }
    },
    run: |given, ty| match (given[0].as_primitive_opt::<Decimal128Type>(), ty) {
        (Some(totals), Int64) => to_bigint(totals),
        (Some(totals), _) => Ok(totals.validate_decimal_precision(totals.precision()).map(|()| given[0].clone())?),
        (None, _) => Ok(given[0].clone()),
    },
};

/// Spark's logarithm of zero or less is null.
const POSITIVE_OR_NULL: Function = Function {
    name: "positive_or_null",
    typed: |given| fixed(given, &[Float64], Float64),
    run: |given, _| {
        let values = given[0].as_primitive::<Float64Type>();
        Ok(Arc::new(values.unary_opt::<_, Float64Type>(|value| (value > 0.0 || value.is_nan()).then_some(value))))
    },
};

/// Refuses a count for repeating or padding that is over the limit, before any memory is taken for it.
const MODEST: Function = Function {
    name: "modest",
    typed: |given| fixed(given, &[Int64], Int64),
    run: |given, _| match arrow::compute::max(given[0].as_primitive::<Int64Type>()) {
        Some(count) if count > MAX_REPEATS => {
            exec_err!("{count} is over the limit of {MAX_REPEATS} for repeating or padding")
        }
        _ => Ok(given[0].clone()),
    },
};

/// Marks the subscript of `element_at`, which counts from 1 already.
pub(crate) const FROM_ONE: Function =
    Function { name: "from_one", typed: like_first, run: |given, _| Ok(given[0].clone()) };

/// A subscript that counts from 0, as one that counts from 1. A negative one finds nothing.
pub(crate) const FROM_ZERO: Function = Function {
    name: "from_zero",
    typed: |given| fixed(given, &[Int64], Int64),
    run: |given, _| {
        let indexes: Int64Array =
            given[0].as_primitive::<Int64Type>().unary_opt(|at| (at >= 0).then(|| at.saturating_add(1)));
        Ok(Arc::new(indexes) as Arc<dyn Array>)
    },
};

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Decimal128Array};
    use arrow::datatypes::DataType::{Boolean, Decimal128, Float64, Int32};

    use super::{decimal_quotients, quotient_type};

    #[test]
    fn a_quotient_has_sparks_type() {
        let result = |a, b| quotient_type(&[a, b]).map(|(_, result)| result);
        assert_eq!(result(Int32, Int32), Some(Float64));
        assert_eq!(result(Decimal128(10, 2), Int32), Some(Decimal128(21, 13)));
        assert_eq!(result(Decimal128(38, 0), Decimal128(38, 0)), Some(Decimal128(38, 6)));
        assert_eq!(result(Boolean, Int32), None);
    }

    #[test]
    fn a_decimal_quotient_is_rounded_away_from_zero_or_cut() {
        let whole = |values: Vec<i128>| -> ArrayRef {
            Arc::new(Decimal128Array::from(values).with_data_type(Decimal128(10, 0)))
        };
        let operands = [whole(vec![5, -5, 4]), whole(vec![2, 2, 3])];
        assert_eq!(decimal_quotients(&operands, 0, true).unwrap().values().to_vec(), [3, -3, 1]);
        assert_eq!(decimal_quotients(&operands, 0, false).unwrap().values().to_vec(), [2, -2, 1]);
        assert!(decimal_quotients(&[whole(vec![1]), whole(vec![0])], 0, true).is_err());
    }
}
