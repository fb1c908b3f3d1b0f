//! A table's rules: enforces its constraints and computes its generated columns.

mod allow_list;
mod compile;
mod growth;
mod parse;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::{cast_with_options, concat};
use arrow::datatypes::{DataType, Decimal128Type, Schema, SchemaRef};
use datafusion_common::DataFusionError;
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::utils::collect_columns;
use lakerun_base::budget::MIB;
use lakerun_base::error::quoted;
use lakerun_base::{Error, Result, error, fail};
use lakerun_model::conform::{ConformError, Members};
use lakerun_model::layout::{Layout, Rule};
use lakerun_model::nan::rows_with_one_nan;
use lakerun_model::size;

use crate::types::EXACT;

/// The parser and the planner recurse. A stack's pages cost nothing until they are touched.
const STACK_BYTES: usize = 128 * MIB;
/// A rule is computed for as many rows at a time as fit in this.
const STEP_BYTES: usize = 16 * MIB;
/// What a rule's values may take beyond the rows that they are computed from.
const MAX_GROWTH_BYTES: usize = 64 * MIB;

/// Refuses a table whose files we could not write correctly, or whose rules we could not enforce.
pub fn check_writable(layout: &Layout) -> Result<()> {
    layout.check_storable()?;
    Rules::compile(layout).map(drop)
}

pub struct Rules {
    schema: SchemaRef,
    generated: Vec<Generated>,
    checks: Vec<CompiledRule>,
}

struct Generated {
    index: usize,
    required: bool,
    rule: CompiledRule,
}

struct CompiledRule {
    /// The rule, as errors name it.
    title: String,
    /// The most that one row of a batch can take while the rule is computed. The closure hides a logical expression,
    /// which is too deep a type for the compiler to prove `Send` in the crates that hold rules.
    row_bytes: Box<dyn Fn(&RecordBatch) -> usize + Send + Sync>,
    expression: Arc<dyn PhysicalExpr>,
}

impl CompiledRule {
    fn new(title: String, sql: &str, layout: &Layout, schema: &Schema) -> Result<Self> {
        match compile::compile(sql, &layout.fields, schema) {
            Ok((planned, expression)) => {
                let row_bytes = Box::new(move |batch: &RecordBatch| growth::row_bytes(&planned, batch));
                Ok(Self { title, row_bytes, expression })
            }
            Err(DataFusionError::ResourcesExhausted(limit)) => {
                fail!(LimitExceeded, "{} cannot be enforced: {limit}", quoted(&title))
            }
            Err(cause) => fail!(UnsupportedTable, "{title} cannot be enforced: {}", cause.message()),
        }
    }

    fn evaluate(&self, batch: &RecordBatch, wanted: &DataType) -> Result<ArrayRef> {
        let rows = batch.num_rows();
        let row_bytes = (self.row_bytes)(batch).max(1);
        if row_bytes.saturating_mul(rows) <= STEP_BYTES {
            return self.evaluate_at_once(batch, wanted);
        }
        let allowed = MAX_GROWTH_BYTES + size::bytes_of(batch);
        let too_large = || error!(LimitExceeded, "the values of {} can take over {allowed} bytes", quoted(&self.title));
        if row_bytes > allowed {
            return Err(too_large());
        }
        let step = (STEP_BYTES / row_bytes).max(1);
        let mut parts = Vec::new();
        let mut bytes = 0;
        for first in (0..rows).step_by(step) {
            let part = self.evaluate_at_once(&batch.slice(first, step.min(rows - first)), wanted)?;
            bytes += size::of(&part, 0..part.len());
            if bytes > allowed {
                return Err(too_large());
            }
            parts.push(part);
        }
        Ok(concat(&parts.iter().map(|part| &**part).collect::<Vec<_>>())?)
    }

