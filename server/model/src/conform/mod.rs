//! Fits a stream's columns to the table's: by name, and without changing any value.

mod number;
mod scalar;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, GenericListViewArray, ListArray, MapArray, OffsetSizeTrait, StringArray,
    StructArray, UInt64Array, new_null_array, timezone,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, nullif, take};
use arrow::datatypes::{DataType, Field as ArrowField, Fields};
use lakerun_base::error::quoted;
use lakerun_base::{Reason, Result, error, fail};
use serde::{Deserialize, Serialize};

use self::scalar::Scalar;
pub use crate::conform_error::ConformError;
use crate::datum::Datum;
use crate::format::Format;
use crate::schema::{Field, Type, child_path, index_of, is_uuid, list_element, map_entry, value_type};
use crate::variant;

/// A run's rules for converting. Stored in the ledger.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conversion {
    /// No conversion and no missing column.
    pub strict: bool,
    pub truncate_timestamps: bool,
    /// For timestamps without a zone that go into a column with one. UTC if absent.
    pub time_zone: Option<String>,
}

impl Conversion {
    pub fn check(&self) -> Result<()> {
        self.zone().map(drop)
    }

    fn zone(&self) -> Result<Option<timezone::Tz>> {
        let parse = |name: &str| name.parse().map_err(|_| error!(InvalidRequest, "{} is no time zone", quoted(name)));
        self.time_zone.as_deref().filter(|name| *name != "UTC").map(parse).transpose()
    }
}

type Fitted<T = ArrayRef> = Result<T, ConformError>;

/// How to make each field of a table or struct from the fields that were sent.
pub struct Members(Vec<Member>);

enum Member {
    Sent(usize, Node),
    /// With an array of one row, which is its default or null.
    Missing(ArrayRef),
}

/// How to convert one field that was sent.
struct Node {
    path: String,
    required: bool,
    target: DataType,
    shape: Shape,
}

enum Shape {
    AllNull,
    /// With the refusal of any other value.
    OnlyNulls(String),
    Scalar(Scalar),
    Variant,
    Struct(Members),
    List(Box<Node>),
    Map(Box<Node>, Box<Node>),
}

/// Decides, from schemas alone, how each column of a stream converts.
pub struct Planner<'a> {
    pub format: Format,
    pub conversion: &'a Conversion,
}

impl Planner<'_> {
    /// Refuses a schema that can never fit. The fields named in `computed` may be missing.
    pub fn members(&self, sent: &Fields, fields: &[Field], parent: &str, computed: &[&str]) -> Result<Members> {
        let mut sources = vec![None; fields.len()];
        for (index, source) in sent.iter().enumerate() {
            let path = quoted(&child_path(parent, source.name()));
            let Some(target) = index_of(fields, source.name())? else {
                let names: Vec<_> = fields.iter().take(20).map(|field| &field.name).collect();
                fail!(
                    SchemaMismatch,
                    "column {path} is not in the table, which has {names:?}; schema_evolution adds columns"
                );
            };
            if sources[target].is_some() {
                fail!(SchemaMismatch, "column {path} is sent twice, as {}", quoted(&fields[target].name));
            }
            sources[target] = Some(index);
        }
        let member = |(field, source): (&Field, Option<usize>)| {
            let path = child_path(parent, &field.name);
            let needed = (self.conversion.strict && !matches!(field.ty, Type::Opaque(_)))
                || (field.required && !field.has_default());
            match source {
                Some(index) => Ok(Member::Sent(index, self.node(&sent[index], field, path)?)),
                None if needed && !computed.contains(&field.name.as_str()) => {
                    let rule = if field.required { "is required" } else { "strict_schema is set" };
                    fail!(SchemaMismatch, "column {} is missing from the stream, and {rule}", quoted(&path))
                }
                None => field.default_value().map(Member::Missing),
            }
        };
        fields.iter().zip(sources).map(member).collect::<Result<_>>().map(Members)
    }

    fn node(&self, source: &ArrowField, field: &Field, path: String) -> Result<Node> {
        crate::extension::check_storage_is_value(source, &path)?;
        let sent = value_type(source.data_type());
        let child = |source, field: &Field| self.node(source, field, child_path(&path, &field.name)).map(Box::new);
        let exact = || match (Type::from_arrow(sent, is_uuid(source), self.format, &path), &field.ty) {
            (Ok(Type::Timestamp { zoned, .. }), Type::Timestamp { zoned: wanted, .. }) => zoned == *wanted,
            (natural, wanted) => natural.is_ok_and(|natural| natural == *wanted),
        };
        let shape = match (&field.ty, sent, list_element(sent), map_entry(sent)) {
            (Type::Struct(fields), DataType::Struct(sent), ..) => {
                Some(Shape::Struct(self.members(sent, fields, &path, &[])?))
            }
            // JSON text is no conversion: it is how a client without variants sends one.
            (Type::Variant, ..) if sent.is_string() || variant::has_parts(sent) => Some(Shape::Variant),
            (Type::List(element), _, Some(sent), _) => Some(Shape::List(child(sent, element)?)),
            (Type::Map(key, value), _, _, Some(sent)) => Some(Shape::Map(child(sent.0, key)?, child(sent.1, value)?)),
            _ if self.conversion.strict && !exact() => None,
            (_, DataType::Null, ..) => Some(Shape::AllNull),
            _ => Scalar::plan(sent, is_uuid(source), &field.ty, self.conversion)?.map(Shape::Scalar),
        };
        let refusal = |rule| {
            format!("column {} is {} in the table and {sent} in the stream, and {rule}", quoted(&path), field.ty)
        };
        let shape = match shape {
            Some(shape) => shape,
            None if self.conversion.strict => {
                fail!(SchemaMismatch, "{}", refusal("strict_schema allows no conversion"))
            }
            // pandas reads an empty column as floats.
            None if *sent == DataType::Float64 && field.ty.is_simple() => {
                Shape::OnlyNulls(refusal("it does not convert"))
            }
            None => fail!(SchemaMismatch, "{}", refusal("it does not convert")),
        };
        Ok(Node { path, required: field.required, target: field.ty.to_arrow(), shape })
    }
}

