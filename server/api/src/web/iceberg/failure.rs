//! Errors as the protocol spells them. A client deletes its commit's files after a 4xx, and keeps them after a 5xx.

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use lakerun_base::{Error, Reason};
use lakerun_catalog::Refusal;
use serde_json::json;

use crate::status::count;
use crate::web::console::page;

pub(super) struct Failure {
    status: StatusCode,
    /// The name of an exception of Iceberg's Java library.
    kind: &'static str,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, kind: &'static str, message: impl Into<String>) -> Self {
        Self { status, kind, message: message.into() }
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_ACCEPTABLE, "UnsupportedOperationException", message)
    }

    pub fn busy(error: Error) -> Self {
        Self { status: StatusCode::TOO_MANY_REQUESTS, kind: "SlowDownException", ..error.into() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        count(&error);
        let (status, kind) = match error.reason {
            Reason::Unauthenticated => (StatusCode::UNAUTHORIZED, "NotAuthorizedException"),
            Reason::NotPermitted | Reason::PathNotAllowed | Reason::AccessDenied => {
                (StatusCode::FORBIDDEN, "ForbiddenException")
            }
            Reason::TableNotFound => (StatusCode::NOT_FOUND, "NoSuchTableException"),
            Reason::TableExists => (StatusCode::CONFLICT, "AlreadyExistsException"),
            Reason::Conflict | Reason::WrongState => (StatusCode::CONFLICT, "CommitFailedException"),
            Reason::OutcomeUnknown => (StatusCode::INTERNAL_SERVER_ERROR, "CommitStateUnknownException"),
            Reason::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError"),
            Reason::Unavailable | Reason::StorageFull => {
                (StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailableException")
            }
            _ => (StatusCode::BAD_REQUEST, "BadRequestException"),
        };
        Self::new(status, kind, error.to_string())
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NoSuchCatalog(message) => Self::new(StatusCode::NOT_FOUND, "NoSuchWarehouseException", message),
            Refusal::NoSuchNamespace(message) => Self::new(StatusCode::NOT_FOUND, "NoSuchNamespaceException", message),
            Refusal::NamespaceNotEmpty(message) => {
                Self::new(StatusCode::CONFLICT, "NamespaceNotEmptyException", message)
            }
            Refusal::Unsupported(message) => Self::unsupported(message),
            Refusal::Other(error) => error.into(),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let content = json!({"error": {"message": self.message, "type": self.kind, "code": self.status.as_u16()}});
        let mut response = page(self.status, "application/json", content.to_string());
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
