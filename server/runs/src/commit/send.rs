//! One try of a commit: prepared, recorded in the ledger, and only then written and sent.

use std::time::Duration;

use lakerun_base::ambient::random;
use lakerun_base::{Properties, Result, fail};
use lakerun_ledger::{NewTry, Recorded, Run};
use lakerun_model::change::{Change, Removal};
use lakerun_model::history::{ADOPTS_KEY, RUN_ID_KEY};
use lakerun_model::layout::{Layout, StagedFile};
use lakerun_model::table::{Sent, State, Try};
use tokio::time::Instant;

use super::decide::{MOST_TRANSIENT_FAILURES, has_adopted};
use super::driver::Driver;
use super::turn::LOSSES_BEFORE_CLAIM;
use crate::metrics::{METRICS, by_format};
use crate::reading::LastTry;
use crate::retry::back_off;
use crate::service::Runs;

const PIPELINE_KEY: &str = "lakerun.pipeline";
/// A try that was recorded longer ago is sent only if it is still live: its table may since have been dropped.
const SEND_WITHIN: Duration = Duration::from_secs(1);

/// Unique even if a ledger that has gone back gives the number out twice.
pub(super) fn new_tag(run: &Run, number: i64) -> String {
    format!("{}-{number}-{:08x}", run.id, random() as u32)
}

/// `files` are the run's staged ones.
pub(super) fn commit_properties(run: &Run, files: &[StagedFile]) -> Properties {
    let options = &run.spec.options;
    let mut properties = options.properties.clone();
    properties.insert(RUN_ID_KEY.into(), run.id.clone());
    if let Some(pipeline) = &options.pipeline {
        properties.insert(PIPELINE_KEY.into(), pipeline.clone());
    }
    if has_adopted(run, files) {
        properties.insert(ADOPTS_KEY.into(), "true".into());
    }
    properties
}

/// For a try that the ledger has had as `records` since `recorded_at`.
pub(super) async fn write_and_send(runs: &Runs, commit: &dyn Try, records: &[NewTry], recorded_at: Instant) -> Sent {
    let ready = async {
        commit.write_files().await?;
        check_still_live(runs, records, recorded_at).await
    };
    match ready.await {
        Ok(()) => commit.send().await,
        Err(error) => Sent::Refused(error),
    }
}

/// Fails if this server was held up, and another has given the try up meanwhile.
pub(super) async fn check_still_live(runs: &Runs, records: &[NewTry], mut live_at: Instant) -> Result<()> {
    for _ in 0..MOST_TRANSIENT_FAILURES {
        if live_at.elapsed() <= SEND_WITHIN {
            break;
        }
        live_at = Instant::now();
        for record in records {
            let (run, tries) = runs.ledger.with_tries(&record.run.id).await?;
            let is_live = tries.iter().any(|one_try| one_try.is_live() && one_try.files.tag == record.files.tag);
            if !record.run.is(&run) || !is_live {
                fail!(Unavailable, "another server has taken over the commit");
            }
        }
    }
    Ok(())
}

impl Driver<'_> {
    /// `staged` is the layout of the staged files, and `layout` that of the table after the commit.
    pub async fn send_try(
        &mut self,
        run: &Run,
        staged: &Layout,
        layout: &Layout,
        head: Option<&dyn State>,
        number: i64,
    ) -> Result<()> {
        let commit = self.prepare(run, staged, layout, head, &new_tag(run, number)).await?;
        let records = [self.record_of(&*commit, number)];
        let tag = records[0].files.tag.clone();

        // The ledger may store the try and its answer be lost, so the files count as named from before the request.
        let was_named = self.rewriting.set_named_by_try(true);
        let recorded_at = Instant::now();
        let base = head.map(State::base);
        let recorded = self.runs.ledger.record_tries(self.turn.contender(), base.as_ref(), &records).await?;
        if recorded != Recorded::Yes {
            self.rewriting.set_named_by_try(was_named);
            match recorded {
                Recorded::AnothersTurn => self.note_anothers_turn(),
                // Another server is at work on this run.
                _ => back_off(50, self.budget.rounds).await,
            }
            return Ok(());
        }
        METRICS.commit_retries.add((number > 1).into(), &by_format(run.spec.format));

        let sent = write_and_send(self.runs, &*commit, &records, recorded_at).await;
        tracing::Span::current().record("outcome", tracing::field::debug(&sent));
        tracing::debug!(run_id = run.id, number, outcome = ?sent, "tried");
        match &sent {
            Sent::Accepted | Sent::Landed(_) => self.turn.release_claim().await,
            Sent::Overtaken => back_off(5, self.budget.rounds).await,
            Sent::Refused(_) => self.runs.ledger.mark_refused(&[(&run.id, number)]).await?,
            Sent::Unknown(_) => {}
        }
        self.note_try(LastTry { number, tag, sent }, Some(commit)).await;
        Ok(())
    }

    pub fn record_of(&self, commit: &dyn Try, number: i64) -> NewTry {
        let mut files = commit.files(0);
        files.metadata.extend(self.rewriting.rewrite().iter().flat_map(|rewrite| rewrite.uris()));
        NewTry { run: self.frozen.clone(), number, files }
    }

    /// The next round waits for that turn to end, and claims the one after it.
    pub fn note_anothers_turn(&mut self) {
        self.budget.losses = self.budget.losses.max(LOSSES_BEFORE_CLAIM);
        self.turn.forget_claim();
        self.since = Instant::now();
    }

    pub async fn note_try(&mut self, last: LastTry, commit: Option<Box<dyn Try>>) {
        self.since = Instant::now();
        match last.sent {
            Sent::Accepted | Sent::Landed(_) => {}
            Sent::Overtaken => self.budget.losses += 1,
            Sent::Refused(_) | Sent::Unknown(_) => {
                self.budget.transient_failures += 1;
                back_off(100, self.budget.transient_failures).await;
            }
        }
        self.last = Some((last, commit));
    }

    pub async fn prepare(
        &self,
        run: &Run,
        staged: &Layout,
        layout: &Layout,
        head: Option<&dyn State>,
        tag: &str,
    ) -> Result<Box<dyn Try>> {
        let options = &run.spec.options;
        let rewrite = self.rewriting.rewrite();
        let files = rewrite.map_or(&*self.staged.files, |rewrite| &rewrite.files);
        let identities = rewrite.and_then(|rewrite| rewrite.identities.clone());
        let numbered = identities.map(|identities| Layout { identities, ..layout.clone() });
        let layout = numbered.as_ref().unwrap_or(layout);
        let change = Change {
            run_id: &run.id,
            tag,
            repartition: options.overwrite_schema && run.spec.found.is_some(),
            operation: options.operation(),
            removal: match options.removal() {
                Removal::Partitions if files.is_empty() => Removal::Nothing,
                removal => removal,
            },
            edits: rewrite.map_or(&[], |rewrite| &rewrite.edits),
            spent_deletes: rewrite.map_or(&[], |rewrite| &rewrite.spent_deletes),
            feed: rewrite.map_or(&[], |rewrite| &rewrite.feed),
            branch: options.branch.as_deref(),
            properties: &commit_properties(run, &self.staged.files),
            sequence: run.sequence.as_ref(),
            layout,
            files,
            // A merge or a task writes its files under the table's own layout.
            staged: if options.removal() == Removal::Rows { layout } else { staged },
        };
        match head {
            Some(head) => head.prepare(&[change]).await,
            None => self.table.prepare_creation(&change).await,
        }
    }
}
