//! Statements that change tables. Every row goes through a run, like any writer's.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use futures::StreamExt;
use lakerun_base::error::quoted;
use lakerun_base::{Error, Result, error, fail};
use lakerun_expressions::functions::wall_clock;
use lakerun_expressions::types::timestamp;
use lakerun_ledger::{CommitRequest, Mode, Receipt, Run, RunOptions, RunState};
use lakerun_model::layout::Layout;
use lakerun_model::schema::index_of;
use lakerun_model::transform::Transform;
use lakerun_runs::{Caller, Grant, NewRun, OpenAttempt, may_have_landed, transaction_part};
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use crate::engine::Engine;
use crate::errors::{from_datafusion, stopped};
use crate::rows::Rows;
use crate::statement::{Outcome, Statement};
use lakerun_syntax::{Creation, Insertion, Overwrite, Prepared};

/// How often an attempt that waits for rows renews its lease, and gives back memory that others need.
const REST_EVERY: Duration = Duration::from_millis(500);

const MAX_TRANSACTION_TABLES: usize = 100;

/// One stream into a run of its own, or into a transaction's.
pub struct Load {
    engine: Arc<Engine>,
    caller: Caller,
    pub attempt: OpenAttempt,
    /// The options that were asked for, and that the transaction's run has otherwise.
    pub unused_options: Vec<&'static str>,
    run: Run,
}

/// Whether a write asks for a value other than the one that its transaction's run has.
fn differs<T: Default + PartialEq>(asked: &T, fixed: &T) -> bool {
    *asked != T::default() && asked != fixed
}

/// A transaction keeps the options of its first write. A later write is refused if its rows would then go elsewhere or
/// mean something else. Returns its other options that have no effect.
fn check_later_options(request: &NewRun, run: &Run) -> Result<Vec<&'static str>> {
    let asked = &request.options;
    let fixed = &run.spec.options;
    let essential = [
        ("branch", differs(&asked.branch, &fixed.branch)),
        ("format", differs(&request.format, &Some(run.spec.format))),
        ("time_zone", differs(&asked.conversion.time_zone, &fixed.conversion.time_zone)),
        ("strict_schema", differs(&asked.conversion.strict, &fixed.conversion.strict)),
    ];
    if let Some((name, _)) = essential.iter().find(|(_, differs)| *differs) {
        fail!(WrongState, "{}: the transaction's first write had another {name}; commit that first", request.table);
    }
    if let Some(layout) = run.layout() {
        lakerun_model::partition::check_agrees(&asked.partition_by, layout)?;
    }
    let others = [
        ("pipeline", differs(&asked.pipeline, &fixed.pipeline)),
        ("properties", differs(&asked.properties, &fixed.properties)),
        ("table_properties", differs(&asked.table_properties, &fixed.table_properties)),
        ("lease_seconds", differs(&(i64::from(request.lease_seconds) * 1000), &run.lease_ms)),
        ("truncate_timestamps", differs(&asked.conversion.truncate_timestamps, &fixed.conversion.truncate_timestamps)),
        ("codec", differs(&asked.files.codec, &fixed.files.codec)),
        ("row_group_bytes", differs(&asked.files.row_group_bytes, &fixed.files.row_group_bytes)),
        ("target_file_bytes", differs(&asked.files.target_file_bytes, &fixed.files.target_file_bytes)),
        ("delta_encodings", differs(&asked.files.delta_encodings, &fixed.files.delta_encodings)),
        ("schema_evolution", differs(&asked.schema_evolution, &fixed.schema_evolution)),
        ("coalesce", differs(&asked.coalesce, &fixed.coalesce)),
        ("share_commit", differs(&asked.share_commit, &fixed.share_commit)),
    ];
    Ok(others.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect())
}

