//! Enforces a table's constraints and computes its generated columns.

mod spark;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::utils::collect_columns;

use super::conform::{Bad, Members};
use crate::layout::{Layout, Rule};
use crate::{Error, Result, error, fail};

/// Refuses a table with a rule that we could not enforce.
pub(crate) fn check_rules(layout: &Layout) -> Result<()> {
    Rules::compile(layout).map(drop)
}

pub(super) struct Rules {
    schema: SchemaRef,
    generated: Vec<Generated>,
    checks: Vec<Compiled>,
}

struct Generated {
    at: usize,
    required: bool,
    rule: Compiled,
}

struct Compiled {
    /// The rule, as errors name it.
    title: String,
    expression: Arc<dyn PhysicalExpr>,
}

impl Compiled {
    fn new(title: String, sql: &str, layout: &Layout, schema: &Schema) -> Result<Self> {
        match spark::compile(sql, &layout.fields, schema) {
            Ok(expression) => Ok(Self { title, expression }),
            Err(cause) => fail!(UnsupportedTable, "{title} cannot be enforced: {}", cause.message()),
        }
    }

    fn evaluate(&self, batch: &RecordBatch, wanted: &DataType) -> Result<ArrayRef> {
        let values = self.expression.evaluate(batch).and_then(|values| values.into_array(batch.num_rows()));
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        let values = values.and_then(|values| Ok(cast_with_options(&values, wanted, &strict)?));
        values.map_err(|cause| error!(BadValue, "{} cannot be computed: {}", self.title, cause.message()))
    }
}

impl Rules {
    pub fn compile(layout: &Layout) -> Result<Self> {
        let fields = layout.fields.iter().filter(|_| !layout.rules.is_empty());
        let schema =
            Arc::new(Schema::new(fields.map(|field| field.to_arrow().with_nullable(true)).collect::<Vec<_>>()));
        let (mut generated, mut checks) = (Vec::new(), Vec::new());
        for rule in &layout.rules {
            match rule {
                Rule::Check { name, sql } => {
                    checks.push(Compiled::new(format!("the constraint {name} ({sql})"), sql, layout, &schema)?);
                }
                Rule::Generated { column, sql } => {
                    let at = schema.index_of(column).map_err(Error::corrupt)?;
                    let rule = Compiled::new(format!("the generated column {column} ({sql})"), sql, layout, &schema)?;
                    generated.push(Generated { at, required: layout.fields[at].required, rule });
                }
            }
        }
        Ok(Self { schema, generated, checks })
    }

    pub fn generated_columns(&self) -> Vec<&str> {
        self.generated.iter().map(|generated| self.schema.field(generated.at).name().as_str()).collect()
    }

    /// Fills the generated columns that were not sent, and checks everything else.
    pub fn apply(&self, columns: &mut [ArrayRef], members: &Members) -> Result<(), Bad> {
        let batch = |columns: &[ArrayRef]| RecordBatch::try_new(self.schema.clone(), columns.to_vec());
        for Generated { at, required, rule } in &self.generated {
            let field = self.schema.field(*at);
            let computed = rule.evaluate(&batch(columns)?, field.data_type())?;
            if !members.is_sent(*at) {
                columns[*at] = computed;
                if let Some(row) = (0..columns[*at].len()).find(|row| *required && columns[*at].is_null(*row)) {
                    return Err(Bad::value(&columns[*at], row, field.name(), "is not allowed in a required column"));
                }
            } else if let Some(row) = distinct(&computed, &columns[*at])?.values().set_indices().next() {
                return Err(Bad::value(&columns[*at], row, field.name(), format!("differs from {}", rule.title)));
            }
        }
        for check in &self.checks {
            let verdicts = check.evaluate(&batch(columns)?, &DataType::Boolean)?;
            // In Delta, unlike in SQL, a constraint that comes out null is broken.
            if let Some(row) = verdicts.as_boolean().iter().position(|verdict| verdict != Some(true)) {
                let at = collect_columns(&check.expression).iter().map(|column| column.index()).min().unwrap_or(0);
                return Err(Bad::value(
                    &columns[at],
                    row,
                    self.schema.field(at).name(),
                    format!("breaks {}", check.title),
                ));
            }
        }
        Ok(())
    }
}
