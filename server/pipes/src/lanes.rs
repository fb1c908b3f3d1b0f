//! A source with lanes, such as a topic's partitions, has an order only within each.
//!
//! Its records get positions in the order in which they arrive, which hold for one connection. What a table stores, and
//! what tells a replay, is the offset in each lane.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

/// So many records are committed whatever the policy says.
const MAX_UNCOMMITTED: usize = 2_000_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Offset {
    pub lane: Arc<str>,
    pub offset: i64,
}

/// The offset of each position that is not yet committed.
pub(crate) struct Lanes {
    first_position: i64,
    offsets: VecDeque<Offset>,
    /// The offsets that each lane had when it was first read, where the ledger did not know how far it had come.
    pub begun: HashMap<String, Range<i64>>,
    /// What a table's own offset has shown of such a lane.
    pub gap: Option<Gap>,
}

/// A lane cannot go on from where it was left.
pub struct Gap {
    pub lane: String,
    /// Those that are gone, if it can go on after them.
    pub offsets: Option<RangeInclusive<i64>>,
    pub why: String,
}

impl Gap {
    /// `next` is the first offset that has not been read.
    pub fn between(lane: &str, next: i64, kept: &Range<i64>) -> Option<Self> {
        let (offsets, why) = if next < kept.start {
            let last = kept.start - 1;
            (
                Some(next..=last),
                format!("retention has removed the offsets {next} to {last} of {lane} before they were read"),
            )
        } else if next > kept.end {
            let advice = "a topic that was made anew needs a pipe with another name";
            (None, format!("{lane} ends at offset {}, and the pipe has read up to {next}; {advice}", kept.end))
        } else {
            return None;
        };
        Some(Self { lane: lane.into(), offsets, why })
    }
}

/// The last of `offsets` in each lane.
pub(crate) fn ends_of<'a>(offsets: impl Iterator<Item = &'a Offset>) -> BTreeMap<String, i64> {
    let mut ends = BTreeMap::new();
    for Offset { lane, offset } in offsets {
        ends.entry(&**lane).and_modify(|end: &mut i64| *end = (*end).max(*offset)).or_insert(*offset);
    }
    ends.into_iter().map(|(lane, offset)| (lane.into(), offset)).collect()
}

impl Lanes {
    pub fn after(position: i64) -> Self {
        Self { first_position: position + 1, offsets: VecDeque::new(), begun: HashMap::new(), gap: None }
    }

    pub fn next_position(&self) -> i64 {
        self.first_position + self.offsets.len() as i64
    }

    pub fn extend(&mut self, offsets: Vec<Offset>) {
        self.offsets.extend(offsets);
    }

    pub fn is_crowded(&self) -> bool {
        self.offsets.len() >= MAX_UNCOMMITTED
    }

    pub fn at(&self, position: i64) -> Option<&Offset> {
        self.offsets.get(usize::try_from(position.checked_sub(self.first_position)?).ok()?)
    }

    pub fn ends_at(&self, positions: &[i64]) -> BTreeMap<String, i64> {
        ends_of(positions.iter().filter_map(|position| self.at(*position)))
    }

    /// Returns how far each lane has come by `position`.
    pub fn forget_through(&mut self, position: Option<i64>) -> BTreeMap<String, i64> {
        let count = position.map_or(0, |last| (last + 1 - self.first_position).clamp(0, self.offsets.len() as i64));
        let ends = ends_of(self.offsets.iter().take(count as usize));
        self.offsets.drain(..count as usize);
        self.first_position += count;
        ends
    }
}

#[cfg(test)]
mod tests {
    use super::{Lanes, Offset};

    #[test]
    fn a_commit_moves_each_lane_only_as_far_as_its_position() {
        let mut lanes = Lanes::after(10);
        lanes.extend(
            [("a", 5), ("b", 0), ("a", 7), ("b", 1)].map(|(lane, offset)| Offset { lane: lane.into(), offset }).into(),
        );
        assert_eq!(lanes.forget_through(Some(13)), [("a".into(), 7), ("b".into(), 0)].into());
        assert_eq!((lanes.at(13), lanes.at(14).map(|it| it.offset), lanes.next_position()), (None, Some(1), 15));
        assert!(lanes.forget_through(Some(12)).is_empty());
    }
}
