//! From a table's name or path to its place, and back.

use lakerun_base::error::quoted;
use lakerun_base::{Result, fail, join_name};
use lakerun_storage::{Scheme, Uri};

use crate::detect::has_table_marker;
use crate::lake::{Catalog, Lake};
use crate::{Place, name};

/// How far above a new table we look for another that would hold it.
const ANCESTORS_CHECKED: usize = 3;

impl Lake {
    pub fn locate_path(&self, path: &str) -> Result<Place> {
        self.folder_place(&Uri::parse_given(path)?)
    }

    fn folder_place(&self, uri: &Uri) -> Result<Place> {
        let real = self.storage.fence().check(uri)?;
        if real.scheme == Scheme::File && real.local_path().is_file() {
            fail!(InvalidRequest, "{uri} is a file, and a table is a folder");
        }
        Ok(Place::Folder(real.to_string()))
    }

    /// Reads `[catalog.]namespace.table`, in which the namespace may have several levels.
    pub async fn locate_name(&self, name: &str) -> Result<Place> {
        let mut namespace = name::split(name)?;
        let name = namespace.pop().unwrap_or_default();
        let mut catalog = &self.default;
        if namespace.len() >= 2 {
            // A catalog name from Spark means nothing here, so it is dropped unless it is part of a namespace.
            if let Some(named) = self.catalogs.get(&namespace[0]) {
                catalog = named;
                namespace.remove(0);
            } else if !self.has_namespace(catalog, &namespace[..2]).await? {
                let alias = namespace.remove(0);
                self.check_alias(&alias)?;
            }
        }
        self.place_in(catalog, namespace, name)
    }

    /// A name that is dropped leads to the default catalog, where a typo would replace or delete the wrong table.
    fn check_alias(&self, given: &str) -> Result<()> {
        if given == self.default_name || self.aliases.iter().flatten().any(|alias| alias == given) {
            return Ok(());
        }
        let shown = quoted(given);
        if let Some(known) = self.catalogs.keys().find(|known| name::is_near_miss(given, known)) {
            fail!(
                InvalidRequest,
                "there is no catalog {shown}; did you mean {known}? If it stands for the default, list it in catalog_aliases"
            );
        }
        if self.aliases.is_some() {
            fail!(InvalidRequest, "{shown} is neither a catalog nor in catalog_aliases");
        }
        Ok(())
    }

    pub(crate) fn place_in(&self, catalog: &Catalog, namespace: Vec<String>, name: String) -> Result<Place> {
        match catalog {
            Catalog::Hadoop(warehouse) => {
                self.folder_place(&Uri::parse(&format!("{warehouse}/{}/{name}", namespace.join("/")))?)
            }
            Catalog::Ledger(catalog) => Ok(Place::Rest { catalog: catalog.name.clone(), namespace, name }),
            Catalog::Rest(catalog, _) => Ok(Place::Rest { catalog: catalog.clone(), namespace, name }),
        }
    }

    /// Every name that means this place: one for each catalog that holds it, and one more for the default.
    pub fn names_of(&self, place: &Place) -> Vec<String> {
        let mut names = Vec::new();
        for (catalog_name, catalog) in &self.catalogs {
            if let Some(parts) = name_in(catalog, place) {
                names.push(join_name([catalog_name].into_iter().chain(&parts).map(String::as_str)));
            }
        }
        if let Some(parts) = name_in(&self.default, place) {
            let starts_like_a_catalog = parts.len() > 2 && self.catalogs.contains_key(&parts[0]);
            if !starts_like_a_catalog {
                names.push(join_name(parts.iter().map(String::as_str)));
            }
        }
        names
    }

    pub(crate) async fn has_namespace(&self, catalog: &Catalog, namespace: &[String]) -> Result<bool> {
        match catalog {
            Catalog::Rest(_, client) => client.has_namespace(namespace).await,
            Catalog::Ledger(catalog) => {
                Ok(catalog.store.namespace_properties(&catalog.name, namespace).await?.is_some())
            }
            Catalog::Hadoop(warehouse) => {
                let folder = format!("{warehouse}/{}", namespace.join("/"));
                Ok(self.storage.has_folder(&folder).await? && !has_table_marker(&self.storage, &folder).await?)
            }
        }
    }

    /// Refuses a new table inside another's folder, whose clean-up would delete it, or at a warehouse's root.
    pub async fn check_vacant(&self, place: &Place) -> Result<()> {
        let Place::Folder(uri) = place else { return Ok(()) };
        let key = place.key();
        let is_this_folder = |warehouse: &Uri| warehouse.resolved().is_ok_and(|warehouse| warehouse.key() == key);
        if self.catalogs.values().chain([&self.default]).filter_map(Catalog::warehouse).any(is_this_folder) {
            fail!(PathNotAllowed, "{uri} is a warehouse, and a table needs a folder under it");
        }
        let ancestors = std::iter::successors(Some(uri.as_str()), |uri| Some(uri.rsplit_once('/')?.0));
        for folder in ancestors.skip(1).take(ANCESTORS_CHECKED).take_while(|folder| !folder.ends_with('/')) {
            // Credentials need not reach above the table.
            if has_table_marker(&self.storage, folder).await.unwrap_or(false) {
                fail!(InvalidRequest, "{uri} is inside the table at {folder}");
            }
        }
        Ok(())
    }
}

/// The namespace's levels and then the table's name, if `catalog` holds `place`.
fn name_in(catalog: &Catalog, place: &Place) -> Option<Vec<String>> {
    let parts: Vec<String> = match (catalog, place) {
        (Catalog::Rest(own, _), Place::Rest { catalog, namespace, name }) if own == catalog => {
            namespace.iter().chain([name]).cloned().collect()
        }
        (Catalog::Ledger(own), Place::Rest { catalog, namespace, name }) if own.name == *catalog => {
            namespace.iter().chain([name]).cloned().collect()
        }
        (Catalog::Hadoop(warehouse), Place::Folder(uri)) => {
            let warehouse = warehouse.resolved().ok()?;
            let uri = Uri::parse(uri).ok().filter(|uri| warehouse.contains(uri))?;
            let relative = uri.path.get(warehouse.path.len()..)?;
            relative.trim_start_matches('/').split('/').map(Into::into).collect()
        }
        _ => return None,
    };
    (parts.len() >= 2).then_some(parts)
}