    fn evaluate_at_once(&self, batch: &RecordBatch, wanted: &DataType) -> Result<ArrayRef> {
        let values =
            self.expression.evaluate(&rows_with_one_nan(batch)?).and_then(|values| values.into_array(batch.num_rows()));
        let values = values.and_then(|values| {
            let values = cast_with_options(&values, wanted, &EXACT)?;
            // Arithmetic can leave more digits than the type says, and a cast to the same type does not look.
            if let Some(decimals) = values.as_primitive_opt::<Decimal128Type>() {
                decimals.validate_decimal_precision(decimals.precision())?;
            }
            Ok(values)
        });
        values.map_err(|cause| error!(BadValue, "{} cannot be computed: {}", self.title, cause.message()))
    }
}

impl Rules {
    pub fn compile(layout: &Layout) -> Result<Self> {
        if layout.rules.is_empty() {
            return Ok(Self { schema: Schema::empty().into(), generated: vec![], checks: vec![] });
        }
        std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
            let thread = builder.spawn_scoped(scope, || Self::compile_on_this_thread(layout))?;
            thread.join().map_err(|_| Error::internal("compiling a table's rules panicked"))?
        })
    }

    fn compile_on_this_thread(layout: &Layout) -> Result<Self> {
        let fields: Vec<_> = layout.fields.iter().map(|field| field.to_arrow().with_nullable(true)).collect();
        let schema = Arc::new(Schema::new(fields));
        let mut generated = Vec::new();
        let mut checks = Vec::new();
        for rule in &layout.rules {
            match rule {
                Rule::Check { sql, .. } => {
                    checks.push(CompiledRule::new(rule.to_string(), sql, layout, &schema)?);
                }
                Rule::Generated { column, sql } => {
                    let index = schema.index_of(column).map_err(Error::corrupt)?;
                    let rule = CompiledRule::new(rule.to_string(), sql, layout, &schema)?;
                    generated.push(Generated { index, required: layout.fields[index].required, rule });
                }
            }
        }
        Ok(Self { schema, generated, checks })
    }

    /// Refuses a constraint whose value is neither true nor false.
    pub fn check_conditions(&self) -> Result<()> {
        let is_condition =
            |rule: &&CompiledRule| matches!(rule.expression.data_type(&self.schema), Ok(DataType::Boolean));
        match self.checks.iter().find(|rule| !is_condition(rule)) {
            Some(rule) => fail!(InvalidRequest, "{} is not a condition", rule.title),
            None => Ok(()),
        }
    }

    pub fn generated_columns(&self) -> Vec<&str> {
        self.generated.iter().map(|generated| self.schema.field(generated.index).name().as_str()).collect()
    }

    /// Fills the generated columns that were not sent, and checks everything else.
    pub fn apply(&self, columns: &mut [ArrayRef], members: &Members) -> Result<(), ConformError> {
        let batch = |columns: &[ArrayRef]| RecordBatch::try_new(self.schema.clone(), columns.to_vec());
        for Generated { index, required, rule } in &self.generated {
            let field = self.schema.field(*index);
            let computed = rule.evaluate(&batch(columns)?, field.data_type())?;
            if !members.is_sent(*index) {
                columns[*index] = computed;
                if let Some(row) = (0..columns[*index].len()).find(|row| *required && columns[*index].is_null(*row)) {
                    return Err(ConformError::value(
                        &columns[*index],
                        row,
                        field.name(),
                        "is not allowed in a required column",
                    ));
                }
            } else if let Some(row) = distinct(&computed, &columns[*index])?.values().set_indices().next() {
                return Err(ConformError::value(
                    &columns[*index],
                    row,
                    field.name(),
                    format!("differs from {}", rule.title),
                ));
            }
        }
        for check in &self.checks {
            let verdicts = check.evaluate(&batch(columns)?, &DataType::Boolean)?;
            // In Delta, unlike in SQL, a constraint that comes out null is broken.
            if let Some(row) = verdicts.as_boolean().iter().position(|verdict| verdict != Some(true)) {
                let index = collect_columns(&check.expression).iter().map(|column| column.index()).min().unwrap_or(0);
                return Err(ConformError::value(
                    &columns[index],
                    row,
                    self.schema.field(index).name(),
                    format!("breaks {}", check.title),
                ));
            }
        }
        Ok(())
    }
}
