//! One snapshot for reading: how it is chosen, and which of its files a scan needs.

mod change_log;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use iceberg::spec::{MAIN_BRANCH, SnapshotLog};
use lakerun_base::error::quoted;
use lakerun_base::secret::is_secret_key;
use lakerun_base::{Properties, Result, error, fail};
use lakerun_model::layout::Layout;
use lakerun_model::predicate::{Predicate, Range};
use lakerun_model::schema::{Type, path_to};
use lakerun_model::transform::Transform;
use lakerun_model::view::change_log::{ChangeLog, Start};
use lakerun_model::view::{
    At, Commit, DataFile, Listing, Naming, Pin, Reference, View, before_history, check_file_count,
};
use lakerun_storage::Storage;

use crate::catalog::Head;
use crate::deletes::DeleteIndex;
use crate::name_mapping::{NAME_MAPPING, NameMapping};
use crate::state::Context;
use lakerun_iceberg_metadata::manifest::entry::{DATA, Entry, Status};
use lakerun_iceberg_metadata::manifest::file::Spec;
use lakerun_iceberg_metadata::manifest::list::{self, Manifest};
use lakerun_iceberg_metadata::metadata::{Metadata, Snapshot};
use lakerun_iceberg_metadata::schema::add_initial_defaults;

#[derive(Clone)]
pub(crate) struct IcebergView {
    context: Arc<Context>,
    head: Arc<Head>,
    snapshot: Option<Arc<Snapshot>>,
    schema_id: i32,
    layout: Layout,
}

/// The log says what was current when, which a rollback makes differ from the line of parents.
fn current_at(metadata: &Metadata, time_ms: i64) -> Result<i64> {
    let mut newest_first = metadata.snapshot_log();
    newest_first.reverse();
    if newest_first.is_empty() {
        let entry = |it: &Arc<Snapshot>| SnapshotLog { snapshot_id: it.id, timestamp_ms: it.timestamp_ms };
        newest_first = metadata.ancestry(metadata.tip(MAIN_BRANCH)?).map(entry).collect();
    }
    match newest_first.iter().find(|entry| entry.timestamp_ms <= time_ms) {
        Some(entry) => Ok(entry.snapshot_id),
        None => Err(before_history(time_ms, newest_first.last().map(|oldest| oldest.timestamp_ms))),
    }
}

/// `None` if the table has no snapshot yet.
fn snapshot_at(metadata: &Metadata, at: &At) -> Result<Option<Arc<Snapshot>>> {
    let id = match at {
        At::Newest => metadata.snapshot_id_of(MAIN_BRANCH),
        At::Reference(name) => match metadata.snapshot_id_of(name) {
            None if name != MAIN_BRANCH => fail!(VersionNotFound, "it has no branch or tag {}", quoted(name)),
            id => id,
        },
        At::Version(id) => Some(*id),
        At::Time(time_ms) => Some(current_at(metadata, *time_ms)?),
        At::Pinned(pin) => pin.version,
    };
    let find = |id| metadata.snapshot(id).cloned().ok_or_else(|| error!(VersionNotFound, "it has no snapshot {id}"));
    id.map(find).transpose()
}

/// A branch has the table's schema. A snapshot from the past has the one that it was made with.
fn schema_id_at(metadata: &Metadata, at: &At, snapshot: Option<&Snapshot>) -> i32 {
    match at {
        At::Pinned(pin) => pin.schema_id,
        At::Newest => metadata.current_schema_id(),
        At::Reference(name) if !metadata.is_tag(name) => metadata.current_schema_id(),
        At::Reference(_) | At::Version(_) | At::Time(_) => {
            snapshot.and_then(|snapshot| snapshot.schema_id).unwrap_or(metadata.current_schema_id())
        }
    }
}

impl IcebergView {
    pub fn new(context: Arc<Context>, head: Arc<Head>, at: &At) -> Result<Self> {
        let metadata = &head.metadata;
        let snapshot = snapshot_at(metadata, at)?;
        let schema_id = schema_id_at(metadata, at, snapshot.as_deref());
        let schema = metadata.schema(schema_id).map_err(|_| error!(VersionNotFound, "it has no schema {schema_id}"))?;
        let fields = schema.fields()?;
        let mut layout = Layout { fields, ..head.layout.clone() };
        layout.partitioning.retain(|field| path_to(&layout.fields, field.source_id).is_some());
        Ok(Self { context, snapshot, schema_id, layout, head })
    }

    fn type_of(&self, id: i32) -> Option<&Type> {
        Some(&path_to(&self.layout.fields, id)?.pop()?.ty)
    }

    fn naming(&self) -> Result<Naming> {
        let mapping = self.head.metadata.property(NAME_MAPPING).map(NameMapping::parse).transpose()?;
        let mut naming =
            Naming { by_id: true, aliases: mapping.unwrap_or_default().names_by_id(), ..Naming::default() };
        add_initial_defaults(&self.layout.fields, &mut naming)?;
        Ok(naming)
    }

    async fn manifests(&self, storage: &Storage) -> Result<Arc<Vec<Manifest>>> {
        match &self.snapshot {
            Some(snapshot) => self.context.manifests.list(storage, snapshot).await,
            None => Ok(Arc::default()),
        }
    }

