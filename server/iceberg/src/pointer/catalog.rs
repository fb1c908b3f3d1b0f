//! One catalog of pointers: finding its tables, and the changes that are no commit.

use std::cmp::Ordering;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use lakerun_base::{Error, Result, error, fail};
use lakerun_iceberg_metadata::metadata::Metadata;
use lakerun_storage::{CONCURRENT_REQUESTS, Storage, Uri, is_inside};

use super::number_in_name;
use super::receipts::Receipts;
use crate::catalog::Head;
use crate::pointer_store::{Entry, Identifier, Pointer, PointerStore, Swap};

/// How often pointers are read again because one was behind its folder, or its file has just been cleaned up.
pub(super) const READS: usize = 8;

pub struct PointerCatalog {
    pub name: String,
    pub warehouse: Uri,
    pub store: Arc<dyn PointerStore>,
    pub storage: Storage,
}

fn is_same_folder(a: &str, b: &str) -> bool {
    let key = |folder| Uri::parse(folder).and_then(|uri| uri.resolved()).map(|uri| uri.key()).ok();
    key(a).is_some() && key(a) == key(b)
}

fn check_receipt(folder: &str, receipt: &Pointer) -> Result<()> {
    let names_outside_file = receipt.entry.as_ref().is_some_and(|entry| !is_inside(&entry.metadata_file, folder));
    if !is_same_folder(folder, &receipt.folder) || names_outside_file {
        fail!(UnsupportedTable, "the table at {folder} was moved or copied: its files are under {}", receipt.folder);
    }
    Ok(())
}

impl PointerCatalog {
    fn receipts<'a>(&'a self, folder: &'a str) -> Receipts<'a> {
        Receipts { storage: &self.storage, folder }
    }

    /// With the table's UUID in it, so that no later table of the same name shares it.
    pub(super) fn folder_for(&self, identifier: &Identifier, uuid: &str) -> Result<String> {
        let Identifier { namespace, name } = identifier;
        let stem = &name[..name.floor_char_boundary(200)];
        Ok(Uri::parse(&format!("{}/{}/{stem}-{uuid}", self.warehouse, namespace.join("/")))?.resolved()?.to_string())
    }

    /// The pointer of each name, all as of one moment, and none behind its folder.
    pub async fn pointers(&self, names: &[Identifier]) -> Result<Vec<Option<Pointer>>> {
        for _ in 0..READS {
            let pointers = self.store.pointers(&self.name, names).await?;
            let looks: Vec<_> = pointers.iter().flatten().map(|pointer| self.catch_up(pointer)).collect();
            let were_behind: Vec<_> = futures::stream::iter(looks).buffered(CONCURRENT_REQUESTS).try_collect().await?;
            if !were_behind.contains(&true) {
                return Ok(pointers);
            }
        }
        fail!(Unavailable, "the ledger keeps falling behind the tables of catalog {}", self.name)
    }

    pub async fn pointer(&self, name: &Identifier) -> Result<Option<Pointer>> {
        Ok(self.pointers(std::slice::from_ref(name)).await?.pop().flatten())
    }

    /// Writes the receipt if it is missing, and returns whether the database had gone back.
    /// A receipt is written after its swap, so it is otherwise never ahead.
    async fn catch_up(&self, seen: &Pointer) -> Result<bool> {
        let receipts = self.receipts(&seen.folder);
        match receipts.newest_number().await?.cmp(&Some(seen.number)) {
            Ordering::Less => return self.write_receipt(seen).await.map(|()| false),
            Ordering::Equal => return Ok(false),
            Ordering::Greater => {}
        }
        let Some(receipt) = receipts.newer_than(seen.number).await? else { return Ok(false) };
        let now = self.store.pointer_at(&seen.folder).await?;
        if now.as_ref().is_some_and(|now| now.number >= receipt.number) {
            return Ok(false);
        }
        self.follow(&seen.folder, now, receipt).await.map(|()| true)
    }

