//! From a client's request for a table to the commit that creates it.

use std::collections::HashMap;

use lakerun_base::{Properties, Reason, Result, error, fail};
use lakerun_iceberg_metadata::schema::SchemaJson;
use lakerun_model::schema::{Field, descendants};
use serde::Deserialize;
use serde_json::{Value, json};

use super::ClientCommit;
use crate::layout::draft;
use crate::properties::FORMAT_VERSION;
use crate::table::IcebergTable;

/// As in Iceberg's Java library, whose writers would otherwise use gzip.
const DEFAULT_CODEC: (&str, &str) = ("write.parquet.compression-codec", "zstd");

/// The REST protocol's `CreateTableRequest`. The crate's type refuses the schemas of some tables.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct NewTable {
    pub name: String,
    location: Option<String>,
    schema: SchemaJson,
    #[serde(default)]
    partition_spec: Value,
    #[serde(default)]
    write_order: Value,
    pub stage_create: Option<bool>,
    properties: Option<Properties>,
}

fn forget_ids(field: &mut Field) {
    field.id = 0;
    field.ty.children_mut().into_iter().for_each(forget_ids);
}

/// The `fields` of a spec or an order, with their columns' new ids.
fn renumbered(json: &Value, new_ids: &HashMap<i64, i32>) -> Result<Vec<Value>> {
    let renumber = |field: &Value| {
        let id = field["source-id"].as_i64().and_then(|old| new_ids.get(&old));
        let mut field = field.as_object().cloned().unwrap_or_default();
        field.insert(
            "source-id".into(),
            (*id.ok_or_else(|| error!(InvalidRequest, "a source-id is not in the schema"))?).into(),
        );
        field.remove("field-id");
        Ok(field.into())
    };
    if !json.is_null() && !json["fields"].is_array() {
        fail!(InvalidRequest, "a partition-spec or a write-order is an object with a list of fields");
    }
    json["fields"].as_array().into_iter().flatten().map(renumber).collect()
}

impl IcebergTable {
    /// Gives the table its UUID, its location and new field ids.
    pub async fn creation(&self, table: &NewTable) -> Result<ClientCommit> {
        let given = table.schema.fields().map_err(|error| error.with_reason(Reason::InvalidRequest))?;
        let mut fields = given.clone();
        fields.iter_mut().for_each(forget_ids);
        let mut layout =
            self.context.catalog.stage(draft(fields, &[], &table.properties.clone().unwrap_or_default())?).await?;
        let [old, new] = [&given, &layout.fields].map(descendants);
        if old.len() != new.len() {
            fail!(InvalidRequest, "the variant type needs format-version 3");
        }
        let new_ids = old.iter().zip(new).map(|(old, new)| (old.id.into(), new.id)).collect();
        let version: Option<u8> = layout.properties.remove(FORMAT_VERSION).and_then(|version| version.parse().ok());
        layout.properties.entry(DEFAULT_CODEC.0.into()).or_insert(DEFAULT_CODEC.1.into());
        let updates = json!([
            {"action": "assign-uuid", "uuid": layout.uuid},
            {"action": "upgrade-format-version", "format-version": version},
            {"action": "add-schema", "schema": SchemaJson::new(&layout.fields, 0)},
            {"action": "set-current-schema", "schema-id": -1},
            {"action": "add-spec", "spec": {"fields": renumbered(&table.partition_spec, &new_ids)?}},
            {"action": "set-default-spec", "spec-id": -1},
            {"action": "add-sort-order", "sort-order": {"order-id": 1, "fields": renumbered(&table.write_order, &new_ids)?}},
            {"action": "set-default-sort-order", "sort-order-id": -1},
            {"action": "set-location", "location": table.location.as_ref().filter(|it| !it.is_empty()).unwrap_or(&layout.location)},
            {"action": "set-properties", "updates": layout.properties},
        ]);
        ClientCommit::parse(json!({"requirements": [{"type": "assert-create"}], "updates": updates}))
    }
}
