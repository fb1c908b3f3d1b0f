//! An Iceberg table behind the format seam.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use iceberg::spec::{FormatVersion, MAIN_BRANCH};
use lakerun_base::cache::Cache;
use lakerun_base::{Properties, Result, fail};
use lakerun_model::change::{Change, DeleteStyle, Removal, RowChanges};
use lakerun_model::format::Format;
use lakerun_model::history::{Base, Sighting, Touched, Trace};
use lakerun_model::layout::{Layout, property};
use lakerun_model::recent::Seen;
use lakerun_model::schema::Field;
use lakerun_model::table::{State, Table, Try};
use lakerun_model::view::{At, View};
use lakerun_storage::Storage;

use crate::base::IcebergBase;
use crate::catalog::{Catalog, Head};
use crate::layout::draft;
use crate::pointer::Pointer;
use crate::properties::{CREATED_FOR, sequence_key};
use crate::puffin::Puffin;
use crate::state::{Context, IcebergState};
use crate::view::IcebergView;
use crate::{commit, history, manifest_rewrite, summary};
use lakerun_iceberg_metadata::manifest::cache::ManifestCache;
use lakerun_iceberg_metadata::schema;

pub struct IcebergTable {
    pub(crate) context: Arc<Context>,
}

impl IcebergTable {
    pub fn new(catalog: impl Catalog + 'static, cache: Cache) -> Self {
        Self { context: Arc::new(Context { catalog: Box::new(catalog), manifests: ManifestCache(cache) }) }
    }

    /// The table as a pointer has it, which need not be the newest.
    pub async fn view_at(&self, pointer: &Pointer, at: &At) -> Result<Arc<dyn View>> {
        let Some(head) = self.context.catalog.head_at(pointer).await? else {
            fail!(Unavailable, "its metadata file has just gone")
        };
        Ok(Arc::new(IcebergView::new(self.context.clone(), head, at)?))
    }

    pub async fn head(&self) -> Result<Option<Arc<Head>>> {
        self.context.catalog.head().await
    }

    fn state(&self, head: Arc<Head>, branch: Option<&str>) -> Box<dyn State> {
        Box::new(IcebergState { context: self.context.clone(), head, branch: branch.unwrap_or(MAIN_BRANCH).into() })
    }
}

#[async_trait]
impl Table for IcebergTable {
    fn format(&self) -> Format {
        Format::Iceberg
    }

    async fn storage(&self, layout: &Layout) -> Result<Storage> {
        self.context.catalog.storage(layout).await
    }

    async fn load(&self, branch: Option<&str>) -> Result<Option<Box<dyn State>>> {
        Ok(self.context.catalog.head().await?.map(|head| self.state(head, branch)))
    }

    fn recent(&self, branch: Option<&str>) -> Option<Seen<Box<dyn State>>> {
        Some(self.context.catalog.recent_head()?.map(|head| self.state(head, branch)))
    }

    async fn view(&self, at: &At) -> Result<Option<Arc<dyn View>>> {
        let Some(head) = self.context.catalog.head_for_reading().await? else { return Ok(None) };
        Ok(Some(Arc::new(IcebergView::new(self.context.clone(), head, at)?)))
    }

    async fn check_run(&self, properties: &Properties, new_table: Option<&Properties>) -> Result<()> {
        if let Some(table_properties) = new_table {
            draft(vec![], &[], table_properties)?;
        }
        summary::check_properties(properties)?;
        self.context.catalog.check_commits().await
    }

    async fn define(&self, fields: Vec<Field>, partition_by: &[String], properties: &Properties) -> Result<Layout> {
        let properties = self.context.catalog.new_table_properties(properties).await?;
        self.context.catalog.stage(draft(fields, partition_by, &properties)?).await
    }

    async fn create_empty(&self, layout: &Layout) -> Result<Layout> {
        self.context.catalog.create_empty(layout).await
    }

    async fn find_again(&self, layout: &Layout) -> Result<bool> {
        self.context.catalog.find_again(layout).await
    }

    async fn prepare_creation(&self, change: &Change<'_>) -> Result<Box<dyn Try>> {
        commit::prepare(&self.context, None, std::slice::from_ref(change)).await
    }

    async fn tidy(&self, _: i64) -> Result<()> {
        // Manifests are merged as part of a commit.
        Ok(())
    }
}

#[async_trait]
impl State for IcebergState {
    fn layout(&self) -> &Layout {
        &self.head.layout
    }

