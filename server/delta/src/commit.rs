//! Turns a change into the actions of one commit.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use deltalake::kernel::{Add, AddCDCFile, CommitInfo, Transaction};
use deltalake::protocol::{DeltaOperation, SaveMode};
use lakerun_base::ambient::now_ms;
use lakerun_base::{Error, Properties, Result, error, fail};
use lakerun_model::change::{Change, Operation, Removal, Sequence};
use lakerun_model::layout::{Layout, StagedFile};
use lakerun_model::predicate::Predicate;
use lakerun_model::table::Try;
use serde_json::json;

use crate::entry_writer::{self, EntryWriter};
use crate::file_lists::Sought;
use crate::folder::LogFolder;
use crate::live_file::{CLUSTERING_PROVIDER, LiveFile, Stats};
use crate::log::Head;
use crate::metadata::Metadata;
use crate::partitions::{partition_values, unzoned_partitions};
use crate::paths::{relative_path, resolve};
use crate::protocol::is_protocol_request;
use crate::row_ids::RowIds;
use crate::schema::{MAX_COLUMN_ID, schema_string};
use crate::stats_writer::{StatsWriter, follow_stats_columns};

/// The keys of `commitInfo` that readers give a meaning, and mostly a type other than text.
const RESERVED: &[&str] = &[
    "engineInfo",
    "inCommitTimestamp",
    "isBlindAppend",
    "isolationLevel",
    "job",
    "kernelVersion",
    "notebook",
    "operation",
    "operationMetrics",
    "operationParameters",
    "readVersion",
    "tags",
    "timestamp",
    "txnId",
    "version",
];

pub(crate) fn check_properties(properties: &Properties) -> Result<()> {
    match properties.keys().find(|key| RESERVED.contains(&key.as_str())) {
        Some(key) => fail!(InvalidRequest, "the property {key} is one that Delta writes itself"),
        None => Ok(()),
    }
}

/// With no `base`, the commit creates the table.
pub(crate) async fn prepare(folder: &LogFolder, base: Option<&Head>, change: &Change<'_>) -> Result<Box<dyn Try>> {
    let now = now_ms();
    let removed = match base {
        Some(base) => removed_files(base, change).await?,
        None => vec![],
    };
    let data_change = change.operation != Operation::Compact;

    let mut entry =
        EntryWriter::new(commit_info(base, change, removed.len(), now)?, RowIds::after(base, change.layout)?)?;
    if let Some(metadata) = new_metadata(base, change, now)? {
        entry.push_metadata(base, change.layout, &metadata)?;
    }
    for (writer, number) in change.sequence.into_iter().flat_map(Sequence::numbers) {
        entry.push(Transaction::new_with_last_update(writer, number, Some(now)))?;
    }
    let edits = change.edits_by_file();
    for file in &removed {
        // Trino replays a commit's lines in their order, by path alone.
        entry.push(file.to_remove(now, data_change))?;
        if let Some(Some(deletes)) = edits.get(resolve(&file.path, &folder.location).as_str()) {
            entry.push(file.to_add_with_deletes(deletes, now)?)?;
        }
    }

    let kept_values = match change.removal {
        Removal::Rows => unzoned_partitions(change.layout, removed.iter().filter_map(|file| file.partition_values())),
        _ => HashMap::new(),
    };
    let values_of = |file: &StagedFile| match kept_values.get(&file.partition) {
        Some(values) => Ok(values.clone()),
        None => partition_values(change.staged, &file.partition),
    };
    let stats = StatsWriter::new(change.staged)?.with_order_of(change.layout);
    for file in change.files {
        entry.push(Add {
            path: relative_path(&file.uri, &change.staged.location),
            partition_values: values_of(file)?,
            size: file.bytes as i64,
            modification_time: now,
            data_change,
            stats: Some(stats.json(file)?),
            clustering_provider: file.order_id.map(|_| CLUSTERING_PROVIDER.into()),
            ..Add::default()
        })?;
    }
    for file in change.feed {
        entry.push(AddCDCFile {
            path: relative_path(&file.uri, &change.staged.location),
            partition_values: values_of(file)?,
            size: file.bytes as i64,
            data_change: false,
            tags: None,
        })?;
    }
    Ok(Box::new(entry.into_try(folder, base, change.tag)?))
}

async fn removed_files(base: &Head, change: &Change<'_>) -> Result<Vec<Arc<LiveFile>>> {
    match change.removal {
        Removal::Nothing => Ok(vec![]),
        Removal::Everything => {
            base.files.filter_map(sought(base, Predicate::Anything, Stats::Skip), |file| Ok(Some(file.clone()))).await
        }
        Removal::Partitions => files_in_written_partitions(base, change).await,
        Removal::Rows => edited_files(base, change).await,
    }
}

fn sought(base: &Head, partitions: Predicate, stats: Stats) -> Sought {
    Sought { version: base.version, layout: base.layout.clone(), partitions, stats }
}

