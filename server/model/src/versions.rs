//! The side of the seam that deals in whole versions: forgetting them, and going back to them.

use std::collections::HashMap;
use std::hash::BuildHasher;

use async_trait::async_trait;
use lakerun_base::error::quoted;
use lakerun_base::progress::Progress;
use lakerun_base::{Result, fail};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::history::Base;
use crate::totals::FileTotals;

const MAX_NEEDED_FILES: usize = 20_000_000;
const REMEMBERED_DEAD_FILES: usize = 3_000_000;
/// Expired versions whose files are found and deleted together.
pub const VERSIONS_AT_ONCE: usize = 100;

/// Every [`crate::table::State`] has these. A version's *ordinal* is a number that is lower for older versions.
#[async_trait]
pub trait Versions: Send + Sync {
    fn ordinal(&self, version: i64) -> Result<i64>;

    /// How long the table's own properties ask for its history to be kept.
    fn retentions(&self) -> Vec<TableRetention>;

    /// The tags that have outlived their own greatest age, with the commit that removes them. `None` if there are none.
    fn tag_expiry(&self) -> Result<Option<TagExpiry>> {
        Ok(None)
    }

    async fn expiry(&self, keep: &Retention) -> Result<Box<dyn Expiry>>;

    /// Passes on the files that only the `expired` versions need, in an order that lets a repeat find the rest.
    /// Versions that this state still has keep their files, unless it is a `dry_run`.
    async fn release(
        &self,
        expired: &Expired,
        dry_run: bool,
        to: &mut dyn Deleter,
        progress: &Progress,
    ) -> Result<Released>;

    /// Every file that a version or the table's own bookkeeping needs, apart from a Delta table's log.
    async fn needed(&self, progress: &Progress) -> Result<ReferencedFiles>;

    /// At least the needed files that commits since `base` have added. It reads only those commits, if they are all
    /// still there.
    async fn added_since(&self, base: Option<&Base>) -> Result<ReferencedFiles>;

    /// Whether a version since `base` has surely had one of these files. [`Self::added_since`] errs towards keeping a
    /// file, and this towards not calling it committed.
    async fn has_had_any(&self, uris: &[String], base: Option<&Base>) -> Result<bool> {
        let added = self.added_since(base).await?;
        Ok(uris.iter().any(|uri| added.has(uri)))
    }

    /// For each version that the history can tell of, whether a restore has taken it back. Versions whose ordinal
    /// is below `oldest` may be left out.
    async fn undone_since(&self, oldest: i64) -> Result<HashMap<i64, bool>>;

    /// Takes out of `old` the files that a version or the table's own bookkeeping needs.
    async fn orphans(&self, old: Vec<(String, i64)>, progress: &Progress) -> Result<Vec<String>>;

    /// Refuses a table whose folder also has another table's metadata.
    async fn check_folder_is_own(&self) -> Result<()> {
        Ok(())
    }

    /// `None` if the table is as that version has it.
    async fn restore(&self, version: i64) -> Result<Option<BranchUpdate>>;

    /// `None` if the main line is at the branch's tip.
    async fn fast_forward(&self, branch: &str) -> Result<Option<BranchUpdate>>;
}

/// The names of tags, and the commit that removes them.
pub type TagExpiry = (Vec<String>, Box<dyn MetadataCommit>);

/// A version is kept if any one of these asks for it.
#[derive(Clone, Debug)]
pub struct Retention {
    /// It has been the newest at some time since then.
    pub since_ms: i64,
    pub newest: usize,
    /// It is one of these, or came after one. `None` is before the table's first.
    pub bases: Vec<Option<Base>>,
    /// Its ordinal is above this.
    pub above: i64,
    /// So many older ones go already. The rest are left for the next batch.
    pub batch: usize,
    /// These tags keep nothing. A dry run takes them as removed.
    pub gone_tags: Vec<String>,
}

