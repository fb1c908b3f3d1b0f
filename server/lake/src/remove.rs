//! Dropping a table.

use lakerun_base::progress::Progress;
use lakerun_base::{Reason, Result, error, fail};
use lakerun_iceberg::pointer::{Identifier, PointerCatalog, is_receipt};
use lakerun_model::history::Base;
use lakerun_model::table::State;
use lakerun_model::versions::ReferencedFiles;
use lakerun_model::view::check_file_count;
use lakerun_rest::Purge;
use lakerun_storage::Storage;
use serde::{Deserialize, Serialize};

use crate::detect::{format_in, is_metadata_folder};
use crate::{Lake, Place};

/// A drop that has been decided on. Stored in the ledger.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableDrop {
    pub place: Place,
    /// Another table at the same place is left alone, and so is this one once it has a later version.
    /// `None` for a catalog's table that we cannot read.
    base: Option<Base>,
    purge: bool,
    /// By the store's clock. A file that was written later is not this table's.
    newest_file_ms: i64,
    /// Of a table in a `ledger` catalog, whose pointer is gone before its files are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    folder: Option<String>,
}

/// Whether a table that fails to load in this way will never load.
fn is_unreadable(error: &lakerun_base::Error) -> bool {
    matches!(error.reason, Reason::UnsupportedTable | Reason::UnsupportedType | Reason::CorruptTable)
}

impl TableDrop {
    /// A drop of a table that has failed to load with `error`. Only a catalog can drop such a table, and only if the
    /// error is a lasting one.
    pub fn of_unreadable(place: &Place, purge: bool, error: &lakerun_base::Error) -> Option<Self> {
        let may_drop = matches!(place, Place::Rest { .. }) && is_unreadable(error);
        may_drop.then(|| Self { place: place.clone(), base: None, purge, newest_file_ms: 0, folder: None })
    }

    /// How the drop ends if `table`, which is now at its place, is not the one that it was decided for.
    fn outdated_by(&self, table: &dyn State) -> Result<Option<Dropped>> {
        let uuid = &table.layout().uuid;
        let Some(base) = self.base.as_ref().filter(|base| base.uuid == *uuid) else { return Ok(Some(Dropped::Yes)) };
        let refusal = || Dropped::Refused(error!(Conflict, "another writer has committed to it since the drop began"));
        Ok(table.is_after(base)?.then(refusal))
    }
}

/// How a drop ended.
#[must_use]
pub enum Dropped {
    Yes,
    /// The drop is given up, and no request of it can still take effect.
    Refused(lakerun_base::Error),
}

/// Ordered by age, and then by name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ListedFile {
    modified_ms: i64,
    uri: String,
}

/// The files under a table's folder.
#[derive(Default)]
struct Tree {
    /// The files that define versions. A table that is made here later will use the same names.
    log: Vec<ListedFile>,
    /// All other files.
    data: Vec<ListedFile>,
    /// The subfolders that have a metadata folder of their own.
    possible_tables: Vec<String>,
}

async fn list_tree(storage: &Storage, root: &str) -> Result<Tree> {
    let mut folders = vec![root.to_owned()];
    let mut tree = Tree::default();
    while let Some(folder) = folders.pop() {
        let entries = storage.entries(&folder).await?;
        if folder != root && entries.folders.iter().any(|name| is_metadata_folder(name)) {
            tree.possible_tables.push(folder.clone());
        }
        let is_metadata =
            folder.rsplit_once('/').is_some_and(|(parent, name)| parent == root && is_metadata_folder(name));
        for (name, modified_ms) in entries.files {
            let file = ListedFile { modified_ms, uri: format!("{folder}/{name}") };
            if is_metadata && defines_a_version(&name) {
                tree.log.push(file);
            } else {
                tree.data.push(file);
            }
        }
        folders.extend(entries.folders.iter().map(|name| format!("{folder}/{name}")));
        check_file_count(tree.data.len() + tree.log.len() + folders.len())?;
    }
    Ok(tree)
}

/// For the name of a file in a metadata folder.
fn defines_a_version(name: &str) -> bool {
    name.ends_with(".json") || name.ends_with(".json.gz") || name.contains("checkpoint")
}

