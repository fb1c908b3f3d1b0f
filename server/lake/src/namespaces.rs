//! Creating, listing and dropping namespaces, and moving a table between them.

use lakerun_base::ambient::random_uuid;
use lakerun_base::{Error, Properties, Result, fail, join_name};
use lakerun_model::format::Format;

use crate::detect::format_in;
use crate::lake::{Catalog, Lake};
use crate::{Place, name};

/// An object store has no empty folders, so this file stands for a namespace that has no table yet.
/// It holds the namespace's properties as JSON, or nothing.
const MARKER: &str = ".lakerun-namespace";

#[derive(Clone)]
pub struct Namespace {
    pub catalog: String,
    /// Empty for the catalog itself.
    pub levels: Vec<String>,
}

impl std::fmt::Display for Namespace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&join_name(self.levels.iter().map(String::as_str)))
    }
}

/// `None` removes a property.
pub fn with_changes(mut properties: Properties, changes: &[(String, Option<String>)]) -> Properties {
    for (key, value) in changes {
        match value {
            Some(value) => properties.insert(key.clone(), value.clone()),
            None => properties.remove(key),
        };
    }
    properties
}

impl Lake {
    /// Reads `[catalog.]namespace`. A lone name is that of a namespace, unless `may_be_catalog`.
    pub fn namespace(
        &self,
        parts: &[String],
        default_catalog: Option<&str>,
        may_be_catalog: bool,
    ) -> Result<Namespace> {
        let (catalog, levels) = match parts {
            [first, rest @ ..] if (may_be_catalog || !rest.is_empty()) && self.catalog_named(first).is_ok() => {
                (first.as_str(), rest)
            }
            _ => (default_catalog.unwrap_or(&self.default_name), parts),
        };
        let namespace = Namespace { catalog: catalog.into(), levels: levels.to_vec() };
        if !levels.is_empty() {
            name::split_namespace(&namespace.to_string())?;
        }
        Ok(namespace)
    }

    /// A place that only the grants for all tables of the namespace cover.
    pub fn any_table_in(&self, namespace: &Namespace) -> Result<Place> {
        self.place_in(self.catalog_named(&namespace.catalog)?, namespace.levels.clone(), "*".into())
    }

    pub async fn namespace_exists(&self, namespace: &Namespace) -> Result<bool> {
        let catalog = self.catalog_named(&namespace.catalog)?;
        // The folders inside a table are no namespaces.
        let levels_above = if matches!(catalog, Catalog::Hadoop(_)) { 1..namespace.levels.len() } else { 0..0 };
        for depth in levels_above {
            if !self.has_namespace(catalog, &namespace.levels[..depth]).await? {
                return Ok(false);
            }
        }
        self.has_namespace(catalog, &namespace.levels).await
    }

    /// Those directly in `parent`.
    pub async fn namespaces_in(&self, parent: &Namespace) -> Result<Vec<Namespace>> {
        let mut inner = self.contents(self.catalog_named(&parent.catalog)?, &parent.levels).await?.namespaces;
        inner.sort();
        Ok(inner.into_iter().map(|levels| Namespace { levels, catalog: parent.catalog.clone() }).collect())
    }

    pub async fn create_namespace(&self, namespace: &Namespace) -> Result<()> {
        match self.catalog_named(&namespace.catalog)? {
            Catalog::Rest(_, client) => client.ensure_namespace(&namespace.levels).await,
            Catalog::Ledger(catalog) => catalog.store.change_namespace(&catalog.name, &namespace.levels, &[]).await,
            Catalog::Hadoop(warehouse) => {
                let folder = format!("{warehouse}/{}", namespace.levels.join("/"));
                self.check_vacant(&self.any_table_in(namespace)?).await?;
                self.storage.put(&format!("{folder}/{MARKER}"), vec![]).await
            }
        }
    }

