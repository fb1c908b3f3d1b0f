//! `SHOW` and `DESCRIBE`. Their columns have Spark's names.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Int64Array, MapBuilder, RecordBatch, StringArray, StringBuilder, TimestampMicrosecondArray,
};
use lakerun_base::error::quoted;
use lakerun_base::{Reason, Result, fail, join_name};
use lakerun_lake::Namespace;
use lakerun_model::history::RUN_ID_KEY;
use lakerun_model::partition;
use lakerun_model::schema::{Field, Type};
use lakerun_model::view::{At, View};
use lakerun_runs::NewRun;
use regex::{Regex, RegexBuilder};

use crate::context::Context;
use crate::rows::Rows;
use lakerun_syntax::Show;

const MAX_COMMITS: u64 = 10_000;

fn texts<T: AsRef<str>>(values: impl IntoIterator<Item = Option<T>>) -> ArrayRef {
    Arc::new(StringArray::from_iter(values))
}

fn rows_of(columns: Vec<(&str, ArrayRef)>) -> Result<Rows> {
    Ok(RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, column)| (name, column, true)))?.into())
}

fn matcher(pattern: Option<&str>) -> Result<Regex> {
    let choice = |text: &str| text.trim().split(['*', '%']).map(regex::escape).collect::<Vec<_>>().join(".*");
    let choices: Vec<_> = pattern.unwrap_or("*").split('|').map(choice).collect();
    let built = RegexBuilder::new(&format!("^({})$", choices.join("|"))).case_insensitive(true).build();
    built.map_err(|cause| Reason::LimitExceeded.because(cause).about("the pattern"))
}

/// As Spark spells it.
fn type_text(ty: &Type) -> String {
    match ty {
        Type::Byte => "tinyint".into(),
        Type::Short => "smallint".into(),
        Type::Long => "bigint".into(),
        Type::Timestamp { zoned: true, nanos: false } => "timestamp".into(),
        Type::Timestamp { zoned: false, nanos: false } => "timestamp_ntz".into(),
        Type::List(element) => format!("array<{}>", type_text(&element.ty)),
        Type::Map(key, value) => format!("map<{},{}>", type_text(&key.ty), type_text(&value.ty)),
        Type::Struct(members) => {
            let members: Vec<_> =
                members.iter().map(|member| format!("{}:{}", member.name, type_text(&member.ty))).collect();
            format!("struct<{}>", members.join(","))
        }
        other => other.to_string(),
    }
}

fn columns(view: &dyn View) -> Result<Rows> {
    let layout = view.layout();
    let comment =
        |field: &Field| Some(field.attributes.get(layout.capabilities().columns.comment_key)?.as_str()?.to_owned());
    let mut lines: Vec<_> = layout.fields.iter().map(|it| (it.name.clone(), type_text(&it.ty), comment(it))).collect();
    for (index, term) in partition::describe(layout).into_iter().enumerate() {
        if index == 0 {
            lines.push(("# Partitioning".into(), String::new(), None));
        }
        lines.push((format!("Part {index}"), term, None));
    }
    rows_of(vec![
        ("col_name", texts(lines.iter().map(|(name, ..)| Some(name)))),
        ("data_type", texts(lines.iter().map(|(_, ty, _)| Some(ty)))),
        ("comment", texts(lines.iter().map(|(.., comment)| comment.as_ref()))),
    ])
}

async fn history(view: &dyn View, limit: Option<u64>) -> Result<Rows> {
    let commits = view.history(limit.unwrap_or(u64::MAX).min(MAX_COMMITS + 1) as usize).await?;
    if commits.len() as u64 > MAX_COMMITS {
        fail!(LimitExceeded, "it has over {MAX_COMMITS} versions; add a LIMIT");
    }
    let mut properties = MapBuilder::new(None, StringBuilder::new(), StringBuilder::new());
    for commit in &commits {
        for (key, value) in commit.properties.iter().filter(|(key, _)| *key != RUN_ID_KEY) {
            properties.keys().append_value(key);
            properties.values().append_value(value);
        }
        properties.append(true)?;
    }
    let times =
        TimestampMicrosecondArray::from_iter_values(commits.iter().map(|commit| commit.time_ms.saturating_mul(1000)));
    rows_of(vec![
        ("version", Arc::new(Int64Array::from_iter_values(commits.iter().map(|commit| commit.version)))),
        ("timestamp", Arc::new(times.with_timezone("UTC"))),
        ("operation", texts(commits.iter().map(|commit| Some(&commit.operation)))),
        ("run_id", texts(commits.iter().map(|commit| commit.properties.get(RUN_ID_KEY)))),
        ("properties", Arc::new(properties.finish())),
    ])
}

