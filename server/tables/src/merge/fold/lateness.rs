//! Tells the changes that are no newer than the rows which they would change.

use arrow::array::{AsArray, BinaryArray, RecordBatch};
use arrow::row::{RowConverter, Rows, SortField};
use lakerun_base::Result;

use super::input::{RowRef, column_of_each};
use crate::merge::change_file::{SENT, has_bit};
use crate::merge::plan::{Plan, comparable};

/// Where a key's newest value so far is. A key keeps it when its row is deleted.
#[derive(Clone, Copy)]
pub(super) enum Newest {
    InTable(RowRef),
    InChange(RowRef),
}

/// One column of some batches, as bytes that sort as its values do.
struct Values<'a> {
    batches: &'a [RecordBatch],
    name: &'a str,
    encoded: Vec<Rows>,
}

impl Values<'_> {
    fn get(&self, at: RowRef) -> Option<&[u8]> {
        let is_valid = self.batches[at.batch].column_by_name(self.name)?.is_valid(at.row);
        is_valid.then(|| self.encoded[at.batch].row(at.row).data())
    }
}

pub(super) struct Lateness<'a> {
    changes: Values<'a>,
    old: Values<'a>,
    sent: Vec<&'a BinaryArray>,
    sent_bit: Option<usize>,
}

impl<'a> Lateness<'a> {
    /// `None` if the merge takes late changes too.
    pub fn new(plan: &'a Plan, changes: &'a [RecordBatch], old: &'a [RecordBatch]) -> Result<Option<Self>> {
        let Some(index) = plan.newer_by else { return Ok(None) };
        let field = &plan.layout.fields[index];
        let converter = RowConverter::new(vec![SortField::new(field.ty.to_arrow())])?;
        let values = |batches: &'a [RecordBatch]| -> Result<_> {
            let encode = |batch| Ok(converter.convert_columns(&[comparable(batch, &field.name)?])?);
            Ok(Values { batches, name: &field.name, encoded: batches.iter().map(encode).collect::<Result<_>>()? })
        };
        let sent = column_of_each(changes, SENT, AsArray::as_binary::<i32>)?;
        Ok(Some(Self { changes: values(changes)?, old: values(old)?, sent, sent_bit: plan.sent_bits[index] }))
    }

    fn value_of(&self, change: RowRef) -> Option<&[u8]> {
        let is_sent = has_bit(self.sent[change.batch].value(change.row), self.sent_bit?);
        self.changes.get(change).filter(|_| is_sent)
    }

    pub fn has_value(&self, change: RowRef) -> bool {
        self.value_of(change).is_some()
    }

    /// Where either has no value, nothing says that the change is late. Of equal changes in one run, the later counts.
    pub fn is_late(&self, change: RowRef, newest: Option<Newest>) -> bool {
        let Some(value) = self.value_of(change) else { return false };
        match newest {
            None => false,
            Some(Newest::InTable(row)) => self.old.get(row).is_some_and(|old| value <= old),
            Some(Newest::InChange(earlier)) => self.value_of(earlier).is_some_and(|earlier| value < earlier),
        }
    }
}
