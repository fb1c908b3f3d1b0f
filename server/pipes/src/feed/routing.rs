//! Which target each event goes to, and which events go nowhere.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::StreamExt;
use lakerun_base::ambient::now_ms;
use lakerun_base::{Result, fail};
use lakerun_ledger::SchemaChanges;

use super::Feed;
use crate::envelope::{Events, Kind};
use crate::mapper::Mapper;
use crate::schedule::Routed;
use crate::target::Target;
use crate::writer::MAX_TABLES;

/// Past this many source tables, their routes are found afresh.
const MAX_SOURCES: usize = 100_000;

/// `events` without the one at `position`.
fn without(events: Events, position: Option<i64>) -> Vec<Events> {
    let Some(position) = position.filter(|position| events.positions.contains(position)) else { return vec![events] };
    let [before, _] = events.cut(position.checked_sub(1));
    let [_, after] = events.cut(Some(position));
    before.into_iter().chain(after).collect()
}

impl Feed {
    /// The index of the target `name`, which is looked up when it is first met.
    pub(super) async fn target_named(&mut self, name: String, is_dead_letter_table: bool) -> Result<usize> {
        if let Some(known) = self.targets.iter().position(|target| target.name == name) {
            return Ok(known);
        }
        let target = Target::find(&self.writer, name.clone(), is_dead_letter_table).await;
        self.add_target(target.map_err(|error| error.about_table(&name))?)
    }

    /// Looks up the new tables of a message side by side. A failure is met again when its event is routed.
    pub(super) async fn find_targets_ahead(&mut self, message: &[Events]) {
        let new_sources = message.iter().filter(|events| !self.routes.contains_key(&events.source));
        let mut names: BTreeSet<_> =
            new_sources.filter_map(|events| Some(self.mapping.route(&events.source)?.target)).collect();
        names.retain(|name| self.targets.iter().all(|target| target.name != *name));
        if names.len() < 2 || self.targets.len() + names.len() > MAX_TABLES {
            return;
        }
        let finds: Vec<_> = names.into_iter().map(|name| Target::find(&self.writer, name, false)).collect();
        let found: Vec<_> = futures::stream::iter(finds).buffered(self.tables_at_once()).collect().await;
        for target in found.into_iter().flatten() {
            if self.add_target(target).is_err() {
                break;
            }
        }
    }

    fn add_target(&mut self, target: Target) -> Result<usize> {
        if let Some(known) = self.targets.iter().position(|known| known.place.key() == target.place.key()) {
            return Ok(known);
        } else if self.targets.len() >= MAX_TABLES {
            fail!(LimitExceeded, "a producer writes to at most {MAX_TABLES} tables");
        }
        self.presence.note(|progress| {
            if progress.tables.len() >= 2 * MAX_TABLES {
                progress.tables.retain(|name, _| self.targets.iter().any(|target| target.name == *name));
            }
            progress.tables.entry(target.name.clone()).or_default().position = target.committed;
        });
        self.targets.push(target);
        Ok(self.targets.len() - 1)
    }

    /// `None` if the mapping sends `source` nowhere.
    async fn target_of(&mut self, source: &Arc<str>) -> Result<Option<usize>> {
        if let Some(known) = self.routes.get(source) {
            return Ok(*known);
        }
        let target = match self.mapping.route(source).map(|route| route.target) {
            Some(name) => Some(self.target_named(name, false).await?),
            None => None,
        };
        if self.routes.len() >= MAX_SOURCES {
            self.routes.clear();
        }
        self.routes.insert(source.clone(), target);
        Ok(target)
    }

    fn is_ignored(&self, events: &Events, target: Option<usize>) -> bool {
        match events.kind {
            // One that names no table cannot be known to be of an excluded table.
            Kind::Bad => target.is_none() && events.source.contains('.'),
            Kind::Change(_) if self.writer.definition.schema_changes == SchemaChanges::Ignore => true,
            Kind::Change(_) | Kind::Rows => target.is_none(),
        }
    }

    /// What is left of `events` without replays, and without those that the pipe ignores or an operator has skipped.
    pub(super) async fn route(&mut self, events: Events) -> Result<Vec<Routed>> {
        let target = self.target_of(&events.source).await?;
        if let (Kind::Rows, Some(target)) = (events.kind, target) {
            // Replays count too: their rows are in the table, and the ledger may not know whose they are.
            self.targets[target].note_source(&self.writer, &events.source).await?;
        }
        let [_, mut fresh] = events.cut(self.positions.received());
        if let Some((target, unseen)) = target.zip(fresh.clone()) {
            fresh = self.targets[target].without_replays(&self.writer, unseen).await?;
        }
        let replayed_count = events.len() - fresh.as_ref().map_or(0, Events::len);
        self.presence.note(|progress| progress.replayed_events += replayed_count as u64);

        let Some(fresh) = fresh else { return Ok(vec![]) };
        let fresh_count = fresh.len();
        let kept = if self.is_ignored(&fresh, target) { vec![] } else { without(fresh, self.presence.producer().skip) };
        let ignored_count = fresh_count - kept.iter().map(Events::len).sum::<usize>();
        self.presence.note(|progress| progress.ignored_events += ignored_count as u64);
        Ok(kept.into_iter().map(|events| Routed { events, target }).collect())
    }

    pub(super) fn mapper(&self, events: &Events, target: usize) -> Mapper {
        let mut definition = self.writer.definition.clone();
        let mut rule = self.mapping.route(&events.source).map(|route| route.rule.clone());
        if self.targets[target].is_dead_letter_table {
            let own = Arc::make_mut(&mut definition);
            own.operation_column = None;
            own.time_column = None;
            rule = None;
        }
        let producer = self.presence.producer().name.clone();
        Mapper { definition, rule: rule.unwrap_or_default(), producer, now_ms: now_ms() }
    }

    /// Whether the mapping could send other source tables to the same target.
    pub(super) fn may_be_shared(&self, events: &Events, target: usize) -> bool {
        !self.targets[target].is_dead_letter_table
            && self.mapping.route(&events.source).is_some_and(|route| route.is_shared)
    }
}
