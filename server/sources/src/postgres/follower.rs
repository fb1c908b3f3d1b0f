//! A table that follows the stream: its changes gather as text, and go into its run a batch at a time.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{
    ArrayBuilder, ArrayRef, BinaryBuilder, ListBuilder, NullBufferBuilder, RecordBatch, StringBuilder, StructArray,
};
use arrow::datatypes::{DataType, SchemaRef};
use lakerun_base::cpu::compute;
use lakerun_base::{Result, fail};
use lakerun_pipes::{Opening, Target, Writer};

use super::pgoutput::{Change, Relation, Tuple, Value};
use super::record::Followed;
use super::shape::Shape;
use super::values::column;

/// What a value takes beside its text.
const VALUE_BYTES: usize = 8;

/// Why a change cannot be followed.
#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    /// Its table has other columns by now, or had.
    UnknownColumns,
    /// It changes a row, and does not say which by a key.
    NoKey,
}

/// Changes in the order of the run's columns.
struct Rows {
    columns: Vec<BinaryBuilder>,
    operations: StringBuilder,
    unsent: ListBuilder<StringBuilder>,
    previous_key: Vec<BinaryBuilder>,
    has_previous_key: NullBufferBuilder,
}

impl Rows {
    fn new(width: usize, key_width: usize) -> Self {
        let builders = |count| (0..count).map(|_| BinaryBuilder::with_capacity(0, 0)).collect();
        Self {
            columns: builders(width),
            operations: StringBuilder::with_capacity(0, 0),
            unsent: ListBuilder::with_capacity(StringBuilder::with_capacity(0, 0), 0),
            previous_key: builders(key_width),
            has_previous_key: NullBufferBuilder::new(0),
        }
    }

    fn finish(mut self, schema: SchemaRef) -> Result<RecordBatch> {
        let columns = self.columns.iter_mut().zip(schema.fields()).map(|(texts, field)| column(texts.finish(), field));
        let mut columns: Vec<ArrayRef> = columns.collect::<Result<_>>()?;
        if let Some(DataType::Struct(fields)) = schema.fields().get(columns.len() + 2).map(|field| field.data_type()) {
            let parts = self.previous_key.iter_mut().zip(fields).map(|(texts, field)| column(texts.finish(), field));
            let key =
                StructArray::try_new(fields.clone(), parts.collect::<Result<_>>()?, self.has_previous_key.finish())?;
            columns.extend([
                Arc::new(self.operations.finish()) as _,
                Arc::new(self.unsent.finish()) as _,
                Arc::new(key) as _,
            ]);
        }
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}

pub struct Follower {
    pub target: Target,
    pub followed: Followed,
    /// It has met [`Obstacle::UnknownColumns`], and takes nothing more until the catalog has been read.
    pub is_lost: bool,
    /// Since the last commit.
    pub waiting_events: u64,
    pub gathered_bytes: usize,
    /// The partitions that the stream has had rows of.
    pub partitions: HashSet<u32>,
    /// By a tuple's width, where it has each of the table's columns.
    places: HashMap<usize, Vec<Option<usize>>>,
    /// Indices of the table's columns.
    key: Vec<usize>,
    rows: Rows,
}

impl Follower {
    pub fn new(target: Target, followed: Followed) -> Self {
        let numbers = followed.shape.numbers();
        let place_in = |all: &[i16], number: &i16| all.iter().position(|own| own == number);
        let sent = followed.earlier.iter().map(|earlier| &earlier.numbers).chain([&numbers]);
        let places =
            sent.map(|sent| (sent.len(), numbers.iter().map(|number| place_in(sent, number)).collect())).collect();
        let key: Vec<_> = followed.shape.key.iter().filter_map(|number| place_in(&numbers, number)).collect();
        let rows = Rows::new(numbers.len(), key.len());
        Self {
            target,
            followed,
            is_lost: false,
            waiting_events: 0,
            gathered_bytes: 0,
            partitions: HashSet::new(),
            places,
            key,
            rows,
        }
    }

    /// Takes over what a look has found, where the columns are as they were.
    pub fn refresh(&mut self, followed: &Followed) {
        let widths: Vec<_> = followed.earlier.iter().map(|earlier| earlier.numbers.len()).collect();
        self.places.retain(|width, _| *width == followed.shape.columns.len() || widths.contains(width));
        self.followed.shape = followed.shape.clone();
        self.followed.earlier.clone_from(&followed.earlier);
    }

