//! What every call has beside its message: a principal, a span under the caller's trace, and what its reply adds.

use std::sync::Arc;

use lakerun_base::{Error, Result};
use lakerun_runs::Caller;
use opentelemetry::propagation::Extractor;
use parking_lot::Mutex;
use tonic::Status;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tracing::Span;
use tracing::field::Empty;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::access::Connection;
use crate::status::{not_to_repeat, status};

const WARNING_HEADER: &str = "lakerun-warning";
/// Clients refuse headers of over 8 KiB in all.
const MAX_WARNINGS: usize = 8;
const MAX_WARNING_BYTES: usize = 500;

#[derive(Clone)]
pub(crate) struct Call {
    pub caller: Caller,
    pub connection: Connection,
    pub span: Span,
    reply: Arc<Mutex<ReplyNotes>>,
}

/// What a call's work has to say beside its result.
#[derive(Default)]
struct ReplyNotes {
    metadata: MetadataMap,
    is_unsafe_to_repeat: bool,
}

struct Headers<'a>(&'a http::HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(http::HeaderName::as_str).collect()
    }
}

impl Call {
    pub fn open<T>(name: &'static str, request: tonic::Request<T>) -> Result<(Self, T), Status> {
        let (headers, mut extensions, message) = request.into_parts();
        let identity = extensions.remove::<(Caller, Connection)>();
        let (caller, connection) =
            identity.ok_or_else(|| status(Error::internal("a call went round authentication")))?;
        let span = span_of(name, &caller, headers.as_ref());
        Ok((Self { caller, connection, span, reply: Arc::default() }, message))
    }

    /// Goes out with a reply that succeeds: in its headers, or in its trailers if the call carries rows.
    pub fn add_to_reply(&self, key: &'static str, value: AsciiMetadataValue) {
        self.reply.lock().metadata.append(key, value);
    }

    /// For Flight SQL, whose replies have no field for a warning. Few drivers show headers, so it is logged too.
    pub fn warn(&self, warning: &str) {
        tracing::warn!(principal = &*self.caller.name, "{warning}");
        let mut text = String::new();
        for letter in warning.chars() {
            match letter {
                ' '..='~' => text.push(letter),
                _ => text.extend(letter.escape_default()),
            }
        }
        text.truncate(MAX_WARNING_BYTES);
        let has_room = self.reply.lock().metadata.get_all(WARNING_HEADER).iter().count() < MAX_WARNINGS;
        if has_room && let Ok(value) = text.trim().parse() {
            self.add_to_reply(WARNING_HEADER, value);
        }
    }

    pub fn take_reply_metadata(&self) -> MetadataMap {
        std::mem::take(&mut self.reply.lock().metadata)
    }

    /// Says that the call takes effect each time that it is made.
    pub fn forbid_repeat(&self) {
        self.reply.lock().is_unsafe_to_repeat = true;
    }

    pub fn refusal(&self, error: Error) -> Status {
        let status = refusal(&self.span, error);
        if self.reply.lock().is_unsafe_to_repeat { not_to_repeat(status) } else { status }
    }
}

/// Marks the call's span as failed too.
pub(crate) fn refusal(span: &Span, error: Error) -> Status {
    let status = status(error);
    span.record("otel.status_description", status.message());
    status
}

/// The span of a call, under the caller's trace.
pub(crate) fn span_of(name: &'static str, caller: &Caller, headers: &http::HeaderMap) -> Span {
    let span = tracing::info_span!(
        parent: None,
        "call",
        otel.name = name,
        otel.kind = "server",
        otel.status_description = Empty,
        principal = &*caller.name,
        run_id = Empty,
    );
    // This fails only when no trace is being kept.
    let _ = span.set_parent(opentelemetry::global::get_text_map_propagator(|w3c| w3c.extract(&Headers(headers))));
    span
}