/// A table property that asks for history to be kept.
#[derive(Clone, Debug, PartialEq)]
pub struct TableRetention {
    /// The property and its value, for a message.
    pub setting: String,
    /// `None` keeps it for ever.
    pub seconds: Option<u64>,
}

impl TableRetention {
    pub fn new(key: &str, value: &str, seconds: Option<u64>) -> Self {
        Self { setting: format!("{key} = {}", quoted(value)), seconds }
    }

    pub fn is_longer_than(&self, seconds: u64) -> bool {
        self.seconds.is_none_or(|own| own > seconds)
    }
}

/// The versions of one state that a retention does not keep.
pub trait Expiry: Send + Sync {
    /// The ordinal of each.
    fn ordinals(&self) -> Vec<i64>;

    fn kept_versions(&self) -> usize;

    /// Why it takes fewer versions than were asked for, where the caller could not tell.
    fn warning(&self) -> Option<String> {
        None
    }

    /// Where the format needs a commit to forget them.
    fn metadata_commit(&self) -> Option<Box<dyn MetadataCommit>>;

    fn expired(&self) -> Result<Expired>;
}

/// What a format must remember of versions that it forgets, in order to find their files. Stored in the ledger.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Expired(pub serde_json::Value);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Released {
    Yes,
    /// The table still has those versions: the commit that forgets them has not landed.
    NotExpired,
}

/// Takes dead files. When a call returns, its files are gone.
#[async_trait]
pub trait Deleter: Send {
    async fn delete(&mut self, uris: Vec<String>) -> Result<()>;

    /// For the files of a log, oldest first. An interruption leaves no gap, except within one bulk request.
    async fn delete_in_order(&mut self, uris: Vec<String>) -> Result<()>;
}

/// A commit that adds no file, and so needs no run.
#[async_trait]
pub trait MetadataCommit: Send + Sync {
    /// Returns false if another commit came first. `OUTCOME_UNKNOWN` if it may have landed, or still may.
    async fn commit(&self) -> Result<bool>;
}

/// A move of the main line to rows that exist already.
pub struct BranchUpdate {
    /// The table's, afterwards.
    pub version: i64,
    pub metadata_commit: Box<dyn MetadataCommit>,
    pub added: FileTotals,
    pub removed: FileTotals,
}

/// Files that must not be deleted. They go by name alone, since writers spell one folder in many ways, and a doubt
/// must spare a file.
#[derive(Default)]
pub struct ReferencedFiles(foldhash::HashSet<u64>);

fn name_hash(uri: &str) -> u64 {
    let name = percent_decode_str(uri.rsplit('/').next().unwrap_or(uri)).decode_utf8_lossy();
    foldhash::quality::FixedState::default().hash_one(name)
}

impl ReferencedFiles {
    /// Returns false if it was there already.
    pub fn insert(&mut self, uri: &str) -> Result<bool> {
        if self.0.len() >= MAX_NEEDED_FILES {
            fail!(LimitExceeded, "its versions name more than {MAX_NEEDED_FILES} files");
        }
        Ok(self.0.insert(name_hash(uri)))
    }

    pub fn has(&self, uri: &str) -> bool {
        self.0.contains(&name_hash(uri))
    }
}

/// Lets each dead file through once, though many versions may name it.
pub struct DeadFiles<'a> {
    needed: &'a ReferencedFiles,
    seen: foldhash::HashSet<u64>,
}

impl<'a> DeadFiles<'a> {
    pub fn beside(needed: &'a ReferencedFiles) -> Self {
        Self { needed, seen: Default::default() }
    }

    pub fn is_new(&mut self, uri: &str) -> bool {
        // A file that is forgotten here is only deleted and counted twice.
        if self.seen.len() >= REMEMBERED_DEAD_FILES {
            self.seen.clear();
        }
        !self.needed.has(uri) && self.seen.insert(foldhash::quality::FixedState::default().hash_one(uri))
    }
}