    fn base(&self) -> Base {
        IcebergBase::of(&self.head, &self.branch).to_base()
    }

    fn is_after(&self, base: &Base) -> Result<bool> {
        let then = IcebergBase::read(base)?;
        let now = IcebergBase::of(&self.head, &self.branch);
        if now.file_number == 0 {
            // A REST catalog numbers no versions, and neither does format version 1.
            let essence = |it: &IcebergBase| (it.snapshot, it.sequence_number, it.schema_id, it.spec_id);
            return Ok(essence(&now) != essence(&then));
        }
        Ok(now.file_number > then.file_number || now.sequence_number > then.sequence_number)
    }

    fn has_branch(&self) -> bool {
        self.head.metadata.snapshot_id_of(&self.branch).is_some()
    }

    fn check_features(&self, removal: Removal) -> Result<()> {
        if removal == Removal::Rows {
            self.context.catalog.check_may_plan()?;
        }
        let metadata = &self.head.metadata;
        if metadata.is_tag(&self.branch) {
            fail!(InvalidRequest, "{:?} is a tag, and only a branch takes commits", self.branch);
        }
        schema::check_defaults(&self.head.layout.fields)?;
        if metadata.property("encryption.key-id").is_some() {
            fail!(UnsupportedTable, "the Iceberg table is encrypted");
        }
        Ok(())
    }

    fn row_changes(&self, operation: &str) -> RowChanges {
        let mode_of = |operation: &str| self.head.layout.properties.get(&format!("write.{operation}.mode"));
        let mode = mode_of(operation).or(mode_of("merge"));
        let version = self.head.metadata.format_version();
        let marks = match version {
            FormatVersion::V1 => DeleteStyle::Copy,
            FormatVersion::V2 => DeleteStyle::PositionFiles,
            FormatVersion::V3 => DeleteStyle::Vectors(&Puffin),
        };
        let copies = mode.is_some_and(|mode| mode.eq_ignore_ascii_case("copy-on-write"));
        let deletes = if copies { DeleteStyle::Copy } else { marks };
        RowChanges { deletes, marks, feed: false, lineage: version >= FormatVersion::V3 }
    }

    fn awaits_first_commit(&self, uuid: &str) -> bool {
        let metadata = &self.head.metadata;
        metadata.property(CREATED_FOR) == Some(uuid)
            && metadata.snapshots().is_empty()
            && metadata.last_sequence_number() == 0
            && metadata.schemas().len() == 1
    }

    async fn manifests_to_rewrite(&self) -> Result<usize> {
        let Some(tip) = self.head.metadata.tip(&self.branch)? else { return Ok(0) };
        let manifests = self.context.manifests.list(&self.storage().await?, tip).await?;
        Ok(manifest_rewrite::choose(&self.head.metadata, &manifests)?.len())
    }

    fn view(&self) -> Result<Arc<dyn View>> {
        let at = if self.has_branch() { At::Reference(self.branch.clone()) } else { At::Newest };
        Ok(Arc::new(IcebergView::new(self.context.clone(), self.head.clone(), &at)?))
    }

    async fn sequence(&self, writer: &str) -> Result<Option<i64>> {
        property(&self.head.metadata.properties(), &sequence_key(writer))
    }

    async fn trace(&self, run_id: &str, uuid: &str, base: Option<&Base>) -> Result<Trace> {
        Ok(history::trace(&self.head, &self.branch, run_id, uuid, IcebergBase::read_optional(base)?.as_ref()))
    }

    async fn find_run(&self, run_id: &str, uuid: &str, base: Option<&Base>) -> Result<Sighting> {
        Ok(history::find_run(self, run_id, uuid, IcebergBase::read_optional(base)?.as_ref()))
    }

    async fn touched_since(&self, base: Option<&Base>) -> Result<Touched> {
        history::touched_since(self, IcebergBase::read_optional(base)?.as_ref()).await
    }

    async fn find_files(&self, uris: &HashSet<&str>, _: Option<&Base>) -> Result<Option<i64>> {
        history::find_files(self, uris).await
    }

    fn versions_per_try(&self) -> usize {
        self.context.catalog.snapshots_per_commit()
    }

    async fn prepare(&self, changes: &[Change<'_>]) -> Result<Box<dyn Try>> {
        commit::prepare(&self.context, Some(self.head.clone()), changes).await
    }

    async fn announce(&self, tag: &str) -> Result<()> {
        self.context.catalog.announce(&self.head, tag).await
    }
}
