//! Takes a frozen run to its end, in rounds: read the ledger, read the table, look for earlier tries, judge, and try.
//!
//! Any number of servers may do this to one run at once. A try is recorded only by a server that has looked for
//! the run in the very base that the new one is conditional on, so at most one can land.

use std::collections::HashSet;
use std::sync::Arc;

use lakerun_base::{Error, Reason, Result};
use lakerun_ledger::{Ending, Frozen, Mode, Run, Task};
use lakerun_model::change::Removal;
use lakerun_model::layout::{Layout, StagedFile};
use lakerun_model::table::{Sent, State, TableHandle, Try};
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::conflict::{Verdict, judge};
use super::decide;
use super::decide::{AfterFailure, AfterLedger, AfterReview, FRESH_FOR, MOST_TRANSIENT_FAILURES, Purpose, RetryBudget};
use super::rewrite::{Fit, Inputs, Rewriting};
use super::turn::{LOSSES_BEFORE_CLAIM, Turn};
use crate::metrics::{METRICS, by_format};
use crate::queue::{Append, Outcome};
use crate::reading::{LastTry, Reading, has_refusal};
use crate::retry::back_off;
use crate::service::Runs;

/// How often an append may come back from the committer with no try before it goes alone.
const MOST_RETURNS: u32 = 3;

#[must_use]
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Next {
    /// Begin another round, from the ledger.
    Reload,
    Finish,
}

/// What a run that is not in its table calls for.
pub(super) enum Planned {
    /// The table must be read again first.
    Again,
    End(Ending),
    /// The table will have this layout.
    Try(Box<Layout>),
}

/// The files of the attempts that count. They cannot change while the run is frozen, so they are read once.
#[derive(Default)]
pub(super) struct StagedFiles {
    pub files: Arc<Vec<StagedFile>>,
    /// The new fields that those attempts have sent.
    added_ids: HashSet<i32>,
    /// Whether they were all seen in the store.
    pub all_exist: bool,
    is_loaded: bool,
}

pub(super) struct Driver<'a> {
    pub runs: &'a Runs,
    pub table: TableHandle,
    pub frozen: Frozen,
    pub purpose: Purpose,
    pub staged: StagedFiles,
    pub rewriting: Rewriting,
    /// With the try itself, if it is for this driver to retract it.
    pub last: Option<(LastTry, Option<Box<dyn Try>>)>,
    pub budget: RetryBudget,
    /// Held from a look at the table until the run has landed, but not while it writes files.
    pub turn: Turn<'a>,
    /// Held by a merge, a deletion or a run that numbers rows, from its first look at the table until it has landed.
    rewrite_turn: Option<OwnedMutexGuard<()>>,
    route: Route,
    started: Instant,
    /// When this call began, or sent its last try. What it learns of the table must be from after that.
    pub since: Instant,
    /// How many tries were dead when the run was last looked for in the table.
    pub dead_tries: usize,
    /// Whether the run has left files that are now dead.
    pub needs_cleanup: bool,
    /// The version, if it was this call that ended the run as landed.
    landed: Option<i64>,
    /// Whether the upkeep after that version falls to this call.
    does_upkeep: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// Through the committer, if the run is a plain append. So many times it has come back with no try.
    Together {
        returns: u32,
    },
    Alone,
}

impl Runs {
    /// On success the run is no longer as frozen, unless the purpose was not to commit.
    pub(crate) async fn settle(&self, run: &Run, purpose: Purpose) -> Result<()> {
        if let Some(joint) = run.bond() {
            return Box::pin(self.settle_joint(joint, &run.id, purpose)).await;
        }
        let mut driver = Driver::new(self, run, purpose)?;
        let outcome = driver.drive().await;
        driver.finish(run).await;
        outcome
    }
}

impl<'a> Driver<'a> {
    pub fn new(runs: &'a Runs, run: &Run, purpose: Purpose) -> Result<Self> {
        Ok(Self {
            runs,
            table: runs.table_of(run)?,
            frozen: Frozen::of(run),
            purpose,
            staged: StagedFiles::default(),
            rewriting: Rewriting::default(),
            started: Instant::now(),
            since: Instant::now(),
            last: None,
            budget: RetryBudget::default(),
            turn: Turn::new(runs, &run.spec.place),
            rewrite_turn: None,
            route: if purpose == Purpose::Commit { Route::Together { returns: 0 } } else { Route::Alone },
            dead_tries: 0,
            needs_cleanup: run.spec.options.rewrites_files(),
            landed: None,
            does_upkeep: true,
        })
    }

    pub async fn drive(&mut self) -> Result<()> {
        loop {
            let error = match self.round().await {
                Ok(Next::Reload) => continue,
                Ok(Next::Finish) => return Ok(()),
                Err(error) => error,
            };
            // Another tool may have expired the version that this server was looking at.
            if error.reason == Reason::CorruptTable && self.budget.transient_failures < MOST_TRANSIENT_FAILURES {
                self.budget.transient_failures += 1;
            } else {
                return Err(self.stop(error).await);
            }
        }
    }

