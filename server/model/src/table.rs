//! The seam between formats and everything above them.
//!
//! A format loads a table's state, lists its files, tries one commit on one exact base, and says what became
//! of a try. Retry and conflict rules are written once, by the caller.

use std::any::Any;
use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use lakerun_base::{Error, Properties, Result};
use lakerun_storage::{Created, Storage};
use serde::{Deserialize, Serialize};

use crate::change::{Change, Removal, RowChanges};
use crate::format::Format;
use crate::history::{Base, Sighting, Touched, Trace};
use crate::layout::Layout;
use crate::recent::Seen;
use crate::redefinition::Alterable;
use crate::schema::Field;
use crate::versions::Versions;
use crate::view::{At, View};

/// A place where a table is, or could be.
#[async_trait]
pub trait Table: Any + Send + Sync {
    fn format(&self) -> Format;

    /// Reaches the files of this table, whose folder is `location`.
    async fn storage(&self, layout: &Layout) -> Result<Storage>;

    /// The newest state, as seen from `branch` (the main line if `None`).
    async fn load(&self, branch: Option<&str>) -> Result<Option<Box<dyn State>>>;

    /// A state that was the newest a moment ago, with no request. Only a conditional commit may rely on it.
    fn recent(&self, branch: Option<&str>) -> Option<Seen<Box<dyn State>>>;

    /// One version, for reading. `None` if there is no table.
    async fn view(&self, at: &At) -> Result<Option<Arc<dyn View>>>;

    /// Refuses a table whose commits could not be made safe, and properties that a commit or a new table cannot have.
    async fn check_run(&self, properties: &Properties, new_table: Option<&Properties>) -> Result<()>;

    /// Fixes the ids, partitioning and location of a new table. Nothing becomes visible.
    async fn define(&self, fields: Vec<Field>, partition_by: &[String], properties: &Properties) -> Result<Layout>;

    /// Creates the table of a layout that has `created_empty_with`, unless there is one. Returns the table's layout.
    async fn create_empty(&self, _: &Layout) -> Result<Layout> {
        Err(Error::internal("this table is created by its first commit"))
    }

    /// Brings back the table of this layout if its folder has it, and its catalog has gone back to before its creation.
    /// Returns whether it has.
    async fn find_again(&self, _: &Layout) -> Result<bool> {
        Ok(false)
    }

    /// Prepares the commit that creates the table.
    async fn prepare_creation(&self, change: &Change<'_>) -> Result<Box<dyn Try>>;

    /// Upkeep that is due after `version` landed, and that other commits need not wait for.
    async fn tidy(&self, version: i64) -> Result<()>;
}

/// A table at one moment.
#[async_trait]
pub trait State: Versions + Alterable {
    fn layout(&self) -> &Layout;

    fn base(&self) -> Base;

    /// Whether the table has a later version than it had at `base`.
    fn is_after(&self, base: &Base) -> Result<bool>;

    /// Whether the branch that this state was loaded for exists. If not, a commit to it starts from the main line.
    fn has_branch(&self) -> bool;

    /// Whether the table was created empty for the layout that has this UUID, and nobody has changed it since.
    fn awaits_first_commit(&self, _uuid: &str) -> bool {
        false
    }

    /// What a commit of ours leaves out of date for other engines.
    fn warnings(&self) -> Vec<String> {
        vec![]
    }

    /// How many manifests a commit that rewrites them would replace.
    async fn manifests_to_rewrite(&self) -> Result<usize> {
        lakerun_base::fail!(InvalidRequest, "{} tables have no manifests", self.layout().format)
    }

    /// Refuses a table with a feature that we do not honour, or that forbids removing rows.
    fn check_features(&self, removal: Removal) -> Result<()>;

    /// For the `operation` `merge`, `update` or `delete`.
    fn row_changes(&self, operation: &str) -> RowChanges;

    /// The rows of exactly this state.
    fn view(&self) -> Result<Arc<dyn View>>;

    /// The last number that a continuous writer committed.
    async fn sequence(&self, writer: &str) -> Result<Option<i64>>;

    /// What became of a try that `run_id` made on `base`. With no base, it tried to create the table `uuid`.
    async fn trace(&self, run_id: &str, uuid: &str, base: Option<&Base>) -> Result<Trace>;

    /// Looks for `run_id` in every commit since `base`. With no base, the run may have created the table `uuid`.
    async fn find_run(&self, run_id: &str, uuid: &str, base: Option<&Base>) -> Result<Sighting>;

    /// Which rows other commits have changed since `base`, or since creation.
    async fn touched_since(&self, base: Option<&Base>) -> Result<Touched>;

    /// The version in which a try on `base` added these data files, if any of them is live.
    async fn find_files(&self, uris: &HashSet<&str>, base: Option<&Base>) -> Result<Option<i64>>;

    /// How many versions one try can add.
    fn versions_per_try(&self) -> usize;

    /// Prepares a try on exactly this state, with a version for each change. Nothing is written yet.
    /// Several changes must all be appends to one branch, which leave the table's layout as it is.
    async fn prepare(&self, changes: &[Change<'_>]) -> Result<Box<dyn Try>>;

    /// Tells readers of this head, in which the try named `tag` has been found.
    async fn announce(&self, tag: &str) -> Result<()>;
}

/// A commit that is ready to be sent.
#[async_trait]
pub trait Try: Any + Send + Sync {
    /// The files for the change at this index.
    fn files(&self, change: usize) -> TryFiles;

    /// Writes the files that the commit will name. Nothing becomes visible.
    async fn write_files(&self) -> Result<()>;

    /// Makes one conditional request, with no retry at any layer.
    async fn send(&self) -> Sent;

    /// As [`Self::send`], for this try and `others` together: all land, or none does. Their tables are in one catalog.
    async fn send_with(&self, _others: &[&dyn Try]) -> Sent {
        Sent::Refused(Error::internal("this table commits alone"))
    }

    /// Removes an entry that was written under a freed version number, and so is in no history.
    async fn retract(&self) -> Result<()>;
}

/// Every file that a try may create, so that the ledger knows them first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TryFiles {
    /// Part of the table if the try lands.
    pub metadata: Vec<String>,
    /// Never part of the table.
    pub scratch: Vec<String>,
    /// The part of their names that is the try's own. A try without one is named by its run and its number.
    #[serde(default)]
    pub tag: Option<String>,
}

#[must_use]
#[derive(Clone, Debug)]
pub enum Sent {
    /// Not yet proof: clean-up frees old version numbers, so the commit must also be found in the head.
    Accepted,
    /// A catalog has said so, and this is the version.
    Landed(i64),
    Overtaken,
    /// Not applied, by its answer. A gateway may refuse what it has passed on, so the commit is still looked for.
    Refused(Error),
    Unknown(Error),
}

impl From<Created> for Sent {
    fn from(created: Created) -> Self {
        match created {
            Created::Yes(_) => Self::Accepted,
            Created::AlreadyExists => Self::Overtaken,
            Created::Refused(error) => Self::Refused(error),
            Created::Unknown(error) => Self::Unknown(error),
        }
    }
}

pub type TableHandle = Arc<dyn Table>;
