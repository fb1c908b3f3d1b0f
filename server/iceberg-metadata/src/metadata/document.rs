//! Reading and writing a table's metadata file.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Read;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use iceberg::spec::{DEFAULT_SCHEMA_ID, FormatVersion, MAIN_BRANCH, SnapshotLog, SnapshotReference};
use lakerun_base::ambient::now_ms;
use lakerun_base::{Error, Properties, Result, error};
use lakerun_model::order::RowOrder;
use lakerun_model::schema::descendants;
use lakerun_model::transform::{FIRST_FIELD_ID, PartitionField};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::entries::{PreviousFile, Reference, Snapshot, SortOrder, StatisticsFile, Verbatim};
use crate::schema::{SchemaJson, SpecJson};

/// After decompression.
const MAX_BYTES: u64 = 1 << 30;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The id of a current snapshot, schema or spec that does not exist yet.
pub(super) const NO_ID: i32 = -1;
const FIRST_SPEC_ID: i32 = 0;
const UNSORTED_ORDER_ID: i64 = 0;

/// A key that some format version or catalog leaves out is an `Option`. Its method says what its absence means.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Metadata {
    pub(super) format_version: FormatVersion,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) table_uuid: Option<String>,
    pub(super) location: Option<String>,
    pub(super) last_updated_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) last_sequence_number: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) next_row_id: Option<i64>,

    pub(super) last_column_id: Option<i32>,
    pub(super) current_schema_id: Option<i32>,
    #[serde(default, deserialize_with = "null_as_empty")]
    pub(super) schemas: Vec<SchemaJson>,
    /// Format version 1 has the current schema here too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) schema: Option<SchemaJson>,

    pub(super) last_partition_id: Option<i32>,
    pub(super) default_spec_id: Option<i32>,
    #[serde(default, deserialize_with = "null_as_empty")]
    pub(super) partition_specs: Vec<SpecJson>,
    /// Format version 1 has the default spec's fields here too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) partition_spec: Option<Value>,

    pub(super) default_sort_order_id: Option<i64>,
    #[serde(default, deserialize_with = "null_as_empty")]
    pub(super) sort_orders: Vec<Verbatim<SortOrder>>,

    #[serde(default, deserialize_with = "null_as_empty")]
    pub(super) properties: Map<String, Value>,
    pub(super) current_snapshot_id: Option<i64>,
    #[serde(default, deserialize_with = "null_as_empty")]
    pub(super) refs: BTreeMap<String, Reference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) statistics: Option<Vec<Verbatim<StatisticsFile>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) partition_statistics: Option<Vec<Verbatim<StatisticsFile>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) metadata_log: Option<Vec<Verbatim<PreviousFile>>>,
    /// The keys that we do not know.
    #[serde(flatten)]
    pub(super) other: Map<String, Value>,

    /// In the order in which they were added.
    #[serde(default, deserialize_with = "parse_snapshots")]
    pub(super) snapshots: Vec<Arc<Snapshot>>,
    #[serde(default, deserialize_with = "null_as_empty")]
    pub(super) snapshot_log: Vec<Verbatim<SnapshotLog>>,
}

fn null_as_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

fn parse_snapshots<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Arc<Snapshot>>, D::Error> {
    let snapshots: Vec<Box<RawValue>> = null_as_empty(deserializer)?;
    snapshots.into_iter().map(|json| Snapshot::parse(json).map_err(serde::de::Error::custom)).collect()
}

/// What can be read from a metadata file of any format version.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Identity {
    #[serde(default)]
    format_version: Value,
    #[serde(default)]
    table_uuid: Value,
}

/// The UUID of the table that a metadata file belongs to, even if the rest of the file is beyond us.
pub fn uuid_in(content: &[u8]) -> Option<String> {
    let identity: Identity = serde_json::from_slice(&decompressed(content).ok()?).ok()?;
    identity.table_uuid.as_str().map(String::from)
}

fn decompressed(content: &[u8]) -> Result<Cow<'_, [u8]>> {
    if !content.starts_with(&GZIP_MAGIC) {
        return Ok(content.into());
    }
    let mut json = Vec::new();
    MultiGzDecoder::new(content).take(MAX_BYTES).read_to_end(&mut json).map_err(Error::corrupt)?;
    Ok(json.into())
}

/// A file of another format version is not damaged, whatever its shape.
fn parse_error(json: &[u8], cause: serde_json::Error) -> Error {
    match serde_json::from_slice::<Identity>(json) {
        Ok(Identity { format_version, .. }) if FormatVersion::deserialize(&format_version).is_err() => {
            error!(UnsupportedTable, "Iceberg format version {format_version} is not supported")
        }
        _ => Error::corrupt(cause),
    }
}

impl Metadata {
    /// What the updates that create a table start from.
    pub fn empty() -> Result<Self> {
        let json = json!({"format-version": 1, "current-schema-id": NO_ID, "default-spec-id": NO_ID});
        Ok(serde_json::from_value(json)?)
    }

