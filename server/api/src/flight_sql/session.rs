//! The actions that change a session: its transaction, and its options.

use std::collections::BTreeMap;

use arrow::array::timezone::Tz;
use arrow_flight::sql::{ActionBeginTransactionResult, ActionEndTransactionRequest, EndTransaction, ProstMessageExt};
use bytes::Bytes;
use lakerun_base::error::quoted;
use lakerun_base::{Reason, Result, error, fail};
use lakerun_lake::split_namespace;
use lakerun_ledger::RunState;
use prost::Message as _;
use uuid::Uuid;

use crate::access::Connection;
use crate::call::Call;
use crate::calls::Calls;
use crate::session::{Session, SessionOptions};

/// Options travel in a header.
const MAX_OPTION_BYTES: usize = 256;
const MAX_REQUEST_BYTES: usize = 64 * 1024;

// These messages are in Flight.proto, and not yet in the arrow-flight crate.

/// `SetSessionOptionsRequest` and `GetSessionOptionsResult`.
#[derive(prost::Message)]
struct OptionMap {
    #[prost(btree_map = "string, message", tag = "1")]
    session_options: BTreeMap<String, SessionOptionValue>,
}

/// With no value, it clears the option.
#[derive(PartialEq, prost::Message)]
struct SessionOptionValue {
    #[prost(oneof = "OptionValue", tags = "1, 2, 3, 4, 5")]
    value: Option<OptionValue>,
}

#[derive(PartialEq, prost::Oneof)]
enum OptionValue {
    #[prost(string, tag = "1")]
    Text(String),
    #[prost(bool, tag = "2")]
    Bool(bool),
    #[prost(sfixed64, tag = "3")]
    Int64(i64),
    #[prost(double, tag = "4")]
    Double(f64),
    #[prost(bytes = "vec", tag = "5")]
    List(Vec<u8>),
}

#[derive(prost::Message)]
struct SetSessionOptionsResult {
    #[prost(btree_map = "string, message", tag = "1")]
    errors: BTreeMap<String, OptionError>,
}

#[derive(PartialEq, prost::Message)]
struct OptionError {
    #[prost(int32, tag = "1")]
    value: i32,
}

