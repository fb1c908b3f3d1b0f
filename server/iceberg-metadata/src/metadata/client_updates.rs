//! Applies the updates that a catalog's client sends, by the rules of Iceberg's Java library.
//!
//! The crate's types read each update, and its builder judges snapshots, branches and tags. The JSON itself goes into the
//! table, so that nothing is lost that those types cannot hold.

use std::collections::HashSet;

use iceberg::TableUpdate;
use iceberg::spec::{FormatVersion, MAIN_BRANCH, SnapshotLog, SnapshotReference, TableMetadataBuilder};
use lakerun_base::ambient::now_ms;
use lakerun_base::error::quoted;
use lakerun_base::{Error, Reason, Result, error, fail};
use serde::Deserialize;
use serde_json::Value;

use super::document::{Metadata, NO_ID};
use super::entries::{Snapshot, StatisticsFile, Verbatim};
use super::updates::Updates;

/// Every later commit is stamped after a snapshot, so one from the future would spoil time travel.
const MAX_CLOCK_LEAD_MS: i64 = 3_600_000;
/// Far beyond any real table's, and far enough from the end of the numbers.
const MAX_COUNTER: i64 = 1 << 60;
const RETENTION_KEYS: [&str; 3] = ["min-snapshots-to-keep", "max-snapshot-age-ms", "max-ref-age-ms"];
const ENCRYPTION_KEYS: &str = "encryption-keys";
/// Such properties hold the positions of pipes and other continuous writers.
const OWN_PROPERTIES: &str = "lakerun.";

/// One update in the REST protocol.
pub struct ClientUpdate {
    json: Value,
    /// `None` for a new schema, which may have types that the crate lacks.
    known: Option<TableUpdate>,
}

impl ClientUpdate {
    pub fn parse(json: Value) -> Result<Self> {
        let read = || {
            TableUpdate::deserialize(&json).map_err(|cause| error!(InvalidRequest, "an update cannot be read: {cause}"))
        };
        let known = (json["action"] != "add-schema").then(read).transpose()?;
        Ok(Self { json, known })
    }

    pub fn added_snapshot(&self) -> Option<i64> {
        match &self.known {
            Some(TableUpdate::AddSnapshot { snapshot }) => Some(snapshot.snapshot_id()),
            _ => None,
        }
    }

    pub fn set_reference(&self) -> Option<(&str, &SnapshotReference)> {
        match &self.known {
            Some(TableUpdate::SetSnapshotRef { ref_name, reference }) => Some((ref_name, reference)),
            _ => None,
        }
    }
}

/// The ids that `-1` stands for.
#[derive(Default)]
struct LastAdded {
    schema: Option<i32>,
    spec: Option<i32>,
    order: Option<i64>,
}

fn chosen<T: PartialEq + From<i32>>(id: T, last_added: Option<T>, what: &str) -> Result<T> {
    if id != TableMetadataBuilder::LAST_ADDED.into() {
        return Ok(id);
    }
    last_added.ok_or_else(|| error!(InvalidRequest, "the commit chooses the last added {what}, and adds none"))
}

fn set_statistics(
    files: &mut Option<Vec<Verbatim<StatisticsFile>>>,
    snapshot_id: i64,
    new: Option<&Value>,
) -> Result<()> {
    let files = files.get_or_insert_default();
    files.retain(|file| file.read().is_none_or(|file| file.snapshot_id != snapshot_id));
    files.extend(new.map(Verbatim::new).transpose()?);
    Ok(())
}

struct Builder {
    table: Metadata,
    is_new: bool,
    last_added: LastAdded,
    added_snapshots: HashSet<i64>,
    /// Snapshots whose removal waits, so that many cost one pass.
    removed_snapshots: HashSet<i64>,
    time_ms: i64,
}

