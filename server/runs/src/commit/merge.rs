//! A merge's files are made during its commit, against one version of the table, and again if that version no longer
//! serves. They are in the ledger before their first byte, and dead unless a try that names them may have landed.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use lakerun_tables::layout::Layout;
use lakerun_tables::merge::{Changes, MergeOptions, Merged};
use lakerun_tables::table::State;
use lakerun_tables::write::FileRegister;
use lakerun_tables::{Error, Result, fail};
use parking_lot::Mutex;

use crate::Runs;
use crate::attempt::with_heartbeat;
use crate::ledger::Ledger;
use crate::model::*;

/// Keeps other servers' reapers from matching the same run beside us.
const HOLD_EVERY: Duration = Duration::from_secs(2);
const HOLD_MS: i64 = 10_000;

/// One matching of a run against its table.
pub(super) struct Matching {
    /// `None` if it has failed.
    pub merged: Option<Merged>,
    /// A try may name its files, so that only the sweep can tell their fate.
    pub tried: bool,
    register: Arc<Register>,
}

struct Register {
    ledger: Ledger,
    frozen: Frozen,
    limit: usize,
    uris: Mutex<Vec<String>>,
}

#[async_trait]
impl FileRegister for Register {
    async fn record(&self, uris: Vec<String>) -> Result<()> {
        if self.uris.lock().len() + uris.len() > self.limit {
            fail!(LimitExceeded, "the merge needs more than {} files (limits.files_per_run)", self.limit);
        }
        self.uris.lock().extend(uris.clone());
        let (ledger, frozen) = (self.ledger.clone(), self.frozen.clone());
        // On a task of its own, the transaction never waits for the writer to poll it.
        tokio::spawn(async move { ledger.name_made_files(&frozen, &uris).await }).await?
    }
}

impl Runs {
    /// Leaves in `kept` the files that bring `head` to `layout` with the run's changes.
    pub(super) async fn match_run(
        &self,
        kept: &mut Option<Matching>,
        (run, options): (&Run, &MergeOptions),
        layout: &Layout,
        head: Option<&dyn State>,
    ) -> Result<()> {
        let work = async {
            if let (Some(Matching { merged: Some(merged), .. }), Some(head)) = (&mut *kept, head)
                && merged.holds_for(head, layout).await?
            {
                return Ok(());
            }
            self.discard(run, kept.take()).await;
            let (ledger, limit) = (self.ledger.clone(), self.limits.files_per_run as usize);
            let register = Arc::new(Register { ledger, frozen: Frozen::of(run), limit, uris: Mutex::default() });
            let matching = kept.insert(Matching { merged: None, tried: false, register: register.clone() });
            let changes = Changes {
                sent_under: run.layout().ok_or_else(|| Error::internal("a run was frozen with no layout"))?,
                streams: &self.ledger.staged_by_stream(run).await?,
                options,
            };
            matching.merged = Some(changes.merge(head, self.destination(run, layout.clone(), register).await?).await?);
            Ok(())
        };
        let hold = || {
            let (ledger, id) = (self.ledger.clone(), run.id.clone());
            async move { ledger.hold(&id, HOLD_MS).await }
        };
        with_heartbeat(Box::pin(work), HOLD_EVERY, hold).await
    }

    /// Deletes the files of a matching that no try names.
    pub(super) async fn discard(&self, run: &Run, matching: Option<Matching>) {
        let Some(Matching { tried: false, register, .. }) = matching else { return };
        let uris = std::mem::take(&mut *register.uris.lock());
        if let Err(error) = self.delete_files(run, uris).await {
            tracing::warn!(run_id = run.id, %error, "a merge's unused files are kept until the run ends");
        }
    }
}