async fn files_in_written_partitions(base: &Head, change: &Change<'_>) -> Result<Vec<Arc<LiveFile>>> {
    let written: HashSet<_> = change.partitions().into_iter().cloned().collect();
    let sought = sought(base, Predicate::in_partitions(written.iter()), Stats::Skip);
    let layout = base.layout.clone();
    let if_written = move |file: &Arc<LiveFile>| {
        let unreadable = || error!(CorruptTable, "the partition of {} cannot be read", file.path);
        Ok(written.contains(file.partition(&layout).ok_or_else(unreadable)?).then(|| file.clone()))
    };
    base.files.filter_map(sought, if_written).await
}

async fn edited_files(base: &Head, change: &Change<'_>) -> Result<Vec<Arc<LiveFile>>> {
    if change.edits.is_empty() {
        return Ok(vec![]);
    }
    let edited: HashSet<_> = change.edits.iter().map(|edit| edit.uri.clone()).collect();
    let partitions: foldhash::HashSet<_> = change.edits.iter().map(|edit| &edit.scope.1).cloned().collect();
    let sought = sought(base, Predicate::in_partitions(partitions.iter()), Stats::Read);
    let layout = base.layout.clone();
    let location = base.snapshots.folder.location.clone();
    let if_edited = move |file: &Arc<LiveFile>| {
        // Comparing partitions first saves resolving every path.
        let is_elsewhere = file.partition(&layout).is_some_and(|partition| !partitions.contains(partition));
        Ok((!is_elsewhere && edited.contains(&resolve(&file.path, &location))).then(|| file.clone()))
    };
    let files = base.files.filter_map(sought, if_edited).await?;
    change.check_edited(files.len())?;
    Ok(files)
}

pub(crate) fn partition_columns(layout: &Layout) -> Result<Vec<String>> {
    layout.partitioning.iter().map(|field| Ok(layout.source_of(field)?.name.clone())).collect()
}

fn commit_info(base: Option<&Head>, change: &Change, removed_files: usize, now: i64) -> Result<CommitInfo> {
    let appends = change.removal == Removal::Nothing;
    let (operation, parameters) = match change.operation {
        Operation::Compact | Operation::RewriteManifests => ("OPTIMIZE", HashMap::new()),
        Operation::Delete => ("DELETE", HashMap::new()),
        Operation::Update => ("UPDATE", HashMap::new()),
        Operation::Write if change.removal == Removal::Rows => ("MERGE", HashMap::new()),
        Operation::Write | Operation::Overwrite | Operation::Import => {
            let write = DeltaOperation::Write {
                mode: if appends { SaveMode::Append } else { SaveMode::Overwrite },
                partition_by: Some(partition_columns(change.layout)?),
                predicate: None,
            };
            ("WRITE", write.operation_parameters().map_err(Error::internal)?)
        }
    };
    let metrics = json!({
        "numFiles": change.files.len().to_string(),
        "numOutputRows": change.files.iter().map(|file| file.rows).sum::<u64>().to_string(),
        "numOutputBytes": change.files.iter().map(|file| file.bytes).sum::<u64>().to_string(),
        "numRemovedFiles": removed_files.to_string(),
    });
    let mut commit = entry_writer::commit_info(base, change.layout, change.tag, now);
    commit.operation = Some(operation.into());
    commit.operation_parameters = Some(parameters);
    commit.is_blind_append = Some(appends);
    commit.info.insert("operationMetrics".into(), metrics);
    commit.info.extend(change.properties.iter().map(|(key, value)| (key.clone(), value.clone().into())));
    Ok(commit)
}

pub(crate) fn has_same_schema(a: &Layout, b: &Layout) -> bool {
    a.fields == b.fields && a.partitioning == b.partitioning && a.identities == b.identities
}

/// `None` if the table's definition stays as it is.
fn new_metadata(base: Option<&Head>, change: &Change, now: i64) -> Result<Option<Metadata>> {
    let layout = change.layout;
    let mut metadata = match base {
        Some(base) if has_same_schema(&base.layout, layout) => return Ok(None),
        Some(base) => {
            let mut metadata = Metadata::clone(&base.metadata);
            follow_stats_columns(&mut metadata.configuration, &base.layout, layout);
            metadata
        }
        None => {
            let stored = layout.properties.iter().filter(|(key, _)| !is_protocol_request(key));
            let configuration = stored.map(|(key, value)| (key.clone(), value.clone().into())).collect();
            Metadata::new(layout.uuid.clone(), configuration, now)
        }
    };
    // A change of partitioning replaces every file, so none is left with a column's narrower type.
    let fields_in_files = match base {
        Some(base) if !change.repartition => base.layout.fields.as_slice(),
        _ => &[],
    };
    metadata.schema_string = schema_string(layout, fields_in_files);
    metadata.partition_columns = partition_columns(layout)?;
    if layout.mapped {
        metadata.configuration.insert(MAX_COLUMN_ID.into(), layout.last_field_id.to_string().into());
    }
    Ok(Some(metadata))
}
