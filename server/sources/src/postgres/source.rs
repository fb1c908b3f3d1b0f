//! A `[sources.NAME]` of the type `postgres`.

use serde::Deserialize;

use super::address::Address;

/// Has no `Debug`, since it holds a password.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PostgresSource {
    #[serde(rename = "url")]
    pub(super) address: Address,
    /// Columns, as `schema.table.column`, that are mirrored as text whatever their type.
    #[serde(default)]
    pub(super) text_columns: Vec<String>,
}

impl PostgresSource {
    pub fn new(url: String, text_columns: Vec<String>) -> lakerun_base::Result<Self> {
        Ok(Self { address: url.try_into()?, text_columns })
    }
}
