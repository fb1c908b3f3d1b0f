//! Whether a run is in its table. The ledger cannot tell: it may have been restored from a backup, and a gateway may have
//! refused a commit that it passed on.

use futures::{StreamExt, TryStreamExt};
use lakerun_base::{Error, Reason, Result};
use lakerun_lake::Place;
use lakerun_ledger::{Ending, FileSet, Frozen, Joint, Run, RunState, TryRecord};
use lakerun_model::history::Sighting;
use lakerun_model::layout::StagedFile;
use lakerun_model::table::State;
use lakerun_storage::CONCURRENT_REQUESTS;

use crate::metrics::METRICS;
use crate::reading::has_refusal;
use crate::retry::reread_if_file_missing;
use crate::service::Runs;

pub(crate) const ADOPTED: &str = "another run has committed its files";

pub(crate) enum Finding {
    Landed(Ending),
    /// Another run has committed some of its files.
    Adopted,
    Absent,
    /// No version names its files, but some commits that could have been its own are gone.
    Inconclusive,
}

/// Whether a look that fails in this way may well succeed later, so that it is worth waiting for.
fn is_transient(error: &Error) -> bool {
    matches!(error.reason, Reason::Unavailable | Reason::AccessDenied | Reason::RequestRefused)
}

/// Whether the run's table may live on under another name. A catalog can rename a table, or drop it and leave its files.
fn may_have_moved(run: &Run, head: Option<&dyn State>) -> bool {
    let is_gone = match run.base() {
        Some(base) => head.is_none_or(|head| head.layout().uuid != base.uuid),
        None => run.spec.recovered,
    };
    is_gone && matches!(run.spec.place, Place::Rest { .. })
}

impl Runs {
    /// Ends a run in the ledger, and returns whether this call did so. `Ledger::end` has the conditions.
    pub(crate) async fn end(
        &self,
        id: &str,
        seen: Option<&Frozen>,
        dead_tries: usize,
        ending: &Ending,
    ) -> Result<bool> {
        let ended = self.ledger.end(id, seen, dead_tries, ending).await?;
        if let Some(run) = &ended {
            METRICS.count_ending(run, ending);
        }
        Ok(ended.is_some())
    }

    pub(crate) async fn head_for(&self, run: &Run) -> Result<Option<Box<dyn State>>> {
        let table = self.table_of(run)?;
        let branch = run.spec.options.branch.as_deref();
        match (table.load(branch).await?, run.layout()) {
            (None, Some(layout)) if table.find_again(layout).await? => table.load(branch).await,
            (head, _) => Ok(head),
        }
    }

    /// `head` must have been read after `tries`.
    pub(crate) async fn look_up(&self, run: &Run, tries: &[TryRecord], head: &dyn State) -> Result<Finding> {
        // Each try was made after a look at its own base.
        let since = tries.last().map_or(run.base(), |last| last.base.as_ref());
        let sighting = head.find_run(&run.id, run.layout().map_or("", |layout| &layout.uuid), since).await?;
        let if_files_are_in_table = match sighting {
            Sighting::Landed { version, mark } => {
                return Ok(Finding::Landed(Ending::Landed { version: Some(version), mark }));
            }
            Sighting::Absent => return Ok(Finding::Absent),
            Sighting::AbsentButAdoptions => Finding::Adopted,
            Sighting::Unknown => Finding::Landed(Ending::Landed { version: None, mark: None }),
        };
        let ours = self.ledger.named_files(FileSet::All(run)).await?;
        let is_in_table = !ours.is_empty() && head.has_had_any(&ours, since).await?;
        Ok(match sighting {
            _ if is_in_table => if_files_are_in_table,
            Sighting::Unknown => Finding::Inconclusive,
            _ => Finding::Absent,
        })
    }

    async fn look_up_in_head(&self, run: &Run, tries: &[TryRecord]) -> Result<Finding> {
        reread_if_file_missing(|| async {
            let Some(head) = self.head_for(run).await? else { return Ok(Finding::Absent) };
            self.look_up(run, tries, &*head).await
        })
        .await
    }

    /// Ends an open run that has landed as committed, and returns whether it has.
    pub(crate) async fn recover(&self, run: &Run) -> Result<bool> {
        let Finding::Landed(landed) = self.look_up_in_head(run, &[]).await? else { return Ok(false) };
        self.end(&run.id, None, 0, &landed).await.map(|_| true)
    }

    /// Aborts or expires a run. Returns false if it has ended, if it may be in the table, or if a try may still land.
    pub(crate) async fn abort_unless_landed(&self, id: &str, ending: &Ending) -> Result<bool> {
        let (run, tries) = self.ledger.with_tries(id).await?;
        if let Some(joint) = run.bond() {
            return self.abort_joint(joint, ending).await;
        }
        Ok(self.may_abort(&run, &tries).await? && self.end(id, None, tries.len(), ending).await?)
    }

