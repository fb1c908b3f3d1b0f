//! `RemoveOrphans`. It stores no plan: whatever it leaves is still an orphan, and the next call finds it.

use lakerun_base::{Result, fail};
use lakerun_lake::Place;
use lakerun_ledger::OperationKind;
use lakerun_model::versions::Deleter;
use lakerun_runs::Grant;
use lakerun_tables::maintain::{Report, old_files};

use crate::cleaning::{Cleaner, DELETED_AT_ONCE, retention_warnings, since_ms};
use crate::service::{Job, Maintenance};

const DAY_SECONDS: u64 = 24 * 3600;

impl Maintenance {
    pub async fn remove_orphans(&self, job: &Job, retain_seconds: u64, no_other_writers: bool) -> Result<Report> {
        let remove = async |place: Place| {
            if retain_seconds < DAY_SECONDS && !no_other_writers {
                fail!(
                    InvalidRequest,
                    "a retention under a day could delete files that another engine is about to commit; \
                     if there is none, set no_other_writers"
                );
            }
            let work = self.delete_orphans(job, &place, retain_seconds);
            if job.dry_run {
                return work.await;
            }
            let operation = self.operations().start(&place, OperationKind::Orphans).await?;
            self.operations().carry_out(&operation, work).await
        };
        self.on_table(job, remove, &[Grant::Admin]).await
    }

    /// The folder is listed first, then the ledger is read, and then the table. A listed file of a run was in the
    /// ledger by then, and is either still there, or in the table, or dead.
    async fn delete_orphans(&self, job: &Job, place: &Place, retain_seconds: u64) -> Result<Report> {
        let before = self.head_of(job, place, None).await?;
        let storage = self.own_storage(place, before.layout()).await?;
        if !storage.deletes() {
            fail!(CatalogManaged, "its catalog alone lists and deletes its files, and removes orphans itself");
        }
        let mut old = old_files(&storage, before.layout(), since_ms(retain_seconds), &job.progress).await?;
        // A client that comes after the listing has none of the listed files.
        let (spared_seconds, warning) = self.sparing_clients(place, retain_seconds, DAY_SECONDS).await?;
        if warning.is_some() {
            old.retain(|(_, written_ms)| *written_ms < since_ms(spared_seconds));
        }
        let staged = self.runs.unfinished_files().await?;
        old.retain(|(uri, _)| !staged.has(uri));
        let head = self.head_of(job, place, None).await?;
        let layout = head.layout();
        if (&layout.uuid, &layout.location) != (&before.layout().uuid, &before.layout().location) {
            fail!(Conflict, "it was replaced or moved meanwhile");
        }
        let mut files = head.orphans(old, &job.progress).await?;
        files.sort();
        self.lake().check_no_neighbour(layout, &files, self.ledger().outside_folders().await?).await?;

        let mut report = Report { warnings: retention_warnings(&*head, retain_seconds), ..Report::default() };
        report.warnings.extend(warning);
        let mut cleaner = Cleaner { storage, location: &layout.location, dry_run: job.dry_run, report: &mut report };
        job.progress.begin("deleting files", files.len());
        for some in files.chunks(DELETED_AT_ONCE) {
            cleaner.delete(some.into()).await?;
            job.progress.advance(some.len());
        }
        if !job.dry_run {
            tracing::info!(table = %place, principal = &*job.caller.name, files = report.deleted_files, "deleted files");
        }
        Ok(report)
    }
}
