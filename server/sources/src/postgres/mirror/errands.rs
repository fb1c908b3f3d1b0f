//! Copies and verifications, which need a snapshot and go on beside the stream, one at a time.
//!
//! The followers wait a little for an errand. If it is back by then, they read up to its snapshot, the *barrier*, and
//! commit together with it. If not, they go on, and its tables land alone and catch up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use lakerun_base::{Error, Result};
use lakerun_ledger::MirrorState;
use lakerun_pipes::Lease;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::committing::Ready;
use super::{CHANGED_WITHOUT_KEY, Mirror};
use crate::postgres::catalog::SourceTable;
use crate::postgres::copy::{Outcome, Staged, copy, is_trouble_of_table};
use crate::postgres::follower::Follower;
use crate::postgres::record::{Followed, Phase, Record};
use crate::postgres::shape::{Difference, Shape};
use crate::postgres::snapshot::Snapshot;
use crate::postgres::source::PostgresSource;

const PATIENCE: Duration = Duration::from_secs(10);
/// A table with no key is copied at most once in the pipe's interval, or in this time if that is shorter.
const LONGEST_REST: Duration = Duration::from_secs(60);

pub(super) struct Arrival {
    snapshot: Snapshot,
    /// Each with its unsent changes as counted before the snapshot. Empty for a verification.
    copies: Vec<(Arc<SourceTable>, i64, Outcome)>,
    is_verification: bool,
}

/// `held` is where the followers had committed when it began. Its snapshot is after that.
pub(super) enum Errand {
    None,
    /// It comes back with nothing if a table has changed since the last look.
    Away {
        task: AbortOnDropHandle<Result<Option<Arrival>>>,
        held: u64,
    },
    Back {
        arrival: Box<Arrival>,
        held: u64,
    },
}

impl Errand {
    pub fn barrier(&self) -> Option<u64> {
        match self {
            Self::Back { arrival, .. } => Some(arrival.snapshot.lsn),
            _ => None,
        }
    }

    pub fn held(&self) -> Option<u64> {
        match self {
            Self::None => None,
            Self::Away { held, .. } | Self::Back { held, .. } => Some(*held),
        }
    }
}

struct Mission {
    lease: Arc<Lease>,
    source: Arc<PostgresSource>,
    record: Record,
    /// None for a verification.
    wanted: Vec<Arc<SourceTable>>,
    patience: Instant,
}

/// Whether the tables that follow had the shapes in the snapshot that the record has.
fn is_as_recorded(record: &Record, snapshot: &Snapshot) -> bool {
    let is_same = |name: &String| {
        let Some(followed) = record.followed(name) else { return true };
        snapshot
            .catalog
            .table(name)
            .is_some_and(|table| followed.shape.difference_to(&table.shape, &[]) == Difference::None)
    };
    record.tables.keys().all(is_same)
}

impl Mission {
    async fn carry_out(self) -> Result<Option<Arrival>> {
        let Self { lease, source, record, wanted, patience } = self;
        let snapshot = Snapshot::take(&source, &lease.mapping, &record.slot).await?;
        let counts: HashMap<_, _> = wanted.iter().map(|table| (table.shape.oid, table.unsent_changes)).collect();
        let is_ready = |table: &&Arc<SourceTable>| {
            let is_published = table.listed.membership_of(&record.publication(table.shape.publication)).is_some();
            is_published && table.refusal.is_none() && counts.contains_key(&table.shape.oid)
        };
        let found = wanted.iter().filter_map(|table| snapshot.catalog.table(&table.destination.table));
        let tables: Vec<_> = found.filter(is_ready).cloned().collect();
        let may_start_again = || Instant::now() < patience;
        if may_start_again() && (tables.len() < wanted.len() || !is_as_recorded(&record, &snapshot)) {
            return Ok(None);
        }
        let copies = if tables.is_empty() { vec![] } else { copy(&lease, &source, &snapshot, tables).await? };
        if may_start_again() && copies.iter().any(|(_, outcome)| matches!(outcome, Outcome::Outdated)) {
            for (_, outcome) in copies {
                give_up(&lease, outcome).await?;
            }
            return Ok(None);
        }
        let with_count = |(table, outcome): (Arc<SourceTable>, _)| {
            let count = counts.get(&table.shape.oid).copied().unwrap_or_default();
            (table, count, outcome)
        };
        Ok(Some(Arrival {
            copies: copies.into_iter().map(with_count).collect(),
            is_verification: wanted.is_empty(),
            snapshot,
        }))
    }
}

async fn give_up(Lease { writer, .. }: &Lease, outcome: Outcome) -> Result<()> {
    let Outcome::Staged(staged) = outcome else { return Ok(()) };
    writer.runs.abort(&writer.caller, &staged.run.id, "a table has changed during the copy").await.map(drop)
}

impl Mirror {
    pub(super) fn is_paused(&self) -> bool {
        let is_patient = self.followers.is_empty() || self.patience.is_some_and(|until| Instant::now() < until);
        matches!(self.errand, Errand::Away { .. }) && is_patient
    }

    fn is_resting(&self, table: &SourceTable) -> bool {
        let name = &table.destination.table;
        let phase = self.record.tables.get(name).map(|entry| &entry.phase);
        let rest = self.lease.policy.interval.min(LONGEST_REST);
        let is_recent = |(at, lsn): &(Instant, u64)| at.elapsed() < rest && !self.orders.awaits_copy_after(*lsn);
        matches!(phase, Some(Phase::Wanted(why)) if why == CHANGED_WITHOUT_KEY)
            && self.copies.get(name).is_some_and(is_recent)
    }

