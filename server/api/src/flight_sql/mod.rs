//! Flight SQL, for stock drivers. No replica keeps anything for a connection: handles carry their statements, and a
//! transaction is a run in the ledger.

mod handle;
mod ingest;
mod metadata;

use arrow::datatypes::Schema;
use arrow_flight::sql::*;
use arrow_flight::{Action, FlightInfo, PutResult};
use bytes::Bytes;
use lakerun_sql::{Outcome, Rows, Statement};
use lakerun_tables::{Reason, Result, error, fail};
use prost::Message as _;

use self::handle::Handle;
use crate::call::Call;
use crate::calls::Calls;
use crate::get::info;
use crate::ipc::frame_schema;
use crate::streaming::{Message, Streaming};

const TYPE_PREFIX: &str = "type.googleapis.com/arrow.flight.protocol.sql.";

pub(crate) const ACTIONS: [(&str, &str); 4] = [
    ("CreatePreparedStatement", "Flight SQL: plans a statement"),
    ("ClosePreparedStatement", "Flight SQL: forgets a statement"),
    ("BeginTransaction", "Flight SQL: starts a transaction, which its first write makes a run"),
    ("EndTransaction", "Flight SQL: commits or rolls back a transaction"),
];

/// `None` if the bytes are not Flight SQL's.
pub(crate) fn command(bytes: &[u8]) -> Result<Option<Command>> {
    let any = Any::decode(bytes).ok().filter(|any| any.type_url.starts_with(TYPE_PREFIX));
    any.map(Command::try_from).transpose().map_err(|cause| Reason::InvalidRequest.because(cause))
}

fn not_served<T>(command: &Command, method: &str) -> Result<T> {
    let name = command.type_url().trim_start_matches(TYPE_PREFIX);
    fail!(InvalidRequest, "{method} does not take the Flight SQL command {}", lakerun_tables::error::quoted(name))
}

/// The transaction that a command names, or else the one in its connection's token.
fn transaction(call: &Call, named: Option<Bytes>) -> Result<Option<String>> {
    let parse = |id: Bytes| {
        uuid::Uuid::try_parse_ascii(&id).map_err(|_| error!(InvalidRequest, "the transaction id is not one of ours"))
    };
    let named = named.filter(|id| !id.is_empty()).map(parse).transpose()?;
    Ok(named.or(call.connection.transaction).map(|id| id.to_string()))
}

/// The rows that a statement has changed.
async fn update(
    calls: &Calls,
    call: &Call,
    statement: Statement,
    stop: &tokio_util::sync::CancellationToken,
) -> Result<i64> {
    match calls.sql.execute(&call.caller, statement, stop).await? {
        Outcome::Written { rows, .. } => Ok(rows as i64),
        Outcome::Dropped { .. } => Ok(0),
        Outcome::Rows(_) | Outcome::Sealed(_) => {
            fail!(InvalidRequest, "the statement is a query, and was sent as an update")
        }
    }
}

pub(crate) async fn flight_info(calls: &Calls, call: &Call, command: Command) -> Result<FlightInfo> {
    let mut handle = match command {
        Command::CommandStatementQuery(it) => Handle::new(it.query, transaction(call, it.transaction_id)?),
        Command::CommandPreparedStatementQuery(it) => Handle::read(it.prepared_statement_handle)?,
        other => return info(&metadata::schema(&other)?, [other.into_any().encode_to_vec()]),
    };
    handle.transaction = handle.transaction.or(transaction(call, None)?);
    let statement = handle.statement(&calls.runs).await?;
    if let Some(schema) = calls.sql.describe(&call.caller, statement.clone()).await?.schema {
        return info(&schema, [TicketStatementQuery { statement_handle: handle.write()? }.as_any().encode_to_vec()]);
    }
    // Drivers send every statement this way, and need not fetch a ticket, or may fetch it twice. So it runs now.
    let (own, call, stop) = (calls.clone(), call.clone(), calls.stop.child_token());
    let _caller_leaves = stop.clone().drop_guard();
    let span = call.span.clone();
    let rows = calls
        .tasks
        .spawn(tracing::Instrument::instrument(async move { update(&own, &call, statement, &stop).await }, span))
        .await??;
    Ok(info(&Schema::empty(), [])?.with_total_records(rows))
}

