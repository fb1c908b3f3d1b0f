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
}
