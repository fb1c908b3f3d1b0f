//! Replaces the operators and casts that would give another value than Spark's, before and after types are coerced.

mod doubles;

use std::sync::Arc;

use arrow::datatypes::DataType::{self, Date32, Decimal128, Int64, LargeUtf8, Timestamp, Utf8, Utf8View};
use arrow::datatypes::TimeUnit;
use datafusion_common::config::ConfigOptions;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion_expr::expr_rewriter::NamePreserver;
use datafusion_expr::utils::merge_schema;
use datafusion_expr::{BinaryExpr, Cast, Expr, ExprSchemable, LogicalPlan, Operator, TryCast, binary_expr, cast, lit};
use datafusion_optimizer::{Analyzer, AnalyzerRule};

use crate::functions::arithmetic::{AS_IS, ONE_NAN, checked};
use crate::functions::datetime::{CAST_MOMENT, FROM_MICROS};
use crate::types::timestamp;

/// DataFusion's own rules, which coerce types, with one of ours before them and one after.
pub fn rules() -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    let mut rules = Analyzer::new().rules;
    rules.insert(0, Arc::new(BeforeCoercion));
    rules.push(Arc::new(AfterCoercion));
    rules
}

#[derive(Debug)]
struct BeforeCoercion;

impl AnalyzerRule for BeforeCoercion {
    fn name(&self) -> &str {
        "before_coercion"
    }

    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
        let zone = options.execution.time_zone.as_deref();
        let rewrite = |plan: LogicalPlan| {
            let schema = merge_schema(&plan.inputs());
            let names = NamePreserver::new(&plan);
            let step =
                |node| with_dates(node, &schema, zone)?.transform_data(|node| doubles::in_expression(node, &schema));
            let rewritten = plan.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr.transform_up(step)?.update_data(|expr| name.restore(expr)))
            })?;
            doubles::in_plan(rewritten.data, &schema).map(Transformed::yes)
        };
        Ok(plan.transform_up_with_subqueries(rewrite)?.data)
    }
}

/// What a comparison compares, or nothing for any other node.
fn compared(node: &Expr) -> Vec<&Expr> {
    match node {
        Expr::BinaryExpr(it) if it.op.negate().is_some() => vec![&it.left, &it.right],
        Expr::Between(it) => vec![&it.expr, &it.low, &it.high],
        Expr::InList(it) => std::iter::once(&*it.expr).chain(&it.list).collect(),
        _ => vec![],
    }
}

/// DataFusion would take `2024-01-31` with no quotes for a day in 1975, and drop the hours that are added to a date.
fn with_dates(node: Expr, schema: &DFSchema, zone: Option<&str>) -> Result<Transformed<Expr>> {
    let is_date = |expr: &Expr| expr.get_type(schema).is_ok_and(|ty| ty == Date32);
    let is_number = |expr: &Expr| expr.get_type(schema).is_ok_and(|ty| ty.is_numeric());
    if compared(&node).into_iter().any(is_date) && compared(&node).into_iter().any(is_number) {
        return plan_err!("a date cannot be compared with a number; write DATE '2024-01-31'");
    }
    let has_hours = |expr: &Expr| match expr.as_literal() {
        Some(ScalarValue::IntervalMonthDayNano(Some(interval))) => interval.nanoseconds != 0,
        _ => false,
    };
    match &node {
        Expr::BinaryExpr(it) if has_hours(&it.left) || has_hours(&it.right) => node.map_children(|operand| {
            Ok(if is_date(&operand) {
                Transformed::yes(cast(operand, timestamp(zone)))
            } else {
                Transformed::no(operand)
            })
        }),
        _ => Ok(Transformed::no(node)),
    }
}

#[derive(Debug)]
struct AfterCoercion;

impl AnalyzerRule for AfterCoercion {
    fn name(&self) -> &str {
        "as_spark"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewrite = |plan: LogicalPlan| {
            let schema = merge_schema(&plan.inputs());
            let names = NamePreserver::new(&plan);
            let rewritten = plan.map_expressions(|expr| {
                let name = names.save(&expr);
                let replace =
                    |node: Expr| Ok(replacement(&node, &schema).map_or(Transformed::no(node), Transformed::yes));
                let before = |node: Expr| check_concat(&node, &schema).and_then(|()| compared_in_micros(node, &schema));
                Ok(expr.transform_down_up(before, replace)?.update_data(|expr| name.restore(expr)))
            })?;
            rewritten.map_data(LogicalPlan::recompute_schema)
        };
        Ok(plan.transform_up_with_subqueries(rewrite)?.data)
    }
}

