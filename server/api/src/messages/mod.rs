//! Between the protocol's messages and the run layer's own types.

#[cfg(test)]
mod tests;

use lakerun_base::{Error, Result, error, fail};
use lakerun_ledger::{
    Attempt, AttemptState, CommitRequest, Mode, Receipt, Run, RunFilter, RunOptions, RunState, RunView, TableName,
    Task, Totals,
};
use lakerun_model::change::{DeleteMode, Sequence};
use lakerun_model::conform::Conversion;
use lakerun_model::format::Format;
use lakerun_proto::v1 as wire;
use lakerun_rows::write::FileOptions;
use lakerun_runs::{NewRun, Resolution};
use lakerun_tables::maintain::Filter;
use lakerun_tables::merge::{Counts, Matched, MergeOptions};
use prost::Message;

const DEFAULT_PAGE: u32 = 100;
const LARGEST_PAGE: u32 = 1000;

const MATCHED: [(wire::Action, Matched); 3] = [
    (wire::Action::Update, Matched::Update),
    (wire::Action::Delete, Matched::Delete),
    (wire::Action::Ignore, Matched::Ignore),
];
pub(crate) const FORMATS: [(wire::Format, Format); 2] =
    [(wire::Format::Iceberg, Format::Iceberg), (wire::Format::Delta, Format::Delta)];
pub(crate) const DELETE_MODES: [(wire::DeleteMode, DeleteMode); 2] = [
    (wire::DeleteMode::CopyOnWrite, DeleteMode::CopyOnWrite),
    (wire::DeleteMode::MergeOnRead, DeleteMode::MergeOnRead),
];
const STATES: [(wire::RunState, RunState); 4] = [
    (wire::RunState::Open, RunState::Open),
    (wire::RunState::Committing, RunState::Committing),
    (wire::RunState::Committed, RunState::Committed),
    (wire::RunState::Aborted, RunState::Aborted),
];
const ATTEMPT_STATES: [(wire::AttemptState, AttemptState); 3] = [
    (wire::AttemptState::Open, AttemptState::Open),
    (wire::AttemptState::Sealed, AttemptState::Sealed),
    (wire::AttemptState::Failed, AttemptState::Failed),
];

fn unknown_number(key: &str, number: i32) -> Error {
    error!(InvalidRequest, "{key} has the number {number}, which this server does not know")
}

/// A number from a newer client is refused, never taken for the default.
pub(crate) fn read_enum<W: Into<i32> + Copy, T: Copy>(key: &str, pairs: &[(W, T)], number: i32) -> Result<Option<T>> {
    let found = pairs.iter().find(|(wire, _)| (*wire).into() == number).map(|(_, ours)| *ours);
    if found.is_none() && number != 0 {
        return Err(unknown_number(key, number));
    }
    Ok(found)
}

pub(crate) fn write_enum<W: Into<i32> + Copy, T: PartialEq>(pairs: &[(W, T)], value: T) -> i32 {
    pairs.iter().find(|(_, ours)| *ours == value).map_or(0, |(wire, _)| (*wire).into())
}

/// `None` for protobuf's zero value, which stands for a field that was not set.
pub(crate) fn given<T: Default + PartialEq>(value: T) -> Option<T> {
    Some(value).filter(|value| *value != T::default())
}

pub(crate) fn filter(sql: String, time_zone: String) -> Option<Filter> {
    let now_ms = chrono::Utc::now().timestamp_millis();
    (!sql.trim().is_empty()).then(|| Filter { sql, time_zone: given(time_zone), now_ms })
}

fn table_name(table: wire::TableRef) -> Result<TableName> {
    match (given(table.name), given(table.path)) {
        (Some(name), None) => Ok(TableName::Name(name)),
        (None, Some(path)) => Ok(TableName::Path(path)),
        _ => fail!(InvalidRequest, "table needs exactly one of name and path"),
    }
}

