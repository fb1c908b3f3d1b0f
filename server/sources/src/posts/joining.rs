//! Joins the batches of an Arrow post into one.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, FieldRef, Fields, Schema};
use arrow::error::ArrowError;
use lakerun_model::schema::value_type;

/// The same field with no dictionary and no run-end encoding, at any depth.
fn plain(field: &FieldRef) -> FieldRef {
    let data_type = match value_type(field.data_type()) {
        DataType::List(element) => DataType::List(plain(element)),
        DataType::LargeList(element) => DataType::LargeList(plain(element)),
        DataType::ListView(element) => DataType::ListView(plain(element)),
        DataType::LargeListView(element) => DataType::LargeListView(plain(element)),
        DataType::FixedSizeList(element, length) => DataType::FixedSizeList(plain(element), *length),
        DataType::Map(entries, is_sorted) => DataType::Map(plain(entries), *is_sorted),
        DataType::Struct(members) => DataType::Struct(members.iter().map(plain).collect()),
        other => other.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

/// Dictionaries are expanded first, since the values of several may not fit the type of their keys.
pub fn join_batches(schema: &Schema, batches: &[RecordBatch]) -> Result<RecordBatch, ArrowError> {
    let fields: Fields = schema.fields().iter().map(plain).collect();
    let schema = Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()));
    let expand = |batch: &RecordBatch| {
        let columns =
            batch.columns().iter().zip(schema.fields()).map(|(column, field)| cast(column, field.data_type()));
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_, _>>()?, &options)
    };
    concat_batches(&schema, &batches.iter().map(expand).collect::<Result<Vec<_>, _>>()?)
}
