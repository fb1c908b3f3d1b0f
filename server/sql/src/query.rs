//! Plans one query over tables that have already been found, and runs it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::execution::SessionState;
use datafusion::execution::context::SQLOptions;
use datafusion::logical_expr::{ColumnarValue, Expr, LogicalPlan, LogicalPlanBuilder, Volatility, create_udf};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast;
use futures::{StreamExt, TryStreamExt};
use lakerun_tables::{Error, Reason, Result};
use tokio::sync::mpsc;

use crate::columns::Column;
use crate::runtime::{Deadline, on_sql_threads, ours};
use crate::session::Setup;
use crate::source::{Origin, Source};
use crate::syntax::{Prepared, parameter_function};
use crate::types::retyped;
use crate::{Engine, Rows};

#[derive(Clone)]
pub(crate) struct Query {
    engine: Arc<Engine>,
    prepared: Arc<Prepared>,
    pub sources: Vec<Arc<Source>>,
    zone: String,
    pub now: chrono::DateTime<chrono::Utc>,
    pub parameters: Vec<(String, ScalarValue)>,
    /// Empty for all that the query returns.
    pub fields: Vec<Column>,
    /// Gives the plan in place of the rows. If true, with the figures of a run.
    pub explain: Option<bool>,
    pub in_order: bool,
    merge_joins: bool,
}

pub(crate) struct Plan {
    state: SessionState,
    pub logical: LogicalPlan,
    /// The result's names.
    names: Vec<String>,
}

impl Query {
    /// `origins` go with the query's relations.
    pub fn new(engine: &Arc<Engine>, prepared: Arc<Prepared>, origins: Vec<Origin>, zone: &str) -> Self {
        Self {
            sources: origins
                .into_iter()
                .map(|origin| Source::new(origin, zone, engine.runs.budget().clone()))
                .collect(),
            engine: engine.clone(),
            prepared,
            zone: zone.into(),
            now: chrono::Utc::now(),
            parameters: vec![],
            fields: vec![],
            explain: None,
            in_order: false,
            merge_joins: false,
        }
    }

    fn state(&self) -> Result<SessionState> {
        let function = |(name, value): &(String, ScalarValue)| {
            let (ty, value) = (value.data_type(), ColumnarValue::Scalar(value.clone()));
            create_udf(
                &parameter_function(name),
                vec![],
                ty,
                Volatility::Immutable,
                Arc::new(move |_| Ok(value.clone())),
            )
        };
        let setup = Setup {
            environment: self.engine.environment.clone(),
            zone: self.zone.clone(),
            now: self.now,
            in_order: self.in_order,
            memory_bytes: self.engine.runs.budget().lendable_bytes(),
            merge_joins: self.merge_joins,
            tables: self.sources.iter().map(|source| source.clone() as _).collect(),
            parameters: self.parameters.iter().map(function).collect(),
        };
        setup.state().map_err(ours)
    }

    /// The names of a plan's columns, as the statement or else their table spells them.
    fn spell(&self, plan: &LogicalPlan) -> Vec<String> {
        let [outer, inner] = &self.prepared.spellings;
        let mut own = HashMap::new();
        for source in self.sources.iter().rev() {
            own.extend(source.schema().fields().iter().map(|field| field.name().clone()).zip(source.spellings.clone()));
        }
        let spell = |name: &String| {
            // DataFusion names a struct's member `column[member]`.
            let member = name.strip_suffix(']').and_then(|path| path.rsplit('[').next()).map(str::to_ascii_lowercase);
            let known = [outer, &own, inner].into_iter().find_map(|names| names.get(name));
            known.or(member.and_then(|member| outer.get(&member))).unwrap_or(name).clone()
        };
        plan.schema().fields().iter().map(|field| spell(field.name())).collect()
    }

