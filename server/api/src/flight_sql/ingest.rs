//! Bulk ingest: one stream into a run of its own, or into its transaction's.

use arrow_flight::sql::{CommandStatementIngest, TableExistsOption, TableNotExistOption};
use lakerun_base::error::quoted;
use lakerun_base::{Reason, Result, error, fail, join_name};
use lakerun_lake::split_namespace;
use lakerun_ledger::Mode;
use lakerun_proto::v1::{BeginRunRequest, TableRef};
use lakerun_sql::Scope;
use serde_json::Value;

use crate::call::Call;
use crate::calls::Calls;
use crate::messages;
use crate::messages::given;
use crate::session::SessionOptions;
use crate::streaming::{Message, Streaming};
use crate::upload::{self, Ending};

/// Of `BeginRun`'s keys, those that the command itself decides, or that would share a run between calls.
const NOT_OPTIONS: [&str; 7] =
    ["table", "mode", "merge", "schema", "create_table", "overwrite_schema", "idempotency_key"];

const EXPECTED_ROWS: &str = "expected_rows";

fn expected_rows(command: &CommandStatementIngest) -> Result<Option<u64>> {
    let parse = |text: &String| {
        text.parse().map_err(|_| error!(InvalidRequest, "{EXPECTED_ROWS} is {}, which is no count", quoted(text)))
    };
    command.options.get(EXPECTED_ROWS).map(parse).transpose()
}

/// What the command leaves out of the name comes from the session.
fn table_name(calls: &Calls, call: &Call, command: &CommandStatementIngest, session: &Scope) -> Result<String> {
    let [catalog, schema] = [&command.catalog, &command.schema].map(|part| part.clone().and_then(given));
    if let Some(catalog) = catalog.as_deref().filter(|name| !calls.runs.lake().catalog_names().contains(name)) {
        call.warn(&format!("the server has no catalog {}, so the ingest goes to its default one", quoted(catalog)));
    }
    let parts = match (catalog, schema) {
        (None, None) if calls.saved.contains_key(&command.table) => return Ok(command.table.clone()),
        // Many tools have only one field for a name.
        (None, None) if command.table.contains('.') => calls.sql.qualified(session, &split_namespace(&command.table)?),
        (catalog, schema) => {
            let scope =
                Scope { catalog: catalog.or(session.catalog.clone()), schema: schema.or(session.schema.clone()) };
            scope.name_of(&command.table)
        }
    };
    Ok(join_name(parts.iter().map(String::as_str)))
}

/// The command's options are `format`, `expected_rows` and the keys of `BeginRun`, with lists and maps as JSON.
fn request(
    calls: &Calls,
    call: &Call,
    command: &CommandStatementIngest,
    session: SessionOptions,
) -> Result<BeginRunRequest> {
    crate::request_limits::check_json(command.options.values().map(String::as_bytes))?;
    let mut body = serde_json::json!({"table": {}});
    for (key, text) in &command.options {
        let is_json = text.starts_with(['[', '{']) || ["true", "false"].contains(&text.as_str());
        let value = serde_json::from_str(text).ok().filter(|_| is_json).unwrap_or(Value::from(text.as_str()));
        match key.as_str() {
            EXPECTED_ROWS => {}
            "format" => body["table"][key] = value,
            _ if NOT_OPTIONS.contains(&key.as_str()) => fail!(InvalidRequest, "{key} cannot be an ingest option"),
            _ => body[key] = value,
        }
    }
    let parsed = lakerun_proto::json::from_value::<BeginRunRequest>(body);
    let mut request = parsed.map_err(|cause| Reason::InvalidRequest.because(cause).about("the ingest options"))?;
    let name = table_name(calls, call, command, &session.scope())?;
    request.time_zone = given(request.time_zone).or(session.time_zone).unwrap_or_default();
    request.table = Some(TableRef { name, ..request.table.unwrap_or_default() });
    calls.with_defaults(request)
}

pub(super) async fn ingest(stream: &mut Streaming, command: CommandStatementIngest, first: Message) -> Result<i64> {
    let Streaming { calls, call, messages, .. } = stream;
    if command.temporary {
        fail!(InvalidRequest, "there are no temporary tables");
    }
    let mut run = messages::new_run(request(calls, call, &command, super::session::options(calls, call)?)?)?;
    let ending = Ending::HalfClose { expected_rows: expected_rows(&command)? };
    let definition = command.table_definition_options.unwrap_or_default();
    let (Ok(if_not_exist), Ok(if_exists)) =
        (TableNotExistOption::try_from(definition.if_not_exist), TableExistsOption::try_from(definition.if_exists))
    else {
        fail!(InvalidRequest, "table_definition_options has a value that lakerun does not know");
    };
    run.options.needs_existing_table = if_not_exist == TableNotExistOption::Fail;
    run.options.mode = match if_exists {
        TableExistsOption::Unspecified | TableExistsOption::Fail => Mode::ErrorIfExists,
        TableExistsOption::Append => Mode::Append,
        TableExistsOption::Replace => Mode::Overwrite,
    };
    run.options.overwrite_schema = if_exists == TableExistsOption::Replace;
    let transaction = super::transaction(call, command.transaction_id)?;
    call.forbid_repeat();
    let mut load = calls.sql.open_load(&call.caller, run, transaction.as_deref()).await?;
    for option in &load.unused_options {
        call.warn(&format!("{option} has no effect: a transaction keeps the options of its first write"));
    }
    let sealed = upload::receive(&calls.runs, &mut load.attempt, first, messages, ending).await;
    super::changed_rows(call, load.finish(sealed).await?)
}