    /// Takes plain or gzipped JSON.
    pub fn parse(content: &[u8]) -> Result<Self> {
        let json = decompressed(content)?;
        let mut metadata: Self = serde_json::from_slice(&json).map_err(|cause| parse_error(&json, cause))?;
        metadata.fill_in_version_1()?;
        Ok(metadata)
    }

    /// The oldest tables have one schema, one spec and no refs.
    fn fill_in_version_1(&mut self) -> Result<()> {
        if self.schemas.is_empty()
            && let Some(schema) = self.schema.as_ref().and_then(SchemaJson::with_an_id)
        {
            self.current_schema_id = schema.id();
            self.schemas.push(schema);
        }
        if self.partition_specs.is_empty() {
            let fields = self.partition_spec.as_ref().and_then(Value::as_array).cloned().unwrap_or_default();
            self.partition_specs.push(SpecJson::from(json!({"spec-id": FIRST_SPEC_ID, "fields": fields})));
            self.default_spec_id = Some(FIRST_SPEC_ID);
        }
        if let Some(current) = self.current_snapshot_id.filter(|id| *id != i64::from(NO_ID))
            && !self.refs.contains_key(MAIN_BRANCH)
        {
            let main = serde_json::from_value(json!({"snapshot-id": current, "type": "branch"}))?;
            self.refs.insert(MAIN_BRANCH.into(), main);
        }
        Ok(())
    }

    pub fn format_version(&self) -> FormatVersion {
        self.format_version
    }

    pub fn uuid(&self) -> Option<&str> {
        self.table_uuid.as_deref()
    }

    pub fn location(&self) -> Option<&str> {
        self.location.as_deref()
    }

    /// Metadata that gives no time counts as older than any other.
    pub fn last_updated_ms(&self) -> i64 {
        self.last_updated_ms.unwrap_or(0)
    }

    /// The time of the next commit. Time travel needs these in order, whatever the writers' clocks say.
    pub fn next_timestamp_ms(&self) -> i64 {
        now_ms().max(self.last_updated_ms().saturating_add(1))
    }

    /// If the file does not say, the highest that a snapshot has.
    pub fn last_sequence_number(&self) -> i64 {
        let highest = || self.snapshots.iter().map(|snapshot| snapshot.sequence_number).max();
        self.last_sequence_number.or_else(highest).unwrap_or(0)
    }

    /// If the file does not say, the first that no snapshot has assigned.
    pub fn next_row_id(&self) -> i64 {
        let end_of = |snapshot: &Arc<Snapshot>| snapshot.first_row_id?.checked_add(snapshot.added_rows?);
        self.next_row_id.or_else(|| self.snapshots.iter().filter_map(end_of).max()).unwrap_or(0)
    }

    /// If the file does not say, the highest that a schema has.
    pub fn last_column_id(&self) -> i32 {
        let highest_in = |schema: &SchemaJson| descendants(&schema.fields().ok()?).iter().map(|field| field.id).max();
        self.last_column_id.or_else(|| self.schemas.iter().filter_map(highest_in).max()).unwrap_or(0)
    }

    /// If the file does not say, the highest that a spec has.
    pub fn last_partition_id(&self) -> i32 {
        let fields = self.partition_specs.iter().filter_map(|spec| spec.fields().ok()).flatten();
        self.last_partition_id.or_else(|| fields.map(|field| field.field_id).max()).unwrap_or(FIRST_FIELD_ID - 1)
    }

    pub fn current_schema_id(&self) -> i32 {
        self.current_schema_id.unwrap_or(DEFAULT_SCHEMA_ID)
    }

    /// Oldest first.
    pub fn schemas(&self) -> &[SchemaJson] {
        &self.schemas
    }

    pub fn schema(&self, id: i32) -> Result<&SchemaJson> {
        let found = self.schemas.iter().find(|schema| schema.id() == Some(id));
        found.ok_or_else(|| error!(CorruptTable, "the table has no schema-id {id}"))
    }

    pub fn default_spec_id(&self) -> i32 {
        self.default_spec_id.unwrap_or(FIRST_SPEC_ID)
    }

    /// Oldest first.
    pub fn spec_ids(&self) -> impl Iterator<Item = i32> {
        self.partition_specs.iter().filter_map(SpecJson::id)
    }

    pub(super) fn spec(&self, id: i32) -> Result<&SpecJson> {
        let found = self.partition_specs.iter().find(|spec| spec.id() == Some(id));
        found.ok_or_else(|| error!(CorruptTable, "the table has no spec-id {id}"))
    }

    pub fn partitioning(&self, spec_id: i32) -> Result<Vec<PartitionField>> {
        self.spec(spec_id)?.fields()
    }

