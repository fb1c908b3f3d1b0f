//! Makes the next version of a table's metadata.

use std::collections::HashSet;

use iceberg::TableUpdate;
use iceberg::spec::{FormatVersion, MAIN_BRANCH, MetadataLog, SnapshotLog, TableMetadata, TableProperties};
use lakerun_base::{Error, Result, error, fail};
use serde_json::Value;

use super::document::{Metadata, NO_ID};
use super::entries::{Reference, Snapshot, StatisticsFile, Verbatim};
use super::outline::outline;
use super::updates::Updates;
use crate::schema::SpecJson;

/// Has the crate's builder apply the updates to the table's outline.
fn build(metadata: &Metadata, updates: &Updates) -> Result<TableMetadata> {
    let refused =
        |cause: iceberg::Error| error!(RequestRefused, "the commit does not fit the table: {}", cause.message());
    let mut builder = outline(metadata, updates)?.into_builder(None);
    for mut update in updates.iter().cloned() {
        let is_of_order = matches!(update, TableUpdate::AddSortOrder { .. } | TableUpdate::SetDefaultSortOrder { .. });
        if is_of_order && updates.sort_order_id.is_some() {
            continue;
        }
        // The builder refuses names such as `uuid`, which a table may have.
        if let TableUpdate::SetProperties { updates } = &mut update {
            updates.retain(|key, _| !TableProperties::RESERVED_PROPERTIES.contains(&key.as_str()));
        }
        builder = update.apply(builder).map_err(refused)?;
    }
    Ok(builder.build().map_err(refused)?.metadata)
}

impl Metadata {
    /// The metadata after `updates`. Its time is that of the snapshot that they add, or else `updated_ms`.
    pub fn updated(&self, updates: &Updates, updated_ms: i64) -> Result<Self> {
        let built = build(self, updates)?;
        let mut next = self.clone();
        next.last_updated_ms = Some(updated_ms);
        next.copy_numbers(&built)?;
        next.default_sort_order_id = updates.sort_order_id.or(next.default_sort_order_id);
        for update in updates.iter() {
            next.copy_entries(update, updates, &built)?;
        }
        Ok(next)
    }

    /// Takes the counters and the ids in use from the builder's result.
    fn copy_numbers(&mut self, built: &TableMetadata) -> Result<()> {
        self.format_version = built.format_version();
        self.last_column_id = Some(built.last_column_id());
        self.current_schema_id = Some(built.current_schema_id());
        self.last_partition_id = Some(built.last_partition_id());
        self.default_spec_id = Some(built.default_partition_spec_id());
        self.default_sort_order_id = Some(built.default_sort_order_id());
        if !self.is_sorted() && self.default_sort_order().is_none() {
            self.sort_orders.push(Verbatim::new(built.default_sort_order())?);
        }
        if self.format_version >= FormatVersion::V2 {
            self.last_sequence_number = Some(built.last_sequence_number());
        }
        if self.format_version >= FormatVersion::V3 {
            self.next_row_id = Some(built.next_row_id().try_into().map_err(Error::corrupt)?);
        } else {
            // Some readers of the older versions insist on a number.
            self.current_snapshot_id.get_or_insert(NO_ID.into());
        }
        Ok(())
    }

