//! Tables in the Hadoop layout: `metadata/v<N>.metadata.json`, with the newest N in `version-hint.text`.

use std::sync::Arc;

use async_trait::async_trait;
use lakerun_base::{Reason, Result, error, fail};
use lakerun_model::layout::Layout;
use lakerun_model::recent::{LastSeen, Seen};
use lakerun_model::table::Sent;
use lakerun_storage::is_local;
use lakerun_storage::{Created, Stat, Storage, Uri, scratch_files};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::catalog::{Catalog, Head, Proposal, SNAPSHOTS_PER_COMMIT, Successor};
use crate::folder_files::{ENDINGS, FolderFiles, Known, MetadataFile};
use crate::layout::with_location;
use crate::old_files::OldFiles;
use crate::pointer::{Pointer, Receipts};
use crate::properties::DELETE_AFTER_COMMIT;
use lakerun_iceberg_metadata::metadata::Metadata;

/// How often a hint is written again because another writer has committed meanwhile.
const HINT_TRIES: usize = 8;

/// What tells a metadata file from a later one of the same name.
enum Identity {
    Stat(Stat),
    /// From the answer to the request that wrote it.
    Tag(String),
}

/// A metadata file that was read or written.
struct CachedHead {
    head: Arc<Head>,
    identity: Identity,
}

impl CachedHead {
    fn is(&self, file: &MetadataFile) -> bool {
        let is_same_file = match &self.identity {
            Identity::Stat(stat) => stat.is_same_file(&file.stat),
            Identity::Tag(tag) => *tag == file.stat.tag,
        };
        self.head.uri == file.uri && is_same_file
    }
}

pub struct Folder {
    files: FolderFiles,
    last_seen: LastSeen<CachedHead>,
    last_written: Mutex<Option<Arc<CachedHead>>>,
    old_files: OldFiles,
    /// The table's UUID and the number that this server last wrote to the hint. It is locked while one is written.
    hinted: tokio::sync::Mutex<Option<(String, i64)>>,
}

impl Folder {
    pub fn new(location: String, storage: Storage) -> Self {
        Self {
            files: FolderFiles::new(location, storage),
            last_seen: LastSeen::default(),
            last_written: Mutex::default(),
            old_files: OldFiles::default(),
            hinted: Default::default(),
        }
    }

    fn metadata_scratch(&self, tag: &str) -> String {
        self.files.uri(&format!(".lakerun-{tag}-metadata.tmp"))
    }

    fn hint_scratch(&self, tag: &str) -> String {
        self.files.uri(&format!(".lakerun-{tag}-hint.tmp"))
    }

    async fn read(&self, MetadataFile { number, uri, stat }: MetadataFile) -> Result<CachedHead> {
        let content = self.files.storage.get(&uri).await?.ok_or_else(|| error!(Unavailable, "{uri} has just gone"))?;
        let head = Metadata::parse(&content).and_then(|metadata| Head::new(metadata, number, uri.clone()));
        let head = head.map_err(|error| error.about(&uri))?;
        let layout = &head.layout;
        let here = Uri::parse(&self.files.location)?.resolved()?.key();
        if !Uri::parse(&layout.location).and_then(|there| there.resolved()).is_ok_and(|there| there.key() == here) {
            fail!(
                UnsupportedTable,
                "the table at {} was moved or copied: its files are under {}",
                self.files.location,
                layout.location
            );
        }
        Ok(CachedHead { head: Arc::new(head), identity: Identity::Stat(stat) })
    }

    async fn read_named(&self, number: i64, uri: String) -> Result<Arc<Head>> {
        let stat = self.files.storage.stat(&uri).await?.ok_or_else(|| error!(Unavailable, "{uri} has just gone"))?;
        Ok(self.read(MetadataFile { number, uri, stat }).await?.head)
    }

    /// A `ledger` catalog leaves a receipt that names the file.
    ///
    /// Any other counts its files up, but starts again when a table is registered anew. So the highest count and the
    /// latest file are both read, and the metadata's own time decides.
    async fn newest_of_catalog(&self) -> Result<Option<Arc<Head>>> {
        let receipts = Receipts { storage: &self.files.storage, folder: &self.files.location };
        if let Some(Pointer { number, entry: Some(entry), .. }) = receipts.newer_than(0).await? {
            let uri = self.files.uri(entry.metadata_file.rsplit('/').next().unwrap_or_default());
            return self.read_named(number, uri).await.map(Some);
        }
        let counted = |(name, modified): (String, i64)| {
            let count = name.split_once('-')?.0.parse::<u32>().ok()?;
            ENDINGS.iter().any(|ending| name.ends_with(ending)).then_some((count, modified, name))
        };
        let files: Vec<_> =
            self.files.storage.entries(&self.files.uri("")).await?.files.into_iter().filter_map(counted).collect();
        let highest = files.iter().max();
        let latest = files.iter().max_by_key(|(count, modified, _)| (modified, count));
        let mut heads = Vec::new();
        for (count, _, name) in highest.into_iter().chain(latest.filter(|latest| Some(*latest) != highest)) {
            heads.push(self.read_named((*count).into(), self.files.uri(name)).await?);
        }
        let Some(head) = heads.into_iter().rev().max_by_key(|head| head.metadata.last_updated_ms()) else {
            return Ok(None);
        };
        let is_highest = highest.is_some_and(|(count, ..)| i64::from(*count) == head.number);
        let with_its_count = files.iter().filter(|(count, ..)| i64::from(*count) == head.number).count();
        if is_highest && with_its_count > 1 {
            fail!(
                CatalogManaged,
                "only its catalog knows which metadata file {} was committed; use the table's name",
                head.number
            );
        }
        Ok(Some(head))
    }

