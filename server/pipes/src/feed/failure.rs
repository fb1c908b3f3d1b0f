//! What a connection does when an event fails. A failure that would only come again halts the pipe.

use lakerun_base::error::quoted;
use lakerun_base::{Error, Reason};
use lakerun_ledger::Obstacle;

use super::{Feed, State};
use crate::envelope::Events;
use crate::lanes::{Gap, Offset};

/// Whether sending the same events again would fail in the same way.
pub fn is_permanent(error: &Error) -> bool {
    matches!(
        error.reason,
        Reason::BadValue
            | Reason::SchemaMismatch
            | Reason::UnsupportedType
            | Reason::DuplicateKey
            | Reason::InvalidRequest
            | Reason::InvalidPartitioning
            | Reason::UnsupportedTable
            | Reason::TableNotFound
    )
}

impl Feed {
    pub(super) async fn fail_in(&mut self, target: usize, events: &Events, error: Error) -> Error {
        let name = self.targets[target].name.clone();
        let error = if error.starts_with_table() { error } else { error.about_table(&name) };
        let error = self.fail_at(Some(events.first()), error).await;
        self.presence.note(|progress| progress.tables.entry(name).or_default().error = error.to_string());
        error
    }

    /// Commits what came before the event at `position`, and returns what to tell the producer.
    pub(super) async fn fail_at(&mut self, position: Option<i64>, error: Error) -> Error {
        if is_permanent(&error)
            && self.state == State::Intact
            && let Err(earlier) = self.commit().await
        {
            return earlier;
        }
        self.halt_if_permanent(position, error).await
    }

    pub(super) async fn halt_if_permanent(&mut self, position: Option<i64>, error: Error) -> Error {
        if !is_permanent(&error) {
            return error;
        }
        let producer = self.presence.producer().name.clone();
        let why = match position.map(|position| (position, self.writer.offset_at(position))) {
            Some((position, Some(Offset { lane, offset }))) => {
                let obstacle = Obstacle { position, lane: lane.to_string(), offsets: offset..=offset };
                self.presence.note(|progress| progress.source.get_or_insert_default().obstacle = Some(obstacle));
                format!("{lane} at offset {offset}: {error}")
            }
            Some((position, None)) => format!("producer {} at position {position}: {error}", quoted(&producer)),
            None => format!("producer {}: {error}", quoted(&producer)),
        };
        self.presence.halt(&self.pipe, why, position).await
    }

    /// Commits what has arrived, and halts the pipe at offsets that its source no longer has.
    pub async fn halt_at_gap(&mut self, Gap { lane, offsets, why }: Gap) -> Error {
        if let Err(error) = self.commit().await {
            return error;
        }
        let position = self.next_position();
        let failed = offsets.is_some().then_some(position);
        let obstacle = offsets.map(|offsets| Obstacle { position, lane, offsets });
        self.presence.note(|progress| progress.source.get_or_insert_default().obstacle = obstacle);
        self.presence.halt(&self.pipe, why, failed).await
    }
}