    pub fn last_try(&self) -> Option<&LastTry> {
        self.last.as_ref().map(|(last, _)| last)
    }

    pub async fn read_ledger(&self) -> Result<Reading> {
        let (run, tries) = self.runs.ledger.with_tries(&self.frozen.id).await?;
        Ok(Reading { run, tries })
    }

    async fn round(&mut self) -> Result<Next> {
        let began = Instant::now();
        let reading = self.read_ledger().await?;
        let Reading { run, tries } = &reading;
        match decide::after_ledger(&reading, &self.frozen, self.purpose, self.last_try()) {
            AfterLedger::Leave => {
                // Whoever ended the run may have swept before this server's try wrote its files.
                self.needs_cleanup |= self.last.is_some();
                self.retract_if_dead(run, tries).await?;
                Ok(Next::Finish)
            }
            AfterLedger::AbortTask => {
                let is_aborted = self.runs.abort_unless_landed(&run.id, &Ending::Aborted(run.error.clone())).await?;
                if !is_aborted && has_refusal(tries) {
                    return self.read_table(reading, began).await;
                }
                Ok(Next::Finish)
            }
            AfterLedger::End(ending) => {
                self.needs_cleanup |= tries.len() > 1;
                self.end(ending).await
            }
            AfterLedger::ReadTable => self.read_table(reading, began).await,
        }
    }

    /// Returns the layout of the staged files.
    pub async fn load_staged(&mut self, run: &Run) -> Result<Layout> {
        if !self.staged.is_loaded {
            let added_ids = self.runs.ledger.added_ids(run).await?;
            let files = self.runs.ledger.staged_files(run).await?;
            // Other commits need not wait for this. Any other answer is got again once the table has been read.
            let all_exist = matches!(self.runs.missing_file(run, &files).await, Ok(None));
            self.staged = StagedFiles { files: files.into(), added_ids, all_exist, is_loaded: true };
        }
        let layout = run.layout().ok_or_else(|| Error::internal("a run was frozen with no layout"))?;
        Ok(run.spec.restrict(layout, &self.staged.added_ids))
    }

    pub async fn give_up_turns(&mut self) {
        self.turn.give_up().await;
        self.rewrite_turn = None;
    }

    fn may_go_together(&self, reading: &Reading) -> bool {
        matches!(self.route, Route::Together { returns } if returns < MOST_RETURNS)
            && self.staged.all_exist
            && self.budget.rounds < self.runs.limits.commit_tries
            && decide::is_plain_append(reading, &self.staged.files, self.last_try())
    }

    async fn go_together(&mut self, reading: Reading, staged: Layout, read_at: Instant) -> Result<Next> {
        let has_earlier_tries = !reading.tries.is_empty();
        let files = self.staged.files.clone();
        let append = Append {
            reading,
            read_at,
            since: self.since,
            staged,
            files,
            losses: self.budget.losses,
            span: Span::current(),
        };
        match self.runs.commit_together(&self.table, append).await {
            Outcome::Landed { version, does_upkeep } => {
                tracing::info!(run_id = self.frozen.id, version, "committed");
                self.landed = version;
                self.does_upkeep = does_upkeep;
                self.needs_cleanup |= has_earlier_tries;
                return Ok(Next::Finish);
            }
            Outcome::Tried(last, commit) => {
                self.budget.rounds += 1;
                self.note_try(last, commit).await;
            }
            Outcome::AnothersTurn => {
                self.budget.rounds += 1;
                self.note_anothers_turn();
            }
            Outcome::Again => {
                if let Route::Together { returns } = &mut self.route {
                    *returns += 1;
                }
            }
            Outcome::Alone => self.route = Route::Alone,
        }
        Ok(Next::Reload)
    }

    pub async fn take_rewrite_turn(&mut self, run: &Run) {
        let changes_rows = matches!(
            run.spec.options.mode,
            Mode::Merge(_) | Mode::ReplaceWhere(_) | Mode::Task(Task::Delete(_) | Task::Edit { .. })
        ) || run.spec.options.numbers_rows;
        let will_try = matches!(self.purpose, Purpose::Commit | Purpose::Recover);
        if changes_rows && will_try && self.rewrite_turn.is_none() {
            let turns = self.runs.rewrite_turns.get(&run.spec.place.key(), Default::default);
            self.rewrite_turn = Some(turns.lock_owned().await);
        }
    }

