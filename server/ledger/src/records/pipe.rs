//! A pipe: what it is asked to do, its state, and how far its producers have come.

use std::collections::BTreeMap;

use lakerun_base::{Properties, Result, fail};
use lakerun_model::change::DeleteMode;
use lakerun_model::conform::Conversion;
use lakerun_model::format::Format;
use serde::{Deserialize, Serialize};

use super::name::StoredName;
use super::policy::Policy;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SchemaChanges {
    #[default]
    Process,
    Ignore,
    Halt,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PipeDefinition {
    pub name: String,
    pub mapping: String,
    pub excluded_tables: String,
    pub upload_policy: String,
    pub merges: bool,
    /// In a merge, a column that an event lacks keeps its value.
    pub partial_records: bool,
    pub operation_column: Option<String>,
    pub time_column: Option<String>,
    pub schema_changes: SchemaChanges,
    pub drop_tables: bool,
    pub dead_letter_table: Option<String>,
    pub needs_existing_tables: bool,
    pub format: Option<Format>,
    pub table_properties: Properties,
    pub conversion: Conversion,
    pub staging_location: Option<String>,
    #[serde(default)]
    pub delete_mode: Option<DeleteMode>,
    /// An insert or update counts only if it is newer in this column than the row that it would change.
    #[serde(default)]
    pub order_column: Option<String>,
    pub maintenance: Option<Policy>,
    /// Each commit changes all its tables at once.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub commits_together: bool,
    /// The section of the configuration that the server reads its events from. Without one, producers send them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PipeState {
    Running,
    Quiesced,
    Stopped,
    Halted,
}

impl StoredName for PipeState {
    const ALL: &[Self] = &[Self::Running, Self::Quiesced, Self::Stopped, Self::Halted];

    fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Quiesced => "quiesced",
            Self::Stopped => "stopped",
            Self::Halted => "halted",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Pipe {
    pub definition: PipeDefinition,
    /// It belongs to the configuration, and no call can change it.
    pub configured: bool,
    pub revision: i64,
    pub state: PipeState,
    /// Why it has halted.
    pub error: String,
    pub failed_event: Option<FailedEvent>,
}

impl Pipe {
    pub fn check_running(&self) -> Result<()> {
        let name = &self.definition.name;
        match self.state {
            PipeState::Running => Ok(()),
            PipeState::Halted => fail!(PipeHalted, "pipe {name} has halted: {}", self.error),
            PipeState::Quiesced => fail!(PipeStopped, "pipe {name} is quiesced"),
            PipeState::Stopped => fail!(PipeStopped, "pipe {name} is stopped"),
        }
    }
}

/// The event at which a pipe has halted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailedEvent {
    pub producer: String,
    pub position: i64,
}

#[derive(Clone, Debug)]
pub struct Producer {
    pub name: String,
    pub connected: bool,
    pub seen_ms: i64,
    pub progress: ProducerProgress,
    pub epoch: i64,
    pub skip: Option<i64>,
    /// The ledger's clock when this was read.
    pub now_ms: i64,
}

impl Producer {
    /// A replica may hold a source's lease while the source is away.
    pub fn is_reading(&self) -> bool {
        self.connected && self.progress.source.as_ref().is_none_or(|source| source.is_reading)
    }
}

impl TableProgress {
    /// The age of the oldest event that has arrived and is not committed.
    pub fn lag_seconds(&self, now_ms: i64) -> f64 {
        self.waiting_since_ms.map_or(0.0, |since_ms| now_ms.saturating_sub(since_ms).max(0) as f64 / 1000.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProducerProgress {
    /// Every event up to here is committed.
    pub position: Option<i64>,
    pub received_position: Option<i64>,
    /// Events of tables that are excluded or not mapped, and changes that the pipe ignores.
    pub ignored_events: u64,
    pub replayed_events: u64,
    pub dead_letters: u64,
    /// What ended the last connection.
    pub error: String,
    pub tables: BTreeMap<String, TableProgress>,
    /// Of the producer that stands for the pipe's source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<SourceProgress>,
}

/// The name of the producer that stands for a pipe's source.
pub const SOURCE_PRODUCER: &str = "source";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceProgress {
    /// The replica that has the lease also has a connection to the source.
    pub is_reading: bool,
    /// In each lane, every event up to here is committed.
    pub lanes: BTreeMap<String, i64>,
    /// Where each lane began when it was first seen. Until it has an entry in `lanes`, it is read from there.
    pub first_offsets: BTreeMap<String, i64>,
    /// What the source has and has not yet sent: bytes of WAL, or records.
    pub backlog: u64,
    /// The WAL that the database keeps for this pipe.
    pub retained_bytes: Option<u64>,
    /// What `resume --skip` would give up.
    pub obstacle: Option<Obstacle>,
    pub warnings: Vec<String>,
}

/// The offsets of one lane that a pipe has halted at.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Obstacle {
    /// As in the pipe's [`FailedEvent`].
    pub position: i64,
    pub lane: String,
    pub offsets: std::ops::RangeInclusive<i64>,
}

/// Of a table that mirrors a database's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MirrorState {
    Copying,
    Following,
    Halted,
    /// The database no longer has it.
    Gone,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TableProgress {
    pub position: Option<i64>,
    pub committed_events: u64,
    pub committed_ms: Option<i64>,
    pub waiting_events: u64,
    /// Of the oldest event that is not committed: its own time, or else when it arrived.
    pub waiting_since_ms: Option<i64>,
    pub error: String,
    /// Of the runs of the last connection that committed to it.
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<MirrorState>,
    /// Of its last copy, or the one under way.
    pub copied_rows: u64,
    pub estimated_rows: u64,
    pub copy_reason: String,
}
