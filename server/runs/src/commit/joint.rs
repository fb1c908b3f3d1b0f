//! Takes runs that were frozen together to their end, with a [`Driver`] for each, all in step.
//!
//! One try carries all the runs, each with its own base and all with one tag. It is dead for all once it is dead for one.
//! When any run has landed, they all have, and are released. Runs that no catalog can
//! commit at once are released as soon as all are known to fit their tables.

use std::collections::HashSet;
use std::time::Duration;

use futures::future::join_all;
use lakerun_base::tasks::side_by_side;
use lakerun_base::{Error, Reason, Result};
use lakerun_ledger::{Ending, Joint, Mode, Recorded, Run, RunState, TryRecord, TryState};
use lakerun_model::layout::Layout;
use lakerun_model::table::{Sent, State, Try};
use tokio::time::Instant;

use super::decide::{self, AfterFailure, AfterReview, MOST_TRANSIENT_FAILURES, Purpose};
use super::driver::{Driver, Planned};
use super::send::{check_still_live, new_tag};
use crate::heartbeat::with_heartbeat;
use crate::metrics::{METRICS, by_format};
use crate::reading::{LastTry, Reading};
use crate::request::Resolution;
use crate::retry::back_off;
use crate::service::Runs;

/// Keeps other servers' reapers from doing the same work beside us.
const HOLD_EVERY: Duration = Duration::from_secs(2);
const HOLD_MS: i64 = 10_000;

#[must_use]
enum Next {
    Reload,
    /// The runs are no longer bound.
    Apart,
    Finish,
}

/// One run in one round.
struct Look {
    reading: Reading,
    staged: Layout,
    head: Option<Box<dyn State>>,
}

struct JointDriver<'a> {
    runs: &'a Runs,
    joint: &'a Joint,
    purpose: Purpose,
    /// In the order of their tables' keys, in which turns are taken.
    drivers: Vec<Driver<'a>>,
    /// Whether the runs have written the files that they need, which they do while other commits go on.
    has_written: bool,
    /// Whether all tables have been read since one of them showed that a try has landed.
    knows_of_landing: bool,
    transient_failures: u32,
}

fn about(run: &Run) -> impl Fn(Error) -> Error {
    |error| error.about_table(run.spec.table.as_str()).with_run(&run.id)
}

/// A try leaves out the runs that change nothing.
fn ending_if_left_out(run: &Run) -> Ending {
    if run.sequence.is_some() || run.spec.options.mode == Mode::Ignore { Ending::Skipped } else { Ending::Unchanged }
}

/// The try by which a run has landed, if that can be told.
fn landed_try<'a>(reading: &'a Reading, found: &Result<Option<Ending>>) -> Option<&'a TryRecord> {
    let Ok(Some(Ending::Landed { mark, .. })) = found else { return None };
    let live: Vec<_> = reading.tries.iter().filter(|one_try| one_try.is_live()).collect();
    match (mark, &live[..]) {
        (_, [only]) => Some(only),
        (mark, _) => {
            reading.tries.iter().find(|it| mark.as_ref().is_some_and(|mark| it.has_mark(&reading.run.id, mark)))
        }
    }
}

impl Runs {
    /// `asked_id` is the run that the caller has named.
    pub(super) async fn settle_joint(&self, joint: &Joint, asked_id: &str, purpose: Purpose) -> Result<()> {
        let _alone = self.joint_turns.get(&joint.id, Default::default).lock_owned().await;
        let ids = self.ledger.joint_runs(&joint.id).await?;
        let mut members = Vec::new();
        for id in &ids {
            members.push(self.ledger.run(id).await?);
        }
        if members.iter().any(|run| run.spec.joint.as_ref().is_none_or(|own| own.id != joint.id)) {
            // They have just been reopened.
            return Ok(());
        }
        members.sort_by_cached_key(|run| run.spec.place.key());
        let driver = |run: &Run| match purpose {
            Purpose::Resolve(Resolution::Landed { .. }) if run.id != asked_id => {
                Driver::new(self, run, Purpose::Resolve(Resolution::Landed { version: None }))
            }
            _ => Driver::new(self, run, purpose),
        };
        let drivers = members.iter().map(driver).collect::<Result<_>>()?;
        let has_written = members.iter().all(|run| !run.spec.options.rewrites_files());
        let mut all = JointDriver {
            runs: self,
            joint,
            purpose,
            drivers,
            has_written,
            knows_of_landing: false,
            transient_failures: 0,
        };
        let hold = || {
            let ledger = self.ledger.clone();
            let ids = ids.clone();
            async move {
                for id in ids {
                    ledger.hold(&id, HOLD_MS).await?;
                }
                Ok(())
            }
        };
        let outcome = with_heartbeat(Box::pin(all.drive(&members)), HOLD_EVERY, hold).await;
        all.give_up_turns().await;
        side_by_side(all.drivers.iter_mut().zip(&members).map(|(driver, run)| driver.finish(run)).collect()).await;
        outcome
    }
}

