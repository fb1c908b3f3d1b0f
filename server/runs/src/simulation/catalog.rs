//! As much of an Iceberg REST catalog as one table needs.

use serde_json::{Value, json};

use super::truth::{LOCATION, Truth};

pub fn answer(truth: &Truth, url: &str, body: Option<Value>) -> (u16, Value) {
    let (entry, document) = truth.head();
    match (url.rsplit('/').next(), body, document) {
        (Some("t"), None, Some(document)) => {
            (200, json!({"metadata-location": entry.to_string(), "metadata": document}))
        }
        (Some("t"), None, None) => (404, json!({})),
        (Some("t"), Some(request), document) => commit(truth, &request, document),
        (Some("tables"), Some(_), Some(_)) => (409, json!({})),
        (Some("tables"), Some(request), None) => (200, json!({"metadata": staged(&request)})),
        _ => (200, json!({})),
    }
}

fn staged(request: &Value) -> Value {
    json!({
        "format-version": 2,
        "table-uuid": uuid::Uuid::new_v4(),
        "location": LOCATION,
        "last-column-id": request["schema"]["fields"].as_array().map(Vec::len),
        "schemas": [request["schema"]],
        "partition-specs": [request["partition-spec"]],
        "properties": request["properties"],
    })
}

fn commit(truth: &Truth, request: &Value, document: Option<Value>) -> (u16, Value) {
    let exists = document.is_some();
    let blank = json!({"snapshots": [], "current-schema-id": 0, "default-spec-id": 0});
    let mut table = document.unwrap_or(blank);
    let holds = |requirement: &Value| match requirement["type"].as_str().unwrap() {
        "assert-create" => !exists,
        "assert-table-uuid" => requirement["uuid"] == table["table-uuid"],
        "assert-ref-snapshot-id" => requirement["snapshot-id"] == table["current-snapshot-id"],
        "assert-current-schema-id" => requirement["current-schema-id"] == table["current-schema-id"],
        "assert-default-spec-id" => requirement["default-spec-id"] == table["default-spec-id"],
        other => panic!("{other} is not simulated"),
    };
    if !request["requirements"].as_array().unwrap().iter().all(holds) {
        return (409, json!({}));
    }
    for update in request["updates"].as_array().unwrap().iter().cloned() {
        let part = |key: &str| update[key].clone();
        match update["action"].as_str().unwrap() {
            "assign-uuid" => table["table-uuid"] = part("uuid"),
            "upgrade-format-version" => table["format-version"] = part("format-version"),
            "set-location" => table["location"] = part("location"),
            "add-schema" => {
                (table["schemas"], table["last-column-id"]) = (json!([part("schema")]), part("last-column-id"))
            }
            "add-spec" => table["partition-specs"] = json!([part("spec")]),
            "set-properties" => {
                for (key, value) in update["updates"].as_object().unwrap() {
                    table["properties"][key] = value.clone();
                }
            }
            "add-snapshot" => {
                table["last-sequence-number"] = update["snapshot"]["sequence-number"].clone();
                table["snapshots"].as_array_mut().unwrap().push(part("snapshot"));
            }
            "set-snapshot-ref" => table["current-snapshot-id"] = part("snapshot-id"),
            "set-current-schema" | "set-default-spec" | "add-sort-order" | "set-default-sort-order" => {}
            other => panic!("{other} is not simulated"),
        }
    }
    truth.advance_iceberg(table);
    (200, json!({}))
}
