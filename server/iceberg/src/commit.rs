//! One try: a snapshot's files, then the updates that name them.

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use iceberg::TableUpdate;
use iceberg::spec::MAIN_BRANCH;
use lakerun_base::{Error, Result, fail};
use lakerun_model::change::{Change, Operation, Sequence};
use lakerun_model::table::{Sent, Try, TryFiles};
use lakerun_storage::Storage;

use crate::catalog::{Head, Proposal, commit_together};
use crate::evolution::{change_partitioning, change_schema, check_partition_names, create_table, follow_columns};
use crate::properties::sequence_key;
use crate::snapshot::{Link, SnapshotBuilder, Source};
use crate::state::Context;
use lakerun_iceberg_metadata::manifest::list::Manifest;
use lakerun_iceberg_metadata::metadata::{Metadata, Snapshot, Updates};

/// One commit writes its files side by side. A chain of snapshots has two for each.
const WRITES_AT_ONCE: usize = 64;

/// Adds a snapshot for each change, each the parent of the next. `base` is `None` for the commit that creates the
/// table. Nothing is written yet.
pub(crate) async fn prepare(
    context: &Arc<Context>,
    base: Option<Arc<Head>>,
    changes: &[Change<'_>],
) -> Result<Box<dyn Try>> {
    let Some(first) = changes.first() else { fail!(Internal, "a commit has no change") };
    let branch = first.branch.unwrap_or(MAIN_BRANCH);
    let (mut updates, mut metadata) = evolve(base.as_deref(), first)?;
    let spec_id = if first.repartition { metadata.default_spec_id() } else { first.layout.spec_id };

    let storage = context.catalog.storage(first.layout).await?;
    let source = Source { storage: &storage, cache: &context.manifests };
    let base_tip = metadata.tip(branch)?.cloned();
    let mut inherited = match &base_tip {
        Some(parent) => context.manifests.list(&storage, parent).await?,
        None => Arc::default(),
    };
    let mut files = Vec::new();
    for (index, change) in changes.iter().enumerate() {
        let builder = SnapshotBuilder::new(&metadata, change, source, Link { index, count: changes.len() })?;
        let (snapshot, built) = builder.build(metadata.tip(branch)?.map(Arc::as_ref), &inherited, spec_id).await?;
        let mut step = Updates::default();
        let id = snapshot.snapshot_id();
        step.push(TableUpdate::AddSnapshot { snapshot });
        step.set_branch(&metadata, branch, id);
        if let Some(numbers) = change.sequence.map(Sequence::numbers) {
            let updates = numbers.map(|(writer, number)| (sequence_key(&writer), number.to_string())).collect();
            step.push(TableUpdate::SetProperties { updates });
        }
        metadata = metadata.updated(&step, metadata.last_updated_ms())?;
        step.iter().cloned().for_each(|update| updates.push(update));
        inherited = built.manifests;
        files.push(built.contents);
    }
    let tip = metadata.tip(branch)?.cloned().ok_or_else(|| Error::internal("a commit has added no snapshot"))?;
    let proposal =
        Proposal { base, branch: branch.into(), updates, applied: None, snapshot_id: tip.id, tag: first.tag.into() };
    let file_ahead = context.catalog.file_ahead(&proposal)?;
    Ok(Box::new(IcebergTry {
        context: context.clone(),
        storage,
        files,
        base_tip,
        tip,
        manifests: inherited,
        proposal,
        file_ahead,
    }))
}

/// The updates that give the table the change's schema and partitioning, and the metadata after them.
fn evolve(base: Option<&Head>, change: &Change<'_>) -> Result<(Updates, Metadata)> {
    let layout = change.layout;
    let imports = change.operation == Operation::Import;
    let Some(base) = base else {
        let mut updates = create_table(layout)?;
        follow_columns(&mut updates, None, &layout.fields, imports)?;
        let metadata = Metadata::empty()?.updated(&updates, 0)?;
        return Ok((updates, metadata));
    };
    let mut updates = Updates::default();
    if base.layout.fields != layout.fields {
        change_schema(&mut updates, &base.metadata, layout)?;
    }
    if imports || base.layout.fields != layout.fields {
        follow_columns(&mut updates, Some((&base.metadata, &base.layout.fields)), &layout.fields, imports)?;
    }
    if change.repartition {
        change_partitioning(&mut updates, &base.metadata, &layout.partitioning)?;
    }
    if updates.is_empty() {
        return Ok((updates, base.metadata.clone()));
    }
    let metadata = base.metadata.updated(&updates, base.metadata.last_updated_ms())?;
    check_partition_names(&metadata, &layout.fields)?;
    Ok((updates, metadata))
}

struct IcebergTry {
    context: Arc<Context>,
    storage: Storage,
    /// For each snapshot, the location and content of each of its files.
    files: Vec<Vec<(String, Bytes)>>,
    base_tip: Option<Arc<Snapshot>>,
    /// The last snapshot that it adds, and the manifests of that.
    tip: Arc<Snapshot>,
    manifests: Arc<Vec<Manifest>>,
    proposal: Proposal,
    file_ahead: Option<String>,
}

#[async_trait]
impl Try for IcebergTry {
    fn files(&self, change: usize) -> TryFiles {
        TryFiles {
            metadata: self
                .files
                .get(change)
                .into_iter()
                .flatten()
                .map(|(uri, _)| uri)
                .chain(&self.file_ahead)
                .cloned()
                .collect(),
            scratch: self.context.catalog.scratch_files(&self.proposal.tag),
            tag: Some(self.proposal.tag.clone()),
        }
    }

    async fn write_files(&self) -> Result<()> {
        let puts: Vec<_> =
            self.files.iter().flatten().map(|(uri, content)| self.storage.put(uri, vec![content.clone()])).collect();
        futures::stream::iter(puts).buffer_unordered(WRITES_AT_ONCE).try_collect().await
    }

    async fn send(&self) -> Sent {
        let sent = self.context.catalog.commit(&self.proposal).await;
        if let Sent::Accepted | Sent::Landed(_) = sent {
            self.context.manifests.keep_list(&self.tip, self.manifests.clone(), self.base_tip.as_deref());
        }
        sent
    }

    async fn send_with(&self, others: &[&dyn Try]) -> Sent {
        let others = others.iter().map(|other| (*other as &dyn Any).downcast_ref::<Self>());
        match [Some(self)]
            .into_iter()
            .chain(others)
            .map(|it| Some((&*it?.context.catalog, &it?.proposal)))
            .collect::<Option<Vec<_>>>()
        {
            Some(parts) => commit_together(&parts).await,
            None => Sent::Refused(Error::internal("tables of two formats were committed together")),
        }
    }

    async fn retract(&self) -> Result<()> {
        self.context.catalog.retract(&self.proposal).await
    }
}
