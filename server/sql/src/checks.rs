//! Conditions that a run's rows must meet before they are published.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use futures::TryStreamExt;
use lakerun_base::error::quoted;
use lakerun_base::{Error, Reason, Result, fail};
use lakerun_ledger::{CommitRequest, RunView};
use lakerun_runs::{Caller, Committed, Staged};

use crate::context::Context;
use crate::engine::Engine;
use crate::query::Query;
use crate::rows::Rows;
use crate::statement::Statement;
use crate::zone::zone_or_utc;
use lakerun_syntax::{CheckForm, Command, SHOWN_COLUMNS, Text};

const MAX_CHECKS: usize = 100;
const SHOWN_CHARS: usize = 60;

/// One run of `CommitRuns`.
pub struct CheckedCommit {
    pub run_id: String,
    pub request: CommitRequest,
    pub checks: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct JointOptions {
    pub allow_partial: bool,
    pub dry_run: bool,
}

fn check_count(checks: &[String]) -> Result<()> {
    if checks.len() > MAX_CHECKS {
        fail!(LimitExceeded, "a commit has at most {MAX_CHECKS} checks");
    }
    Ok(())
}

impl Engine {
    /// Commits a run if its rows pass the checks. If not, it stays open. A repeated call checks nothing again.
    pub async fn commit_checked(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        request: CommitRequest,
        checks: &[String],
    ) -> Result<RunView> {
        let committed = self.check_and_commit(caller, id, request, checks).await;
        self.note_if_incomplete(&[id.to_owned()], committed.as_ref().err()).await;
        committed
    }

    /// Commits the runs if all pass their checks. If not, all stay open.
    pub async fn commit_all_checked(
        self: &Arc<Self>,
        caller: &Caller,
        commits: Vec<CheckedCommit>,
        options: JointOptions,
    ) -> Result<Committed> {
        let noted: Vec<String> =
            if options.dry_run { vec![] } else { commits.iter().map(|commit| commit.run_id.clone()).collect() };
        let committed = self.check_and_commit_all(caller, commits, options, &noted).await;
        self.note_if_incomplete(&noted, committed.as_ref().err()).await;
        committed
    }

    /// Keeps a refusal with its runs, for an operator. The caller is told of it even if the ledger is away.
    async fn note_refusal(&self, ids: &[String], why: &str) {
        for id in ids {
            if let Err(error) = self.runs.ledger().note_refusal(id, why).await {
                tracing::warn!(run_id = id.as_str(), %error, "cannot note why a commit was refused");
            }
        }
    }

    async fn note_if_incomplete(&self, ids: &[String], error: Option<&Error>) {
        if let Some(error) = error
            && error.reason == Reason::IncompleteRun
        {
            self.note_refusal(ids, &error.to_string()).await;
        }
    }

    async fn check_and_commit(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        mut request: CommitRequest,
        checks: &[String],
    ) -> Result<RunView> {
        check_count(checks)?;
        if !checks.is_empty()
            && let Some(run) = self.runs.awaiting_commit(caller, id).await?.filter(|run| !run.spec.drops_rows())
        {
            let _slot = self.runs.streams().take_slot(caller)?;
            request = self.runs.adopt(caller, id, &request).await?;
            let staged = self.runs.staged(caller, id, Some(&request)).await?;
            let context = Context::new(self, caller, Statement::default()).await?;
            self.runs.renewing(&run, context.check_run(&staged, checks, &[id.to_owned()])).await?;
            request.checked = Some(staged.receipts);
        }
        self.runs.commit(caller, id, &request).await
    }