    /// Returns whether the turn is new to it.
    pub async fn take_turns(&mut self, run: &Run) -> Result<bool> {
        let was_held = self.turn.is_held();
        self.take_rewrite_turn(run).await;
        self.turn.take().await;
        let has_landed = self.last_try().is_some_and(|last| matches!(last.sent, Sent::Accepted));
        if self.budget.losses >= LOSSES_BEFORE_CLAIM && !has_landed {
            self.turn.claim().await?;
            self.since = Instant::now();
        }
        Ok(!was_held)
    }

    /// `read_at` is when the ledger was asked for the run's tries, which must be looked for in a later head.
    async fn load_head(&self, reading: &Reading, read_at: Instant) -> Result<Option<Box<dyn State>>> {
        let branch = reading.run.spec.options.branch.as_deref();
        let since = if reading.tries.is_empty() && self.budget.is_untroubled() { self.since } else { read_at };
        match self.table.recent(branch).filter(|seen| seen.asked_at > since) {
            Some(seen) => Ok(Some(seen.head)),
            None => self.runs.head_for(&reading.run).await,
        }
    }

    /// `read_at` is when the ledger was asked.
    async fn read_table(&mut self, mut reading: Reading, read_at: Instant) -> Result<Next> {
        let waits_for_caller = decide::waits_for_caller(&reading, self.purpose);
        let staged = self.load_staged(&reading.run).await?;
        if self.may_go_together(&reading) {
            return self.go_together(reading, staged, read_at).await;
        }
        self.route = Route::Alone;
        if self.take_turns(&reading.run).await? && read_at.elapsed() > FRESH_FOR {
            return Ok(Next::Reload);
        }
        let head = self.load_head(&reading, read_at).await?;
        let found = self.review(&mut reading, &staged, head.as_deref()).await;
        self.dead_tries = reading.tries.iter().filter(|one_try| !one_try.is_live()).count();
        let run = &reading.run;
        match found {
            Ok(Some(ending)) => self.end_as_found(&reading, head.as_deref(), ending).await,
            Err(error) => self.abort_on_conflict(run, error).await,
            Ok(None) => match decide::after_review(self.purpose, waits_for_caller) {
                AfterReview::Leave => Ok(Next::Finish),
                AfterReview::WaitForCaller => {
                    self.runs.ledger.look_again(run, run.deadline_ms).await?;
                    Ok(Next::Finish)
                }
                AfterReview::TryAgain => self.try_again(&reading, &staged, head).await,
            },
        }
    }

    async fn try_again(
        &mut self,
        reading: &Reading,
        staged: &Layout,
        mut head: Option<Box<dyn State>>,
    ) -> Result<Next> {
        let run = &reading.run;
        match self.plan(reading, staged, &mut head).await {
            Ok(Planned::Again) => Ok(Next::Reload),
            Ok(Planned::End(ending)) => self.end(ending).await,
            Ok(Planned::Try(layout)) => {
                let number = reading.next_number();
                let span = tracing::info_span!("commit try", run_id = run.id, number, outcome = tracing::field::Empty);
                self.send_try(run, staged, &layout, head.as_deref(), number).instrument(span).await?;
                Ok(Next::Reload)
            }
            Err(error) => self.abort_on_conflict(run, error).await,
        }
    }

    /// Judges the run against `head`, and writes the files that its try will need. A `CONFLICT` aborts the run.
    pub async fn plan(
        &mut self,
        reading: &Reading,
        staged: &Layout,
        head: &mut Option<Box<dyn State>>,
    ) -> Result<Planned> {
        let run = &reading.run;
        self.spend_round()?;
        if decide::is_too_old(reading) {
            return Ok(Planned::End(Ending::Aborted("it reached its greatest age".into())));
        }
        if head.is_none() && !reading.may_land() {
            // The folder may have become a table of the other format.
            *head = self.runs.lake().detect(&run.spec.place, run.spec.options.branch.as_deref()).await?;
        }
        if head.is_none() && run.base().is_none() && staged.created_empty_with.is_some() {
            // If the run is aborted meanwhile, the sweep removes the table again.
            self.needs_cleanup = true;
            return self.table.create_empty(staged).await.map(|_| Planned::Again);
        }
        let head = head.as_deref();
        let layout = match judge(run, staged, &self.staged.files, head).await? {
            Verdict::Commit(layout) => layout,
            Verdict::Unchanged => return Ok(Planned::End(Ending::Unchanged)),
            Verdict::Skipped => return Ok(Planned::End(Ending::Skipped)),
        };
        let is_abandoned =
            matches!(run.spec.options.task(), Some(Task::Edit { .. })) && self.runs.editors.find(&run.id).is_none();
        if is_abandoned && reading.may_land() {
            self.give_up_turns().await;
            return self.runs.outdate_tries(run).await.map(|()| Planned::Again);
        }
        if run.spec.options.rewrites_files() {
            let inputs = Inputs { runs: self.runs, run, files: &self.staged.files, staged, layout: &layout, head };
            if self.rewriting.bring_up_to_date(&inputs, &mut self.turn).await? == Fit::Unchecked {
                // No try was lost, so the round does not count.
                self.budget.rounds -= 1;
                return Ok(Planned::Again);
            }
            if self.changes_nothing(run, &layout, head) {
                return Ok(Planned::End(Ending::Unchanged));
            }
        }
        Ok(Planned::Try(layout))
    }

