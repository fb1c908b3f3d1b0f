//! Expiring snapshots, and deleting the files that only they needed.

use std::collections::HashSet;
use std::sync::Arc;

use iceberg::TableUpdate;
use iceberg::spec::{SnapshotReference, SnapshotRetention};
use lakerun_base::Result;
use lakerun_base::ambient::now_ms;
use lakerun_base::progress::Progress;
use lakerun_model::versions::{
    DeadFiles, Deleter, Expired, Expiry, MetadataCommit, ReferencedFiles, Released, Retention, VERSIONS_AT_ONCE,
};
use lakerun_storage::Storage;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::catalog::Head;
use crate::folder_files::{METADATA_MIN_AGE_MS, is_metadata_file, number_of};
use crate::metadata_commit::{Evidence, metadata_commit};
use crate::pointer::number_in_name;
use crate::reachable::{FileWalk, OnMissing, needed_files};
use crate::retention::snapshots_to_expire;
use crate::state::IcebergState;
use lakerun_iceberg_metadata::metadata::{Metadata, Snapshot, Updates};

/// Manifests whose files are found and deleted together.
const MANIFESTS_AT_ONCE: usize = 32;

struct SnapshotExpiry {
    state: IcebergState,
    /// Oldest first.
    snapshots: Vec<Arc<Snapshot>>,
    since_ms: i64,
}

/// All that the metadata said of the expired snapshots' files. Stored in the ledger.
#[derive(Serialize, Deserialize)]
struct ExpiredSnapshots {
    /// Each in Iceberg's own form, with only its id, time and manifest list.
    snapshots: Vec<Value>,
    statistics: Vec<String>,
    /// Metadata files that were written since then stay.
    since_ms: i64,
}

pub(crate) fn plan(state: &IcebergState, keep: &Retention) -> Result<Box<dyn Expiry>> {
    let snapshots = snapshots_to_expire(&state.head.metadata, keep)?;
    Ok(Box::new(SnapshotExpiry { state: state.clone(), snapshots, since_ms: keep.since_ms }))
}

impl Expiry for SnapshotExpiry {
    fn ordinals(&self) -> Vec<i64> {
        self.snapshots.iter().map(|snapshot| snapshot.timestamp_ms).collect()
    }

    fn kept_versions(&self) -> usize {
        self.state.head.metadata.snapshots().len() - self.snapshots.len()
    }

    fn metadata_commit(&self) -> Option<Box<dyn MetadataCommit>> {
        if self.snapshots.is_empty() {
            return None;
        }
        let snapshot_ids = self.snapshots.iter().map(|snapshot| snapshot.id).collect();
        let mut updates = Updates::default();
        updates.push(TableUpdate::RemoveSnapshots { snapshot_ids });
        let ids = ids_of(&self.snapshots);
        let evidence_in = move |metadata: &Metadata| match count_present(metadata, &ids) {
            0 => Evidence::Applied,
            _ => Evidence::NotApplied,
        };
        Some(metadata_commit(&self.state, updates, evidence_in))
    }

    fn expired(&self) -> Result<Expired> {
        let essentials = |snapshot: &Arc<Snapshot>| {
            json!({
                "snapshot-id": snapshot.id,
                "timestamp-ms": snapshot.timestamp_ms,
                "manifest-list": snapshot.manifest_list,
                "manifests": snapshot.manifests,
            })
        };
        let record = ExpiredSnapshots {
            snapshots: self.snapshots.iter().map(essentials).collect(),
            statistics: self.state.head.metadata.statistics_files(&ids_of(&self.snapshots)),
            since_ms: self.since_ms,
        };
        Ok(Expired(serde_json::to_value(record)?))
    }
}

