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
    /// For the command line. A server's `PGPASSWORD` is its ledger's, so no configured source gets it.
    pub fn new(url: String, text_columns: Vec<String>) -> lakerun_base::Result<Self> {
        let mut address = Address::try_from(url)?;
        if address.password.is_empty() {
            address.password = std::env::var("PGPASSWORD").unwrap_or_default();
        }
        Ok(Self { address, text_columns })
    }
}