impl Metadata {
    /// The metadata after a client's commit. With no `base`, the commit creates the table.
    pub fn after_client_updates(base: Option<&Self>, updates: &[ClientUpdate]) -> Result<Self> {
        let table = base.cloned().map_or_else(Self::empty, Ok)?;
        let snapshot_times = updates.iter().filter_map(|update| update.json["snapshot"]["timestamp-ms"].as_i64());
        let time_ms = snapshot_times.max().map_or(table.next_timestamp_ms(), |time| time.max(table.last_updated_ms()));
        let mut builder = Builder {
            table,
            is_new: base.is_none(),
            last_added: LastAdded::default(),
            added_snapshots: HashSet::new(),
            removed_snapshots: HashSet::new(),
            time_ms,
        };
        if builder.is_new
            && !updates.iter().any(|it| matches!(it.known, Some(TableUpdate::UpgradeFormatVersion { .. })))
        {
            builder.upgrade(FormatVersion::V2)?;
        }
        let built = updates.iter().try_for_each(|update| builder.apply(update)).and_then(|()| builder.finish());
        built.map_err(|error| match error.reason {
            Reason::CorruptTable | Reason::RequestRefused => error.with_reason(Reason::InvalidRequest),
            _ => error,
        })
    }

    /// With only the snapshots that a branch or a tag points at.
    pub fn with_referenced_snapshots(&self) -> Self {
        let ids: HashSet<_> = self.references().map(|(_, reference)| reference.snapshot_id).collect();
        let mut table = self.clone();
        table.snapshots.retain(|snapshot| ids.contains(&snapshot.id));
        table
    }
}

impl Builder {
    fn apply(&mut self, ClientUpdate { json, known }: &ClientUpdate) -> Result<()> {
        if !matches!(known, Some(TableUpdate::RemoveSnapshots { .. })) {
            self.remove_snapshots();
        }
        let table = &mut self.table;
        let Some(update) = known else {
            let is_first = self.is_new && self.last_added.schema.is_none();
            self.last_added.schema = Some(table.add_schema(&json["schema"], json["last-column-id"].as_i64())?);
            if is_first {
                // DuckDB chooses it only after it has added the partition spec.
                table.current_schema_id = self.last_added.schema;
            }
            return Ok(());
        };
        match update {
            TableUpdate::AssignUuid { uuid } if self.is_new => table.table_uuid = Some(uuid.to_string()),
            TableUpdate::AssignUuid { uuid } if table.uuid().and_then(|own| own.parse().ok()) == Some(*uuid) => {}
            TableUpdate::AssignUuid { .. } => fail!(InvalidRequest, "a table's UUID cannot change"),
            TableUpdate::SetLocation { location } if self.is_new => {
                table.location = Some(location.trim_end_matches('/').into())
            }
            TableUpdate::SetLocation { location }
                if table.location().map(|own| own.trim_end_matches('/')) == Some(location.trim_end_matches('/')) => {}
            TableUpdate::SetLocation { .. } => fail!(PathNotAllowed, "a table's location cannot change"),
            TableUpdate::UpgradeFormatVersion { format_version } => self.upgrade(*format_version)?,
            TableUpdate::AddSchema { .. } => return Err(Error::internal("a schema was read by the crate")),
            TableUpdate::SetCurrentSchema { schema_id } => {
                let id = chosen(*schema_id, self.last_added.schema, "schema")?;
                table.schema(id)?;
                table.current_schema_id = Some(id);
            }
            TableUpdate::RemoveSchemas { schema_ids } if schema_ids.contains(&table.current_schema_id()) => {
                fail!(InvalidRequest, "the current schema cannot be removed")
            }
            TableUpdate::RemoveSchemas { schema_ids } => {
                table.schemas.retain(|it| it.id().is_none_or(|id| !schema_ids.contains(&id)))
            }
            TableUpdate::AddSpec { spec } => self.last_added.spec = Some(table.add_spec(spec, &json["spec"])?),
            TableUpdate::SetDefaultSpec { spec_id } => {
                let id = chosen(*spec_id, self.last_added.spec, "partition spec")?;
                table.spec(id)?;
                table.default_spec_id = Some(id);
            }
            TableUpdate::RemovePartitionSpecs { spec_ids } if spec_ids.contains(&table.default_spec_id()) => {
                fail!(InvalidRequest, "the default partition spec cannot be removed")
            }
            TableUpdate::RemovePartitionSpecs { spec_ids } => {
                table.partition_specs.retain(|it| it.id().is_none_or(|id| !spec_ids.contains(&id)));
            }
            TableUpdate::AddSortOrder { .. } => {
                self.last_added.order = Some(table.add_sort_order(&json["sort-order"])?)
            }
            TableUpdate::SetDefaultSortOrder { sort_order_id } => {
                table.default_sort_order_id = Some(chosen(*sort_order_id, self.last_added.order, "sort order")?);
                if table.default_sort_order().is_none() {
                    fail!(InvalidRequest, "the table has no sort order {sort_order_id}");
                }
            }
            TableUpdate::AddSnapshot { .. } => self.add_snapshot(update, &json["snapshot"])?,
            TableUpdate::SetSnapshotRef { .. }
                if let Some(key) = RETENTION_KEYS.iter().find(|key| json[key].as_i64().is_some_and(|it| it < 1)) =>
            {
                fail!(InvalidRequest, "{key} must be above 0")
            }
            TableUpdate::SetSnapshotRef { ref_name, reference } => self.set_reference(update, ref_name, reference)?,
            TableUpdate::RemoveSnapshotRef { ref_name } => _ = table.refs.remove(ref_name),
            TableUpdate::RemoveSnapshots { snapshot_ids } => self.removed_snapshots.extend(snapshot_ids),
            TableUpdate::SetProperties { updates } => {
                updates.iter().try_for_each(|(key, value)| self.set_property(key, Some(value)))?;
            }
            TableUpdate::RemoveProperties { removals } => {
                removals.iter().try_for_each(|key| self.set_property(key, None))?
            }
            TableUpdate::SetStatistics { statistics } => {
                set_statistics(&mut table.statistics, statistics.snapshot_id, Some(&json["statistics"]))?;
            }
            TableUpdate::RemoveStatistics { snapshot_id } => set_statistics(&mut table.statistics, *snapshot_id, None)?,
            TableUpdate::SetPartitionStatistics { partition_statistics } => {
                let new = Some(&json["partition-statistics"]);
                set_statistics(&mut table.partition_statistics, partition_statistics.snapshot_id, new)?;
            }
            TableUpdate::RemovePartitionStatistics { snapshot_id } => {
                set_statistics(&mut table.partition_statistics, *snapshot_id, None)?;
            }
            TableUpdate::AddEncryptionKey { .. } => {
                self.set_key(&json["encryption-key"]["key-id"], Some(&json["encryption-key"]))
            }
            TableUpdate::RemoveEncryptionKey { .. } => self.set_key(&json["key-id"], None),
        }
        Ok(())
    }

