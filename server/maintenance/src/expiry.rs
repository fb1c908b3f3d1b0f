//! `ExpireVersions`. For each batch of versions it stores what they were, makes the table forget them, and deletes the
//! files that only they need. After a crash the stored plan still leads to those files.

use lakerun_base::progress::Progress;
use lakerun_base::{Reason, Result, fail};
use lakerun_lake::Place;
use lakerun_ledger::{Claim, ExpiryPlan, Lease, OperationKind, Plan, Run, RunState};
use lakerun_model::change::Removal;
use lakerun_model::table::State;
use lakerun_model::versions::{Expiry, Released, Retention};
use lakerun_runs::{Grant, back_off, overtaken};
use lakerun_tables::maintain::Report;

use crate::cleaning::{Cleaner, retention_warnings, since_ms};
use crate::service::{Job, Maintenance};

/// How often the files of the versions that stay are read again, because another expiry has taken some meanwhile.
const RELEASE_TRIES: usize = 3;
/// A commit that has not shown in the table after this long is no longer on its way.
const COMMIT_ARRIVES_WITHIN_MS: i64 = 300_000;

/// How long a catalog client is taken to build on a version that it has loaded. One that takes longer may have to start again.
const CLIENT_SECONDS: u64 = 3600;

fn plan_of(place: &Place, head: &dyn State, expiry: &dyn Expiry) -> Result<ExpiryPlan> {
    let newest = expiry.ordinals().into_iter().max().unwrap_or(i64::MIN);
    Ok(ExpiryPlan { place: place.clone(), uuid: head.layout().uuid.clone(), newest, expired: expiry.expired()? })
}

impl Maintenance {
    /// Removes the tags that have outlived their own greatest age, and then the versions that nothing keeps.
    pub async fn expire_tags_and_versions(&self, job: &Job, retain_seconds: u64, newest: usize) -> Result<Report> {
        let Report { expired_tags, warnings, .. } = self.expire_tags(job).await?;
        let gone_tags = if job.dry_run { expired_tags.clone() } else { vec![] };
        let report = self.expire(job, retain_seconds, newest, None, gone_tags).await?;
        Ok(Report { expired_tags, warnings: [warnings, report.warnings].concat(), ..report })
    }

    async fn expire_tags(&self, job: &Job) -> Result<Report> {
        let expire = async |place: Place| {
            if job.dry_run {
                return self.remove_old_tags(job, &place).await;
            }
            let operation = self.operations().start(&place, OperationKind::BranchUpdate).await?;
            self.operations().carry_out(&operation, self.remove_old_tags(job, &place)).await
        };
        self.on_table(job, expire, &[Grant::Admin]).await
    }

    async fn remove_old_tags(&self, job: &Job, place: &Place) -> Result<Report> {
        let warning = |text: &str| vec![text.to_owned()];
        for round in 1..=self.runs.limits().commit_tries {
            let _turn = self.runs.take_turn(place).await;
            let head = self.head_of(job, place, None).await?;
            if !head.layout().capabilities().branches {
                return Ok(Report {
                    warnings: warning("expire_tags has no effect: it has no tags"),
                    ..Report::default()
                });
            }
            let Some((expired_tags, commit)) = head.tag_expiry()? else { return Ok(Report::default()) };
            if job.dry_run {
                return Ok(Report { expired_tags, ..Report::default() });
            }
            self.own_storage(place, head.layout()).await?;
            if commit.commit().await? {
                return Ok(Report { expired_tags, ..Report::default() });
            }
            back_off(5, round).await;
        }
        Err(overtaken(self.runs.limits()))
    }

    /// With a `threshold`, it does nothing unless one version can go for every so many that stay.
    pub async fn expire_versions(
        &self,
        job: &Job,
        retain_seconds: u64,
        newest: usize,
        threshold: Option<usize>,
    ) -> Result<Report> {
        self.expire(job, retain_seconds, newest, threshold, vec![]).await
    }

    async fn expire(
        &self,
        job: &Job,
        retain_seconds: u64,
        newest: usize,
        threshold: Option<usize>,
        gone_tags: Vec<String>,
    ) -> Result<Report> {
        let expire = async |place: Place| {
            job.progress.begin("choosing versions", 0);
            let (retain_seconds, spares_clients) = self.sparing_clients(&place, retain_seconds, CLIENT_SECONDS).await?;
            let since_ms = since_ms(retain_seconds);
            let keep = Retention {
                since_ms,
                newest,
                bases: vec![],
                above: i64::MAX,
                batch: usize::MAX,
                gone_tags: gone_tags.clone(),
            };
            let head = self.head_of(job, &place, None).await?;
            let expiry = self.plan_expiry(&place, &*head, &keep).await?;
            let count = expiry.ordinals().len();
            let mut warnings = retention_warnings(&*head, retain_seconds);
            warnings.extend(expiry.warning().into_iter().chain(spares_clients));
            let mut report = Report { warnings: warnings.clone(), ..Report::default() };
            if threshold.is_some_and(|threshold| count * threshold < expiry.kept_versions()) {
                return Ok(report);
            }
            self.own_storage(&place, head.layout()).await?;
            let whole = plan_of(&place, &*head, &*expiry)?;
            if job.dry_run {
                report.expired_versions = count as u64;
                return self.release_in(&*head, &whole, true, &mut report, &job.progress).await.map(|_| report);
            }
            let keep = Retention { above: whole.newest, batch: self.expiry_batch, ..keep };
            let operation = self.operations().start(&place, OperationKind::Expiry).await?;
            let report = self
                .operations()
                .carry_out(&operation, self.expire_under(&operation.lease, job, &whole, &keep))
                .await?;
            tracing::info!(table = %place, principal = &*job.caller.name, files = report.deleted_files, "deleted files");
            Ok(Report { warnings, ..report })
        };
        self.on_table(job, expire, &[Grant::Admin]).await
    }