impl Engine {
    /// The transaction's run on the request's table. If it has none, the request is made ready to begin the next.
    async fn run_in(&self, caller: &Caller, transaction: &str, request: &mut NewRun) -> Result<Option<Run>> {
        let table = &request.table;
        let runs = self.runs.runs_of_transaction(caller, transaction).await?;
        request.options.transaction = Some(transaction_part(transaction, runs.len()));
        let Some(first) = runs.first() else { return Ok(None) };
        runs.iter()
            .try_for_each(|run| run.check_open().map(drop))
            .map_err(|error| error.about("the transaction has ended or failed"))?;
        let place = self.runs.tables().locate(table).await?;
        let Some(run) = runs.iter().find(|run| run.spec.place.key() == place.key()).cloned() else {
            let lake = self.runs.lake();
            caller.check(&[Grant::Commit], &place, lake, "it").map_err(|error| error.about_table(table.as_str()))?;
            let found = lake.detect(&place, None).await?.map(|state| state.layout().format);
            let own = (&place, found.unwrap_or(first.spec.format), found.is_some());
            if let Some(why) =
                lake.why_not_atomic(&[(&first.spec.place, first.spec.format, first.base().is_some()), own]).await?
            {
                let first = &first.spec.table;
                fail!(
                    WrongState,
                    "a transaction writes to one table where {why}, and this one has {first}; commit it before writing to {table}"
                );
            }
            if runs.len() >= MAX_TRANSACTION_TABLES {
                fail!(LimitExceeded, "a transaction writes to at most {MAX_TRANSACTION_TABLES} tables");
            }
            return Ok(None);
        };
        match request.options.mode {
            Mode::Append if !run.spec.drops_rows() => Ok(Some(run)),
            Mode::ErrorIfExists => fail!(TableExists, "{table}: this transaction has already written to it"),
            _ => {
                fail!(
                    WrongState,
                    "{table}: only a transaction's first write to it can create or replace; commit that first"
                )
            }
        }
    }

    pub async fn open_load(
        self: &Arc<Self>,
        caller: &Caller,
        mut request: NewRun,
        transaction: Option<&str>,
    ) -> Result<Load> {
        let begun = if let Some(id) = transaction { self.run_in(caller, id, &mut request).await? } else { None };
        let mut unused_options = Vec::new();
        let run = match begun {
            Some(run) => {
                unused_options = check_later_options(&request, &run)?;
                run
            }
            None => self.runs.begin(caller, request).await?.run,
        };
        // A repeated statement takes the place of whatever an earlier one has sent under its key.
        let is_repeatable = run.spec.options.idempotency_key.is_some() && transaction.is_none();
        let stream = if is_repeatable { "statement".into() } else { uuid::Uuid::now_v7().to_string() };
        match self.runs.start_attempt(caller, &run.id, &stream).await {
            Ok(attempt) => Ok(Load { engine: self.clone(), caller: caller.clone(), attempt, unused_options, run }),
            Err(error) => Err(self.abandon(caller, &run, error).await),
        }
    }

    async fn abandon(&self, caller: &Caller, run: &Run, why: Error) -> Error {
        if let Err(error) = self.runs.abort(caller, &run.id, &why.to_string()).await {
            tracing::warn!(run_id = run.id, %error, "a failed write's run is left to expire");
            // The transaction can then still be committed, with this write's rows if their seal was recorded.
            if run.spec.options.transaction.is_some() {
                return may_have_landed(why);
            }
        }
        why
    }

    /// A run that is left behind is named, since its rows are kept and its outcome may be open.
    async fn commit(&self, caller: &Caller, run: &Run) -> Result<Run> {
        let committed = self.runs.commit(caller, &run.id, &CommitRequest::default()).await;
        committed.map(|view| view.run).map_err(|error| error.about(format!("run {}", run.id)).with_run(&run.id))
    }

    /// A transaction that has written nothing has no run, and costs nothing.
    pub async fn end_transaction(&self, caller: &Caller, transaction: &str, commit: bool) -> Result<()> {
        let runs = self.runs.runs_of_transaction(caller, transaction).await?;
        if commit && let Some(failed) = runs.iter().find(|run| run.state == RunState::Aborted) {
            for run in runs.iter().filter(|run| run.state == RunState::Open) {
                self.runs.abort(caller, &run.id, "another write of its transaction failed").await?;
            }
            return Err(failed.wrong_state());
        }
        match &runs[..] {
            [only] if commit => self.commit(caller, only).await.map(drop),
            [_, _, ..] if commit => {
                let requests: Vec<_> = runs.iter().map(|run| (run.id.clone(), CommitRequest::default())).collect();
                self.runs.commit_runs(caller, &requests, false).await.map(drop)
            }
            _ => {
                for run in runs.iter().filter(|run| run.state != RunState::Aborted) {
                    self.runs.abort(caller, &run.id, "rolled back").await?;
                }
                Ok(())
            }
        }
    }
}

impl Load {
    /// Commits, unless the run is a transaction's. A failure aborts the run, so no part of a transaction can land.
    pub async fn finish(self, sealed: Result<Receipt>) -> Result<Outcome> {
        let Self { engine, caller, attempt, run, .. } = self;
        let rows = match sealed {
            Ok(_) if run.spec.drops_rows() => 0,
            Ok(receipt) => receipt.rows as u64,
            Err(error) => return Err(engine.abandon(&caller, &run, attempt.fail(error).await).await),
        };
        drop(attempt);
        let run = match run.spec.options.transaction {
            Some(_) => run,
            None => engine.commit(&caller, &run).await.map_err(may_have_landed)?,
        };
        Ok(Outcome::Written { run: run.into(), rows, replayed: false })
    }
}