    fn upgrade(&mut self, version: FormatVersion) -> Result<()> {
        let table = &mut self.table;
        if version < table.format_version {
            fail!(InvalidRequest, "the format-version is {}, and cannot be lowered", table.format_version as u8);
        }
        table.format_version = version;
        if version >= FormatVersion::V2 {
            table.last_sequence_number = Some(table.last_sequence_number());
        }
        if version >= FormatVersion::V3 {
            table.next_row_id = Some(table.next_row_id());
        }
        Ok(())
    }

    fn set_property(&mut self, key: &str, value: Option<&str>) -> Result<()> {
        if key.starts_with(OWN_PROPERTIES) && self.table.property(key) != value {
            fail!(InvalidRequest, "the property {} is lakerun's own", quoted(key));
        }
        match value {
            Some(value) => self.table.properties.insert(key.into(), value.into()),
            None => self.table.properties.remove(key),
        };
        Ok(())
    }

    fn set_key(&mut self, id: &Value, new: Option<&Value>) {
        let old = self.table.other.get(ENCRYPTION_KEYS).and_then(Value::as_array).into_iter().flatten();
        let keys = old.filter(|key| key["key-id"] != *id).chain(new).cloned().collect();
        self.table.other.insert(ENCRYPTION_KEYS.into(), keys);
    }

    fn through_builder(&mut self, update: &TableUpdate) -> Result<()> {
        let mut one = Updates::default();
        one.push(update.clone());
        self.table = self.table.updated(&one, self.time_ms)?;
        Ok(())
    }