    /// Whether a merge or a task has found no row to change, and has nothing else to commit.
    fn changes_nothing(&self, run: &Run, layout: &Layout, head: Option<&dyn State>) -> bool {
        run.spec.options.removal() == Removal::Rows
            && self.rewriting.is_empty()
            && run.sequence.is_none()
            && head.map(State::layout) == Some(layout)
    }

    pub fn spend_round(&mut self) -> Result<()> {
        let last = self.last.take().map(|(last, _)| last.sent);
        self.budget.spend(last, &self.runs.limits)
    }

    pub async fn end_as_found(&mut self, reading: &Reading, head: Option<&dyn State>, ending: Ending) -> Result<Next> {
        let Reading { run, tries } = reading;
        self.needs_cleanup |= tries.len() != 1;
        let tag = tries.last().map_or_else(|| run.id.clone(), |last| last.tag(&run.id));
        if let (Some(head), Ending::Landed { .. }) = (head, &ending)
            && let Err(error) = head.announce(&tag).await
        {
            tracing::warn!(run_id = run.id, %error, "the commit stands, but the table's version hint is behind");
        }
        self.end(ending).await
    }

    /// Returns `error`, unless it is a conflict and another server's try keeps the run from being aborted.
    async fn abort_on_conflict(&mut self, run: &Run, error: Error) -> Result<Next> {
        if error.reason == Reason::Conflict {
            if self.end(Ending::Aborted(error.to_string())).await? == Next::Reload {
                self.spend_round()?;
                return Ok(Next::Reload);
            }
            METRICS.commit_conflicts.add(1, &by_format(run.spec.format));
        }
        Err(error)
    }

    /// `Reload` if the ledger refuses, because another server has ended the run or has a try in the way.
    async fn end(&mut self, ending: Ending) -> Result<Next> {
        if let Ending::Landed { .. } = ending {
            // The next run need not wait for the ledger.
            self.give_up_turns().await;
        }
        let has_ended = self.runs.end(&self.frozen.id, Some(&self.frozen), self.dead_tries, &ending).await?;
        match (ending, has_ended) {
            (Ending::Landed { version, .. }, true) => {
                tracing::info!(run_id = self.frozen.id, version, "committed");
                self.landed = version;
            }
            (Ending::Landed { .. }, false) => {}
            (_, true) => self.needs_cleanup = true,
            (_, false) => back_off(50, self.budget.rounds.min(3)).await,
        }
        Ok(if has_ended { Next::Finish } else { Next::Reload })
    }

    /// Leaves the run as `cause` calls for, and returns what the caller is told.
    async fn stop(&self, cause: Error) -> Error {
        let reading = match self.read_ledger().await {
            Ok(reading) if self.frozen.is(&reading.run) => reading,
            Ok(_) => return cause,
            Err(_) => return decide::outcome_unknown(&self.frozen.id, cause),
        };
        let (error, next) = decide::after_failure(cause, &reading, self.purpose, self.last_try());
        let run = &reading.run;
        tracing::warn!(run_id = run.id, %error, "the commit stopped");
        self.note_failure(run, &error, &next).await;
        error
    }

    pub async fn note_failure(&self, run: &Run, error: &Error, next: &AfterFailure) {
        let ledger = &self.runs.ledger;
        let noted = match *next {
            AfterFailure::Reopen => ledger.reopen(&run.id, &error.to_string()).await,
            AfterFailure::RetryAt(due_ms) => ledger.look_again(run, due_ms).await,
            AfterFailure::NoteError(due_ms) => ledger.note_failure(&run.id, &error.to_string(), due_ms).await,
        };
        if let Err(cause) = noted {
            tracing::warn!(run_id = run.id, %cause, "the failure was not recorded");
        }
    }

    /// Whatever the outcome was.
    pub async fn finish(&mut self, run: &Run) {
        self.give_up_turns().await;
        if self.landed.is_some() {
            METRICS.commit_duration.record(self.started.elapsed().as_secs_f64(), &by_format(run.spec.format));
        }
        self.rewriting.discard(self.runs, run).await;
        if self.needs_cleanup {
            self.runs.sweep_or_warn(&run.id).await;
        }
        if let Some(version) = self.landed.filter(|_| self.does_upkeep)
            && let Err(error) = self.table.tidy(version).await
        {
            tracing::warn!(run_id = run.id, %error, "the commit stands, but the upkeep after it failed");
        }
    }
}
