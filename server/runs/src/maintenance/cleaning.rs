//! `ExpireVersions` and `RemoveOrphans`: the only work that deletes files which are not a run's own.

use std::collections::BTreeSet;

use lakerun_tables::lake::Place;
use lakerun_tables::layout::Layout;
use lakerun_tables::maintain::{Dead, Expiry, Needed, Report, Retention, check_one_history, is_inside, old_files};
use lakerun_tables::storage::Storage;
use lakerun_tables::table::{Removal, State, now_ms};
use lakerun_tables::{Reason, Result, fail};

use super::Job;
use crate::model::*;
use crate::{Grant, Runs};

const SHOWN_PATHS: usize = 1000;
const DELETED_AT_ONCE: usize = 256;
const DAY_SECONDS: u64 = 24 * 3600;
/// How often the files of the versions that stay are read again, because another expiry has taken some meanwhile.
const RELEASE_TRIES: usize = 3;

/// With no retention, no clock is asked, so that none can be behind another.
fn since_ms(retain_seconds: u64) -> i64 {
    match i64::try_from(retain_seconds.saturating_mul(1000)).unwrap_or(i64::MAX) {
        0 => i64::MAX,
        retain_ms => now_ms().saturating_sub(retain_ms),
    }
}

impl Runs {
    /// With `worth`, it does nothing unless one version can go for every so many that stay.
    pub async fn expire_versions(
        &self,
        job: &Job,
        retain_seconds: u64,
        newest: usize,
        worth: Option<usize>,
    ) -> Result<Report> {
        let expire = async |place: Place| {
            let place = &place;
            job.progress.begin("choosing versions", 0);
            let keep = Retention { since_ms: since_ms(retain_seconds), newest, bases: vec![], above: i64::MAX };
            let (layout, expiry) = self.plan_expiry(job, place, &keep).await?;
            let places = expiry.places();
            if worth.is_some_and(|worth| places.len() * worth < expiry.kept_versions()) {
                return Ok(Report::default());
            }
            self.own_storage(place, &layout).await?;
            let Some(above) = places.into_iter().max().filter(|_| !job.dry_run) else {
                return self.release(job, place, &layout, &*expiry).await;
            };
            let keep = Retention { above, ..keep };
            self.claiming(place, false, above, self.forget_versions(job, place, &keep)).await
        };
        self.on_table(job, expire, &[Grant::Admin]).await
    }

    /// The table's storage, if nothing else lays claim to its files.
    async fn own_storage(&self, place: &Place, layout: &Layout) -> Result<Storage> {
        let storage = self.lake.table(place, layout.format)?.storage(layout).await?;
        check_one_history(&storage, layout, place).await.map(|()| storage)
    }

    /// The table is read before the ledger, so a run that the ledger does not show will build on this head or a later.
    async fn plan_expiry(&self, job: &Job, place: &Place, keep: &Retention) -> Result<(Layout, Box<dyn Expiry>)> {
        let head = self.head_of(job, place, None).await?;
        let mut runs = self.runs_on(place, &*head).await?;
        // These look for their tries, or for others' changes, in all that came after they began.
        runs.retain(|run| {
            let replaces = matches!(run.spec.options.removal(), Removal::Everything | Removal::Partitions);
            run.state == RunState::Committing || replaces
        });
        let bases = runs.into_iter().map(|run| run.spec.found.map(|found| found.base)).collect();
        Ok((head.layout().clone(), head.expiry(&Retention { bases, ..keep.clone() }).await?))
    }

    /// The runs that have not ended, by whichever name they reach the table.
    async fn runs_on(&self, place: &Place, head: &dyn State) -> Result<Vec<Run>> {
        let (key, uuid) = (place.key(), &head.layout().uuid);
        let mut runs = self.ledger.unfinished(None).await?;
        runs.retain(|run| run.spec.place.key() == key || run.layout().is_some_and(|layout| layout.uuid == *uuid));
        Ok(runs)
    }

