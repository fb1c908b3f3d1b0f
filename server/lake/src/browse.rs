//! What the catalogs hold.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt};
use lakerun_base::{Reason, Result, fail, join_name};
use lakerun_model::format::Format;
use lakerun_storage::{CONCURRENT_REQUESTS, Uri};

use crate::detect::format_in;
use crate::lake::{Catalog, Lake};
use crate::{Namespace, Place};

/// Tables and namespaces in one listing.
const MAX_LISTED: usize = 100_000;
const MAX_NAMESPACE_DEPTH: usize = 4;

/// A table that a catalog lists.
pub struct Listed {
    pub catalog: String,
    pub namespace: Vec<String>,
    pub name: String,
    /// What to call it in a request.
    pub full_name: String,
    pub place: Place,
    pub format: Format,
}

/// What is directly in a namespace.
#[derive(Default)]
pub(crate) struct Contents {
    pub tables: Vec<(String, Format)>,
    /// Each with all its levels.
    pub namespaces: Vec<Vec<String>>,
}

impl Lake {
    /// The default comes first.
    pub fn catalog_names(&self) -> Vec<&str> {
        let others = self.catalogs.keys().map(String::as_str).filter(|name| *name != self.default_name);
        [self.default_name.as_str()].into_iter().chain(others).collect()
    }

    pub(crate) fn catalog_named(&self, catalog_name: &str) -> Result<&Catalog> {
        let catalog = match self.catalogs.get(catalog_name) {
            _ if catalog_name == self.default_name => &self.default,
            Some(catalog) => catalog,
            None => {
                let known = self.catalog_names();
                fail!(InvalidRequest, "there is no catalog {catalog_name:?}; the catalogs are {known:?}");
            }
        };
        Ok(catalog)
    }

    /// Whether lakerun itself keeps this catalog, and so can serve it to other engines.
    pub fn keeps(&self, catalog_name: &str) -> bool {
        self.catalog_named(catalog_name).is_ok_and(|catalog| catalog.warehouse().is_some())
    }

    /// The names of the Iceberg tables directly in a namespace, sorted.
    pub async fn iceberg_tables_in(&self, namespace: &Namespace) -> Result<Vec<String>> {
        let tables = self.contents(self.catalog_named(&namespace.catalog)?, &namespace.levels).await?.tables;
        let mut names: Vec<_> =
            tables.into_iter().filter(|(_, format)| *format == Format::Iceberg).map(|(name, _)| name).collect();
        names.sort();
        Ok(names)
    }

    /// The tables in `namespace` and under it, sorted. An empty namespace is the whole catalog.
    pub async fn tables_in(&self, catalog_name: &str, namespace: Vec<String>) -> Result<Vec<Listed>> {
        let catalog = self.catalog_named(catalog_name)?;
        let mut listed = Vec::new();
        let mut waiting = vec![namespace];
        let mut count = 0;
        while !waiting.is_empty() {
            let level = std::mem::take(&mut waiting);
            let visit = |namespace: Vec<String>| async move {
                match self.contents(catalog, &namespace).await {
                    // The credentials need not reach every namespace.
                    Err(error) if error.reason == Reason::AccessDenied && !namespace.is_empty() => {
                        Ok((namespace, Contents::default()))
                    }
                    contents => contents.map(|contents| (namespace, contents)),
                }
            };
            let mut visits = futures::stream::iter(level).map(visit).buffered(CONCURRENT_REQUESTS);
            while let Some((namespace, contents)) = visits.try_next().await? {
                count += contents.tables.len() + contents.namespaces.len();
                if count > MAX_LISTED {
                    fail!(LimitExceeded, "catalog {catalog_name} lists more than {MAX_LISTED} tables and namespaces");
                }
                waiting.extend(contents.namespaces.into_iter().filter(|levels| levels.len() <= MAX_NAMESPACE_DEPTH));
                for (name, format) in contents.tables {
                    let Ok(place) = self.place_in(catalog, namespace.clone(), name.clone()) else { continue };
                    listed.push(Listed {
                        catalog: catalog_name.into(),
                        namespace: namespace.clone(),
                        full_name: self.full_name(catalog_name, &namespace, &name),
                        name,
                        place,
                        format,
                    });
                }
            }
        }
        listed.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        Ok(listed)
    }

    /// Leaves the default catalog's name out, unless the namespace would then be read as a catalog's name.
    fn full_name(&self, catalog_name: &str, namespace: &[String], table: &str) -> String {
        let omits_catalog =
            catalog_name == self.default_name && (namespace.len() == 1 || !self.catalogs.contains_key(&namespace[0]));
        let catalog = (!omits_catalog).then_some(catalog_name);
        join_name(catalog.into_iter().chain(namespace.iter().map(String::as_str)).chain([table]))
    }

    /// A catalog has no tables outside its namespaces.
    pub(crate) async fn contents(&self, catalog: &Catalog, namespace: &[String]) -> Result<Contents> {
        match catalog {
            Catalog::Hadoop(warehouse) => self.folder_contents(warehouse, namespace).await,
            Catalog::Ledger(catalog) => {
                let names = catalog.store.table_names(&catalog.name, namespace).await?;
                let tables = names.into_iter().map(|name| (name, Format::Iceberg)).collect();
                Ok(Contents { tables, namespaces: catalog.store.namespaces(&catalog.name, namespace).await? })
            }
            Catalog::Rest(_, client) => {
                let names = if namespace.is_empty() { vec![] } else { client.tables(namespace).await? };
                let iceberg = names.into_iter().map(|name| (name, Format::Iceberg));
                let delta = client.delta_tables(namespace).await?.into_iter().map(|name| (name, Format::Delta));
                // A table that is listed as both is a Delta table with a copy of its metadata.
                let tables = iceberg.chain(delta).collect::<BTreeMap<_, _>>().into_iter().collect();
                Ok(Contents { tables, namespaces: client.namespaces(namespace).await? })
            }
        }
    }

    /// Each subfolder is a table if it looks like one, and otherwise a namespace.
    async fn folder_contents(&self, warehouse: &Uri, namespace: &[String]) -> Result<Contents> {
        let folder = [&[warehouse.to_string()], namespace].concat().join("/");
        let mut names = self.storage.entries(&folder).await?.folders;
        names.retain(|name| !name.starts_with('.'));
        let with_format = |name: String| async {
            let subfolder = format!("{folder}/{name}");
            let format = if namespace.is_empty() { None } else { format_in(&self.storage, &subfolder).await? };
            Ok::<_, lakerun_base::Error>((name, format))
        };
        let detections = futures::stream::iter(names).map(with_format);
        let found: Vec<_> = detections.buffered(CONCURRENT_REQUESTS).try_collect().await?;
        let mut contents = Contents::default();
        for (name, format) in found {
            match format {
                Some(format) => contents.tables.push((name, format)),
                None => contents.namespaces.push([namespace, &[name]].concat()),
            }
        }
        Ok(contents)
    }
}
