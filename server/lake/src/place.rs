//! Where a table is.

use std::fmt;

use lakerun_storage::Uri;
use serde::{Deserialize, Serialize};

/// A table's folder, or its identifier in a REST or `ledger` catalog, with nothing left to look up. Stored in the ledger.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Folder(String),
    Rest { catalog: String, namespace: Vec<String>, name: String },
}

impl Place {
    /// The same for every way of naming one table.
    pub fn key(&self) -> String {
        match self {
            Self::Folder(uri) => Uri::parse(uri).map_or_else(|_| uri.clone(), |uri| uri.key()),
            Self::Rest { catalog, namespace, name } => format!("{catalog:?}{namespace:?}{name:?}"),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(uri) => f.write_str(uri),
            Self::Rest { catalog, namespace, name } => write!(f, "{catalog}.{}.{name}", namespace.join(".")),
        }
    }
}
