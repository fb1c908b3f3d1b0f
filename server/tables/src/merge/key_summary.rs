//! What a first pass over the keys of the changes learns: which files and rows of the table they can match, and which
//! keys must be in one bucket.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter;
use datafusion_common::hash_utils::{RandomState, create_hashes};
use lakerun_base::budget::{Budget, Loan, MIB};
use lakerun_base::{Error, Result, fail};
use lakerun_model::datum::Datum;
use lakerun_model::predicate::{Comparison, Predicate};
use lakerun_model::schema::Field;

use super::change_file::{DELETE, MOVED, SENT, has_bit};
use super::plan::{Plan, column};

/// Up to this many values of a key column are looked for one by one, which can also rule out bucket partitions.
const MAX_LISTED_VALUES: usize = 200;
/// The memory for each key's hash, and for each moved key, in hash tables that may be half empty.
const BYTES_PER_HASH: usize = 20;
const BYTES_PER_MOVE: usize = 40;

/// One hash for each row of the key's columns.
pub fn hash_keys(key: &[ArrayRef]) -> Result<Vec<u64>> {
    let mut hashes = vec![0; key[0].len()];
    create_hashes(key, &RandomState::with_seed(0), &mut hashes).map_err(Error::internal)?;
    Ok(hashes)
}

pub(super) struct KeySummary {
    /// One for each column of the key.
    columns: Vec<ColumnValues>,
    /// The hashes of all keys. `None` if any row of the table may matter, or if they do not fit in memory.
    hashes: Option<foldhash::HashSet<u64>>,
    moves: MovedKeys,
    /// For each of the table's columns, whether some insert or update has left it out.
    is_unsent: Vec<bool>,
    budget: Arc<Budget>,
    loan: Loan,
}

impl KeySummary {
    pub fn new(plan: &Plan, budget: Arc<Budget>) -> Self {
        Self {
            columns: plan.key_indices.iter().map(|_| ColumnValues::default()).collect(),
            hashes: (!plan.options.deletes_the_rest).then(foldhash::HashSet::default),
            moves: MovedKeys::default(),
            is_unsent: vec![false; plan.layout.fields.len()],
            loan: Loan::new(budget.clone()),
            budget,
        }
    }

    /// `batch` has the key's columns, and then the control columns.
    pub fn add(&mut self, plan: &Plan, batch: &RecordBatch) -> Result<()> {
        let key = &batch.columns()[..plan.key_indices.len()];
        self.add_keys(plan, key)?;
        self.add_moves(plan, batch, key)?;
        self.add_unsent_columns(plan, batch)?;
        self.reserve_memory()
    }

    fn add_keys(&mut self, plan: &Plan, key: &[ArrayRef]) -> Result<()> {
        for ((values, array), index) in self.columns.iter_mut().zip(key).zip(&plan.key_indices) {
            values.add(array, &plan.layout.fields[*index]);
        }
        if let Some(hashes) = &mut self.hashes {
            hashes.extend(hash_keys(key)?);
        }
        Ok(())
    }

    fn add_moves(&mut self, plan: &Plan, batch: &RecordBatch, key: &[ArrayRef]) -> Result<()> {
        let Some(moved) = batch.column_by_name(MOVED).map(|column| column.as_boolean()) else { return Ok(()) };
        if moved.true_count() == 0 {
            return Ok(());
        }
        let of_moved_rows =
            |key: &[ArrayRef]| key.iter().map(|part| filter(part, moved)).collect::<Result<Vec<_>, _>>();
        let from = of_moved_rows(&plan.previous_key(batch)?)?;
        let to = of_moved_rows(key)?;
        self.add_keys(plan, &from)?;
        for (from, to) in hash_keys(&from)?.into_iter().zip(hash_keys(&to)?) {
            self.moves.join(from, to);
        }
        Ok(())
    }

    fn add_unsent_columns(&mut self, plan: &Plan, batch: &RecordBatch) -> Result<()> {
        let deletes = column(batch, DELETE)?.as_boolean();
        let mut last_bits = None;
        for (bits, is_delete) in column(batch, SENT)?.as_binary::<i32>().iter().zip(deletes.values()) {
            // Most rows send the same columns as the row before.
            if is_delete || bits == last_bits {
                continue;
            }
            last_bits = bits;
            for (is_unsent, bit) in self.is_unsent.iter_mut().zip(&plan.sent_bits) {
                let is_sent = bit.zip(bits).is_some_and(|(bit, bits)| has_bit(bits, bit));
                *is_unsent |= !is_sent;
            }
        }
        Ok(())
    }

