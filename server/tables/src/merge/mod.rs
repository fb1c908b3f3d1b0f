//! Upserts and deletes by key, the same for both formats.
//!
//! Streams stage their rows as change files ([`change_file`]) as they arrive. The commit then does the rest:
//!
//! 1. It reads the keys of the changes, to learn where in the table they can be ([`key_summary`]).
//! 2. It puts the changes, and the table's rows that have their keys ([`target`]), into [`crate::buckets`] that fit in memory.
//! 3. It applies each bucket's changes to its old rows ([`fold`]).
//! 4. It hands the rows to add and to remove to [`crate::rewrite`].

mod change_file;
mod deletes;
mod encoder;
mod fold;
mod key_summary;
mod options;
mod order;
mod plan;
mod target;

use std::ops::AddAssign;
use std::sync::Arc;

pub use self::key_summary::hash_keys;
use arrow::array::RecordBatch;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use lakerun_base::budget::MIB;
use lakerun_base::cpu::compute;
use lakerun_base::{Error, Result};
use lakerun_model::change::{DeleteMode, RowChanges};
use lakerun_model::layout::{Layout, StagedFile};
use lakerun_model::schema::Field;
use lakerun_model::table::State;
use lakerun_model::view::Listing;
use lakerun_rows::read::{Pick, Scan};
use lakerun_rows::write::Destination;
use serde::{Deserialize, Serialize};

pub use self::change_file::{change_layout, relaxed, visible_layout};
use self::change_file::{control_fields, optional};
pub use self::deletes::null_in_deletes;
pub use self::encoder::{ChangeEncoder, is_delete};
use self::fold::Folded;
use self::key_summary::KeySummary;
pub use self::options::{Matched, MergeOptions};
use self::plan::{Plan, with_source_and_routes};
use self::target::{Columns, Target};
use crate::buckets::{Buckets, Side};
use crate::rewrite::{ChangeType, Numbering, ReadSet, Rewrite, Rewriter, row_changes};

/// About the size of a batch of merged rows.
const BATCH_BYTES: usize = 4 * MIB;

/// How many of the table's rows a merge has inserted, updated and deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
}

impl Counts {
    pub fn total(self) -> u64 {
        self.inserted + self.updated + self.deleted
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.inserted += other.inserted;
        self.updated += other.updated;
        self.deleted += other.deleted;
    }
}

/// A run's staged changes.
pub struct Changes<'a> {
    pub options: &'a MergeOptions,
    /// The run's layout, with the columns of all its streams.
    pub sent_under: &'a Layout,
    /// Each stream's name, and its files in the order in which they were written.
    pub streams: &'a [(String, Vec<StagedFile>)],
}

/// A merge whose files are written, and which is not committed yet.
pub struct Merged {
    pub rewrite: Rewrite,
    pub counts: Counts,
    mode: Option<DeleteMode>,
    target: Target,
    read_set: ReadSet,
}

