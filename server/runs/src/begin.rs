//! `BeginRun`: everything that can be refused is refused here, before a row is sent.

use arrow::datatypes::Schema;
use lakerun_base::ambient::ordered_uuid;
use lakerun_base::{Properties, Result, fail};
use lakerun_expressions::rules::check_writable;
use lakerun_lake::Place;
use lakerun_ledger::{Found, Inserted, Mode, RunOptions, RunView, Spec, TableName, Task, check_name, check_properties};
use lakerun_model::format::Format;
use lakerun_model::layout::Layout;
use lakerun_model::table::State;
use lakerun_model::{evolve, partition};
use lakerun_rows::write::{Settings, Trial};
use lakerun_storage::{Uri, check_exact};
use lakerun_tables::alter::Alteration;
use lakerun_tables::edit::EditKind;
use lakerun_tables::merge::{Matched, change_layout, relaxed};
use lakerun_tables::rewrite::{check_readable, row_changes};

use crate::access::{Caller, Grant};
use crate::request::NewRun;
use crate::service::Runs;
use crate::warnings;

const DEFAULT_LEASE_SECONDS: u32 = 3600;
pub const FOLDER_PROPERTIES: [&str; 4] =
    ["write.data.path", "write.metadata.path", "write.object-storage.path", "write.folder-storage.path"];

fn check_options(options: &RunOptions) -> Result<()> {
    let names =
        [("idempotency_key", &options.idempotency_key), ("pipeline", &options.pipeline), ("branch", &options.branch)];
    for (what, name) in names {
        name.as_ref().map_or(Ok(()), |name| check_name(what, name))?;
    }
    check_properties("properties", &options.properties)?;
    check_properties("table_properties", &options.table_properties)?;
    if options.replace_where().is_some() && (options.overwrite_schema || options.schema_evolution) {
        fail!(InvalidRequest, "replace_where cannot change the schema; alter the table first");
    }
    if options.overwrite_schema && options.mode != Mode::Overwrite {
        fail!(InvalidRequest, "overwrite_schema needs the mode overwrite");
    }
    if options.overwrite_schema && options.branch.as_ref().is_some_and(|branch| branch != "main") {
        fail!(InvalidRequest, "overwrite_schema cannot go to a branch, because all branches share one schema");
    }
    if options.schema_evolution && options.conversion.strict {
        fail!(InvalidRequest, "schema_evolution and strict_schema contradict each other");
    }
    if options.imports && options.rewrites_files() {
        fail!(
            InvalidRequest,
            "an import leaves its files as they are, so it takes no merge, replace_where, coalesce or sort_rows"
        );
    }
    options.conversion.check()?;
    options.files.check()
}

fn metadata_folder(layout: &Layout) -> &str {
    layout.properties.get("write.metadata.path").map_or(&layout.location, |folder| folder.trim_end_matches('/'))
}

/// Refuses a run whose commit would have to read rows that we cannot read.
fn check_may_rewrite(options: &RunOptions, table: &dyn State) -> Result<()> {
    match &options.mode {
        Mode::Merge(merge) if merge.when_matched == Matched::Update => {
            check_readable(table.layout(), "so a merge cannot update its rows")?;
            row_changes(table, "merge", options.files.delete_mode).map(drop)
        }
        Mode::Merge(_) => row_changes(table, "merge", options.files.delete_mode).map(drop),
        Mode::ReplaceWhere(_) => row_changes(table, "delete", options.files.delete_mode).map(drop),
        Mode::Task(Task::Edit { kind: EditKind::Merge | EditKind::Update, .. }) => {
            check_readable(table.layout(), "so its rows cannot be updated").and(check_writable(table.layout()))
        }
        Mode::Task(Task::Compact { .. }) => check_readable(table.layout(), "so its rows cannot be copied"),
        _ => Ok(()),
    }
}

/// False for a task that only marks rows or rewrites metadata, and so needs to understand no column.
pub(crate) fn writes_rows(options: &RunOptions, table: &dyn State) -> Result<bool> {
    Ok(match options.task() {
        Some(Task::RewriteManifests) => false,
        Some(Task::Delete(_) | Task::Edit { kind: EditKind::Delete, .. }) => {
            row_changes(table, "delete", options.files.delete_mode)?;
            check_readable(table.layout(), "").is_ok()
        }
        _ => true,
    })
}

impl Runs {
    pub async fn begin(&self, caller: &Caller, request: NewRun) -> Result<RunView> {
        let table = request.table.clone();
        let view = self.begin_or_find(caller, request).await.map_err(|error| error.about_table(table.as_str()))?;
        tracing::Span::current().record("run_id", &view.run.id);
        Ok(view)
    }

