//! What a catalog of pointers needs of its database.

use async_trait::async_trait;
use lakerun_base::{Properties, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identifier {
    pub namespace: Vec<String>,
    pub name: String,
}

/// Stored in the ledger, and in receipts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pointer {
    /// The table's location. It never changes, and has one pointer.
    pub folder: String,
    /// Grows with each commit, rename, drop and registration.
    pub number: i64,
    /// `None` once the table is dropped.
    pub entry: Option<Entry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub identifier: Identifier,
    pub metadata_file: String,
}

impl Pointer {
    pub(crate) fn next(&self, entry: Option<Entry>) -> Self {
        Self { folder: self.folder.clone(), number: self.number + 1, entry }
    }
}

#[derive(Clone)]
pub struct Swap {
    /// `None` for a folder that has no pointer yet.
    pub from: Option<Pointer>,
    pub to: Pointer,
}

#[async_trait]
pub trait PointerStore: Send + Sync {
    /// The pointer of each name, all as of one moment.
    async fn pointers(&self, catalog: &str, names: &[Identifier]) -> Result<Vec<Option<Pointer>>>;

    /// In whichever catalog, and also if its table is dropped.
    async fn pointer_at(&self, folder: &str) -> Result<Option<Pointer>>;

    /// Makes all the swaps or none, and creates the namespaces that they need. False if a pointer is not as its swap
    /// expects, or a name is taken. After an error the swaps may have been made.
    async fn swap(&self, catalog: &str, swaps: &[Swap]) -> Result<bool>;

    async fn table_names(&self, catalog: &str, namespace: &[String]) -> Result<Vec<String>>;

    /// Those directly in `parent`.
    async fn namespaces(&self, catalog: &str, parent: &[String]) -> Result<Vec<Vec<String>>>;

    /// `None` if there is no such namespace.
    async fn namespace_properties(&self, catalog: &str, namespace: &[String]) -> Result<Option<Properties>>;

    /// Creates the namespace and those above it if they are missing. `None` removes a property.
    async fn change_namespace(
        &self,
        catalog: &str,
        namespace: &[String],
        changes: &[(String, Option<String>)],
    ) -> Result<()>;

    /// False if it holds anything.
    async fn drop_namespace(&self, catalog: &str, namespace: &[String]) -> Result<bool>;
}
