//! Whether an idempotency key still stands for its run. It does not once the table has lost that run's commit.

use lakerun_base::{Error, Reason, Result};
use lakerun_lake::Place;
use lakerun_ledger::{Run, RunOptions, RunState, RunView};
use lakerun_model::history::Sighting;

use crate::retry::reread_if_file_missing;
use crate::service::Runs;
use crate::warnings;

impl Runs {
    /// A run that is pruned while it is being read counts as none.
    pub(crate) async fn run_with_key(&self, place: &Place, options: &RunOptions) -> Result<Option<RunView>> {
        let Some(key) = &options.idempotency_key else { return Ok(None) };
        let Some(run) = self.ledger.find_by_key(&place.key(), key).await? else { return Ok(None) };
        let found = async {
            if run.has_expired() && self.expire(&run.id).await? {
                return Ok(None);
            }
            let mut view = self.ledger.view(&run.id).await?;
            if view.run.state == RunState::Open {
                let warning = warnings::of_replay(options, &view.run)?;
                view.run.spec.warnings.extend(warning);
            } else if view.run.state == RunState::Committed {
                self.operations.await_drop(place).await?;
                if !reread_if_file_missing(|| self.commit_stands(&view.run)).await? {
                    return self.ledger.release_key(&run.id).await.map(|()| None);
                }
            }
            Ok(Some(RunView { replayed: true, ..view }))
        };
        found.await.or_else(|error: Error| if error.reason == Reason::RunNotFound { Ok(None) } else { Err(error) })
    }

    /// False if the table was dropped, or restored to before the commit, by any engine. In doubt, it stands.
    pub async fn commit_stands(&self, run: &Run) -> Result<bool> {
        let Some(head) = self.lake().detect(&run.spec.place, None).await? else { return Ok(false) };
        let is_another_table = match (run.base(), run.layout().filter(|_| run.version.is_some())) {
            (Some(base), _) => base.uuid != head.layout().uuid,
            // The table that it went into need not be the one that it set out to create.
            (None, Some(layout)) => head.find_run(&run.id, &layout.uuid, None).await? == Sighting::Absent,
            (None, None) => false,
        };
        let is_on_main = run.spec.options.branch.as_deref().is_none_or(|branch| branch == "main");
        match run.version {
            _ if is_another_table => Ok(false),
            Some(version) if is_on_main => match head.undone_since(version).await?.get(&version) {
                Some(is_undone) => Ok(!is_undone),
                None => Ok(!self.ledger.is_undone(&run.id).await?),
            },
            _ => Ok(true),
        }
    }

    /// Copies to the ledger which keys' commits a restore has taken back, since the history that tells may expire.
    pub async fn note_undone(&self, place: &Place) -> Result<()> {
        let mut commits = self.ledger.keyed_commits(&place.key()).await?;
        let Some(oldest) = commits.iter().map(|commit| commit.version).min() else { return Ok(()) };
        let Some(head) = self.lake().detect(place, None).await? else { return Ok(()) };
        let undone = head.undone_since(oldest).await?;
        commits.retain(|commit| undone.get(&commit.version).is_some_and(|now| *now != commit.undone));
        commits.iter_mut().for_each(|commit| commit.undone = !commit.undone);
        self.ledger.set_undone(&commits).await
    }
}
