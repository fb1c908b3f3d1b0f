//! Bulk ingest: one stream into a run of its own, or into its transaction's.

use arrow_flight::sql::{CommandStatementIngest, TableExistsOption, TableNotExistOption};
use lakerun_proto::v1::{BeginRunRequest, TableRef};
use lakerun_runs::Mode;
use lakerun_sql::{DEFAULT_NAMESPACE, Outcome};
use lakerun_tables::lake::join_name;
use lakerun_tables::{Reason, Result, fail};
use serde_json::Value;

use crate::calls::Calls;
use crate::messages::{self, given};
use crate::put::{Ending, feed};
use crate::streaming::{Message, Streaming};

/// Of `BeginRun`'s keys, those that the command itself decides, or that would share a run between calls.
const NOT_OPTIONS: [&str; 7] =
    ["table", "mode", "merge", "schema", "create_table", "overwrite_schema", "idempotency_key"];

/// The command's options are `format` and the keys of `BeginRun`, with lists and maps as JSON.
fn request(calls: &Calls, command: &CommandStatementIngest) -> Result<BeginRunRequest> {
    let mut body = serde_json::json!({"table": {}});
    for (key, text) in &command.options {
        let is_json = text.starts_with(['[', '{']) || ["true", "false"].contains(&text.as_str());
        let value = serde_json::from_str(text).ok().filter(|_| is_json).unwrap_or(Value::from(text.as_str()));
        match key.as_str() {
            "format" => body["table"][key] = value,
            _ if NOT_OPTIONS.contains(&key.as_str()) => fail!(InvalidRequest, "{key} cannot be an ingest option"),
            _ => body[key] = value,
        }
    }
    let parsed = lakerun_proto::json::from_value::<BeginRunRequest>(body);
    let mut request = parsed.map_err(|cause| Reason::InvalidRequest.because(cause).about("the ingest options"))?;
    let [catalog, schema] = [&command.catalog, &command.schema].map(|part| part.as_deref().and_then(given));
    let name = match (catalog, schema) {
        // Many tools have only one field for a name.
        (None, None) if command.table.contains('.') || calls.saved.contains_key(&command.table) => {
            command.table.clone()
        }
        _ => join_name(
            catalog.into_iter().chain(schema.unwrap_or(DEFAULT_NAMESPACE).split('.')).chain([&*command.table]),
        ),
    };
    request.table = Some(TableRef { name, ..request.table.unwrap_or_default() });
    calls.with_defaults(request)
}

pub(super) async fn ingest(stream: &mut Streaming, command: CommandStatementIngest, first: Message) -> Result<i64> {
    let Streaming { calls, call, messages, .. } = stream;
    if command.temporary {
        fail!(InvalidRequest, "there are no temporary tables");
    }
    let (mut run, definition) =
        (messages::new_run(request(calls, &command)?)?, command.table_definition_options.unwrap_or_default());
    run.options.needs_existing_table = definition.if_not_exist() == TableNotExistOption::Fail;
    (run.options.mode, run.options.overwrite_schema) = match definition.if_exists() {
        TableExistsOption::Unspecified | TableExistsOption::Fail => (Mode::ErrorIfExists, false),
        TableExistsOption::Append => (Mode::Append, false),
        TableExistsOption::Replace => (Mode::Overwrite, true),
    };
    let transaction = super::transaction(call, command.transaction_id)?;
    let mut load = calls.sql.open_load(&call.caller, run, transaction.as_deref()).await?;
    let sealed = feed(&calls.runs, &mut load.attempt, first, messages, Ending::HalfClose).await;
    Ok(if let Outcome::Written { rows, .. } = load.finish(sealed).await? { rows as i64 } else { 0 })
}
