//! The change feed: the rows that each commit has added and removed, the same for both formats.
//!
//! A format says which files a commit has touched. [`sides`] reads the rows that have come and gone with them, and
//! [`matching`] takes out those that were only copied, and pairs those that were updated.

mod copies;
mod matching;
mod sides;

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, RecordBatchOptions, StringArray, TimestampMicrosecondArray};
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{filter_record_batch, not, or};
use arrow::datatypes::{Schema, SchemaRef};
use futures::{FutureExt, StreamExt, TryStreamExt};
use lakerun_base::budget::Budget;
use lakerun_base::error::quoted;
use lakerun_base::{Error, Reason, Result, fail};
use lakerun_model::layout::Layout;
use lakerun_model::predicate::Predicate;
use lakerun_model::schema::{Field, Type, index_of};
use lakerun_model::view::change_log::{ChangeLog, CommitFiles};
use lakerun_model::view::{DataFile, Listing};
use lakerun_rows::read::{Batches, Scan, Split, Virtual};
use lakerun_rows::write::Limits;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use self::matching::Matching;
use self::sides::Side;
use crate::buckets;
use crate::rewrite::{CHANGE_TYPE_COLUMN, ChangeType};

/// Above any table's own field ids.
const FIRST_OWN_ID: i32 = 2_000_000_000;

/// One of `count` parts of a feed. Each change is in exactly one, and the parts follow the order of the commits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Part {
    pub index: u32,
    pub count: u32,
}

impl Part {
    pub const WHOLE: Self = Self { index: 0, count: 1 };
}

pub struct Feed {
    log: Arc<ChangeLog>,
    /// The table's columns, all optional, and then the feed's own three.
    fields: Vec<Field>,
    table_columns: usize,
    row_id: Option<Field>,
    /// Indices in `fields`.
    keys: Vec<usize>,
    budget: Arc<Budget>,
    limits: Limits,
    /// Where the feed was made. Its requests stay there, whichever runtime asks for the rows.
    runtime: Handle,
}

fn own_fields() -> Vec<Field> {
    let own = [
        (CHANGE_TYPE_COLUMN, Type::String),
        ("_commit_version", Type::Long),
        ("_commit_timestamp", Type::Timestamp { zoned: true, nanos: false }),
    ];
    (FIRST_OWN_ID..)
        .zip(own)
        .map(|(id, (name, ty))| Field { by_name: true, ..Field::new(id, name, ty, false) })
        .collect()
}

/// What can be read alone: one file of a commit, unless its rows must be matched with those of others.
fn pieces(commit: &CommitFiles, has_keys: bool) -> Vec<CommitFiles> {
    if (!commit.before.is_empty() && !commit.after.is_empty()) || (has_keys && !commit.recorded.is_empty()) {
        return vec![commit.clone()];
    }
    let empty = CommitFiles { version: commit.version, time_ms: commit.time_ms, ..CommitFiles::default() };
    let before = commit.before.iter().map(|file| CommitFiles { before: vec![file.clone()], ..empty.clone() });
    let after = commit.after.iter().map(|file| CommitFiles { after: vec![file.clone()], ..empty.clone() });
    let recorded = commit.recorded.iter().map(|file| CommitFiles { recorded: vec![file.clone()], ..empty.clone() });
    before.chain(after).chain(recorded).collect()
}

fn bytes_of(commit: &CommitFiles) -> u128 {
    commit.files().map(|file| u128::from(file.bytes.max(1))).sum()
}

impl Feed {
    /// `layout` is that of the range's last version. Rows that have equal `keys` are paired as updates.
    pub fn new(
        log: Arc<ChangeLog>,
        layout: &Layout,
        keys: &[String],
        budget: Arc<Budget>,
        limits: Limits,
    ) -> Result<Arc<Self>> {
        let mut fields: Vec<_> = layout.fields.iter().map(Field::all_optional).collect();
        let index = |key: &String| match index_of(&fields, key)? {
            Some(index) => Ok(index),
            None => fail!(SchemaMismatch, "the key column {} is not in the table", quoted(key)),
        };
        let keys = keys.iter().map(index).collect::<Result<_>>()?;
        for own in own_fields() {
            if index_of(&fields, &own.name)?.is_some() {
                fail!(SchemaMismatch, "it has a column {}, and the change feed needs that name", quoted(&own.name));
            }
            fields.push(own);
        }
        let [row_id, _] = Virtual::lineage_fields(layout);
        let row_id = log.has_row_ids.then_some(row_id);
        let table_columns = layout.fields.len();
        Ok(Arc::new(Self { log, fields, table_columns, row_id, keys, budget, limits, runtime: Handle::current() }))
    }

    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    pub fn table_fields(&self) -> &[Field] {
        &self.fields[..self.table_columns]
    }