pub(crate) fn table_ref(name: TableName, format: Format) -> wire::TableRef {
    let table = wire::TableRef { format: write_enum(&FORMATS, format), ..Default::default() };
    match name {
        TableName::Name(name) => wire::TableRef { name, ..table },
        TableName::Path(path) => wire::TableRef { path, ..table },
    }
}

fn merge(merge: wire::Merge) -> Result<MergeOptions> {
    use wire::Action::{Delete, Ignore, Insert};
    let refusal = |key, choices| move |_| error!(InvalidRequest, "merge.{key} must be {choices}");
    let when_matched =
        read_enum("", &MATCHED, merge.when_matched).map_err(refusal("when_matched", "update, delete or ignore"))?;
    let ignores = read_enum("", &[(Insert, false), (Ignore, true)], merge.when_not_matched);
    let deletes = read_enum("", &[(Ignore, false), (Delete, true)], merge.when_not_matched_by_source);
    if merge.ignore_late_rows == Some(true) && merge.order_column.is_empty() {
        fail!(InvalidRequest, "merge.ignore_late_rows needs merge.order_column");
    }
    Ok(MergeOptions {
        newer_by: (merge.ignore_late_rows == Some(true)).then(|| merge.order_column.clone()),
        keys: merge.keys,
        operation_column: given(merge.operation_column),
        order_column: given(merge.order_column),
        unsent_column: given(merge.unsent_column),
        previous_key_column: given(merge.previous_key_column),
        when_matched: when_matched.unwrap_or_default(),
        ignores_new_keys: ignores
            .map_err(refusal("when_not_matched", "insert or ignore"))?
            .unwrap_or(when_matched == Some(Matched::Delete)),
        deletes_the_rest: deletes
            .map_err(refusal("when_not_matched_by_source", "ignore or delete"))?
            .unwrap_or_default(),
        staging_location: given(merge.staging_location),
    })
}

/// Lays a request for a saved table over that table's defaults. Whatever the request sets wins.
pub(crate) fn over_defaults(
    mut request: wire::BeginRunRequest,
    mut defaults: wire::BeginRunRequest,
) -> Result<wire::BeginRunRequest> {
    // The defaults have the table's real name.
    if let Some(table) = &mut request.table {
        table.name.clear();
    }
    // Protobuf's merge would join two lists.
    if !request.partition_by.is_empty() {
        defaults.partition_by.clear();
    }
    let has_keys = request.merge.as_ref().is_some_and(|merge| !merge.keys.is_empty());
    if has_keys && let Some(merge) = &mut defaults.merge {
        merge.keys.clear();
    }
    if ![wire::Mode::Unspecified, wire::Mode::Merge].contains(&request.mode()) {
        defaults.merge = None;
    }
    Message::merge(&mut defaults, request.encode_to_vec().as_slice()).map_err(Error::internal)?;
    Ok(defaults)
}

fn read_mode(number: i32, merge_options: Option<wire::Merge>) -> Result<Mode> {
    let Ok(mode) = wire::Mode::try_from(number) else { return Err(unknown_number("mode", number)) };
    let merge_options = merge(merge_options.unwrap_or_default())?;
    Ok(match mode {
        wire::Mode::Unspecified | wire::Mode::ErrorIfExists => Mode::ErrorIfExists,
        wire::Mode::Append => Mode::Append,
        wire::Mode::Overwrite => Mode::Overwrite,
        wire::Mode::Ignore => Mode::Ignore,
        wire::Mode::OverwritePartitions => Mode::OverwritePartitions,
        wire::Mode::Merge => Mode::Merge(merge_options),
    })
}

fn write_mode(mode: &Mode) -> wire::Mode {
    match mode {
        Mode::ErrorIfExists => wire::Mode::ErrorIfExists,
        Mode::Append => wire::Mode::Append,
        Mode::Overwrite | Mode::ReplaceWhere(_) => wire::Mode::Overwrite,
        Mode::Ignore => wire::Mode::Ignore,
        Mode::OverwritePartitions => wire::Mode::OverwritePartitions,
        Mode::Merge(_) => wire::Mode::Merge,
        Mode::Task(_) => wire::Mode::Unspecified,
    }
}

