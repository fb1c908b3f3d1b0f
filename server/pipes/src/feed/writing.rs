//! Opens the targets' runs, and writes events into them.

use std::collections::BTreeMap;

use futures::StreamExt;
use lakerun_base::ambient::now_ms;
use lakerun_base::cpu::compute;
use lakerun_base::envelope::ERROR;
use lakerun_base::error::quoted;
use lakerun_base::{Error, Reason, Result, fail};
use lakerun_ledger::SchemaChanges;
use lakerun_model::schema::index_of;

use super::{Feed, State};
use crate::convert::{Conversions, Converted, Converter};
use crate::dead_letters::{DeadLetter, as_events};
use crate::envelope::{Events, Kind};
use crate::mapper::Mapper;
use crate::schedule::{Routed, Triage, first_before_commit, triage};
use crate::target::Opening;

/// Rows by the index of their target.
type RowsByTarget = BTreeMap<usize, Vec<Converted>>;

/// For an event that came with an error of its own, or names no table.
fn fault_of(event: &Events) -> Error {
    let unnamed = || format!("_table {} is not a name of two or three parts", quoted(&event.source));
    Reason::BadValue.because(event.text(ERROR).map_or_else(unnamed, quoted))
}

fn rows_through(Converted { events, rows }: Converted, position: Option<i64>) -> Option<Converted> {
    let [events, _] = events.cut(position);
    events.map(|events| Converted { rows: rows.slice(0, events.len()), events })
}

impl Feed {
    fn follows_schema_changes(&self) -> bool {
        self.writer.definition.schema_changes != SchemaChanges::Ignore
    }

    /// Whether these events can go straight into an open run, or are bad.
    pub(super) fn is_ready(&self, Routed { events, target }: &Routed) -> bool {
        let (Kind::Rows, Some(target)) = (events.kind, *target) else { return events.kind == Kind::Bad };
        let Some(open) = &self.targets[target].open else { return false };
        !self.follows_schema_changes()
            || self.mapper(events, target).alterations(events, &open.layout).is_ok_and(|needed| needed.is_empty())
    }

    /// Opens the target's run, after any change to its columns that the events need.
    pub(super) async fn open_run(&mut self, events: &Events, target: usize) -> Result<()> {
        let mapper = self.mapper(events, target);
        let alterations = match self.targets[target].current_layout() {
            Some(layout) if self.follows_schema_changes() => mapper.alterations(events, layout)?,
            _ => vec![],
        };
        if !alterations.is_empty() {
            self.check_has_keys(&mapper, events, target)?;
            self.commit().await?;
            self.targets[target].grow(&self.writer, alterations).await?;
        }
        if self.targets[target].open.is_some() {
            return Ok(());
        }
        let opening = self.opening(&mapper, events, target)?;
        self.targets[target].open(&self.writer, opening).await
    }

    /// A key column that has been renamed or dropped must not come back empty: no old row would match again.
    fn check_has_keys(&self, mapper: &Mapper, events: &Events, target: usize) -> Result<()> {
        let Some(layout) = self.targets[target].current_layout() else { return Ok(()) };
        for key in self.merge_keys(mapper, events, target)?.into_iter().flatten() {
            if index_of(&layout.fields, &key)?.is_none() {
                fail!(SchemaMismatch, "the key column {} is not in the table", quoted(&key));
            }
        }
        Ok(())
    }

    fn opening(&self, mapper: &Mapper, events: &Events, target: usize) -> Result<Opening> {
        let keys = self.merge_keys(mapper, events, target)?;
        Ok(Opening { columns: mapper.wanted(events)?, partition_by: mapper.rule.partition_by.clone(), keys })
    }

    /// `None` unless the table exists, and takes the events as it is.
    fn plain_opening(&self, events: &Events, target: usize) -> Option<Opening> {
        let mapper = self.mapper(events, target);
        let layout = self.targets[target].layout.as_ref()?;
        let fits = !self.follows_schema_changes() || mapper.alterations(events, layout).ok()?.is_empty();
        self.opening(&mapper, events, target).ok().filter(|_| fits)
    }

    /// Opens side by side the runs that the next commit will need. A failure is met again when its event's turn comes.
    pub(super) async fn open_runs_ahead(&mut self, pending: &[Routed]) {
        let mut openings = BTreeMap::new();
        for (target, events) in first_before_commit(pending, self.positions.room(&self.policy)) {
            if self.targets[target].open.is_none() {
                let Some(opening) = self.plain_opening(events, target) else { break };
                openings.insert(target, opening);
            }
        }
        if openings.len() < 2 {
            return;
        }
        let at_once = self.tables_at_once();
        let mut opens = Vec::new();
        for (index, target) in self.targets.iter_mut().enumerate() {
            opens.extend(openings.remove(&index).map(|opening| target.open_if_possible(&self.writer, opening)));
        }
        futures::stream::iter(opens).buffer_unordered(at_once).collect::<()>().await;
    }

    /// `None` if the events are appended. An empty list stands for the table's own identifier fields.
    fn merge_keys(&self, mapper: &Mapper, events: &Events, target: usize) -> Result<Option<Vec<String>>> {
        let target = &self.targets[target];
        if !self.writer.definition.merges || target.is_dead_letter_table {
            return Ok(None);
        }
        let mut keys = mapper.rule.keys.clone();
        if keys.is_empty() {
            keys = events.keys().iter().map(|key| mapper.rule.renamed(key).to_owned()).collect();
        }
        let has_identifiers = target.layout.iter().flat_map(|layout| &layout.fields).any(|field| field.identifier);
        if keys.is_empty() && !has_identifiers {
            fail!(SchemaMismatch, "{} has no key: give it KeyColumns(...), or send _keys", quoted(&events.source));
        }
        Ok(Some(keys))
    }

