//! Metadata columns, which come from where a row is and not from its values. They have the ids that Iceberg
//! reserves for them.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::datatypes::Int64Type;
use lakerun_model::layout::Layout;
use lakerun_model::schema::{Field, Type};
use lakerun_model::view::DataFile;

#[derive(Clone, Copy)]
pub enum Virtual {
    /// The index of the row's file in the scan.
    File = 2_147_483_646,
    /// The row's number in its file, from zero.
    Position = 2_147_483_645,
    RowId = 2_147_483_540,
    LastUpdate = 2_147_483_539,
}

impl Virtual {
    pub fn name(self) -> &'static str {
        match self {
            Self::File => "_lakerun_file",
            Self::Position => "_lakerun_position",
            Self::RowId => "_lakerun_row_id",
            Self::LastUpdate => "_lakerun_last_update",
        }
    }

    pub fn field(self) -> Field {
        Field::new(self as i32, self.name(), Type::Long, false)
    }

    /// A row's id and the number of its last update, as the files of this table hold them.
    pub fn lineage_fields(layout: &Layout) -> [Field; 2] {
        let reserved = ["_row_id", "_last_updated_sequence_number"].map(String::from);
        let [id, last_update] = layout.lineage_names.clone().unwrap_or(reserved);
        let by_name = layout.lineage_names.is_some();
        [(Self::RowId, id), (Self::LastUpdate, last_update)].map(|(column, name)| Field {
            physical_name: Some(name),
            by_name,
            ..column.field()
        })
    }

    pub(super) fn of(field: &Field) -> Option<Self> {
        [Self::File, Self::Position, Self::RowId, Self::LastUpdate]
            .into_iter()
            .find(|column| *column as i32 == field.id)
    }

    /// The column for the rows at these positions. A row inherits its lineage unless the file has `stored` it.
    pub(super) fn fill(
        self,
        stored: &ArrayRef,
        file_index: usize,
        file: &DataFile,
        positions: impl Iterator<Item = i64>,
    ) -> ArrayRef {
        if let Self::File = self {
            return Arc::new(Int64Array::from_value(file_index as i64, stored.len()));
        }

        let inherited = |position| match self {
            Self::RowId => Some(file.first_row_id? + position),
            _ => file.last_update,
        };
        match stored.as_primitive_opt::<Int64Type>().filter(|_| !matches!(self, Self::Position)) {
            Some(stored) => Arc::new(Int64Array::from_iter(
                stored.iter().zip(positions).map(|(value, position)| value.or(inherited(position))),
            )),
            None => Arc::new(Int64Array::from_iter_values(positions)),
        }
    }
}
