//! A commit, in terms that both formats share.

use std::collections::BTreeMap;
use std::collections::{HashMap, HashSet};

use lakerun_base::{Properties, Result};
use serde::{Deserialize, Serialize};

use crate::layout::{Layout, Partition, StagedFile};
use crate::vectors::VectorContainer;
use crate::view::{DataFile, Scope};

pub struct Change<'a> {
    pub run_id: &'a str,
    /// Unique to this try, and part of its file names.
    pub tag: &'a str,
    /// The table after the commit. Its partitioning is that of `files`.
    pub layout: &'a Layout,
    /// Makes that partitioning the table's own.
    pub repartition: bool,
    pub files: &'a [StagedFile],
    /// The layout that they were written under.
    pub staged: &'a Layout,
    pub operation: Operation,
    pub removal: Removal,
    pub edits: &'a [Edit],
    /// Iceberg's delete files that apply to no file that stays.
    pub spent_deletes: &'a [String],
    /// Delta's change data.
    pub feed: &'a [StagedFile],
    pub branch: Option<&'a str>,
    pub properties: &'a Properties,
    pub sequence: Option<&'a Sequence>,
}

impl Change<'_> {
    pub fn partitions(&self) -> HashSet<&Partition> {
        self.files.iter().map(|file| &file.partition).collect()
    }

    pub fn edits_by_file(&self) -> HashMap<&str, Option<&Deletes>> {
        self.edits.iter().map(|edit| (edit.uri.as_str(), edit.deletes.as_ref())).collect()
    }

    /// Fails unless the format has found exactly one live file for each edit. A file that is missed would keep rows
    /// that the change has replaced.
    pub fn check_edited(&self, files: usize) -> Result<()> {
        if files != self.edits.len() {
            lakerun_base::fail!(
                CorruptTable,
                "{} files were to be changed, and the table lists them {files} times",
                self.edits.len()
            );
        }
        Ok(())
    }
}

/// Which of the table's rows a commit removes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    Nothing,
    Everything,
    /// The partitions that the change has files in.
    Partitions,
    /// What the change's edits say.
    Rows,
}

/// What a commit calls itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Write,
    /// A write that replaces the rows which meet a condition.
    Overwrite,
    Update,
    Delete,
    /// No row changes.
    Compact,
    /// A write of files that others made, which may have no field ids.
    Import,
    /// No file changes.
    RewriteManifests,
}

/// How a table wants single rows changed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RowChanges {
    pub deletes: DeleteStyle,
    /// How it can mark rows as deleted, whether or not it wants that. `Copy` if it cannot.
    pub marks: DeleteStyle,
    /// It keeps Delta's change data feed.
    pub feed: bool,
    /// Its rows keep their row ids when they move to another file.
    pub lineage: bool,
}

impl RowChanges {
    /// With a run's own choice in place of the table's.
    pub fn in_mode(self, mode: Option<DeleteMode>) -> Result<Self> {
        let deletes = match mode {
            None => self.deletes,
            Some(DeleteMode::CopyOnWrite) => DeleteStyle::Copy,
            Some(DeleteMode::MergeOnRead) if self.marks == DeleteStyle::Copy => lakerun_base::fail!(
                UnsupportedTable,
                "merge_on_read needs Iceberg's format version 2 or later, or delta.enableDeletionVectors"
            ),
            Some(DeleteMode::MergeOnRead) => self.marks,
        };
        Ok(Self { deletes, ..self })
    }
}

/// A run's choice of how rows leave their files. Stored in the ledger.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeleteMode {
    CopyOnWrite,
    MergeOnRead,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DeleteStyle {
    /// A file's other rows are copied to a new one.
    #[default]
    Copy,
    /// Iceberg's position delete files.
    PositionFiles,
    /// Deletion vectors, in this kind of file.
    Vectors(&'static dyn VectorContainer),
}

/// What a commit does to one live data file.
#[derive(Clone, Debug)]
pub struct Edit {
    pub uri: String,
    /// As the table lists it, so that a format need not search its other partitions.
    pub scope: Scope,
    /// They replace the file's own position deletes. `None` removes the file from the table.
    pub deletes: Option<Deletes>,
}

impl Edit {
    pub fn removing(file: &DataFile) -> Self {
        Self { uri: file.uri.clone(), scope: file.scope.clone(), deletes: None }
    }
}

/// A position delete file, or a deletion vector, that is new in a commit.
#[derive(Clone, Debug)]
pub struct Deletes {
    pub uri: String,
    pub bytes: u64,
    /// The offset and length of a vector, with its frame.
    pub span: Option<(u64, u64)>,
    pub deleted_rows: u64,
    /// All rows of the data file.
    pub of_rows: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    pub writer: String,
    pub number: i64,
    /// What the table must have before it, or the run is a conflict.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<Follows>,
    /// The positions that move with this commit, for a writer that has several, such as a topic's partitions.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub lanes: BTreeMap<String, i64>,
}

impl Sequence {
    /// A table keeps a lane's position as the number of a writer of this name.
    pub fn lane_writer(writer: &str, lane: &str) -> String {
        format!("{writer}/{lane}")
    }

    /// Each writer's name and number that the commit stores.
    pub fn numbers(&self) -> impl Iterator<Item = (String, i64)> {
        let lanes = self.lanes.iter().map(|(lane, number)| (Self::lane_writer(&self.writer, lane), *number));
        std::iter::once((self.writer.clone(), self.number)).chain(lanes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Follows {
    pub number: Option<i64>,
}

/// The field ids of a position delete file.
pub const PATH_ID: i32 = 2_147_483_546;
pub const POSITION_ID: i32 = 2_147_483_545;
