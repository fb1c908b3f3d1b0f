//! `POST /api/tables/NAME/rows`.

use std::io::Read;

use arrow::array::RecordBatch;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::request::Parts;
use http::{StatusCode, header};
use lakerun_base::budget::{Loan, MIB};
use lakerun_base::cpu::compute;
use lakerun_base::error::quoted;
use lakerun_base::{Error, Reason, Result, error, fail};
use lakerun_model::size::pieces;
use lakerun_proto::json::parse_enum;
use lakerun_proto::v1::{BeginRunRequest, Format, TableRef};
use lakerun_runs::{NewRun, Runs};
use lakerun_sources::{Content, Post, Posted, join_batches};
use md5::{Digest, Md5};
use percent_encoding::percent_decode_str;
use serde_json::json;
use tonic::Code;
use tracing::Instrument;

use super::guard::{EXPANSION, identify_program, read_body};
use crate::call::span_of;
use crate::server::Server;
use crate::status::{code, count};
use crate::streaming::{Arrow, Decoded};
use crate::{ipc, messages};

/// A larger load belongs in a run.
const MAX_BODY_BYTES: usize = 64 * MIB;

#[derive(Clone, Copy)]
enum Media {
    Json,
    /// With its delimiter.
    Csv(u8),
    Arrow,
}

/// What a request says before its body.
struct Head {
    run: NewRun,
    media: Media,
    is_gzipped: bool,
    key: Option<String>,
}

fn header<'a>(head: &'a Parts, name: &str) -> Result<Option<&'a str>> {
    head.headers
        .get(name)
        .map(|value| value.to_str())
        .transpose()
        .map_err(|_| error!(InvalidRequest, "{name} is not ASCII"))
}

fn media(head: &Parts) -> Result<Media> {
    let given = header(head, "content-type")?.unwrap_or_default();
    Ok(match given.split(';').next().unwrap_or_default().trim().to_lowercase().as_str() {
        "application/json" | "application/x-ndjson" | "application/ndjson" | "application/jsonl" => Media::Json,
        "text/csv" => Media::Csv(b','),
        "text/tab-separated-values" => Media::Csv(b'\t'),
        "application/vnd.apache.arrow.stream" => Media::Arrow,
        _ => fail!(
            InvalidRequest,
            "Content-Type {} is none of application/json, application/x-ndjson, text/csv and \
             application/vnd.apache.arrow.stream",
            quoted(given)
        ),
    })
}

impl Head {
    fn read(server: &Server, head: &Parts) -> Result<Self> {
        let name = percent_decode_str(head.uri.path().split('/').nth(3).unwrap_or_default()).decode_utf8_lossy();
        let mut table = TableRef { name: name.into(), ..TableRef::default() };
        let mut request = BeginRunRequest::default();
        let mut media = media(head)?;
        for (key, value) in url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()) {
            match (&*key, value.as_bytes(), media) {
                ("format", ..) => {
                    table.set_format(parse_enum::<Format>(&value).map_err(|it| Reason::InvalidRequest.because(it))?)
                }
                ("schema_evolution", b"true" | b"false", _) => request.schema_evolution = Some(value == "true"),
                ("delimiter", [delimiter], Media::Csv(_)) => media = Media::Csv(*delimiter),
                _ => fail!(
                    InvalidRequest,
                    "{} is none of format=NAME, schema_evolution=true and, for CSV, delimiter=CHARACTER",
                    quoted(&format!("{key}={value}"))
                ),
            }
        }
        let is_gzipped = match header(head, "content-encoding")?.map(str::to_lowercase).as_deref() {
            None | Some("identity") => false,
            Some("gzip" | "x-gzip") => true,
            Some(other) => fail!(InvalidRequest, "Content-Encoding {} is not gzip", quoted(other)),
        };
        let run = messages::new_run(server.calls.with_defaults(BeginRunRequest { table: Some(table), ..request })?)?;
        Ok(Self { run, media, is_gzipped, key: header(head, "idempotency-key")?.map(Into::into) })
    }
}

/// Has the budget hold what a body of this size takes once it is parsed.
fn make_room(loan: &mut Loan, bytes: usize, most_bytes: usize) -> Result<()> {
    if bytes > most_bytes {
        fail!(LimitExceeded, "the body has over {most_bytes} bytes once it is decompressed");
    } else if !loan.try_resize(bytes * EXPANSION) {
        fail!(Unavailable, "the server has no memory for the body now; try again, or raise --memory");
    }
    Ok(())
}

