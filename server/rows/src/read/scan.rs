//! A scan: some columns of some files, as a stream of batches in the order in which the rows were committed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::FilterBuilder;
use arrow::datatypes::{Schema, SchemaRef};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use lakerun_base::budget::Budget;
use lakerun_base::cpu::compute;
use lakerun_base::error::quoted;
use lakerun_base::{Error, Result, fail};
use lakerun_model::predicate::Predicate;
use lakerun_model::schema::Field;
use lakerun_model::view::Listing;
use roaring::RoaringTreemap;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Virtual;
use super::deletes::{DeleteLoader, Deletes};
use super::file::{Footer, OpenFile};
use super::group::{Decoded, RowGroupRead, Wanted};
use super::split::{Split, cut, sort_key};

/// Files whose footers are fetched before their turn.
const FILES_AHEAD: usize = 8;
/// A file up to this size cannot keep several threads busy, so its first batch is decoded before its turn too.
const DECODED_AHEAD_BYTES: u64 = 256 << 10;

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Rows of one file, by position.
pub enum Pick {
    All,
    Only(RoaringTreemap),
    Except(RoaringTreemap),
}

/// A file that is started before its turn.
enum Prefetched {
    Opened(usize, AbortOnDropHandle<Result<OpenFile>>),
    Decoded(mpsc::Receiver<RecordBatch>, AbortOnDropHandle<Result<()>>),
}

pub struct Scan {
    listing: Listing,
    fields: Vec<Field>,
    schema: SchemaRef,
    predicate: Predicate,
    /// Whether the rows may be written to another file.
    is_copied: bool,
    loader: DeleteLoader,
    budget: Arc<Budget>,
    /// Where the scan was made. Its requests stay there, whichever runtime asks for the rows.
    runtime: Handle,
}

impl Scan {
    /// `fields` are top-level columns of the table. `predicate` skips row groups, and filters no rows.
    pub fn new(listing: Listing, fields: Vec<Field>, predicate: Predicate, budget: Arc<Budget>) -> Result<Arc<Self>> {
        Self::of(listing, fields, predicate, budget).map(Arc::new)
    }

