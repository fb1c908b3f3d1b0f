//! Tables, staged runs and inputs, as DataFusion scans them.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result as Planned, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use futures::StreamExt;
use lakerun_model::nan::rows_with_one_nan;
use lakerun_model::predicate::Predicate;

use crate::errors::to_datafusion;
use crate::job::{Host, ScanRequest, Table};
use crate::prune::Pruner;
use crate::retype::retyped;

pub(crate) struct Provider {
    pub number: usize,
    pub table: Table,
    pub host: Arc<dyn Host>,
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Source")
    }
}

#[async_trait]
impl TableProvider for Provider {
    fn schema(&self) -> SchemaRef {
        self.table.schema.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Planned<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        columns: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Planned<Arc<dyn ExecutionPlan>> {
        let whole = self.table.schema.schema();
        let columns = columns.cloned().unwrap_or_else(|| (0..whole.fields().len()).collect());
        let schema = Arc::new(whole.project(&columns)?);
        let pruner = Pruner {
            columns: whole.fields().iter().map(|field| field.name().as_str()).zip(&self.table.fields).collect(),
        };
        let request = ScanRequest {
            table: self.number,
            columns,
            predicate: Predicate::And(filters.iter().map(|filter| pruner.predicate(filter)).collect()),
            most_parts: session.config().target_partitions() as u64,
        };
        let parts = self.host.list(request).await.map_err(to_datafusion)?;
        let bytes = parts.bytes / whole.fields().len().max(1) as u64 * schema.fields().len().max(1) as u64;
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(parts.numbers.len().max(1)),
            EmissionType::Incremental,
            Boundedness::Bounded,
        ));
        Ok(Arc::new(ScanExec {
            host: self.host.clone(),
            parts: parts.numbers,
            bytes: bytes as usize,
            is_streamed: self.table.is_streamed,
            properties,
        }))
    }
}

pub(crate) fn is_streamed_scan(plan: &Arc<dyn ExecutionPlan>) -> bool {
    plan.downcast_ref::<ScanExec>().is_some_and(|scan| scan.is_streamed)
}

struct ScanExec {
    host: Arc<dyn Host>,
    /// With none, there is one empty partition.
    parts: Vec<usize>,
    /// A guess, by which a join picks the side to keep in memory.
    bytes: usize,
    is_streamed: bool,
    properties: Arc<PlanProperties>,
}

impl fmt::Debug for ScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ScanExec: partitions={}, estimated_bytes={}", self.parts.len().max(1), self.bytes)
    }
}

impl DisplayAs for ScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl ExecutionPlan for ScanExec {
    fn name(&self) -> &str {
        "ScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Planned<TreeNodeRecursion>,
    ) -> Planned<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Planned<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Planned<Arc<Statistics>> {
        let bytes = self.bytes / partition.map_or(1, |_| self.parts.len().max(1));
        let rows = bytes / (8 * self.schema().fields().len().max(1));
        let unknown = Statistics::new_unknown(&self.schema());
        if self.is_streamed {
            // With no size to go by, DataFusion leaves a join's sides as they are.
            return Ok(unknown.into());
        }
        Ok(Arc::new(unknown.with_total_byte_size(Precision::Inexact(bytes)).with_num_rows(Precision::Inexact(rows))))
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Planned<SendableRecordBatchStream> {
        let schema = self.schema();
        let batches = match self.parts.get(partition) {
            Some(part) => self.host.clone().read(*part),
            None => futures::stream::empty().boxed(),
        };
        let comparable = move |batch: RecordBatch| Ok(rows_with_one_nan(&retyped(&batch, &schema)?)?);
        let batches = batches.map(move |batch| batch.and_then(&comparable).map_err(to_datafusion));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
