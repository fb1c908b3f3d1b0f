//! One version for reading: how it is chosen, and which of its files a scan needs.

mod change_log;

use std::cell::LazyCell;
use std::sync::Arc;

use async_trait::async_trait;
use delta_kernel::table_features::ColumnMappingMode;
use deltalake::kernel::Protocol;
use lakerun_base::secret::is_secret_key;
use lakerun_base::{Properties, Reason, Result, error, fail};
use lakerun_model::layout::Layout;
use lakerun_model::predicate::{Predicate, Range};
use lakerun_model::schema::descendants;
use lakerun_model::view::change_log::{ChangeLog, Start};
use lakerun_model::view::{At, Commit, DataFile, Listing, Naming, Pin, View, check_file_count};
use serde_json::Value;

use crate::file_lists::{FileLists, Sought};
use crate::live_file::{LiveFile, Stats};
use crate::log::Head;
use crate::metadata::{COMMENT, DESCRIPTION, Metadata};
use crate::paths::resolve;
use crate::properties::switches;
use crate::snapshots::Snapshots;
use crate::stats::range_in;
use crate::timeline::Timeline;
use crate::vectors;

pub(crate) struct DeltaView {
    snapshots: Arc<Snapshots>,
    files: Arc<FileLists>,
    version: i64,
    format_version: String,
    pub metadata: Arc<Metadata>,
    layout: Arc<Layout>,
}

fn format_version(protocol: &Protocol) -> String {
    format!("reader {}, writer {}", protocol.min_reader_version(), protocol.min_writer_version())
}

impl DeltaView {
    pub fn of(head: &Head) -> Self {
        Self {
            snapshots: head.snapshots.clone(),
            files: head.files.clone(),
            version: head.version,
            format_version: head.protocol().map(format_version).unwrap_or_default(),
            metadata: head.metadata.clone(),
            layout: head.layout.clone(),
        }
    }

    pub async fn at(head: &Head, at: &At) -> Result<Self> {
        let newest = Self::of(head);
        let version = match at {
            At::Newest => head.version,
            At::Reference(_) => fail!(InvalidRequest, "Delta tables have no branches"),
            At::Version(version) => *version,
            At::Time(time_ms) => newest.timeline()?.version_at(*time_ms).await?,
            At::Pinned(pin) => pin.version.unwrap_or(-1),
        };
        if version == head.version {
            return Ok(newest);
        }
        if !(0..head.version).contains(&version) {
            fail!(VersionNotFound, "it has no version {version}; the newest is {}", head.version);
        }
        newest.earlier(version).await
    }

    async fn earlier(&self, version: i64) -> Result<Self> {
        let snapshots = self.snapshots.clone();
        let definition = match snapshots.definition(Some(version)).await {
            Ok(definition) => definition,
            Err(error) if error.reason == Reason::CorruptTable && !snapshots.folder.has_first_commit().await? => {
                fail!(VersionNotFound, "version {version} has been cleaned out of its log")
            }
            Err(error) => return Err(error),
        };
        let layout = definition.layout(&snapshots.folder.location)?;
        Ok(Self {
            snapshots,
            files: self.files.clone(),
            version,
            format_version: format_version(&definition.protocol),
            metadata: Arc::new(definition.metadata),
            layout: Arc::new(layout),
        })
    }

    pub fn timeline(&self) -> Result<Timeline<'_>> {
        Timeline::new(&self.snapshots.folder, self.version, &self.layout)
    }

    async fn files(&self, predicate: &Predicate, stats: Stats) -> Result<Listing> {
        let layout = self.layout.clone();
        let sources = layout.partitioning.iter().map(|field| Ok((field, &layout.source_of(field)?.ty)));
        let partitions = predicate.on_partitions(&sources.collect::<Result<Vec<_>>>()?);
        let sought = Sought { version: self.version, layout: layout.clone(), partitions, stats };
        let predicate = predicate.clone();
        let mut count = 0;
        let if_matching = move |file: &Arc<LiveFile>| {
            let matching = data_file(file, &layout, &predicate)?;
            count += usize::from(matching.is_some());
            check_file_count(count)?;
            Ok(matching)
        };
        Ok(self.listing(self.files.filter_map(sought, if_matching).await?))
    }

    fn listing(&self, files: Vec<DataFile>) -> Listing {
        let names =
            descendants(&self.layout.fields).into_iter().map(|field| (field.id, vec![field.stored_name().into()]));
        let by_id =
            self.layout.mapped && switches(&self.layout.properties).column_mapping_mode == Some(ColumnMappingMode::Id);
        let naming = Naming { by_id, aliases: names.collect(), ..Naming::default() };
        Listing { storage: self.snapshots.folder.storage.clone(), naming, files }
    }
}

