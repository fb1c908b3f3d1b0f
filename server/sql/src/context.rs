//! What a statement's names and parameters mean, and the rows that its query gives.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::Field;
use datafusion::common::ScalarValue;
use futures::{StreamExt, TryStreamExt};
use lakerun_base::error::quoted;
use lakerun_base::{Reason, Result, error, fail};
use lakerun_expressions::types::{EXACT, parse_arrow_type};
use lakerun_lake::{Moment, Place};
use lakerun_ledger::{Mode, Run, RunState, TableName};
use lakerun_model::view::change_log::Start;
use lakerun_model::view::{At, View};
use lakerun_runs::{Caller, Grant, NewRun, Staged};
use lakerun_tables::maintain::Filter;

use crate::changes::Since;
use crate::engine::Engine;
use crate::errors::from_datafusion;
use crate::query::Query;
use crate::retype::{in_zone, retyped};
use crate::rows::Rows;
use crate::runtime::Deadline;
use crate::source::{Origin, Stored};
use crate::statement::{Bindings, Parameter, Statement};
use crate::zone::{parse_time, zone_or_utc};
use lakerun_syntax::{ChangeRange, Command, Explain, Prepared, Relation, Text, TimeTravel, hinted_key, substitute};

/// A statement being carried out for a caller.
#[derive(Clone)]
pub(crate) struct Context {
    pub engine: Arc<Engine>,
    pub caller: Caller,
    pub statement: Arc<Statement>,
    pub zone: String,
    pub deadline: Deadline,
    /// By their names in lower case.
    pub views: BTreeMap<String, Origin>,
    /// The table that the statement edits, and the version of it that all its names for that table mean.
    pub edited: Option<(Place, Option<String>, Arc<dyn View>)>,
    /// The runs that are being checked together, each with its number in the request. Their tables are seen as they will be.
    pub joint: Vec<(usize, Arc<Staged>)>,
}

impl Context {
    pub async fn new(engine: &Arc<Engine>, caller: &Caller, mut statement: Statement) -> Result<Self> {
        let inputs = std::mem::take(&mut statement.inputs).into_iter();
        if let Some(key) = hinted_key(&substitute(&statement.sql, &statement.variables)?)?
            && statement.idempotency_key.replace(key).is_some()
        {
            fail!(InvalidRequest, "the request has an idempotency key, and so has the statement");
        }
        let mut context = Self {
            edited: None,
            joint: vec![],
            views: inputs.map(|input| (input.view.to_ascii_lowercase(), Origin::Input(input))).collect(),
            zone: zone_or_utc(statement.time_zone.as_deref())?,
            deadline: Deadline::start(engine.runs.limits()),
            statement: statement.into(),
            engine: engine.clone(),
            caller: caller.clone(),
        };
        if let Some(run_id) = context.statement.run_id.clone() {
            context.show_run(&engine.runs.staged(caller, &run_id, None).await?, "").await?;
        }
        Ok(context)
    }

    /// The run's table as its commit would find it, or an empty one if there is none.
    async fn current(&self, Staged { run, layout, .. }: &Staged) -> Result<Stored> {
        let view_at = async |at| self.engine.runs.lake().view(&run.spec.place, Some(run.spec.format), &at).await;
        let view = match view_at(run.spec.options.branch.clone().map_or(At::Newest, At::Reference)).await {
            // A missing branch starts from the main line.
            Err(error) if error.reason == Reason::VersionNotFound => view_at(At::Newest).await?,
            view => view?,
        };
        Ok(view.map_or(Stored { fields: layout.fields.clone(), ..Stored::default() }, Stored::of))
    }

    /// Adds the views `run` and `current`, each with `suffix` after its name.
    pub async fn show_run(&mut self, staged: &Staged, suffix: &str) -> Result<()> {
        let current = self.current(staged).await?;
        let run = Stored {
            fields: staged.layout.fields.clone(),
            staged: Some(staged.listing.clone().into()),
            ..Stored::default()
        };
        for (name, stored) in [("run", run), ("current", current)] {
            if self.views.insert(format!("{name}{suffix}"), Origin::Stored(stored)).is_some() {
                fail!(InvalidRequest, "an input cannot be called {name} beside run_id");
            }
        }
        Ok(())
    }

    /// The table with a run's rows in it. `None` if the run does more than add rows or replace them all.
    async fn after(&self, staged: &Staged) -> Result<Option<Stored>> {
        let current = self.current(staged).await?;
        let view = match staged.run.spec.options.mode {
            Mode::Overwrite => None,
            Mode::Append | Mode::ErrorIfExists | Mode::Ignore if current.fields == staged.layout.fields => current.view,
            _ if current.view.is_none() && staged.run.spec.options.merge().is_none() => None,
            _ => return Ok(None),
        };
        Ok(Some(Stored {
            fields: staged.layout.fields.clone(),
            view,
            staged: Some(staged.listing.clone().into()),
            ..Stored::default()
        }))
    }

