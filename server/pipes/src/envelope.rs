//! Events as they arrive: a source table's columns, beside columns of the envelope that say what happened.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, StringArray, UInt32Array};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{CastOptions, cast, cast_with_options, filter_record_batch, take_record_batch};
use arrow::datatypes::{DataType, Field, Int64Type, TimeUnit, TimestampMicrosecondType};
use lakerun_base::envelope::{
    COLUMN, DATA_PREFIX, ERROR, KEYS, METADATA, NEW_NAME, OPERATION, POSITION, PREVIOUS_KEY, TABLE, TIME, UNSENT,
    source_name,
};
use lakerun_base::error::quoted;
use lakerun_base::{Reason, Result, error, fail};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SchemaChange {
    CreateTable,
    AddColumn,
    WidenColumn,
    RenameColumn,
    DropColumn,
    Truncate,
    DropTable,
}

const SCHEMA_CHANGES: [(&str, SchemaChange); 7] = [
    ("create_table", SchemaChange::CreateTable),
    ("add_column", SchemaChange::AddColumn),
    ("widen_column", SchemaChange::WidenColumn),
    ("rename_column", SchemaChange::RenameColumn),
    ("drop_column", SchemaChange::DropColumn),
    ("truncate", SchemaChange::Truncate),
    ("drop_table", SchemaChange::DropTable),
];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Rows,
    /// One event.
    Change(SchemaChange),
    /// One event, which has an error of its own or names no table.
    Bad,
}

/// Events of one source table, of one schema, in rising order of position. Never empty.
#[derive(Clone)]
pub(crate) struct Events {
    pub source: Arc<str>,
    pub kind: Kind,
    pub positions: ScalarBuffer<i64>,
    /// The envelope's columns have their plainest types.
    pub batch: RecordBatch,
}

/// The one type in which a column of the envelope is read, whatever type it was sent in.
fn plain_type(name: &str) -> Option<DataType> {
    match name {
        POSITION => Some(DataType::Int64),
        TABLE | OPERATION | COLUMN | NEW_NAME | ERROR => Some(DataType::Utf8),
        KEYS | UNSENT => Some(DataType::new_list(DataType::Utf8, true)),
        TIME => Some(DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))),
        _ => None,
    }
}

fn with_plain_envelope(batch: &RecordBatch) -> Result<RecordBatch> {
    let mut seen = HashSet::new();
    let convert = |(field, array): (&Arc<Field>, &ArrayRef)| {
        let name = field.name();
        let from = field.data_type();
        // A producer that puts the envelope before the source's columns may repeat a name.
        if source_name(name).is_none() && !seen.insert(name.clone()) {
            return Ok((Arc::new(Field::clone(field).with_name(format!("{DATA_PREFIX}{name}"))), array.clone()));
        }
        let is_inexact = (name == POSITION && !from.is_integer()) || (name == TIME && from.is_numeric());
        let is_no_struct = [PREVIOUS_KEY, METADATA].contains(&name.as_str()) && !matches!(from, DataType::Struct(_));
        if is_inexact || (is_no_struct && !from.is_null()) {
            fail!(InvalidRequest, "the events' column {name} cannot be {from}");
        }
        let Some(ty) = plain_type(name) else { return Ok((field.clone(), array.clone())) };
        let converted = cast_with_options(array, &ty, &CastOptions { safe: false, ..Default::default() });
        let refusal = |cause| Reason::InvalidRequest.because(cause).about(format!("the events' column {name}"));
        Ok((Arc::new(Field::new(name, ty, true)), converted.map_err(refusal)?))
    };
    let pairs = batch.schema_ref().fields().iter().zip(batch.columns());
    let (fields, columns): (Vec<_>, Vec<_>) = pairs.map(convert).collect::<Result<_>>()?;
    Ok(RecordBatch::try_new(arrow::datatypes::Schema::new(fields).into(), columns)?)
}

