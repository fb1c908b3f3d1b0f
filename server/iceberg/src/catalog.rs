//! What a table's folder and its catalogs have in common: each finds the newest metadata, and commits the next.

use std::io::Write;
use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use iceberg::spec::MetadataLog;
use lakerun_base::{Error, Properties, Result};
use lakerun_model::layout::Layout;
use lakerun_model::recent::Seen;
use lakerun_model::table::Sent;
use lakerun_storage::CONCURRENT_REQUESTS;
use lakerun_storage::Storage;

use crate::folder_files::{GZIP, PLAIN};
use crate::layout::layout_of;
use crate::pointer_store::{Pointer, Swap};
use crate::properties::CommitSettings;
use lakerun_iceberg_metadata::metadata::{Metadata, Updates};

/// Where we write the metadata file ourselves.
pub(crate) const SNAPSHOTS_PER_COMMIT: usize = 64;

/// One version of a table's metadata.
pub struct Head {
    pub(crate) metadata: Metadata,
    pub(crate) layout: Layout,
    /// The N of `vN.metadata.json`, or the number of its pointer. Zero in a REST catalog.
    pub(crate) number: i64,
    /// The file that holds it.
    pub(crate) uri: String,
}

impl Head {
    pub(crate) fn new(metadata: Metadata, number: i64, uri: String) -> Result<Self> {
        Ok(Self { layout: layout_of(&metadata)?, metadata, number, uri })
    }

    /// The content of its file.
    pub(crate) fn serialize(&self) -> Result<Vec<u8>> {
        let json = serde_json::to_vec(&self.metadata)?;
        if !self.uri.ends_with(GZIP) {
            return Ok(json);
        }
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&json).and_then(|()| gzip.finish()).map_err(Error::internal)
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn uri(&self) -> &str {
        &self.uri
    }
}

/// A commit as a catalog sees it.
pub struct Proposal {
    /// `None` if the commit creates the table.
    pub(crate) base: Option<Arc<Head>>,
    pub(crate) branch: String,
    pub(crate) updates: Updates,
    /// For a client's commit, the metadata after it, in place of `updates`.
    pub(crate) applied: Option<Metadata>,
    /// The last that the commit adds. Zero if it adds none.
    pub(crate) snapshot_id: i64,
    /// Unique to this try, and part of its files' names.
    pub(crate) tag: String,
}

/// The table after a proposal.
pub(crate) struct Successor {
    pub head: Head,
    /// Files that it drops from the metadata log, and that the table wants deleted.
    pub expired: Vec<String>,
}

impl Proposal {
    /// `stem_of` gives the URI of the metadata file, without its ending, from the table's location and the version's number.
    pub(crate) fn successor(&self, stem_of: impl FnOnce(&str, i64) -> String) -> Result<Successor> {
        let empty = Metadata::empty()?;
        let before = self.base.as_ref().map_or(&empty, |base| &base.metadata);
        let mut metadata = match &self.applied {
            Some(applied) => applied.clone(),
            None => before.updated(&self.updates, before.next_timestamp_ms())?,
        };
        let settings = CommitSettings::read(&metadata.properties())?;
        let mut expired = vec![];
        if let Some(base) = &self.base {
            let previous = MetadataLog { metadata_file: base.uri.clone(), timestamp_ms: before.last_updated_ms() };
            let dropped = metadata.log_previous_file(&previous, settings.previous_versions)?;
            if settings.delete_after_commit {
                expired = dropped;
            }
        }
        let number = self.base.as_ref().map_or(1, |base| base.number + 1);
        let stem = stem_of(metadata.location().unwrap_or_default().trim_end_matches('/'), number);
        let uri = format!("{stem}{}", if settings.gzip { GZIP } else { PLAIN });
        Ok(Successor { head: Head::new(metadata, number, uri)?, expired })
    }
}

/// One table's part in a commit to several.
pub enum Share {
    Swap(Box<Swap>),
    /// A REST catalog's `CommitTableRequest`.
    Request(serde_json::Value),
}

/// What keeps track of a table's newest metadata.
#[async_trait]
pub trait Catalog: Send + Sync {
    /// `None` if there is no table.
    async fn head(&self) -> Result<Option<Arc<Head>>>;

    /// The version that a pointer of this table names. `None` if its file is gone.
    async fn head_at(&self, _: &Pointer) -> Result<Option<Arc<Head>>> {
        Err(Error::internal("this table has no pointer"))
    }

    /// What [`Self::head`] gave a moment ago, if that saves a request.
    fn recent_head(&self) -> Option<Seen<Arc<Head>>> {
        None
    }

    /// How many snapshots one commit may add. Not every catalog keeps more than the last.
    fn snapshots_per_commit(&self) -> usize {
        1
    }

    /// Also finds a table that can be read here, but must be written through its catalog.
    async fn head_for_reading(&self) -> Result<Option<Arc<Head>>> {
        self.head().await
    }

    async fn storage(&self, layout: &Layout) -> Result<Storage>;

    /// Refuses a store in which two commits could both take the same version.
    async fn check_commits(&self) -> Result<()>;

    /// Refuses to list a table's files where the catalog must choose what a reader sees.
    fn check_may_plan(&self) -> Result<()> {
        Ok(())
    }

    /// A new table's properties, with the catalog's defaults and overrides.
    async fn new_table_properties(&self, own: &Properties) -> Result<Properties> {
        Ok(own.clone())
    }

    /// As `Table::create_empty`.
    async fn create_empty(&self, _: &Layout) -> Result<Layout> {
        Err(Error::internal("this table is created by its first commit"))
    }

    /// Settles a new table's ids and location, given a draft that has no location.
    async fn stage(&self, draft: Layout) -> Result<Layout>;

    /// The temporary files that the try named `tag` may leave behind.
    fn scratch_files(&self, tag: &str) -> Vec<String>;

    /// Makes one conditional request, with no retry.
    async fn commit(&self, proposal: &Proposal) -> Sent;

    /// The metadata file that a commit writes before its conditional request, and that is dead if the commit is.
    fn file_ahead(&self, _: &Proposal) -> Result<Option<String>> {
        Ok(None)
    }

    /// Gets a proposal ready for [`Self::commit_shares`]. Nothing becomes visible.
    async fn share(&self, _: &Proposal) -> Result<Share> {
        Err(Error::internal("this table commits alone"))
    }

    /// Makes one conditional request for the shares of several tables of this catalog, with no retry.
    async fn commit_shares(&self, _: Vec<Share>) -> Sent {
        Sent::Refused(Error::internal("this table commits alone"))
    }

    /// As `Table::find_again`.
    async fn find_again(&self, _: &Layout) -> Result<bool> {
        Ok(false)
    }

    /// Removes a metadata file that was written under a number that clean-up had freed.
    async fn retract(&self, proposal: &Proposal) -> Result<()>;

    /// Points readers at `head`, once the try named `tag` has been found in it.
    async fn announce(&self, head: &Head, tag: &str) -> Result<()>;
}

/// Commits to several tables of one catalog at once.
pub(crate) async fn commit_together(parts: &[(&dyn Catalog, &Proposal)]) -> Sent {
    let shares: Vec<_> = parts.iter().map(|(catalog, proposal)| catalog.share(proposal)).collect();
    match (futures::stream::iter(shares).buffered(CONCURRENT_REQUESTS).try_collect().await, parts.first()) {
        (Ok(shares), Some((catalog, _))) => catalog.commit_shares(shares).await,
        (Ok(_), None) => Sent::Accepted,
        (Err(error), _) => Sent::Refused(error),
    }
}