/// Waits for `work`, and meanwhile keeps the attempt's lease alive.
async fn while_renewing<T>(
    attempt: &mut OpenAttempt,
    stop: &CancellationToken,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mut work = std::pin::pin!(work);
    loop {
        tokio::select! {
            biased;
            () = stop.cancelled() => return Err(stopped()),
            done = &mut work => return done,
            () = tokio::time::sleep(REST_EVERY) => attempt.renew().await.and(attempt.rest().await)?,
        }
    }
}

async fn write_and_seal(
    attempt: &mut OpenAttempt,
    stop: &CancellationToken,
    rows: impl Future<Output = Result<Rows>>,
) -> Result<Receipt> {
    let Rows { schema, mut batches } = while_renewing(attempt, stop, rows).await?;
    let mut count = 0;
    attempt.set_schema(&schema).await?;
    while let Some(batch) = while_renewing(attempt, stop, async { batches.next().await.transpose() }).await? {
        count += batch.num_rows() as u64;
        attempt.write(batch).await?;
    }
    attempt.seal(count).await
}

/// Otherwise the partitions that are replaced would not be the ones that the statement means.
fn check_partitions_by(layout: &Layout, column: &str) -> Result<()> {
    let id = index_of(&layout.fields, column)?.map(|index| layout.fields[index].id);
    if !layout.partitioning.iter().any(|field| Some(field.source_id) == id && field.transform != Transform::Void) {
        fail!(SchemaMismatch, "the table is not partitioned by column {}", quoted(column));
    }
    Ok(())
}

fn columns_of(run: &Run) -> Result<Schema> {
    run.schema().ok_or_else(|| error!(WrongState, "the transaction has not yet defined its table"))
}

/// A query's column as it is sent for the table's column `name`. The writer would refuse an instant for a column without
/// a zone. In SQL it means the time on the clock.
pub(crate) fn sent_as(field: &Field, name: &str, table: &Schema) -> Field {
    let column = table.fields().iter().find(|column| column.name().eq_ignore_ascii_case(name));
    match field.data_type() {
        DataType::Timestamp(_, Some(_)) if column.is_some_and(|column| *column.data_type() == timestamp(None)) => {
            Field::new(name, timestamp(None), true)
        }
        _ => field.clone().with_name(name),
    }
}

fn no_rows(schema: Schema) -> Rows {
    Rows { schema: schema.into(), batches: futures::stream::empty().boxed() }
}

pub(crate) fn inserted(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let column = |(values, field): (&ArrayRef, &FieldRef)| match values.data_type() == field.data_type() {
        true => Ok(values.clone()),
        false => wall_clock(values).map_err(from_datafusion),
    };
    let columns = batch.columns().iter().zip(schema.fields()).map(column).collect::<Result<_>>()?;
    Ok(RecordBatch::try_new(schema.clone(), columns)?)
}

impl Context {
    pub async fn write_stream(
        &self,
        query: Arc<Prepared>,
        run_id: &str,
        stream: &str,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        let mut attempt = self.engine.runs.start_attempt(&self.caller, run_id, stream).await?;
        match write_and_seal(&mut attempt, stop, self.result(query, None)).await {
            Ok(receipt) => Ok(Outcome::Sealed(receipt)),
            Err(error) => Err(attempt.fail(error).await),
        }
    }

    /// The run begins before the query's tables are looked up, so an overwrite cannot lose a commit that it did not
    /// read.
    async fn write<F: Future<Output = Result<Rows>>>(
        &self,
        mut request: NewRun,
        stop: &CancellationToken,
        rows: impl FnOnce(Run) -> F,
    ) -> Result<Outcome> {
        let Statement { time_zone, idempotency_key, transaction, .. } = &*self.statement;
        request.options.conversion.time_zone = time_zone.clone().or(request.options.conversion.time_zone);
        if idempotency_key.is_some() {
            request.options.idempotency_key.clone_from(idempotency_key);
            let run = self.engine.runs.begin(&self.caller, request.clone()).await?.run;
            if run.spec.options.mode.name() != request.options.mode.name() || run.spec.options.task().is_some() {
                fail!(InvalidRequest, "the idempotency_key is that of run {}, which does something else", run.id);
            } else if run.state != RunState::Open {
                let run = self.engine.commit(&self.caller, &run).await?;
                return Ok(Outcome::Written { rows: run.totals.rows as u64, run: run.into(), replayed: true });
            }
        }
        let mut load = self.engine.open_load(&self.caller, request, transaction.as_deref()).await?;
        let sealed = write_and_seal(&mut load.attempt, stop, rows(load.run.clone())).await;
        load.finish(sealed).await
    }