    /// For rows that may be written again. It refuses values that would then mean something else to other engines.
    pub fn to_copy(
        listing: Listing,
        fields: Vec<Field>,
        predicate: Predicate,
        budget: Arc<Budget>,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { is_copied: true, ..Self::of(listing, fields, predicate, budget)? }))
    }

    fn of(listing: Listing, fields: Vec<Field>, predicate: Predicate, budget: Arc<Budget>) -> Result<Self> {
        for column in &fields {
            if let Some(ty) = column.unreadable_type() {
                let name = quoted(&column.name);
                fail!(UnsupportedType, "column {name} holds the type {ty}, which cannot be read; ask for the others");
            }
        }
        Self::of_any_type(listing, fields, predicate, budget)
    }

    /// For files that we have staged, which hold only nulls in a column whose type we cannot read.
    pub fn of_staged(listing: Listing, fields: Vec<Field>, budget: Arc<Budget>) -> Result<Arc<Self>> {
        Self::of_any_type(listing, fields, Predicate::Anything, budget).map(Arc::new)
    }

    fn of_any_type(
        mut listing: Listing,
        fields: Vec<Field>,
        predicate: Predicate,
        budget: Arc<Budget>,
    ) -> Result<Self> {
        listing.files.sort_by(|a, b| sort_key(a).cmp(&sort_key(b)));
        let schema = Arc::new(Schema::new(fields.iter().map(Field::to_arrow).collect::<Vec<_>>()));
        Ok(Self {
            is_copied: false,
            listing,
            fields,
            schema,
            predicate,
            loader: DeleteLoader::new(budget.clone()),
            budget,
            runtime: Handle::current(),
        })
    }

    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    pub fn listing(&self) -> &Listing {
        &self.listing
    }

    /// Every row is in exactly one of the parts.
    pub async fn splits(&self, max_splits: usize) -> Result<Vec<Split>> {
        cut(&self.listing, max_splits).await
    }

    /// Reads a batch ahead, and stops when the stream is dropped.
    pub fn read(self: Arc<Self>, split: Split) -> Batches {
        self.start(|scan, to| scan.send_all(split, to))
    }

    /// Reads the file at this index in [`Self::listing`].
    pub fn read_file(self: Arc<Self>, index: usize, pick: Pick) -> Batches {
        self.start(move |scan, to| async move {
            let open = scan.clone().open(index).await;
            scan.send_file(index, open, 0..usize::MAX, pick, &to).await
        })
    }

    /// The positions that are deleted from a file, and the number of all its rows.
    pub async fn deleted(&self, index: usize) -> Result<(RoaringTreemap, u64)> {
        let file = &self.listing.files[index];
        let rows = match file.rows {
            Some(rows) => rows,
            None => {
                let footer = Footer::read(&self.listing.storage, file).await?;
                footer.groups().iter().map(|group| group.num_rows() as u64).sum()
            }
        };
        let mut positions = self.loader.load(&self.listing, file).await?.positions;
        // A position past the end deletes nothing, and must not count as a row.
        positions.remove_range(rows..);
        Ok((positions, rows))
    }

    fn start<F: Future<Output = Result<()>> + Send + 'static>(
        self: Arc<Self>,
        send: impl FnOnce(Arc<Self>, mpsc::Sender<RecordBatch>) -> F + Send + 'static,
    ) -> Batches {
        let start = async move {
            let (sender, mut receiver) = mpsc::channel(1);
            let task = AbortOnDropHandle::new(self.runtime.clone().spawn(send(self, sender)));
            // Only the task's own outcome tells the end of the rows from a failure.
            let outcome = task.map(|outcome| outcome.map_err(Error::from).flatten().err().map(Err));
            futures::stream::poll_fn(move |context| receiver.poll_recv(context))
                .map(Ok)
                .chain(outcome.into_stream().filter_map(std::future::ready))
        };
        start.flatten_stream().boxed()
    }

    async fn send_all(self: Arc<Self>, split: Split, to: mpsc::Sender<RecordBatch>) -> Result<()> {
        let _reader = self.budget.new_reader();
        let files = &self.listing.files;
        let in_split: Vec<_> = (0..files.len()).filter(|index| split.has_part_of(&files[*index])).collect();
        let begin = |index: usize| {
            let scan = self.clone();
            let groups = split.groups_of(&files[index]);
            if files[index].bytes > DECODED_AHEAD_BYTES || files[index].has_deletes() {
                return Prefetched::Opened(index, AbortOnDropHandle::new(tokio::spawn(scan.open(index))));
            }
            let (sender, receiver) = mpsc::channel(1);
            let send =
                async move { scan.send_file(index, scan.clone().open(index).await, groups, Pick::All, &sender).await };
            Prefetched::Decoded(receiver, AbortOnDropHandle::new(tokio::spawn(send)))
        };
        let mut waiting = in_split.into_iter().map(begin);
        let mut ahead: VecDeque<_> = waiting.by_ref().take(FILES_AHEAD).collect();
        while let Some(file) = ahead.pop_front() {
            match file {
                Prefetched::Opened(index, open) => {
                    let open = open.await.map_err(Error::from).flatten();
                    self.send_file(index, open, split.groups_of(&files[index]), Pick::All, &to).await?;
                }
                Prefetched::Decoded(mut batches, task) => {
                    while let Some(batch) = batches.recv().await {
                        to.send(batch).await.map_err(Error::internal)?;
                    }
                    task.await??;
                }
            }
            ahead.extend(waiting.next());
        }
        Ok(())
    }

    async fn send_file(
        self: &Arc<Self>,
        index: usize,
        open: Result<OpenFile>,
        groups: Range<usize>,
        pick: Pick,
        to: &mpsc::Sender<RecordBatch>,
    ) -> Result<()> {
        let send = async {
            let file = Arc::new(open?);
            let mut deletes = self.loader.load(&self.listing, &self.listing.files[index]).await?;
            match pick {
                Pick::All => {}
                Pick::Except(positions) => deletes.positions |= positions,
                Pick::Only(positions) => {
                    let rows: i64 = file.footer.groups().iter().map(|group| group.num_rows()).sum();
                    let mut others = RoaringTreemap::new();
                    others.insert_range(0..rows as u64);
                    deletes.positions |= others - positions;
                }
            }
            let reader = Arc::new(FileReader { scan: self.clone(), index, file, deletes });
            let mut position = 0;
            for (number, group) in reader.file.footer.groups().iter().enumerate() {
                let rows = position..position + group.num_rows() as u64;
                if groups.contains(&number)
                    && reader.file.may_match(group, &self.predicate)
                    && !reader.deletes.cover(&rows)
                {
                    reader.send_group(number, position, to).await?;
                }
                position = rows.end;
            }
            Ok(())
        };
        send.await.map_err(|error: Error| error.about(&self.listing.files[index].uri))
    }

    async fn open(self: Arc<Self>, index: usize) -> Result<OpenFile> {
        let Listing { storage, naming, files } = &self.listing;
        let keys = files[index].equalities.iter().flat_map(|equalities| &equalities.key);
        OpenFile::open(storage, naming, &files[index], self.fields.iter().chain(keys).cloned().collect()).await
    }
}