    async fn check_and_commit_all(
        self: &Arc<Self>,
        caller: &Caller,
        mut commits: Vec<CheckedCommit>,
        options: JointOptions,
        noted: &[String],
    ) -> Result<Committed> {
        commits.iter().try_for_each(|commit| check_count(&commit.checks))?;
        let ids: Vec<_> = commits.iter().map(|commit| commit.run_id.as_str()).collect();
        let is_atomic = self.runs.check_together(caller, &ids, options.allow_partial).await?;
        let mut views = Vec::new();
        for CheckedCommit { run_id, request, .. } in commits.iter().filter(|_| options.dry_run) {
            if request.receipts.iter().any(|receipt| receipt.run_id != *run_id) {
                fail!(InvalidRequest, "a dry run adopts no other run's receipts");
            }
            views.push(self.runs.check_commit(caller, run_id, request).await?);
        }
        if commits.iter().any(|commit| !commit.checks.is_empty()) {
            self.check_jointly(caller, &mut commits, noted).await?;
        }
        if options.dry_run {
            return Ok(Committed { runs: views, is_atomic });
        }
        let requests: Vec<_> = commits.into_iter().map(|commit| (commit.run_id, commit.request)).collect();
        self.runs.commit_runs(caller, &requests, options.allow_partial).await
    }

    /// Notes in each request the attempts that the checks have seen. A run that is past its checks has no views.
    async fn check_jointly(
        self: &Arc<Self>,
        caller: &Caller,
        commits: &mut [CheckedCommit],
        noted: &[String],
    ) -> Result<()> {
        let _slot = self.runs.streams().take_slot(caller)?;
        let mut context = Context::new(self, caller, Statement::default()).await?;
        let mut open = Vec::new();
        for commit in commits.iter() {
            open.push(self.runs.awaiting_commit(caller, &commit.run_id).await?);
        }
        // The checks of a run that drops its rows may be about the others.
        let publishes_rows = open.iter().flatten().any(|run| !run.spec.drops_rows());
        for (index, CheckedCommit { run_id, request, .. }) in commits.iter_mut().enumerate() {
            if publishes_rows && open[index].is_some() {
                *request = self.runs.adopt(caller, run_id, request).await?;
                let staged = self.runs.staged(caller, run_id, Some(request)).await?;
                request.checked = Some(staged.receipts.clone());
                context.show_run(&staged, &format!("_{}", index + 1)).await?;
                context.joint.push((index + 1, staged.into()));
            }
        }
        let checks = async {
            for (number, staged) in &context.joint {
                let checked = context.clone().check_run(staged, &commits[number - 1].checks, noted).await;
                checked.map_err(|error| error.about_table(staged.run.spec.table.as_str()).with_run(&staged.run.id))?;
            }
            Ok(())
        };
        self.runs.renewing_all(&Vec::from_iter(context.joint.iter().map(|(_, staged)| &staged.run)), checks).await
    }
}

fn cell(batch: &RecordBatch, column: usize, row: usize) -> Result<String> {
    let text = ArrayFormatter::try_new(batch.column(column), &FormatOptions::new().with_null("NULL"))?
        .value(row)
        .try_to_string()?;
    Ok(text.chars().take(SHOWN_CHARS).flat_map(char::escape_debug).collect())
}

/// The columns that a check's text names, and as many of the first as there is room for.
fn columns_shown_for(check: &str, batch: &RecordBatch) -> Vec<usize> {
    let check = check.to_lowercase();
    let is_part_of_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let is_named = |at: &usize| {
        let name = batch.schema_ref().field(*at).name().to_lowercase();
        let stands_alone = |start: usize| {
            !check[..start].ends_with(is_part_of_name) && !check[start + name.len()..].starts_with(is_part_of_name)
        };
        check.match_indices(&name).any(|(start, _)| stands_alone(start))
    };
    let (named, others): (Vec<_>, Vec<_>) = (0..batch.num_columns()).partition(is_named);
    let mut shown: Vec<_> = named.into_iter().chain(others).take(SHOWN_COLUMNS).collect();
    shown.sort();
    shown
}

fn describe(batch: &RecordBatch, columns: impl IntoIterator<Item = usize>, row: usize) -> Result<String> {
    let pair = |at| Ok(format!("{} = {}", batch.schema_ref().field(at).name(), cell(batch, at, row)?));
    Ok(columns.into_iter().take(SHOWN_COLUMNS).map(pair).collect::<Result<Vec<_>>>()?.join(", "))
}

impl Context {
    /// The checks see the run as `run` and `current`, in its own time zone. A failure is kept with the runs `noted`.
    async fn check_run(mut self, staged: &Staged, checks: &[String], noted: &[String]) -> Result<()> {
        let time_zone = staged.run.spec.options.conversion.time_zone.clone();
        self.zone = zone_or_utc(time_zone.as_deref())?;
        self.statement = Statement { time_zone, ..Statement::default() }.into();
        self.show_run(staged, "").await?;
        self.check_all(checks, noted).await
    }

