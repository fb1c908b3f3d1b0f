//! One request to the catalog: who makes it, what it names, and its body.

use std::collections::HashMap;

use axum::extract::Request;
use axum::response::Response;
use futures::future::BoxFuture;
use http::{HeaderMap, StatusCode};
use lakerun_base::budget::MIB;
use lakerun_base::{Error, error, fail};
use lakerun_catalog::{Catalogs, TableId};
use lakerun_lake::Namespace;
use lakerun_runs::Caller;
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::Instrument;

use super::failure::Failure;
use crate::call::span_of;
use crate::request_limits::check_json;
use crate::server::Server;
use crate::web::console::page;
use crate::web::guard::{identify_program, read_body};

const MAX_BODY_BYTES: usize = 16 * MIB;
const LEVEL_SEPARATOR: char = '\u{1f}';
const PAGE_SIZE: usize = 1000;

pub(super) type Answer = Result<Response, Failure>;
pub(super) type Handler = fn(Call) -> BoxFuture<'static, Answer>;

pub(super) fn json_reply(content: &impl Serialize) -> Answer {
    Ok(page(StatusCode::OK, "application/json", serde_json::to_vec(content).map_err(Error::from)?))
}

pub(super) struct Call {
    pub catalogs: Catalogs,
    pub caller: Caller,
    pub headers: HeaderMap,
    /// Of the path, after `v1`.
    steps: Vec<String>,
    query: HashMap<String, String>,
    body: Vec<u8>,
}

/// Iceberg's Java client spells a space in a path as `+`, and its server reads it so.
fn decoded(step: &str) -> String {
    percent_decode_str(&step.replace('+', " ")).decode_utf8_lossy().into()
}

/// The work goes on a task of its own, so that a client that leaves cannot stop it half-way.
pub(super) async fn serve(
    server: Server,
    catalogs: Catalogs,
    request: Request,
    name: &'static str,
    handler: Handler,
) -> Answer {
    let (head, body) = request.into_parts();
    let caller = identify_program(&server, &head).await?;
    let slot = server.calls.runs.streams().take_slot(&caller).map_err(Failure::busy)?;
    let (body, loan) = read_body(&server, body, MAX_BODY_BYTES).await?;
    check_json([&body[..]])?;
    let span = span_of(name, &caller, &head.headers);
    let call = Call {
        steps: head.uri.path().split('/').skip(2).map(decoded).collect(),
        query: url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect(),
        headers: head.headers,
        catalogs,
        caller,
        body,
    };
    let work = async move {
        let _held = (slot, loan);
        handler(call).await
    };
    let answer = server.calls.tasks.spawn(work.instrument(span.clone())).await.map_err(Error::from)?;
    answer.inspect_err(|failure| _ = span.record("otel.status_description", &failure.message))
}

impl Call {
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn body<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        Ok(serde_json::from_slice(&self.body)
            .map_err(|cause| error!(InvalidRequest, "the body cannot be read: {cause}"))?)
    }

    fn step(&self, index: usize) -> &str {
        self.steps.get(index).map_or("", String::as_str)
    }

    pub fn namespace_of(&self, levels: Vec<String>) -> Result<Namespace, Failure> {
        Ok(self.catalogs.namespace(self.step(0), levels)?)
    }

    /// With no text, it is the catalog itself.
    pub fn namespace_in(&self, text: Option<&str>) -> Result<Namespace, Failure> {
        self.namespace_of(text.iter().flat_map(|text| text.split(LEVEL_SEPARATOR)).map(Into::into).collect())
    }

    pub fn namespace(&self) -> Result<Namespace, Failure> {
        self.namespace_in(Some(self.step(2)))
    }

    pub fn table(&self) -> Result<TableId, Failure> {
        Ok(TableId { namespace: self.namespace()?, name: self.step(4).into() })
    }

    /// The asked page of the sorted `names`, and the token of the next. A client that knows no pages gets them all.
    pub fn page(&self, mut names: Vec<String>) -> Result<(Vec<String>, Option<String>), Failure> {
        let size = match self.parameter("pageSize").map(str::parse) {
            Some(Ok(size @ 1..)) => size,
            Some(_) => fail!(InvalidRequest, "pageSize is no positive number"),
            None if self.query.contains_key("pageToken") => PAGE_SIZE,
            None => usize::MAX,
        };
        names.retain(|name| Some(name.as_str()) > self.parameter("pageToken"));
        let has_more = names.len() > size;
        names.truncate(size);
        let next = names.last().filter(|_| has_more).cloned();
        Ok((names, next))
    }
}
