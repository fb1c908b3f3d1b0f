//! What stays the same throughout one merge, and where it finds each column in its batches.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, UInt64Array};
use arrow::datatypes::{DataType, Field as ArrowField, Schema};
use lakerun_base::error::quoted;
use lakerun_base::{Error, Result, error};
use lakerun_model::change::RowChanges;
use lakerun_model::layout::Layout;
use lakerun_model::nan::with_one_nan;
use lakerun_model::schema::Field;

use super::MergeOptions;
use super::change_file::previous_key_name;
use crate::buckets::ROUTE;

/// The index of a change's stream, or of an old row's file.
pub(super) const SOURCE: &str = "_lakerun_source";

pub(super) struct Plan {
    pub options: MergeOptions,
    /// The table as it will be.
    pub layout: Layout,
    pub row_changes: RowChanges,
    /// The indices of the key's columns in `layout`.
    pub key_indices: Vec<usize>,
    /// The index there of the column that tells late changes.
    pub newer_by: Option<usize>,
    /// For each column of `layout`, its bit in a change's `SENT` column. `None` if the run does not have the column.
    pub sent_bits: Vec<Option<usize>>,
    pub stream_names: Vec<String>,
}

impl Plan {
    /// The streams were sent under the layout `run`. The table may have changed since, and will have `layout`.
    pub fn new(
        options: &MergeOptions,
        layout: &Layout,
        run: &Layout,
        row_changes: RowChanges,
        stream_names: Vec<String>,
    ) -> Result<Self> {
        let is_same = |a: &Field, b: &Field| if run.mapped { a.id == b.id } else { a.name == b.name };
        let index_in = |layout: &Layout, field: &Field| layout.fields.iter().position(|other| is_same(field, other));
        let mut key_indices = Vec::new();
        for index in options.key_indices(run)? {
            let key = &run.fields[index];
            let dropped = || error!(Conflict, "the key column {} was dropped since the run began", quoted(&key.name));
            key_indices.push(index_in(layout, key).ok_or_else(dropped)?);
        }
        let dropped = || error!(Conflict, "the order column was dropped since the run began");
        let newer_by =
            options.newer_by_index(run)?.map(|index| index_in(layout, &run.fields[index]).ok_or_else(dropped));
        Ok(Self {
            newer_by: newer_by.transpose()?,
            options: options.clone(),
            layout: layout.clone(),
            row_changes,
            key_indices,
            sent_bits: layout.fields.iter().map(|field| index_in(run, field)).collect(),
            stream_names,
        })
    }

    pub fn key_fields(&self) -> Vec<Field> {
        self.key_indices.iter().map(|index| self.layout.fields[*index].clone()).collect()
    }

    /// The key's columns, in a batch of changes or of old rows.
    pub fn key(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        self.key_indices.iter().map(|index| comparable(batch, &self.layout.fields[*index].name)).collect()
    }

    /// The previous key's columns, in a batch of changes.
    pub fn previous_key(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        (0..self.key_indices.len()).map(|part| comparable(batch, &previous_key_name(part))).collect()
    }
}

/// A column in which every NaN is the same.
pub(super) fn comparable(batch: &RecordBatch, name: &str) -> Result<ArrayRef> {
    Ok(with_one_nan(column(batch, name)?)?)
}

pub(super) fn column<'a>(batch: &'a RecordBatch, name: &str) -> Result<&'a ArrayRef> {
    batch.column_by_name(name).ok_or_else(|| Error::internal(format!("a merge's batch has no column {name}")))
}

/// Appends the columns [`SOURCE`] and [`ROUTE`]. `routes` has one value for each row.
pub(super) fn with_source_and_routes(
    batch: &RecordBatch,
    source: u32,
    routes: impl Iterator<Item = u64>,
) -> Result<RecordBatch> {
    let mut fields = batch.schema_ref().fields().to_vec();
    fields.push(ArrowField::new(SOURCE, DataType::UInt32, false).into());
    fields.push(ArrowField::new(ROUTE, DataType::UInt64, false).into());
    let mut columns = batch.columns().to_vec();
    columns.push(Arc::new(UInt32Array::from_value(source, batch.num_rows())));
    columns.push(Arc::new(UInt64Array::from_iter_values(routes)));
    Ok(RecordBatch::try_new(Schema::new(fields).into(), columns)?)
}
