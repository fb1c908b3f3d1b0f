//! Conditions that a run's rows must meet before they are published.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr};
use futures::TryStreamExt;
use lakerun_runs::{Caller, CommitRequest, RunView};
use lakerun_tables::error::quoted;
use lakerun_tables::{Reason, Result, fail};

use crate::query::Query;
use crate::runtime::on_sql_threads;
use crate::statement::{Context, Statement};
use crate::syntax::{Condition, Prepared, parse_condition, prepare, query_from};
use crate::{Engine, Rows};

const MAX_CHECKS: usize = 100;
const SHOWN_ROWS: usize = 3;
const SHOWN_COLUMNS: usize = 8;
const SHOWN_CHARS: usize = 60;

impl Engine {
    /// Commits a run if its rows pass the checks. If not, it stays open. A repeated call checks nothing again.
    pub async fn commit_checked(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        mut request: CommitRequest,
        checks: &[String],
    ) -> Result<RunView> {
        if checks.len() > MAX_CHECKS {
            fail!(LimitExceeded, "a commit has at most {MAX_CHECKS} checks");
        }
        if !checks.is_empty()
            && let Some(run) = self.runs.awaiting_commit(caller, id).await?.filter(|run| !run.spec.drops_rows())
        {
            let _slot = self.runs.stream_slot(caller)?;
            request = self.runs.adopt(caller, id, &request).await?;
            let statement =
                Statement { time_zone: run.spec.options.conversion.time_zone.clone(), ..Statement::default() };
            let mut context = Context::new(self, caller, statement).await?;
            request.checked = Some(context.show_run(id, Some(&request)).await?);
            self.runs.renewing(&run, context.check_all(checks)).await?;
        }
        self.runs.commit(caller, id, &request).await
    }
}

/// The queries that may answer a check.
enum Forms {
    /// Its first column must be true in every row.
    Query(Prepared),
    Expression {
        alone: Box<Prepared>,
        over_run: Box<Prepared>,
        count: Box<Prepared>,
        sample: Box<Prepared>,
    },
}

/// The two sides of each comparison in a condition, apart from literals.
fn operands(condition: &Expr) -> Vec<Expr> {
    match condition {
        Expr::BinaryOp { left, op: BinaryOperator::And | BinaryOperator::Or, right } => {
            [operands(left), operands(right)].concat()
        }
        Expr::Nested(inner) | Expr::UnaryOp { op: ast::UnaryOperator::Not, expr: inner } => operands(inner),
        Expr::BinaryOp { left, right, .. } => vec![*left.clone(), *right.clone()],
        Expr::Between { expr, low, high, .. } => vec![*expr.clone(), *low.clone(), *high.clone()],
        _ => vec![],
    }
}

fn forms(check: &str) -> Result<Forms> {
    let condition = match parse_condition(check)? {
        Condition::Query(query) => return prepare(query, false).map(Forms::Query),
        Condition::Expression(condition) => *condition,
    };
    let form = |text: &str, parts: &[Expr]| prepare(query_from(text, parts)?, false).map(Box::new);
    let only = std::slice::from_ref(&condition);
    let count = form("SELECT count(*) = 0, count(*) FROM run WHERE $1 IS NOT TRUE", only)?;
    let sample = form(&format!("SELECT * FROM run WHERE $1 IS NOT TRUE LIMIT {SHOWN_ROWS}"), only)?;
    let shown =
        operands(&condition).into_iter().filter(|operand| !matches!(operand, Expr::Value(_))).take(SHOWN_COLUMNS);
    let parts: Vec<_> = [condition].into_iter().chain(shown).collect();
    let name = |part: &Expr| part.to_string().replace('`', "``");
    let items: Vec<_> = parts.iter().enumerate().map(|(at, part)| format!("${} AS `{}`", at + 1, name(part))).collect();
    let select = format!("SELECT {}", items.join(", "));
    Ok(Forms::Expression {
        alone: form(&select, &parts)?,
        over_run: form(&format!("{select} FROM run"), &parts)?,
        count,
        sample,
    })
}

