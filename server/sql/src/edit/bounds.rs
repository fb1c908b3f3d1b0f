//! The range of a source's keys, by which a `MERGE INTO` skips the files that can hold no match, and the keys themselves.

use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::Accumulator;
use futures::TryStreamExt;
use lakerun_base::Result;
use lakerun_model::datum::Datum;
use lakerun_model::layout::Layout;
use lakerun_model::predicate::{Comparison, Predicate};
use lakerun_model::schema::{Field, Type, index_of};

use crate::errors::from_datafusion;
use crate::input::Input;
use crate::key_filter::KeyPart;

/// The type in which the two columns compare as they do in the table's statistics. `None` if there is none.
fn common_type(column: &Field, sent: &DataType) -> Option<Type> {
    match (&column.ty, sent) {
        (Type::Byte | Type::Short | Type::Int | Type::Long, _) if sent.is_signed_integer() => Some(Type::Long),
        (
            Type::Timestamp { zoned: true, nanos: false },
            DataType::Timestamp(arrow::datatypes::TimeUnit::Microsecond, Some(_)),
        ) => Some(column.ty.clone()),
        (ty @ (Type::Date | Type::String | Type::Decimal { .. } | Type::Timestamp { .. }), _) => {
            (ty.to_arrow() == *sent).then(|| ty.clone())
        }
        _ => None,
    }
}

/// Holds for every row of the table that equals a row of `source` in these pairs of columns.
/// It comes with the pairs that can be compared here.
pub(super) async fn of_matches(
    source: &Input,
    equal_columns: &[(String, String)],
    table: &Layout,
) -> Result<(Predicate, Vec<KeyPart>)> {
    let mut parts = Vec::new();
    let mut bounds = Vec::new();
    for (own, theirs) in equal_columns {
        let named: Vec<_> = source
            .schema
            .fields()
            .iter()
            .enumerate()
            .filter(|(_, field)| field.name().eq_ignore_ascii_case(theirs))
            .collect();
        let (Ok(Some(own)), [(index, sent)]) = (index_of(&table.fields, own), &named[..]) else { continue };
        let column = &table.fields[own];
        let Some(ty) = common_type(column, sent.data_type()) else { continue };
        let arrow_type = ty.to_arrow();
        parts.push(KeyPart { in_table: own, in_source: *index, common_type: arrow_type.clone() });
        let mut ends: [(Box<dyn Accumulator>, _); 2] = [
            (Box::new(MinAccumulator::try_new(&arrow_type).map_err(from_datafusion)?), Comparison::AtLeast),
            (Box::new(MaxAccumulator::try_new(&arrow_type).map_err(from_datafusion)?), Comparison::AtMost),
        ];
        let mut batches = source.read(vec![*index]);
        while let Some(batch) = batches.try_next().await? {
            let values = [cast(batch.column(0), &arrow_type)?];
            ends.iter_mut().try_for_each(|(end, _)| end.update_batch(&values)).map_err(from_datafusion)?;
        }
        for (mut end, comparison) in ends {
            let value = end.evaluate().and_then(|value| value.to_array()).map_err(from_datafusion)?;
            bounds.push(
                Datum::at(&value, &ty, 0)
                    .map_or(Predicate::NOTHING, |value| Predicate::Compare(column.id, comparison, value)),
            );
        }
    }
    Ok((Predicate::And(bounds), parts))
}
