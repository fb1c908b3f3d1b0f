//! One producer's connection to a pipe: events go into runs in order of position, and are committed by the policy.
//!
//! [`crate::schedule`] says what to do next, and this carries it out.

mod failure;
mod routing;
mod writing;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::StreamExt;
use lakerun_base::ambient::now_ms;
use lakerun_base::budget::MIB;
use lakerun_base::cpu::compute;
use lakerun_base::{Error, Result, fail};
use lakerun_ledger::{Pipe, Producer};
use lakerun_runs::{Caller, Runs};

pub use self::failure::is_permanent;
use crate::definition::{UploadPolicy, compile};
use crate::envelope::{Events, SchemaChange};
use crate::lanes::{Lanes, Offset};
use crate::mapping::Mapping;
use crate::positions::Positions;
use crate::presence::{Presence, Shutdown};
use crate::schedule::{Action, Routed, next_action, take_through};
use crate::target::Target;
use crate::writer::Writer;

/// What the server's memory budget must have for each table that a connection works on at the same time.
const BYTES_PER_TABLE: usize = 16 * MIB;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Every event that was received is committed, or is in an open run.
    Intact,
    /// A commit has taken the open runs. The connection stays so if that commit fails or is cancelled.
    Committing,
    /// Some events that were received are in no run, so nothing more can be acknowledged.
    LostEvents,
    /// An operator or a newer connection has ended this one.
    ShutDown,
}

pub struct Feed {
    writer: Writer,
    pipe: Pipe,
    mapping: Mapping,
    policy: UploadPolicy,
    presence: Presence,
    targets: Vec<Target>,
    /// The index of the target of each source table that has been seen.
    routes: HashMap<Arc<str>, Option<usize>>,
    positions: Positions,
    state: State,
}

impl Feed {
    /// `producer` has just connected in the ledger.
    pub async fn open(runs: Arc<Runs>, caller: Caller, pipe: Pipe, producer: Producer) -> Result<Self> {
        let (mapping, policy) = compile(&pipe.definition)?;
        let positions = Positions::resuming_from(producer.progress.position);
        // Positions only put a source's events in order, and none is used twice.
        let last_used = producer.progress.position.max(producer.skip).unwrap_or(0);
        let lanes = pipe.definition.source.as_ref().map(|_| Lanes::after(last_used).into());
        let presence = Presence::start(runs.ledger().clone(), &pipe, producer);
        let writer = Writer { lanes, ..Writer::new(runs, caller, &pipe, &presence) };
        let mut feed = Self {
            writer,
            pipe,
            mapping,
            policy,
            presence,
            targets: vec![],
            routes: HashMap::new(),
            positions,
            state: State::Intact,
        };
        if let Err(error) = feed.writer.end_earlier_runs(&feed.presence).await {
            feed.close(Err(error.clone())).await?;
            return Err(error);
        }
        Ok(feed)
    }

    /// Every event up to here is committed.
    pub fn acknowledged(&self) -> Option<i64> {
        self.positions.acknowledged()
    }

    /// Each table waits for its store most of the time, so many are looked up, begun or committed side by side.
    fn tables_at_once(&self) -> usize {
        (self.writer.runs.budget().bytes() / BYTES_PER_TABLE).clamp(4, 64)
    }

    /// Takes the batches of one message. Their events may interleave, and come after all of earlier messages.
    pub async fn take(&mut self, batches: Vec<RecordBatch>) -> Result<()> {
        let split = compute(move || batches.iter().map(Events::split).collect::<Result<Vec<_>>>()).await?.concat();
        self.positions.note_message(split.iter().flat_map(|events| events.positions.iter().copied()).collect())?;
        self.find_targets_ahead(&split).await;
        let mut pending = Vec::new();
        for events in split {
            let first = events.first();
            match self.route(events).await {
                Ok(routed) => pending.extend(routed),
                Err(error) => return Err(self.fail_at(Some(first), error).await),
            }
        }
        while let Some(lowest) = (0..pending.len()).min_by_key(|index| pending[*index].events.first()) {
            pending.swap(0, lowest);
            self.step(&mut pending).await?;
            self.check_shutdown().await?;
        }
        self.note_received(self.positions.sent());
        Ok(())
    }

