//! JSON values as Arrow columns. Numbers are taken as their text, so none is rounded.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow::array::{ArrayRef, ListArray, MapArray, StringArray, StructArray, new_null_array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, Fields};
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::shape::{Members, Shape, convert};
use crate::variants;

const MAX_DEPTH: usize = 32;

/// Collects an object's members in order.
struct Entries;

impl<'a> Visitor<'a> for Entries {
    type Value = Vec<(String, &'a RawValue)>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

pub fn entries(object: &RawValue) -> Result<Vec<(String, &RawValue)>> {
    Ok(serde_json::Deserializer::from_str(object.get()).deserialize_map(Entries)?)
}

pub fn items(array: &RawValue) -> Result<Vec<&RawValue>> {
    Ok(serde_json::from_str(array.get())?)
}

pub fn observe_members(members: &mut Members, object: &RawValue, depth: usize) -> Result<()> {
    let entries = entries(object)?;
    let mut seen = HashSet::new();
    for (name, value) in &entries {
        ensure!(seen.insert(name), "the key {name:?} appears twice");
        observe(members.entry(name), value, depth + 1)?;
    }
    Ok(())
}

pub fn observe(shape: &mut Shape, value: &RawValue, depth: usize) -> Result<()> {
    ensure!(depth <= MAX_DEPTH, "it nests deeper than {MAX_DEPTH}");
    let text = value.get();
    shape.widen(match text.as_bytes() {
        [b'n', ..] => Shape::Null,
        [b't' | b'f', ..] => Shape::Bool,
        [b'"', ..] => Shape::of_moment(&text[1..text.len() - 1]).unwrap_or(Shape::Text),
        [b'[', ..] => Shape::List(Default::default()),
        [b'{', ..] => Shape::Struct(Default::default()),
        _ => Shape::of_number(text).unwrap_or(Shape::Text),
    });
    match shape {
        _ if text == "null" => Ok(()),
        Shape::List(item) => items(value)?.into_iter().try_for_each(|value| observe(item, value, depth + 1)),
        Shape::Struct(members) => observe_members(members, value, depth),
        _ => Ok(()),
    }
}

type Values<'a> = Vec<Option<&'a RawValue>>;

pub fn columns(objects: &[Option<&RawValue>], fields: &Fields) -> Result<Vec<ArrayRef>> {
    let mut values: HashMap<_, Values> =
        fields.iter().map(|field| (field.name().clone(), vec![None; objects.len()])).collect();
    for (row, object) in objects.iter().enumerate() {
        for (name, value) in object.map(entries).transpose()?.unwrap_or_default() {
            values.get_mut(&name).context("the file changed while it was being read")?[row] = Some(value);
        }
    }
    fields.iter().map(|field| column_of(values.remove(field.name()).unwrap_or_default(), field)).collect()
}

/// A variant's values go as they were written, so that the string `"1"` stays apart from the number.
fn column_of(values: Values, field: &Field) -> Result<ArrayRef> {
    if !variants::is_json(field) {
        return column(values, field.data_type());
    }
    let texts = values.into_iter().map(|value| value.map(RawValue::get).filter(|text| *text != "null"));
    Ok(Arc::new(texts.collect::<StringArray>()))
}

pub fn column(mut values: Values, data_type: &DataType) -> Result<ArrayRef> {
    values.iter_mut().for_each(|value| _ = value.take_if(|value| value.get() == "null"));
    if values.iter().all(Option::is_none) {
        return Ok(new_null_array(data_type, values.len()));
    }
    let nulls = Some(values.iter().map(Option::is_some).collect::<NullBuffer>());
    Ok(match data_type {
        DataType::Struct(fields) => {
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns(&values, fields)?, nulls, values.len())?)
        }
        DataType::List(item) => {
            let lists = values.iter().map(|value| value.map_or(Ok(vec![]), items)).collect::<Result<Vec<_>>>()?;
            let offsets = OffsetBuffer::from_lengths(lists.iter().map(Vec::len));
            let items = column_of(lists.into_iter().flatten().map(Some).collect(), item)?;
            Arc::new(ListArray::try_new(item.clone(), offsets, items, nulls)?)
        }
        DataType::Map(field, _) => {
            let DataType::Struct(pair) = field.data_type() else { bail!("a map has no entries") };
            let maps = values.iter().map(|value| value.map_or(Ok(vec![]), entries)).collect::<Result<Vec<_>>>()?;
            let offsets = OffsetBuffer::from_lengths(maps.iter().map(Vec::len));
            let (keys, values): (Vec<_>, _) = maps.into_iter().flatten().map(|(key, value)| (key, Some(value))).unzip();
            let both = vec![Arc::new(StringArray::from(keys)), column(values, pair[1].data_type())?];
            Arc::new(MapArray::try_new(
                field.clone(),
                offsets,
                StructArray::try_new(pair.clone(), both, None)?,
                nulls,
                false,
            )?)
        }
        _ => {
            convert(values.into_iter().map(|value| value.map(text_of).transpose()).collect::<Result<_>>()?, data_type)?
        }
    })
}

/// A string's content, or any other value as it was written.
pub fn text_of(value: &RawValue) -> Result<Cow<'_, str>> {
    Ok(if value.get().starts_with('"') {
        serde_json::from_str::<String>(value.get())?.into()
    } else {
        value.get().into()
    })
}
