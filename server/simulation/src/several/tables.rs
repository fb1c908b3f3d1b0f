//! What really happened to the tables of the `ledger` catalog, and the promises. Each swap of a pointer is read as it lands.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lakerun_lake::Pointer;
use lakerun_ledger::{Mode, Run, RunState, TableName};
use parking_lot::Mutex;
use serde_json::Value;
use sqlx::Row;

use crate::cluster::{Cluster, LEDGER_CATALOG};
use crate::job::key_of;
use crate::ledger::Sqlite;
use crate::truth::{BUCKET, Contents, LOCATION, Truth};

pub const IN_LEDGER: [&str; 2] = ["a", "b"];
/// The table that [`Truth`] follows.
pub const IN_FOLDER: &str = "t";
/// The key of a snapshot's summary under which a client signs it.
pub const SIGNATURE: &str = "client";

pub fn name_of(table: &str) -> TableName {
    match table {
        IN_FOLDER => TableName::Path(LOCATION.into()),
        _ => TableName::Name(format!("{LEDGER_CATALOG}.db.{table}")),
    }
}

pub fn key_in_bucket(uri: &str) -> &str {
    &uri[BUCKET.len() + 1..]
}

struct Snapshot {
    id: i64,
    /// The ids of its runs, or its client's signature.
    writes: Vec<String>,
    contents: Contents,
}

/// One swap of a table's pointer.
struct Version {
    metadata_file: String,
    added: Vec<Snapshot>,
}

/// A write is a run, by its id, or a client's commit to one table, by its signature.
#[derive(Default)]
pub struct Journal {
    /// Each run's mode and its one row.
    pub sent: BTreeMap<String, (Mode, String)>,
    /// Rows that the server puts into runs of its own, each with its table.
    pub offered: BTreeMap<String, &'static str>,
    /// The writes of each atomic commit.
    pub together: Vec<Vec<String>>,
    pub acknowledged: BTreeSet<String>,
    /// Their callers were told that they have not landed, and never will.
    pub refused: BTreeSet<String>,
}

#[derive(Default)]
struct History {
    /// By table, in the order of the pointer's numbers. Versions that the ledger has lost stay until others replace them.
    versions: BTreeMap<String, Vec<Version>>,
    has_gone_back: bool,
}

impl History {
    fn snapshots(&self) -> Vec<&Snapshot> {
        self.versions.values().flatten().flat_map(|version| &version.added).collect()
    }

    fn times_landed(&self, write: &str) -> usize {
        self.snapshots().iter().filter(|snapshot| snapshot.writes.iter().any(|own| own == write)).count()
    }
}

pub struct Tables {
    pub truth: Arc<Truth>,
    pub journal: Mutex<Journal>,
    history: Mutex<History>,
}

/// Each table's name, its pointer's number, and its metadata file. There are none before the ledger has its schema.
fn pointers(sqlite: &Sqlite) -> Vec<(String, usize, String)> {
    let mut found = Vec::new();
    for row in sqlite.fetch("SELECT pointer FROM pointers ORDER BY name_key", vec![]).unwrap_or_default() {
        let text: String = row.get(0);
        let pointer: Pointer = serde_json::from_str(&text).unwrap();
        let entry = pointer.entry.expect("no table is dropped");
        found.push((entry.identifier.name, pointer.number as usize, entry.metadata_file));
    }
    found
}

impl Tables {
    pub fn watching(cluster: &Cluster) -> Arc<Self> {
        let truth = cluster.truth.clone();
        let tables = Arc::new(Self { truth, journal: Mutex::default(), history: Mutex::default() });
        let watcher = tables.clone();
        cluster.sqlite.watch(move |sqlite: &Sqlite| watcher.read_pointers(sqlite));
        tables
    }

    fn require(&self, holds: bool, otherwise: impl std::fmt::Display) {
        self.truth.world.require(holds, otherwise);
    }

    fn read_pointers(&self, sqlite: &Sqlite) {
        let mut history = self.history.lock();
        let has_gone_back = history.has_gone_back;
        let mut moved = 0;
        for (table, number, metadata_file) in pointers(sqlite) {
            let versions = history.versions.entry(table.clone()).or_default();
            if versions.get(number - 1).is_some_and(|known| known.metadata_file == metadata_file) {
                continue;
            }
            let is_next = number == versions.len() + 1 || (has_gone_back && number <= versions.len());
            self.require(is_next, format_args!("a pointer does not follow the one before: {metadata_file}"));
            versions.truncate(number - 1);
            let added = self.read_added(&table, &metadata_file, versions);
            versions.push(Version { metadata_file, added });
            moved += 1;
        }
        if moved > 1 {
            self.truth.world.note("LANDED together");
        }
        if moved > 0 && !has_gone_back {
            self.check_atomic(&history);
        }
    }

    /// Also requires every file of every snapshot to exist.
    fn read_snapshots(&self, metadata_file: &str) -> Vec<(Value, Contents)> {
        let content = self.truth.get(key_in_bucket(metadata_file));
        self.require(content.is_some(), format_args!("a live file is missing: {metadata_file}"));
        let Some(content) = content else { return vec![] };
        let document: Value = serde_json::from_slice(&content).unwrap();
        let snapshots = document["snapshots"].as_array().cloned().unwrap_or_default();
        let is_newest = snapshots.last().is_some_and(|last| last["snapshot-id"] == document["current-snapshot-id"]);
        self.require(is_newest, format_args!("the newest snapshot is not the current one: {metadata_file}"));
        let mut read = Vec::new();
        for snapshot in snapshots {
            let contents = self.truth.read_snapshot(&snapshot);
            read.push((snapshot, contents));
        }
        read
    }