    pub(super) fn default_sort_order_id(&self) -> i64 {
        self.default_sort_order_id.unwrap_or(UNSORTED_ORDER_ID)
    }

    pub(super) fn default_sort_order(&self) -> Option<SortOrder> {
        let mut orders = self.sort_orders.iter().filter_map(Verbatim::read);
        orders.find(|order| order.order_id == self.default_sort_order_id())
    }

    pub fn is_sorted(&self) -> bool {
        self.default_sort_order_id() != UNSORTED_ORDER_ID
    }

    /// The column of each field of the default sort order. `None` for a field that has several.
    pub fn sort_column_ids(&self) -> Vec<Option<i32>> {
        let fields = self.default_sort_order().map(|order| order.fields).unwrap_or_default();
        fields.iter().map(|field| field.source_id).collect()
    }

    /// The default sort order, up to its first field of several columns.
    pub fn row_order(&self) -> Option<RowOrder> {
        let order = self.default_sort_order()?;
        let keys = order.keys();
        let id = (keys.len() == order.fields.len()).then_some(order.order_id);
        (!keys.is_empty()).then_some(RowOrder::Sorted { id, keys })
    }

    pub fn property(&self, key: &str) -> Option<&str> {
        self.properties.get(key)?.as_str()
    }

    pub fn properties(&self) -> Properties {
        self.properties.iter().filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned()))).collect()
    }

    /// The branches and tags, in the order of their names.
    pub fn references(&self) -> impl Iterator<Item = (&str, &SnapshotReference)> {
        self.refs.iter().map(|(name, reference)| (name.as_str(), &reference.parsed))
    }

    pub fn reference(&self, name: &str) -> Option<&SnapshotReference> {
        self.refs.get(name).map(|reference| &reference.parsed)
    }

    pub fn is_tag(&self, name: &str) -> bool {
        self.reference(name).is_some_and(|reference| !reference.is_branch())
    }

    /// Where a branch or tag points.
    pub fn snapshot_id_of(&self, name: &str) -> Option<i64> {
        self.reference(name).map(|reference| reference.snapshot_id)
    }

    /// In the order in which they were added.
    pub fn snapshots(&self) -> &[Arc<Snapshot>] {
        &self.snapshots
    }

    pub fn snapshot(&self, id: i64) -> Option<&Arc<Snapshot>> {
        self.snapshots.iter().rfind(|snapshot| snapshot.id == id)
    }

    /// The snapshot that a commit to `branch` builds on. A missing branch starts from main.
    pub fn tip(&self, branch: &str) -> Result<Option<&Arc<Snapshot>>> {
        let find = |id| self.snapshot(id).ok_or_else(|| error!(CorruptTable, "the current snapshot {id} is missing"));
        self.snapshot_id_of(branch).or(self.snapshot_id_of(MAIN_BRANCH)).map(find).transpose()
    }

    /// `tip`, its parent, and so on back to the first that has expired. It ends even if the parents form a loop.
    pub fn ancestry<'a>(&'a self, tip: Option<&'a Arc<Snapshot>>) -> impl Iterator<Item = &'a Arc<Snapshot>> {
        let by_id: HashMap<_, _> = self.snapshots.iter().map(|snapshot| (snapshot.id, snapshot)).collect();
        std::iter::successors(tip, move |snapshot| by_id.get(&snapshot.parent_id?).copied()).take(self.snapshots.len())
    }

    /// When each snapshot became the current one, oldest first.
    pub fn snapshot_log(&self) -> Vec<SnapshotLog> {
        self.snapshot_log.iter().filter_map(Verbatim::read).collect()
    }

    /// The earlier metadata files that the log names.
    pub fn previous_files(&self) -> Vec<String> {
        self.metadata_log.iter().flatten().filter_map(Verbatim::read).map(|entry| entry.metadata_file).collect()
    }

    /// The snapshots that `base` lacks, oldest first.
    pub fn snapshots_since(&self, base: Option<&Self>) -> Vec<&Arc<Snapshot>> {
        let old: HashSet<_> = base.iter().flat_map(|base| &base.snapshots).map(Arc::as_ptr).collect();
        self.snapshots.iter().filter(|snapshot| !old.contains(&Arc::as_ptr(snapshot))).collect()
    }

    /// Every statistics file, whether or not the table has its snapshot.
    pub fn all_statistics_files(&self) -> HashSet<String> {
        let files = self.statistics.iter().chain(&self.partition_statistics).flatten().filter_map(Verbatim::read);
        files.filter_map(|file| file.statistics_path).collect()
    }

    pub fn statistics_files(&self, snapshot_ids: &HashSet<i64>) -> Vec<String> {
        let files = self.statistics.iter().chain(&self.partition_statistics).flatten().filter_map(Verbatim::read);
        files.filter(|file| snapshot_ids.contains(&file.snapshot_id)).filter_map(|file| file.statistics_path).collect()
    }
}