    pub fn presence(&self) -> &Presence {
        &self.presence
    }

    /// For a source with lanes, the position of its next record.
    pub fn next_position(&self) -> i64 {
        self.writer.lanes.as_ref().map_or(0, |lanes| lanes.lock().next_position())
    }

    /// For a lane that the ledger does not know. `offsets` are those that it has, which the tables' own must fit.
    pub fn begin_lane(&self, lane: String, offsets: std::ops::Range<i64>) {
        if let Some(lanes) = &self.writer.lanes {
            lanes.lock().begun.insert(lane, offsets);
        }
    }

    /// As [`Self::take`], for a source with lanes. `offsets` has one for each position, whether it has an event or not.
    pub async fn take_from_lanes(&mut self, offsets: Vec<Offset>, batches: Vec<RecordBatch>) -> Result<()> {
        self.writer.lanes.as_ref().ok_or_else(|| Error::internal("a pipe has no lanes"))?.lock().extend(offsets);
        let taken = self.take(batches).await;
        if let Some(gap) = self.writer.lanes.as_ref().and_then(|lanes| lanes.lock().gap.take()) {
            return Err(self.halt_at_gap(gap).await);
        }
        taken?;
        self.advance(Some(self.next_position() - 1));
        let is_crowded = self.writer.lanes.as_ref().is_some_and(|lanes| lanes.lock().is_crowded());
        if is_crowded { self.commit().await } else { Ok(()) }
    }

    /// The producer's word that it will send no event up to `position`.
    pub fn advance(&mut self, position: Option<i64>) {
        self.positions.note_sent(position);
        self.note_received(position);
    }

    fn note_received(&mut self, position: Option<i64>) {
        self.positions.note_received(position);
        self.presence.note(|progress| progress.received_position = self.positions.received());
    }

    /// Deals with at least the first of `pending`, which has the lowest position, or makes that possible.
    async fn step(&mut self, pending: &mut Vec<Routed>) -> Result<()> {
        let action = next_action(pending, |routed| self.is_ready(routed), self.positions.room(&self.policy));
        match action.ok_or_else(|| Error::internal("a pipe cannot go on with its events"))? {
            Action::ChangeSchema { target, change } => {
                let event = pending.swap_remove(0).events;
                self.change_schema(&event, target, change).await
            }
            Action::OpenRun { target } => {
                self.open_runs_ahead(pending).await;
                let events = &pending[0].events;
                match self.open_run(events, target).await {
                    Ok(()) => Ok(()),
                    Err(error) => Err(self.fail_in(target, events, error).await),
                }
            }
            Action::Write { through, count } => {
                self.write(take_through(pending, through), through).await?;
                self.positions.note_waiting(count);
                if self.positions.room(&self.policy) == 0 {
                    self.commit().await?;
                }
                Ok(())
            }
        }
    }

    async fn change_schema(&mut self, event: &Events, target: usize, change: SchemaChange) -> Result<()> {
        self.commit().await?;
        let mapper = self.mapper(event, target);
        let may_be_shared = self.may_be_shared(event, target);
        if let Err(error) = self.targets[target].apply(&self.writer, event, change, &mapper, may_be_shared).await {
            return Err(self.fail_in(target, event, error).await);
        }
        self.note_received(Some(event.first()));
        self.commit().await
    }

    /// Commits every table's events, and then acknowledges them.
    pub async fn commit(&mut self) -> Result<()> {
        if self.state != State::Intact {
            fail!(Unavailable, "some events were lost on their way; connect again");
        }
        self.state = State::Committing;
        if let Err(error) = self.commit_targets().await {
            return Err(self.halt_if_permanent(None, error).await);
        }
        if self.positions.has_unacknowledged() {
            let received = self.positions.received();
            let passed = self.writer.lanes.as_ref().map(|lanes| lanes.lock().forget_through(received));
            self.presence.note(|progress| {
                progress.position = received;
                if let Some(passed) = passed {
                    progress.source.get_or_insert_default().lanes.extend(passed);
                }
            });
            self.presence.report().await?;
        }
        self.positions.acknowledge_all();
        self.state = State::Intact;
        Ok(())
    }