fn texts<'a>(batch: &'a RecordBatch, name: &str) -> impl Fn(usize) -> Option<&'a str> + use<'a> {
    let texts = batch.column_by_name(name).map(|array| array.as_string::<i32>());
    move |row| texts.filter(|texts| texts.is_valid(row)).map(|texts| texts.value(row))
}

/// Rows of a batch that will be one [`Events`].
struct Group<'a> {
    source: &'a str,
    kind: Kind,
    rows: Vec<u32>,
}

fn schema_change_named(operation: &str) -> Option<SchemaChange> {
    SCHEMA_CHANGES.iter().find(|(name, _)| name.eq_ignore_ascii_case(operation)).map(|(_, change)| *change)
}

/// One group for the rows of each source table, and one for each other event.
fn groups_in(batch: &RecordBatch) -> Vec<Group<'_>> {
    let [table, operation, error] = [TABLE, OPERATION, ERROR].map(|name| texts(batch, name));
    let mut groups = Vec::<Group>::new();
    let mut group_of_source = HashMap::new();
    for row in 0..batch.num_rows() {
        let source = table(row).unwrap_or_default();
        let kind = if error(row).is_some() || !source.contains('.') {
            Kind::Bad
        } else {
            operation(row).and_then(schema_change_named).map_or(Kind::Rows, Kind::Change)
        };
        let new_index = groups.len();
        let index = match groups.last() {
            _ if kind != Kind::Rows => new_index,
            // Most events are of the same table as the one before, which saves a look-up.
            Some(last) if last.kind == Kind::Rows && last.source == source => new_index - 1,
            _ => *group_of_source.entry(source).or_insert(new_index),
        };
        if index == new_index {
            groups.push(Group { source, kind, rows: vec![] });
        }
        groups[index].rows.push(row as u32);
    }
    groups
}

impl Events {
    /// Takes a batch apart by source table, with each schema change and each bad event alone.
    pub fn split(batch: &RecordBatch) -> Result<Vec<Self>> {
        if batch.num_rows() == 0 {
            return Ok(vec![]);
        }
        if let Some(name) = [TABLE, POSITION].into_iter().find(|name| batch.column_by_name(name).is_none()) {
            fail!(InvalidRequest, "the events have no column {name}");
        }
        let batch = with_plain_envelope(batch)?;
        let positions = positions_in(&batch);
        if positions.null_count() > 0 || !positions.values().is_sorted_by(|a, b| a < b) {
            fail!(InvalidRequest, "{POSITION} must rise from each event of a batch to the next, and is never null");
        }
        let take = |Group { source, kind, rows }| {
            let own = if rows.len() == batch.num_rows() {
                batch.clone()
            } else {
                take_record_batch(&batch, &UInt32Array::from(rows))?
            };
            Ok(Self { source: source.into(), kind, positions: positions_in(&own).values().clone(), batch: own })
        };
        groups_in(&batch).into_iter().map(take).collect()
    }

    pub fn len(&self) -> usize {
        self.positions.len()
    }

    pub fn first(&self) -> i64 {
        self.positions[0]
    }

    pub fn last(&self) -> i64 {
        self.positions[self.len() - 1]
    }

    pub fn slice(&self, rows: std::ops::Range<usize>) -> Option<Self> {
        (!rows.is_empty()).then(|| Self {
            positions: self.positions.slice(rows.start, rows.len()),
            batch: self.batch.slice(rows.start, rows.len()),
            ..self.clone()
        })
    }

    /// The events up to and including `position`, and those after it.
    pub fn cut(&self, position: Option<i64>) -> [Option<Self>; 2] {
        let at = self.positions.partition_point(|own| Some(*own) <= position);
        [self.slice(0..at), self.slice(at..self.len())]
    }

    /// The events whose positions `keeps` takes.
    pub fn filter(self, keeps: impl Fn(i64) -> bool) -> Result<Option<Self>> {
        let kept = BooleanArray::from_iter(self.positions.iter().map(|position| Some(keeps(*position))));
        let batch = filter_record_batch(&self.batch, &kept)?;
        Ok((batch.num_rows() > 0).then(|| Self { positions: positions_in(&batch).values().clone(), batch, ..self }))
    }

