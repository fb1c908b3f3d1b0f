//! Dropping a table.

use super::{Catalog, Lake, Place};
use crate::view::check_file_count;
use crate::{Result, fail};

const METADATA_FOLDERS: [&str; 2] = ["metadata", "_delta_log"];

impl Lake {
    /// Returns false if there is no table. A REST catalog forgets it, and deletes its files if asked to `purge`.
    /// A table in a folder has nothing but its files, so they all go.
    pub async fn remove(&self, place: &Place, purge: bool) -> Result<bool> {
        match place {
            Place::Rest { catalog, namespace, name } => match self.catalogs.get(catalog) {
                Some(Catalog::Rest(_, client)) => client.drop_table(namespace, name, purge).await,
                _ => fail!(Unavailable, "this server has no REST catalog named {catalog}"),
            },
            Place::Folder(_) if self.detect(place, None).await?.is_none() => Ok(false),
            Place::Folder(root) => self.empty_folder(root).await.map(|()| true),
        }
    }

    /// Data goes first and the newest metadata last, so that a drop that is cut short can be repeated, and never
    /// brings an older version back.
    async fn empty_folder(&self, root: &str) -> Result<()> {
        let (mut folders, mut data, mut metadata) = (vec![root.to_owned()], Vec::new(), Vec::new());
        while let Some(folder) = folders.pop() {
            let entries = self.storage.entries(&folder).await?;
            let may_be_table = entries.folders.iter().any(|name| METADATA_FOLDERS.contains(&name.as_str()));
            if folder != root && may_be_table && self.format_in(&folder).await?.is_some() {
                fail!(InvalidRequest, "its folder holds another table, at {folder}");
            }
            let is_metadata = METADATA_FOLDERS.iter().any(|name| folder == format!("{root}/{name}"));
            for (name, modified) in entries.files {
                let defines =
                    [".json", ".json.gz"].iter().any(|end| name.ends_with(end)) || name.contains("checkpoint");
                match is_metadata && defines {
                    true => metadata.push((modified, format!("{folder}/{name}"))),
                    false => data.push(format!("{folder}/{name}")),
                }
            }
            folders.extend(entries.folders.iter().map(|name| format!("{folder}/{name}")));
            check_file_count(data.len() + metadata.len() + folders.len())?;
        }
        self.storage.delete(data, root).await?;
        metadata.sort();
        let newest = metadata.pop();
        for files in [metadata, Vec::from_iter(newest)] {
            self.storage.delete(files.into_iter().map(|(_, uri)| uri).collect(), root).await?;
        }
        Ok(())
    }
}
