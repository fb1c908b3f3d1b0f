//! Decodes one row group, its columns side by side on several threads, so that rows stay in order.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::ArrayRef;
use futures::future::try_join_all;
use lakerun_base::budget::{KIB, MAX_BATCH_BYTES, MIB};
use lakerun_base::cpu::blocking;
use lakerun_base::{Error, Result, fail};
use lakerun_storage::CONCURRENT_REQUESTS;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder, RowSelection, RowSelectionPolicy,
};
use parquet::basic::Type as Physical;
use parquet::file::metadata::ColumnChunkMetaData;

use super::adapt::Source;
use super::bytes::{Chunks, Origin};
use super::file::{OpenFile, catch_damage, span};

const MAX_BATCH_ROWS: u64 = 32_768;
/// What a column's reader keeps: a page and a dictionary, at the sizes that writers aim for.
const PAGE_BYTES: u64 = 2 * MIB as u64;
/// Enough for a page's header.
const DISK_WINDOW_BYTES: u64 = 4 * KIB as u64;
/// For all columns together.
const REMOTE_WINDOW_BYTES: u64 = 32 * MIB as u64;
/// Less than this is not worth another thread.
const LANE_BYTES: u64 = MIB as u64;

/// Rows of a row group, by their numbers in it.
pub(super) enum Wanted {
    From(usize),
    /// In rising order.
    Only(Vec<usize>),
}

/// How a row group will be read.
pub(super) struct RowGroupRead {
    file: Arc<OpenFile>,
    number: usize,
    pub rows: usize,
    columns: Vec<Column>,
}

/// A top-level column of the file that is needed.
struct Column {
    index: usize,
    chunks: Vec<ColumnChunkMetaData>,
}

impl Column {
    /// A measure of the time that decoding it takes.
    fn cost(&self) -> u64 {
        self.chunks.iter().map(|chunk| decoded_bytes(chunk) + 4 * chunk.compressed_size() as u64).sum()
    }
}

fn decoded_bytes(chunk: &ColumnChunkMetaData) -> u64 {
    let width = match chunk.column_type() {
        Physical::BOOLEAN => 1,
        Physical::INT32 | Physical::FLOAT => 4,
        Physical::FIXED_LEN_BYTE_ARRAY => chunk.column_descr().type_length().max(16).into(),
        _ => 8,
    };
    let text = match chunk.column_type() {
        Physical::BYTE_ARRAY => chunk.unencoded_byte_array_data_bytes().unwrap_or(chunk.uncompressed_size()),
        _ => 0,
    };
    chunk.num_values().saturating_mul(width).saturating_add(text).clamp(0, 1 << 40) as u64
}

impl RowGroupRead {
    pub fn new(file: Arc<OpenFile>, number: usize) -> Self {
        let group = &file.footer.groups()[number];
        let schema = file.footer.metadata.parquet_schema();
        let stored =
            |source: &Source| if let Source::Stored(index, _) = source { Some((*index, vec![])) } else { None };
        let mut columns: HashMap<_, _> = file.sources.iter().filter_map(stored).collect();
        for (leaf, chunk) in group.columns().iter().enumerate() {
            if let Some(chunks) = columns.get_mut(&schema.get_column_root_idx(leaf)) {
                chunks.push(chunk.clone());
            }
        }
        let columns = columns.into_iter().map(|(index, chunks)| Column { index, chunks }).collect();
        Self { rows: group.num_rows() as usize, columns, number, file }
    }

    fn chunks(&self) -> impl Iterator<Item = &ColumnChunkMetaData> {
        self.columns.iter().flat_map(|column| &column.chunks)
    }

    fn window_bytes(&self) -> u64 {
        match self.file.footer.origin.is_remote() {
            true => (REMOTE_WINDOW_BYTES / self.chunks().count().max(1) as u64).clamp(256 * KIB as u64, 8 * MIB as u64),
            false => DISK_WINDOW_BYTES,
        }
    }

    /// What a [`Cursor`] and the batches on their way from it take.
    pub fn memory_bytes(&self) -> usize {
        let window = self.window_bytes();
        let at_most = |bytes: i64, limit: u64| (bytes.max(0) as u64).min(limit);
        let kept = |chunk: &ColumnChunkMetaData| {
            at_most(chunk.uncompressed_size(), PAGE_BYTES) + at_most(chunk.compressed_size(), window)
        };
        let decoded: u64 = self.chunks().map(decoded_bytes).sum();
        (self.chunks().map(kept).sum::<u64>() + decoded.min(4 * MAX_BATCH_BYTES as u64)) as usize
    }