/// `None` if no row of the file can match.
pub(crate) fn data_file(file: &LiveFile, layout: &Layout, predicate: &Predicate) -> Result<Option<DataFile>> {
    let damaged = |what: &str| error!(CorruptTable, "the log's {what} for {} cannot be read", file.path);
    let partition = file.partition(layout).ok_or_else(|| damaged("partition values"))?;
    let values = || layout.partitioning.iter().map(|field| field.source_id).zip(partition);
    let constant = |id| values().find(|(own, _)| *own == id).map(|(_, value)| Range::only(value.as_ref()));
    // Most files are ruled out before their statistics are parsed.
    if !predicate.may_match(&|id| constant(id).unwrap_or_default()) {
        return Ok(None);
    }
    let stats = LazyCell::new(|| {
        file.stats.as_deref().and_then(|stats| serde_json::from_str::<Value>(stats).ok()).unwrap_or_default()
    });
    if !predicate.may_match(&|id| constant(id).or_else(|| range_in(&stats, &layout.fields, id)).unwrap_or_default()) {
        return Ok(None);
    }
    let bytes = file.size.try_into().map_err(|_| damaged("size"))?;
    let mut positions = Vec::new();
    let mut deleted_share = 0.0;
    if let Some(vector) = &file.deletion_vector {
        positions.push(vectors::positions(vector, &layout.location).ok_or_else(|| damaged("deletion vector"))?);
        deleted_share = stats["numRecords"].as_f64().map_or(1.0, |rows| vector.cardinality as f64 / rows.max(1.0));
    }
    Ok(Some(DataFile {
        deleted_share: deleted_share as f32,
        scope: (0, partition.clone()),
        uri: resolve(&file.path, &layout.location),
        bytes,
        rows: None,
        first_row_id: file.base_row_id(),
        last_update: file.default_row_commit_version(),
        is_clustered_by_another: layout.order.is_some() && file.is_clustered_by_another(),
        order: file.modification_time.unwrap_or(0),
        positions,
        equalities: vec![],
        constants: values().map(|(id, value)| (id, value.clone())).collect(),
    }))
}

#[async_trait]
impl View for DeltaView {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn pin(&self) -> Pin {
        Pin { uuid: self.layout.uuid.clone(), version: Some(self.version), schema_id: 0 }
    }

    fn format_version(&self) -> String {
        self.format_version.clone()
    }

    fn properties(&self) -> Properties {
        let shown = self.metadata.configuration.iter().filter(|(key, _)| !is_secret_key(key));
        let description = self.metadata.other_fields.get(DESCRIPTION).map(|text| (COMMENT, text));
        let shown = shown.map(|(key, value)| (key.as_str(), value)).chain(description);
        shown.filter_map(|(key, value)| Some((key.into(), value.as_str()?.into()))).collect()
    }

    async fn list(&self, predicate: &Predicate) -> Result<Listing> {
        let is_partition_column = |id: &i32| self.layout.partitioning.iter().any(|field| field.source_id == *id);
        let stats = if predicate.ids().iter().all(is_partition_column) { Stats::Skip } else { Stats::Read };
        self.files(predicate, stats).await
    }

    async fn list_counted(&self, predicate: &Predicate) -> Result<Listing> {
        self.files(predicate, Stats::Read).await
    }

    async fn change_log(&self, start: Start) -> Result<ChangeLog> {
        change_log::read(self, start).await
    }

    async fn history(&self, most: usize) -> Result<Vec<Commit>> {
        self.timeline()?.history(most).await
    }
}