    /// Aborts all the runs, or none.
    async fn abort_joint(&self, joint: &Joint, ending: &Ending) -> Result<bool> {
        let mut members = Vec::new();
        for id in self.ledger.joint_runs(&joint.id).await? {
            let (run, tries) = self.ledger.with_tries(&id).await?;
            if !self.may_abort(&run, &tries).await? {
                return Ok(false);
            }
            members.push((Frozen::of(&run), tries.len()));
        }
        let endings: Vec<_> = members.iter().map(|(frozen, dead)| (frozen, *dead, ending.clone())).collect();
        let Some(runs) = self.ledger.end_joint(&joint.id, &endings).await? else { return Ok(false) };
        for run in runs {
            METRICS.count_ending(&run, ending);
            Box::pin(self.sweep_or_warn(&run.id)).await;
        }
        Ok(true)
    }

    /// A run that is found in its table is ended as committed.
    async fn may_abort(&self, run: &Run, tries: &[TryRecord]) -> Result<bool> {
        let id = &run.id;
        if run.has_ended() || tries.iter().any(TryRecord::is_live) {
            return Ok(false);
        }
        match self.look_up_in_head(run, tries).await {
            Ok(Finding::Landed(landed)) => return self.end(id, None, 0, &landed).await.map(|_| false),
            Ok(Finding::Inconclusive) if has_refusal(tries) => return Ok(false),
            Ok(_) => {}
            Err(error) if is_transient(&error) && run.now_ms < run.deadline_ms => {
                return Err(error.about(format!("run {id} stays as it is until its table can be read")));
            }
            // Its files stay until a sweep can read the table.
            Err(error) => tracing::warn!(run_id = id, %error, "a run ends though its table cannot be read"),
        }
        Ok(true)
    }

    /// Those of a run's files that no version of its table names. No try of the run may still land.
    pub(crate) async fn not_in_table(&self, run: &Run, mut uris: Vec<String>) -> Result<Vec<String>> {
        if uris.is_empty() {
            return Ok(uris);
        }
        let added = reread_if_file_missing(|| async {
            let head = self.head_for(run).await?;
            let uuid = run.layout().map_or("", |layout| &layout.uuid);
            let sighting = match &head {
                Some(head) => head.find_run(&run.id, uuid, run.base()).await?,
                None => Sighting::Absent,
            };
            let is_found = matches!(sighting, Sighting::Landed { .. });
            if !is_found && (may_have_moved(run, head.as_deref()) || self.has_become_a_table(run).await?) {
                return Ok(None);
            }
            let Some(head) = head.filter(|_| sighting != Sighting::Absent) else { return Ok(Some(Default::default())) };
            if let (Sighting::Landed { version, mark }, RunState::Aborted) = (sighting, run.state) {
                self.end(&run.id, None, 0, &Ending::Landed { version: Some(version), mark }).await?;
            }
            head.added_since(run.base()).await.map(Some)
        });
        let Some(added) = added.await? else {
            tracing::warn!(run_id = run.id, "its files are kept, since its table may have them under another name");
            return Ok(vec![]);
        };
        uris.retain(|uri| !added.has(uri));
        Ok(uris)
    }

    /// Whether the table that a run set out to create in a `ledger` catalog has been in that catalog, under any name.
    async fn has_become_a_table(&self, run: &Run) -> Result<bool> {
        match (self.lake().pointer_of(&run.spec.place), run.layout().filter(|_| run.base().is_none())) {
            (Some((catalog, _)), Some(layout)) => catalog.has_had(&layout.location).await,
            _ => Ok(false),
        }
    }

    /// One of `files` that is not in the store. An abort that the ledger has lost may have deleted it.
    pub(crate) async fn missing_file(&self, run: &Run, files: &[StagedFile]) -> Result<Option<String>> {
        let Some(layout) = run.layout().filter(|_| !files.is_empty()) else { return Ok(None) };
        let storage = &self.table_of(run)?.storage(layout).await?;
        let uris: Vec<_> = files.iter().map(|file| file.uri.clone()).collect();
        let looks = futures::stream::iter(uris)
            .map(|uri| async move { storage.stat(&uri).await.map(|stat| stat.is_none().then_some(uri)) });
        let mut looks = looks.buffered(CONCURRENT_REQUESTS);
        while let Some(look) = looks.try_next().await? {
            if look.is_some() {
                return Ok(look);
            }
        }
        Ok(None)
    }
}