impl Driver<'_> {
    async fn look(&mut self, mut reading: Reading) -> Result<(Look, Result<Option<Ending>>)> {
        let staged = self.load_staged(&reading.run).await.map_err(about(&reading.run))?;
        let head = self.runs.head_for(&reading.run).await.map_err(about(&reading.run))?;
        let found = self.review(&mut reading, &staged, head.as_deref()).await.map_err(about(&reading.run));
        Ok((Look { reading, staged, head }, found))
    }

    /// A run that a live try has left out stays out: that try may land whatever becomes of this run's table.
    async fn plan_in(&mut self, Look { reading, staged, head }: &mut Look, has_live_try: bool) -> Result<Planned> {
        if has_live_try && !reading.may_land() {
            return Ok(Planned::End(ending_if_left_out(&reading.run)));
        }
        self.plan(reading, staged, head).await.map_err(about(&reading.run))
    }

    async fn drive_apart(&mut self, run: &Run) -> Result<()> {
        let outcome = self.drive().await.map_err(about(run));
        self.give_up_turns().await;
        outcome
    }
}

impl JointDriver<'_> {
    async fn drive(&mut self, members: &[Run]) -> Result<()> {
        loop {
            match self.round().await {
                Ok(Next::Reload) => {}
                Ok(Next::Finish) => return Ok(()),
                Ok(Next::Apart) => break,
                // Another tool may have expired a version that this server was looking at.
                Err(error)
                    if error.reason == Reason::CorruptTable && self.transient_failures < MOST_TRANSIENT_FAILURES =>
                {
                    self.transient_failures += 1;
                    self.give_up_turns().await;
                }
                Err(error) => return Err(self.stop(error).await),
            }
        }
        self.give_up_turns().await;
        let drives = self.drivers.iter_mut().zip(members).map(|(driver, run)| driver.drive_apart(run));
        side_by_side(drives.collect()).await.into_iter().collect()
    }

    async fn give_up_turns(&mut self) {
        for driver in &mut self.drivers {
            driver.give_up_turns().await;
        }
    }

    async fn read_ledger(&self) -> Result<Vec<Reading>> {
        side_by_side(self.drivers.iter().map(Driver::read_ledger).collect()).await.into_iter().collect()
    }

    fn is_bound(&self, readings: &[Reading]) -> bool {
        let is_bound = |(driver, reading): (&Driver, &Reading)| {
            driver.frozen.is(&reading.run) && reading.run.bond() == Some(self.joint)
        };
        !readings.is_empty() && self.drivers.iter().zip(readings).all(is_bound)
    }

    async fn spread_deaths(&mut self, mut readings: Vec<&mut Reading>) -> Result<()> {
        let tries = readings.iter().flat_map(|reading| &reading.tries);
        let dead: HashSet<_> =
            tries.filter(|it| it.state == TryState::Dead).filter_map(|it| it.files.tag.clone()).collect();
        for (driver, Reading { run, tries }) in self.drivers.iter_mut().zip(&mut readings) {
            for one_try in tries
                .iter_mut()
                .filter(|it| it.is_live() && it.files.tag.as_ref().is_some_and(|tag| dead.contains(tag)))
            {
                self.runs.ledger.mark_dead(&[(&run.id, one_try.number)]).await?;
                one_try.state = TryState::Dead;
            }
            driver.dead_tries = tries.iter().filter(|one_try| !one_try.is_live()).count();
        }
        Ok(())
    }

    /// All turns of one kind come before any of the next, as with a single run, so no two commits wait for each other.
    async fn take_turns(&mut self, readings: &[Reading]) -> Result<()> {
        for (driver, reading) in self.drivers.iter_mut().zip(readings) {
            driver.take_rewrite_turn(&reading.run).await;
        }
        if self.has_written {
            for (driver, reading) in self.drivers.iter_mut().zip(readings) {
                driver.take_turns(&reading.run).await?;
            }
        }
        Ok(())
    }

    async fn round(&mut self) -> Result<Next> {
        let mut readings = self.read_ledger().await?;
        if !self.is_bound(&readings) {
            self.spread_deaths(readings.iter_mut().collect()).await?;
            return self.release(&[]).await;
        }
        let waits_for_caller = readings.iter().all(|reading| decide::waits_for_caller(reading, self.purpose));
        self.take_turns(&readings).await?;
        let looks = self.drivers.iter_mut().zip(readings).map(|(driver, reading)| driver.look(reading));
        let (mut looks, found): (Vec<_>, Vec<_>) =
            side_by_side(looks.collect()).await.into_iter().collect::<Result<_>>()?;
        self.spread_deaths(looks.iter_mut().map(|look| &mut look.reading).collect()).await?;
        if found.iter().any(|found| matches!(found, Ok(Some(Ending::Landed { .. })))) {
            return self.end_landed(&looks, found).await;
        }
        match found.into_iter().filter_map(Result::transpose).next() {
            Some(Ok(ending)) => return self.end_all(vec![ending; looks.len()]).await,
            Some(Err(error)) => return self.abort_on_conflict(error).await,
            None => {}
        }
        match decide::after_review(self.purpose, waits_for_caller) {
            AfterReview::Leave => Ok(Next::Finish),
            AfterReview::WaitForCaller => {
                for Look { reading: Reading { run, .. }, .. } in &looks {
                    self.runs.ledger.look_again(run, run.deadline_ms).await?;
                }
                Ok(Next::Finish)
            }
            AfterReview::TryAgain => self.try_again(looks).await,
        }
    }

    async fn release(&mut self, endings: &[(usize, Ending)]) -> Result<Next> {
        let with_run = |(index, ending): &(usize, Ending)| {
            (&self.drivers[*index].frozen, self.drivers[*index].dead_tries, ending.clone())
        };
        let ended =
            self.runs.ledger.release_joint(&self.joint.id, &Vec::from_iter(endings.iter().map(with_run))).await?;
        for (run, (index, ending)) in ended.iter().zip(endings) {
            run.iter().for_each(|run| METRICS.count_ending(run, ending));
            self.drivers[*index].needs_cleanup = true;
        }
        Ok(Next::Apart)
    }

    /// The ends of the runs that their own tables do not show, now that the try named `tag` has landed.
    async fn implied_endings(
        &mut self,
        looks: &[Look],
        found: &[Result<Option<Ending>>],
        tag: &Option<String>,
    ) -> Result<Vec<(usize, Ending)>> {
        let mut endings = Vec::new();
        for (index, (Look { reading: Reading { run, tries }, .. }, found)) in looks.iter().zip(found).enumerate() {
            if matches!(found, Ok(Some(Ending::Landed { .. }))) {
                continue;
            } else if let Some(own) = tries.iter().find(|one_try| one_try.files.tag == *tag) {
                endings.push((index, Ending::Landed { version: None, mark: Some(own.tag(&run.id)) }));
            } else {
                let others: Vec<_> = tries.iter().map(|one_try| (run.id.as_str(), one_try.number)).collect();
                self.runs.ledger.mark_dead(&others).await?;
                self.drivers[index].dead_tries = others.len();
                endings.push((index, ending_if_left_out(run)));
            }
        }
        Ok(endings)
    }

    async fn end_landed(&mut self, looks: &[Look], found: Vec<Result<Option<Ending>>>) -> Result<Next> {
        let landed = looks.iter().zip(&found).find_map(|(look, found)| landed_try(&look.reading, found));
        let implied = match landed {
            Some(landed) => self.implied_endings(looks, &found, &landed.files.tag).await?,
            None => vec![],
        };
        // A table may have been read a moment before another server's try landed.
        let lacks_version = implied.iter().any(|(_, ending)| matches!(ending, Ending::Landed { .. }));
        if lacks_version && !std::mem::replace(&mut self.knows_of_landing, true) {
            return Ok(Next::Reload);
        }
        let next = self.release(&implied).await?;
        self.give_up_turns().await;
        let mut ends = Vec::new();
        for ((driver, look), found) in self.drivers.iter_mut().zip(looks).zip(found) {
            if let Ok(Some(landed @ Ending::Landed { .. })) = found {
                ends.push(driver.end_as_found(&look.reading, look.head.as_deref(), landed));
            }
        }
        side_by_side(ends).await.into_iter().try_for_each(|ended| ended.map(drop)).map(|()| next)
    }

    /// `Reload` if the ledger refuses, because another server has ended the runs or has a try in the way.
    async fn end_all(&mut self, endings: Vec<Ending>) -> Result<Next> {
        let with_runs = self
            .drivers
            .iter()
            .zip(&endings)
            .map(|(driver, ending)| (&driver.frozen, driver.dead_tries, ending.clone()));
        let Some(ended) = self.runs.ledger.end_joint(&self.joint.id, &Vec::from_iter(with_runs)).await? else {
            self.drivers.iter_mut().try_for_each(Driver::spend_round)?;
            back_off(50, 2).await;
            return Ok(Next::Reload);
        };
        for (driver, ending) in self.drivers.iter_mut().zip(&endings) {
            driver.needs_cleanup = true;
            ended.iter().filter(|run| run.id == driver.frozen.id).for_each(|run| METRICS.count_ending(run, ending));
        }
        Ok(Next::Finish)
    }

    async fn abort_on_conflict(&mut self, error: Error) -> Result<Next> {
        if error.reason == Reason::Conflict {
            if let Next::Reload = self.end_all(vec![Ending::Aborted(error.to_string()); self.drivers.len()]).await? {
                return Ok(Next::Reload);
            }
            self.drivers.iter().for_each(|driver| METRICS.commit_conflicts.add(1, &by_format(driver.table.format())));
        }
        Err(error)
    }

    async fn try_again(&mut self, mut looks: Vec<Look>) -> Result<Next> {
        let has_live_try = looks.iter().any(|look| look.reading.may_land());
        let plans = self.drivers.iter_mut().zip(&mut looks).map(|(driver, look)| driver.plan_in(look, has_live_try));
        let plans = side_by_side(plans.collect()).await.into_iter().collect::<Result<Vec<_>>>();
        self.has_written = true;
        let plans = match plans {
            Ok(plans) => plans,
            Err(error) => {
                self.give_up_turns().await;
                return self.abort_on_conflict(error).await;
            }
        };
        let mut layouts = Vec::new();
        let mut left_out = Vec::new();
        if plans.iter().any(|plan| matches!(plan, Planned::Again)) {
            // A run has given its turn up, and must not take it again while later ones are held.
            for driver in &mut self.drivers {
                driver.turn.give_up().await;
            }
            return Ok(Next::Reload);
        }
        for (index, plan) in plans.into_iter().enumerate() {
            match plan {
                Planned::End(aborted @ Ending::Aborted(_)) => return self.end_all(vec![aborted; looks.len()]).await,
                Planned::End(ending) => left_out.push(ending),
                Planned::Try(layout) => layouts.push((index, layout)),
                Planned::Again => {}
            }
        }
        if layouts.is_empty() {
            self.end_all(left_out).await
        } else if self.joint.is_atomic {
            self.send(&looks, &layouts).await.map(|()| Next::Reload)
        } else {
            self.release(&[]).await
        }
    }

    /// `layouts` has the index of each run that changes its table, and that table's layout afterwards.
    async fn send(&mut self, looks: &[Look], layouts: &[(usize, Box<Layout>)]) -> Result<()> {
        let tag = new_tag(&looks[0].reading.run, looks[0].reading.next_number());
        let prepare = |(index, layout): &'_ (usize, Box<Layout>)| {
            let Look { reading, staged, head } = &looks[*index];
            let layout = layout.clone();
            let driver = &self.drivers[*index];
            let tag = &tag;
            async move {
                driver.prepare(&reading.run, staged, &layout, head.as_deref(), tag).await.map_err(about(&reading.run))
            }
        };
        let commits =
            side_by_side(layouts.iter().map(prepare).collect()).await.into_iter().collect::<Result<Vec<_>>>()?;
        let indices: Vec<_> = layouts.iter().map(|(index, _)| *index).collect();
        // The ledger may store the try and its answer be lost, so the files count as named from before the request.
        let were_named: Vec<_> =
            indices.iter().map(|index| self.drivers[*index].rewriting.set_named_by_try(true)).collect();
        let mut tries = Vec::new();
        for (index, commit) in indices.iter().zip(&commits) {
            let Look { reading, head, .. } = &looks[*index];
            let driver = &self.drivers[*index];
            tries.push((
                driver.turn.contender(),
                head.as_deref().map(State::base),
                driver.record_of(&**commit, reading.next_number()),
            ));
        }
        let others = looks.iter().enumerate().filter(|(index, _)| !indices.contains(index));
        let left_out: Vec<_> =
            others.map(|(_, look)| (look.reading.run.id.as_str(), look.reading.tries.len())).collect();
        let recorded_at = Instant::now();
        let recorded = self.runs.ledger.record_joint_try(&self.joint.id, &tries, &left_out).await?;
        let records: Vec<_> = tries.into_iter().map(|(.., record)| record).collect();
        if recorded != Recorded::Yes {
            for (index, was_named) in indices.iter().zip(were_named) {
                self.drivers[*index].rewriting.set_named_by_try(was_named);
                if recorded == Recorded::AnothersTurn {
                    self.drivers[*index].note_anothers_turn();
                }
            }
            back_off(50, self.drivers[0].budget.rounds).await;
            return Ok(());
        }
        let ready = async {
            side_by_side(commits.iter().map(|commit| commit.write_files()).collect())
                .await
                .into_iter()
                .collect::<Result<()>>()?;
            check_still_live(self.runs, &records[..1], recorded_at).await
        };
        let others: Vec<&dyn Try> = commits[1..].iter().map(|commit| &**commit).collect();
        let sent = match ready.await {
            Ok(()) if others.is_empty() => commits[0].send().await,
            Ok(()) => commits[0].send_with(&others).await,
            Err(error) => Sent::Refused(error),
        };
        tracing::debug!(joint = self.joint.id, outcome = ?sent, "tried");
        match sent {
            Sent::Overtaken => back_off(5, self.drivers[0].budget.rounds).await,
            Sent::Refused(_) => {
                self.runs
                    .ledger
                    .mark_refused(&Vec::from_iter(records.iter().map(|it| (it.run.id.as_str(), it.number))))
                    .await?;
            }
            Sent::Accepted | Sent::Landed(_) | Sent::Unknown(_) => {}
        }
        let tried = self.drivers.iter_mut().enumerate().filter(|(index, _)| indices.contains(index));
        let notes = tried.zip(records).map(|((_, driver), record)| {
            METRICS.commit_retries.add((record.number > 1).into(), &by_format(driver.table.format()));
            driver.note_try(LastTry { number: record.number, tag: record.files.tag, sent: sent.clone() }, None)
        });
        join_all(notes).await;
        Ok(())
    }

    /// Leaves the runs as `cause` calls for, and returns what the caller is told.
    async fn stop(&self, cause: Error) -> Error {
        let readings = match self.read_ledger().await {
            Ok(readings) if self.is_bound(&readings) => readings,
            Ok(readings) if readings.iter().all(|reading| reading.run.state != RunState::Committing) => return cause,
            _ => return decide::outcome_unknown(self.drivers.first().map_or("", |driver| &driver.frozen.id), cause),
        };
        let members = || self.drivers.iter().zip(&readings);
        let Some((driver, reading)) = members().max_by_key(|(_, reading)| (reading.may_land(), reading.tries.len()))
        else {
            return cause;
        };
        let (error, next) = decide::after_failure(cause, reading, self.purpose, driver.last_try());
        tracing::warn!(joint = self.joint.id, %error, "the commit stopped");
        if next != AfterFailure::Reopen {
            for (driver, reading) in members() {
                driver.note_failure(&reading.run, &error, &next).await;
            }
        } else if let Err(cause) = self.runs.ledger.reopen_joint(&self.joint.id, &error.to_string()).await {
            tracing::warn!(joint = self.joint.id, %cause, "the failure was not recorded");
        }
        error
    }
}
