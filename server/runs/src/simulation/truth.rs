//! What really happened to the table. Each commit is read as it lands, by code that shares nothing with the writer.

use std::collections::BTreeSet;
use std::sync::Arc;

use apache_avro::types::Value as Avro;
use arrow::array::AsArray;
use bytes::Bytes;
use futures::TryStreamExt;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde_json::Value;

use super::world::{World, at_once};

pub const BUCKET: &str = "s3://lake";
pub const LOCATION: &str = "s3://lake/db/t";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    IcebergFolder,
    IcebergRest,
    Delta,
}

#[derive(Clone)]
pub struct Commit {
    pub run_id: String,
    pub version: i64,
    /// The table after it.
    pub rows: BTreeSet<String>,
    /// All that a reader of this version opens, apart from the log.
    pub files: BTreeSet<String>,
}

#[derive(Default)]
pub struct State {
    pub commits: Vec<Commit>,
    /// Commits before this one have been expired.
    pub oldest_kept: usize,
    /// When each log entry or metadata file was written.
    pub entries: Vec<i64>,
    /// Iceberg's metadata.
    pub document: Option<Value>,
}

pub struct Truth {
    pub world: Arc<World>,
    pub kind: Kind,
    pub bucket: InMemory,
    pub state: Mutex<State>,
}

fn field<'a>(record: &'a Avro, name: &str) -> &'a Avro {
    let Avro::Record(fields) = record else { panic!("{record:?} is no record") };
    &fields.iter().find(|(key, _)| key == name).unwrap().1
}

fn key_of(uri: &Avro) -> String {
    let Avro::String(uri) = uri else { panic!("{uri:?} is no text") };
    uri[BUCKET.len() + 1..].into()
}

impl Truth {
    pub fn new(world: Arc<World>, kind: Kind) -> Arc<Self> {
        Arc::new(Self { world, kind, bucket: InMemory::new(), state: Mutex::default() })
    }

    pub fn get(&self, key: &str) -> Option<Bytes> {
        at_once(async { self.bucket.get(&Path::parse(key).unwrap()).await.ok()?.bytes().await.ok() })
    }

    pub fn keys(&self) -> Vec<String> {
        at_once(self.bucket.list(None).map_ok(|object| object.location.to_string()).try_collect()).unwrap()
    }

    /// Counts from zero.
    pub fn entry_key(&self, index: usize) -> String {
        match self.kind {
            Kind::Delta => format!("db/t/_delta_log/{index:020}.json"),
            _ => format!("db/t/metadata/v{}.metadata.json", index + 1),
        }
    }

    pub fn head(&self) -> (usize, Option<Value>) {
        let state = self.state.lock();
        (state.entries.len(), state.document.clone())
    }

    pub fn commits(&self) -> Vec<Commit> {
        self.state.lock().commits.clone()
    }

    /// Only the entry after the newest is a commit. One under a freed number is in no history.
    pub fn written(&self, key: &str) {
        let (index, _) = self.head();
        match self.get(key).filter(|_| key == self.entry_key(index)) {
            Some(entry) if self.kind == Kind::Delta => self.advance_delta(index, &entry),
            Some(entry) => self.advance_iceberg(serde_json::from_slice(&entry).unwrap()),
            None => {}
        }
    }

    pub fn deleting(&self, key: &str) {
        let state = self.state.lock();
        let first_needed =
            if self.kind == Kind::Delta { state.oldest_kept } else { state.entries.len().saturating_sub(1) };
        let is_needed = state.commits[state.oldest_kept..].iter().any(|commit| commit.files.contains(key))
            || (first_needed..state.entries.len()).any(|index| key == self.entry_key(index));
        self.world.require(!is_needed, format_args!("a live file is deleted: {key}"));
    }

    fn open(&self, key: &str) -> Option<Bytes> {
        let content = self.get(key);
        self.world.require(content.is_some(), format_args!("a live file is missing: {key}"));
        content
    }

    fn records(&self, key: &str) -> Vec<Avro> {
        let Some(content) = self.open(key) else { return vec![] };
        apache_avro::Reader::new(&content[..]).unwrap().map(Result::unwrap).collect()
    }

    pub fn advance_iceberg(&self, document: Value) {
        let version = document["current-snapshot-id"].as_i64().unwrap();
        let snapshot =
            document["snapshots"].as_array().unwrap().iter().rfind(|each| each["snapshot-id"] == version).unwrap();
        let list = key_of(&snapshot["manifest-list"].as_str().unwrap().into());
        let mut files = BTreeSet::from([list.clone()]);
        for manifest in self.records(&list).iter().map(|manifest| key_of(field(manifest, "manifest_path"))) {
            let live = self.records(&manifest).into_iter().filter(|entry| *field(entry, "status") != Avro::Int(2));
            for key in live.map(|entry| key_of(field(field(&entry, "data_file"), "file_path"))) {
                self.world.require(files.insert(key), "a file is in the table twice");
            }
            files.insert(manifest);
        }
        self.record(&snapshot["summary"], version, files);
        self.state.lock().document = Some(document);
    }

    fn advance_delta(&self, version: usize, entry: &[u8]) {
        let actions: Vec<Value> = serde_json::Deserializer::from_slice(entry).into_iter().map(Result::unwrap).collect();
        let mut files = self.state.lock().commits.last().map(|commit| commit.files.clone()).unwrap_or_default();
        for action in &actions {
            let key = |name: &str| action[name]["path"].as_str().map(|path| format!("db/t/{path}"));
            files.extend(key("add"));
            files.retain(|file| Some(file) != key("remove").as_ref());
        }
        self.record(&actions[0]["commitInfo"], version as i64, files);
    }

    fn record(&self, properties: &Value, version: i64, files: BTreeSet<String>) {
        let (run_id, mut rows) = (properties["lakerun.run-id"].as_str().unwrap().to_owned(), BTreeSet::new());
        self.world.note(format_args!("LANDED: run {run_id} as {version}"));
        for content in files.iter().filter(|key| key.ends_with(".parquet")).filter_map(|key| self.open(key)) {
            for batch in ParquetRecordBatchReader::try_new(content, 1024).unwrap() {
                for row in batch.unwrap()["row"].as_string::<i32>().iter().flatten() {
                    self.world.require(rows.insert(row.to_owned()), format_args!("a row is in the table twice: {row}"));
                }
            }
        }
        let mut state = self.state.lock();
        state.entries.push(self.world.now_ms());
        state.commits.push(Commit { run_id, version, rows, files });
    }
}