    async fn begin_or_find(&self, caller: &Caller, request: NewRun) -> Result<RunView> {
        let NewRun { table, format, options, schema, lease_seconds } = request;
        check_options(&options)?;
        schema.as_ref().map_or(Ok(()), |schema| self.limits.check_schema(schema))?;
        let place = self.tables.locate(&table).await?;
        self.check_may_begin(caller, &place, &options)?;
        let lease_ms = i64::from(if lease_seconds == 0 { DEFAULT_LEASE_SECONDS } else { lease_seconds }) * 1000;
        loop {
            if let Some(earlier) = self.run_with_key(&place, &options).await? {
                return Ok(earlier);
            }
            let mut spec = match self.inspect(table.clone(), place.clone(), format, options.clone()).await {
                Ok(spec) => spec,
                Err(_) if self.operations.await_drop(&place).await? => continue,
                // The key's own run may have just made the table.
                Err(error) => return self.run_with_key(&place, &options).await?.ok_or(error),
            };
            spec.warnings.extend(warnings::of_lease(lease_seconds, self.limits.run_age_seconds));
            let layout = match &schema {
                Some(schema) if !spec.drops_rows() => self.layout_for(&spec, None, schema).await?,
                _ => None,
            };
            let evolving = spec.found.as_ref().filter(|_| options.schema_evolution && !options.overwrite_schema);
            spec.last_fixed_id = evolving.map(|found| layout.as_ref().unwrap_or(&found.layout).last_field_id);
            let id = ordered_uuid().to_string();
            let owner = caller.as_owner(options.transaction.as_deref());
            match self.ledger.insert(&id, &spec, layout.as_ref(), lease_ms, &self.limits, owner).await? {
                Inserted::Yes => {
                    tracing::info!(run_id = id, table = %spec.place, mode = %spec.options.mode.name(), "began");
                    return self.ledger.view(&id).await;
                }
                Inserted::KeyTaken if options.transaction.is_some() => {
                    fail!(WrongState, "two writes began in one transaction at once")
                }
                Inserted::KeyTaken => {}
                Inserted::TableIsBeingDropped => _ = self.operations.await_drop(&place).await?,
            }
        }
    }

    fn check_may_begin(&self, caller: &Caller, place: &Place, options: &RunOptions) -> Result<()> {
        caller.check(&[Grant::Commit], place, self.lake(), "it")?;
        if options.replace_where().is_some() {
            // A filter's errors can tell of the rows' values.
            caller.check(&[Grant::Read], place, self.lake(), "it")?;
        }
        let staging = options.merge().and_then(|merge| merge.staging_location.as_ref());
        self.check_folders(caller, place, &options.table_properties, staging)
    }

    /// Properties that put a table's files elsewhere must not lead into another's folder.
    pub fn check_folders(
        &self,
        caller: &Caller,
        place: &Place,
        properties: &Properties,
        staging: Option<&String>,
    ) -> Result<()> {
        let folders = properties.iter().filter(|(key, _)| FOLDER_PROPERTIES.contains(&key.as_str()));
        let folders = folders.map(|(key, folder)| (key.as_str(), folder));
        for (key, folder) in folders.chain(staging.map(|folder| ("merge.staging_location", folder))) {
            let folder = Uri::parse(folder)?.resolved()?;
            if !matches!(place, Place::Folder(own) if Uri::parse(own)?.contains(&folder)) {
                let what = format!("the folder of {key}");
                caller.check(&[Grant::Commit], &Place::Folder(folder.to_string()), self.lake(), &what)?;
            }
        }
        Ok(())
    }