impl Changes<'_> {
    /// Writes the files that bring `table` up to date. `to` has the layout that the table will have.
    pub async fn merge(&self, table: Option<&dyn State>, to: Destination) -> Result<Merged> {
        let mode = to.settings.delete_mode;
        let row_changes = table.map_or(Ok(RowChanges::default()), |table| row_changes(table, "merge", mode))?;
        let streams = self.streams.iter().map(|(name, _)| name.clone()).collect();
        let plan = Arc::new(Plan::new(self.options, &to.layout, self.sent_under, row_changes, streams)?);
        let summary = Arc::new(self.summarize_keys(&plan, &to).await?);

        // A column that some change leaves out is computed again if it is generated, and else keeps its old value.
        let (recomputed, carried_over): (Vec<_>, Vec<_>) =
            summary.unsent_columns().partition(|index| to.layout.generates(&to.layout.fields[*index]));
        let needs_old_values = !carried_over.is_empty() && self.options.when_matched == Matched::Update;
        let old_columns = if row_changes.feed || needs_old_values { Columns::All } else { Columns::Key };

        let mut buckets = Buckets::new(&to.budget, &to.limits);
        self.fill_buckets(&plan, &summary, &to, &mut buckets).await?;
        let target = Target { plan: plan.clone(), summary, budget: to.budget.clone() };
        let search = match table {
            Some(table) => Some(target.search(&*table.view()?, old_columns, &mut buckets).await?),
            None => None,
        };

        let numbering = Numbering::new(&to.layout, &to.layout);
        if let Some(numbering) = &numbering {
            self.streams.iter().for_each(|(_, files)| numbering.pass(files, &to.layout));
        }
        let mut rewriter = Rewriter::new(to, row_changes, &recomputed)?;
        let mut counts = Counts::default();
        while let Some(bucket) = buckets.next().await? {
            let task_plan = plan.clone();
            let folded = Arc::new(compute(move || Folded::new(&task_plan, bucket)).await?);
            counts += folded.counts();
            write_bucket(&plan, folded, numbering.as_ref(), &mut rewriter).await.map_err(without_row)?;
        }
        let mut rewrite = rewriter.finish(search.as_ref().map(|search| &search.scan)).await?;
        rewrite.identities = numbering.map(|numbering| numbering.identities());
        let read_set = search.map(|search| search.read_set).unwrap_or_default();
        Ok(Merged { rewrite, counts, mode, target, read_set })
    }

    async fn summarize_keys(&self, plan: &Arc<Plan>, to: &Destination) -> Result<KeySummary> {
        let mut summary = KeySummary::new(plan, to.budget.clone());
        let mut batches = self.read(plan, to, &plan.key_fields())?;
        while let Some((_, batch)) = batches.try_next().await? {
            let plan = plan.clone();
            let add = move || {
                summary.add(&plan, &batch)?;
                Ok(summary)
            };
            summary = compute(add).await?;
        }
        Ok(summary)
    }

    async fn fill_buckets(
        &self,
        plan: &Arc<Plan>,
        summary: &Arc<KeySummary>,
        to: &Destination,
        buckets: &mut Buckets,
    ) -> Result<()> {
        let mut batches = self.read(plan, to, &to.layout.fields)?;
        while let Some((stream, batch)) = batches.try_next().await? {
            let plan = plan.clone();
            let summary = summary.clone();
            let route = move || {
                let hashes = hash_keys(&plan.key(&batch)?)?;
                with_source_and_routes(&batch, stream, hashes.into_iter().map(|hash| summary.route(hash)))
            };
            buckets.push(Side::Changes, compute(route).await?).await?;
        }
        Ok(())
    }

    /// Every change in order of arrival, with the index of its stream. A batch has `fields`, then the control columns.
    fn read(
        &self,
        plan: &Plan,
        to: &Destination,
        fields: &[Field],
    ) -> Result<BoxStream<'static, Result<(u32, RecordBatch)>>> {
        let mut files = Vec::new();
        let mut stream_of_file = Vec::new();
        for (stream, (_, staged)) in (0..).zip(self.streams) {
            files.extend(staged.iter().cloned());
            stream_of_file.resize(files.len(), stream);
        }
        let listing = Listing::staged(to.storage.clone(), self.sent_under, &files).in_listed_order();
        let fields = fields.iter().map(optional).chain(control_fields(self.options, &plan.layout, &plan.key_indices));
        let scan = Scan::of_staged(listing, fields.collect(), to.budget.clone())?;
        let read = move |(file, stream)| scan.clone().read_file(file, Pick::All).map_ok(move |batch| (stream, batch));
        Ok(futures::stream::iter(stream_of_file.into_iter().enumerate()).flat_map(read).boxed())
    }
}

/// A merged row's number would mean nothing to the caller.
fn without_row(error: Error) -> Error {
    error.without_row().about("a merged row")
}

async fn write_bucket(
    plan: &Arc<Plan>,
    folded: Arc<Folded>,
    numbering: Option<&Numbering>,
    rewriter: &mut Rewriter,
) -> Result<()> {
    for row in folded.removed_rows()? {
        rewriter.remove(row.file, row.position);
    }
    let batch_rows = folded.rows_per_batch(BATCH_BYTES);
    for change_type in ChangeType::ALL {
        // The old rows are needed only for the change data feed.
        if !change_type.is_new_row() && !plan.row_changes.feed {
            continue;
        }
        let count = folded.rows(change_type).len();
        for start in (0..count).step_by(batch_rows) {
            let task_plan = plan.clone();
            let folded = folded.clone();
            let span = start..count.min(start + batch_rows);
            let mut columns = compute(move || folded.columns(&task_plan, &folded.rows(change_type)[span])).await?;
            // A row that is deleted and inserted again counts as updated, and needs a value too.
            if let Some(numbering) = numbering.filter(|_| change_type.is_new_row()) {
                if matches!(change_type, ChangeType::Insert) {
                    numbering.check_none_explicit(&columns, &plan.layout)?;
                }
                numbering.fill(&mut columns)?;
            }
            if change_type.is_new_row() {
                rewriter.add(&columns).await?;
            }
            rewriter.record(change_type, &columns).await?;
        }
    }
    Ok(())
}

impl Merged {
    /// Whether merging into `table` would give the same result, so that the files can be committed on it.
    pub async fn holds_for(&mut self, table: &dyn State, layout: &Layout) -> Result<bool> {
        let plan = &self.target.plan;
        if plan.layout != *layout || plan.row_changes != row_changes(table, "merge", self.mode)? {
            return Ok(false);
        }
        self.target.has_same_candidates(&mut self.read_set, &*table.view()?).await
    }
}
