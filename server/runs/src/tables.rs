//! Tables by the names that callers give, and only within their grants.

use std::sync::Arc;

use lakerun_base::{Result, error};
use lakerun_lake::{Lake, Listed, Moment, Namespace, Place};
use lakerun_ledger::TableName;
use lakerun_model::format::Format;
use lakerun_model::view::{At, View};

use crate::access::{Caller, Grant, SEE};

pub struct Tables {
    lake: Lake,
}

impl Tables {
    pub(crate) fn new(lake: Lake) -> Self {
        Self { lake }
    }

    pub(crate) fn lake(&self) -> &Lake {
        &self.lake
    }

    pub async fn locate(&self, table: &TableName) -> Result<Place> {
        match table {
            TableName::Name(name) => self.lake.locate_name(name).await,
            TableName::Path(path) => self.lake.locate_path(path),
        }
    }

    pub async fn view(
        &self,
        caller: &Caller,
        table: &TableName,
        format: Option<Format>,
        at: &At,
    ) -> Result<Arc<dyn View>> {
        self.view_in(&Moment::default(), caller, table, format, at).await
    }

    /// A table that `moment` has is seen as it was then.
    pub async fn view_in(
        &self,
        moment: &Moment,
        caller: &Caller,
        table: &TableName,
        format: Option<Format>,
        at: &At,
    ) -> Result<Arc<dyn View>> {
        let found = async {
            let place = self.locate(table).await?;
            caller.check(&[Grant::Read], &place, &self.lake, "it")?;
            self.lake
                .view_in(moment, &place, format, at)
                .await?
                .ok_or_else(|| error!(TableNotFound, "it does not exist"))
        };
        found.await.map_err(|error| error.about_table(table.as_str()))
    }

    /// Whether the caller has a grant on all tables that the namespace could hold.
    pub fn sees_all_of(&self, caller: &Caller, namespace: &Namespace) -> bool {
        self.lake.any_table_in(namespace).is_ok_and(|place| caller.has(SEE, &place, &self.lake))
    }

    /// Whether the caller may know of the namespace.
    pub async fn sees(&self, caller: &Caller, namespace: &Namespace) -> Result<bool> {
        Ok(self.sees_all_of(caller, namespace)
            || !self.list(caller, &namespace.catalog, namespace.levels.clone()).await?.is_empty())
    }

    /// The tables of a catalog, in `namespace` and under it, on which the caller has any grant.
    pub async fn list(&self, caller: &Caller, catalog: &str, namespace: Vec<String>) -> Result<Vec<Listed>> {
        let mut tables = self.lake.tables_in(catalog, namespace).await?;
        tables.retain(|table| caller.has(SEE, &table.place, &self.lake));
        Ok(tables)
    }
}
