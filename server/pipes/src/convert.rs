//! From events to rows of their target table: mapped, converted, and with the bad ones set apart.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, ListBuilder, RecordBatch, StringArray, StringBuilder, StructArray,
    new_null_array,
};
use arrow::compute::{is_null, nullif};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use lakerun_base::envelope::{PREVIOUS_KEY, UNSENT, source_name};
use lakerun_base::error::quoted;
use lakerun_base::{Error, Reason, Result, error, fail};
use lakerun_ledger::PipeDefinition;
use lakerun_model::layout::Layout;
use lakerun_model::schema;
use lakerun_model::schema::{Type, index_of};
use lakerun_rows::write::Trial;
use lakerun_tables::merge::{ChangeEncoder, MergeOptions, null_in_deletes};

use crate::envelope::Events;
use crate::mapper::Mapper;

const OPERATION_COLUMN: &str = "_lakerun_operation";
const UNSENT_COLUMN: &str = "_lakerun_unsent";
const PREVIOUS_COLUMN: &str = "_lakerun_previous";

pub(crate) fn merge_options(definition: &PipeDefinition, keys: Vec<String>) -> MergeOptions {
    MergeOptions {
        operation_column: Some(OPERATION_COLUMN.into()),
        unsent_column: Some(UNSENT_COLUMN.into()),
        previous_key_column: Some(PREVIOUS_COLUMN.into()),
        newer_by: definition.order_column.clone(),
        staging_location: definition.staging_location.clone(),
        keys,
        ..MergeOptions::default()
    }
}

/// The one schema in which all events for a table go into its run.
pub(crate) fn run_schema(layout: &Layout, merge: Option<&MergeOptions>) -> Result<SchemaRef> {
    let mut fields: Vec<_> = layout.fields.iter().map(|field| field.to_arrow().with_nullable(true)).collect();
    if let Some(merge) = merge {
        let key = merge.key_indices(layout)?.into_iter().map(|index| fields[index].clone());
        let previous = Field::new_struct(PREVIOUS_COLUMN, key.collect::<Vec<_>>(), true);
        let unsent = Field::new(UNSENT_COLUMN, DataType::new_list(DataType::Utf8, true), true);
        fields.extend([Field::new(OPERATION_COLUMN, DataType::Utf8, true), unsent, previous]);
    }
    Ok(Schema::new(fields).into())
}

/// Rows in the run's schema, with the events that they come from.
pub(crate) struct Converted {
    pub events: Events,
    pub rows: RecordBatch,
}

pub(crate) struct Conversions {
    pub good: Vec<Converted>,
    /// Single events, each with its fault.
    pub bad: Vec<(Events, Error)>,
}

pub(crate) struct Converter {
    mapper: Mapper,
    /// Which of the mapped columns the table has.
    kept: Vec<usize>,
    trial: Trial,
    schema: SchemaRef,
    merging: Option<Merging>,
}

struct Merging {
    encoder: ChangeEncoder,
    table: Layout,
    keys: Vec<usize>,
    /// Which of the mapped columns are the key's.
    sent_keys: Vec<usize>,
    /// The columns that every event leaves as they are.
    absent: Vec<String>,
}

fn deletes_in(operations: &StringArray) -> BooleanArray {
    BooleanArray::from_unary(operations, |name| name == "delete")
}

impl Converter {
    /// Columns that the table lacks are left out.
    pub fn new(mapper: Mapper, events: &Events, layout: &Layout, merge: Option<&MergeOptions>) -> Result<Self> {
        let fields = mapper.fields(events)?;
        let schema = run_schema(layout, merge)?;
        let is_kept = |index: &usize| !matches!(index_of(&layout.fields, fields[*index].name()), Ok(None));
        let mut kept: Vec<_> = (0..fields.len()).filter(is_kept).collect();
        let keys = merge.map(|merge| merge.key_indices(layout)).transpose()?.unwrap_or_default();
        let is_key = |index: &usize| matches!(index_of(&layout.fields, fields[*index].name()), Ok(Some(index)) if keys.contains(&index));
        let sent_keys: Vec<_> = kept.iter().copied().filter(is_key).collect();
        // A delete needs only its key, so not even the types of its other columns matter.
        if merge.is_some() && events.operations().is_ok_and(|names| deletes_in(&names).false_count() == 0) {
            kept.clone_from(&sent_keys);
        }
        let sent = Schema::new(fields).project(&kept)?;
        let conversion = &mapper.definition.conversion;
        let Some(merge) = merge else {
            return Ok(Self {
                trial: Trial::new(&sent, &layout.before_numbering(), conversion)?,
                merging: None,
                mapper,
                kept,
                schema,
            });
        };
        // A delete has only its key. The other rules are applied to whole rows, in the commit.
        let optional = layout.fields.iter().map(|field| schema::Field { required: false, ..field.clone() });
        let table = Layout { fields: optional.collect(), rules: vec![], ..layout.clone() };
        let trial = Trial::new(&sent, &table, conversion)?;
        if let Some(key) = keys.iter().find(|key| !trial.is_sent(**key)) {
            fail!(SchemaMismatch, "the events lack the key column {}", quoted(&layout.fields[*key].name));
        }
        let stays = |field: &schema::Field| {
            mapper.definition.partial_records
                || layout.generates(field)
                || layout.identity_of(field).is_some()
                || matches!(field.ty, Type::Opaque(_))
        };
        let absent = layout.fields.iter().enumerate().filter(|(index, field)| !trial.is_sent(*index) && stays(field));
        let absent = absent.map(|(_, field)| field.name.clone()).collect();
        let encoder = ChangeEncoder::new(merge, &schema, layout, conversion)?;
        let merging = Merging { encoder, table, keys, sent_keys, absent };
        Ok(Self { merging: Some(merging), mapper, kept, trial, schema })
    }