    /// Of the columns at these indices in [`Self::fields`].
    pub fn schema(&self, columns: &[usize]) -> SchemaRef {
        Schema::new(columns.iter().map(|index| self.fields[*index].to_arrow()).collect::<Vec<_>>()).into()
    }

    pub fn bytes(&self) -> u64 {
        self.log.commits.iter().map(bytes_of).sum::<u128>().try_into().unwrap_or(u64::MAX)
    }

    /// Each piece goes to the part in which its first byte lies.
    fn placed(&self, count: u32) -> impl Iterator<Item = (u32, CommitFiles)> {
        let total: u128 = self.log.commits.iter().map(bytes_of).sum();
        let mut start = 0;
        self.log.commits.iter().flat_map(|commit| pieces(commit, !self.keys.is_empty())).map(move |piece| {
            let index = start * u128::from(count) / total;
            start += bytes_of(&piece);
            (index as u32, piece)
        })
    }

    /// At least one, and at most `count`.
    pub fn parts(&self, count: u32) -> Vec<Part> {
        let mut parts: Vec<_> = self.placed(count).map(|(index, _)| Part { index, count }).collect();
        parts.dedup();
        if parts.is_empty() { vec![Part::WHOLE] } else { parts }
    }

    fn commits_in(&self, part: Part) -> Vec<CommitFiles> {
        let mut commits: Vec<CommitFiles> = Vec::new();
        for (_, piece) in self.placed(part.count).filter(|(index, _)| *index == part.index) {
            match commits.last_mut().filter(|last| last.version == piece.version) {
                Some(last) => {
                    last.before.extend(piece.before);
                    last.after.extend(piece.after);
                    last.recorded.extend(piece.recorded);
                }
                None => commits.push(piece),
            }
        }
        commits
    }

    /// `predicate` may skip rows that cannot meet it, and filters none. Dropping the stream stops the work.
    pub fn read(self: Arc<Self>, part: Part, columns: Vec<usize>, predicate: Predicate) -> Batches {
        let start = async move {
            let (sender, mut receiver) = mpsc::channel(1);
            let runtime = self.runtime.clone();
            let reader = Reader { schema: self.schema(&columns), feed: self, columns, predicate, to: sender };
            let task = AbortOnDropHandle::new(runtime.spawn(reader.send_all(part)));
            // Only the task's own outcome tells the end of the rows from a failure.
            let outcome = task.map(|outcome| outcome.map_err(Error::from).flatten().err().map(Err));
            let rows = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
            rows.map(Ok).chain(outcome.into_stream().filter_map(std::future::ready))
        };
        start.flatten_stream().boxed()
    }

    fn listing(&self, files: &[DataFile]) -> Listing {
        Listing { files: files.to_vec(), ..self.log.listing.clone() }
    }
}

struct Reader {
    feed: Arc<Feed>,
    columns: Vec<usize>,
    schema: SchemaRef,
    predicate: Predicate,
    to: mpsc::Sender<RecordBatch>,
}

impl Reader {
    async fn send_all(self, part: Part) -> Result<()> {
        for commit in self.feed.commits_in(part) {
            let Err(error) = self.send_commit(&commit).await else { continue };
            // Delta's clean-up deletes a version's files while its entry may stay in the log.
            if error.reason == Reason::CorruptTable {
                let files: Vec<_> = commit.files().cloned().collect();
                self.feed.listing(&files).check_present(&self.feed.log.listing, commit.version).await?;
            }
            return Err(error);
        }
        Ok(())
    }

    /// The table's columns among those that are wanted, each once.
    fn wanted_fields(&self) -> Vec<Field> {
        let table = self.feed.table_fields().iter().enumerate();
        table.filter(|(index, _)| self.columns.contains(index)).map(|(_, field)| field.clone()).collect()
    }