    /// With `added_by`, only the files that this snapshot has added.
    async fn files(&self, predicate: &Predicate, added_by: Option<i64>) -> Result<Listing> {
        self.context.catalog.check_may_plan()?;
        let storage = self.context.catalog.storage(&self.head.layout).await?;
        let mut manifests = self.manifests(&storage).await?;
        if let Some(id) = added_by {
            manifests = Arc::new(manifests.iter().filter(|manifest| manifest.snapshot_id == id).cloned().collect());
        }
        let specs = Spec::all_of(&self.head.metadata, &manifests)?;
        let read = |index: usize| {
            let manifest = &manifests[index];
            let spec = &specs[&manifest.spec_id];
            self.read_matching(&storage, spec, manifest, predicate).map_ok(move |entries| (spec, entries))
        };
        let reads: Vec<_> = (0..manifests.len()).map(read).collect();
        let mut matching = futures::stream::iter(reads).buffered(list::read_at_once(&manifests));
        let mut data = Vec::new();
        let mut deletes = DeleteIndex::default();
        let mut count = 0;
        while let Some((spec, mut entries)) = matching.try_next().await? {
            entries
                .retain(|entry| added_by.is_none() || (entry.status == Status::Added && entry.snapshot_id == added_by));
            count += entries.len();
            check_file_count(count)?;
            for entry in entries {
                if entry.content != DATA {
                    deletes.add(spec, entry)?;
                    continue;
                }
                let values = spec.fields.iter().zip(&entry.partition);
                let identities = values.filter(|((field, _), _)| field.transform == Transform::Identity);
                let constants = identities.map(|((field, _), value)| (field.source_id, value.clone())).collect();
                let file = entry.to_file()?;
                data.push(DataFile { constants, scope: (spec.id, entry.partition), ..file });
            }
        }
        drop(matching);
        let files = deletes.attach(data, &self.layout.fields, &self.head.metadata)?;
        Ok(Listing { storage, naming: self.naming()?, files })
    }

    /// A manifest's live entries, without those whose partition or statistics rule out `predicate`.
    async fn read_matching(
        &self,
        storage: &Storage,
        spec: &Spec,
        manifest: &Manifest,
        predicate: &Predicate,
    ) -> Result<Vec<Entry>> {
        let dropped_column = Type::Opaque(String::new());
        let sources =
            spec.fields.iter().map(|(field, _)| (field, self.type_of(field.source_id).unwrap_or(&dropped_column)));
        let on_partitions = predicate.on_partitions(&sources.collect::<Vec<_>>());
        if !manifest.may_have_live_files() || !spec.may_match(manifest, &on_partitions) {
            return Ok(vec![]);
        }
        let types: HashMap<_, _> = predicate.ids().into_iter().filter_map(|id| Some((id, self.type_of(id)?))).collect();
        let may_match = |entry: &Entry| {
            let column = |id| types.get(&id).map(|ty| entry.range_of(id, ty)).unwrap_or_default();
            entry.is_live()
                && on_partitions.may_match(&|index| Range::only(entry.partition[index as usize].as_ref()))
                && (entry.content != DATA || predicate.may_match(&column))
        };
        let entries = self.context.manifests.entries(storage, spec, manifest).await?;
        Ok(entries.iter().filter(|entry| may_match(entry)).cloned().collect())
    }
}

#[async_trait]
impl View for IcebergView {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn pin(&self) -> Pin {
        let version = self.snapshot.as_ref().map(|snapshot| snapshot.id);
        Pin { uuid: self.layout.uuid.clone(), version, schema_id: self.schema_id }
    }

    fn properties(&self) -> Properties {
        self.head.metadata.properties().into_iter().filter(|(key, _)| !is_secret_key(key)).collect()
    }

    async fn list(&self, predicate: &Predicate) -> Result<Listing> {
        self.files(predicate, None).await
    }

    async fn change_log(&self, start: Start) -> Result<ChangeLog> {
        change_log::read(self, start).await
    }

    async fn delete_files(&self) -> Result<Vec<String>> {
        let storage = self.context.catalog.storage(&self.head.layout).await?;
        let mut uris = Vec::new();
        for manifest in self.manifests(&storage).await?.iter().filter(|manifest| manifest.content != DATA) {
            let spec = Spec::new(&self.head.metadata, manifest.spec_id)?;
            let entries = self.context.manifests.entries(&storage, &spec, manifest).await?;
            uris.extend(entries.iter().filter(|entry| entry.is_live()).map(|entry| entry.path.clone()));
            check_file_count(uris.len())?;
        }
        Ok(uris)
    }

    async fn history(&self, most: usize) -> Result<Vec<Commit>> {
        Ok(self.head.metadata.ancestry(self.snapshot.as_ref()).take(most).map(commit_of).collect())
    }

    fn undone(&self) -> Vec<Commit> {
        let metadata = &self.head.metadata;
        let undone =
            crate::history::undone(metadata).unwrap_or_default().into_iter().filter(|(_, is_undone)| *is_undone);
        let mut commits: Vec<_> = undone.filter_map(|(id, _)| metadata.snapshot(id)).map(commit_of).collect();
        commits.sort_by_key(|commit| std::cmp::Reverse((commit.time_ms, commit.version)));
        commits
    }

    fn format_version(&self) -> String {
        (self.head.metadata.format_version() as u8).to_string()
    }

    fn references(&self) -> Vec<Reference> {
        let references = self.head.metadata.references();
        references
            .map(|(name, it)| Reference { name: name.into(), is_tag: !it.is_branch(), version: it.snapshot_id })
            .collect()
    }
}

fn commit_of(snapshot: &Arc<Snapshot>) -> Commit {
    let mut properties = snapshot.summary.clone();
    let operation = properties.remove("operation").unwrap_or_default();
    Commit { version: snapshot.id, time_ms: snapshot.timestamp_ms, operation, properties }
}
