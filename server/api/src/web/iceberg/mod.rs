//! The Iceberg REST protocol, over the catalogs that lakerun keeps. A catalog's name is its prefix.

mod call;
mod failure;
mod namespaces;
mod oauth;
mod tables;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, any, on, post};
use http::{Method, StatusCode};
use lakerun_catalog::Catalogs;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use self::call::{Answer, Call, Handler, json_reply};
use self::failure::Failure;
use crate::server::Server;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
const NAMESPACES: &str = "/v1/{prefix}/namespaces";
const NAMESPACE: &str = "/v1/{prefix}/namespaces/{namespace}";
const TABLES: &str = "/v1/{prefix}/namespaces/{namespace}/tables";
const TABLE: &str = "/v1/{prefix}/namespaces/{namespace}/tables/{table}";

/// Each with its name in the protocol. Clients are told of exactly these.
static ENDPOINTS: [(Method, &str, &str, Handler); 16] = [
    (Method::GET, NAMESPACES, "listNamespaces", |call| Box::pin(namespaces::list(call))),
    (Method::POST, NAMESPACES, "createNamespace", |call| Box::pin(namespaces::create(call))),
    (Method::GET, NAMESPACE, "loadNamespaceMetadata", |call| Box::pin(namespaces::load(call))),
    (Method::HEAD, NAMESPACE, "namespaceExists", |call| Box::pin(namespaces::exists(call))),
    (Method::DELETE, NAMESPACE, "dropNamespace", |call| Box::pin(namespaces::remove(call))),
    (Method::POST, "/v1/{prefix}/namespaces/{namespace}/properties", "updateProperties", |call| {
        Box::pin(namespaces::change(call))
    }),
    (Method::GET, TABLES, "listTables", |call| Box::pin(tables::list(call))),
    (Method::POST, TABLES, "createTable", |call| Box::pin(tables::create(call))),
    (Method::GET, TABLE, "loadTable", |call| Box::pin(tables::load(call))),
    (Method::HEAD, TABLE, "tableExists", |call| Box::pin(tables::exists(call))),
    (Method::POST, TABLE, "updateTable", |call| Box::pin(tables::commit(call))),
    (Method::DELETE, TABLE, "dropTable", |call| Box::pin(tables::remove(call))),
    (Method::POST, "/v1/{prefix}/namespaces/{namespace}/tables/{table}/metrics", "reportMetrics", |_| {
        Box::pin(async { Ok(StatusCode::NO_CONTENT.into_response()) })
    }),
    (Method::POST, "/v1/{prefix}/namespaces/{namespace}/register", "registerTable", |call| {
        Box::pin(tables::register(call))
    }),
    (Method::POST, "/v1/{prefix}/tables/rename", "renameTable", |call| Box::pin(tables::rename(call))),
    (Method::POST, "/v1/{prefix}/transactions/commit", "commitTransaction", |call| {
        Box::pin(tables::commit_several(call))
    }),
];

async fn config(call: Call) -> Answer {
    let catalog = call.catalogs.named(call.parameter("warehouse"))?;
    let is_served = |path: &str| call.catalogs.is_ledger(&catalog) || !path.contains("transactions");
    let endpoints =
        ENDPOINTS.iter().filter(|(_, path, ..)| is_served(path)).map(|(method, path, ..)| format!("{method} {path}"));
    let prefix = utf8_percent_encode(&catalog, ESCAPED).to_string();
    json_reply(&json!({"defaults": {}, "overrides": {"prefix": prefix}, "endpoints": Vec::from_iter(endpoints)}))
}

/// Some engines ask for views whatever the endpoints say.
async fn no_views(request: Request) -> Response {
    match (request.method(), request.uri().path().ends_with("/views")) {
        (&Method::GET, true) => json_reply(&json!({"identifiers": []})).into_response(),
        (&Method::GET | &Method::HEAD | &Method::DELETE, _) => {
            Failure::new(StatusCode::NOT_FOUND, "NoSuchViewException", "the catalog keeps no views").into_response()
        }
        _ => Failure::unsupported("the catalog keeps no views").into_response(),
    }
}

pub(super) fn router(server: Server) -> Router {
    let catalogs = Catalogs::new(server.calls.runs.clone());
    let mut router = Router::new()
        .route("/v1/oauth/tokens", post(oauth::token))
        .route("/v1/{prefix}/namespaces/{namespace}/views", any(no_views))
        .route("/v1/{prefix}/namespaces/{namespace}/views/{view}", any(no_views));
    let config: (_, _, _, Handler) = (Method::GET, "/v1/config", "getConfig", |call| Box::pin(config(call)));
    for (method, path, name, handler) in ENDPOINTS.iter().cloned().chain([config]) {
        let Ok(method) = MethodFilter::try_from(method) else { continue };
        let catalogs = catalogs.clone();
        let serve = move |State(server), request| call::serve(server, catalogs, request, name, handler);
        router = router.route(path, on(method, serve));
    }
    let unknown = async || {
        Failure::new(
            StatusCode::NOT_FOUND,
            "NotFoundException",
            "the catalog has no such endpoint; see /iceberg/v1/config",
        )
    };
    let wrong_method = async || {
        Failure::new(StatusCode::METHOD_NOT_ALLOWED, "BadRequestException", "the endpoint does not take this method")
    };
    router.method_not_allowed_fallback(wrong_method).fallback(unknown).with_state(server)
}
