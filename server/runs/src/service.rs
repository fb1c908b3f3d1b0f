//! What the calls on runs share on one server, and the calls that only read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use lakerun_base::ambient::random_uuid;
use lakerun_base::budget::Budget;
use lakerun_base::progress::Progress;
use lakerun_base::{Result, fail};
use lakerun_lake::{Lake, Place};
use lakerun_ledger::{Census, Ledger, Limits, Run, RunFilter, RunView};
use lakerun_model::table::TableHandle;
use lakerun_tables::edit::Editor;
use lakerun_tables::maintain::Sql;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::access::{Caller, Grant, SEE};
use crate::in_use::InUse;
use crate::operations::Operations;
use crate::queue::Queue;
use crate::quota::StreamQuota;
use crate::tables::Tables;
use crate::warnings;

/// Runs read at a time once a listing has met some that its caller may not see.
const FILTERED_AT_ONCE: usize = 1000;

/// What one server may use up.
#[derive(Clone)]
pub struct Resources {
    pub budget: Arc<Budget>,
    pub limits: Limits,
    pub spill_folder: PathBuf,
}

pub struct Runs {
    pub(crate) ledger: Ledger,
    pub(crate) tables: Tables,
    pub(crate) operations: Operations,
    pub(crate) streams: StreamQuota,
    pub(crate) budget: Arc<Budget>,
    pub(crate) limits: Limits,
    pub(crate) spill_folder: PathBuf,
    pub(crate) sql: Arc<dyn Sql>,
    /// Of the tasks that someone on this server is waiting for, by run.
    pub(crate) progress: InUse<Progress>,
    /// Likewise, of the statements.
    pub(crate) editors: InUse<Box<dyn Editor>>,
    pub(crate) census: Mutex<Option<Census>>,
    /// Tells this server from the others in the ledger.
    pub(crate) replica: String,
    /// By table, as are the next two.
    pub(crate) turns: InUse<tokio::sync::Mutex<()>>,
    /// Merges and deletions would spoil each other's work, so they take turns for all of it.
    pub(crate) rewrite_turns: InUse<tokio::sync::Mutex<()>>,
    pub(crate) queues: InUse<Queue>,
    /// By joint commit, on which one task of a server works at a time.
    pub(crate) joint_turns: InUse<tokio::sync::Mutex<()>>,
}

impl Runs {
    /// `sql` filters and sorts rows for deletions and compactions.
    pub fn new(ledger: Ledger, lake: Lake, sql: Arc<dyn Sql>, resources: Resources) -> Arc<Self> {
        let Resources { budget, limits, spill_folder } = resources;
        Arc::new(Self {
            tables: Tables::new(lake),
            operations: Operations::new(ledger.clone()),
            streams: StreamQuota::new(limits.open_streams),
            progress: InUse::new(),
            editors: InUse::new(),
            census: Mutex::default(),
            replica: random_uuid().to_string(),
            turns: InUse::new(),
            rewrite_turns: InUse::new(),
            queues: InUse::new(),
            joint_turns: InUse::new(),
            ledger,
            budget,
            limits,
            spill_folder,
            sql,
        })
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    pub fn lake(&self) -> &Lake {
        self.tables.lake()
    }

    pub fn operations(&self) -> &Operations {
        &self.operations
    }

    pub fn streams(&self) -> &StreamQuota {
        &self.streams
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub fn spill_folder(&self) -> &Path {
        &self.spill_folder
    }

    pub fn sql(&self) -> &dyn Sql {
        &*self.sql
    }

    /// Makes this server's commits to one table take turns, so that they do not overtake each other.
    /// Safety never rests on this, since other servers commit too.
    pub async fn take_turn(&self, place: &Place) -> OwnedMutexGuard<()> {
        self.turns.get(&place.key(), Default::default).lock_owned().await
    }

    /// The commit of `run_id` reports to `progress` for as long as the result is held.
    pub fn watch(&self, run_id: &str, progress: &Progress) -> Arc<Progress> {
        self.progress.get(run_id, || progress.clone())
    }

    pub(crate) fn table_of(&self, run: &Run) -> Result<TableHandle> {
        self.lake().table(&run.spec.place, run.spec.format)
    }

    /// Every call on a run starts here.
    pub(crate) async fn check_run(&self, caller: &Caller, any_of: &[Grant], id: &str) -> Result<()> {
        tracing::Span::current().record("run_id", &id[..id.floor_char_boundary(uuid::fmt::Hyphenated::LENGTH)]);
        if caller.has_everywhere(any_of) {
            return Ok(());
        }
        let run = self.ledger.run(id).await?;
        caller.check(any_of, &run.spec.place, self.lake(), &format!("the table of run {id}"))
    }

    pub async fn get(&self, caller: &Caller, id: &str) -> Result<RunView> {
        self.check_run(caller, SEE, id).await?;
        self.ledger.view(id).await
    }

    /// A `lease_seconds` of zero keeps the lease's length.
    pub async fn renew(&self, caller: &Caller, id: &str, lease_seconds: u32) -> Result<RunView> {
        self.check_run(caller, &[Grant::Write, Grant::Commit], id).await?;
        self.ledger.renew(id, (lease_seconds > 0).then(|| i64::from(lease_seconds) * 1000)).await?;
        let mut view = self.ledger.view(id).await?;
        view.run.spec.warnings.extend(warnings::of_lease(lease_seconds, self.limits.run_age_seconds));
        Ok(view)
    }

    /// Newest first. Returns the filter's `before` for the next page, if there is one.
    pub async fn list(&self, caller: &Caller, filter: &RunFilter) -> Result<(Vec<Run>, Option<String>)> {
        if filter.before.as_ref().is_some_and(|id| uuid::Uuid::try_parse(id).is_err()) {
            fail!(InvalidRequest, "page_token is not one that ListRuns returned");
        }
        let table_key = match &filter.table {
            Some(table) => Some(self.tables.locate(table).await?.key()),
            None => None,
        };
        let mut runs = Vec::new();
        let mut rest = filter.clone();
        while runs.len() <= filter.page_size {
            let read = self.ledger.list(&rest, table_key.clone()).await?;
            let is_last = read.len() <= rest.page_size;
            rest.before = read.last().map(|run| run.id.clone());
            rest.page_size = FILTERED_AT_ONCE;
            runs.extend(read.into_iter().filter(|run| caller.has(SEE, &run.spec.place, self.lake())));
            if is_last {
                break;
            }
        }
        let more = runs.len() > filter.page_size;
        runs.truncate(filter.page_size);
        let next = runs.last().filter(|_| more).map(|run| run.id.clone());
        Ok((runs, next))
    }
}
