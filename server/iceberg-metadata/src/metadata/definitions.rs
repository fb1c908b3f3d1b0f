//! Adds a client's schemas, partition specs and sort orders. One that the table has already keeps its id.

use std::collections::HashSet;

use iceberg::spec::{FormatVersion, UnboundPartitionSpec};
use lakerun_base::error::quoted;
use lakerun_base::{Result, error, fail};
use lakerun_model::schema::{Field, Type, descendants};
use lakerun_model::transform::Transform;
use serde_json::{Value, json};

use super::document::Metadata;
use super::entries::{SortOrder, Verbatim};
use crate::schema::{SchemaJson, SpecJson, stand_in_schema};

fn check_members(fields: &[&Field]) -> Result<()> {
    let mut names = HashSet::new();
    for field in fields {
        if !names.insert(&field.name) {
            fail!(InvalidRequest, "the schema has two fields named {}", quoted(&field.name));
        }
        check_members(&field.ty.children())?;
    }
    Ok(())
}

/// `are_always_there` unless the fields are in a list, a map or an optional struct.
fn check_identifiers(fields: &[&Field], are_always_there: bool) -> Result<()> {
    for field in fields {
        let is_there = are_always_there && field.required;
        let is_comparable = field.ty.is_simple() && !matches!(field.ty, Type::Float | Type::Double);
        if field.identifier && !(is_there && is_comparable) {
            fail!(
                InvalidRequest,
                "the identifier field {} must be required, and of an exact type",
                quoted(&field.name)
            );
        }
        check_identifiers(&field.ty.children(), is_there && matches!(field.ty, Type::Struct(_)))?;
    }
    Ok(())
}

fn needs_version_3(ty: &Type) -> Result<bool> {
    Ok(match ty {
        Type::Variant | Type::Timestamp { nanos: true, .. } => true,
        Type::Opaque(name) if name == "unknown" || name.starts_with("geometry") || name.starts_with("geography") => {
            true
        }
        Type::Opaque(name) => fail!(InvalidRequest, "{} is no Iceberg type", quoted(name)),
        _ => false,
    })
}

impl Metadata {
    fn current_fields(&self) -> Result<Vec<Field>> {
        self.schema(self.current_schema_id())?.fields()
    }

    pub(super) fn add_schema(&mut self, json: &Value, last_column_id: Option<i64>) -> Result<i32> {
        let fields = serde_json::from_value::<SchemaJson>(json.clone())?.fields()?;
        check_members(&Vec::from_iter(&fields))?;
        check_identifiers(&Vec::from_iter(&fields), true)?;
        stand_in_schema(&fields, 0)?;
        let mut last_id = self.last_column_id().max(last_column_id.and_then(|id| id.try_into().ok()).unwrap_or(0));
        for field in descendants(&fields) {
            last_id = last_id.max(field.id);
            if needs_version_3(&field.ty)? && self.format_version < FormatVersion::V3 {
                fail!(InvalidRequest, "column {} has a type that needs format-version 3", quoted(&field.name));
            }
        }
        self.last_column_id = Some(last_id);
        let equal = self.schemas.iter().find(|schema| schema.fields().is_ok_and(|own| own == fields));
        if let Some(id) = equal.and_then(SchemaJson::id) {
            return Ok(id);
        }
        let id = self.schemas.iter().filter_map(SchemaJson::id).max().map_or(0, |highest| highest.saturating_add(1));
        self.schemas.push(SchemaJson::new(&fields, id));
        Ok(id)
    }