/// For `BeginRun`, which uses every option.
pub(crate) fn run_to_begin(request: wire::BeginRunRequest) -> Result<NewRun> {
    let has_merge_options = request.merge.is_some();
    let has_condition = request.replace_where.is_some();
    let run = new_run(request)?;
    if has_condition && run.options.replace_where().is_none() {
        let refusal = error!(InvalidRequest, "replace_where needs the mode overwrite, and a condition");
        return Err(refusal.about_table(run.table.as_str()));
    }
    if has_merge_options && run.options.merge().is_none() {
        let refusal = error!(InvalidRequest, "the options under merge need the mode merge");
        return Err(refusal.about_table(run.table.as_str()));
    }
    Ok(run)
}

/// Leaves out the options under `merge` unless that is the mode, since a saved table may have them for other calls.
pub(crate) fn new_run(request: wire::BeginRunRequest) -> Result<NewRun> {
    let table = request.table.ok_or_else(|| error!(InvalidRequest, "table is required"))?;
    let mode = match (
        read_mode(request.mode, request.merge)?,
        filter(request.replace_where.unwrap_or_default(), request.time_zone.clone()),
    ) {
        (Mode::Overwrite, Some(filter)) => Mode::ReplaceWhere(filter),
        (mode, _) => mode,
    };
    let options = RunOptions {
        mode,
        alterations: vec![],
        partition_by: request.partition_by,
        idempotency_key: given(request.idempotency_key),
        pipeline: given(request.pipeline),
        properties: request.properties,
        table_properties: request.table_properties,
        needs_existing_table: request.create_table == Some(false),
        conversion: Conversion {
            strict: request.strict_schema == Some(true),
            truncate_timestamps: request.truncate_timestamps == Some(true),
            time_zone: given(request.time_zone),
        },
        files: FileOptions {
            codec: given(request.codec),
            row_group_bytes: given(request.row_group_bytes),
            target_file_bytes: given(request.target_file_bytes),
            delta_encodings: request.delta_encodings == Some(true),
            delete_mode: read_enum("delete_mode", &DELETE_MODES, request.delete_mode)?,
        },
        branch: given(request.branch),
        overwrite_schema: request.overwrite_schema == Some(true),
        schema_evolution: request.schema_evolution == Some(true),
        transaction: None,
        coalesce: given(request.coalesce as usize),
        share_commit: request.share_commit == Some(true),
        sort_rows: request.sort_rows == Some(true),
        numbers_rows: false,
        imports: false,
    };
    Ok(NewRun {
        format: read_enum("format", &FORMATS, table.format)?,
        table: table_name(table)?,
        schema: given(request.schema).map(|bytes| crate::ipc::framed_schema(&bytes)).transpose()?,
        lease_seconds: request.lease_seconds,
        options,
    })
}

pub(crate) fn commit_request(request: wire::CommitRunRequest) -> CommitRequest {
    let receipt = |wire::Receipt { run_id, stream, attempt, rows }| Receipt {
        run_id,
        stream,
        attempt: attempt as i64,
        rows: rows as i64,
    };
    CommitRequest {
        expected_streams: request.expected_streams.map(|count| count as usize),
        receipts: request.receipts.into_iter().map(receipt).collect(),
        sequence: request.sequence.map(|wire::Sequence { writer, number }| Sequence {
            writer,
            number,
            follows: None,
            lanes: [].into(),
        }),
        checked: None,
    }
}

pub(crate) fn resolution(request: &wire::ResolveRunRequest) -> Result<Resolution> {
    match (request.landed, request.version) {
        (Some(true), version) => Ok(Resolution::Landed { version }),
        (Some(false), None) => Ok(Resolution::NotLanded),
        _ => fail!(InvalidRequest, "landed is required, and version goes only with a run that landed"),
    }
}