/// The URIs of the files that were written at `newest_ms` or before.
fn oldest_first(mut files: Vec<ListedFile>, newest_ms: i64) -> Vec<String> {
    files.retain(|file| file.modified_ms <= newest_ms);
    files.sort();
    files.into_iter().map(|file| file.uri).collect()
}

/// Those of `files` that no version of the table names. For a damaged table, that is all of them.
async fn unreferenced(table: &dyn State, files: Vec<ListedFile>) -> Result<Vec<String>> {
    let needed = match table.needed(&Progress::default()).await {
        Err(error) if error.reason != Reason::Unavailable => ReferencedFiles::default(),
        needed => needed?,
    };
    Ok(files.into_iter().map(|file| file.uri).filter(|uri| !needed.has(uri)).collect())
}

impl Lake {
    /// Changes nothing. Also returns the files that would go with the table, and that it does not name.
    ///
    /// A REST catalog forgets a table, and deletes its files if asked to `purge`. A table in a folder has nothing but its
    /// files, so they all go.
    pub async fn plan_drop(&self, place: &Place, table: &dyn State, purge: bool) -> Result<(TableDrop, Vec<String>)> {
        let layout = table.layout();
        self.check_catalog_drops(place, purge).await?;
        let tree = match place {
            Place::Folder(root) => self.list_own_tree(root).await?,
            Place::Rest { .. } if purge && self.pointer_of(place).is_some() => {
                table.check_folder_is_own().await?;
                self.list_own_tree(&layout.location).await?
            }
            // Some catalogs purge by emptying the folder. Our credentials need not reach it.
            Place::Rest { .. } if purge => {
                let storage = self.table(place, layout.format)?.storage(layout).await;
                let listed = match storage {
                    Ok(storage) => list_tree(&storage, &layout.location).await,
                    Err(error) => Err(error),
                };
                match listed {
                    Err(error) if error.reason != Reason::Unavailable => Tree::default(),
                    tree => tree?,
                }
            }
            Place::Rest { .. } => Tree::default(),
        };
        let newest_file_ms = tree.data.iter().chain(&tree.log).map(|file| file.modified_ms).max().unwrap_or(0);
        let unreferenced = if tree.data.is_empty() { vec![] } else { unreferenced(table, tree.data).await? };
        let folder = self.pointer_of(place).map(|_| layout.location.clone());
        Ok((TableDrop { place: place.clone(), base: Some(table.base()), purge, newest_file_ms, folder }, unreferenced))
    }

    /// Refuses a drop that the table's catalog, if it has one, would not do as asked.
    pub async fn check_catalog_drops(&self, place: &Place, purge: bool) -> Result<()> {
        let Place::Rest { catalog, namespace, name } = place else { return Ok(()) };
        // A ledger catalog drops any table.
        if self.pointer_of(place).is_some() {
            return Ok(());
        }
        let client = self.rest_client(catalog)?;
        if client.is_unity() && client.delta_table(namespace, name).await?.is_some() {
            fail!(CatalogManaged, "a Delta table of a Unity catalog can only be dropped there");
        }
        client.service().check_drop(purge)
    }

    /// Whether a table at this place can only be dropped together with its files.
    pub fn must_purge(&self, place: &Place) -> bool {
        let Place::Rest { catalog, .. } = place else { return true };
        self.rest_client(catalog).is_ok_and(|client| client.service().purge == Purge::Always)
    }

    /// Refuses a folder that has another table inside it.
    pub async fn check_holds_no_table(&self, root: &str) -> Result<()> {
        self.list_own_tree(root).await.map(drop)
    }

    async fn list_own_tree(&self, root: &str) -> Result<Tree> {
        let tree = list_tree(&self.storage, root).await?;
        for folder in &tree.possible_tables {
            if format_in(&self.storage, folder).await?.is_some() {
                fail!(InvalidRequest, "its folder holds another table, at {folder}");
            }
        }
        Ok(tree)
    }