    /// Right after a look. Returns whether it has started one.
    pub(super) fn start_errand(&mut self) -> bool {
        let wanted: Vec<_> = self.wanted.iter().filter(|table| !self.is_resting(table)).cloned().collect();
        if !matches!(self.errand, Errand::None) || (wanted.is_empty() && !self.orders.awaits_snapshot()) {
            return false;
        }
        for table in &wanted {
            self.note_table(&table.destination.table, |progress| progress.copied_rows = 0);
        }
        if self.followers.is_empty() {
            // A stream that is not read would keep the database from shutting down.
            (self.stream, self.received) = (None, self.committed);
            self.inbox.clear();
        }
        let patience = *self.patience.get_or_insert_with(|| Instant::now() + PATIENCE);
        let mission = Mission {
            lease: self.lease.clone(),
            source: self.source.clone(),
            record: self.record.clone(),
            wanted,
            patience,
        };
        self.errand =
            Errand::Away { task: AbortOnDropHandle::new(tokio::spawn(mission.carry_out())), held: self.committed };
        true
    }

    /// Returns whether the followers may commit on their own.
    pub(super) async fn attend_to_errand(&mut self) -> Result<bool> {
        match std::mem::replace(&mut self.errand, Errand::None) {
            Errand::Away { task, held } if task.is_finished() => {
                self.next_look = Instant::now();
                match task.await?? {
                    Some(arrival) => self.receive(arrival, held).await.map(|()| false),
                    None => Ok(true),
                }
            }
            Errand::Back { arrival, .. } if self.received >= arrival.snapshot.lsn => {
                self.patience = None;
                self.meet_at_barrier(*arrival).await.map(|()| false)
            }
            errand => {
                self.errand = errand;
                Ok(self.errand.barrier().is_none() && !self.is_paused())
            }
        }
    }

    async fn receive(&mut self, mut arrival: Arrival, held: u64) -> Result<()> {
        let lsn = arrival.snapshot.lsn;
        let is_passed = self.followers.values().any(|follower| follower.followed.position > lsn);
        let can_meet = !is_passed && is_as_recorded(&self.record, &arrival.snapshot);
        if !can_meet && arrival.is_verification {
            self.patience = None;
            return Ok(());
        }
        if self.received > lsn || self.followers.is_empty() {
            self.committed = if self.followers.is_empty() { lsn } else { self.committed.min(lsn) };
            self.rewind().await?;
        }
        if can_meet {
            self.errand = Errand::Back { arrival: arrival.into(), held };
            return Ok(());
        }
        self.patience = None;
        let copies = self.ready_copies(&mut arrival).await?;
        self.land(copies, lsn).await
    }

    /// The snapshot's catalog stands in for a look.
    async fn meet_at_barrier(&mut self, mut arrival: Arrival) -> Result<()> {
        let lost: Vec<_> = self
            .followers
            .iter()
            .filter(|(_, follower)| follower.is_lost || follower.has_met_other_partition(&follower.followed.shape))
            .map(|(oid, _)| *oid)
            .collect();
        for oid in lost {
            self.demote(oid, "the stream has rows of columns or partitions that it no longer has").await?;
        }
        let copies = self.ready_copies(&mut arrival).await?;
        self.commit(copies).await?;
        if arrival.is_verification { self.verify(arrival.snapshot).await } else { Ok(()) }
    }

    async fn ready_copies(&mut self, arrival: &mut Arrival) -> Result<Vec<Ready>> {
        let position = arrival.snapshot.lsn;
        let mut all = Vec::new();
        for (table, unsent_changes, outcome) in std::mem::take(&mut arrival.copies) {
            let name = &table.destination.table;
            let is_wanted = self.record.tables.get(name).is_some_and(|entry| matches!(entry.phase, Phase::Wanted(_)));
            let membership = table.listed.membership_of(&self.record.publication(table.shape.publication));
            match (outcome, membership.filter(|_| is_wanted)) {
                (Outcome::Staged(staged), Some(membership)) => {
                    let Staged { mut target, run, layout, streams } = *staged;
                    target.moved_lanes = [(self.record.slot.clone(), position as i64)].into();
                    let sealed = target.sealed_copy(&self.lease.writer, run.id, layout, streams);
                    let followed = Followed {
                        shape: table.shape.clone(),
                        earlier: vec![],
                        membership,
                        unsent_changes,
                        position,
                        versions: vec![],
                    };
                    all.push(Ready { follower: Follower::new(target, followed), sealed, is_copy: true });
                }
                (Outcome::Failed(error), Some(_)) => self.halt_table(name, table.shape.clone(), error)?,
                (outcome, _) => give_up(&self.lease, outcome).await?,
            }
        }
        Ok(all)
    }

    /// For a copy that has failed. Returns the error if it is not the table's own.
    pub(super) fn halt_table(&mut self, table: &str, shape: Shape, error: Error) -> Result<()> {
        if !is_trouble_of_table(&error) {
            return Err(error);
        }
        let pipe = self.pipe_name();
        tracing::error!(pipe, table, %error, "a table has halted");
        let why = format!("{error}; `lakerun pipe recopy {pipe} {table}` tries again");
        self.note_table(table, |progress| (progress.state, progress.error) = (Some(MirrorState::Halted), why.clone()));
        self.wanted.retain(|wanted| wanted.destination.table != table);
        if let Some(entry) = self.record.tables.get_mut(table) {
            entry.phase = Phase::Halted { why, shape };
        }
        Ok(())
    }
}