    async fn convert(&mut self, events: Events, target: usize, most_bad: usize) -> Result<Conversions> {
        let open = self.targets[target].open.as_ref().ok_or_else(|| Error::internal("a pipe's target has no run"))?;
        let converter = Converter::new(self.mapper(&events, target), &events, &open.layout, open.merge.as_ref())?;
        compute(move || converter.convert(events, most_bad)).await
    }

    /// Converts the events up to `last`, and sorts out those that fail.
    async fn convert_all(&mut self, chunk: Vec<Routed>, last: i64) -> (RowsByTarget, Triage) {
        let keeps_dead_letters = self.writer.definition.dead_letter_table.is_some();
        let most_bad = if keeps_dead_letters { usize::MAX } else { 1 };
        let mut rows = RowsByTarget::new();
        let mut bad = Vec::new();
        let mut fatal = Vec::new();
        for Routed { events, target } in chunk {
            let name = target.map(|target| self.targets[target].name.clone());
            let letter = |event, why| DeadLetter { event, target: name.clone(), why };
            let (Kind::Rows, Some(target)) = (events.kind, target) else {
                let why = fault_of(&events);
                bad.push(letter(events, why));
                continue;
            };
            match self.convert(events.clone(), target, most_bad).await {
                Ok(Conversions { good, bad: failed }) => {
                    rows.entry(target).or_default().extend(good);
                    bad.extend(failed.into_iter().map(|(event, why)| letter(event, why)));
                }
                // A topic's producers agree on nothing, so a record of the wrong shape is only a bad one.
                Err(error)
                    if error.reason == Reason::SchemaMismatch
                        && self.writer.lanes.is_some()
                        && events.has_guessed_types() =>
                {
                    bad.extend(
                        (0..events.len())
                            .filter_map(|row| events.slice(row..row + 1))
                            .map(|event| letter(event, error.clone())),
                    );
                }
                Err(error) => fatal.push(letter(events, error)),
            }
        }
        (rows, triage(last, bad, fatal, keeps_dead_letters))
    }

    /// Writes all events up to `last`, or those before the first that halts the pipe.
    pub(super) async fn write(&mut self, chunk: Vec<Routed>, last: i64) -> Result<()> {
        let (rows, triage) = self.convert_all(chunk, last).await;
        match self.write_rows(rows, &triage).await {
            Ok(written) => self.note_received(written),
            Err(error) => {
                self.state = State::LostEvents;
                return Err(self.fail_at(None, error).await);
            }
        }
        let Some(DeadLetter { event, target, why }) = triage.fatal else { return Ok(()) };
        let target = self.targets.iter().position(|known| Some(&known.name) == target.as_ref());
        Err(match target {
            Some(target) => self.fail_in(target, &event, why).await,
            None => self.fail_at(Some(event.first()), why).await,
        })
    }

    /// Returns the highest position that it has written.
    async fn write_rows(&mut self, rows: RowsByTarget, triage: &Triage) -> Result<Option<i64>> {
        self.write_dead_letters(&triage.dead_letters).await?;
        let mut written = triage.dead_letters.last().map(|letter| letter.event.first());
        for (target, parts) in rows {
            let parts: Vec<_> = parts.into_iter().filter_map(|part| rows_through(part, triage.through)).collect();
            written = written.max(parts.iter().map(|part| part.events.last()).max());
            self.write_to(target, parts).await?;
        }
        Ok(written)
    }

    async fn write_to(&mut self, target: usize, parts: Vec<Converted>) -> Result<()> {
        let Some(oldest) = parts.iter().map(|part| &part.events).min_by_key(|events| events.first()) else {
            return Ok(());
        };
        let target = &mut self.targets[target];
        let since_ms = oldest.time_ms().unwrap_or_else(now_ms);
        target.write(&self.writer, parts).await.map_err(|error| error.about_table(&target.name))?;
        self.presence.note(|progress| {
            let table = progress.tables.entry(target.name.clone()).or_default();
            table.waiting_events = target.open.as_ref().map_or(0, |open| open.events);
            table.waiting_since_ms.get_or_insert(since_ms);
        });
        Ok(())
    }

    async fn write_dead_letters(&mut self, letters: &[DeadLetter]) -> Result<()> {
        let Some(table) = self.writer.definition.dead_letter_table.clone().filter(|_| !letters.is_empty()) else {
            return Ok(());
        };
        let target = self.target_named(table, true).await?;
        if !self.targets[target].is_dead_letter_table {
            fail!(InvalidRequest, "the dead-letter table is also the target of a source table");
        }
        for events in as_events(&self.writer, &self.presence.producer().name, now_ms(), letters)? {
            let Some(events) = self.targets[target].without_replays(&self.writer, events).await? else { continue };
            if self.targets[target].open.is_none() {
                let opening = Opening { columns: self.mapper(&events, target).wanted(&events)?, ..Opening::default() };
                self.targets[target].open(&self.writer, opening).await?;
            }
            let count = events.len();
            let Conversions { good: rows, bad: failed } = self.convert(events, target, 1).await?;
            if let Some((_, error)) = failed.into_iter().next() {
                return Err(error);
            }
            self.write_to(target, rows).await?;
            self.presence.note(|progress| progress.dead_letters += count as u64);
        }
        Ok(())
    }
}
