//! Takes a frozen run to its end: look for its earlier tries, judge, record a try, send it, and look again.
//!
//! Any number of servers may do this to one run at once. A try is recorded only by a server that has looked for
//! every earlier try in the very base that the new one is conditional on, so at most one can land.

use std::collections::HashSet;
use std::time::Duration;

use lakerun_tables::layout::{Layout, StagedFile};
use lakerun_tables::rewrite::Rewrite;
use lakerun_tables::table::*;
use lakerun_tables::{Error, Reason, Result, error, fail};
use rand::Rng;
use tokio::time::Instant;
use tracing::Instrument;

use super::conflict::{Verdict, judge};
use super::make::{Inputs, Making, Turn};
use crate::Runs;
use crate::ledger::Ending;
use crate::metrics::{METRICS, by_format};
use crate::model::*;

const PIPELINE_KEY: &str = "lakerun.pipeline";
/// Tries in one call that may meet an outage or get no answer.
const TROUBLED_TRIES: u32 = 4;
/// A run that has waited longer for its turn is read again, since its deadline may have passed.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// The reaper looks at an unsettled run again after a tenth of its age, within these bounds.
const LOOK_AGAIN_MS: (i64, i64) = (5_000, 300_000);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Commit,
    /// As `Commit`, unless a caller has been told of a refusal: what happens next is then its choice.
    Recover,
    /// Makes no try.
    Look,
    /// As `Look`, but where the history is gone, an operator's word decides.
    Resolve(Resolution),
}

/// The try that this server has just sent.
struct Last {
    number: i64,
    made: Box<dyn Try>,
    sent: Sent,
}

struct Settling<'a> {
    runs: &'a Runs,
    table: TableHandle,
    frozen: Frozen,
    /// This server's turn to commit to the table, held from the first look at it until the run has landed.
    turn: Turn,
    purpose: Purpose,
    files: Option<Vec<StagedFile>>,
    added_ids: HashSet<i32>,
    making: Option<Making>,
    last: Option<Last>,
    rounds: u32,
    troubles: u32,
    /// Whether the run has left files that are now dead.
    littered: bool,
    landed: Option<i64>,
}

fn tag(run_id: &str, number: i64) -> String {
    format!("{run_id}-{number}")
}

impl Runs {
    pub(crate) async fn back_off(&self, least_ms: u64, round: u32) {
        let most_ms = (least_ms << round.min(10)).min(2000);
        let wait_ms = self.jitter.lock().random_range(most_ms / 4..=most_ms);
        tokio::time::sleep(Duration::from_millis(wait_ms)).await;
    }

    pub(crate) fn overtaken(&self) -> Error {
        error!(
            Unavailable,
            "other writers overtook the commit {} times (limits.commit_tries)", self.limits.commit_tries
        )
    }

    /// On success the run is no longer as frozen, unless the purpose was not to commit.
    pub(crate) async fn settle(&self, run: &Run, purpose: Purpose) -> Result<()> {
        let mut settling = Settling {
            runs: self,
            table: self.lake.table(&run.spec.place, run.spec.format)?,
            frozen: Frozen::of(run),
            turn: None,
            purpose,
            files: None,
            added_ids: HashSet::new(),
            making: None,
            last: None,
            rounds: 0,
            troubles: 0,
            littered: run.spec.options.makes_files(),
            landed: None,
        };
        let started = Instant::now();
        let outcome = loop {
            match settling.step().await {
                Ok(false) => {}
                Ok(true) => break Ok(()),
                // Another tool may have expired the version that this server was looking at.
                Err(error) if error.reason == Reason::CorruptTable && settling.troubles < TROUBLED_TRIES => {
                    settling.troubles += 1
                }
                Err(error) => break Err(settling.stop(error).await),
            }
        };
        settling.turn = None;
        if settling.landed.is_some() {
            METRICS.commit_duration.record(started.elapsed().as_secs_f64(), &by_format(run.spec.format));
        }
        self.discard(run, settling.making.take()).await;
        if settling.littered {
            self.sweep_or_warn(&run.id).await;
        }
        if let Some(version) = settling.landed
            && let Err(error) = settling.table.tidy(version).await
        {
            tracing::warn!(run_id = run.id, %error, "the commit stands, but the upkeep after it failed");
        }
        outcome
    }
}

