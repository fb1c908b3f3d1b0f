//! Columns that only the names of folders give, as `region=north/part-0.parquet` does.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{RecordBatch, StringArray};
use arrow::datatypes::{FieldRef, Fields, Schema, SchemaRef};
use lakerun_decoders::shape::{self, Members, Shape};
use percent_encoding::percent_decode_str;

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// What one file's folders say, outermost first.
#[derive(Default)]
pub struct FolderValues(Vec<(String, Option<String>)>);

impl FolderValues {
    /// `below` leads from the folder that the user named to the file.
    pub fn of(below: &Path) -> Result<Self> {
        let decoded = |text| anyhow::Ok(percent_decode_str(text).decode_utf8()?.into_owned());
        let mut values: Vec<(String, Option<String>)> = Vec::new();
        for (name, text) in below.parent().into_iter().flatten().filter_map(|step| step.to_str()?.split_once('=')) {
            let name = decoded(name)?;
            anyhow::ensure!(values.iter().all(|(own, _)| *own != name), "two folders of {below:?} give {name:?}");
            values.push((name, (text != NULL).then(|| decoded(text)).transpose()?));
        }
        Ok(Self(values))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// A column that the file holds itself is read from the file.
    pub fn forget(&mut self, is_held: impl Fn(&str) -> bool) {
        self.0.retain(|(name, _)| !is_held(name));
    }

    pub fn widen(&self, columns: &mut Members) {
        for (name, text) in &self.0 {
            // As doubles, the folders `1.1` and `1.10` would become one.
            let shape = text.as_deref().map_or(Shape::Null, Shape::of_text);
            columns.entry(name).widen(if shape == Shape::Double { Shape::Text } else { shape });
        }
    }

    /// The file's own columns, and then its folders', whose types are in `all`.
    pub fn extend(&self, own: &SchemaRef, all: &Fields) -> SchemaRef {
        let added = self.names().filter_map(|name| Some(all.find(name)?.1));
        let fields: Vec<FieldRef> = own.fields().iter().chain(added).cloned().collect();
        Arc::new(Schema::new_with_metadata(fields, own.metadata().clone()))
    }

    /// The reverse of [`Self::extend`].
    pub fn own(&self, extended: &SchemaRef) -> Result<SchemaRef> {
        let count = extended.fields().len().saturating_sub(self.0.len());
        Ok(Arc::new(extended.project(&(0..count).collect::<Vec<_>>())?))
    }

    pub fn add_to(&self, batch: RecordBatch, extended: &SchemaRef) -> Result<RecordBatch> {
        if self.0.is_empty() {
            return Ok(batch);
        }
        let mut columns = batch.columns().to_vec();
        for ((_, text), field) in self.0.iter().zip(extended.fields().iter().skip(batch.num_columns())) {
            let texts = StringArray::from_iter(std::iter::repeat_n(text.as_deref(), batch.num_rows()));
            columns.push(shape::convert(texts, field.data_type())?);
        }
        Ok(RecordBatch::try_new(extended.clone(), columns)?)
    }
}
