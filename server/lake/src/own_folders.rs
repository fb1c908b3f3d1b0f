//! The folders in which a catalog's client may name a table's files.

use std::collections::HashMap;

use async_trait::async_trait;
use lakerun_base::Result;
use lakerun_iceberg::client::FileCheck;
use lakerun_model::layout::Layout;
use lakerun_storage::{Storage, Uri};
use parking_lot::Mutex;

use crate::Lake;
use crate::detect::format_in;

/// A table's location and the folders that its properties name, without any other table that lies in them.
pub struct OwnFolders {
    storage: Storage,
    location: Uri,
    elsewhere: Vec<Uri>,
    /// Whether a folder is a table, for those that have been looked at.
    is_table: Mutex<HashMap<String, bool>>,
}

impl Lake {
    pub fn own_folders(&self, table: &Layout) -> Result<OwnFolders> {
        let real = |folder: &str| Uri::parse(folder)?.resolved();
        Ok(OwnFolders {
            storage: self.storage.clone(),
            location: real(&table.location)?,
            elsewhere: table.outside_folders().into_iter().map(real).collect::<Result<_>>()?,
            is_table: Mutex::default(),
        })
    }
}

impl OwnFolders {
    /// The folders from the table's own down to a file, which must not be tables. `None` if the file is in none of its own.
    fn way_to(&self, uri: &str) -> Option<Vec<String>> {
        let file = Uri::parse(uri).and_then(|uri| uri.resolved()).ok()?;
        let root = [&self.location].into_iter().chain(&self.elsewhere).find(|root| root.contains(&file))?;
        let (steps, _) = file.path.get(root.path.len()..)?.rsplit_once('/')?;
        let mut folder = root.to_string();
        let mut way = Vec::from_iter((root.key() != self.location.key()).then(|| folder.clone()));
        for (depth, step) in steps.split('/').filter(|step| !step.is_empty()).enumerate() {
            folder = format!("{folder}/{step}");
            // A table may have thousands of partitions, and no name leads into one.
            if depth == 0 || !step.contains('=') {
                way.push(folder.clone());
            }
        }
        Some(way)
    }

    async fn holds(&self, uri: &str) -> Result<bool> {
        let Some(way) = self.way_to(uri) else { return Ok(false) };
        for folder in way {
            let known = self.is_table.lock().get(&folder).copied();
            let is_table = match known {
                Some(is_table) => is_table,
                None => format_in(&self.storage, &folder).await?.is_some(),
            };
            self.is_table.lock().insert(folder, is_table);
            if is_table {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[async_trait]
impl FileCheck for OwnFolders {
    async fn foreign(&self, uris: Vec<String>) -> Result<Vec<String>> {
        let mut foreign = Vec::new();
        for uri in uris {
            if !self.holds(&uri).await? {
                foreign.push(uri);
            }
        }
        Ok(foreign)
    }
}
