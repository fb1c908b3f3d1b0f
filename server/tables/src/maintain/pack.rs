//! Copies the rows of some files into fewer.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use futures::{StreamExt, TryStreamExt};
use lakerun_base::progress::Progress;
use lakerun_base::{Error, Result, ambient, fail};
use lakerun_model::change::RowChanges;
use lakerun_model::layout::StagedFile;
use lakerun_model::predicate::Predicate;
use lakerun_model::view::Listing;
use lakerun_rows::read::{Batches, Scan, Split, Virtual};
use lakerun_rows::write::Destination;
use parking_lot::Mutex;

use super::sorting::Sort;
use crate::rewrite::{Numbering, Rewriter};
use crate::small_batches::join_small_batches;

const BINS_AT_ONCE: usize = 2;

/// What is done to rows as they are copied.
#[derive(Clone, Copy, Default)]
pub(super) struct Treatment<'a> {
    /// They keep their row lineage.
    pub lineage: bool,
    pub sort: Option<Sort<'a>>,
    pub numbering: Option<&'a Numbering>,
}

impl Treatment<'_> {
    /// How many bins are written at once. Two sorts would halve each other's memory.
    pub fn at_once(&self) -> usize {
        if self.sort.is_some() { 1 } else { BINS_AT_ONCE }
    }
}

/// Writes the rows of `from` again. Each file read is a step of `progress`.
pub(super) async fn pack(
    from: Listing,
    mut to: Destination,
    treatment: Treatment<'_>,
    progress: &Progress,
) -> Result<Vec<StagedFile>> {
    let Treatment { lineage, sort, numbering } = treatment;
    let mut fields = to.layout.before_numbering().fields;
    // These rows have met the table's rules, and a rule must neither refuse nor compute them again.
    let rules = std::mem::take(&mut to.layout.rules);
    to.layout.rules =
        rules.into_iter().filter(|rule| numbering.is_some() && to.layout.waits_for_identity(rule)).collect();
    to.file_stem = format!("{}-{:08x}", to.file_stem, ambient::random() as u32);
    if lineage {
        fields.extend(Virtual::lineage_fields(&to.layout));
    }
    let counter = ReadCounter { file_column: fields.len(), progress: progress.clone(), files: 0, rows: 0 };
    let counter = Arc::new(Mutex::new(counter));
    fields.push(Virtual::File.field());
    let file_count = from.files.len();
    let scan = Scan::to_copy(from.clone(), fields, Predicate::Anything, to.budget.clone())?;

    let schema = scan.schema();
    let mut batches = counted(join_small_batches(scan.read(Split::default())), counter.clone());
    if let Some(sort) = sort {
        batches = sort.apply(&schema, batches, &from, &to).await?;
    }
    let order_id = sort.and_then(|sort| sort.order_id(&to.layout));
    let is_recomputed = |index: &usize| to.layout.is_generated_after_numbering(&to.layout.fields[*index]);
    let recomputed: Vec<_> = (0..to.layout.fields.len()).filter(is_recomputed).collect();
    let mut rewriter = Rewriter::new(to, RowChanges { lineage, ..RowChanges::default() }, &recomputed)?;
    while let Some(batch) = batches.try_next().await? {
        let mut columns = batch.columns().to_vec();
        numbering.map_or(Ok(()), |numbering| numbering.fill(&mut columns))?;
        rewriter.add(&columns).await.map_err(Error::without_row)?;
    }
    let mut files = rewriter.finish(None).await?.files;
    files.iter_mut().for_each(|file| file.order_id = order_id);

    let read = counter.lock();
    if files.iter().map(|file| file.rows).sum::<u64>() != read.rows {
        fail!(Internal, "the packed files do not hold the {} rows that were read", read.rows);
    }
    progress.advance(file_count - read.files);
    Ok(files)
}

/// Counts what a scan returns, before any sort.
struct ReadCounter {
    /// The index of the column [`Virtual::File`].
    file_column: usize,
    progress: Progress,
    /// The files that are read to their end, for all that the batches show.
    files: usize,
    rows: u64,
}

impl ReadCounter {
    fn count(&mut self, batch: &RecordBatch) {
        self.rows += batch.num_rows() as u64;
        if let Some(current_file) = batch.column(self.file_column).as_primitive::<Int64Type>().values().last() {
            let files = *current_file as usize;
            self.progress.advance(files - self.files);
            self.files = files;
        }
    }
}

fn counted(batches: Batches, counter: Arc<Mutex<ReadCounter>>) -> Batches {
    batches.inspect_ok(move |batch| counter.lock().count(batch)).boxed()
}
