//! Variant columns, whose values travel as JSON text.

use arrow::datatypes::{DataType, Field};

const EXTENSION: &str = "arrow.parquet.variant";

/// Marks a field whose text is JSON.
const JSON: &str = "lakerun.json";

pub fn is_variant(field: &Field) -> bool {
    field.extension_type_name() == Some(EXTENSION)
}

/// A field that holds a variant's values as JSON text.
pub fn text_field(name: &str) -> Field {
    Field::new(name, DataType::Utf8, true).with_metadata([(JSON.into(), String::new())].into())
}

pub fn is_json(field: &Field) -> bool {
    field.metadata().contains_key(JSON)
}