/// datafusion-spark would join the arrays' texts.
fn check_concat(node: &Expr, schema: &DFSchema) -> Result<()> {
    let is_nested = |argument: &Expr| {
        let value = if let Expr::Cast(Cast { expr, .. }) = argument { expr } else { argument };
        value.get_type(schema).is_ok_and(|ty| ty.is_nested())
    };
    match node {
        Expr::ScalarFunction(call) if call.name() == "concat" && call.args.iter().any(is_nested) => {
            plan_err!("concat takes text; array_concat joins arrays")
        }
        _ => Ok(()),
    }
}

/// DataFusion compares a timestamp with a date or a text in nanoseconds, which end in the year 2262.
fn compared_in_micros(node: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let operands = compared(&node);
    let in_micros = |operand: &Expr| match (operand, operand.get_type(schema)) {
        (Expr::Cast(Cast { expr, .. }), Ok(Timestamp(TimeUnit::Nanosecond, zone)))
            if !matches!(expr.get_type(schema), Ok(Timestamp(TimeUnit::Nanosecond, _))) =>
        {
            Some(cast(*expr.clone(), timestamp(zone.as_deref())))
        }
        _ => None,
    };
    if operands.is_empty() || !operands.into_iter().all(|operand| in_micros(operand).is_some()) {
        return Ok(Transformed::no(node));
    }
    node.map_children(|operand| Ok(Transformed::yes(in_micros(&operand).unwrap_or(operand))))
}

fn loses_detail(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (Decimal128(_, from), Decimal128(_, to)) => to < from,
        (Decimal128(_, scale), _) => *scale > 0 && to.is_integer(),
        (Timestamp(from, _), Timestamp(to, _)) => to < from,
        _ => false,
    }
}

fn null_of(ty: &DataType) -> Option<Expr> {
    ScalarValue::try_from(ty).ok().map(lit)
}

/// `None` if the node stays as it is.
fn replacement(node: &Expr, schema: &DFSchema) -> Option<Expr> {
    match node {
        // The optimizer would fold two lists into a constant, which is wrong for a null.
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
            let is_pair = matches!((&**left, &**right), (Expr::InList(a), Expr::InList(b)) if a.expr == b.expr);
            is_pair.then(|| binary_expr(*left.clone(), *op, AS_IS.call(vec![*right.clone()])))
        }
        Expr::Cast(Cast { expr, field }) | Expr::TryCast(TryCast { expr, field }) => {
            cast_replacement(node, expr, &expr.get_type(schema).ok()?, field.data_type())
        }
        // These can make a NaN whose sign is set, which would compare below every number.
        Expr::BinaryExpr(_) | Expr::Negative(_) | Expr::ScalarFunction(_)
            if node.get_type(schema).is_ok_and(|ty| ty.is_floating()) =>
        {
            Some(ONE_NAN.call(vec![node.clone()]))
        }
        _ => checked(node, schema).map(|(function, operands)| function.call(operands)),
    }
}

/// For a `node` that casts `value`.
fn cast_replacement(node: &Expr, value: &Expr, from: &DataType, to: &DataType) -> Option<Expr> {
    let from_timestamp = |zone: &Option<Arc<str>>| {
        Some(CAST_MOMENT.call(vec![cast(value.clone(), timestamp(zone.as_deref())), null_of(to)?]))
    };
    match (from, to) {
        (Timestamp(_, zone), Utf8 | LargeUtf8 | Utf8View) => from_timestamp(zone),
        (Timestamp(_, zone @ Some(_)), Timestamp(_, None)) => from_timestamp(zone),
        (Timestamp(_, zone), _) if to.is_numeric() => from_timestamp(zone),
        // Spark takes a number for seconds.
        (_, Timestamp(_, zone)) if from.is_numeric() => {
            let seconds = cast(value.clone(), Decimal128(19, 6));
            let micros = cast(seconds * lit(ScalarValue::Decimal128(Some(1_000_000), 7, 0)), Int64);
            Some(cast(FROM_MICROS.call(vec![micros, null_of(&timestamp(zone.as_deref()))?]), to.clone()))
        }
        // The optimizer would take the cast out of a comparison, though it changes values.
        _ if loses_detail(from, to) || matches!(node, Expr::TryCast(_)) => Some(AS_IS.call(vec![node.clone()])),
        _ => None,
    }
}
