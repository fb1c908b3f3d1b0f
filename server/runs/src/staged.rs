//! An open run's rows, for a reader or a check.

use std::collections::HashSet;

use lakerun_base::{Result, fail};
use lakerun_ledger::{CommitRequest, Receipt, Run, RunView, selection};
use lakerun_model::layout::{Layout, StagedFile};
use lakerun_model::view::Listing;
use lakerun_tables::merge::visible_layout;

use crate::access::{Caller, Grant};
use crate::service::Runs;

/// The rows that an open run would publish.
pub struct Staged {
    pub run: Run,
    pub layout: Layout,
    pub listing: Listing,
    /// The attempts that they come from.
    pub receipts: Vec<Receipt>,
}

/// Some attempts of an open run, and their files, which have this layout.
pub(crate) struct Chosen {
    pub run: Run,
    pub layout: Layout,
    pub files: Vec<StagedFile>,
    receipts: Vec<Receipt>,
}

impl Runs {
    /// The attempts that `request` would commit, or with none, those that count so far.
    pub async fn staged(&self, caller: &Caller, id: &str, request: Option<&CommitRequest>) -> Result<Staged> {
        self.check_run(caller, &[Grant::Read], id).await?;
        let Chosen { run, layout, files, receipts } = self.staged_files(id, request).await?;
        let layout =
            run.spec.options.merge().map_or(Ok(layout.before_numbering()), |merge| visible_layout(merge, &layout))?;
        let storage = self.lake().table(&run.spec.place, run.spec.format)?.storage(&layout).await?;
        Ok(Staged { listing: Listing::staged(storage, &layout, &files), layout, receipts, run })
    }

    pub(crate) async fn staged_files(&self, id: &str, request: Option<&CommitRequest>) -> Result<Chosen> {
        let RunView { attempts, .. } = self.ledger.view(id).await?;
        // Read after the attempts, so that its layout covers them all.
        let run = self.ledger.run(id).await?;
        run.check_open()?;
        let chosen = request
            .map_or_else(|| Ok(selection::latest_sealed(&attempts)), |it| selection::choose(&run, &attempts, it))?;
        let Some(layout) = run.layout() else { fail!(IncompleteRun, "run {id} has no schema yet") };
        let mut files = Vec::new();
        let mut added_ids = HashSet::new();
        for attempt in &chosen {
            let (own_files, own_ids) = self.ledger.sealed_with(id, attempt).await?;
            files.extend(own_files);
            added_ids.extend(own_ids);
        }
        let layout = run.spec.restrict(layout, &added_ids);
        let receipts = chosen.into_iter().map(|attempt| attempt.receipt(id)).collect();
        Ok(Chosen { run, layout, files, receipts })
    }
}