    async fn commit_targets(&mut self) -> Result<()> {
        let at_once = self.tables_at_once();
        let open = self.targets.iter_mut().filter(|target| target.open.is_some());
        // A bad event is dropped as a replay once its own table has moved past it, so its dead letter must land first.
        let (dead_letters, others): (Vec<_>, Vec<_>) = open.partition(|target| target.is_dead_letter_table);
        for targets in [dead_letters, others] {
            if self.writer.definition.commits_together && targets.len() > 1 {
                commit_together(&self.writer, &self.presence, targets, at_once).await?;
                continue;
            }
            let commits: Vec<_> =
                targets.into_iter().map(|target| commit_target(&self.writer, &self.presence, target)).collect();
            // Each commit runs to its end, even if another has failed.
            let outcomes: Vec<_> = futures::stream::iter(commits).buffer_unordered(at_once).collect().await;
            outcomes.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }

    /// Fails if an operator, or a newer connection, has ended this one.
    async fn check_shutdown(&mut self) -> Result<()> {
        let why = match self.presence.shutdown() {
            None => return Ok(()),
            Some(Shutdown::AtOnce(why)) => why,
            Some(Shutdown::AfterCommit(why)) => {
                self.commit().await?;
                why
            }
        };
        self.state = State::ShutDown;
        Err(why)
    }

    /// Call it several times a second.
    pub async fn tick(&mut self) -> Result<()> {
        self.check_shutdown().await?;
        if self.positions.is_overdue(&self.policy) {
            return self.commit().await;
        }
        for target in &mut self.targets {
            if let Err(error) = target.rest().await {
                self.state = State::LostEvents;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Commits what can be, gives up the rest, and returns what to tell the producer.
    pub async fn close(&mut self, mut outcome: Result<()>) -> Result<()> {
        if self.state == State::Intact {
            outcome = self.commit().await.and(outcome);
        }
        let Err(error) = outcome else { return self.presence.leave().await };
        self.targets.clear();
        Err(self.writer.leave_after(&self.presence, error).await)
    }
}

async fn commit_target(writer: &Writer, presence: &Presence, target: &mut Target) -> Result<()> {
    let committed = target.commit(writer).await;
    note_commit(presence, target, committed)
}

async fn commit_together(
    writer: &Writer,
    presence: &Presence,
    mut targets: Vec<&mut Target>,
    at_once: usize,
) -> Result<()> {
    let seals: Vec<_> = targets.iter_mut().map(|target| target.seal(writer)).collect();
    let sealed: Vec<_> = futures::stream::iter(seals).buffered(at_once).collect().await;
    let sealed = sealed.into_iter().filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;
    let requests: Vec<_> = sealed.iter().map(|sealed| (sealed.id.clone(), sealed.request.clone())).collect();
    let landed = writer.runs.commit_runs(&writer.caller, &requests, false).await?.runs;
    for ((target, sealed), view) in targets.into_iter().zip(sealed).zip(landed) {
        let events = target.note_sealed_landed(writer, sealed, &view.run).await;
        note_commit(presence, target, Ok(events))?;
    }
    Ok(())
}

/// `committed` is the number of events.
fn note_commit(presence: &Presence, target: &Target, committed: Result<u64>) -> Result<()> {
    presence.note(|progress| {
        let table = progress.tables.entry(target.name.clone()).or_default();
        match &committed {
            Ok(events) => {
                table.committed_events += events;
                table.warnings = target.warnings.iter().cloned().collect();
                table.position = target.committed;
                table.committed_ms = Some(now_ms());
                table.waiting_events = 0;
                table.waiting_since_ms = None;
                table.error = String::new();
            }
            Err(error) => table.error = error.to_string(),
        }
    });
    committed.map(drop)
}