impl Members {
    pub fn is_sent(&self, index: usize) -> bool {
        matches!(self.0[index], Member::Sent(..))
    }

    /// `parent` marks the rows in which the struct around these fields is null.
    pub fn apply(&self, sent: &[ArrayRef], rows: usize, parent: Option<&NullBuffer>) -> Fitted<Vec<ArrayRef>> {
        let make = |member: &Member| match member {
            Member::Sent(index, node) => node.apply(&sent[*index], parent),
            Member::Missing(null) if null.logical_null_count() > 0 => Ok(new_null_array(null.data_type(), rows)),
            Member::Missing(default) => Ok(take(default, &UInt64Array::from_value(0, rows), None)?),
        };
        self.0.iter().map(make).collect()
    }
}

/// Expands dictionaries and runs.
fn plain(array: &ArrayRef) -> Result<ArrayRef> {
    match array.data_type() {
        DataType::Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            plain(&take(dictionary.values(), dictionary.keys(), None)?)
        }
        DataType::RunEndEncoded(_, values) => plain(&cast(array, values.data_type())?),
        _ => Ok(array.clone()),
    }
}

/// The elements of any kind of list or map, in order, with none left under a null or outside a slice.
fn elements(array: &dyn Array) -> Result<(OffsetBuffer<i32>, ArrayRef)> {
    fn by_offsets<O: OffsetSizeTrait>(offsets: &[O]) -> Vec<(usize, usize)> {
        offsets.windows(2).map(|pair| (pair[0].as_usize(), pair[1].as_usize() - pair[0].as_usize())).collect()
    }
    fn by_views<O: OffsetSizeTrait>(list: &GenericListViewArray<O>) -> (Vec<(usize, usize)>, ArrayRef) {
        let spans = list.value_offsets().iter().zip(list.value_sizes());
        (spans.map(|(start, size)| (start.as_usize(), size.as_usize())).collect(), list.values().clone())
    }
    let (mut spans, values): (_, ArrayRef) = match array.data_type() {
        DataType::List(_) => (by_offsets(array.as_list::<i32>().offsets()), array.as_list::<i32>().values().clone()),
        DataType::LargeList(_) => {
            (by_offsets(array.as_list::<i64>().offsets()), array.as_list::<i64>().values().clone())
        }
        DataType::ListView(_) => by_views(array.as_list_view::<i32>()),
        DataType::LargeListView(_) => by_views(array.as_list_view::<i64>()),
        DataType::FixedSizeList(_, size) => {
            let spans = (0..array.len()).map(|row| (row * *size as usize, *size as usize));
            (spans.collect(), array.as_fixed_size_list().values().clone())
        }
        _ => (by_offsets(array.as_map().offsets()), Arc::new(array.as_map().entries().clone())),
    };
    if let Some(nulls) = array.nulls() {
        for (span, is_valid) in spans.iter_mut().zip(nulls) {
            if !is_valid {
                span.1 = 0;
            }
        }
    }
    let offsets = OffsetBuffer::<i32>::from_lengths(spans.iter().map(|span| span.1));
    spans.retain(|span| span.1 > 0);
    if spans.windows(2).all(|pair| pair[0].0 + pair[0].1 == pair[1].0) {
        let total = offsets[array.len()] as usize;
        return Ok((offsets, values.slice(spans.first().map_or(0, |span| span.0), total)));
    }
    let indices = spans.iter().flat_map(|(start, size)| *start as u64..(start + size) as u64);
    Ok((offsets, take(&values, &UInt64Array::from_iter_values(indices), None)?))
}