    /// The table with the rows that the statement's transaction, or the runs that are being checked, have written to it.
    async fn with_unpublished_rows(&self, table: &TableName) -> Result<Option<Stored>> {
        if self.statement.transaction.is_none() && self.joint.is_empty() {
            return Ok(None);
        }
        let runs = &self.engine.runs;
        let key = runs.tables().locate(table).await?.key();
        let writes_to_it =
            |run: &Run| run.state == RunState::Open && !run.spec.drops_rows() && run.spec.place.key() == key;
        if let Some((number, staged)) = self.joint.iter().find(|(_, staged)| writes_to_it(&staged.run)) {
            let unknown =
                || error!(InvalidSql, "{table} cannot be shown as it will be; use run_{number} and current_{number}");
            return self.after(staged).await?.ok_or_else(unknown).map(Some);
        }
        let Some(transaction) = &self.statement.transaction else { return Ok(None) };
        let Some(run) = runs.runs_of_transaction(&self.caller, transaction).await?.into_iter().find(writes_to_it)
        else {
            return Ok(None);
        };
        let changed = || error!(Conflict, "the columns of {table} have changed during the transaction");
        self.after(&runs.staged(&self.caller, &run.id, None).await?).await?.ok_or_else(changed).map(Some)
    }

    /// Of the tables among `relations` that the caller may read. A name that leads nowhere fails when it is looked up.
    async fn moment(&self, relations: &[Relation]) -> Result<Moment> {
        let runs = &self.engine.runs;
        let mut places = Vec::new();
        for Relation { name, .. } in
            relations.iter().filter(|_| relations.len() > 1 && runs.lake().has_ledger_catalog())
        {
            let place = runs.tables().locate(&self.engine.table_named(&self.statement.scope, name).table).await;
            places.extend(place.ok().filter(|place| self.caller.has(&[Grant::Read], place, runs.lake())));
        }
        runs.lake().moment(places).await
    }

    pub async fn find(&self, Relation { name, travel, changes }: &Relation, moment: &Moment) -> Result<Origin> {
        if let ([only], None, None) = (&name[..], travel, changes)
            && let Some(view) = self.views.get(&only.to_ascii_lowercase())
        {
            return Ok(view.clone());
        }
        let NewRun { table, format, options, .. } = self.engine.table_named(&self.statement.scope, name);
        let is_plain = travel.is_none() && changes.is_none();
        if let Some((place, branch, view)) = self.edited.as_ref().filter(|_| is_plain)
            && self.engine.runs.tables().locate(&table).await?.key() == place.key()
            && options.branch == *branch
        {
            return Ok(Origin::Stored(Stored::of(view.clone())));
        }
        let at = match travel {
            None if is_plain && let Some(stored) = self.with_unpublished_rows(&table).await? => {
                return Ok(Origin::Stored(stored));
            }
            None => options.branch.map_or(At::Newest, At::Reference),
            Some(TimeTravel::Version(version)) => At::Version(*version),
            Some(TimeTravel::Reference(name)) => At::Reference(name.clone()),
            Some(TimeTravel::Time(text)) => At::Time(parse_time(text, self.statement.time_zone.as_deref())?),
        };
        match self.engine.runs.tables().view_in(moment, &self.caller, &table, format, &at).await {
            Err(error) if error.reason == Reason::TableNotFound && name.len() == 1 && !self.views.is_empty() => {
                let views: Vec<_> = self.views.keys().map(|view| quoted(view)).collect();
                Err(error!(TableNotFound, "{}, and the views are {}", error.message, views.join(", ")))
            }
            view => {
                let view = view?;
                let Some(ChangeRange { from, keys }) = changes else { return Ok(Origin::Stored(Stored::of(view))) };
                let start = match from {
                    TimeTravel::Version(version) => Start::With(*version),
                    TimeTravel::Time(text) | TimeTravel::Reference(text) => {
                        let time_ms = parse_time(text, self.statement.time_zone.as_deref())?.saturating_sub(1);
                        self.engine.start_of(&self.caller, &table, format, Since::Time(time_ms)).await?
                    }
                };
                let feed = self
                    .engine
                    .feed(&*view, start, keys, None)
                    .await
                    .map_err(|error| error.about_table(table.as_str()))?;
                Ok(Origin::Changes(feed, None))
            }
        }
    }

    /// A condition that a run keeps, with the statement's time zone and the present time.
    pub fn filter(&self, sql: String) -> Filter {
        Filter { sql, time_zone: self.statement.time_zone.clone(), now_ms: lakerun_base::ambient::now_ms() }
    }