    /// `head` is read before the ledger, so a run that the ledger does not show will build on it or on a later one.
    async fn plan_expiry(&self, place: &Place, head: &dyn State, keep: &Retention) -> Result<Box<dyn Expiry>> {
        let mut runs = self.runs_on(place, head).await?;
        // These look for their tries, or for others' changes, in all that came after they began.
        runs.retain(|run| {
            let replaces = matches!(run.spec.options.removal(), Removal::Everything | Removal::Partitions);
            run.state == RunState::Committing || replaces || run.spec.options.replace_where().is_some()
        });
        let bases = runs.iter().map(|run| run.base().cloned()).collect();
        head.expiry(&Retention { bases, ..keep.clone() }).await
    }

    /// The runs that have not ended, by whichever name they reach the table.
    async fn runs_on(&self, place: &Place, head: &dyn State) -> Result<Vec<Run>> {
        let key = place.key();
        let is_same_table = |run: &Run| run.layout().is_some_and(|layout| layout.uuid == head.layout().uuid);
        let mut runs = self.ledger().unfinished(None).await?;
        runs.retain(|run| run.spec.place.key() == key || is_same_table(run));
        Ok(runs)
    }

    async fn expire_under(&self, lease: &Lease, job: &Job, whole: &ExpiryPlan, keep: &Retention) -> Result<Report> {
        let mut report = match &lease.unfinished {
            Some(Plan::Expiry(earlier)) => self.resume_expiry(lease, earlier, &job.progress).await?,
            _ => Report::default(),
        };
        if whole.newest == i64::MIN {
            // No version goes, but old metadata files may.
            return self.delete_expired_files(whole, &mut report, &job.progress).await.map(|_| report);
        }
        let batches = async {
            while self.expire_batch(lease, job, whole, keep, &mut report).await? >= self.expiry_batch {}
            Ok(report)
        };
        self.with_claim(&whole.place, Claim::ExpireThrough(whole.newest), batches).await
    }

    /// Returns how many versions went.
    async fn expire_batch(
        &self,
        lease: &Lease,
        job: &Job,
        whole: &ExpiryPlan,
        keep: &Retention,
        report: &mut Report,
    ) -> Result<usize> {
        let place = &whole.place;
        for round in 1..=self.runs.limits().commit_tries {
            let turn = self.runs.take_turn(place).await;
            let head = self.head_of(job, place, None).await?;
            if head.layout().uuid != whole.uuid {
                fail!(Conflict, "it was dropped meanwhile");
            }
            let expiry = self.plan_expiry(place, &*head, keep).await?;
            let plan = plan_of(place, &*head, &*expiry)?;
            self.ledger().set_plan(lease, Some(&Plan::Expiry(plan.clone()))).await?;
            let landed = match expiry.metadata_commit() {
                Some(commit) => commit.commit().await?,
                None => true,
            };
            drop(turn);
            if landed {
                self.delete_expired_files(&plan, report, &job.progress).await?;
                self.ledger().set_plan(lease, None).await?;
                report.expired_versions += expiry.ordinals().len() as u64;
                return Ok(expiry.ordinals().len());
            }
            back_off(5, round).await;
        }
        Err(overtaken(self.runs.limits()))
    }

    /// Deletes what an earlier holder has left. It commits nothing: versions that the table still has stay.
    pub(crate) async fn resume_expiry(&self, lease: &Lease, plan: &ExpiryPlan, progress: &Progress) -> Result<Report> {
        let mut report = Report::default();
        let claim = Claim::ExpireThrough(plan.newest);
        let released =
            self.with_claim(&plan.place, claim, self.delete_expired_files(plan, &mut report, progress)).await?;
        if released == Released::Yes || lease.unfinished_for_ms > COMMIT_ARRIVES_WITHIN_MS {
            self.ledger().set_plan(lease, None).await?;
        }
        Ok(report)
    }

    /// What stays is read from the table as it is now, so a version that did not go keeps its files.
    async fn delete_expired_files(
        &self,
        plan: &ExpiryPlan,
        report: &mut Report,
        progress: &Progress,
    ) -> Result<Released> {
        let mut tries = 0;
        loop {
            let head = self.lake().detect(&plan.place, None).await?;
            let Some(head) = head.filter(|head| head.layout().uuid == plan.uuid) else { return Ok(Released::Yes) };
            head.check_features(Removal::Nothing)?;
            tries += 1;
            match self.release_in(&*head, plan, false, report, progress).await {
                Err(error) if error.reason == Reason::CorruptTable && tries < RELEASE_TRIES => {}
                released => return released,
            }
        }
    }

    async fn release_in(
        &self,
        head: &dyn State,
        plan: &ExpiryPlan,
        dry_run: bool,
        report: &mut Report,
        progress: &Progress,
    ) -> Result<Released> {
        let layout = head.layout();
        let storage = self.lake().table(&plan.place, layout.format)?.storage(layout).await?;
        let mut cleaner = Cleaner { storage, location: &layout.location, dry_run, report };
        head.release(&plan.expired, dry_run, &mut cleaner, progress).await
    }
}