impl Context {
    pub async fn show(&self, show: &Show) -> Result<Rows> {
        let shown = async {
            match show {
                Show::Catalogs => {
                    rows_of(vec![("catalog", texts(self.engine.runs.lake().catalog_names().into_iter().map(Some)))])
                }
                Show::Namespaces { parent, pattern } => self.namespaces(parent, &matcher(pattern.as_deref())?).await,
                Show::Tables { namespace, pattern } => self.tables(namespace, &matcher(pattern.as_deref())?).await,
                Show::Columns(table) => columns(&*self.newest(table).await?),
                Show::History { table, limit } => history(&*self.newest(table).await?, *limit).await,
                Show::Properties { table, key } => {
                    let view = self.newest(table).await?;
                    let mut properties = view.layout().properties.clone();
                    properties.retain(|key, _| key == "format-version");
                    properties.extend(view.properties());
                    properties.retain(|own, _| key.as_ref().is_none_or(|key| key == own));
                    rows_of(vec![
                        ("key", texts(properties.keys().map(Some))),
                        ("value", texts(properties.values().map(Some))),
                    ])
                }
            }
        };
        self.deadline.limit(shown).await
    }

    async fn newest(&self, table: &[String]) -> Result<Arc<dyn View>> {
        let NewRun { table, format, options, .. } = self.engine.table_named(&self.statement.scope, table);
        self.engine
            .runs
            .tables()
            .view(&self.caller, &table, format, &options.branch.map_or(At::Newest, At::Reference))
            .await
    }

    /// Only a caller who could see all of it learns that a namespace is missing.
    async fn check_exists(&self, namespace: &Namespace) -> Result<()> {
        let lake = self.engine.runs.lake();
        if !namespace.levels.is_empty()
            && self.engine.runs.tables().sees_all_of(&self.caller, namespace)
            && !lake.namespace_exists(namespace).await?
        {
            fail!(TableNotFound, "the namespace {} does not exist", quoted(&namespace.to_string()));
        }
        Ok(())
    }

    async fn namespaces(&self, parent: &[String], pattern: &Regex) -> Result<Rows> {
        let runs = &self.engine.runs;
        let parent = runs.lake().namespace(parent, self.statement.scope.catalog.as_deref(), true)?;
        self.check_exists(&parent).await?;
        let mut names = Vec::new();
        for inner in
            runs.lake().namespaces_in(&parent).await?.into_iter().filter(|inner| pattern.is_match(&inner.to_string()))
        {
            if runs.tables().sees(&self.caller, &inner).await? {
                names.push(Some(inner.to_string()));
            }
        }
        rows_of(vec![("namespace", texts(names))])
    }

    /// With no namespace here or in the session, those of the whole catalog.
    async fn tables(&self, given: &[String], pattern: &Regex) -> Result<Rows> {
        let runs = &self.engine.runs;
        let scope = &self.statement.scope;
        let of_session: Vec<_> = scope.schema.iter().flat_map(|schema| schema.split('.')).map(String::from).collect();
        let namespace = runs.lake().namespace(
            if given.is_empty() { &of_session } else { given },
            scope.catalog.as_deref(),
            !given.is_empty(),
        )?;
        let mut tables = runs.tables().list(&self.caller, &namespace.catalog, namespace.levels.clone()).await?;
        let is_whole_catalog = namespace.levels.is_empty();
        if tables.is_empty() {
            self.check_exists(&namespace).await?;
        }
        tables
            .retain(|table| (is_whole_catalog || table.namespace == namespace.levels) && pattern.is_match(&table.name));
        rows_of(vec![
            (
                "namespace",
                texts(tables.iter().map(|table| Some(join_name(table.namespace.iter().map(String::as_str))))),
            ),
            ("tableName", texts(tables.iter().map(|table| Some(&table.name)))),
            ("isTemporary", Arc::new(BooleanArray::from(vec![false; tables.len()]))),
        ])
    }
}
