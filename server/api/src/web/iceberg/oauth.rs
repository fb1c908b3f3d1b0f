//! The OAuth exchange that engines expect. A client's id is its principal, and its secret is that principal's token.
//!
//! The same token is handed back, so no replica keeps anything, and a token that is withdrawn stops working at once.

use std::collections::HashMap;

use axum::extract::{Request, State};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, StatusCode, header};
use lakerun_base::Reason;
use serde_json::json;

use super::call::{Answer, json_reply};
use crate::server::Server;
use crate::status::count;
use crate::web::console::page;
use crate::web::guard::{check_program, read_body};

const MAX_BODY_BYTES: usize = 64 << 10;
const TOKEN_EXCHANGE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";

fn refusal(status: StatusCode, error: &str, description: &str) -> Answer {
    Ok(page(status, "application/json", json!({"error": error, "error_description": description}).to_string()))
}

fn basic_login(headers: &HeaderMap) -> Option<(String, String)> {
    let encoded = headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Basic ")?;
    let text = String::from_utf8(STANDARD.decode(encoded).ok()?).ok()?;
    text.split_once(':').map(|(id, secret)| (id.into(), secret.into()))
}

pub(super) async fn token(State(server): State<Server>, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    check_program(&server, &head)?;
    let (body, _) = read_body(&server, body, MAX_BODY_BYTES).await?;
    let form: HashMap<_, _> = url::form_urlencoded::parse(&body).into_owned().collect();
    let field = |name: &str| form.get(name).cloned().unwrap_or_default();
    let (id, secret) = match field("grant_type").as_str() {
        "client_credentials" if form.contains_key("client_secret") => (field("client_id"), field("client_secret")),
        "client_credentials" => basic_login(&head.headers).unwrap_or_default(),
        TOKEN_EXCHANGE => (String::new(), field("subject_token")),
        _ => return refusal(StatusCode::BAD_REQUEST, "unsupported_grant_type", "the grant is client_credentials"),
    };
    match server.access.check_login(&id, &secret).await {
        Ok(()) => {
            json_reply(&json!({"access_token": secret, "token_type": "bearer", "issued_token_type": ACCESS_TOKEN}))
        }
        Err(error) if error.reason == Reason::Unauthenticated => {
            count(&error);
            refusal(StatusCode::UNAUTHORIZED, "invalid_client", &error.message)
        }
        Err(error) => Err(error.into()),
    }
}
