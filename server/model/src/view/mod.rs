//! The reading side of the seam: a format shows one version of a table as a list of files with their deletes.

pub mod change_log;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::BuildHasher;
use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use lakerun_base::{Error, Properties, Result, error, fail};
use lakerun_storage::{CONCURRENT_REQUESTS, Storage};
use serde::{Deserialize, Serialize};

use self::change_log::{ChangeLog, Start};
use crate::datum::Datum;
use crate::layout::{Layout, Partition, StagedFile};
use crate::predicate::Predicate;
use crate::schema::Field;
use crate::transform::Transform;

/// The data and delete files that one scan may list.
const MAX_FILES: usize = 1_000_000;

/// Which version of a table to read.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum At {
    #[default]
    Newest,
    /// An Iceberg branch or tag.
    Reference(String),
    Version(i64),
    /// The version that was the newest at this time, in milliseconds since 1970.
    Time(i64),
    Pinned(Pin),
}

/// Names a view, so that any replica finds the same rows and columns later.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    pub uuid: String,
    /// Absent for an Iceberg table that has no snapshot yet.
    pub version: Option<i64>,
    /// Iceberg changes its schema without making a version.
    pub schema_id: i32,
}

/// One version of a table.
#[async_trait]
pub trait View: Send + Sync {
    fn layout(&self) -> &Layout;

    fn pin(&self) -> Pin;

    /// All of the table's properties, apart from secrets.
    fn properties(&self) -> Properties;

    /// The files that may hold a row that meets `predicate`.
    async fn list(&self, predicate: &Predicate) -> Result<Listing>;

    /// The same, with each file's [`DataFile::deleted_share`], which may take longer.
    async fn list_counted(&self, predicate: &Predicate) -> Result<Listing> {
        self.list(predicate).await
    }

    /// The delete files that the version names, whether or not they apply to a data file.
    async fn delete_files(&self) -> Result<Vec<String>> {
        Ok(vec![])
    }

    /// What the commits from `start` up to this version have touched. If any of that is gone, it fails.
    async fn change_log(&self, _start: Start) -> Result<ChangeLog> {
        Err(Error::internal("this view has no history of its own"))
    }

    /// This version and those before it, newest first.
    async fn history(&self, most: usize) -> Result<Vec<Commit>>;

    /// The versions that were once the newest, and that a restore has taken out of the history. Newest first.
    fn undone(&self) -> Vec<Commit> {
        vec![]
    }

    /// The version of the format, in its own terms.
    fn format_version(&self) -> String {
        String::new()
    }

    /// The table's branches and tags.
    fn references(&self) -> Vec<Reference> {
        vec![]
    }
}

pub struct Reference {
    pub name: String,
    pub is_tag: bool,
    pub version: i64,
}

pub struct Commit {
    pub version: i64,
    pub time_ms: i64,
    /// In the format's own words.
    pub operation: String,
    pub properties: Properties,
}

#[derive(Clone)]
pub struct Listing {
    pub storage: Storage,
    pub naming: Naming,
    pub files: Vec<DataFile>,
}

/// How a table's fields are found in its files.
#[derive(Clone, Default)]
pub struct Naming {
    /// If not, by their stored names.
    pub by_id: bool,
    /// For files that have no ids: the names that each field may have there.
    pub aliases: HashMap<i32, Vec<String>>,
    /// What a field holds in files from before it was added.
    pub defaults: HashMap<i32, Datum>,
    /// The structs that are not null in such files, but have their members' defaults.
    pub default_structs: HashSet<i32>,
}

/// A spec's id, and a partition under it.
pub type Scope = (i32, Partition);

#[derive(Clone, Debug, Default)]
pub struct DataFile {
    pub uri: String,
    pub bytes: u64,
    /// Deleted ones included.
    pub rows: Option<u64>,
    /// Grows with the commit that added the file. In Iceberg it is the data sequence number.
    pub order: i64,
    /// Fields that have one value in the whole file, which need not hold them.
    pub constants: Vec<(i32, Option<Datum>)>,
    /// Where the table tracks its rows: the id of the first, and the number of their last update. The file may hold
    /// other values for them.
    pub first_row_id: Option<i64>,
    pub last_update: Option<i64>,
    /// Another engine has clustered it, and only that one may put its rows in a new order.
    pub is_clustered_by_another: bool,
    pub positions: Vec<Positions>,
    pub equalities: Vec<Arc<Equalities>>,
    pub scope: Scope,
    /// The share of its rows that are deleted. One if it has deletes that cannot be counted.
    pub deleted_share: f32,
}

impl DataFile {
    pub fn has_deletes(&self) -> bool {
        !self.positions.is_empty() || !self.equalities.is_empty()
    }

    /// The delete files that apply to it, and may apply to others.
    pub fn shared_deletes(&self) -> impl Iterator<Item = &str> {
        let positions =
            self.positions.iter().filter(|source| matches!(source, Positions::File(_))).filter_map(Positions::uri);
        let keys = self.equalities.iter().flat_map(|keys| &keys.files).filter(|file| file.order > self.order);
        positions.chain(keys.map(|file| file.uri.as_str()))
    }