    pub async fn truncate(&self, table: &[String], stop: &CancellationToken) -> Result<Outcome> {
        let mut request = self.engine.table_named(&self.statement.scope, table);
        request.options = RunOptions {
            mode: Mode::Overwrite,
            needs_existing_table: true,
            overwrite_schema: false,
            ..request.options
        };
        self.write(request, stop, async |run| columns_of(&run).map(no_rows)).await
    }

    pub async fn create(
        &self,
        creation: Creation,
        query: Option<Arc<Prepared>>,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        let Creation { table, or_replace, if_not_exists, columns, format, partition_by, properties } = creation;
        let declared = Arc::unwrap_or_clone(columns.schema());
        let mut request = self.engine.table_named(&self.statement.scope, &table);
        let options = &mut request.options;
        options.mode = if or_replace {
            Mode::Overwrite
        } else if if_not_exists {
            Mode::Ignore
        } else {
            Mode::ErrorIfExists
        };
        options.overwrite_schema = or_replace;
        options.needs_existing_table = false;
        options.table_properties.extend(properties);
        if !partition_by.is_empty() {
            options.partition_by = partition_by;
        }
        request.format = format.or(request.format);
        let rows = async |run: Run| match query.filter(|_| !run.spec.drops_rows()) {
            Some(query) => self.result(query, None).await,
            None => Ok(no_rows(declared)),
        };
        self.write(request, stop, rows).await
    }

    pub async fn insert(
        &self,
        insertion: Insertion,
        query: Arc<Prepared>,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        let mut request = self.engine.table_named(&self.statement.scope, &insertion.table);
        let mode = match &insertion.overwrite {
            None => Mode::Append,
            Some(Overwrite::Table) => Mode::Overwrite,
            Some(Overwrite::Partitions(_)) => {
                self.check_no_transaction("an overwrite of partitions").map(|()| Mode::OverwritePartitions)?
            }
            Some(Overwrite::Where(sql)) => {
                self.check_no_transaction("an overwrite of some rows")?;
                request.options.schema_evolution = false;
                Mode::ReplaceWhere(self.filter(sql.clone()))
            }
        };
        request.options = RunOptions { mode, needs_existing_table: true, overwrite_schema: false, ..request.options };
        let rows = async |run: Run| {
            if let (Some(Overwrite::Partitions(columns)), Some(layout)) = (&insertion.overwrite, run.layout()) {
                columns.iter().try_for_each(|column| check_partitions_by(layout, column))?;
            }
            self.inserted_rows(&insertion, query, &columns_of(&run)?).await
        };
        self.write(request, stop, rows).await
    }

    /// The query's rows under the names of the columns that they go into. The writer converts them, without loss.
    async fn inserted_rows(&self, insertion: &Insertion, prepared: Arc<Prepared>, table: &Schema) -> Result<Rows> {
        let Rows { schema, batches } = self.result(prepared, None).await?;
        let names_in = |schema: &Schema| schema.fields().iter().map(|field| field.name().clone()).collect();
        let constants = &insertion.constant_columns;
        let mut names: Vec<String> = match &insertion.columns[..] {
            [] => names_in(if insertion.by_name { &schema } else { table }),
            listed => listed.to_vec(),
        };
        names.retain(|name| !constants.iter().any(|constant| constant.eq_ignore_ascii_case(name)));
        names.extend(constants.iter().cloned());
        if names.len() != schema.fields().len() {
            fail!(
                SchemaMismatch,
                "the statement gives {} columns for the {} columns {names:?}",
                schema.fields().len(),
                names.len()
            );
        }
        let named = |(field, name): (&FieldRef, &String)| sent_as(field, name, table);
        let schema = Arc::new(Schema::new(schema.fields().iter().zip(&names).map(named).collect::<Vec<_>>()));
        Ok(Rows { schema: schema.clone(), batches: batches.map(move |batch| inserted(&batch?, &schema)).boxed() })
    }

    pub async fn drop_table(&self, table: &[String], if_exists: bool, purge: bool) -> Result<Outcome> {
        let table = self.engine.table_named(&self.statement.scope, table).table;
        self.check_no_transaction("DROP TABLE")?;
        match self.engine.runs.drop_table(&self.caller, &table, purge).await.map_err(may_have_landed)? {
            false if !if_exists => fail!(TableNotFound, "{table}: it does not exist"),
            existed => Ok(Outcome::Dropped { existed }),
        }
    }
}