/// The tags that are older than their own `max-ref-age-ms`, or than the table's, with the commit that removes them.
pub(crate) fn expire_tags(state: &IcebergState) -> Option<(Vec<String>, Box<dyn MetadataCommit>)> {
    let metadata = &state.head.metadata;
    let table_age_ms = metadata.property("history.expire.max-ref-age-ms").and_then(|age| age.trim().parse().ok());
    let if_expired = |(name, reference): (&str, &SnapshotReference)| {
        let SnapshotRetention::Tag { max_ref_age_ms } = reference.retention else { return None };
        let age_ms = now_ms().saturating_sub(metadata.snapshot(reference.snapshot_id)?.timestamp_ms);
        (age_ms > max_ref_age_ms.or(table_age_ms)?).then(|| name.to_owned())
    };
    let names: Vec<_> = metadata.references().filter_map(if_expired).collect();
    let first = names.first()?.clone();
    let mut updates = Updates::default();
    names.iter().for_each(|name| updates.push(TableUpdate::RemoveSnapshotRef { ref_name: name.clone() }));
    let evidence_in = move |metadata: &Metadata| match metadata.reference(&first) {
        None => Evidence::Applied,
        Some(_) => Evidence::NotApplied,
    };
    Some((names, metadata_commit(state, updates, evidence_in)))
}

fn ids_of(snapshots: &[Arc<Snapshot>]) -> HashSet<i64> {
    snapshots.iter().map(|snapshot| snapshot.id).collect()
}

fn count_present(metadata: &Metadata, ids: &HashSet<i64>) -> usize {
    metadata.snapshots().iter().filter(|snapshot| ids.contains(&snapshot.id)).count()
}

/// A file goes before the file that names it, so whatever an interruption leaves can still be reached.
pub(crate) async fn release(
    state: &IcebergState,
    expired: &Expired,
    dry_run: bool,
    to: &mut dyn Deleter,
    progress: &Progress,
) -> Result<Released> {
    let head = &*state.head;
    let record = ExpiredSnapshots::deserialize(&expired.0)?;
    let parsed = record.snapshots.iter().map(Snapshot::from_json).collect::<Result<Vec<_>>>()?;
    let snapshots: Vec<_> = parsed.iter().map(Arc::as_ref).collect();
    let ids = ids_of(&parsed);
    if !dry_run && !ids.is_empty() && count_present(&head.metadata, &ids) == ids.len() {
        return Ok(Released::NotExpired);
    }
    let storage = &state.storage().await?;
    let assumed_expired = if dry_run { ids } else { HashSet::new() };
    let needed = needed_files(storage, head, &assumed_expired, progress).await?;

    progress.begin("deleting files", snapshots.len());
    let mut dead = DeadFiles::beside(&needed);
    let walk =
        FileWalk { storage, metadata: &head.metadata, progress: &Progress::default(), on_missing: OnMissing::Skip };
    for snapshots in snapshots.chunks(VERSIONS_AT_ONCE) {
        let mut manifests = walk.manifests(snapshots).await?;
        manifests.retain(|manifest| dead.is_new(&manifest.path));
        for manifests in manifests.chunks(MANIFESTS_AT_ONCE) {
            let mut files = Vec::new();
            let collect = |uri: String| {
                if dead.is_new(&uri) {
                    files.push(uri);
                }
                Ok(())
            };
            walk.files(manifests, collect).await?;
            to.delete(files).await?;
            to.delete(manifests.iter().map(|manifest| manifest.path.clone()).collect()).await?;
        }
        let lists = snapshots.iter().filter_map(|snapshot| snapshot.manifest_list.clone());
        to.delete(lists.filter(|uri| dead.is_new(uri)).collect()).await?;
        progress.advance(snapshots.len());
    }
    to.delete(record.statistics.into_iter().filter(|uri| dead.is_new(uri)).collect()).await?;
    to.delete_in_order(old_metadata(storage, head, &needed, record.since_ms).await?).await?;
    Ok(Released::Yes)
}

/// The metadata files that have left the log, oldest first. A REST catalog keeps its own.
async fn old_metadata(storage: &Storage, head: &Head, needed: &ReferencedFiles, since_ms: i64) -> Result<Vec<String>> {
    if head.number == 0 {
        return Ok(vec![]);
    }
    let folder = format!("{}/metadata", head.layout.location);
    let before_ms = since_ms.min(now_ms() - METADATA_MIN_AGE_MS);
    let mut files = Vec::new();
    for (name, written_ms) in storage.entries(&folder).await?.files {
        let number = number_of(&name).or_else(|| number_in_name(&name));
        let is_old = is_metadata_file(&name) && !needed.has(&name) && written_ms < before_ms;
        if let Some(number) = number.filter(|number| is_old && *number < head.number) {
            files.push((number, name));
        }
    }
    files.sort();
    Ok(files.into_iter().map(|(_, name)| format!("{folder}/{name}")).collect())
}
