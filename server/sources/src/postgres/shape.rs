//! A source table's definition, and what a change in it means for its mirror. Nothing here reads or writes.

use std::collections::BTreeSet;

use arrow::datatypes::Field;
use lakerun_model::format::Format;
use lakerun_model::layout::Layout;
use lakerun_model::schema::{self, Type};
use lakerun_tables::alter::Alteration;
use serde::{Deserialize, Serialize};

use super::types::Kind;

/// PostgreSQL refuses to update a table that has no replica identity once a publication sends its updates.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Publication {
    Changes,
    Inserts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    /// It stays through a rename, and is never used again.
    pub number: i16,
    pub name: String,
    pub kind: Kind,
    /// Rows from before it was added have a value in it.
    pub has_initial_value: bool,
    /// As in [`super::types::Type`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub facts: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct File {
    /// The oid of the table or the partition.
    pub table: u32,
    /// A truncate or a rewrite gives it a new one.
    pub number: u32,
    /// It is another number once the partition has been detached, even for a moment.
    pub attachment: i64,
}

/// Stored in the ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub oid: u32,
    /// Those that the stream sends.
    pub columns: Vec<Column>,
    /// The highest number that a column has had.
    pub last_number: i16,
    /// Empty if rows are only appended.
    pub key: Vec<i16>,
    pub publication: Publication,
    /// Its replica identity, and the constraint that makes the key unique, if there is one.
    pub identity: char,
    pub key_constraint: Option<u32>,
    /// The table's, or each partition's.
    pub files: Vec<File>,
}

/// The columns that rows had before a change. The stream may send such rows until it has passed `until`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Earlier {
    pub numbers: Vec<i16>,
    pub until: u64,
}

#[derive(Debug, PartialEq)]
pub enum Difference {
    None,
    /// Columns were added, renamed or dropped, and every row keeps its other values.
    InPlace,
    /// With the reason.
    NeedsCopy(&'static str),
}

fn is_same_type(a: &Type, b: &Type) -> bool {
    match (a, b) {
        (Type::List(a), Type::List(b)) => is_same_type(&a.ty, &b.ty),
        _ => a == b,
    }
}

impl Shape {
    pub fn numbers(&self) -> Vec<i16> {
        self.columns.iter().map(|column| column.number).collect()
    }

    fn column(&self, number: i16) -> Option<&Column> {
        self.columns.iter().find(|column| column.number == number)
    }

    pub fn fields(&self, format: Format) -> Vec<Field> {
        self.columns.iter().map(|column| column.kind.field(&column.name, format)).collect()
    }

    pub fn key_names(&self) -> Vec<String> {
        self.key.iter().filter_map(|number| self.column(*number)).map(|column| column.name.clone()).collect()
    }

    /// Whether a table of this layout has exactly these columns.
    pub fn is_shape_of(&self, layout: &Layout) -> bool {
        let matches = |(wanted, own): (Field, &schema::Field)| {
            let wanted = schema::Field::from_arrow(&wanted, layout.format, wanted.name());
            wanted.is_ok_and(|wanted| wanted.name == own.name && is_same_type(&wanted.ty, &own.ty))
        };
        self.columns.len() == layout.fields.len()
            && self.fields(layout.format).into_iter().zip(&layout.fields).all(matches)
    }

    /// The partitions that only `now` has.
    pub fn new_partitions(&self, now: &Self) -> Vec<File> {
        let known = BTreeSet::from_iter(self.files.iter().map(|file| file.table));
        now.files.iter().copied().filter(|file| !known.contains(&file.table)).collect()
    }