#[derive(prost::Message)]
struct CloseSessionResult {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// Of `CloseSessionResult.Status`.
const CLOSED: i32 = 1;

/// Of `SetSessionOptionsResult.ErrorValue`.
enum Invalid {
    Name = 1,
    Value = 2,
}

/// `None` clears the option.
fn checked(value: Option<OptionValue>, is_valid: impl Fn(&str) -> bool) -> Result<Option<String>, Invalid> {
    match value {
        None => Ok(None),
        Some(OptionValue::Text(text)) if text.is_empty() => Ok(None),
        Some(OptionValue::Text(text)) if text.len() <= MAX_OPTION_BYTES && is_valid(&text) => Ok(Some(text)),
        Some(_) => Err(Invalid::Value),
    }
}

fn set(calls: &Calls, options: &mut SessionOptions, name: &str, value: Option<OptionValue>) -> Result<(), Invalid> {
    match name {
        "catalog" => options.catalog = checked(value, |text| calls.runs.lake().catalog_names().contains(&text))?,
        "schema" => options.schema = checked(value, |text| split_namespace(text).is_ok() && !text.contains('`'))?,
        "time_zone" => options.time_zone = checked(value, |text| text.parse::<Tz>().is_ok())?,
        _ => return Err(Invalid::Name),
    }
    Ok(())
}

/// The options in force for a call. A header of an option's name wins over the session.
pub(super) fn options(calls: &Calls, call: &Call) -> Result<SessionOptions> {
    let mut options = call.connection.session.options.clone();
    for (name, value) in &call.connection.option_headers {
        set(calls, &mut options, name, Some(OptionValue::Text(value.clone())))
            .map_err(|_| error!(InvalidRequest, "the header {name} is {}, which is no {name} here", quoted(value)))?;
    }
    Ok(options)
}

async fn change(calls: &Calls, call: &Call, change: impl FnOnce(&mut Session)) -> Result<()> {
    call.add_to_reply("authorization", call.connection.change(&calls.runs, &call.caller, change).await?);
    Ok(())
}

/// Each option is set or refused on its own.
pub(super) async fn set_options(calls: &Calls, call: &Call, body: Bytes) -> Result<Vec<u8>> {
    if body.len() > MAX_REQUEST_BYTES {
        fail!(LimitExceeded, "the session options take over {MAX_REQUEST_BYTES} bytes");
    }
    let request = OptionMap::decode(body).map_err(|cause| Reason::InvalidRequest.because(cause))?;
    let mut options = call.connection.session.options.clone();
    let mut errors = BTreeMap::new();
    for (name, SessionOptionValue { value }) in request.session_options {
        if let Err(invalid) = set(calls, &mut options, &name, value) {
            errors.insert(name, OptionError { value: invalid as i32 });
        }
    }
    if !call.connection.has_id() {
        call.add_to_reply("set-cookie", Connection::cookie_for(&options)?);
    }
    change(calls, call, |session| session.options = options).await?;
    Ok(SetSessionOptionsResult { errors }.encode_to_vec())
}

pub(super) fn get_options(calls: &Calls, call: &Call) -> Result<Vec<u8>> {
    let SessionOptions { catalog, schema, time_zone } = options(calls, call)?;
    let values = [
        catalog.or(calls.runs.lake().catalog_names().first().map(ToString::to_string)),
        schema.or(Some(lakerun_sql::DEFAULT_NAMESPACE.into())),
        time_zone.or(Some("UTC".into())),
    ];
    let entry = |(name, value): (&str, Option<String>)| {
        (name.to_owned(), SessionOptionValue { value: value.map(OptionValue::Text) })
    };
    Ok(OptionMap { session_options: SessionOptions::NAMES.into_iter().zip(values).map(entry).collect() }
        .encode_to_vec())
}

/// A run whose commit has begun is left alone, since its rows are kept for another `CommitRun`.
pub(super) async fn close(calls: &Calls, call: &Call) -> Result<Vec<u8>> {
    if let Some(id) = super::transaction(call, None)? {
        for run in
            calls.runs.runs_of_transaction(&call.caller, &id).await?.iter().filter(|run| run.state == RunState::Open)
        {
            calls.runs.abort(&call.caller, &run.id, "its connection was closed").await?;
        }
    }
    match call.connection.forget(&calls.runs, &call.caller).await? {
        Some(token) => call.add_to_reply("authorization", token),
        None => call.add_to_reply("set-cookie", Connection::cookie_for(&SessionOptions::default())?),
    }
    Ok(CloseSessionResult { status: CLOSED }.encode_to_vec())
}

pub(super) async fn begin_transaction(calls: &Calls, call: &Call) -> Result<Vec<u8>> {
    let id = Uuid::new_v4();
    change(calls, call, |session| session.transaction = Some(id)).await?;
    Ok(ActionBeginTransactionResult { transaction_id: id.to_string().into() }.as_any().encode_to_vec())
}

/// After a failure the connection stays in the transaction, so that no later write commits by itself.
pub(super) async fn end_transaction(calls: &Calls, call: &Call, request: ActionEndTransactionRequest) -> Result<()> {
    let action = request.action();
    let (Some(id), EndTransaction::Commit | EndTransaction::Rollback) =
        (super::transaction(call, Some(request.transaction_id))?, action)
    else {
        fail!(InvalidRequest, "EndTransaction needs a transaction, and commit or rollback");
    };
    calls.sql.end_transaction(&call.caller, &id, action == EndTransaction::Commit).await?;
    // A late repeat of this call must not take the connection out of its next transaction.
    if super::transaction(call, None)?.is_some_and(|current| current != id) {
        return Ok(());
    }
    let changed = change(calls, call, |session| session.transaction = None).await;
    changed.map_err(|error| error.about("the transaction has ended as asked, but its connection is of no more use"))
}