fn inflate(gzipped: &[u8], loan: &mut Loan, most_bytes: usize) -> Result<Vec<u8>> {
    let mut reader = flate2::read::MultiGzDecoder::new(gzipped);
    let mut plain = Vec::new();
    let not_gzip = |cause| error!(InvalidRequest, "the body is not gzip: {cause}");
    while reader.by_ref().take(MIB as u64).read_to_end(&mut plain).map_err(not_gzip)? > 0 {
        make_room(loan, plain.len(), most_bytes)?;
    }
    Ok(plain)
}

async fn arrow_rows(runs: &Runs, mut stream: Bytes, loan: &mut Loan, most_bytes: usize) -> Result<RecordBatch> {
    let mut arrow = Arrow::default();
    let mut schema = None;
    let mut batches = Vec::new();
    let mut bytes = 0_usize;
    while let Some((header, body)) = ipc::next_message(&mut stream)? {
        match arrow.decode(runs, header, body).await? {
            Decoded::Schema(own) => schema = Some(own),
            Decoded::Batch(batch, _) => {
                bytes = pieces(batch.clone(), usize::MAX).fold(bytes, |bytes, (_, more)| bytes.saturating_add(more));
                make_room(loan, bytes, most_bytes)?;
                batches.push(batch);
            }
            Decoded::Nothing => {}
        }
    }
    let schema = batches.first().map(RecordBatch::schema).or(schema.map(Into::into));
    let schema = schema.ok_or_else(|| ipc::malformed("it has no schema"))?;
    compute(move || join_batches(&schema, &batches).map_err(ipc::malformed)).await
}

async fn post(server: Server, request: Request) -> Result<Posted> {
    let (parts, body) = request.into_parts();
    let caller = identify_program(&server, &parts).await?;
    let Head { run, media, is_gzipped, key } = Head::read(&server, &parts)?;
    let runs = server.calls.runs.clone();
    let posts = server.calls.posts.clone();
    let table = run.table.clone();
    let place = posts.admit(&caller, &run).await.map_err(|error| error.about_table(table.as_str()))?;
    let slot = runs.streams().take_slot(&caller).map_err(|error| error.with_reason(Reason::Unavailable))?;
    let most_bytes = MAX_BODY_BYTES.min(runs.limits().message_bytes).min(runs.budget().lendable_bytes() / EXPANSION);
    let (body, mut loan) = read_body(&server, body, most_bytes).await?;
    let span = span_of("PostRows", &caller, &parts.headers);
    let work = async move {
        let _slot = slot;
        let (body, key, mut loan) = compute(move || {
            let body = if is_gzipped { inflate(&body, &mut loan, most_bytes)? } else { body };
            make_room(&mut loan, body.len(), most_bytes)?;
            let key = key.map(|key| (key, hex::encode(Md5::digest(&body))));
            Ok((body, key, loan))
        })
        .await?;
        let text = |body| String::from_utf8(body).map_err(|cause| error!(BadValue, "the body is not UTF-8: {cause}"));
        let content = match media {
            Media::Json => Content::Json(text(body)?),
            Media::Csv(delimiter) => Content::Csv(text(body)?, delimiter),
            Media::Arrow => Content::Arrow(arrow_rows(&runs, body.into(), &mut loan, most_bytes).await?),
        };
        posts.post(&caller, &place, Post { run, content, key }).await
    };
    // A caller who leaves cannot stop it half-way.
    server.calls.tasks.spawn(work.instrument(span)).await?
}

fn refusal(error: &Error) -> Response {
    count(error);
    let status = match code(error.reason) {
        _ if error.reason == Reason::StorageFull => StatusCode::INSUFFICIENT_STORAGE,
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::ResourceExhausted => StatusCode::PAYLOAD_TOO_LARGE,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::CONFLICT,
    };
    reply(status, &json!({"reason": error.reason.name(), "message": error.message, "column": error.details().column}))
}

fn reply(status: StatusCode, body: &serde_json::Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], format!("{body}\n")).into_response()
}

pub(super) async fn answer(State(server): State<Server>, request: Request) -> Response {
    match post(server, request).await {
        Err(error) => refusal(&error),
        Ok(Posted { run, rows, replayed }) => {
            // A version may have more digits than JavaScript's numbers.
            let version = run.as_ref().and_then(|run| run.version).map(|version| version.to_string());
            let run_id = run.map(|run| run.id);
            reply(StatusCode::OK, &json!({"rows": rows, "replayed": replayed, "run_id": run_id, "version": version}))
        }
    }
}