    /// Must run on the SQL threads.
    async fn plan_here(&self) -> Result<Plan> {
        let (state, query) = (self.state()?, self.prepared.query.clone().ok_or_else(|| Error::internal("no query"))?);
        let statement = Statement::Statement(Box::new(ast::Statement::Query(query)));
        let mut logical = state.statement_to_plan(statement).await.map_err(ours)?;
        let only_queries = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
        only_queries.verify_plan(&logical).map_err(ours)?;
        let mut names = self.spell(&logical);
        if !self.fields.is_empty() {
            let choose = |(place, field): (usize, &Column)| {
                let (table, found) = logical.schema().qualified_field(field.find(&names, "the statement returns")?);
                let value = Expr::Column((table, found).into());
                Ok(field.convert(value, found.data_type(), &self.zone)?.alias(format!("field {place}")))
            };
            let chosen = self.fields.iter().enumerate().map(choose).collect::<Result<Vec<_>>>()?;
            logical =
                LogicalPlanBuilder::from(logical).project(chosen).and_then(LogicalPlanBuilder::build).map_err(ours)?;
            names = self.fields.iter().map(|field| field.name.clone()).collect();
        }
        if let Some(analyze) = self.explain {
            logical = LogicalPlanBuilder::from(logical)
                .explain(false, analyze)
                .and_then(LogicalPlanBuilder::build)
                .map_err(ours)?;
            names = logical.schema().fields().iter().map(|field| field.name().clone()).collect();
        }
        Ok(Plan { state, logical, names })
    }

    /// Looks at the plan, with nothing listed or read.
    pub async fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Plan) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let query = self.clone();
        on_sql_threads(async move { look(&query.plan_here().await?) }).await
    }

    async fn physical(&self) -> Result<(Plan, Arc<dyn ExecutionPlan>)> {
        let plan = self.plan_here().await?;
        let physical = plan.state.create_physical_plan(&plan.logical).await.map_err(ours)?;
        Ok((plan, physical))
    }

    /// Goes as far as listing files, and gives the result's schema.
    pub async fn rehearse(&self) -> Result<SchemaRef> {
        let query = self.clone();
        on_sql_threads(async move { query.physical().await?.0.schema() }).await
    }

    async fn send_rows(mut self, schema: SchemaRef, to: mpsc::Sender<RecordBatch>) -> Result<()> {
        let mut has_sent = false;
        loop {
            let (plan, physical) = self.physical().await?;
            let hashes =
                datafusion::common::tree_node::TreeNode::exists(&physical, |node| Ok(node.name() == "HashJoinExec"));
            let mut batches = execute_stream(physical, plan.state.task_ctx()).map_err(ours)?.map_err(ours);
            let failure = loop {
                match batches.next().await {
                    None => return Ok(()),
                    Some(Ok(batch)) if batch.num_rows() == 0 => {}
                    Some(Ok(batch)) => has_sent |= to.send(retyped(&batch, &schema)?).await.is_ok(),
                    Some(Err(error)) => break error,
                }
            };
            if failure.reason != Reason::LimitExceeded || has_sent || self.merge_joins || !hashes.unwrap_or(false) {
                return Err(failure);
            }
            self.merge_joins = true;
        }
    }

    /// Nothing runs until the first batch is asked for.
    pub async fn rows(self, deadline: Deadline) -> Result<Rows> {
        let schema = deadline.limit(self.inspect(Plan::schema)).await?;
        let own_schema = schema.clone();
        let start = async move {
            let (sender, mut receiver) = mpsc::channel(1);
            // The limit is kept from this side, so it holds even when the receiver stalls or all SQL threads are busy.
            let work = on_sql_threads(self.send_rows(own_schema, sender));
            let watched = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(deadline.limit(work)));
            let mut outcome = Box::pin(async move { watched.await? });
            let mut ended = false;
            futures::stream::poll_fn(move |context| {
                use std::task::Poll::*;
                if !ended && let Ready(outcome) = outcome.as_mut().poll(context) {
                    ended = true;
                    receiver.close();
                    if let Err(error) = outcome {
                        return Ready(Some(Err(error)));
                    }
                }
                match receiver.poll_recv(context) {
                    Ready(None) if !ended => Pending,
                    other => other.map(|batch| batch.map(Ok)),
                }
            })
        };
        Ok(Rows { schema, batches: futures::FutureExt::flatten_stream(start).boxed() })
    }
}

impl Plan {
    /// Every column may hold nulls, as in Spark.
    pub fn schema(&self) -> Result<SchemaRef> {
        // Types are final only after coercion.
        let analyzed =
            self.state.analyzer().execute_and_check(self.logical.clone(), self.state.config_options(), |_, _| {});
        let typed =
            if let LogicalPlan::Explain(_) = self.logical { self.logical.clone() } else { analyzed.map_err(ours)? };
        let field = |(field, name): (&Arc<Field>, &String)| field.as_ref().clone().with_name(name).with_nullable(true);
        Ok(Arc::new(Schema::new(typed.schema().fields().iter().zip(&self.names).map(field).collect::<Vec<_>>())))
    }
}
