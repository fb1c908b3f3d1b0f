//! Tables, staged runs and inputs, as DataFusion scans them.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema, SchemaRef};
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
use lakerun_tables::budget::{Budget, MIB};
use lakerun_tables::read::{Batches, Predicate, Scan, Split};
use lakerun_tables::schema::Field;
use lakerun_tables::view::{Listing, View};
use lakerun_tables::{Error, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use crate::input::Input;
use crate::prune::Pruner;
use crate::runtime::theirs;
use crate::types::{in_zone, retyped};

/// Less than this is not worth a partition of its own.
const PARTITION_BYTES: u64 = 4 * MIB as u64;
/// About what Parquet's bytes grow by in memory.
const EXPANSION: u64 = 4;

/// The rows of a version, then those that a run has staged. Either may be absent.
#[derive(Clone)]
pub(crate) struct Stored {
    pub fields: Vec<Field>,
    pub view: Option<Arc<dyn View>>,
    pub staged: Option<Arc<Listing>>,
    /// Reads only this part of the version.
    pub split: Option<Split>,
}

impl Stored {
    pub fn of(view: Arc<dyn View>) -> Self {
        Self { fields: view.layout().fields.clone(), view: Some(view), staged: None, split: None }
    }
}

#[derive(Clone)]
pub(crate) enum Origin {
    Stored(Stored),
    Input(Input),
}

pub(crate) struct Source {
    origin: Origin,
    /// Names are in lower case, and instants in the statement's zone.
    schema: SchemaRef,
    /// Each column's own name, in the order of `schema`.
    pub spellings: Vec<String>,
    budget: Arc<Budget>,
    /// Storage is reached from the server's own threads.
    server: Handle,
    /// The scan of the version, once a plan has made one.
    pub planned: Mutex<Option<Arc<Scan>>>,
    /// What that plan skips files by.
    pub pruned_by: Mutex<Option<Predicate>>,
}

impl Source {
    pub fn new(origin: Origin, zone: &str, budget: Arc<Budget>) -> Arc<Self> {
        let fields: Vec<FieldRef> = match &origin {
            Origin::Stored(stored) => stored.fields.iter().map(|field| field.to_arrow().into()).collect(),
            Origin::Input(input) => input.schema.fields().to_vec(),
        };
        let mut counts = HashMap::<_, usize>::new();
        fields.iter().for_each(|field| *counts.entry(field.name().to_ascii_lowercase()).or_default() += 1);
        let renamed = |(at, field): (usize, &FieldRef)| {
            // Names that differ only in case are ambiguous, so neither can be referred to.
            let name = field.name().to_ascii_lowercase();
            let name = if counts[&name] > 1 { format!("{name} ({at})") } else { name };
            Arc::unwrap_or_clone(in_zone(field, zone)).with_name(name)
        };
        Arc::new(Self {
            schema: Arc::new(Schema::new(fields.iter().enumerate().map(renamed).collect::<Vec<_>>())),
            spellings: fields.iter().map(|field| field.name().clone()).collect(),
            server: Handle::current(),
            planned: Mutex::default(),
            pruned_by: Mutex::default(),
            origin,
            budget,
        })
    }

    async fn parts(&self, stored: &Stored, columns: &[usize], filters: &[Expr], most: u64) -> Result<(Vec<Part>, u64)> {
        let names = self.schema.fields().iter().map(|field| field.name().as_str());
        let pruner = Pruner { columns: names.zip(&stored.fields).collect() };
        let predicate = Predicate::And(filters.iter().map(|filter| pruner.predicate(filter)).collect());
        *self.pruned_by.lock() = Some(predicate.clone());
        let fields: Vec<_> = columns.iter().map(|at| stored.fields[*at].clone()).collect();
        let (Stored { view, staged, split, .. }, budget) = (stored.clone(), self.budget.clone());
        let plan = async move {
            let listed = if let Some(view) = view { Some(view.list(&predicate).await?) } else { None };
            let (mut parts, mut total_bytes) = (Vec::new(), 0);
            for listing in listed.into_iter().chain(staged.map(Arc::unwrap_or_clone)) {
                let bytes: u64 = listing.files.iter().map(|file| file.bytes).sum();
                let scan = Scan::new(listing, fields.clone(), predicate.clone(), budget.clone())?;
                let splits = match &split {
                    Some(split) => vec![split.clone()],
                    None => scan.splits(bytes.div_ceil(PARTITION_BYTES).clamp(1, most) as usize).await?,
                };
                parts.extend(splits.into_iter().map(|split| (scan.clone(), split)));
                total_bytes += bytes;
            }
            Ok::<_, Error>((parts, total_bytes))
        };
        let (parts, bytes) = AbortOnDropHandle::new(self.server.spawn(plan)).await??;
        *self.planned.lock() = parts.first().map(|(scan, _)| scan.clone());
        let part = |(scan, split): (Arc<Scan>, Split)| Box::new(move || scan.clone().read(split.clone())) as Part;
        Ok((parts.into_iter().map(part).collect(), bytes.saturating_mul(EXPANSION)))
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Source")
    }
}

#[async_trait]
impl TableProvider for Source {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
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
        let columns = columns.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let schema = Arc::new(self.schema.project(&columns)?);
        let (mut parts, bytes) = match &self.origin {
            Origin::Stored(stored) => self
                .parts(stored, &columns, filters, session.config().target_partitions() as u64)
                .await
                .map_err(theirs)?,
            Origin::Input(input) => {
                let (input, bytes) = (input.clone(), input.file.bytes());
                (vec![Box::new(move || input.read(columns.clone())) as Part], bytes)
            }
        };
        if parts.is_empty() {
            parts.push(Box::new(|| futures::stream::empty().boxed()));
        }
        let bytes = bytes / self.schema.fields().len().max(1) as u64 * schema.fields().len().max(1) as u64;
        let (shape, partitioning) =
            (EquivalenceProperties::new(schema), Partitioning::UnknownPartitioning(parts.len()));
        let properties =
            Arc::new(PlanProperties::new(shape, partitioning, EmissionType::Incremental, Boundedness::Bounded));
        Ok(Arc::new(ScanExec { parts, bytes: bytes as usize, properties }))
    }
}

type Part = Box<dyn Fn() -> Batches + Send + Sync>;

struct ScanExec {
    parts: Vec<Part>,
    /// A guess, by which a join picks the side to keep in memory.
    bytes: usize,
    properties: Arc<PlanProperties>,
}

impl fmt::Debug for ScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ScanExec: partitions={}, estimated_bytes={}", self.parts.len(), self.bytes)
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
        let bytes = self.bytes / partition.map_or(1, |_| self.parts.len());
        let rows = bytes / (8 * self.schema().fields().len().max(1));
        let unknown = Statistics::new_unknown(&self.schema());
        Ok(Arc::new(unknown.with_total_byte_size(Precision::Inexact(bytes)).with_num_rows(Precision::Inexact(rows))))
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Planned<SendableRecordBatchStream> {
        let schema = self.schema();
        let batches =
            self.parts[partition]().map(move |batch| batch.and_then(|batch| retyped(&batch, &schema)).map_err(theirs));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
