//! `MERGE INTO`, `UPDATE` and `DELETE`. Each is one run, whose commit has a query decide on one version of the table.

mod bounds;
mod decoder;

use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use lakerun_base::cpu::compute;
use lakerun_base::{Error, Result};
use lakerun_lake::Place;
use lakerun_ledger::{Mode, RunOptions, Task};
use lakerun_model::conform::Conversion;
use lakerun_model::view::View;
use lakerun_runs::NewRun;
use lakerun_tables::edit::{EditedTable, Editor, RowEdit};
use lakerun_tables::merge::Counts;
use tokio_util::sync::CancellationToken;

use self::decoder::Decoder;
use crate::context::Context;
use crate::errors::stopped;
use crate::input::Input;
use crate::key_filter::KeyFilter;
use crate::query::Query;
use crate::rows::Rows;
use crate::source::{Origin, Stored};
use crate::statement::{Outcome, Statement};
use lakerun_syntax::{Edit, EditShape, Prepared, SOURCE_VIEW, TARGET_VIEW, Text, substitute};

const LEASE_SECONDS: u32 = 60;
/// A hash join takes about so many times the size of the rows that it holds.
const JOIN_EXPANSION: u64 = 4;

/// One statement with one set of parameters.
#[derive(Clone)]
struct StatementEditor {
    context: Context,
    edit: Edit,
    /// With its variables in place.
    sql: String,
    source: Option<Arc<Prepared>>,
    /// Among the statement's bindings.
    binding: usize,
    place: Place,
    branch: Option<String>,
    conversion: Conversion,
    stop: CancellationToken,
}

impl Context {
    /// Each set of parameters has a run of its own.
    pub async fn edit(&self, edit: Edit, source: Option<Arc<Prepared>>, stop: &CancellationToken) -> Result<Outcome> {
        let Statement { scope, time_zone, idempotency_key, bindings, variables, .. } = &*self.statement;
        self.check_no_transaction(&edit.kind.name().to_uppercase())?;
        let runs = &self.engine.runs;
        let _slot = runs.streams().take_slot(&self.caller)?;
        let sql = substitute(&self.statement.sql, variables)?;
        let saved = self.engine.table_named(scope, &edit.table);
        let RunOptions { branch, files, pipeline, properties, mut conversion, .. } = saved.options;
        conversion.time_zone = time_zone.clone().or(conversion.time_zone);
        conversion.strict = false;
        let hash = format!("{:032x}", murmur3::murmur3_x64_128(&mut sql.as_bytes(), 0)?);
        let options = RunOptions {
            mode: Mode::Task(Task::Edit { kind: edit.kind, hash }),
            idempotency_key: idempotency_key.clone(),
            needs_existing_table: true,
            branch: branch.clone(),
            files,
            pipeline,
            properties,
            ..RunOptions::default()
        };
        let request =
            NewRun { table: saved.table, format: saved.format, options, schema: None, lease_seconds: LEASE_SECONDS };
        let place = runs.tables().locate(&request.table).await?;
        let mut editor = StatementEditor {
            context: self.clone(),
            edit,
            sql,
            source,
            binding: 0,
            place,
            branch,
            conversion,
            stop: stop.clone(),
        };
        let mut counts = Counts::default();
        loop {
            let view =
                runs.edit(&self.caller, request.clone(), Box::new(editor.clone())).await.map_err(
                    |error| match editor.binding {
                        0 => error,
                        done => error.about(format!("after {done} rows of parameters, which stay committed")),
                    },
                )?;
            counts += view.run.merged.unwrap_or_default();
            editor.binding += 1;
            if editor.binding >= bindings.len() {
                return Ok(Outcome::Edited { run: view.run.into(), counts, replayed: view.replayed });
            }
        }
    }
}

impl StatementEditor {
    async fn query(&self, context: &Context, prepared: Arc<Prepared>) -> Result<Query> {
        let mut query = context.deadline.limit(context.resolve(prepared.clone())).await?;
        query.parameters = context.bind(&prepared.parameters, context.statement.bindings.get(self.binding))?;
        Ok(query)
    }

