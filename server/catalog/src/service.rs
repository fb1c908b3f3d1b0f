//! What all calls of a catalog's client share.

use std::sync::Arc;

use lakerun_base::cache::Cache;
use lakerun_base::error::quoted;
use lakerun_base::{Error, Result, join_name};
use lakerun_lake::{Lake, Namespace, Place, split_namespace};
use lakerun_maintenance::Maintenance;
use lakerun_runs::{Caller, Grant, Runs};

/// The cases that the protocol tells apart, and that no reason does.
#[derive(Debug)]
pub enum Refusal {
    NoSuchCatalog(String),
    NoSuchNamespace(String),
    NamespaceNotEmpty(String),
    Unsupported(String),
    Other(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub type Outcome<T> = std::result::Result<T, Refusal>;

#[derive(Clone)]
pub struct TableId {
    pub namespace: Namespace,
    pub name: String,
}

impl TableId {
    pub(crate) fn full_name(&self) -> String {
        let Namespace { catalog, levels } = &self.namespace;
        join_name([catalog].into_iter().chain(levels).chain([&self.name]).map(String::as_str))
    }

    pub(crate) fn about(&self) -> impl Fn(Error) -> Error {
        |error| error.about_table(&self.full_name())
    }
}

/// Clones are the same service.
#[derive(Clone)]
pub struct Catalogs {
    pub(crate) runs: Arc<Runs>,
    pub(crate) maintenance: Maintenance,
    /// When this server last told the ledger of a client, by table.
    pub(crate) visits: Cache,
}

impl Catalogs {
    pub fn new(runs: Arc<Runs>) -> Self {
        Self { maintenance: Maintenance::new(runs.clone()), visits: runs.lake().new_cache(), runs }
    }

    pub(crate) fn lake(&self) -> &Lake {
        self.runs.lake()
    }

    /// The catalog that a client's `warehouse` selects. With none, that is the default.
    pub fn named(&self, warehouse: Option<&str>) -> Outcome<String> {
        let mut names = self.lake().catalog_names();
        let name = warehouse.unwrap_or(names[0]);
        if self.lake().keeps(name) {
            return Ok(name.into());
        }
        names.retain(|name| self.lake().keeps(name));
        Err(Refusal::NoSuchCatalog(format!(
            "{} is none of the catalogs that this server keeps: {names:?}",
            quoted(name)
        )))
    }

    pub fn is_ledger(&self, catalog: &str) -> bool {
        self.lake()
            .pointer_of(&Place::Rest { catalog: catalog.into(), namespace: vec![], name: String::new() })
            .is_some()
    }

    /// No `levels` are the catalog itself.
    pub fn namespace(&self, catalog: &str, levels: Vec<String>) -> Outcome<Namespace> {
        let namespace = Namespace { catalog: self.named(Some(catalog))?, levels };
        if !namespace.levels.is_empty() {
            split_namespace(&namespace.to_string())?;
        }
        Ok(namespace)
    }

    /// The table's place, if the caller has every one of `grants` on it.
    pub(crate) fn place(&self, caller: &Caller, table: &TableId, grants: &[Grant]) -> Result<Place> {
        let place = self.lake().place_of(&table.namespace, &table.name)?;
        grants
            .iter()
            .try_for_each(|grant| caller.check(&[*grant], &place, self.lake(), "it"))
            .map_err(table.about())?;
        Ok(place)
    }

    pub(crate) async fn check_exists(&self, namespace: &Namespace) -> Outcome<()> {
        if namespace.levels.is_empty() || self.lake().namespace_exists(namespace).await? {
            Ok(())
        } else {
            Err(no_such(namespace))
        }
    }
}

pub(crate) fn no_such(namespace: &Namespace) -> Refusal {
    Refusal::NoSuchNamespace(format!("the namespace {} does not exist", quoted(&namespace.to_string())))
}