    /// Looks at the table, and applies the mode.
    async fn inspect(
        &self,
        table: TableName,
        place: Place,
        wanted: Option<Format>,
        mut options: RunOptions,
    ) -> Result<Spec> {
        let state = self.lake().detect(&place, options.branch.as_deref()).await?;
        let format = state.as_ref().map(|state| state.layout().format).or(wanted).unwrap_or(Format::Iceberg);
        if let Some(wanted) = wanted.filter(|wanted| *wanted != format) {
            fail!(InvalidRequest, "its format is {format}, not {wanted}");
        }
        if options.branch.is_some() && !format.capabilities().branches {
            fail!(InvalidRequest, "Delta tables have no branches");
        }
        partition::check_syntax(&options.partition_by, format)?;
        if let Mode::Merge(merge) = &mut options.mode {
            merge.complete(state.as_ref().map(|state| state.layout()))?;
        }
        let has_identities = state.as_ref().is_some_and(|state| !state.layout().identities.is_empty());
        let adds_rows_as_sent = options.merge().is_none() && options.task().is_none();
        options.numbers_rows = has_identities && adds_rows_as_sent && !options.overwrite_schema;
        if options.imports && options.numbers_rows {
            fail!(UnsupportedTable, "it has an identity column, which imported files cannot be given; use a write");
        }
        let found = state.as_ref().map(|state| Found { base: state.base(), layout: state.layout().clone() });
        let warnings = warnings::of_options(&options, format, state.as_deref())?;
        let spec =
            Spec { table, place, format, options, found, last_fixed_id: None, warnings, recovered: false, joint: None };
        let options = &spec.options;
        match (&state, &options.mode) {
            (Some(_), Mode::ErrorIfExists) => {
                fail!(TableExists, "it exists; choose the mode append, overwrite or ignore")
            }
            (Some(_), Mode::Ignore) => return Ok(spec),
            (Some(state), _) => {
                state.check_features(options.guarded_removal())?;
                check_may_rewrite(options, &**state)?;
                check_exact(metadata_folder(state.layout()), matches!(spec.place, Place::Rest { .. }))?;
                if let Some(filter) = options.replace_where() {
                    self.sql
                        .predicate(filter, &state.layout().fields)
                        .await
                        .map_err(|error| error.about("replace_where"))?;
                }
                if !options.overwrite_schema && writes_rows(options, &**state)? {
                    partition::check_agrees(&options.partition_by, state.layout())?;
                    self.check_layout(&spec, state.layout()).await?;
                }
            }
            (None, _) if options.needs_existing_table => {
                fail!(TableNotFound, "it does not exist, and create_table is false")
            }
            (None, _) => self.lake().check_vacant(&spec.place).await?,
        }
        let handle = self.lake().table(&spec.place, format)?;
        handle.check_run(&options.properties, state.is_none().then_some(&options.table_properties)).await?;
        Ok(spec)
    }

    async fn check_layout(&self, spec: &Spec, layout: &Layout) -> Result<()> {
        // A task only copies rows, and computes no rule.
        if spec.options.task().is_some() {
            layout.check_storable()?
        } else {
            check_writable(layout)?
        };
        Settings::new(layout, &spec.options.files)?;
        if !layout.is_placed() {
            return Ok(());
        }
        let in_catalog = matches!(spec.place, Place::Rest { .. });
        check_exact(&layout.data_location, in_catalog)?;
        check_exact(metadata_folder(layout), in_catalog)?;
        let storage = self.lake().table(&spec.place, spec.format)?.storage(layout).await?;
        if let Some(merge) = spec.options.merge() {
            storage.open(&change_layout(merge, layout)?.data_location)?;
        }
        let elsewhere = layout.properties.get("write.metadata.path");
        elsewhere.into_iter().chain([&layout.data_location]).try_for_each(|folder| storage.open(folder).map(drop))
    }

    /// The layout that a run needs in order to take `schema`, or `None` if the one it has will do.
    pub(crate) async fn layout_for(
        &self,
        spec: &Spec,
        own: Option<&Layout>,
        schema: &Schema,
    ) -> Result<Option<Layout>> {
        let options = &spec.options;
        let found = spec.found.as_ref().map(|found| &found.layout);
        let current = own.or(found.filter(|_| !options.overwrite_schema));
        let schema = &options.merge().map_or_else(|| schema.clone(), |merge| merge.data_schema(schema, current));
        let check_fits = |layout: &Layout| match options.merge() {
            Some(_) => Trial::new(schema, &relaxed(layout), &options.conversion).map(drop),
            None => Trial::new(schema, &layout.before_numbering(), &options.conversion).map(drop),
        };
        let layout = match (current, found) {
            // In a merge, a column that is left out or null need not be one that the table must do without.
            (Some(current), _) if options.schema_evolution && options.merge().is_some() => {
                let columns = schema.fields().iter().map(|field| field.as_ref().clone()).collect();
                Alteration::Fit { columns, widens: true }.apply(current)?
            }
            (Some(current), _) if options.schema_evolution => evolve::grow(current, schema)?,
            (Some(current), _) => return check_fits(current).map(|()| None),
            (None, Some(found)) => {
                evolve::replace(found, evolve::fields_for(schema, spec.format)?, &options.partition_by)?
            }
            (None, None) => {
                let table = self.lake().table(&spec.place, spec.format)?;
                let fields = evolve::fields_for(schema, spec.format)?;
                table.define(fields, &options.partition_by, &options.table_properties).await?
            }
        };
        check_fits(&layout)?;
        if current == Some(&layout) {
            return Ok(None);
        }
        self.limits.check_schema(&layout.to_arrow())?;
        self.check_layout(spec, &layout).await.map(|()| Some(layout))
    }
}