    /// Refuses a statement that cannot be rolled back, if it is part of a transaction.
    pub fn check_no_transaction(&self, what: &str) -> Result<()> {
        if self.statement.transaction.is_some() {
            fail!(
                WrongState,
                "{what} cannot be rolled back, so it cannot be part of a transaction; turn autocommit on"
            );
        }
        Ok(())
    }

    /// The command, and its query with nothing looked up yet.
    pub async fn parse(&self) -> Result<(Command, Option<Arc<Prepared>>)> {
        self.parse_with(false).await
    }

    /// The query with its parameters left as placeholders, so that their types can be inferred.
    pub async fn parse_unbound(&self) -> Result<Option<Arc<Prepared>>> {
        let (_, query) = self.parse_with(true).await?;
        Ok(query)
    }

    async fn parse_with(&self, placeholders: bool) -> Result<(Command, Option<Arc<Prepared>>)> {
        let sql = substitute(&self.statement.sql, &self.statement.variables)?;
        let text = Text::Statement { sql, placeholders, quoted_names: self.statement.quoted_names };
        let (command, prepared) = self.deadline.limit(self.engine.executor.parse(text)).await?;
        Ok((command, prepared.map(Arc::new)))
    }

    /// Finds the query's tables. Each is at one version from here on.
    pub async fn resolve(&self, prepared: Arc<Prepared>) -> Result<Query> {
        let mut origins = Vec::new();
        let moment = self.moment(&prepared.relations).await?;
        for relation in &prepared.relations {
            origins.push(self.find(relation, &moment).await?);
        }
        Ok(Query::new(&self.engine.executor, prepared, origins, &self.zone))
    }

    pub fn bind(&self, names: &BTreeSet<String>, bindings: Option<&Bindings>) -> Result<Vec<(String, ScalarValue)>> {
        let value = |name: &String| match bindings.and_then(|bindings| bindings.get(name)) {
            Some(Parameter::Value(row)) => {
                let zoned = in_zone(&Field::new("", row.data_type().clone(), true).into(), &self.zone);
                ScalarValue::try_from_array(row, 0)
                    .and_then(|value| value.cast_to(zoned.data_type()))
                    .map_err(from_datafusion)
            }
            Some(Parameter::Text { value, ty }) => {
                let ty = parse_arrow_type(ty, &self.zone)?;
                ScalarValue::Utf8(value.clone()).cast_to_with_options(&ty, &EXACT).map_err(from_datafusion)
            }
            None => Err(error!(InvalidRequest, "it has no value")),
        };
        let pair = |name: &String| {
            Ok((name.clone(), value(name).map_err(|error| error.about(format!("parameter {}", quoted(name))))?))
        };
        names.iter().map(pair).collect()
    }

    /// The rows of `query` for each of the bindings.
    async fn rows(&self, mut query: Query, parameters: &BTreeSet<String>) -> Result<Rows> {
        let bindings = &self.statement.bindings;
        query.parameters = self.bind(parameters, bindings.first())?;
        let Rows { schema, batches } = query.clone().rows(self.deadline).await?;
        let context = self.clone();
        let parameters = parameters.clone();
        let own_schema = schema.clone();
        let later = futures::stream::iter(1..bindings.len()).then(move |at| {
            let mut query = query.clone();
            let deadline = context.deadline;
            let bound = context.bind(&parameters, context.statement.bindings.get(at));
            async move {
                query.parameters = bound?;
                Ok::<_, lakerun_base::Error>(query.rows(deadline).await?.batches)
            }
        });
        Ok(Rows {
            schema,
            batches: batches.chain(later.try_flatten().map(move |batch| retyped(&batch?, &own_schema))).boxed(),
        })
    }

    /// The statement's result, with its declared fields.
    pub async fn result(&self, prepared: Arc<Prepared>, explain: Option<Explain>) -> Result<Rows> {
        let mut query = self.deadline.limit(self.resolve(prepared.clone())).await?;
        query.fields = self.statement.fields.clone();
        query.explain = explain;
        self.rows(query, &prepared.parameters).await
    }

    /// The result of a statement that only reads.
    pub async fn stream(&self, command: &Command, query: Option<Arc<Prepared>>) -> Result<Rows> {
        let Some(query) = query.filter(|_| command.only_reads()) else {
            fail!(InvalidRequest, "a statement that changes a table cannot be fetched by ticket; use DoExchange");
        };
        let slot = self.engine.runs.streams().take_slot(&self.caller)?;
        let Rows { schema, batches } = self.result(query, command.explain()).await?;
        // The stream owns the slot, so the slot is held until the stream is dropped.
        let batches = batches.inspect(move |_| {
            let _held = &slot;
        });
        Ok(Rows { schema, batches: batches.boxed() })
    }
}