    async fn forget_versions(&self, job: &Job, place: &Place, keep: &Retention) -> Result<Report> {
        for round in 1..=self.limits.commit_tries {
            let turn = self.queues.get(&place.key(), <_>::default).lock_owned().await;
            let (layout, expiry) = self.plan_expiry(job, place, keep).await?;
            let landed = if let Some(amendment) = expiry.amendment() { amendment.commit().await? } else { true };
            drop(turn);
            if landed {
                return self.release(job, place, &layout, &*expiry).await;
            }
            self.back_off(5, round).await;
        }
        Err(self.overtaken())
    }

    async fn release(&self, job: &Job, place: &Place, layout: &Layout, expiry: &dyn Expiry) -> Result<Report> {
        let mut dead = expiry.release(job.dry_run, &job.progress).await;
        for _ in 1..RELEASE_TRIES {
            if dead.as_ref().is_err_and(|error| error.reason == Reason::CorruptTable) {
                dead = expiry.release(job.dry_run, &job.progress).await;
            }
        }
        let report = self.delete_dead(job, place, layout, dead?).await?;
        Ok(Report { expired_versions: expiry.places().len() as u64, ..report })
    }

    async fn delete_dead(&self, job: &Job, place: &Place, layout: &Layout, dead: Dead) -> Result<Report> {
        let (files, outside): (Vec<_>, Vec<_>) =
            dead.files.into_iter().partition(|uri| is_inside(uri, &layout.location));
        let all = || files.iter().chain(&dead.log);
        if !job.dry_run {
            job.progress.begin("deleting files", all().count());
            let storage = self.lake.table(place, layout.format)?.storage(layout).await?;
            for some in files.chunks(DELETED_AT_ONCE).chain(dead.log.chunks(1)) {
                storage.delete(some.into(), &layout.location).await?;
                job.progress.advance(some.len());
            }
            tracing::info!(table = %place, principal = &*job.caller.name, files = all().count(), "deleted files");
        }
        Ok(Report {
            deleted_files: all().count() as u64,
            deleted_paths: all().take(SHOWN_PATHS).cloned().collect(),
            outside_files: outside.len() as u64,
            ..Report::default()
        })
    }

    /// The folder is listed first, then the ledger is read, and then the table. A listed file of a run was in the
    /// ledger by then, and is either still there, or in the table, or dead.
    pub async fn remove_orphans(&self, job: &Job, retain_seconds: u64, no_other_writers: bool) -> Result<Report> {
        let remove = async |place: Place| {
            let place = &place;
            if retain_seconds < DAY_SECONDS && !no_other_writers {
                fail!(
                    InvalidRequest,
                    "a retention under a day could delete files that another engine is about to commit; \
                     if there is none, set no_other_writers"
                );
            }
            let before = self.head_of(job, place, None).await?;
            let storage = self.own_storage(place, before.layout()).await?;
            let mut old = old_files(&storage, before.layout(), since_ms(retain_seconds), &job.progress).await?;
            // Another table's run may stage its files here, or be making a table here.
            let keys: BTreeSet<_> =
                self.ledger.unfinished(None).await?.iter().map(|run| run.spec.place.key()).collect();
            let mut staged = Needed::default();
            for key in keys {
                self.ledger.unfinished_files(&key).await?.iter().try_for_each(|uri| staged.insert(uri).map(drop))?;
            }
            old.retain(|(uri, _)| !staged.has(uri));
            let head = self.head_of(job, place, None).await?;
            if (&head.layout().uuid, &head.layout().location) != (&before.layout().uuid, &before.layout().location) {
                fail!(Conflict, "it was replaced or moved meanwhile");
            }
            let mut files = head.orphans(old, &job.progress).await?;
            files.sort();
            self.delete_dead(job, place, head.layout(), Dead { files, log: vec![] }).await
        };
        self.on_table(job, remove, &[Grant::Admin]).await
    }
}
