//! The read-only console: a page that holds no data, and the actions that it may call, under the callers' own grants.

use arrow_flight::Action;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::Response;
use bytes::Bytes;
use futures::TryStreamExt;
use http::header::HeaderValue;
use http::{Method, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use lakerun_base::{Reason, Result, error};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::guard::check_route;
use crate::flight::act;
use crate::server::Server;
use crate::status::status;

const MAX_BODY_BYTES: usize = 64 << 10;
const ACTIONS: [&str; 8] =
    ["ListRuns", "GetRun", "ListPipes", "GetPipe", "ListTables", "DescribeTable", "GetTableHistory", "GetTableHealth"];
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 9] = [
    ("", "text/html; charset=utf-8", include_str!("index.html")),
    ("console.css", "text/css; charset=utf-8", include_str!("console.css")),
    ("console.js", SCRIPT, include_str!("console.js")),
    ("dom.js", SCRIPT, include_str!("dom.js")),
    ("steps.js", SCRIPT, include_str!("steps.js")),
    ("overview.js", SCRIPT, include_str!("overview.js")),
    ("runs.js", SCRIPT, include_str!("runs.js")),
    ("pipes.js", SCRIPT, include_str!("pipes.js")),
    ("tables.js", SCRIPT, include_str!("tables.js")),
];
/// Even if users' text did become markup, it could run nothing and reach nowhere.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'; \
    require-trusted-types-for 'script'";

pub(crate) fn page(status: StatusCode, kind: &'static str, content: impl Into<Bytes>) -> Response {
    let mut page = Response::new(Body::from(content.into()));
    *page.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        page.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    page
}

async fn call(server: &Server, name: &str, request: Request) -> Result<Bytes, Status> {
    let (head, body) = request.into_parts();
    check_route(&server.access, &head).map_err(status)?;
    let identity = server.access.identify(&head).await.map_err(status)?;
    let unread = |_| status(error!(InvalidRequest, "the body is cut short, or over {MAX_BODY_BYTES} bytes"));
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(unread)?.to_bytes();
    let mut request = tonic::Request::new(Action::new(name, body));
    request.extensions_mut().insert(identity);
    Ok(act(&server.calls, request).await?.try_next().await?.map(|result| result.body).unwrap_or_default())
}

fn refusal(status: &Status) -> Response {
    let code = match status.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    };
    let reason = status.get_details_error_info().map_or(Reason::Internal.name().into(), |info| info.reason);
    let message = status.message().strip_prefix(&format!("{reason}: ")).unwrap_or(status.message());
    page(code, "application/json", serde_json::json!({"reason": reason, "message": message}).to_string())
}

pub(super) async fn answer(State(server): State<Server>, request: Request) -> Response {
    let path = request.uri().path().to_owned();
    let action = path.strip_prefix("/console/api/");
    let name = path.strip_prefix("/console/");
    let action = action.filter(|it| ACTIONS.contains(it));
    let file = FILES.iter().find(|file| Some(file.0) == name);
    match (request.method().clone(), action, file) {
        (Method::POST, Some(action), _) => match call(&server, action, request).await {
            Ok(body) => page(StatusCode::OK, "application/json", body),
            Err(status) => refusal(&status),
        },
        (Method::GET | Method::HEAD, _, Some((_, kind, content))) => page(StatusCode::OK, kind, *content),
        (Method::GET | Method::HEAD, ..) if ["/", "/console"].contains(&path.as_str()) => {
            let mut moved = page(StatusCode::FOUND, "text/plain", "");
            moved.headers_mut().insert(header::LOCATION, HeaderValue::from_static("console/"));
            moved
        }
        (_, None, None) => page(
            StatusCode::NOT_FOUND,
            "text/plain",
            "the paths are /console/, /iceberg, /healthz, /readyz and /metrics\n",
        ),
        _ => page(StatusCode::METHOD_NOT_ALLOWED, "text/plain", ""),
    }
}