    /// The hashes only save work, and are given up if memory is short. The moves are needed for a right result.
    fn reserve_memory(&mut self) -> Result<()> {
        let move_bytes = self.moves.len() * BYTES_PER_MOVE;
        let hash_bytes = self.hashes.as_ref().map_or(0, |hashes| hashes.len() * BYTES_PER_HASH);
        // The first MiB is free, so that a small merge never depends on what others have borrowed.
        if hash_bytes <= self.budget.lendable_bytes() / 4
            && self.loan.try_resize((move_bytes + hash_bytes).saturating_sub(MIB))
        {
            return Ok(());
        }
        self.hashes = None;
        if !self.loan.try_resize(move_bytes.saturating_sub(MIB)) {
            fail!(LimitExceeded, "{} changes of key do not fit in memory; raise --memory", self.moves.len());
        }
        Ok(())
    }

    /// The indices of the table's columns that some insert or update has left out.
    pub fn unsent_columns(&self) -> impl Iterator<Item = usize> {
        (0..self.is_unsent.len()).filter(|index| self.is_unsent[*index])
    }

    /// What chooses the bucket of the key with this hash. It is the same for all keys that a row has moved between.
    pub fn route(&self, hash: u64) -> u64 {
        self.moves.root(hash)
    }

    /// Holds for every row of the table that the merge may change.
    pub fn predicate(&self, plan: &Plan) -> Predicate {
        if plan.options.deletes_the_rest {
            return Predicate::And(vec![]);
        }
        let columns = self.columns.iter().zip(&plan.key_indices);
        Predicate::And(columns.map(|(values, index)| values.predicate(plan.layout.fields[*index].id)).collect())
    }

    /// Which of the table's rows the merge may change, given the hashes of their keys.
    pub fn candidates(&self, hashes: &[u64]) -> BooleanArray {
        let may_match = |row| self.hashes.as_ref().is_none_or(|changed| changed.contains(&hashes[row]));
        BooleanArray::new(BooleanBuffer::collect_bool(hashes.len(), may_match), None)
    }
}

/// The values that the changes have in one column of the key.
#[derive(Default)]
struct ColumnValues {
    has_null: bool,
    /// The lowest and the highest.
    bounds: Option<(Datum, Datum)>,
    /// Complete only while it has no more than [`MAX_LISTED_VALUES`].
    listed: HashSet<Datum>,
}

impl ColumnValues {
    fn add(&mut self, array: &ArrayRef, field: &Field) {
        for row in 0..array.len() {
            let Some(value) = Datum::at(array, &field.ty, row) else {
                self.has_null = true;
                continue;
            };
            if self.listed.len() <= MAX_LISTED_VALUES {
                self.listed.insert(value.clone());
            }
            match &mut self.bounds {
                None => self.bounds = Some((value.clone(), value)),
                Some((lower, _)) if value.order(lower).is_lt() => *lower = value,
                Some((_, upper)) if value.order(upper).is_gt() => *upper = value,
                Some(_) => {}
            }
        }
    }

    fn predicate(&self, field_id: i32) -> Predicate {
        let compare = |comparison, value: &Datum| Predicate::Compare(field_id, comparison, value.clone());
        let mut choices = match &self.bounds {
            Some((lower, upper)) if self.listed.len() > MAX_LISTED_VALUES => {
                vec![Predicate::And(vec![compare(Comparison::AtLeast, lower), compare(Comparison::AtMost, upper)])]
            }
            _ => self.listed.iter().map(|value| compare(Comparison::Equal, value)).collect(),
        };
        if self.has_null {
            choices.push(Predicate::IsNull(field_id));
        }
        Predicate::Or(choices)
    }
}

/// A union-find over the hashes of keys, in which keys that a row has moved between are one set.
#[derive(Default)]
struct MovedKeys {
    /// The root of a set has no entry.
    parents: foldhash::HashMap<u64, u64>,
}

impl MovedKeys {
    fn len(&self) -> usize {
        self.parents.len()
    }

    fn root(&self, mut hash: u64) -> u64 {
        while let Some(parent) = self.parents.get(&hash) {
            hash = *parent;
        }
        hash
    }

    fn join(&mut self, from: u64, to: u64) {
        let from = self.compress_path(from);
        let to = self.compress_path(to);
        if from != to {
            self.parents.insert(to, from);
        }
    }

    /// Returns the root of `hash`, and makes it the parent of everything on the way there.
    fn compress_path(&mut self, mut hash: u64) -> u64 {
        let root = self.root(hash);
        while let Some(parent) = self.parents.get_mut(&hash) {
            hash = std::mem::replace(parent, root);
        }
        root
    }
}

#[cfg(test)]
mod tests {
    use super::MovedKeys;

    #[test]
    fn keys_that_rows_move_between_share_a_root_even_in_a_cycle() {
        let mut moves = MovedKeys::default();
        for (from, to) in [(1, 2), (3, 4), (2, 3), (4, 1), (7, 8)] {
            moves.join(from, to);
        }
        assert_eq!([1, 2, 3, 4, 5, 7, 8].map(|hash| moves.root(hash)), [1, 1, 1, 1, 5, 7, 7]);
    }
}