    /// The source table's own columns, under its own names.
    pub fn data(&self) -> impl Iterator<Item = (Field, &ArrayRef)> {
        let pairs = self.batch.schema_ref().fields().iter().zip(self.batch.columns());
        pairs.filter_map(|(field, array)| Some((Field::clone(field).with_name(source_name(field.name())?), array)))
    }

    /// Of the first event.
    pub fn text(&self, column: &str) -> Option<&str> {
        texts(&self.batch, column)(0)
    }

    pub fn needed_text(&self, column: &str) -> Result<&str> {
        self.text(column).filter(|text| !text.is_empty()).ok_or_else(|| error!(BadValue, "the event has no {column}"))
    }

    pub fn keys(&self) -> Vec<String> {
        let keys = self.batch.column_by_name(KEYS).and_then(|lists| lists.as_list::<i32>().iter().next()?);
        keys.iter().flat_map(|keys| keys.as_string::<i32>()).flatten().map(Into::into).collect()
    }

    pub fn time_ms(&self) -> Option<i64> {
        Some(self.batch.column_by_name(TIME)?.as_primitive::<TimestampMicrosecondType>().iter().next()?? / 1000)
    }

    /// Each event's operation in full: `insert`, `update` or `delete`.
    pub fn operations(&self) -> Result<StringArray> {
        let sent = texts(&self.batch, OPERATION);
        let name = |row| {
            let name = sent(row).unwrap_or("insert");
            match lakerun_tables::merge::is_delete(name) {
                Some(true) => Ok("delete"),
                Some(false) => Ok(if name.starts_with(['u', 'U']) { "update" } else { "insert" }),
                None => Err(error!(BadValue, "{OPERATION} {} is no operation that a pipe knows", quoted(name))),
            }
        };
        Ok((0..self.len()).map(name).collect::<Result<Vec<_>>>()?.into())
    }

    /// What `@METADATA(name)` gives. `now_ms` stands in for the time of an event that has none.
    pub fn metadata(&self, name: &str, producer: &str, now_ms: i64) -> Result<ArrayRef> {
        let repeated =
            |text| Arc::new(StringArray::from_iter_values(std::iter::repeat_n(text, self.len()))) as ArrayRef;
        let own = self.batch.column_by_name(METADATA).and_then(|own| own.as_struct_opt());
        let member =
            own.and_then(|own| Some((own, own.column_names().iter().position(|it| it.eq_ignore_ascii_case(name))?)));
        Ok(match (member, name.to_lowercase().as_str()) {
            (Some((own, at)), _) if own.null_count() == 0 || own.column(at).data_type().is_null() => {
                own.column(at).clone()
            }
            (Some((own, at)), _) => arrow::compute::nullif(own.column(at), &arrow::compute::is_null(own)?)?,
            (_, "table") => repeated(&*self.source),
            (_, "producer") => repeated(producer),
            (_, "operation") => Arc::new(self.operations()?),
            (_, "position") => Arc::new(Int64Array::new(self.positions.clone(), None)),
            (_, "time") => {
                let sent =
                    self.batch.column_by_name(TIME).map(|times| times.as_primitive::<TimestampMicrosecondType>());
                let time = |row| sent.filter(|sent| sent.is_valid(row)).map_or(now_ms * 1000, |sent| sent.value(row));
                cast(
                    &Int64Array::from_iter_values((0..self.len()).map(time)),
                    &plain_type(TIME).unwrap_or(DataType::Null),
                )?
            }
            _ => arrow::array::new_null_array(&DataType::Null, self.len()),
        })
    }
}

fn positions_in(batch: &RecordBatch) -> Int64Array {
    let positions = batch.column_by_name(POSITION).and_then(|array| array.as_primitive_opt::<Int64Type>());
    positions.cloned().unwrap_or_else(|| Int64Array::new_null(batch.num_rows()))
}