    pub(super) fn add_spec(&mut self, spec: &UnboundPartitionSpec, json: &Value) -> Result<i32> {
        let columns = self.current_fields()?;
        let mut last_id = self.last_partition_id();
        let mut names = HashSet::new();
        let mut ids = HashSet::new();
        let mut fields = Vec::new();
        for (field, json) in spec.fields().iter().zip(json["fields"].as_array().into_iter().flatten()) {
            let transform = Transform::from(json["transform"].as_str().unwrap_or_default().to_owned());
            let source = descendants(&columns).into_iter().find(|column| column.id == field.source_id);
            if transform != Transform::Void && !source.is_some_and(|source| transform.applies_to(&source.ty)) {
                fail!(
                    InvalidRequest,
                    "the partition field {} has no column that its transform takes",
                    quoted(&field.name)
                );
            }
            if !names.insert(&field.name) {
                fail!(InvalidRequest, "two partition fields are named {}", quoted(&field.name));
            }
            let id = field.field_id.unwrap_or(last_id.saturating_add(1));
            if !ids.insert(id) {
                fail!(InvalidRequest, "two partition fields have the id {id}");
            }
            last_id = last_id.max(id);
            fields.push(
                json!({"name": field.name, "transform": transform, "source-id": field.source_id, "field-id": id}),
            );
        }
        let id = self.spec_ids().max().map_or(0, |highest| highest.saturating_add(1));
        let added = SpecJson::from(json!({"spec-id": id, "fields": fields}));
        let essence = |spec: &SpecJson| {
            let fields = spec.fields().ok()?.into_iter();
            Some(Vec::from_iter(fields.map(|field| (field.source_id, field.transform, field.name))))
        };
        if let Some(id) = self.partition_specs.iter().find(|own| essence(own) == essence(&added)).and_then(SpecJson::id)
        {
            return Ok(id);
        }
        self.last_partition_id = Some(last_id);
        self.partition_specs.push(added);
        Ok(id)
    }

    pub(super) fn add_sort_order(&mut self, json: &Value) -> Result<i64> {
        let order = |id: i64| Verbatim::new(&json!({"order-id": id, "fields": json["fields"]}));
        let added: Verbatim<SortOrder> = order(0)?;
        let keys = added.read().ok_or_else(|| error!(InvalidRequest, "a sort order cannot be read"))?.keys();
        let columns = self.current_fields()?;
        for key in &keys {
            let source = descendants(&columns).into_iter().find(|column| column.id == key.source_id);
            if let Some(source) = source.filter(|source| !key.transform.applies_to(&source.ty)) {
                fail!(InvalidRequest, "column {} cannot be sorted by that transform", quoted(&source.name));
            }
        }
        let orders: Vec<_> = self.sort_orders.iter().filter_map(Verbatim::read).collect();
        if let Some(equal) = orders.iter().find(|own| own.fields.len() == keys.len() && own.keys() == keys) {
            return Ok(equal.order_id);
        }
        let highest = orders.iter().map(|own| own.order_id).max().unwrap_or(0);
        let id = if keys.is_empty() { 0 } else { highest.saturating_add(1) };
        self.sort_orders.push(order(id)?);
        Ok(id)
    }

    /// Refuses a table whose partitioning or order names a column that it lacks. Fills in what readers insist on.
    pub(super) fn complete_definition(&mut self) -> Result<()> {
        let columns = self.current_fields()?;
        let ids: HashSet<_> = descendants(&columns).iter().map(|column| column.id).collect();
        let partitioning = self.partitioning(self.default_spec_id())?;
        let partition_ids =
            partitioning.iter().filter(|field| field.transform != Transform::Void).map(|field| field.source_id);
        if let Some(id) = partition_ids.chain(self.sort_column_ids().into_iter().flatten()).find(|id| !ids.contains(id))
        {
            fail!(InvalidRequest, "the table is partitioned or sorted by field {id}, which its schema lacks");
        }
        if self.default_sort_order().is_none() {
            self.default_sort_order_id = Some(self.add_sort_order(&json!({"fields": []}))?);
        }
        self.default_sort_order_id = Some(self.default_sort_order_id());
        self.last_partition_id = Some(self.last_partition_id());
        let is_version_1 = self.format_version == FormatVersion::V1;
        self.schema = Some(self.schema(self.current_schema_id())?.clone()).filter(|_| is_version_1);
        self.partition_spec = Some(self.spec(self.default_spec_id())?.fields_json().clone()).filter(|_| is_version_1);
        Ok(())
    }
}
