//! Commits every table at one place in the WAL, and then lets the slot move on.

use std::time::Duration;

use lakerun_base::ambient::now_ms;
use lakerun_base::tasks::side_by_side;
use lakerun_base::{Result, error};
use lakerun_ledger::{CommitRequest, MirrorState, Run};
use lakerun_pipes::{Sealed, Writer};
use tokio::time::Instant;

use super::Mirror;
use crate::postgres::follower::Follower;
use crate::postgres::record::Followed;

/// While nothing is committed, the slot moves on this often.
const ACKNOWLEDGE_EVERY: Duration = Duration::from_secs(2);

/// A table's sealed run.
pub(super) struct Ready {
    pub follower: Follower,
    pub sealed: Sealed,
    pub is_copy: bool,
}

/// At once where the catalog can, and else each alone.
async fn commit_all(writer: &Writer, requests: &[(String, CommitRequest)]) -> Result<Vec<Result<Run>>> {
    let ids: Vec<_> = requests.iter().map(|(id, _)| id.as_str()).collect();
    let may_part = !writer.definition.commits_together;
    if ids.len() > 1 && writer.runs.check_together(&writer.caller, &ids, may_part).await? {
        let error = match writer.runs.commit_runs(&writer.caller, requests, false).await {
            Ok(committed) => return Ok(committed.runs.into_iter().map(|view| Ok(view.run)).collect()),
            Err(error) => error,
        };
        // The table at fault is set aside, and the others are read again.
        let at_fault = ids.iter().position(|id| error.details().run_id.as_deref() == Some(*id)).ok_or(error.clone())?;
        let outcome = |index| match index == at_fault {
            true => Err(error.clone()),
            false => Err(error!(Unavailable, "another table has stopped the commit: {error}")),
        };
        return Ok((0..ids.len()).map(outcome).collect());
    }
    let mut commits = Vec::new();
    for (id, request) in requests {
        commits.push(async { Ok(writer.runs.commit(&writer.caller, id, request).await?.run) });
    }
    Ok(side_by_side(commits).await)
}

impl Mirror {
    /// After a restart some tables may be ahead. The others commit only once they can join them.
    pub(super) fn has_caught_up(&self) -> bool {
        self.followers.values().all(|follower| follower.followed.position <= self.received)
    }

    pub(super) fn is_commit_due(&self) -> bool {
        let policy = &self.lease.policy;
        let is_overdue = self.waiting_since.is_some_and(|since| since.elapsed() >= policy.interval);
        let is_full = self.waiting_events >= policy.events || (self.waiting_events > 0 && is_overdue);
        (is_full || self.orders.awaits_commit(self.received)) && self.has_caught_up()
    }

    async fn seal_all(&mut self) -> Result<Vec<Ready>> {
        self.flush_all().await?;
        let writer = &self.lease.writer;
        let mut seals = Vec::new();
        for (oid, follower) in self.followers.iter_mut().filter(|(_, follower)| follower.target.open.is_some()) {
            follower.target.moved_lanes = [(self.record.slot.clone(), self.received as i64)].into();
            seals.push(async move { (*oid, follower.target.seal(writer).await) });
        }
        let mut all = Vec::new();
        for (oid, sealed) in side_by_side(seals).await {
            match sealed {
                Ok(sealed) => {
                    let both = self.followers.remove(&oid).zip(sealed);
                    all.extend(both.map(|(follower, sealed)| Ready { follower, sealed, is_copy: false }));
                }
                Err(error) => self.contain(oid, error).await?,
            }
        }
        Ok(all)
    }

    /// The followers' changes, together with `copies` that are as of the same place.
    pub(super) async fn commit(&mut self, mut copies: Vec<Ready>) -> Result<()> {
        let has_changes = self.waiting_events > 0 || !copies.is_empty();
        if has_changes {
            copies.extend(self.seal_all().await?);
            self.land(copies, self.received).await?;
            (self.waiting_events, self.waiting_since) = (0, None);
        }
        self.committed = self.received;
        if has_changes || self.orders.awaits_commit(self.committed) || Instant::now() >= self.next_acknowledgement {
            self.acknowledge().await?;
        }
        Ok(())
    }

    /// Each of the tables then follows from `position`, or has its trouble noted.
    pub(super) async fn land(&mut self, all: Vec<Ready>, position: u64) -> Result<()> {
        let lease = self.lease.clone();
        let requests: Vec<_> = all.iter().map(|it| (it.sealed.id.clone(), it.sealed.request.clone())).collect();
        let outcomes = commit_all(&lease.writer, &requests).await?;
        let mut failure = None;
        for (Ready { mut follower, sealed, is_copy }, outcome) in all.into_iter().zip(outcomes) {
            let name = follower.target.name.clone();
            let oid = follower.followed.shape.oid;
            let run = match outcome {
                Ok(run) => run,
                Err(error) => {
                    let _ = lease.writer.runs.abort(&lease.writer.caller, &sealed.id, &error.to_string()).await;
                    let contained = if is_copy {
                        self.halt_table(&name, follower.followed.shape, error)
                    } else {
                        self.followers.insert(oid, follower);
                        self.contain(oid, error).await
                    };
                    failure = failure.or(contained.err());
                    continue;
                }
            };
            let events = follower.target.note_sealed_landed(&lease.writer, sealed, &run).await;
            follower.followed.position = position;
            follower.followed.note_version(run.version);
            follower.waiting_events = 0;
            let followed = if is_copy { None } else { self.record.followed(&name) };
            self.set_followed(
                &name,
                Followed {
                    position,
                    versions: follower.followed.versions.clone(),
                    ..followed.unwrap_or(&follower.followed).clone()
                },
            );
            self.note_table(&name, |table| {
                table.state = Some(MirrorState::Following);
                table.committed_events += events;
                table.position = Some(position as i64);
                table.committed_ms = Some(now_ms());
                (table.waiting_events, table.waiting_since_ms) = (0, None);
            });
            if is_copy {
                // Some versions of PostgreSQL never notice, in a running stream, that a busy table has been published.
                self.stream = None;
                self.inbox.clear();
                self.wanted.retain(|table| table.destination.table != name);
                self.copies.insert(name, (Instant::now(), position));
            }
            self.followers.insert(oid, follower);
        }
        self.save().await?;
        failure.map_or(Ok(()), Err)
    }

    /// A table that is being copied will need the WAL from where its errand began.
    async fn acknowledge(&mut self) -> Result<()> {
        let lsn = self.committed.min(self.errand.held().unwrap_or(u64::MAX)).max(self.record.acknowledged);
        self.record.acknowledged = lsn;
        self.save().await?;
        self.stream.iter().for_each(|stream| stream.acknowledge(lsn));
        self.lease.presence.note(|progress| progress.position = Some(self.committed as i64));
        self.orders.note_committed(self.committed);
        self.next_acknowledgement = Instant::now() + ACKNOWLEDGE_EVERY;
        Ok(())
    }
}
