//! How the events of one source table get their target's columns, and which columns the target then needs.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, StringArray};
use arrow::datatypes::{DataType, Field, TimeUnit};
use lakerun_base::Result;
use lakerun_ledger::PipeDefinition;
use lakerun_model::layout::Layout;
use lakerun_tables::alter::Alteration;

use crate::envelope::Events;
use crate::mapping::{Origin, Rule};

/// Marks a column whose type is only a guess, which then never widens a table's. Text may name the type that a new
/// column should have.
const GUESSED_TYPE: &str = "lakerun.guessed_type";

impl Events {
    pub fn has_guessed_types(&self) -> bool {
        self.data().any(|(field, _)| field.metadata().contains_key(GUESSED_TYPE))
    }
}

pub(crate) struct Mapper {
    pub definition: Arc<PipeDefinition>,
    pub rule: Arc<Rule>,
    pub producer: String,
    pub now_ms: i64,
}

impl Mapper {
    /// The events' own columns that no entry of the rule takes or replaces, and then the rule's.
    pub fn columns(&self, events: &Events) -> Result<Vec<(Field, ArrayRef)>> {
        let own = [(&self.definition.operation_column, "operation"), (&self.definition.time_column, "time")];
        let own = own.into_iter().filter_map(|(name, field)| Some((name.clone()?, Origin::Metadata(field.into()))));
        let mapped: Vec<_> = self.rule.columns.iter().cloned().chain(own).collect();
        let is_mapped = |name: &str| mapped.iter().any(|(target, _)| target.eq_ignore_ascii_case(name));
        let by_name = events.data().filter(|(field, _)| !is_mapped(self.rule.renamed(field.name())));
        let mut columns: Vec<_> = by_name.map(|(field, array)| (field, array.clone())).collect();
        for (target, origin) in mapped {
            let array: ArrayRef = match origin {
                Origin::Column(name) => {
                    let found = events.data().find(|(field, _)| field.name().eq_ignore_ascii_case(&name));
                    columns.extend(found.map(|(field, array)| (field.with_name(target), array.clone())));
                    continue;
                }
                Origin::Metadata(name) => events.metadata(&name, &self.producer, self.now_ms)?,
                Origin::Text(text) => Arc::new(StringArray::from_iter_values(std::iter::repeat_n(text, events.len()))),
                Origin::Number(number) => Arc::new(Int64Array::from_value(number, events.len())),
            };
            let guessed = [(GUESSED_TYPE.into(), String::new())];
            columns.push((Field::new(target, array.data_type().clone(), true).with_metadata(guessed.into()), array));
        }
        Ok(columns)
    }

    pub fn fields(&self, events: &Events) -> Result<Vec<Field>> {
        let none =
            Events { positions: events.positions.slice(0, 0), batch: events.batch.slice(0, 0), ..events.clone() };
        Ok(self.columns(&none)?.into_iter().map(|(field, _)| field).collect())
    }

    /// The columns that a table needs for these events. One that has no type yet is left for later.
    pub fn wanted(&self, events: &Events) -> Result<Vec<Field>> {
        let wanted = |field: Field| {
            let ty = match field.metadata().get(GUESSED_TYPE).map(String::as_str) {
                Some("boolean") => DataType::Boolean,
                Some("long") => DataType::Int64,
                Some("double") => DataType::Float64,
                Some("date") => DataType::Date32,
                Some("timestamp") => DataType::Timestamp(TimeUnit::Microsecond, None),
                Some("timestamptz") => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
                _ => field.data_type().clone(),
            };
            (!ty.is_null()).then(|| field.with_data_type(ty).with_nullable(true))
        };
        Ok(self.fields(events)?.into_iter().filter_map(wanted).collect())
    }

    /// What the table needs before it can take these events.
    pub fn alterations(&self, events: &Events, layout: &Layout) -> Result<Vec<Alteration>> {
        let (guessed, known): (_, Vec<_>) =
            self.wanted(events)?.into_iter().partition(|field| field.metadata().contains_key(GUESSED_TYPE));
        let mut needed = Vec::new();
        for (columns, widens) in [(known, true), (guessed, false)] {
            let fit = Alteration::Fit { columns, widens };
            if fit.apply(layout)?.fields != layout.fields {
                needed.push(fit);
            }
        }
        Ok(needed)
    }
}
