//! Finds the files that a client's metadata names, and has each judged before it is read.

use std::collections::HashSet;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use lakerun_base::progress::Progress;
use lakerun_base::{Reason, Result};
use lakerun_iceberg_metadata::manifest::file::Spec;
use lakerun_iceberg_metadata::manifest::list::{self, Manifest};
use lakerun_iceberg_metadata::metadata::{Metadata, Snapshot};
use lakerun_storage::{CONCURRENT_REQUESTS, Storage};

use crate::catalog::Head;
use crate::reachable::{FileWalk, OnMissing};

#[async_trait]
pub trait FileCheck: Sync {
    /// Those of `uris` that the table may not newly name.
    async fn foreign(&self, uris: Vec<String>) -> Result<Vec<String>>;
}

struct Confinement<'a> {
    storage: &'a Storage,
    base: Option<&'a Metadata>,
    check: &'a dyn FileCheck,
}

impl Confinement<'_> {
    /// A file that the table names already may be anywhere. Only for such a one are the table's old manifests read.
    async fn admit(&self, uris: Vec<String>) -> Result<()> {
        let mut foreign: HashSet<_> = self.check.foreign(uris).await?.into_iter().collect();
        if let Some(base) = self.base {
            let walk = FileWalk {
                storage: self.storage,
                metadata: base,
                progress: &Progress::default(),
                on_missing: OnMissing::Skip,
            };
            let (current, others): (Vec<&Snapshot>, _) = base
                .snapshots()
                .iter()
                .map(|it| &**it)
                .partition(|it| base.references().any(|(_, reference)| reference.snapshot_id == it.id));
            for snapshots in [current, others] {
                if foreign.is_empty() {
                    break;
                }
                let manifests = walk.manifests(&snapshots).await?;
                for manifest in &manifests {
                    foreign.remove(&manifest.path);
                }
                walk.files(&manifests, |uri| {
                    foreign.remove(&uri);
                    Ok(())
                })
                .await?;
            }
        }
        match foreign.into_iter().min() {
            Some(uri) => Err(Reason::PathNotAllowed.because(format!("{uri} is outside the table's own folders"))),
            None => Ok(()),
        }
    }

    /// Rows that a commit has removed are read for the change feed, so every entry counts.
    async fn foreign_entries(&self, table: &Metadata, manifest: Manifest) -> Result<Vec<String>> {
        let entries = Spec::new(table, manifest.spec_id)?.read(self.storage, &manifest).await?;
        self.check.foreign(entries.into_iter().map(|entry| entry.path).collect()).await
    }

    async fn admit_table(&self, table: &Metadata) -> Result<()> {
        let known = self.base.map(Metadata::all_statistics_files).unwrap_or_default();
        self.admit(table.all_statistics_files().difference(&known).cloned().collect()).await?;
        let mut seen = HashSet::new();
        for snapshot in table.snapshots_since(self.base) {
            if let Some(parent) = self.base.zip(snapshot.parent_id).and_then(|(base, id)| base.snapshot(id)) {
                seen.extend(list::read(self.storage, parent).await?.into_iter().map(|manifest| manifest.path));
            }
            self.admit(snapshot.manifest_list.iter().chain(snapshot.manifests.iter().flatten()).cloned().collect())
                .await?;
            let mut manifests = list::read(self.storage, snapshot).await?;
            manifests.retain(|manifest| seen.insert(manifest.path.clone()));
            self.admit(manifests.iter().map(|manifest| manifest.path.clone()).collect()).await?;
            let reads: Vec<_> = manifests.into_iter().map(|manifest| self.foreign_entries(table, manifest)).collect();
            self.admit(futures::stream::iter(reads).buffered(CONCURRENT_REQUESTS / 2).try_concat().await?).await?;
        }
        Ok(())
    }
}

pub(super) async fn check_new_files(
    storage: &Storage,
    base: Option<&Metadata>,
    table: &Metadata,
    check: &dyn FileCheck,
) -> Result<()> {
    Confinement { storage, base, check }.admit_table(table).await
}

/// For a table that is about to be registered.
pub async fn check_all_files(storage: &Storage, table: &Head, check: &dyn FileCheck) -> Result<()> {
    check_new_files(storage, None, &table.metadata, check).await
}
