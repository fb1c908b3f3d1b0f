//! The life cycle of runs, above the format seam. Everything that matters is in the ledger or in the table's
//! storage, so any server that shares those can serve any call.

mod attempt;
mod begin;
mod commit;
mod ledger;
mod limits;
mod model;
mod reaper;

use std::sync::Arc;

use lakerun_tables::budget::Budget;
use lakerun_tables::lake::Lake;
use lakerun_tables::{Result, fail};
use tokio::sync::Semaphore;

pub use crate::attempt::OpenAttempt;
pub use crate::ledger::Ledger;
pub use crate::limits::Limits;
pub use crate::model::*;

pub struct Runs {
    ledger: Ledger,
    lake: Lake,
    budget: Arc<Budget>,
    limits: Limits,
    spill_folder: std::path::PathBuf,
    stream_slots: Arc<Semaphore>,
    queues: commit::Queues,
}

impl Runs {
    pub fn new(
        ledger: Ledger,
        lake: Lake,
        budget: Arc<Budget>,
        limits: Limits,
        spill_folder: std::path::PathBuf,
    ) -> Arc<Self> {
        let stream_slots = Arc::new(Semaphore::new(limits.open_streams.min(Semaphore::MAX_PERMITS)));
        Arc::new(Self { ledger, lake, budget, limits, spill_folder, stream_slots, queues: <_>::default() })
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub fn spill_folder(&self) -> &std::path::Path {
        &self.spill_folder
    }

    pub async fn get(&self, id: &str) -> Result<RunView> {
        self.ledger.view(id).await
    }

    /// A `lease_seconds` of zero keeps the lease's length.
    pub async fn renew(&self, id: &str, lease_seconds: u32) -> Result<RunView> {
        self.ledger.renew(id, (lease_seconds > 0).then(|| i64::from(lease_seconds) * 1000)).await?;
        self.get(id).await
    }

    /// Newest first. Returns the filter's `before` for the next page, if there is one.
    pub async fn list(&self, filter: &RunFilter) -> Result<(Vec<Run>, Option<String>)> {
        if filter.before.as_ref().is_some_and(|id| uuid::Uuid::try_parse(id).is_err()) {
            fail!(InvalidRequest, "page_token is not one that ListRuns returned");
        }
        let table_key = match &filter.table {
            Some(table) => Some(self.locate(table).await?.key()),
            None => None,
        };
        let mut runs = self.ledger.list(filter, table_key).await?;
        let more = runs.len() > filter.page_size;
        runs.truncate(filter.page_size);
        let next = runs.last().filter(|_| more).map(|run| run.id.clone());
        Ok((runs, next))
    }
}
