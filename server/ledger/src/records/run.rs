//! A run, as the ledger has it.

use std::collections::HashSet;

use arrow::datatypes::Schema;
use lakerun_base::{Error, Result, error, fail};
use lakerun_lake::{Place, warnings_for_new_columns};
use lakerun_model::change::Sequence;
use lakerun_model::evolve;
use lakerun_model::format::Format;
use lakerun_model::history::Base;
use lakerun_model::layout::Layout;
use lakerun_tables::maintain::Report;
use lakerun_tables::merge::Counts;
use serde::{Deserialize, Serialize};

use super::attempt::{Attempt, Totals};
use super::name::StoredName;
use super::options::{Mode, RunOptions, TableName};

/// What `BeginRun` asked for and found. Only `recovered` and `joint` ever change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub table: TableName,
    pub place: Place,
    pub format: Format,
    pub options: RunOptions,
    /// `None` if there was no table.
    pub found: Option<Found>,
    /// Where streams may add to a table: fields with a higher id are added only if an attempt that counts sent them.
    pub last_fixed_id: Option<i32>,
    #[serde(default)]
    pub warnings: Vec<String>,
    /// The run was found in the table, by a commit of which the ledger knew nothing.
    #[serde(default)]
    pub recovered: bool,
    /// Set while `CommitRuns` has it frozen with others, and once they have ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joint: Option<Joint>,
}

/// What runs that are committed together have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Joint {
    pub id: String,
    /// One try carries them all.
    pub is_atomic: bool,
    /// No run can end, reopen or be tried without the others. That stops once one has landed, or if they are not atomic,
    /// once all are known to fit their tables.
    pub is_bound: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Found {
    pub base: Base,
    pub layout: Layout,
}

impl Spec {
    /// `layout` without the fields that streams have added, apart from those in `sent`.
    pub fn restrict(&self, layout: &Layout, sent: &HashSet<i32>) -> Layout {
        evolve::restrict(layout, |id| self.last_fixed_id.is_none_or(|last| id <= last) || sent.contains(&id))
    }

    /// Whether a run with no rows would empty the table, or a part of it.
    pub fn replaces_all_rows(&self) -> bool {
        matches!(self.options.mode, Mode::Overwrite | Mode::ReplaceWhere(_))
            || self.options.merge().is_some_and(|merge| merge.deletes_the_rest)
    }

    /// Whether rows are accepted only to be dropped.
    pub fn drops_rows(&self) -> bool {
        self.options.mode == Mode::Ignore && self.found.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunState {
    Open,
    Committing,
    Committed,
    Aborted,
}

#[derive(Clone, Debug)]
pub struct Run {
    pub id: String,
    pub state: RunState,
    pub spec: Spec,
    /// As stored, so that it can be replaced only by a writer that has seen it.
    pub own_layout: Option<(String, Layout)>,
    pub sequence: Option<Sequence>,
    pub version: Option<i64>,
    pub skipped: bool,
    pub error: String,
    pub totals: Totals,
    /// What a merge's last try does.
    pub merged: Option<Counts>,
    /// What a task's last try does.
    pub report: Option<Report>,
    pub reopenings: i64,
    pub stream_count: i64,
    pub named_files: i64,
    pub created_ms: i64,
    pub lease_ms: i64,
    pub expires_ms: i64,
    pub deadline_ms: i64,
    pub finished_ms: Option<i64>,
    /// The ledger's clock when this was read.
    pub now_ms: i64,
}

impl Run {
    /// The layout of the run's files. `None` until a schema has been given for a new or replaced one.
    pub fn layout(&self) -> Option<&Layout> {
        let found = self.spec.found.as_ref().filter(|_| !self.spec.options.overwrite_schema);
        self.own_layout.as_ref().map(|(_, layout)| layout).or(found.map(|found| &found.layout))
    }

    /// The table as the run found it. `None` if there was none.
    pub fn base(&self) -> Option<&Base> {
        self.spec.found.as_ref().map(|found| &found.base)
    }

    /// Its joint commit, while it is bound to that.
    pub fn bond(&self) -> Option<&Joint> {
        self.spec.joint.as_ref().filter(|joint| joint.is_bound && self.state == RunState::Committing)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, RunState::Committed | RunState::Aborted)
    }

    pub fn wrong_state(&self) -> Error {
        let why = if self.state == RunState::Aborted { format!(" ({})", self.error) } else { String::new() };
        error!(WrongState, "run {} is {}{why}", self.id, self.state.name())
    }

    pub fn has_expired(&self) -> bool {
        self.state == RunState::Open && self.now_ms >= self.expires_ms
    }

    pub fn check_open(&self) -> Result<()> {
        match self.state {
            RunState::Open if self.has_expired() => fail!(WrongState, "the lease of run {} has expired", self.id),
            RunState::Open => Ok(()),
            _ => Err(self.wrong_state()),
        }
    }

    /// Of a task that has been committed.
    pub fn task_report(&self) -> Report {
        let mut report = self.report.clone().unwrap_or_default();
        report.warnings.extend(self.warnings());
        Report { run_id: Some(self.id.clone()), version: self.version, ..report }
    }

    pub fn warnings(&self) -> Vec<String> {
        let recovered = "the table has this run, and the ledger had lost its commit, so its counts may be too low";
        let found = self.spec.found.as_ref().map(|found| &found.layout);
        let of_columns = self.own_layout.iter().flat_map(|(_, layout)| warnings_for_new_columns(layout, found));
        self.spec
            .warnings
            .iter()
            .cloned()
            .chain(of_columns)
            .chain(self.spec.recovered.then(|| recovered.into()))
            .collect()
    }

    /// The columns that streams must fit, while the run takes any.
    pub fn schema(&self) -> Option<Schema> {
        self.layout().filter(|_| self.state == RunState::Open).map(Layout::to_arrow)
    }

    pub fn location(&self) -> Option<&str> {
        match (&self.spec.place, self.layout().or(self.spec.found.as_ref().map(|found| &found.layout))) {
            (_, Some(layout)) => Some(&layout.location),
            (Place::Folder(uri), None) => Some(uri),
            (Place::Rest { .. }, None) => None,
        }
    }
}

/// One freezing of a run. A run that is reopened and frozen again may have other attempts.
#[derive(Clone, Debug, PartialEq)]
pub struct Frozen {
    pub id: String,
    reopenings: i64,
}

impl Frozen {
    pub fn of(run: &Run) -> Self {
        Self { id: run.id.clone(), reopenings: run.reopenings }
    }

    pub fn is(&self, run: &Run) -> bool {
        run.state == RunState::Committing && *self == Self::of(run)
    }
}

/// A run with its attempts, in order of stream and number.
#[derive(Clone, Debug)]
pub struct RunView {
    pub run: Run,
    pub attempts: Vec<Attempt>,
    /// The call's idempotency key returned this run, which an earlier call began.
    pub replayed: bool,
}

#[derive(Clone, Debug)]
pub struct RunFilter {
    pub table: Option<TableName>,
    pub state: Option<RunState>,
    pub pipeline: Option<String>,
    /// Only runs older than the one with this id.
    pub before: Option<String>,
    pub page_size: usize,
}

impl StoredName for RunState {
    const ALL: &[Self] = &[Self::Open, Self::Committing, Self::Committed, Self::Aborted];

    fn name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Committing => "committing",
            Self::Committed => "committed",
            Self::Aborted => "aborted",
        }
    }
}