    /// The table that has the name which `receipt` gives, with its own receipt, if the ledger is behind that one too.
    async fn outdated_holder(&self, receipt: &Pointer) -> Result<Option<(Pointer, Pointer)>> {
        let Some(entry) = &receipt.entry else { return Ok(None) };
        let holder = self.store.pointers(&self.name, std::slice::from_ref(&entry.identifier)).await?.pop();
        let Some(holder) = holder.flatten() else { return Ok(None) };
        Ok(self.receipts(&holder.folder).newer_than(holder.number).await?.map(|newer| (holder, newer)))
    }

    /// Makes the pointer of `folder` what its receipt says. Tables that have since given up its name move with it.
    async fn follow(&self, folder: &str, from: Option<Pointer>, receipt: Pointer) -> Result<()> {
        check_receipt(folder, &receipt)?;
        tracing::warn!(catalog = self.name, folder, number = receipt.number, "the ledger was behind a table's folder");
        let mut swaps = vec![Swap { from: from.clone(), to: receipt }];
        while let Some(last) = swaps.last()
            && let Some((holder, newer)) = self.outdated_holder(&last.to).await?
            && !swaps.iter().any(|swap| is_same_folder(&swap.to.folder, &holder.folder))
        {
            check_receipt(&holder.folder, &newer)?;
            swaps.push(Swap { from: Some(holder), to: newer });
        }
        // Another call may have moved the other tables meanwhile.
        if self.store.swap(&self.name, &swaps).await?
            || (swaps.len() > 1 && self.store.swap(&self.name, &swaps[..1]).await?)
            || self.store.pointer_at(folder).await? != from
        {
            return Ok(());
        }
        fail!(
            TableExists,
            "the ledger is behind the table at {folder}, and another table has its name; rename that one"
        )
    }

    /// Brings the pointer of `folder` up to its receipt, also if it has none. Returns the table if that changes it.
    pub async fn recover(&self, folder: &str, dry_run: bool) -> Result<Option<Entry>> {
        // Read in this order, a receipt is ahead only if the database has gone back.
        let Some(receipt) = self.receipts(folder).newer_than(0).await? else { return Ok(None) };
        let known = self.store.pointer_at(folder).await?;
        if known.as_ref().is_some_and(|known| known.number >= receipt.number) {
            return Ok(None);
        }
        let entry = receipt.entry.clone();
        // A late receipt may be all that a purge has left.
        if let Some(entry) = &entry
            && self.storage.stat(&entry.metadata_file).await?.is_none()
        {
            return Ok(None);
        }
        if !dry_run {
            self.follow(folder, known, receipt).await?;
        }
        Ok(entry)
    }

    /// Whether a table has ever been committed in this folder.
    pub async fn has_had(&self, folder: &str) -> Result<bool> {
        Ok(self.store.pointer_at(folder).await?.is_some() || self.receipts(folder).newer_than(0).await?.is_some())
    }

    /// Metadata files of later versions than the folder's pointer. No caller was told that such a commit had landed.
    pub async fn unconfirmed_files(&self, folder: &str) -> Result<Vec<String>> {
        let receipt = self.receipts(folder).newer_than(0).await?;
        let number =
            receipt.into_iter().chain(self.store.pointer_at(folder).await?).map(|it| it.number).max().unwrap_or(0);
        let mut names = self.storage.list(&format!("{folder}/metadata/"), "").await?;
        names.retain(|name| {
            crate::folder_files::is_metadata_file(name) && number_in_name(name).is_some_and(|own| own > number)
        });
        Ok(names.into_iter().map(|name| format!("{folder}/metadata/{name}")).collect())
    }

    /// `None` if the file is gone, or the table is dropped.
    pub async fn read(&self, pointer: &Pointer) -> Result<Option<Head>> {
        let Some(Entry { metadata_file, .. }) = &pointer.entry else { return Ok(None) };
        let Some(head) = self.read_file(metadata_file, pointer.number).await? else { return Ok(None) };
        if !is_same_folder(&head.layout.location, &pointer.folder) {
            fail!(CorruptTable, "{metadata_file} gives another location than {}", pointer.folder);
        }
        Ok(Some(head))
    }