fn cell(batch: &RecordBatch, column: usize, row: usize) -> Result<String> {
    let text = ArrayFormatter::try_new(batch.column(column), &FormatOptions::new().with_null("NULL"))?
        .value(row)
        .try_to_string()?;
    Ok(text.chars().take(SHOWN_CHARS).flat_map(char::escape_debug).collect())
}

/// The columns of a row from `first` on.
fn describe(batch: &RecordBatch, first: usize, row: usize) -> Result<String> {
    let pair = |at| Ok(format!("{} = {}", batch.schema_ref().field(at).name(), cell(batch, at, row)?));
    Ok((first..batch.num_columns()).take(SHOWN_COLUMNS).map(pair).collect::<Result<Vec<_>>>()?.join(", "))
}

impl Context {
    async fn check_all(&self, checks: &[String]) -> Result<()> {
        let mut failures = Vec::new();
        for check in checks {
            let found =
                self.check(check.clone()).await.map_err(|error| error.about(format!("check {}", quoted(check))))?;
            failures.extend(found.map(|found| format!("{} found {found}", quoted(check))));
        }
        if !failures.is_empty() {
            let (failed, all) = (failures.len(), checks.len());
            fail!(CheckFailed, "{failed} of {all} checks failed, and the run stays open: {}", failures.join("; "));
        }
        Ok(())
    }

    async fn query_of(&self, prepared: Prepared) -> Result<Query> {
        if let Some(name) = prepared.parameters.first() {
            fail!(InvalidSql, "a check cannot have a parameter, such as {}", quoted(name));
        }
        self.resolve(prepared.into()).await
    }

    /// The first row whose first column is not true.
    async fn first_failure(&self, query: Query) -> Result<Option<RecordBatch>> {
        let Rows { schema, mut batches } = query.rows(self.deadline).await?;
        if schema.fields().first().is_none_or(|first| *first.data_type() != DataType::Boolean) {
            fail!(InvalidSql, "a check is a condition, or a query whose first column is one");
        }
        while let Some(batch) = batches.try_next().await? {
            if let Some(row) = batch.column(0).as_boolean().iter().position(|verdict| verdict != Some(true)) {
                return Ok(Some(batch.slice(row, 1)));
            }
        }
        Ok(None)
    }

    async fn verdict(&self, query: Query) -> Result<Option<String>> {
        let shown = |row: RecordBatch| if row.num_columns() > 1 { describe(&row, 1, 0) } else { cell(&row, 0, 0) };
        self.first_failure(query).await?.map(shown).transpose()
    }

    /// What a failed check has found.
    async fn check(&self, check: String) -> Result<Option<String>> {
        let (alone, over_run, count, sample) = match on_sql_threads(async move { forms(&check) }).await? {
            Forms::Query(query) => return self.verdict(self.query_of(query).await?).await,
            Forms::Expression { alone, over_run, count, sample } => (alone, over_run, count, sample),
        };
        let over_run = self.query_of(*over_run).await?;
        let aggregates =
            |plan: &LogicalPlan| plan.inputs().iter().any(|input| matches!(input, LogicalPlan::Aggregate(_)));
        if over_run.inspect(move |plan| Ok(aggregates(&plan.logical))).await? {
            return self.verdict(over_run).await;
        }
        // A condition that names no column of the run must hold even if the run has no rows.
        let alone = self.query_of(*alone).await?;
        match alone.inspect(|_| Ok(())).await {
            Err(error) if error.reason == Reason::InvalidSql => {}
            _ => return self.verdict(alone).await,
        }
        let Some(failed) = self.first_failure(self.query_of(*count).await?).await? else { return Ok(None) };
        let batches: Vec<_> = self.query_of(*sample).await?.rows(self.deadline).await?.batches.try_collect().await?;
        let rows = batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| describe(batch, 0, row)));
        let rows = rows.collect::<Result<Vec<_>>>()?.join("), (");
        Ok(Some(format!("{} rows that fail it, such as ({rows})", cell(&failed, 1, 0)?)))
    }
}
