//! The requests about namespaces.

use axum::response::IntoResponse;
use http::StatusCode;
use lakerun_base::Properties;
use lakerun_catalog::PropertyOutcome;
use serde::Deserialize;
use serde_json::json;

use super::call::{Answer, Call, json_reply};
use super::failure::Failure;

#[derive(Deserialize)]
struct Creation {
    namespace: Vec<String>,
    properties: Option<Properties>,
}

#[derive(Deserialize)]
struct Change {
    removals: Option<Vec<String>>,
    updates: Option<Properties>,
}

pub(super) async fn list(call: Call) -> Answer {
    let parent = call.namespace_in(call.parameter("parent"))?;
    let inner = call.catalogs.list_namespaces(&call.caller, &parent).await?;
    let (names, next) = call.page(inner.into_iter().filter_map(|mut namespace| namespace.levels.pop()).collect())?;
    let namespaces: Vec<_> = names.into_iter().map(|name| [&parent.levels[..], &[name]].concat()).collect();
    json_reply(&json!({"namespaces": namespaces, "next-page-token": next}))
}

pub(super) async fn create(call: Call) -> Answer {
    let Creation { namespace, properties } = call.body()?;
    let namespace = call.namespace_of(namespace)?;
    let properties = properties.unwrap_or_default();
    call.catalogs.create_namespace(&call.caller, &namespace, &properties).await?;
    json_reply(&json!({"namespace": namespace.levels, "properties": properties}))
}

pub(super) async fn load(call: Call) -> Answer {
    let namespace = call.namespace()?;
    let properties = call.catalogs.load_namespace(&call.caller, &namespace).await?;
    json_reply(&json!({"namespace": namespace.levels, "properties": properties}))
}

pub(super) async fn exists(call: Call) -> Answer {
    load(call).await.map(|_| StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn change(call: Call) -> Answer {
    let Change { removals, updates } = call.body()?;
    let removals = removals.unwrap_or_default();
    let updates = updates.unwrap_or_default();
    if removals.iter().any(|key| updates.contains_key(key)) {
        return Err(Failure::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "UnprocessableEntityException",
            "a key is both updated and removed",
        ));
    }
    let PropertyOutcome { updated, removed, missing } =
        call.catalogs.change_namespace(&call.caller, &call.namespace()?, &updates, removals).await?;
    json_reply(&json!({"updated": updated, "removed": removed, "missing": missing}))
}

pub(super) async fn remove(call: Call) -> Answer {
    call.catalogs.drop_namespace(&call.caller, &call.namespace()?).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