    async fn read_file(&self, uri: &str, number: i64) -> Result<Option<Head>> {
        let Some(content) = self.storage.get(uri).await? else { return Ok(None) };
        let head = Metadata::parse(&content).and_then(|metadata| Head::new(metadata, number, uri.into()));
        head.map(Some).map_err(|error| error.about(uri))
    }

    pub async fn write_receipt(&self, pointer: &Pointer) -> Result<()> {
        let written = self.receipts(&pointer.folder).write(pointer).await;
        written.map_err(|error| error.about("its newest version has no receipt yet"))
    }

    /// Makes one swap, and then its receipt. False if the pointer has moved, or the name is taken.
    async fn change(&self, from: Option<Pointer>, to: Pointer) -> Result<bool> {
        let unknown = |cause: Error| error!(OutcomeUnknown, "the change may have landed: {cause}");
        let is_made = self.store.swap(&self.name, &[Swap { from, to: to.clone() }]).await.map_err(unknown)?;
        if is_made {
            self.write_receipt(&to).await.map_err(unknown)?;
        }
        Ok(is_made)
    }

    pub async fn rename(&self, from: &Identifier, to: &Identifier) -> Result<()> {
        let Some(pointer) = self.pointer(from).await? else { fail!(TableNotFound, "it does not exist") };
        let renamed = pointer.next(pointer.entry.clone().map(|entry| Entry { identifier: to.clone(), ..entry }));
        if !self.change(Some(pointer), renamed).await? {
            fail!(TableExists, "the new name has just been taken, or the table has just changed");
        }
        Ok(())
    }

    /// False if the table has changed since `pointer`. Its folder has no receipt of this yet.
    pub async fn remove(&self, pointer: &Pointer) -> Result<bool> {
        self.store.swap(&self.name, &[Swap { from: Some(pointer.clone()), to: pointer.next(None) }]).await
    }

    /// The table of a metadata file that is in the `metadata` folder of its own location.
    pub async fn read_to_register(&self, folder: &str, metadata_file: &str) -> Result<Head> {
        let is_numbered = |name: &String| name.starts_with('v') && crate::folder_files::is_metadata_file(name);
        if self.storage.list(&format!("{folder}/metadata/"), "").await?.iter().any(is_numbered) {
            fail!(
                UnsupportedTable,
                "the table at {folder} is its own catalog, and could still be written and dropped there; copy its rows"
            );
        }
        let name = metadata_file.rsplit('/').next().unwrap_or_default();
        let head = self.read_file(metadata_file, number_in_name(name).unwrap_or(1)).await?;
        let head = head.ok_or_else(|| error!(InvalidRequest, "{metadata_file} does not exist"))?;
        if !is_same_folder(&head.layout.location, folder) {
            fail!(
                PathNotAllowed,
                "{metadata_file} is not in the metadata folder of its table, {}",
                head.layout.location
            );
        }
        Ok(head)
    }

    pub async fn register(&self, identifier: &Identifier, head: &Head) -> Result<()> {
        let folder = &head.layout.location;
        let receipt = self.receipts(folder).newer_than(0).await?;
        let known = self.store.pointer_at(folder).await?;
        if known.as_ref().is_some_and(|known| known.entry.is_some()) {
            fail!(
                TableExists,
                "the table at {folder} has a name already, and two names would delete each other's files"
            );
        }
        let number = known.iter().chain(&receipt).map(|it| it.number + 1).fold(head.number, i64::max);
        let entry = Some(Entry { identifier: identifier.clone(), metadata_file: head.uri.clone() });
        if !self.change(known, Pointer { folder: folder.clone(), number, entry }).await? {
            fail!(TableExists, "it exists");
        }
        Ok(())
    }
}
