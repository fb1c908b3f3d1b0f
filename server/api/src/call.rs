//! What every call has beside its message: a principal, and a span under the caller's trace.

use lakerun_runs::Caller;
use lakerun_tables::{Error, Result};
use opentelemetry::propagation::Extractor;
use tonic::Status;
use tonic::metadata::MetadataMap;
use tracing::Span;
use tracing::field::Empty;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::access::Connection;
use crate::status::status;

#[derive(Clone)]
pub(crate) struct Call {
    pub caller: Caller,
    pub connection: Connection,
    pub span: Span,
}

struct Headers<'a>(&'a MetadataMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.as_ref().keys().map(http::HeaderName::as_str).collect()
    }
}

impl Call {
    pub fn open<T>(name: &'static str, request: tonic::Request<T>) -> Result<(Self, T), Status> {
        let (headers, mut extensions, message) = request.into_parts();
        let identity = extensions.remove::<(Caller, Connection)>();
        let (caller, connection) =
            identity.ok_or_else(|| status(Error::internal("a call went round authentication")))?;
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
        let _ = span.set_parent(opentelemetry::global::get_text_map_propagator(|w3c| w3c.extract(&Headers(&headers))));
        Ok((Self { caller, connection, span }, message))
    }
}

/// Marks the call's span as failed too.
pub(crate) fn refusal(span: &Span, error: Error) -> Status {
    let status = status(error);
    span.record("otel.status_description", status.message());
    status
}
