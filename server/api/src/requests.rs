//! From the protocol's requests for reads and SQL to the engine's own types.

use lakerun_base::{Reason, Result, fail};
use lakerun_ledger::TableName;
use lakerun_model::format::Format;
use lakerun_model::view::At;
use lakerun_proto::{json, v1 as wire};
use lakerun_runs::NewRun;
use lakerun_sql::{Changes, Column, Parameter, Read, Since, Statement, parse_time};

use crate::calls::Calls;
use crate::messages;
use crate::messages::given;

pub(crate) fn parse<M: prost::Name + Default>(command: &[u8]) -> Result<M> {
    crate::request_limits::check_json([command])?;
    json::from_bytes(command).map_err(|cause| Reason::InvalidRequest.because(cause).about("the command"))
}

fn columns(columns: Vec<wire::Column>) -> Vec<Column> {
    let column = |wire::Column { name, r#type, precision, scale, format }| Column {
        name,
        ty: given(r#type),
        precision,
        scale,
        format: given(format),
    };
    columns.into_iter().map(column).collect()
}

fn read_changes(changes: wire::Changes, time_zone: &str) -> Result<Changes> {
    let after = match (changes.after_version, given(changes.after_timestamp)) {
        (Some(version), None) => Since::Version(version),
        (None, Some(text)) => Since::Time(parse_time(&text, given(time_zone))?),
        _ => fail!(InvalidRequest, "changes takes exactly one of after_version and after_timestamp"),
    };
    Ok(Changes { after, keys: changes.keys })
}

/// Without its inputs.
pub(crate) fn statement(request: wire::SqlRequest) -> Statement {
    let parameter = |(name, wire::Parameter { value, r#type })| {
        (name, Parameter::Text { value, ty: given(r#type).unwrap_or("string".into()) })
    };
    Statement {
        sql: request.sql,
        variables: request.variables,
        bindings: vec![request.parameters.into_iter().map(parameter).collect()],
        fields: columns(request.fields),
        time_zone: given(request.time_zone),
        run_id: given(request.run_id),
        into: request.into.map(|into| (into.run_id, into.stream)),
        idempotency_key: given(request.idempotency_key),
        ..Statement::default()
    }
}

/// A statement that a ticket can stand for.
pub(crate) fn query(request: wire::SqlRequest) -> Result<Statement> {
    if !request.inputs.is_empty() || request.into.is_some() || !request.idempotency_key.is_empty() {
        fail!(InvalidRequest, "a statement with inputs, into or an idempotency_key goes by DoExchange");
    }
    Ok(statement(request))
}

impl Calls {
    /// The table and the version that a request means. A saved table brings its own branch.
    pub fn version_of(&self, request: wire::DescribeTableRequest) -> Result<(TableName, Option<Format>, At)> {
        let wire::DescribeTableRequest { table, version, timestamp, time_zone, branch, .. } = request;
        let NewRun { table, format, options, .. } =
            messages::new_run(self.with_defaults(wire::BeginRunRequest { table, ..Default::default() })?)?;
        let at = match (version, given(timestamp), given(branch)) {
            (None, None, branch) => branch.or(options.branch).map_or(At::Newest, At::Reference),
            (Some(version), None, None) => At::Version(version),
            (None, Some(text), None) => At::Time(parse_time(&text, given(time_zone).as_deref())?),
            _ => fail!(InvalidRequest, "give only one of version, timestamp and branch"),
        };
        Ok((table, format, at))
    }

    pub fn read(&self, request: wire::ReadRequest) -> Result<(Read, At)> {
        let wire::ReadRequest { table, version, timestamp, time_zone, branch, .. } = request;
        let (table, format, at) = self.version_of(wire::DescribeTableRequest {
            table,
            version,
            timestamp,
            time_zone: time_zone.clone(),
            branch,
            measure: false,
        })?;
        let changes = request.changes.map(|changes| read_changes(changes, &time_zone)).transpose()?;
        Ok((
            Read {
                changes,
                table,
                format,
                columns: columns(request.columns),
                filter: given(request.filter),
                time_zone: given(time_zone),
            },
            at,
        ))
    }
}
