//! The one place where errors become gRPC statuses.

use std::collections::HashMap;

use lakerun_base::error::Details;
use lakerun_base::{Error, Reason};
use lakerun_proto::error_keys;
use lakerun_runs::METRICS;
use opentelemetry::KeyValue;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

/// The message travels twice in the trailers, escaped, and clients refuse trailers over 8 KiB.
const MAX_MESSAGE_BYTES: usize = 1500;
/// For keys and values together. It is what the longest message leaves of those 8 KiB.
const MAX_METADATA_BYTES: usize = 512;

pub(crate) fn code(reason: Reason) -> Code {
    use Reason::{
        AccessDenied, BadValue, CatalogManaged, CheckFailed, Conflict, CorruptTable, DuplicateKey, Fenced, IdleStream,
        IncompleteRun, Internal, InvalidPartitioning, InvalidRequest, InvalidSql, LimitExceeded, MalformedStream,
        MissingSeal, NotPermitted, OutcomeUnknown, PathNotAllowed, PipeExists, PipeHalted, PipeNotFound, PipeStopped,
        RequestRefused, RowCountMismatch, RunNotFound, SchemaMismatch, SelectionMismatch, StorageFull, TableExists,
        TableNotFound, TimeLimit, Unauthenticated, Unavailable, UnsafeStore, UnsupportedTable, UnsupportedType,
        VersionNotFound, WrongState,
    };
    match reason {
        InvalidRequest | MalformedStream | SchemaMismatch | UnsupportedType | BadValue | InvalidPartitioning
        | InvalidSql | DuplicateKey => Code::InvalidArgument,
        Unauthenticated => Code::Unauthenticated,
        NotPermitted | PathNotAllowed | AccessDenied => Code::PermissionDenied,
        RunNotFound | TableNotFound | VersionNotFound | PipeNotFound => Code::NotFound,
        TableExists | PipeExists => Code::AlreadyExists,
        UnsupportedTable | CatalogManaged | UnsafeStore | CorruptTable | RequestRefused | MissingSeal
        | RowCountMismatch | IdleStream | IncompleteRun | SelectionMismatch | CheckFailed | WrongState
        | PipeStopped | PipeHalted | Fenced => Code::FailedPrecondition,
        Conflict => Code::Aborted,
        Unavailable | OutcomeUnknown => Code::Unavailable,
        LimitExceeded | TimeLimit | StorageFull => Code::ResourceExhausted,
        Internal => Code::Internal,
    }
}

/// A value that does not fit is left out, since a cut one could name something else.
fn metadata(details: Details) -> HashMap<String, String> {
    let Details { table, run_id, stream, column, row, limit } = details;
    let by_priority = [
        (error_keys::ROW, row.map(|row| row.to_string())),
        (error_keys::LIMIT, limit),
        (error_keys::RUN_ID, run_id),
        (error_keys::COLUMN, column),
        (error_keys::STREAM, stream),
        (error_keys::TABLE, table),
    ];
    let mut metadata = HashMap::new();
    let mut free_bytes = MAX_METADATA_BYTES;
    for (key, value) in by_priority {
        if let Some(value) = value
            && let Some(left) = free_bytes.checked_sub(key.len() + value.len())
        {
            free_bytes = left;
            metadata.insert(key.into(), value);
        }
    }
    metadata
}

/// For each error that a caller is told of.
pub(crate) fn count(error: &Error) {
    if error.reason == Reason::Internal {
        tracing::error!(%error, "a bug in lakerun");
    }
    METRICS.errors.add(1, &[KeyValue::new("reason", error.reason.name())]);
}

pub(crate) fn status(error: Error) -> Status {
    count(&error);
    let mut message = error.to_string();
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
    let metadata = metadata(error.details().clone());
    let details = ErrorDetails::with_error_info(error.reason.name(), lakerun_proto::ERROR_DOMAIN, metadata);
    Status::with_error_details(code(error.reason), message, details)
}

/// For a call that takes effect each time that it is made. Proxies and gRPC's own retry policies repeat a call that
/// ends `UNAVAILABLE`, so one that may have landed ends `UNKNOWN`.
pub(crate) fn not_to_repeat(status: Status) -> Status {
    match status.get_details_error_info() {
        Some(info) if info.reason == Reason::OutcomeUnknown.name() => {
            Status::with_error_details_vec(Code::Unknown, status.message(), [info.into()])
        }
        _ => status,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use lakerun_base::error;

    use super::*;

    fn metadata_of(status: &Status) -> BTreeMap<String, String> {
        status.get_details_error_info().unwrap().metadata.into_iter().collect()
    }

    #[test]
    fn a_status_has_the_code_the_reason_and_the_details() {
        let status = status(Error::bad_value("id", 7, "null is not allowed").about_stream("s").with_run("r"));
        assert_eq!(status.code(), Code::InvalidArgument);
        assert_eq!(status.message(), r#"BAD_VALUE: stream "s": column "id", row 7: null is not allowed"#);
        let info = status.get_details_error_info().unwrap();
        assert_eq!([info.domain, info.reason], ["lakerun", "BAD_VALUE"]);
        let expected = [("column", "id"), ("row", "7"), ("run_id", "r"), ("stream", "s")];
        assert_eq!(metadata_of(&status), expected.map(|(key, value)| (key.into(), value.into())).into());
    }

    #[test]
    fn a_long_value_is_left_out_and_the_others_stay() {
        let status = status(Error::bad_value(&"c".repeat(600), 7, "no").about_table("db.t"));
        assert_eq!(metadata_of(&status).into_keys().collect::<Vec<_>>(), ["row", "table"]);
    }

    #[test]
    fn the_largest_status_fits_in_8_kib_of_trailers() {
        /// What HTTP/2 adds to each header's size.
        const HEADER_OVERHEAD: usize = 32;
        let name = "é".repeat(56);
        let error = Error::bad_value(&name, u64::MAX, "é".repeat(5000)).with_run(&name).with_limit("decoded_bytes");
        let status = status(error.about_stream(&name).about_table(&name).with_reason(Reason::InvalidPartitioning));
        assert_eq!(metadata_of(&status).len(), 6);
        let response: http::Response<()> = status.into_http();
        let sizes = response.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + HEADER_OVERHEAD);
        let bytes: usize = sizes.sum();
        assert!(bytes < 8000, "{bytes}");
    }

    #[test]
    fn only_an_unknown_outcome_is_kept_from_being_repeated() {
        let unknown = not_to_repeat(status(error!(OutcomeUnknown, "no answer").with_run("r")));
        assert_eq!(unknown.code(), Code::Unknown);
        assert_eq!(unknown.message(), "OUTCOME_UNKNOWN: no answer");
        assert_eq!(metadata_of(&unknown)["run_id"], "r");
        assert_eq!(not_to_repeat(status(error!(Unavailable, "stopping"))).code(), Code::Unavailable);
    }
}
