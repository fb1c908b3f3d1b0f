//! Where a table is when its name does not say.

use lakerun_base::join_name;
use lakerun_ledger::{RunOptions, TableName};
use lakerun_runs::NewRun;

use crate::engine::Engine;

/// The namespace of a table whose name has only one part.
pub const DEFAULT_NAMESPACE: &str = "default";

/// A session's current catalog and namespace.
#[derive(Clone, Default)]
pub struct Scope {
    pub catalog: Option<String>,
    /// Its levels are parted by dots.
    pub schema: Option<String>,
}

impl Scope {
    /// The parts of the name of the scope's own table `table`.
    pub fn name_of(&self, table: &str) -> Vec<String> {
        let namespace = self.schema.as_deref().unwrap_or(DEFAULT_NAMESPACE).split('.');
        self.catalog.as_deref().into_iter().chain(namespace).chain([table]).map(Into::into).collect()
    }
}

impl Engine {
    /// What a run on the table of this name starts from.
    pub fn table_named(&self, scope: &Scope, name: &[String]) -> NewRun {
        let parts = match name {
            [only] if let Some(saved) = self.saved.get(only) => return saved.clone(),
            _ => self.qualified(scope, name),
        };
        NewRun {
            table: TableName::Name(join_name(parts.iter().map(String::as_str))),
            format: None,
            options: RunOptions::default(),
            schema: None,
            lease_seconds: 0,
        }
    }

    /// Fills in what a name leaves out. A saved table's name means the same in every scope.
    pub fn qualified(&self, scope: &Scope, name: &[String]) -> Vec<String> {
        match name {
            [only] if self.saved.contains_key(only) => name.to_vec(),
            [only] => scope.name_of(only),
            [first, _, _, ..] if self.runs.lake().catalog_names().contains(&first.as_str()) => name.to_vec(),
            _ => scope.catalog.iter().chain(name).cloned().collect(),
        }
    }
}