    /// Does a drop, or what is left of one. After an error, some of it may be done.
    pub async fn finish_drop(&self, planned: &TableDrop) -> Result<Dropped> {
        match &planned.place {
            place if let Some((catalog, identifier)) = self.pointer_of(place) => {
                self.drop_pointer(catalog, &identifier, planned).await
            }
            Place::Rest { catalog, namespace, name } => {
                let client = self.rest_client(catalog)?;
                if let Some(ended) = self.ended_in_catalog(planned).await? {
                    return Ok(ended);
                }
                match client.drop_table(namespace, name, planned.purge).await {
                    Ok(_) => Ok(Dropped::Yes),
                    // A gateway may refuse a request that it has passed on.
                    Err(_) if matches!(self.ended_in_catalog(planned).await, Ok(Some(Dropped::Yes))) => {
                        Ok(Dropped::Yes)
                    }
                    Err(error) if error.reason == Reason::Unavailable => Err(error),
                    Err(error) => Ok(Dropped::Refused(error)),
                }
            }
            Place::Folder(root) => self.empty_folder(root, planned).await,
        }
    }

    async fn drop_pointer(&self, catalog: &PointerCatalog, name: &Identifier, planned: &TableDrop) -> Result<Dropped> {
        let mut folder = planned.folder.clone();
        // The pointer is read before the table, so it is removed only as the table was judged.
        while let Some(pointer) = catalog.pointer(name).await? {
            match self.ended_in_catalog(planned).await? {
                Some(Dropped::Yes) => break,
                Some(refused) => return Ok(refused),
                None if catalog.remove(&pointer).await? => folder = Some(pointer.folder),
                None => {}
            }
        }
        let Some(folder) = folder else { return Ok(Dropped::Yes) };
        let Some(dropped) = catalog.store.pointer_at(&folder).await?.filter(|it| it.entry.is_none()) else {
            return Ok(Dropped::Yes);
        };
        catalog.write_receipt(&dropped).await?;
        // The folder of a table that cannot be read has not been searched for other tables' files.
        if planned.purge && planned.folder.is_some() {
            let Tree { mut data, log, .. } = self.list_own_tree(&folder).await?;
            // The receipt stays, to tell a ledger that goes back of the drop.
            data.retain(|file| !is_receipt(&file.uri));
            for files in [data, log] {
                self.storage.delete(oldest_first(files, i64::MAX), &folder).await?;
            }
        }
        Ok(Dropped::Yes)
    }

    /// `None` while the catalog has the table that the drop was decided for.
    async fn ended_in_catalog(&self, planned: &TableDrop) -> Result<Option<Dropped>> {
        match self.detect(&planned.place, None).await {
            Ok(Some(table)) => planned.outdated_by(&*table),
            Ok(None) => Ok(Some(Dropped::Yes)),
            Err(error) if planned.base.is_none() && is_unreadable(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Data goes first and the newest metadata last, so that a drop that is cut short never brings an older version back.
    async fn empty_folder(&self, root: &str, planned: &TableDrop) -> Result<Dropped> {
        // The table is read after the listing, so a listed file of another table is noticed.
        let tree = self.list_own_tree(root).await?;
        let newest_log_ms = match self.detect(&planned.place, None).await {
            Ok(table) => {
                if let Some(table) = table
                    && let Some(ended) = planned.outdated_by(&*table)?
                {
                    return Ok(ended);
                }
                // No other table's log is here, and the last commit's checkpoint may have come after the plan.
                i64::MAX
            }
            Err(error) if matches!(error.reason, Reason::Unavailable | Reason::AccessDenied) => return Err(error),
            // A table that is half deleted need not load.
            Err(_) => planned.newest_file_ms,
        };
        let mut data = oldest_first(tree.data, planned.newest_file_ms);
        let mut log = oldest_first(tree.log, newest_log_ms);
        let last = Vec::from_iter(log.pop());
        // One file shows whether the store lets us delete at all.
        let first = Vec::from_iter(data.pop());
        match self.storage.delete(first, root).await {
            Err(error) if error.reason == Reason::AccessDenied => return Ok(Dropped::Refused(error)),
            deleted => deleted?,
        }
        for files in [data, log, last] {
            self.storage.delete(files, root).await?;
        }
        Ok(Dropped::Yes)
    }
}