/// Runs nothing.
pub(crate) async fn schema(calls: &Calls, call: &Call, command: Command) -> Result<Schema> {
    let handle = match command {
        Command::CommandStatementQuery(it) => Handle::new(it.query, transaction(call, it.transaction_id)?),
        Command::CommandPreparedStatementQuery(it) => Handle::read(it.prepared_statement_handle)?,
        other => return metadata::schema(&other),
    };
    let schema = calls.sql.describe(&call.caller, handle.in_call(call, &calls.runs).await?).await?.schema;
    Ok(schema.map_or(Schema::empty(), std::sync::Arc::unwrap_or_clone))
}

pub(crate) async fn get(calls: &Calls, call: &Call, command: Command) -> Result<Rows> {
    match command {
        Command::TicketStatementQuery(it) => {
            calls.sql.query(&call.caller, Handle::read(it.statement_handle)?.statement(&calls.runs).await?).await
        }
        other => metadata::rows(calls, &call.caller, other).await.map(Into::into),
    }
}

pub(crate) async fn put(mut stream: Streaming, command: Command, first: Message) -> Result<()> {
    let update_result = |record_count| DoPutUpdateResult { record_count }.encode_to_vec();
    let answer = match command {
        Command::CommandStatementIngest(it) => update_result(ingest::ingest(&mut stream, it, first).await?),
        Command::CommandStatementUpdate(it) => {
            drop(first);
            let statement = Statement {
                sql: it.query,
                transaction: transaction(&stream.call, it.transaction_id)?,
                ..<_>::default()
            };
            update_result(update(&stream.calls, &stream.call, statement, &stream.stop).await?)
        }
        Command::CommandPreparedStatementUpdate(it) => {
            let handle = Handle::read(it.prepared_statement_handle)?.bind(first, &mut stream.messages).await?;
            let statement = handle.in_call(&stream.call, &stream.calls.runs).await?;
            // A batch of no rows runs the statement no times.
            let is_idle = handle.has_parameters() && statement.bindings.is_empty();
            update_result(if is_idle {
                0
            } else {
                update(&stream.calls, &stream.call, statement, &stream.stop).await?
            })
        }
        Command::CommandPreparedStatementQuery(it) => {
            let handle = Handle::read(it.prepared_statement_handle)?.bind(first, &mut stream.messages).await?;
            DoPutPreparedStatementResult { prepared_statement_handle: Some(handle.write()?) }.encode_to_vec()
        }
        other => return not_served(&other, "DoPut"),
    };
    stream.replies.answer(&PutResult { app_metadata: answer.into() });
    Ok(())
}

/// What an action answers, and the transaction that the connection is in from now on, if that has changed.
pub(crate) type Acted = (Option<Vec<u8>>, Option<Option<uuid::Uuid>>);

pub(crate) async fn act(calls: Calls, call: Call, action: Action) -> Result<Acted> {
    Ok(match command(&action.body)? {
        Some(Command::ActionCreatePreparedStatementRequest(it)) => {
            // The connection's own transaction is not kept, since a statement may outlive it.
            let named = it.transaction_id.filter(|_| call.connection.transaction.is_none());
            let handle = Handle::new(it.query, named.map(|id| transaction(&call, Some(id))).transpose()?.flatten());
            let found = calls.sql.describe(&call.caller, handle.in_call(&call, &calls.runs).await?).await?;
            let prepared = ActionCreatePreparedStatementResult {
                prepared_statement_handle: handle.write()?,
                dataset_schema: frame_schema(found.schema.as_deref().unwrap_or(&Schema::empty()))?.into(),
                parameter_schema: frame_schema(&found.parameters)?.into(),
            };
            (Some(prepared.as_any().encode_to_vec()), None)
        }
        Some(Command::ActionClosePreparedStatementRequest(_)) => (None, None),
        _ if action.r#type == "BeginTransaction" => {
            let id = uuid::Uuid::new_v4();
            (
                Some(ActionBeginTransactionResult { transaction_id: id.to_string().into() }.as_any().encode_to_vec()),
                Some(Some(id)),
            )
        }
        Some(Command::ActionEndTransactionRequest(it)) => {
            let (Some(id), 1..=2) = (transaction(&call, Some(it.transaction_id))?, it.action) else {
                fail!(InvalidRequest, "EndTransaction needs a transaction, and commit or rollback");
            };
            calls.sql.end_transaction(&call.caller, &id, it.action == EndTransaction::Commit as i32).await?;
            (None, Some(None))
        }
        _ => fail!(InvalidRequest, "the body is not Flight SQL's request for {}", action.r#type),
    })
}