    /// The new snapshots, each of which must change the rows just as its runs say.
    fn read_added(&self, table: &str, metadata_file: &str, earlier: &[Version]) -> Vec<Snapshot> {
        let known: Vec<&Snapshot> = earlier.iter().flat_map(|version| &version.added).collect();
        let mut rows = known.last().map(|last| last.contents.rows.clone()).unwrap_or_default();
        let snapshots = self.read_snapshots(metadata_file);
        let keeps_newest = known.last().is_none_or(|last| snapshots.iter().any(|(it, _)| it["snapshot-id"] == last.id));
        self.require(keeps_newest, format_args!("a commit has dropped the one before: {metadata_file}"));
        let journal = self.journal.lock();
        let mut added = Vec::new();
        for (snapshot, contents) in snapshots {
            let id = snapshot["snapshot-id"].as_i64().unwrap();
            if known.iter().any(|old| old.id == id) {
                continue;
            }
            let summary = &snapshot["summary"];
            let signed =
                ["lakerun.run-ids", "lakerun.run-id", SIGNATURE].into_iter().find_map(|key| summary[key].as_str());
            let writes: Vec<String> = signed.unwrap_or_default().split(',').map(String::from).collect();
            self.truth.world.note(format_args!("LANDED in {table}: {writes:?} as {id}"));
            for (mode, row) in writes.iter().filter_map(|write| journal.sent.get(write)) {
                match mode {
                    Mode::Merge(_) => rows.retain(|old| key_of(old) != key_of(row)),
                    Mode::Overwrite => rows.clear(),
                    _ => {}
                }
                rows.insert(row.clone());
            }
            let is_offered = |row: &&String| journal.offered.get(*row).is_some_and(|own| *own == table);
            rows.extend(contents.rows.iter().filter(is_offered).cloned());
            self.require(rows == contents.rows, format_args!("a commit has lost rows, or has wrong ones: {writes:?}"));
            added.push(Snapshot { id, writes, contents });
        }
        added
    }

    fn check_atomic(&self, history: &History) {
        for writes in &self.journal.lock().together {
            let landed = writes.iter().filter(|write| history.times_landed(write) > 0).count();
            let is_whole = landed == 0 || landed == writes.len();
            self.require(is_whole, format_args!("an atomic commit is in only some of its tables: {writes:?}"));
        }
    }

    /// An abort since the backup no longer binds its run.
    pub fn went_back(&self) {
        self.history.lock().has_gone_back = true;
        self.journal.lock().refused.clear();
    }

    /// For when every pointer has caught up with its table's folder.
    pub fn forget_lost_commits(&self, sqlite: &Sqlite) {
        let mut history = self.history.lock();
        for (table, number, _) in pointers(sqlite) {
            history.versions.entry(table).or_default().truncate(number);
        }
    }

    fn times_landed(&self, write: &str) -> usize {
        let in_folder = self.truth.commits().iter().filter(|commit| commit.is_of(write)).count();
        in_folder + self.history.lock().times_landed(write)
    }

    /// In the table's newest version.
    pub fn has_row(&self, table: &str, row: &str) -> bool {
        if table == IN_FOLDER {
            return self.truth.commits().last().is_some_and(|commit| commit.rows.contains(row));
        }
        let history = self.history.lock();
        let newest = history.versions.get(table).and_then(|all| all.iter().rev().find_map(|it| it.added.last()));
        newest.is_some_and(|snapshot| snapshot.contents.rows.contains(row))
    }

    pub fn check_ended(&self, run: &Run) {
        let id = &run.id;
        let times = self.times_landed(id);
        match run.state {
            // A compaction may have had nothing to do.
            RunState::Committed if run.spec.options.task().is_some() => {
                self.require(times <= 1, format_args!("a run has landed twice: {id}"));
            }
            RunState::Committed => {
                self.require(times == 1, format_args!("a committed run has landed {times} times: {id}"))
            }
            RunState::Aborted => self.require(times == 0, format_args!("an aborted run is in its table: {id}")),
            state => self.require(false, format_args!("a run stays {state:?}: {id}: {}", run.error)),
        }
    }

    /// What callers were told is true.
    pub fn check_answers(&self) {
        // A ledger that goes back may tear a commit that no caller was told of, as `docs/catalogs.md` says.
        let history = self.history.lock();
        if !history.has_gone_back {
            self.check_atomic(&history);
        }
        drop(history);
        let journal = self.journal.lock();
        for write in &journal.acknowledged {
            let times = self.times_landed(write);
            self.require(times == 1, format_args!("an acknowledged write has landed {times} times: {write}"));
        }
        for write in &journal.refused {
            self.require(self.times_landed(write) == 0, format_args!("a refused write is in its table: {write}"));
        }
        // The folder's table gets only appends.
        let mut rows = BTreeSet::new();
        for commit in self.truth.commits() {
            rows.extend(commit.run_ids.iter().filter_map(|id| journal.sent.get(id)).map(|(_, row)| row.clone()));
            self.require(
                rows == commit.rows,
                format_args!("a commit has lost rows, or has wrong ones: {:?}", commit.run_ids),
            );
        }
    }

    pub fn check_files(&self) {
        for newest in self.history.lock().versions.values().filter_map(|versions| versions.last()) {
            self.read_snapshots(&newest.metadata_file);
        }
    }

    pub fn check_no_dead_data(&self) {
        let history = self.history.lock();
        let snapshots = history.snapshots();
        for key in self.truth.keys().iter().filter(|key| key.starts_with(LEDGER_CATALOG) && key.ends_with(".parquet")) {
            let was_committed = snapshots.iter().any(|snapshot| snapshot.contents.files.contains(key.as_str()));
            self.require(was_committed, format_args!("a dead file is left: {key}"));
        }
    }
}