    fn successor(&self, proposal: &Proposal) -> Result<Successor> {
        proposal.successor(|_, number| self.files.uri(&format!("v{number}")))
    }

    /// Returns the number in the hint. The commits that wait here meanwhile are served by one write.
    async fn write_hint(&self, head: &Head, tag: &str) -> Result<i64> {
        let uuid = &head.layout.uuid;
        let mut hinted = self.hinted.lock().await;
        if let Some((_, number)) = hinted.as_ref().filter(|(table, number)| table == uuid && *number >= head.number) {
            return Ok(*number);
        }
        let later = self.last_seen.get().filter(|seen| seen.head.layout.uuid == *uuid);
        let mut number = later.map_or(head.number, |seen| seen.head.number.max(head.number));
        // Hadoop keeps a checksum beside each local file, and takes a file that differs from it for damaged.
        let checksum = self.files.uri(".version-hint.text.crc");
        if is_local(&checksum) && self.files.storage.stat(&checksum).await?.is_some() {
            self.files.storage.delete(vec![checksum], &head.layout.location).await?;
        }
        // A slow writer can put an old number over a newer one, so each looks again after writing.
        for _ in 0..HINT_TRIES {
            let content = number.to_string().into();
            self.files.storage.replace(&self.files.hint_uri(), content, &self.hint_scratch(tag)).await?;
            *hinted = Some((uuid.clone(), number));
            let Some(newest) = self.files.newest_other_than(number).await? else { break };
            let own = self.last_written.lock().as_ref().map(|written| written.head.number);
            if newest > number && own == Some(newest) {
                // The hint of that commit comes after this one.
                break;
            }
            number = newest;
        }
        Ok(hinted.as_ref().map_or(head.number, |(_, number)| *number))
    }
}

#[async_trait]
impl Catalog for Folder {
    async fn head(&self) -> Result<Option<Arc<Head>>> {
        let asked_at = Instant::now();
        let known = self.last_seen.get().map(|seen| Known {
            number: seen.head.number,
            deletes_eagerly: seen.head.layout.property(DELETE_AFTER_COMMIT).ok().flatten() == Some(true),
        });
        let Some(found) = self.files.newest(known).await? else {
            self.last_seen.set(None, asked_at);
            return Ok(None);
        };
        let kept = [self.last_seen.get(), self.last_written.lock().clone()];
        let cached = match kept.into_iter().flatten().find(|cached| cached.is(&found)) {
            Some(cached) => cached,
            None => Arc::new(self.read(found).await?),
        };
        self.last_seen.set(Some(cached.clone()), asked_at);
        Ok(Some(cached.head.clone()))
    }

    fn recent_head(&self) -> Option<Seen<Arc<Head>>> {
        Some(self.last_seen.recent()?.map(|cached| cached.head.clone()))
    }

    fn snapshots_per_commit(&self) -> usize {
        SNAPSHOTS_PER_COMMIT
    }

    async fn head_for_reading(&self) -> Result<Option<Arc<Head>>> {
        match self.head().await {
            Err(error) if error.reason == Reason::CatalogManaged => self.newest_of_catalog().await,
            head => head,
        }
    }

    async fn storage(&self, _: &Layout) -> Result<Storage> {
        Ok(self.files.storage.clone())
    }

    async fn check_commits(&self) -> Result<()> {
        self.files.storage.check_create(&self.files.location).await
    }

    async fn stage(&self, draft: Layout) -> Result<Layout> {
        Ok(with_location(draft, &self.files.location))
    }

    fn scratch_files(&self, tag: &str) -> Vec<String> {
        scratch_files([self.metadata_scratch(tag), self.hint_scratch(tag)])
    }

    async fn commit(&self, proposal: &Proposal) -> Sent {
        let Successor { head, expired } = match self.successor(proposal) {
            Ok(successor) => successor,
            Err(error) => return Sent::Refused(error),
        };
        let content = match head.serialize() {
            Ok(content) => content,
            Err(error) => return Sent::Refused(error),
        };
        let scratch = self.metadata_scratch(&proposal.tag);
        let created = self.files.storage.publish(&head.uri, content.into(), &scratch).await;
        if let Created::Yes(tag) = &created {
            self.old_files.add(&head, &expired);
            let identity = match tag.clone().filter(|tag| !tag.is_empty()) {
                Some(tag) => Some(Identity::Tag(tag)),
                None => self.files.storage.stat(&head.uri).await.ok().flatten().map(Identity::Stat),
            };
            *self.last_written.lock() = identity.map(|identity| Arc::new(CachedHead { head: head.into(), identity }));
        }
        created.into()
    }

    async fn retract(&self, proposal: &Proposal) -> Result<()> {
        let ours = self.successor(proposal)?.head;
        let Some(content) = self.files.storage.get(&ours.uri).await? else { return Ok(()) };
        // The name may since have gone to a table that was made in place of this one.
        if Metadata::parse(&content)?.uuid() != ours.metadata.uuid() {
            return Ok(());
        }
        self.files.storage.delete(vec![ours.uri], &self.files.location).await
    }

    async fn announce(&self, head: &Head, tag: &str) -> Result<()> {
        let hinted = self.write_hint(head, tag).await?;
        self.old_files.delete_due(&self.files, &head.layout.uuid, hinted).await
    }
}
