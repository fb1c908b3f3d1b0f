//! One name in a catalog of pointers.

use std::sync::Arc;

use async_trait::async_trait;
use lakerun_base::{Result, error, fail};
use lakerun_model::layout::Layout;
use lakerun_model::table::Sent;
use lakerun_storage::{Storage, is_inside};
use parking_lot::Mutex;

use super::catalog::{PointerCatalog, READS};
use crate::catalog::{Catalog, Head, Proposal, SNAPSHOTS_PER_COMMIT, Share, Successor, commit_together};
use crate::folder_files::is_metadata_file;
use crate::layout::with_location;
use crate::pointer_store::{Entry, Identifier, Pointer, Swap};

pub struct PointerTable {
    catalog: Arc<PointerCatalog>,
    identifier: Identifier,
    last_read: Mutex<Option<Arc<Head>>>,
    /// It is in the table only once a pointer names it.
    last_written: Mutex<Option<Arc<Head>>>,
    /// The metadata files that may go once the version in `last_written` has its receipt.
    expired: Mutex<Option<(String, Vec<String>)>>,
}

impl PointerTable {
    pub fn new(catalog: Arc<PointerCatalog>, identifier: Identifier) -> Self {
        Self {
            catalog,
            identifier,
            last_read: Mutex::default(),
            last_written: Mutex::default(),
            expired: Mutex::default(),
        }
    }

    fn pointer_of(&self, head: &Head) -> Pointer {
        let entry = Entry { identifier: self.identifier.clone(), metadata_file: head.uri.clone() };
        Pointer { folder: head.layout.location.clone(), number: head.number, entry: Some(entry) }
    }

    fn successor(proposal: &Proposal) -> Result<Successor> {
        proposal.successor(|location, number| format!("{location}/metadata/{:05}-{}", number - 1, proposal.tag))
    }
}

#[async_trait]
impl Catalog for PointerTable {
    async fn head(&self) -> Result<Option<Arc<Head>>> {
        let mut missing = None;
        for _ in 0..READS {
            let Some(pointer) = self.catalog.pointer(&self.identifier).await? else { return Ok(None) };
            if let Some(head) = self.head_at(&pointer).await? {
                return Ok(Some(head));
            }
            if missing.replace(pointer.clone()) == Some(pointer) {
                fail!(CorruptTable, "the metadata file that the ledger names is missing");
            }
        }
        Err(error!(Unavailable, "its metadata files are deleted faster than they can be read"))
    }

    async fn head_at(&self, pointer: &Pointer) -> Result<Option<Arc<Head>>> {
        let kept = [self.last_read.lock().clone(), self.last_written.lock().clone()];
        let head = match kept.into_iter().flatten().find(|head| self.pointer_of(head) == *pointer) {
            Some(head) => Some(head),
            None => self.catalog.read(pointer).await?.map(Arc::new),
        };
        self.last_read.lock().clone_from(&head);
        Ok(head)
    }

    fn snapshots_per_commit(&self) -> usize {
        SNAPSHOTS_PER_COMMIT
    }

    async fn storage(&self, _: &Layout) -> Result<Storage> {
        Ok(self.catalog.storage.clone())
    }

    async fn check_commits(&self) -> Result<()> {
        // The condition is the database's, so any store will do.
        Ok(())
    }

    async fn stage(&self, draft: Layout) -> Result<Layout> {
        let folder = self.catalog.folder_for(&self.identifier, &draft.uuid)?;
        Ok(with_location(draft, &folder))
    }

    fn scratch_files(&self, _: &str) -> Vec<String> {
        vec![]
    }

    fn file_ahead(&self, proposal: &Proposal) -> Result<Option<String>> {
        Self::successor(proposal).map(|successor| Some(successor.head.uri))
    }

    async fn share(&self, proposal: &Proposal) -> Result<Share> {
        let Successor { head, expired } = Self::successor(proposal)?;
        if proposal.base.is_none() {
            // If the table is there already, the swap then finds its pointer.
            self.catalog.recover(&head.layout.location, false).await?;
        }
        self.catalog.storage.put(&head.uri, vec![head.serialize()?.into()]).await?;
        let swap = Swap { from: proposal.base.as_ref().map(|base| self.pointer_of(base)), to: self.pointer_of(&head) };
        *self.expired.lock() = Some((head.uri.clone(), expired));
        *self.last_written.lock() = Some(head.into());
        Ok(Share::Swap(swap.into()))
    }

    async fn commit_shares(&self, shares: Vec<Share>) -> Sent {
        let swaps =
            shares.into_iter().filter_map(|share| if let Share::Swap(swap) = share { Some(*swap) } else { None });
        match self.catalog.store.swap(&self.catalog.name, &Vec::from_iter(swaps)).await {
            Ok(true) => Sent::Accepted,
            Ok(false) => Sent::Overtaken,
            Err(error) => Sent::Unknown(error),
        }
    }

    async fn commit(&self, proposal: &Proposal) -> Sent {
        commit_together(&[(self, proposal)]).await
    }

    async fn find_again(&self, layout: &Layout) -> Result<bool> {
        Ok(self.catalog.recover(&layout.location, false).await?.is_some())
    }

    async fn retract(&self, _: &Proposal) -> Result<()> {
        // A swap that was made has landed.
        Ok(())
    }

    async fn announce(&self, head: &Head, _: &str) -> Result<()> {
        // Reading the head has written its receipt.
        let Some((_, mut files)) = self.expired.lock().take_if(|(after, _)| *after == head.uri) else { return Ok(()) };
        let folder = &head.layout.location;
        files.retain(|uri| is_metadata_file(uri) && is_inside(uri, folder));
        self.catalog.storage.delete(files, folder).await
    }
}