    /// A snapshot that another commit has outdated is a `CONFLICT`, so that its client makes it again.
    fn add_snapshot(&mut self, update: &TableUpdate, json: &Value) -> Result<()> {
        let mut json = json.as_object().cloned().unwrap_or_default();
        json.retain(|key, value| !value.is_null() && key != "manifests");
        let is_too_large = |key| json.get(key).and_then(Value::as_u64).is_some_and(|it| it > MAX_COUNTER as u64);
        let counts_too_many_rows = ["first-row-id", "added-rows"].into_iter().any(is_too_large);
        let snapshot = Snapshot::from_json(&json.into())?;
        let table = &self.table;
        if table.snapshot(snapshot.id).is_some() {
            fail!(InvalidRequest, "the table has a snapshot {} already", snapshot.id);
        }
        if snapshot.id == i64::from(NO_ID) || snapshot.id == 0 {
            fail!(InvalidRequest, "the snapshot id {} stands for no snapshot", snapshot.id);
        }
        if snapshot.sequence_number > MAX_COUNTER || counts_too_many_rows {
            fail!(InvalidRequest, "snapshot {} would use up the table's sequence numbers or row ids", snapshot.id);
        }
        if snapshot.timestamp_ms > now_ms() + MAX_CLOCK_LEAD_MS {
            fail!(InvalidRequest, "snapshot {} is over an hour ahead of the server's clock", snapshot.id);
        }
        if table.format_version >= FormatVersion::V2 && snapshot.sequence_number <= table.last_sequence_number() {
            fail!(Conflict, "another commit has taken the sequence number {}", snapshot.sequence_number);
        }
        if snapshot.first_row_id.is_some_and(|first| first < table.next_row_id()) {
            fail!(Conflict, "another commit has taken the row ids of snapshot {}", snapshot.id);
        }
        if let Some(parent) = snapshot.parent_id.filter(|parent| table.snapshot(*parent).is_none()) {
            fail!(Conflict, "the parent snapshot {parent} is not in the table, and its files may be gone");
        }
        // The builder would refuse a snapshot that was made a while before another writer's commit.
        self.table.last_updated_ms = Some(snapshot.timestamp_ms);
        self.through_builder(update)?;
        self.table.snapshots.pop();
        self.added_snapshots.insert(snapshot.id);
        self.table.snapshots.push(snapshot);
        Ok(())
    }

    fn set_reference(&mut self, update: &TableUpdate, name: &str, reference: &SnapshotReference) -> Result<()> {
        if name == MAIN_BRANCH && !reference.is_branch() {
            fail!(InvalidRequest, "main must be a branch");
        }
        let stays = self.table.snapshot_id_of(name) == Some(reference.snapshot_id);
        let log_length = self.table.snapshot_log.len();
        // A retention that the update leaves out is cleared.
        self.table.refs.remove(name);
        self.table.last_updated_ms = self.table.snapshot(reference.snapshot_id).map(|snapshot| snapshot.timestamp_ms);
        self.through_builder(update)?;
        if stays {
            self.table.snapshot_log.truncate(log_length);
        }
        Ok(())
    }

    fn remove_snapshots(&mut self) {
        let ids = std::mem::take(&mut self.removed_snapshots);
        if !ids.is_empty() {
            self.table.remove_snapshots(&ids);
            self.table.refs.retain(|_, reference| !ids.contains(&reference.parsed.snapshot_id));
        }
    }

    fn finish(mut self) -> Result<Metadata> {
        self.remove_snapshots();
        let Self { mut table, added_snapshots, time_ms, .. } = self;
        let current = table.snapshot_id_of(MAIN_BRANCH);
        table.current_snapshot_id = current.or((table.format_version < FormatVersion::V3).then_some(NO_ID.into()));
        // No reader has seen a snapshot that was current only in the middle of this commit.
        let was_seen =
            |entry: SnapshotLog| Some(entry.snapshot_id) == current || !added_snapshots.contains(&entry.snapshot_id);
        if added_snapshots.len() > 1 {
            table.snapshot_log.retain(|entry| entry.read().is_none_or(was_seen));
        }
        table.last_updated_ms = Some(time_ms);
        if table.uuid().is_none() && self.is_new {
            fail!(InvalidRequest, "the commit gives its new table no UUID");
        }
        table.complete_definition()?;
        Ok(table)
    }
}