    pub async fn open(&self, wanted: Wanted, batch_bytes: usize) -> Result<Cursor> {
        let mut origin = self.file.footer.origin.clone();
        let spans = || self.chunks().filter_map(span);
        let whole = spans().map(|span| span.start).min().unwrap_or(0)..spans().map(|span| span.end).max().unwrap_or(0);
        let needed: u64 = spans().map(|span| span.end - span.start).sum();
        if origin.is_remote() && whole.end - whole.start <= (REMOTE_WINDOW_BYTES / 2).min(2 * needed) {
            origin = Origin::Memory(whole.start, origin.fetch(whole).await?);
        }

        let decoded: u64 = self.chunks().map(decoded_bytes).sum();
        let batch_rows =
            (batch_bytes as u64 / (decoded / self.rows.max(1) as u64).max(1)).clamp(1, MAX_BATCH_ROWS) as usize;
        let lanes = match origin.is_remote() {
            true => CONCURRENT_REQUESTS,
            false => rayon::current_num_threads().min(1 + (decoded / LANE_BYTES) as usize),
        };
        let open = |columns: Vec<&Column>| {
            let spans = columns.iter().flat_map(|column| &column.chunks).filter_map(span).collect();
            let chunks = Chunks::new(origin.clone(), spans, self.window_bytes());
            let mut indices: Vec<_> = columns.iter().map(|column| column.index).collect();
            indices.sort_unstable();
            let metadata = self.file.footer.metadata.clone();
            let mask = ProjectionMask::roots(metadata.parquet_schema(), indices.clone());
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(chunks.clone(), metadata)
                .with_row_groups(vec![self.number])
                .with_projection(mask)
                .with_batch_size(batch_rows);
            let builder = match &wanted {
                Wanted::From(0) => builder,
                Wanted::From(first) => builder.with_offset(*first),
                Wanted::Only(rows) => {
                    let ranges = rows.iter().map(|row| *row..row + 1);
                    builder
                        .with_row_selection(RowSelection::from_consecutive_ranges(ranges, self.rows))
                        .with_row_selection_policy(RowSelectionPolicy::Selectors)
                }
            };
            Ok(Lane { reader: catch_damage(|| builder.build().map_err(Error::corrupt))?, chunks, indices })
        };
        let lanes = self.divide_columns(lanes).into_iter().map(open).collect::<Result<_>>()?;
        let rows_left = match wanted {
            Wanted::From(first) => self.rows - first,
            Wanted::Only(rows) => rows.len(),
        };
        Ok(Cursor { lanes, batch_rows, rows_left })
    }

    /// Gives each column, the costliest first, to the lane that has least to do so far.
    fn divide_columns(&self, lane_count: usize) -> Vec<Vec<&Column>> {
        let mut columns: Vec<_> = self.columns.iter().map(|column| (column.cost(), column)).collect();
        columns.sort_by_key(|(cost, column)| (std::cmp::Reverse(*cost), column.index));
        let mut lanes = vec![(0, vec![]); lane_count.min(columns.len())];
        for (cost, column) in columns {
            if let Some((total_cost, lane)) =
                lanes.iter_mut().min_by_key(|(total_cost, lane)| (*total_cost, lane.len()))
            {
                *total_cost += cost;
                lane.push(column);
            }
        }
        lanes.into_iter().map(|(_, lane)| lane).collect()
    }
}

/// Some of the columns, which one thread decodes.
struct Lane {
    reader: ParquetRecordBatchReader,
    chunks: Chunks,
    /// Among the file's top-level columns.
    indices: Vec<usize>,
}

impl Lane {
    fn next(&mut self, rows: usize) -> Result<Vec<(usize, ArrayRef)>> {
        match self.reader.next().transpose() {
            Ok(Some(batch)) if batch.num_rows() == rows && batch.num_columns() == self.indices.len() => {
                Ok(self.indices.iter().copied().zip(batch.columns().iter().cloned()).collect())
            }
            Ok(_) => fail!(CorruptTable, "a column has other rows than the file's footer says"),
            Err(cause) => Err(self.chunks.failure().unwrap_or_else(|| Error::corrupt(cause))),
        }
    }
}

pub(super) struct Cursor {
    lanes: Vec<Lane>,
    batch_rows: usize,
    rows_left: usize,
}

/// Some rows of a file's own columns.
pub(super) struct Decoded {
    pub rows: usize,
    columns: HashMap<usize, ArrayRef>,
}

impl Decoded {
    /// The columns that the file was opened for.
    pub fn adapt(&self, file: &OpenFile) -> Result<Vec<ArrayRef>> {
        let pairs = file.sources.iter().zip(&file.fields);
        pairs.map(|(source, field)| source.make(field, &|index| self.columns[&index].clone(), self.rows)).collect()
    }
}

impl Cursor {
    pub async fn next(&mut self) -> Result<Option<Decoded>> {
        let rows = self.batch_rows.min(self.rows_left);
        if rows == 0 {
            return Ok(None);
        }
        let step = |mut lane: Lane| blocking(move || Ok((catch_damage(|| lane.next(rows))?, lane)));
        let (columns, lanes): (Vec<_>, _) = try_join_all(self.lanes.drain(..).map(step)).await?.into_iter().unzip();
        self.lanes = lanes;
        self.rows_left -= rows;
        Ok(Some(Decoded { rows, columns: columns.into_iter().flatten().collect() }))
    }
}