    pub fn has_met_other_partition(&self, shape: &Shape) -> bool {
        self.partitions.iter().any(|oid| shape.files.iter().all(|file| file.table != *oid))
    }

    /// Whether the stream tells the rows apart as the shape does. A key may be changed, and changed back, between looks.
    pub fn has_key_of(&self, relation: &Relation) -> bool {
        let Some(places) = self.places.get(&relation.is_in_key.len()) else { return true };
        let is_in_key = |place| self.key.iter().any(|index| places[*index] == Some(place));
        let has_same_columns = relation.is_in_key.iter().enumerate().all(|(place, flag)| *flag == is_in_key(place));
        relation.identity == self.followed.shape.identity && (relation.identity == 'f' || has_same_columns)
    }

    pub fn take(&mut self, Change { is_insert, old, new }: &Change) -> Result<(), Obstacle> {
        let width = new.as_ref().or(old.as_ref()).map_or(0, Vec::len);
        let places = self.places.get(&width).ok_or(Obstacle::UnknownColumns)?;
        fn value<'a>(tuple: &Option<Tuple<'a>>, place: Option<usize>) -> Value<'a> {
            tuple.as_ref().zip(place).and_then(|(tuple, place)| tuple.get(place).copied()).unwrap_or(Value::Null)
        }
        let has_old_key = self.key.iter().all(|index| matches!(value(old, places[*index]), Value::Text(_)));
        if !is_insert && (self.key.is_empty() || (old.is_some() && !has_old_key)) {
            return Err(Obstacle::NoKey);
        }
        let rows = &mut self.rows;
        for (index, (texts, place)) in rows.columns.iter_mut().zip(places).enumerate() {
            let now = match (value(new, *place), value(old, *place)) {
                (Value::Unchanged, before @ Value::Text(_)) => before,
                (_, before) if new.is_none() && self.key.contains(&index) => before,
                (now, _) => now,
            };
            self.gathered_bytes += VALUE_BYTES;
            match now {
                Value::Text(text) => {
                    self.gathered_bytes += text.len();
                    texts.append_value(text);
                }
                Value::Null => texts.append_null(),
                Value::Unchanged => {
                    rows.unsent.values().append_value(&self.followed.shape.columns[index].name);
                    texts.append_null();
                }
            }
        }
        rows.unsent.append(true);
        rows.operations.append_value(match (is_insert, new) {
            (true, _) => "insert",
            (false, Some(_)) => "update",
            (false, None) => "delete",
        });
        let has_previous_key = old.is_some() && new.is_some();
        rows.has_previous_key.append(has_previous_key);
        for (texts, index) in rows.previous_key.iter_mut().zip(&self.key) {
            match value(old, places[*index]) {
                Value::Text(text) if has_previous_key => texts.append_value(text),
                _ => texts.append_null(),
            }
        }
        self.waiting_events += 1;
        Ok(())
    }

    fn take_rows(&mut self) -> Rows {
        self.gathered_bytes = 0;
        std::mem::replace(&mut self.rows, Rows::new(self.followed.shape.columns.len(), self.key.len()))
    }

    /// Writes what has gathered into the run, which it begins if need be.
    pub async fn flush(&mut self, writer: &Writer) -> Result<()> {
        if self.rows.operations.len() == 0 {
            return Ok(());
        }
        let rows = self.take_rows();
        if self.target.open.is_none() {
            let keys = Some(self.followed.shape.key_names()).filter(|keys| !keys.is_empty());
            self.target.open(writer, Opening { keys, ..Opening::default() }).await?;
            if !self.target.current_layout().is_some_and(|layout| self.followed.shape.is_shape_of(layout)) {
                fail!(SchemaMismatch, "its columns were changed in the lake");
            } else if self.followed.is_undone(&writer.runs, &self.target.place).await? {
                fail!(SchemaMismatch, "it was dropped or restored in the lake");
            }
        }
        let schema = self.target.run_schema()?;
        self.target.write_rows(compute(move || rows.finish(schema)).await?).await
    }

    /// Forgets every change since the last commit.
    pub async fn discard(&mut self, writer: &Writer, why: &str) -> Result<()> {
        self.take_rows();
        self.waiting_events = 0;
        self.is_lost = false;
        self.partitions.clear();
        self.target.discard(writer, why).await
    }
}