impl Node {
    fn apply(&self, sent: &ArrayRef, parent: Option<&NullBuffer>) -> Fitted {
        let mut array = match self.shape {
            Shape::AllNull => new_null_array(&self.target, sent.len()),
            Shape::OnlyNulls(_) if sent.logical_null_count() == sent.len() => new_null_array(&self.target, sent.len()),
            Shape::OnlyNulls(ref refusal) => return Err(error!(SchemaMismatch, "{refusal}").into()),
            _ => plain(sent)?,
        };
        // Whatever lies under a null struct is not a value.
        if let Some(parent) = parent.filter(|_| array.data_type() != &DataType::Null) {
            array = nullif(&array, &BooleanArray::new(!parent.inner(), None))?;
        }
        if self.required && array.null_count() > parent.map_or(0, NullBuffer::null_count) {
            let at = (0..array.len()).find(|&at| array.is_null(at) && parent.is_none_or(|nulls| nulls.is_valid(at)));
            return Err(ConformError::value(
                &array,
                at.unwrap_or(0),
                &self.path,
                "is not allowed in a required column",
            ));
        }
        let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0).cloned();
        let in_row = |offsets: &OffsetBuffer<i32>, mut bad: ConformError| {
            if let ConformError::Value { at, .. } = &mut bad {
                *at = offsets.partition_point(|start| *start as usize <= *at) - 1;
            }
            bad
        };
        Ok(match (&self.shape, &self.target) {
            (Shape::Scalar(scalar), _) => scalar.apply(&array, &self.path)?,
            (Shape::Variant, _) => variant::from_sent(&array, &self.path)?,
            (Shape::Struct(members), DataType::Struct(fields)) => {
                let columns = members.apply(array.as_struct().columns(), array.len(), nulls.as_ref())?;
                Arc::new(StructArray::try_new(fields.clone(), columns, nulls)?)
            }
            (Shape::List(element), DataType::List(field)) => {
                let (offsets, values) = elements(&array)?;
                let values = element.apply(&values, None).map_err(|bad| in_row(&offsets, bad))?;
                Arc::new(ListArray::try_new(field.clone(), offsets, values, nulls)?)
            }
            (Shape::Map(key, value), DataType::Map(field, _)) => {
                let (offsets, entries) = elements(&array)?;
                let sent = [key, value].into_iter().zip(entries.as_struct().columns());
                let pair = sent.map(|(node, column)| node.apply(column, None)).collect::<Fitted<_>>();
                let DataType::Struct(fields) = field.data_type() else { fail!(Internal, "a map has no entries") };
                let entries = StructArray::try_new(fields.clone(), pair.map_err(|bad| in_row(&offsets, bad))?, None)?;
                Arc::new(MapArray::try_new(field.clone(), offsets, entries, nulls, false)?)
            }
            _ => array,
        })
    }
}

/// Makes values that an older file holds in a narrower type, or a finer unit, into `ty`.
pub fn convert(array: &ArrayRef, ty: &Type, column: &str) -> Result<ArrayRef> {
    let conversion = Conversion { truncate_timestamps: true, ..Conversion::default() };
    let Some(scalar) = Scalar::plan(array.data_type(), false, ty, &conversion)? else {
        fail!(CorruptTable, "column {} is {ty} in the table and {} here", quoted(column), array.data_type());
    };
    scalar.apply(array, column).map_err(|bad| bad.into_error(0).with_reason(Reason::CorruptTable))
}

/// Reads text as a value of `ty`, by the rules for a stream's text.
pub fn parse_datum(text: &str, ty: &Type) -> Option<Datum> {
    parse_datum_with(text, ty, &Conversion::default())
}

pub fn parse_datum_with(text: &str, ty: &Type, conversion: &Conversion) -> Option<Datum> {
    let scalar = Scalar::plan(&DataType::Utf8, false, ty, conversion).ok()??;
    let array: ArrayRef = Arc::new(StringArray::from(vec![text]));
    Datum::at(&scalar.apply(&array, "").ok()?, ty, 0)
}