    async fn check_all(&self, checks: &[String], noted: &[String]) -> Result<()> {
        let mut failures = Vec::new();
        let mut failed_checks = Vec::new();
        for check in checks {
            let found = self
                .deadline
                .limit(self.check(check))
                .await
                .map_err(|error| error.about(format!("check {}", quoted(check))))?;
            if found.is_some() {
                failed_checks.push(quoted(check));
            }
            failures.extend(found.map(|found| format!("{} found {found}", quoted(check))));
        }
        if !failures.is_empty() {
            let failed = failures.len();
            let all = checks.len();
            // It has none of the rows that were found, because a caller may see a run without the right to read them.
            let why = format!("{}: {}", Reason::CheckFailed.name(), failed_checks.join("; "));
            self.engine.note_refusal(noted, &why).await;
            fail!(CheckFailed, "{failed} of {all} checks failed, and the run stays open: {}", failures.join("; "));
        }
        Ok(())
    }

    async fn query_of(&self, check: &str, form: CheckForm) -> Result<(Command, Query)> {
        let (command, prepared) = self.engine.executor.parse(Text::Check(check.into(), form)).await?;
        let prepared = prepared.ok_or_else(|| Error::internal("a check has no query"))?;
        if let Some(name) = prepared.parameters.first() {
            fail!(InvalidSql, "a check cannot have a parameter, such as {}", quoted(name));
        }
        Ok((command, self.resolve(prepared.into()).await?))
    }

    /// The first row whose first column is not true.
    async fn first_failure(&self, query: Query) -> Result<Option<RecordBatch>> {
        let Rows { schema, mut batches } = query.rows(self.deadline).await?;
        if schema.fields().first().is_none_or(|first| *first.data_type() != DataType::Boolean) {
            fail!(InvalidSql, "a check is a condition, or a query whose first column is one");
        }
        while let Some(batch) = batches.try_next().await? {
            if let Some(row) = batch.column(0).as_boolean().iter().position(|verdict| verdict != Some(true)) {
                return Ok(Some(batch.slice(row, 1)));
            }
        }
        Ok(None)
    }

    async fn verdict(&self, query: Query) -> Result<Option<String>> {
        let shown = |row: RecordBatch| {
            if row.num_columns() > 1 { describe(&row, 1..row.num_columns(), 0) } else { cell(&row, 0, 0) }
        };
        self.first_failure(query).await?.map(shown).transpose()
    }

    /// What a failed check has found.
    async fn check(&self, check: &str) -> Result<Option<String>> {
        let (command, over_run) = self.query_of(check, CheckForm::OverRun).await?;
        if matches!(command, Command::Query) || over_run.aggregates().await? {
            return self.verdict(over_run).await;
        }
        // A condition that names no column of the run must hold even if the run has no rows.
        let (_, alone) = self.query_of(check, CheckForm::Alone).await?;
        match alone.aggregates().await {
            Err(error) if error.reason == Reason::InvalidSql => {}
            _ => return self.verdict(alone).await,
        }
        let (_, count) = self.query_of(check, CheckForm::Count).await?;
        let Some(failed) = self.first_failure(count).await? else { return Ok(None) };
        let (_, sample) = self.query_of(check, CheckForm::Sample).await?;
        let batches: Vec<_> = sample.rows(self.deadline).await?.batches.try_collect().await?;
        let rows = batches.iter().flat_map(|batch| {
            (0..batch.num_rows()).map(move |row| describe(batch, columns_shown_for(check, batch), row))
        });
        let rows = rows.collect::<Result<Vec<_>>>()?.join("), (");
        Ok(Some(format!("{} rows that fail it, such as ({rows})", cell(&failed, 1, 0)?)))
    }
}
