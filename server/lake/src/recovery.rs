//! Finds the tables of a `ledger` catalog again in its warehouse, after the ledger has gone back or is lost.

use futures::{StreamExt, TryStreamExt};
use lakerun_base::{Error, Reason, Result, fail, join_name};
use lakerun_iceberg::pointer::PointerCatalog;
use lakerun_storage::CONCURRENT_REQUESTS;

use crate::lake::{Catalog, Lake};

const MAX_FOLDERS: usize = 1_000_000;

#[derive(Default)]
pub struct Recovered {
    /// The full names of the tables that the ledger lacked, or had at an earlier version.
    pub tables: Vec<String>,
    pub warnings: Vec<String>,
}

/// Every table's folder ends with its UUID.
fn is_table_folder(name: &str) -> bool {
    let uuid = name.len().checked_sub(36).and_then(|start| name.get(start..));
    uuid.is_some_and(|uuid| uuid::Uuid::try_parse(uuid).is_ok())
}

async fn recover(catalog: &PointerCatalog, folder: String, dry_run: bool) -> Result<Recovered> {
    let mut found = Recovered::default();
    match catalog.recover(&folder, dry_run).await {
        Ok(entry) => found.tables.extend(entry.map(|entry| {
            let identifier = entry.identifier;
            join_name(
                [&catalog.name].into_iter().chain(&identifier.namespace).chain([&identifier.name]).map(String::as_str),
            )
        })),
        Err(error) if error.reason == Reason::Unavailable => return Err(error),
        Err(error) => found.warnings.push(error.to_string()),
    }
    let unconfirmed = catalog.unconfirmed_files(&folder).await?.into_iter();
    found
        .warnings
        .extend(unconfirmed.map(|uri| format!("{uri} is of a commit that was never confirmed, and is left out")));
    Ok(found)
}

impl Lake {
    /// A namespace may end with a UUID too.
    async fn with_is_table(&self, folder: String) -> Result<(String, bool)> {
        let is_table = is_table_folder(&folder) && self.storage.has_folder(&format!("{folder}/metadata")).await?;
        Ok((folder, is_table))
    }

    /// It deletes nothing, and takes no pointer back.
    pub async fn recover_catalog(&self, catalog_name: &str, dry_run: bool) -> Result<Recovered> {
        let Catalog::Ledger(catalog) = self.catalog_named(catalog_name)? else {
            fail!(InvalidRequest, "catalog {catalog_name} is not of type ledger, so it has nothing to register");
        };
        let mut waiting = vec![catalog.warehouse.resolved()?.to_string()];
        let mut tables = Vec::new();
        while let Some(folder) = waiting.pop() {
            let names = self.storage.entries(&folder).await?.folders;
            let looks: Vec<_> = names.iter().map(|name| self.with_is_table(format!("{folder}/{name}"))).collect();
            let sorted: Vec<_> = futures::stream::iter(looks).buffered(CONCURRENT_REQUESTS).try_collect().await?;
            for (inner, is_table) in sorted {
                if is_table { tables.push(inner) } else { waiting.push(inner) }
            }
            if tables.len() + waiting.len() > MAX_FOLDERS {
                fail!(LimitExceeded, "the warehouse has more than {MAX_FOLDERS} folders");
            }
        }
        let visits = futures::stream::iter(tables).map(|folder| recover(catalog, folder, dry_run));
        let add = |mut all: Recovered, one: Recovered| {
            all.tables.extend(one.tables);
            all.warnings.extend(one.warnings);
            std::future::ready(Ok::<_, Error>(all))
        };
        let mut all = visits.buffered(CONCURRENT_REQUESTS).try_fold(Recovered::default(), add).await?;
        all.tables.sort();
        Ok(all)
    }
}