    /// Of a namespace that exists, in a catalog that lakerun keeps.
    pub async fn namespace_properties(&self, namespace: &Namespace) -> Result<Properties> {
        match self.catalog_named(&namespace.catalog)? {
            Catalog::Rest(..) => Ok(Properties::new()),
            Catalog::Ledger(catalog) => {
                Ok(catalog.store.namespace_properties(&catalog.name, &namespace.levels).await?.unwrap_or_default())
            }
            Catalog::Hadoop(warehouse) => {
                let marker = format!("{warehouse}/{}/{MARKER}", namespace.levels.join("/"));
                let content = self.storage.get(&marker).await?.filter(|content| !content.is_empty());
                content.map_or(Ok(Properties::new()), |json| {
                    serde_json::from_slice(&json).map_err(|cause| Error::corrupt(cause).about(marker))
                })
            }
        }
    }

    /// `None` removes a property. In a folder, the later of two changes at one time may undo the other.
    pub async fn change_namespace(&self, namespace: &Namespace, changes: &[(String, Option<String>)]) -> Result<()> {
        match self.catalog_named(&namespace.catalog)? {
            Catalog::Rest(..) => fail!(InvalidRequest, "the properties of a REST catalog's namespace are set there"),
            Catalog::Ledger(catalog) => catalog.store.change_namespace(&catalog.name, &namespace.levels, changes).await,
            Catalog::Hadoop(warehouse) => {
                let folder = format!("{warehouse}/{}", namespace.levels.join("/"));
                let properties = with_changes(self.namespace_properties(namespace).await?, changes);
                let scratch = format!("{folder}/.lakerun-{}.tmp", random_uuid());
                self.storage
                    .replace(&format!("{folder}/{MARKER}"), serde_json::to_vec(&properties)?.into(), &scratch)
                    .await
            }
        }
    }

    /// The place of the table `name` in exactly this namespace.
    pub fn place_of(&self, namespace: &Namespace, name: &str) -> Result<Place> {
        let parts = namespace.levels.iter().map(String::as_str).chain([name]);
        name::split(&join_name(parts))?;
        self.place_in(self.catalog_named(&namespace.catalog)?, namespace.levels.clone(), name.into())
    }

    /// Refuses one that holds anything.
    pub async fn drop_namespace(&self, namespace: &Namespace) -> Result<()> {
        let catalog = self.catalog_named(&namespace.catalog)?;
        let contents = self.contents(catalog, &namespace.levels).await?;
        if !contents.tables.is_empty() || !contents.namespaces.is_empty() {
            fail!(WrongState, "the namespace {namespace} is not empty; drop what it holds first");
        }
        match catalog {
            Catalog::Rest(_, client) => client.drop_namespace(&namespace.levels).await,
            Catalog::Ledger(catalog) if catalog.store.drop_namespace(&catalog.name, &namespace.levels).await? => Ok(()),
            Catalog::Ledger(_) => fail!(WrongState, "the namespace {namespace} is not empty; drop what it holds first"),
            Catalog::Hadoop(warehouse) => {
                let folder = format!("{warehouse}/{}", namespace.levels.join("/"));
                let files = self.storage.entries(&folder).await?.files;
                if files.iter().any(|(name, _)| name != MARKER) || format_in(&self.storage, &folder).await?.is_some() {
                    fail!(WrongState, "the folder of the namespace {namespace} holds files");
                }
                self.storage.delete(vec![format!("{folder}/{MARKER}")], &folder).await
            }
        }
    }

    /// Only a REST or `ledger` catalog can, and only within itself.
    pub async fn rename(&self, from: &Place, to: &Place, format: Format) -> Result<()> {
        match (from, to, format) {
            _ if let Some(((catalog, from), (other, to))) = self.pointer_of(from).zip(self.pointer_of(to))
                && catalog.name == other.name =>
            {
                catalog.rename(&from, &to).await
            }
            (
                Place::Rest { catalog, namespace, name },
                Place::Rest { catalog: other, namespace: new_namespace, name: new_name },
                Format::Iceberg,
            ) if catalog == other => {
                let client = self.rest_client(catalog)?;
                client.ensure_namespace(new_namespace).await?;
                client.rename_table((namespace, name), (new_namespace, new_name)).await
            }
            (Place::Rest { .. }, _, Format::Iceberg) => fail!(InvalidRequest, "a table cannot move to another catalog"),
            _ => fail!(
                UnsupportedTable,
                "only an Iceberg table in a REST or ledger catalog can be renamed; CREATE TABLE ... AS copies its rows"
            ),
        }
    }
}