    async fn send_commit(&self, commit: &CommitFiles) -> Result<()> {
        let feed = &self.feed;
        let budget = &feed.budget;
        if !commit.recorded.is_empty() && !feed.keys.is_empty() {
            return self.send_recorded_in_pairs(commit).await;
        } else if !commit.recorded.is_empty() {
            let fields = [self.wanted_fields(), vec![feed.fields[feed.table_columns].clone()]].concat();
            let scan = Scan::new(feed.listing(&commit.recorded), fields, self.predicate.clone(), budget.clone())?;
            return self.send(commit, None, scan.read(Split::default())).await;
        }
        let [gone, come] = Side::both(feed.listing(&commit.before), feed.listing(&commit.after), budget).await?;
        if gone.is_empty() || come.is_empty() {
            let (side, change) = if come.is_empty() { (gone, ChangeType::Delete) } else { (come, ChangeType::Insert) };
            return self
                .send(commit, Some(change), side.read(self.wanted_fields(), self.predicate.clone(), budget)?)
                .await;
        }
        let mut fields = feed.table_fields().to_vec();
        fields.extend(feed.row_id.clone());
        // A row that is skipped could be the other half of an update.
        let has_pairs = feed.row_id.is_some() || !feed.keys.is_empty();
        let predicate = if has_pairs { Predicate::Anything } else { self.predicate.clone() };
        let mut matching = Matching::new(feed.table_columns, feed.row_id.is_some(), &feed.keys, budget, &feed.limits);
        let may_be_copied = gone.has_whole_files() && come.has_whole_files();
        let removed = gone.read(fields.clone(), predicate.clone(), budget)?;
        let added = come.read(fields, predicate, budget)?;
        if may_be_copied {
            copies::take_without_copies(&mut matching, removed, added).await?;
        } else {
            matching.take(removed, added).await?;
        }
        self.send_matched(commit, matching).await
    }

    /// A writer may have recorded a delete and an insert for one key.
    async fn send_recorded_in_pairs(&self, commit: &CommitFiles) -> Result<()> {
        let Feed { fields, table_columns, keys, budget, limits, .. } = &*self.feed;
        let listing = self.feed.listing(&commit.recorded);
        let scan = Scan::new(listing, fields[..=*table_columns].to_vec(), Predicate::Anything, budget.clone())?;
        let mut matching = Matching::new(*table_columns, false, keys, budget, limits);
        let mut batches = scan.read(Split::default());
        while let Some(batch) = batches.try_next().await? {
            let is = |change: ChangeType| eq(batch.column(*table_columns), &StringArray::new_scalar(change.name()));
            let deletes = is(ChangeType::Delete)?;
            let inserts = is(ChangeType::Insert)?;
            let updates = filter_record_batch(&batch, &not(&or(&deletes, &inserts)?)?)?;
            if updates.num_rows() > 0 {
                self.send_batch(commit, None, &updates).await?;
            }
            let rows = batch.project(&Vec::from_iter(0..*table_columns))?;
            matching.take_batch(buckets::Side::Old, filter_record_batch(&rows, &deletes)?).await?;
            matching.take_batch(buckets::Side::Changes, filter_record_batch(&rows, &inserts)?).await?;
        }
        self.send_matched(commit, matching).await
    }

    async fn send_matched(&self, commit: &CommitFiles, mut matching: Matching) -> Result<()> {
        while let Some(changes) = matching.next().await? {
            for (change, batch) in changes.batches {
                self.send_batch(commit, Some(change), &batch).await?;
            }
        }
        Ok(())
    }

    async fn send(&self, commit: &CommitFiles, change: Option<ChangeType>, mut rows: Batches) -> Result<()> {
        while let Some(batch) = rows.try_next().await? {
            self.send_batch(commit, change, &batch).await?;
        }
        Ok(())
    }

    /// With no `change`, the batch says what has happened to each row.
    async fn send_batch(&self, commit: &CommitFiles, change: Option<ChangeType>, batch: &RecordBatch) -> Result<()> {
        let rows = batch.num_rows();
        let column = |index: &usize| -> Result<ArrayRef> {
            Ok(match (index.checked_sub(self.feed.table_columns), change) {
                (Some(0), Some(change)) => {
                    Arc::new(StringArray::from_iter_values(std::iter::repeat_n(change.name(), rows)))
                }
                (Some(1), _) => Arc::new(Int64Array::from_value(commit.version, rows)),
                (Some(2), _) => Arc::new(
                    TimestampMicrosecondArray::from_value(commit.time_ms.saturating_mul(1000), rows)
                        .with_timezone("UTC"),
                ),
                _ => batch.column(batch.schema_ref().index_of(&self.feed.fields[*index].name)?).clone(),
            })
        };
        let columns = self.columns.iter().map(column).collect::<Result<_>>()?;
        let batch = RecordBatch::try_new_with_options(
            self.schema.clone(),
            columns,
            &RecordBatchOptions::new().with_row_count(Some(rows)),
        )?;
        self.to.send(batch).await.map_err(Error::internal)
    }
}