    /// Adds or removes the entries that one update is about, which the builder has accepted.
    fn copy_entries(&mut self, update: &TableUpdate, updates: &Updates, built: &TableMetadata) -> Result<()> {
        let is_version_1 = self.format_version == FormatVersion::V1;
        match update {
            TableUpdate::AssignUuid { .. } => self.table_uuid = Some(built.uuid().to_string()),
            TableUpdate::SetLocation { .. } => self.location = Some(built.location().into()),
            TableUpdate::AddSchema { .. } => {
                let Some(added) = &updates.added_schema else { fail!(Internal, "a new schema lacks its JSON") };
                self.schemas.push(added.schema.clone());
                self.last_column_id = self.last_column_id.max(Some(added.last_column_id));
            }
            TableUpdate::SetCurrentSchema { .. } if is_version_1 => {
                self.schema = Some(self.schema(self.current_schema_id())?.clone());
            }
            TableUpdate::AddSpec { spec } => self.partition_specs.push(SpecJson::from(serde_json::to_value(spec)?)),
            TableUpdate::SetDefaultSpec { .. } if is_version_1 => {
                self.partition_spec = Some(self.spec(self.default_spec_id())?.fields_json().clone());
            }
            TableUpdate::SetProperties { updates } => {
                self.properties.extend(updates.iter().map(|(key, value)| (key.clone(), Value::from(value.as_str()))));
            }
            TableUpdate::RemoveProperties { removals } => self.properties.retain(|key, _| !removals.contains(key)),
            TableUpdate::RemoveSnapshotRef { ref_name } => _ = self.refs.remove(ref_name),
            TableUpdate::AddSnapshot { snapshot } => {
                self.snapshots.push(Snapshot::from_json(&updates.to_json(update, None)?["snapshot"])?);
                self.last_updated_ms = Some(snapshot.timestamp_ms());
            }
            TableUpdate::SetSnapshotRef { ref_name, reference } => {
                let mut json = self.refs.remove(ref_name).map(|old| old.json).unwrap_or_default();
                if let Value::Object(known) = serde_json::to_value(reference)? {
                    json.extend(known);
                }
                self.refs.insert(ref_name.clone(), Reference { parsed: reference.clone(), json });
                if ref_name == MAIN_BRANCH {
                    self.set_current_snapshot(reference.snapshot_id)?;
                }
            }
            TableUpdate::RemoveSnapshots { snapshot_ids } => {
                self.remove_snapshots(&snapshot_ids.iter().copied().collect());
            }
            TableUpdate::UpgradeFormatVersion { .. } if !is_version_1 => {
                self.schema = None;
                self.partition_spec = None;
            }
            // These change only what `copy_numbers` has copied.
            TableUpdate::UpgradeFormatVersion { .. }
            | TableUpdate::SetCurrentSchema { .. }
            | TableUpdate::SetDefaultSpec { .. }
            | TableUpdate::SetDefaultSortOrder { .. } => {}
            TableUpdate::AddSortOrder { sort_order } if sort_order.is_unsorted() => {}
            TableUpdate::AddSortOrder { sort_order } => self.sort_orders.push(Verbatim::new(sort_order)?),
            other => fail!(Internal, "the update {other:?} cannot be written to a metadata file"),
        }
        Ok(())
    }

    /// Unlike the builder, this logs a snapshot that was current already. A restore that changes only the schema is
    /// recognised by that entry.
    fn set_current_snapshot(&mut self, snapshot_id: i64) -> Result<()> {
        self.current_snapshot_id = Some(snapshot_id);
        self.snapshot_log.push(Verbatim::new(&SnapshotLog { snapshot_id, timestamp_ms: self.last_updated_ms() })?);
        Ok(())
    }

    pub(super) fn remove_snapshots(&mut self, ids: &HashSet<i64>) {
        self.snapshots.retain(|snapshot| !ids.contains(&snapshot.id));
        // With a gap in the log, time travel would find the wrong snapshot. So all before the gap goes too.
        let is_removed = |entry: &Verbatim<SnapshotLog>| entry.read().is_some_and(|it| ids.contains(&it.snapshot_id));
        if let Some(last_removed) = self.snapshot_log.iter().rposition(is_removed) {
            self.snapshot_log.drain(..=last_removed);
        }
        let stays = |file: &Verbatim<StatisticsFile>| file.read().is_none_or(|it| !ids.contains(&it.snapshot_id));
        for files in [&mut self.statistics, &mut self.partition_statistics].into_iter().flatten() {
            files.retain(stays);
        }
    }

    /// Logs the file that this version follows, and returns the files that drop out of a log of `keep` entries.
    pub fn log_previous_file(&mut self, previous: &MetadataLog, keep: usize) -> Result<Vec<String>> {
        let log = self.metadata_log.get_or_insert_default();
        log.push(Verbatim::new(previous)?);
        let dropped = log.drain(..log.len().saturating_sub(keep));
        Ok(dropped.filter_map(|entry| entry.read()).map(|entry| entry.metadata_file).collect())
    }
}
