//! The side of an Iceberg table that maintenance sees, and whether its files are its own to delete.

use std::collections::{HashMap, HashSet};

use async_trait::async_trait;
use lakerun_base::ambient::now_ms;
use lakerun_base::progress::Progress;
use lakerun_base::{Result, fail};
use lakerun_model::history::Base;
use lakerun_model::layout::property;
use lakerun_model::versions::{
    BranchUpdate, Deleter, Expired, Expiry, ReferencedFiles, Released, Retention, TableRetention, TagExpiry, Versions,
};
use lakerun_storage::Storage;

use crate::base::IcebergBase;
use crate::catalog::Head;
use crate::folder_files::{METADATA_MIN_AGE_MS, is_metadata_file};
use crate::reachable::{FileWalk, OnMissing, needed_files};
use crate::state::IcebergState;
use crate::{expiry, history, properties, rollback};
use lakerun_iceberg_metadata::metadata::uuid_in;

/// So many of the oldest metadata files, and of the newest, are read to see whether another table shares the folder.
const SAMPLED_METADATA_FILES: usize = 4;

fn check_gc_enabled(head: &Head) -> Result<()> {
    if property(&head.metadata.properties(), "gc.enabled")? == Some(false) {
        fail!(UnsupportedTable, "gc.enabled is false, which says that other tables may share its files");
    }
    Ok(())
}

/// A catalog may give a new table the folder of one that was renamed.
async fn check_folder_is_not_shared(head: &Head, storage: &Storage, orphans: &[(String, i64)]) -> Result<()> {
    let folder = format!("{}/metadata", head.layout.location);
    let listed = storage.entries(&folder).await?.files;
    let mut files: Vec<_> = listed.into_iter().map(|(name, ms)| (format!("{folder}/{name}"), ms)).collect();
    files.extend(orphans.iter().filter(|(uri, _)| !uri.starts_with(&folder)).cloned());
    // A late try to create the table can write the first number again, once clean-up has freed it.
    let is_late_creation = |uri: &str| head.number > 1 && uri.starts_with(&format!("{folder}/v1."));
    files.retain(|(uri, _)| is_metadata_file(uri) && !is_late_creation(uri));
    files.sort_by_key(|(_, written_ms)| *written_ms);

    for (index, (uri, _)) in files.iter().enumerate() {
        let is_oldest = index < SAMPLED_METADATA_FILES;
        let is_newest = index + SAMPLED_METADATA_FILES >= files.len();
        // Every table has had a first file, and one that has lost it is still being written to.
        let is_first_of_a_table = uri.contains("/00000-");
        if !(is_oldest || is_newest || is_first_of_a_table) {
            continue;
        }
        let uuid = storage.get(uri).await?.and_then(|content| uuid_in(&content));
        if uuid.is_some_and(|uuid| uuid != head.layout.uuid) {
            fail!(UnsupportedTable, "{uri} belongs to another table, which shares this one's folder");
        }
    }
    Ok(())
}

#[async_trait]
impl Versions for IcebergState {
    fn ordinal(&self, version: i64) -> Result<i64> {
        self.snapshot(version).map(|snapshot| snapshot.timestamp_ms)
    }

    async fn check_folder_is_own(&self) -> Result<()> {
        check_folder_is_not_shared(&self.head, &self.storage().await?, &[]).await
    }

    fn retentions(&self) -> Vec<TableRetention> {
        properties::retentions(&self.head.metadata.properties())
    }

    fn tag_expiry(&self) -> Result<Option<TagExpiry>> {
        check_gc_enabled(&self.head)?;
        Ok(expiry::expire_tags(self))
    }

    async fn expiry(&self, keep: &Retention) -> Result<Box<dyn Expiry>> {
        check_gc_enabled(&self.head)?;
        expiry::plan(self, keep)
    }

    async fn release(
        &self,
        expired: &Expired,
        dry_run: bool,
        to: &mut dyn Deleter,
        progress: &Progress,
    ) -> Result<Released> {
        check_gc_enabled(&self.head)?;
        expiry::release(self, expired, dry_run, to, progress).await
    }

    async fn needed(&self, progress: &Progress) -> Result<ReferencedFiles> {
        needed_files(&self.storage().await?, &self.head, &HashSet::new(), progress).await
    }

    async fn added_since(&self, base: Option<&Base>) -> Result<ReferencedFiles> {
        let progress = &Progress::default();
        let base = IcebergBase::read_optional(base)?;
        let Some(later) = history::made_since(self, base.as_ref()) else { return self.needed(progress).await };
        let ids: HashSet<_> = later.iter().map(|snapshot| snapshot.id).collect();
        let storage = &self.storage().await?;
        let walk = FileWalk { storage, metadata: &self.head.metadata, progress, on_missing: OnMissing::Fail };
        let mut added = walk.all_files(&later, |manifest| ids.contains(&manifest.snapshot_id)).await?;
        for uri in self.head.metadata.previous_files().iter().chain([&self.head.uri]) {
            added.insert(uri)?;
        }
        Ok(added)
    }

    async fn undone_since(&self, _: i64) -> Result<HashMap<i64, bool>> {
        history::undone(&self.head.metadata)
    }

    async fn orphans(&self, mut old: Vec<(String, i64)>, progress: &Progress) -> Result<Vec<String>> {
        check_gc_enabled(&self.head)?;
        let storage = self.storage().await?;
        let needed = needed_files(&storage, &self.head, &HashSet::new(), progress).await?;
        old.retain(|(uri, _)| !needed.has(uri));
        if !old.is_empty() {
            check_folder_is_not_shared(&self.head, &storage, &old).await?;
        }
        old.retain(|(uri, written_ms)| !is_metadata_file(uri) || *written_ms <= now_ms() - METADATA_MIN_AGE_MS);
        Ok(old.into_iter().map(|(uri, _)| uri).collect())
    }

    async fn restore(&self, version: i64) -> Result<Option<BranchUpdate>> {
        rollback::roll_back(self, version).await
    }

    async fn fast_forward(&self, branch: &str) -> Result<Option<BranchUpdate>> {
        rollback::fast_forward(self, branch).await
    }
}