    /// Every file that a reader of it opens.
    pub fn parts(&self) -> impl Iterator<Item = &str> {
        self.positions.iter().filter_map(Positions::uri).chain(self.shared_deletes()).chain([self.uri.as_str()])
    }

    pub fn not_in<'a>(files: &'a [Self], others: &[Self]) -> Vec<&'a Self> {
        let others: HashSet<_> = others.iter().map(|file| &file.uri).collect();
        files.iter().filter(|file| !others.contains(&file.uri)).collect()
    }

    /// Equal in two versions only if they delete the same rows of this file.
    pub fn deletes(&self) -> BTreeSet<String> {
        let positions = self.positions.iter().map(|positions| match positions {
            Positions::File(file) | Positions::OwnFile(file) => file.uri.clone(),
            vector => format!("{vector:?}"),
        });
        let keys = |keys: &Arc<Equalities>| {
            let later = keys.files.iter().filter(|file| file.order > self.order);
            let hash = |file: &DataFile| foldhash::quality::FixedState::default().hash_one(&file.uri);
            later.map(hash).fold(0, u64::wrapping_add).to_string()
        };
        positions.chain(self.equalities.iter().map(keys)).collect()
    }
}

/// Where the positions of a file's deleted rows are.
#[derive(Clone, Debug)]
pub enum Positions {
    /// A Parquet file of paths and positions.
    File(Arc<DataFile>),
    /// Such a file, with no other path in it.
    OwnFile(Arc<DataFile>),
    /// A bitmap between its length and its checksum, as both formats frame it. `bytes` counts all three.
    Vector { uri: String, offset: u64, bytes: u64 },
    /// A bitmap with no frame.
    Inline(Vec<u8>),
}

impl Positions {
    pub fn uri(&self) -> Option<&str> {
        match self {
            Self::File(file) | Self::OwnFile(file) => Some(&file.uri),
            Self::Vector { uri, .. } => Some(uri),
            Self::Inline(_) => None,
        }
    }
}

/// Files of keys. Each deletes the rows that have its keys from data files of a lower `order`.
#[derive(Debug)]
pub struct Equalities {
    /// For each part of the key, its top-level column with only the way down to that part.
    pub key: Vec<Field>,
    pub files: Vec<DataFile>,
}

impl Listing {
    /// Refuses this listing of `version` if a file that it needs, and that `present` does not, is gone.
    pub async fn check_present(&self, present: &Self, version: i64) -> Result<()> {
        let known: HashSet<_> = present.files.iter().flat_map(DataFile::parts).collect();
        let others = self.files.iter().flat_map(DataFile::parts).filter(|uri| !known.contains(uri));
        let check = |uri: String| async move {
            let gone = || error!(VersionNotFound, "version {version} needs {uri}, which is gone");
            self.storage.stat(&uri).await?.map(drop).ok_or_else(gone)
        };
        let others: BTreeSet<String> = others.map(Into::into).collect();
        futures::stream::iter(others).map(check).buffered(CONCURRENT_REQUESTS).try_collect().await
    }

    /// Files that a run has staged under `layout`.
    pub fn staged(storage: Storage, layout: &Layout, staged: &[StagedFile]) -> Self {
        let file = |file: &StagedFile| {
            let values = layout.partitioning.iter().zip(&file.partition);
            let identities = values.filter(|(field, _)| field.transform == Transform::Identity);
            DataFile {
                uri: file.uri.clone(),
                bytes: file.bytes,
                rows: Some(file.rows),
                order: i64::MAX,
                constants: identities.map(|(field, value)| (field.source_id, value.clone())).collect(),
                ..DataFile::default()
            }
        };
        let naming = Naming { by_id: layout.mapped, ..Naming::default() };
        Self { storage, naming, files: staged.iter().map(file).collect() }
    }

    /// Makes a scan read the files in the order in which they are listed. Only for files that have no deletes.
    pub fn in_listed_order(mut self) -> Self {
        for (order, file) in (0..).zip(&mut self.files) {
            file.order = order;
        }
        self
    }
}

pub fn check_file_count(count: usize) -> Result<()> {
    if count > MAX_FILES {
        fail!(LimitExceeded, "the read covers more than {MAX_FILES} files; filter it, or compact the table");
    }
    Ok(())
}

pub fn before_history(time_ms: i64, first_ms: Option<i64>) -> Error {
    let first = first_ms.map_or("it has none".into(), |first| format!("its oldest is from {}", time_text(first)));
    error!(VersionNotFound, "{} is before its first commit: {first}", time_text(time_ms))
}

fn time_text(ms: i64) -> String {
    chrono::DateTime::from_timestamp_millis(ms).map_or(format!("{ms} ms"), |moment| moment.to_rfc3339())
}