    /// A row of the stream is read by its number of columns alone. That is certain as long as this shape, those `earlier`
    /// and `now` only gain columns, or only lose them.
    pub fn difference_to(&self, now: &Self, earlier: &[Earlier]) -> Difference {
        let kept = || self.columns.iter().filter_map(|old| Some((old, now.column(old.number)?)));
        let added: Vec<_> = now.columns.iter().filter(|column| self.column(column.number).is_none()).collect();
        let has_lost = kept().count() < self.columns.len();
        let has_gained = !added.is_empty();
        let had = |order| earlier.iter().any(|before| before.numbers.len().cmp(&self.columns.len()) == order);
        let renamed: Vec<_> = kept().filter(|(old, new)| old.name != new.name).map(|(_, new)| new).collect();
        let was_in_use = |new: &&Column| self.columns.iter().any(|old| old.name.eq_ignore_ascii_case(&new.name));
        let reasons = [
            (self.oid != now.oid, "another table has its name"),
            (kept().any(|(old, new)| old.kind != new.kind), "a column's type has changed"),
            (self.files != now.files, "it was truncated or rewritten, or its partitions have changed"),
            (
                (&self.key, self.identity, self.key_constraint) != (&now.key, now.identity, now.key_constraint),
                "its key has changed",
            ),
            (
                kept().any(|(old, new)| old.facts.iter().any(|fact| !new.facts.contains(fact))),
                "a column's values are spelled otherwise now",
            ),
            (added.iter().any(|column| column.has_initial_value), "a column was added with a default"),
            (
                added.len() as i16 != now.last_number - self.last_number
                    || added.iter().any(|column| column.number <= self.last_number)
                    || ((has_gained || had(std::cmp::Ordering::Less))
                        && (has_lost || had(std::cmp::Ordering::Greater))),
                "columns were both added and dropped",
            ),
            (renamed.iter().chain(&added).any(was_in_use), "a column has taken another's name"),
        ];
        match reasons.into_iter().find(|(applies, _)| *applies) {
            Some((_, reason)) => Difference::NeedsCopy(reason),
            None if has_lost || has_gained || !renamed.is_empty() => Difference::InPlace,
            None => Difference::None,
        }
    }

    /// For a difference that is [`Difference::InPlace`].
    pub fn alterations_to(&self, now: &Self, format: Format) -> Vec<Alteration> {
        let of_old = self.columns.iter().filter_map(|old| match now.column(old.number) {
            None => Some(Alteration::Drop(old.name.clone())),
            Some(new) => {
                (new.name != old.name).then(|| Alteration::Rename { from: old.name.clone(), to: new.name.clone() })
            }
        });
        let added = now.columns.iter().filter(|column| self.column(column.number).is_none());
        of_old.chain(added.map(|column| Alteration::Widen(column.kind.field(&column.name, format)))).collect()
    }

    /// The columns that rows may have had on the way to `now`.
    pub fn steps_to(&self, now: &Self, until: u64) -> Vec<Earlier> {
        let numbers = now.numbers();
        let steps = match self.columns.len() > numbers.len() {
            true => vec![self.numbers()],
            false => (self.columns.len()..numbers.len()).map(|width| numbers[..width].to_vec()).collect(),
        };
        steps.into_iter().map(|numbers| Earlier { numbers, until }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Column, Difference, Kind, Publication, Shape};

    /// A letter for each column, and a dot for one that was dropped.
    fn shape(names: &str) -> Shape {
        let column = |(name, number): (char, i16)| Column {
            number,
            name: name.into(),
            kind: Kind::Int,
            has_initial_value: false,
            facts: vec![],
        };
        let columns = names.chars().zip(1..).filter(|(name, _)| *name != '.').map(column).collect();
        let last_number = names.len() as i16;
        Shape {
            oid: 1,
            columns,
            last_number,
            key: vec![1],
            publication: Publication::Changes,
            identity: 'd',
            key_constraint: None,
            files: vec![],
        }
    }

    #[test]
    fn only_changes_that_leave_no_doubt_are_followed_in_place() {
        let difference = |now| shape("abc").difference_to(&shape(now), &[]);
        assert_eq!(difference("abc"), Difference::None);
        for now in ["abcd", "abcde", "axc", "a.c", "a.x", "axcd"] {
            assert_eq!(difference(now), Difference::InPlace, "{now}");
        }
        for now in ["ab.c", "ab.d", "abc.", "abc.d", "acb", "abxc", "a.b"] {
            assert!(matches!(difference(now), Difference::NeedsCopy(_)), "{now}");
        }
    }

    #[test]
    fn a_column_is_not_added_while_rows_with_a_dropped_one_may_still_come() {
        let earlier = shape("abc").steps_to(&shape("ab."), 100);
        assert!(matches!(shape("ab.").difference_to(&shape("ab.d"), &earlier), Difference::NeedsCopy(_)));
        assert_eq!(shape("ab.").difference_to(&shape("ab.d"), &[]), Difference::InPlace);
    }
}