/// Where in their file some decoded rows are.
enum Places {
    From(u64),
    /// None of these is deleted.
    Live(Vec<u64>),
}

impl Places {
    fn position(&self, row: usize) -> u64 {
        match self {
            Self::From(first) => first + row as u64,
            Self::Live(positions) => positions[row],
        }
    }
}

/// One file of a scan. Its open columns are the scan's, followed by the keys of its equality deletes.
struct FileReader {
    scan: Arc<Scan>,
    index: usize,
    file: Arc<OpenFile>,
    deletes: Deletes,
}

impl FileReader {
    /// If the receiver stalls while other tasks wait for memory, this gives its memory up and later opens the row group
    /// again. The receiver may be one of those tasks.
    async fn send_group(self: &Arc<Self>, number: usize, position: u64, to: &mpsc::Sender<RecordBatch>) -> Result<()> {
        let group = RowGroupRead::new(self.file.clone(), number);
        let pool = &self.scan.budget.work;
        let few = self.deletes.few_left(&(position..position + group.rows as u64));
        let mut done = 0;
        while done < few.as_ref().map_or(group.rows, Vec::len) {
            let wanted = match &few {
                Some(few) => Wanted::Only(few[done..].iter().map(|row| (row - position) as usize).collect()),
                None => Wanted::From(done),
            };
            let memory = pool.reserve(group.memory_bytes()).await;
            let mut cursor = group.open(wanted, self.scan.budget.batch_bytes()).await?;
            let mut stalled = None;
            while let Some(decoded) = cursor.next().await? {
                let reader = self.clone();
                let places = match &few {
                    Some(few) => Places::Live(few[done..done + decoded.rows].to_vec()),
                    None => Places::From(position + done as u64),
                };
                done += decoded.rows;
                let batch = compute(move || reader.batch(&decoded, &places)).await?;
                if batch.num_rows() == 0 {
                    continue;
                }
                if self.scan.is_copied {
                    super::calendar::check_copy(&self.file.footer, &batch)?;
                }
                tokio::select! {
                    biased;
                    room = to.reserve() => room.map_err(Error::internal)?.send(batch),
                    () = pool.wanted() => {
                        stalled = Some(batch);
                        break;
                    }
                }
            }
            drop(cursor);
            drop(memory);
            if let Some(batch) = stalled {
                to.send(batch).await.map_err(Error::internal)?;
            }
        }
        Ok(())
    }

    fn batch(&self, decoded: &Decoded, places: &Places) -> Result<RecordBatch> {
        let mut columns = decoded.adapt(&self.file)?;
        let keys = columns.split_off(self.scan.fields.len());
        for (column, field) in columns.iter_mut().zip(&self.scan.fields) {
            if let Some(virtual_column) = Virtual::of(field) {
                let positions = (0..decoded.rows).map(|row| places.position(row) as i64);
                *column = virtual_column.fill(column, self.index, &self.scan.listing.files[self.index], positions);
            }
        }
        let mut rows = decoded.rows;
        // Deleted rows go first, since they may have a null in a column that has become required.
        if let Places::From(first) = places
            && let Some(live_rows) = self.deletes.live_rows(*first, decoded.rows, &keys)?
        {
            let live_rows = FilterBuilder::new(&live_rows).optimize().build();
            columns = columns.iter().map(|column| live_rows.filter(column)).collect::<Result<_, _>>()?;
            rows = live_rows.count();
        }
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        RecordBatch::try_new_with_options(self.scan.schema(), columns, &options).map_err(Error::corrupt)
    }
}