    /// Halves the events until each bad one stands alone. Stops after `most_bad` of them.
    pub fn convert(&self, events: Events, most_bad: usize) -> Result<Conversions> {
        let mut waiting = vec![events];
        let mut good = Vec::new();
        let mut bad = Vec::new();
        while let Some(events) = waiting.pop().filter(|_| bad.len() < most_bad) {
            match self.rows(&events) {
                Ok(rows) => good.push(Converted { events, rows }),
                Err(error) if error.reason != Reason::BadValue => return Err(error),
                Err(error) if events.len() == 1 => bad.push((events, error.without_row())),
                Err(_) => {
                    let half = events.len() / 2;
                    waiting.extend([events.slice(half..events.len()), events.slice(0..half)].into_iter().flatten());
                }
            }
        }
        Ok(Conversions { good, bad })
    }

    fn rows(&self, events: &Events) -> Result<RecordBatch> {
        let mapped = self.mapper.columns(events)?;
        let operations = events.operations()?;
        let deletes = deletes_in(&operations);
        let column = |index: &usize| match &self.merging {
            Some(merging) if !merging.sent_keys.contains(index) => null_in_deletes(&mapped[*index].1, &deletes),
            _ => Ok(mapped[*index].1.clone()),
        };
        let sent = self.kept.iter().map(column).collect::<Result<Vec<_>>>()?;
        let mut columns = self.trial.convert(&sent, events.len())?;
        let Some(merging) = &self.merging else { return Ok(RecordBatch::try_new(self.schema.clone(), columns)?) };
        columns.extend([Arc::new(operations), self.unsent(events, merging), self.previous_key(events, merging)?]);
        let rows = RecordBatch::try_new(self.schema.clone(), columns)?;
        merging.encoder.encode(&rows, 0).map(|_| rows)
    }

    fn unsent(&self, events: &Events, merging: &Merging) -> ArrayRef {
        let own = events.batch.column_by_name(UNSENT).map(|lists| lists.as_list::<i32>());
        let mut lists = ListBuilder::new(StringBuilder::new());
        for row in 0..events.len() {
            let names = own.filter(|own| own.is_valid(row) && own.value_length(row) > 0).map(|own| own.value(row));
            let names = names.iter().flat_map(|names| names.as_string::<i32>()).flatten();
            let known = |name: &&str| !matches!(index_of(&merging.table.fields, name), Ok(None));
            let names = names.map(|name| self.mapper.rule.renamed(name)).filter(known);
            lists.append_value(names.chain(merging.absent.iter().map(String::as_str)).map(Some));
        }
        Arc::new(lists.finish())
    }

    fn previous_key(&self, events: &Events, merging: &Merging) -> Result<ArrayRef> {
        let ty = self.schema.field(self.schema.fields().len() - 1).data_type();
        let own = events.batch.column_by_name(PREVIOUS_KEY).and_then(|own| own.as_struct_opt());
        let (Some(own), DataType::Struct(members)) = (own.filter(|own| own.null_count() < own.len()), ty) else {
            return Ok(new_null_array(ty, events.len()));
        };
        // The key's parts are mapped like the event's own, since one may be a literal or the source table's name.
        let replaced = |(field, array): (&Arc<Field>, &ArrayRef)| {
            let found = source_name(field.name()).and_then(|name| own.fields().find(name));
            let Some((index, member)) = found else { return Ok((Field::clone(field), array.clone())) };
            let part = own.column(index);
            let part = if part.data_type().is_null() { part.clone() } else { nullif(part, &is_null(own)?)? };
            Ok((Field::clone(member).with_name(field.name()), part))
        };
        let pairs = events.batch.schema_ref().fields().iter().zip(events.batch.columns()).map(replaced);
        let (fields, columns): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
        let fields: Vec<_> = fields.into_iter().map(|field| field.with_nullable(true)).collect();
        let before = Events { batch: RecordBatch::try_new(Schema::new(fields).into(), columns)?, ..events.clone() };
        let mapped = self.mapper.columns(&before)?;
        let part = |index: &usize| {
            let is_key =
                |(field, _): &&(Field, _)| index_of(&merging.table.fields, field.name()).ok() == Some(Some(*index));
            mapped
                .iter()
                .find(is_key)
                .cloned()
                .ok_or_else(|| error!(SchemaMismatch, "{PREVIOUS_KEY} lacks part of the key"))
        };
        let (fields, parts): (Vec<_>, Vec<_>) = merging.keys.iter().map(part).collect::<Result<_>>()?;
        let key = merging.keys.iter().map(|index| merging.table.fields[*index].clone()).collect();
        let key = Layout { fields: key, partitioning: vec![], ..merging.table.clone() };
        let parts =
            Trial::new(&Schema::new(fields), &key, &self.mapper.definition.conversion)?.convert(&parts, own.len())?;
        Ok(Arc::new(StructArray::try_new(members.clone(), parts, own.nulls().cloned())?))
    }
}