impl Settling<'_> {
    /// Returns whether there is nothing more to do.
    async fn step(&mut self) -> Result<bool> {
        let began = Instant::now();
        let (run, mut tries) = self.runs.ledger.with_tries(&self.frozen.id).await?;
        let is_live = |made: &TryRecord| made.state == TryState::Live;
        let waits_for_caller = !run.error.is_empty() && !tries.iter().any(is_live) && run.now_ms < run.deadline_ms;
        if !self.frozen.is(&run) {
            // Whoever ended the run may have swept before this server's try wrote its files.
            self.littered |= self.last.is_some();
            return Ok(true);
        } else if self.purpose == Purpose::Recover && waits_for_caller && run.spec.options.task.is_some() {
            // It holds nobody's rows, and while it waited it would keep a policy from compacting and expiring.
            return self.end(Ending::Aborted(run.error)).await;
        } else if self.purpose == Purpose::Recover && waits_for_caller {
            return self.runs.ledger.look_again(&run, run.deadline_ms).await.map(|()| true);
        } else if run.spec.drops_rows() {
            return self.end(Ending::Skipped).await;
        } else if let Some(Last { number, sent: Sent::Landed(version), .. }) = &self.last {
            self.littered |= tries.len() > 1;
            return self.end(Ending::Landed { version: Some(*version), by: Some(*number) }).await;
        }
        if self.files.is_none() {
            self.added_ids = self.runs.ledger.added_ids(&run).await?;
            self.files = Some(self.runs.ledger.staged_files(&run).await?);
        }
        let layout = run.layout().ok_or_else(|| Error::internal("a run was frozen with no layout"))?;
        let staged = &run.spec.restrict(layout, &self.added_ids);

        if self.turn.is_none() {
            self.turn = Some(self.runs.queues.get(&run.spec.place.key(), <_>::default).lock_owned().await);
            if began.elapsed() > FRESH_FOR {
                return Ok(false);
            }
        }
        let mut head = self.table.load(run.spec.options.branch.as_deref()).await?;
        if let Some(landed) = self.review(&run, staged, &mut tries, head.as_deref()).await? {
            self.littered |= tries.len() > 1;
            if let Some(head) = head
                && let Err(error) = head.announce(&tag(&run.id, tries.len() as i64)).await
            {
                tracing::warn!(run_id = run.id, %error, "the commit stands, but the table's version hint is behind");
            }
            return self.end(landed).await;
        }
        if matches!(self.purpose, Purpose::Look | Purpose::Resolve(_)) {
            return Ok(true);
        }
        self.check_budget()?;
        let may_land = tries.iter().any(is_live);
        if run.now_ms >= run.deadline_ms && !may_land {
            // Other tools may by now have taken its files for orphans.
            return self.end(Ending::Aborted("it reached its greatest age".into())).await;
        }
        if head.is_none() && !may_land {
            // The folder may have become a table of the other format.
            head = self.runs.lake.detect(&run.spec.place, run.spec.options.branch.as_deref()).await?;
        }
        let verdict = match judge(&run, staged, self.files(), head.as_deref()).await {
            Ok(Verdict::Commit(layout)) => self.make(&run, staged, layout, head.as_deref()).await,
            other => other,
        };
        match verdict {
            // Other commits have gone on while the files were made.
            Ok(_) if self.turn.is_none() => {
                self.rounds -= 1;
                Ok(false)
            }
            Ok(Verdict::Commit(layout)) => {
                let number = tries.len() as i64 + 1;
                let span = tracing::info_span!("commit try", run_id = run.id, number, outcome = tracing::field::Empty);
                self.try_once(&run, staged, &layout, head.as_deref(), number).instrument(span).await
            }
            Ok(Verdict::Unchanged) => self.end(Ending::Unchanged).await,
            Ok(Verdict::Skipped) => self.end(Ending::Skipped).await,
            Err(conflict) if conflict.reason == Reason::Conflict => {
                if !self.end(Ending::Aborted(conflict.to_string())).await? {
                    return Ok(false);
                }
                METRICS.commit_conflicts.add(1, &by_format(run.spec.format));
                Err(conflict)
            }
            Err(error) => Err(error),
        }
    }

    /// Makes the files that the run has not staged, and finds whether they change anything.
    async fn make(
        &mut self,
        run: &Run,
        staged: &Layout,
        layout: Box<Layout>,
        head: Option<&dyn State>,
    ) -> Result<Verdict> {
        if !run.spec.options.makes_files() {
            return Ok(Verdict::Commit(layout));
        }
        let from = Inputs { run, files: self.files.as_deref().unwrap_or_default(), staged, layout: &layout, head };
        self.runs.make(&mut self.making, &mut self.turn, from).await?;
        let rewrite = self.rewrite().ok_or_else(|| Error::internal("a commit has made no files"))?;
        let is_idle = rewrite.is_empty() && run.sequence.is_none() && head.map(State::layout) == Some(&layout);
        let edits_rows = run.spec.options.removal() == Removal::Rows;
        Ok(if is_idle && edits_rows { Verdict::Unchanged } else { Verdict::Commit(layout) })
    }

    fn rewrite(&self) -> Option<&Rewrite> {
        self.making.as_ref()?.rewrite()
    }

    fn files(&self) -> &[StagedFile] {
        self.files.as_deref().unwrap_or_default()
    }

    fn check_budget(&mut self) -> Result<()> {
        self.rounds += 1;
        match self.last.take().map(|last| last.sent) {
            Some(Sent::Unknown(error)) if self.troubles >= TROUBLED_TRIES => Err(error),
            _ if self.rounds > self.runs.limits.commit_tries => Err(self.runs.overtaken()),
            _ => Ok(()),
        }
    }

    /// Looks for each live try in `head`, and marks those that can never land.
    async fn review(
        &mut self,
        run: &Run,
        staged: &Layout,
        tries: &mut [TryRecord],
        head: Option<&dyn State>,
    ) -> Result<Option<Ending>> {
        let mut doubtful = Vec::new();
        for at in (0..tries.len()).rev() {
            let (number, base) = (tries[at].number, tries[at].base.clone());
            if tries[at].state != TryState::Live {
                continue;
            }
            let last = self.last.as_ref().filter(|last| last.number == number);
            let trace = match head {
                Some(head) => head.trace(&run.id, &staged.uuid, base.as_ref()).await?,
                None if base.is_none() => Trace::Pending,
                None => Trace::Unknown,
            };
            if let Trace::Landed { version, mark } = trace {
                // The try that landed may be newer than `tries`, but it was recorded before `head` was read.
                let (_, tries) = self.runs.ledger.with_tries(&run.id).await?;
                let wrote = |made: &&TryRecord| {
                    mark.as_ref().is_some_and(|it| *it == tag(&run.id, made.number) || made.files.metadata.contains(it))
                };
                let live: Vec<_> = tries.iter().filter(|made| made.state == TryState::Live).collect();
                let by = tries.iter().find(wrote).or(live.first().copied().filter(|_| live.len() == 1));
                let by = by.map(|made| made.number);
                return Ok(Some(Ending::Landed { version: Some(version), by }));
            }
            if let (Trace::Unknown | Trace::Stranded, Some(head)) = (&trace, head) {
                // Files that the commit has made are among its try's own.
                let uris = self.files().iter().map(|file| &file.uri).chain(&tries[at].files.metadata);
                let uris: HashSet<_> = uris.map(String::as_str).collect();
                if let Some(version) = head.find_files(&uris, base.as_ref()).await? {
                    return Ok(Some(Ending::Landed { version: Some(version), by: None }));
                }
            }
            let accepted = last.filter(|last| matches!(last.sent, Sent::Accepted));
            let is_dead = match trace {
                _ if last.is_some_and(|last| matches!(last.sent, Sent::Overtaken)) => true,
                Trace::Stranded => accepted.is_some(),
                _ => trace == Trace::Dead,
            };
            if is_dead {
                self.runs.ledger.mark_dead(&run.id, number).await?;
                tries[at].state = TryState::Dead;
                if let Some(last) = accepted {
                    last.made.retract().await?;
                }
            }
            doubtful.extend((!is_dead && trace != Trace::Pending).then_some(number));
        }
        match self.purpose {
            _ if doubtful.is_empty() => Ok(None),
            Purpose::Resolve(Resolution::Landed { version }) => Ok(Some(Ending::Landed { version, by: None })),
            Purpose::Resolve(Resolution::NotLanded) => {
                // With an error on it, the run waits for its caller.
                let note = "an operator found that it did not land; commit or abort it";
                self.runs.ledger.note_failure(&run.id, note, run.now_ms).await?;
                for number in doubtful {
                    self.runs.ledger.mark_dead(&run.id, number).await?;
                }
                Ok(None)
            }
            _ => fail!(
                OutcomeUnknown,
                "the table's history no longer shows whether run {} landed, and none of its files is in it",
                run.id
            ),
        }
    }

    async fn try_once(
        &mut self,
        run: &Run,
        staged: &Layout,
        layout: &Layout,
        head: Option<&dyn State>,
        number: i64,
    ) -> Result<bool> {
        let (options, rewrite) = (&run.spec.options, self.rewrite());
        let files = rewrite.map_or(self.files(), |rewrite| &rewrite.files);
        let staged = if options.removal() == Removal::Rows { layout } else { staged };
        let mut properties = options.properties.clone();
        properties.insert(RUN_ID_KEY.into(), run.id.clone());
        properties.extend(options.pipeline.clone().map(|pipeline| (PIPELINE_KEY.into(), pipeline)));
        let change = Change {
            run_id: &run.id,
            tag: &tag(&run.id, number),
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
            properties: &properties,
            sequence: run.sequence.as_ref(),
            layout,
            files,
            staged,
        };
        let made = match head {
            Some(head) => head.prepare(&change).await?,
            None => self.table.prepare_creation(&change).await?,
        };
        let mut own_files = made.files();
        own_files.metadata.extend(rewrite.iter().flat_map(|rewrite| rewrite.uris()));
        let was_tried = self.making.as_mut().is_some_and(|making| std::mem::replace(&mut making.tried, true));
        if !self.runs.ledger.record_try(&self.frozen, number, head.map(State::base).as_ref(), &own_files).await? {
            // Another server is at work on this run.
            self.making.iter_mut().for_each(|making| making.tried = was_tried);
            self.runs.back_off(50, self.rounds).await;
            return Ok(false);
        }
        METRICS.commit_retries.add((number > 1).into(), &by_format(run.spec.format));
        let sent = made.send().await;
        tracing::Span::current().record("outcome", tracing::field::debug(&sent));
        tracing::debug!(run_id = run.id, number, outcome = ?sent, "tried");
        match &sent {
            Sent::Accepted | Sent::Landed(_) => {}
            Sent::Overtaken => self.runs.back_off(5, self.rounds).await,
            Sent::Refused(error) | Sent::Unknown(error) => {
                self.troubles += 1;
                if let Sent::Refused(_) = sent {
                    self.runs.ledger.mark_dead(&run.id, number).await?;
                    if error.reason != Reason::Unavailable || self.troubles >= TROUBLED_TRIES {
                        return Err(error.clone());
                    }
                }
                self.runs.back_off(100, self.troubles).await;
            }
        }
        self.last = Some(Last { number, made, sent });
        Ok(false)
    }

    async fn end(&mut self, ending: Ending) -> Result<bool> {
        // The next run need not wait for the ledger.
        self.turn.take_if(|_| matches!(ending, Ending::Landed { .. }));
        let ended = self.runs.ledger.end(&self.frozen.id, Some(&self.frozen), &ending).await?;
        match ending {
            Ending::Landed { version, .. } if ended => {
                tracing::info!(run_id = self.frozen.id, version, "committed");
                self.landed = version;
            }
            Ending::Landed { .. } => {}
            _ if ended => self.littered = true,
            // A try of another server's is in the way.
            _ => self.runs.back_off(50, self.rounds.min(3)).await,
        }
        Ok(ended)
    }

    /// Leaves the run as `error` calls for, and returns what the caller is told. Its data is kept in every case.
    async fn stop(&self, error: Error) -> Error {
        let ledger = &self.runs.ledger;
        let unknown = |error: Error| match error.reason {
            Reason::OutcomeUnknown => error,
            _ => error!(
                OutcomeUnknown,
                "run {} may have landed; call CommitRun again to settle it: {error}", self.frozen.id
            ),
        };
        let (run, tries) = match ledger.with_tries(&self.frozen.id).await {
            Ok((run, _)) if !self.frozen.is(&run) => return error,
            Ok(found) => found,
            Err(_) => return unknown(error),
        };
        let may_land = tries.iter().any(|made| made.state == TryState::Live);
        let error = if may_land { unknown(error) } else { error };
        tracing::warn!(run_id = run.id, %error, "the commit stopped");
        use Reason::*;
        let is_check = matches!(error.reason, UnsupportedTable | InvalidRequest | PathNotAllowed | CatalogManaged)
            || matches!(error.reason, InvalidSql | BadValue | DuplicateKey | SchemaMismatch | UnsupportedType);
        let soon = run.now_ms + ((run.now_ms - run.created_ms) / 10).clamp(LOOK_AGAIN_MS.0, LOOK_AGAIN_MS.1);
        let noted = match self.purpose {
            _ if is_check && tries.is_empty() => ledger.reopen(&run.id, &error.to_string()).await,
            // No caller has heard of this, so the reaper goes on trying.
            Purpose::Recover | Purpose::Look | Purpose::Resolve(_) if !may_land => ledger.look_again(&run, soon).await,
            _ => ledger.note_failure(&run.id, &error.to_string(), soon).await,
        };
        noted.unwrap_or_else(|cause| tracing::warn!(run_id = run.id, %cause, "the failure was not recorded"));
        error
    }
}