pub(crate) fn run_filter(request: wire::ListRunsRequest) -> Result<RunFilter> {
    Ok(RunFilter {
        table: request.table.map(table_name).transpose()?,
        state: read_enum("state", &STATES, request.state)?,
        pipeline: given(request.pipeline),
        before: given(request.page_token),
        page_size: given(request.page_size).unwrap_or(DEFAULT_PAGE).min(LARGEST_PAGE) as usize,
    })
}

pub(crate) fn receipt(Receipt { run_id, stream, attempt, rows }: Receipt) -> wire::Receipt {
    wire::Receipt { run_id, stream, attempt: attempt as u64, rows: rows as u64 }
}

pub(crate) fn time(millis: Option<i64>) -> String {
    let moment = millis.and_then(chrono::DateTime::from_timestamp_millis);
    moment.map(|moment| moment.to_rfc3339_opts(chrono::SecondsFormat::Millis, true)).unwrap_or_default()
}

fn stream(attempts: &[Attempt]) -> wire::Stream {
    let counting = attempts.iter().find(|attempt| attempt.counts);
    let attempt = |attempt: &Attempt| wire::Attempt {
        attempt: attempt.number as u64,
        state: write_enum(&ATTEMPT_STATES, attempt.state),
        rows: attempt.totals.rows as u64,
        error: attempt.error.clone(),
    };
    wire::Stream {
        name: attempts[0].stream.clone(),
        attempt: counting.map_or(0, |attempt| attempt.number as u64),
        rows: counting.map_or(0, |attempt| attempt.totals.rows as u64),
        attempts: attempts.iter().map(attempt).collect(),
    }
}

pub(crate) fn run(RunView { run, attempts, replayed }: RunView) -> wire::Run {
    wire::Run {
        replayed,
        streams: attempts.chunk_by(|a, b| a.stream == b.stream).map(stream).collect(),
        schema: run.schema().and_then(|schema| crate::ipc::frame_schema(&schema).ok()).unwrap_or_default(),
        ..listed_run(run)
    }
}

pub(crate) fn listed_run(run: Run) -> wire::Run {
    let location = run.location().unwrap_or_default().to_owned();
    let warnings = run.warnings();
    let totals = if run.skipped || run.state == RunState::Aborted { Totals::default() } else { run.totals };
    let task = match run.spec.options.task() {
        None => "",
        Some(Task::Compact { .. }) => "compact",
        Some(Task::Delete(_)) => "delete_rows",
        Some(Task::Edit { kind, .. }) => kind.name(),
        Some(Task::RewriteManifests) => "rewrite_manifests",
    };
    let merged = |Counts { inserted, updated, deleted }| wire::Merged { inserted, updated, deleted };
    let report = run.report.as_ref().filter(|_| run.state == RunState::Committed).map(|report| wire::TaskReport {
        added_files: report.added.files,
        added_bytes: report.added.bytes,
        removed_files: report.removed.files,
        removed_bytes: report.removed.bytes,
        deleted_rows: report.deleted_rows,
        rewritten_manifests: report.rewritten_manifests,
    });
    wire::Run {
        run_id: run.id,
        report,
        state: write_enum(&STATES, run.state),
        table: Some(table_ref(run.spec.table, run.spec.format)),
        location,
        mode: write_mode(&run.spec.options.mode).into(),
        task: task.into(),
        version: run.version,
        rows: totals.rows as u64,
        files: totals.files as u64,
        bytes: totals.bytes as u64,
        merged: run.merged.filter(|_| run.state == RunState::Committed && !run.skipped).map(merged),
        skipped: run.skipped,
        streams: vec![],
        schema: vec![],
        pipeline: run.spec.options.pipeline.unwrap_or_default(),
        idempotency_key: run.spec.options.idempotency_key.unwrap_or_default(),
        error: run.error,
        warnings,
        replayed: false,
        created_at: time(Some(run.created_ms)),
        expires_at: time((run.state == RunState::Open).then_some(run.expires_ms)),
        finished_at: time(run.finished_ms),
    }
}