    /// The source's rows on disk, so that they are computed once, whatever the query is.
    async fn source_rows(&self, context: &Context, prepared: Arc<Prepared>) -> Result<Input> {
        if let Some([name]) = self.edit.source_name.as_deref()
            && let Some(Origin::Input(input)) = context.views.get(&name.to_ascii_lowercase())
        {
            return Ok(input.clone());
        }
        let Rows { schema, mut batches } = self.query(context, prepared).await?.rows(context.deadline).await?;
        let mut spool = context.engine.spool(SOURCE_VIEW.into(), &schema)?;
        let mut rows = 0;
        while let Some(batch) = batches.try_next().await? {
            rows += batch.num_rows() as u64;
            spool = spool.write(batch).await?;
        }
        spool.seal(rows)
    }

    async fn decide(&self, table: Arc<EditedTable>) -> Result<(Decoder, Rows)> {
        let mut context = self.context.clone();
        context.edited = Some((self.place.clone(), self.branch.clone(), table.clone()));
        let layout = table.layout();
        let address = table.address_fields();
        let indices = || 0..layout.fields.len();
        let mut shape = EditShape {
            columns: layout.fields.clone(),
            generated: indices().filter(|index| layout.generates(&layout.fields[*index])).collect(),
            identities: indices().filter(|index| layout.identity_of(&layout.fields[*index]).is_some()).collect(),
            address: address.iter().map(|field| field.name.clone()).collect(),
            needs_old_rows: table.changes.feed,
            source_columns: vec![],
        };
        let mut target = Stored { is_copied: true, is_streamed: self.source.is_none(), ..Stored::of(table.clone()) };
        target.fields.extend(address);
        let mut is_large = false;
        if let Some(prepared) = &self.source {
            let source = self.source_rows(&context, prepared.clone()).await?;
            shape.source_columns = source.schema.fields().iter().map(|field| field.name().clone()).collect();
            let (only, key) = bounds::of_matches(&source, &self.edit.equal_columns, layout).await?;
            target.only = only;
            target.keys = KeyFilter::of(&source, key, context.engine.runs.budget()).await?;
            is_large = source.file.bytes().saturating_mul(JOIN_EXPANSION)
                > context.engine.runs.budget().lendable_bytes() as u64;
            context.views.insert(SOURCE_VIEW.into(), Origin::Input(source));
        }
        context.views.insert(TARGET_VIEW.into(), Origin::Stored(target));

        let text = Text::Edit { sql: self.sql.clone(), quoted_names: context.statement.quoted_names, shape };
        let (_, prepared) = context.deadline.limit(context.engine.executor.parse(text)).await?;
        let mut query =
            self.query(&context, prepared.ok_or_else(|| Error::internal("an edit has no query"))?.into()).await?;
        query.merge_joins = is_large;
        let rows = query.rows(context.deadline).await?;
        Ok((Decoder::new(&rows.schema, &self.edit.actions, &table, &self.conversion)?, rows))
    }
}

#[async_trait]
impl Editor for StatementEditor {
    async fn edits(&self, table: Arc<EditedTable>) -> Result<BoxStream<'static, Result<RowEdit>>> {
        let (decoder, rows) = self.stop.run_until_cancelled(self.decide(table)).await.ok_or_else(stopped)??;
        let decoder = Arc::new(decoder);
        let decode = move |batch| {
            let decoder = decoder.clone();
            compute(move || decoder.decode(&batch))
        };
        let edits = rows.batches.and_then(decode).map_ok(|edits| futures::stream::iter(edits).map(Ok)).try_flatten();
        // A stop must not look like the end of the rows.
        let stop = self.stop.clone();
        let ending = async move { stop.is_cancelled().then(|| Err(stopped())) };
        let ending = futures::stream::once(ending).filter_map(std::future::ready);
        Ok(edits.take_until(self.stop.clone().cancelled_owned()).chain(ending).boxed())
    }
}
