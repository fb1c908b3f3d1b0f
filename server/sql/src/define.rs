//! Statements that change a table's definition or its files, or a namespace, and no row.

use lakerun_base::{Error, Result, fail, join_name};
use lakerun_lake::Namespace;
use lakerun_ledger::{Mode, RunOptions, Task};
use lakerun_maintenance::{Altered, Job};
use lakerun_runs::{Grant, NewRun};
use lakerun_tables::alter::Clause;
use lakerun_tables::maintain::{Packing, SortKey};

use crate::context::Context;
use crate::engine::Engine;
use crate::statement::Outcome;
use lakerun_syntax::{Command, Text};

impl Engine {
    /// `text` is what follows the table's name in `ALTER TABLE`.
    pub async fn parse_alteration(&self, text: String) -> Result<Vec<Clause>> {
        match self.executor.parse(Text::Clause(text)).await? {
            (Command::Alter { clauses, .. }, _) => Ok(clauses),
            _ => Err(Error::internal("a clause is no alteration")),
        }
    }
}

fn done(changed: bool) -> Outcome {
    Outcome::Altered(Altered { changed, ..Altered::default() })
}

impl Context {
    /// With a saved table's branch and its ways of writing files.
    fn job(&self, table: &[String]) -> (Job, RunOptions) {
        let NewRun { table, format, options, .. } = self.engine.table_named(&self.statement.scope, table);
        let job = Job {
            caller: self.caller.clone(),
            table,
            format,
            uuid: None,
            dry_run: false,
            progress: Default::default(),
        };
        (job, RunOptions { branch: options.branch, files: options.files, ..RunOptions::default() })
    }

    pub async fn alter(&self, table: &[String], clauses: &[Clause]) -> Result<Outcome> {
        self.check_no_transaction("ALTER TABLE")?;
        let _slot = self.engine.runs.streams().take_slot(&self.caller)?;
        self.engine.maintenance.alter(&self.job(table).0, clauses).await.map(Outcome::Altered)
    }

    /// As in Spark, a new name of one part stays in the table's namespace.
    pub async fn rename(&self, table: &[String], to: &[String]) -> Result<Outcome> {
        self.check_no_transaction("ALTER TABLE")?;
        let kept = if to.len() == 1 { &table[..table.len() - 1] } else { &[] };
        let (new, _) = self.job(&[kept, to].concat());
        self.engine.maintenance.rename(&self.job(table).0, &new.table).await.map(|()| done(true))
    }

    pub async fn optimize(
        &self,
        table: &[String],
        filter: Option<String>,
        z_order_by: &[Vec<String>],
    ) -> Result<Outcome> {
        self.check_no_transaction("OPTIMIZE")?;
        let _slot = self.engine.runs.streams().take_slot(&self.caller)?;
        let (job, options) = self.job(table);
        let key = |path: &Vec<String>| SortKey::parse(&join_name(path.iter().map(String::as_str)));
        let sort_by = z_order_by.iter().map(key).collect::<Result<Vec<_>>>()?;
        let packing = Packing { z_order: !sort_by.is_empty(), sort_by, min_files: None };
        let mode = Mode::Task(Task::Compact { packing, filter: filter.map(|sql| self.filter(sql)) });
        self.engine.maintenance.do_task(&job, RunOptions { mode, ..options }).await.map(Outcome::Optimized)
    }

    /// Also says whether it exists. The caller needs `grant` on any table that it could hold.
    async fn namespace(&self, name: &[String], grant: Grant) -> Result<(Namespace, bool)> {
        self.check_no_transaction("a change of a namespace")?;
        let lake = self.engine.runs.lake();
        let namespace = lake.namespace(name, self.statement.scope.catalog.as_deref(), false)?;
        self.caller.check(&[grant], &lake.any_table_in(&namespace)?, lake, &format!("{namespace}.*"))?;
        let exists = lake.namespace_exists(&namespace).await?;
        Ok((namespace, exists))
    }

    pub async fn create_namespace(&self, name: &[String], if_not_exists: bool) -> Result<Outcome> {
        match self.namespace(name, Grant::Commit).await? {
            (_, true) if if_not_exists => Ok(done(false)),
            (namespace, true) => fail!(TableExists, "the namespace {namespace} exists"),
            (namespace, false) => self.engine.runs.lake().create_namespace(&namespace).await.map(|()| done(true)),
        }
    }

    pub async fn drop_namespace(&self, name: &[String], if_exists: bool) -> Result<Outcome> {
        match self.namespace(name, Grant::Admin).await? {
            (_, false) if if_exists => Ok(done(false)),
            (namespace, false) => fail!(TableNotFound, "the namespace {namespace} does not exist"),
            (namespace, true) => self.engine.runs.lake().drop_namespace(&namespace).await.map(|()| done(true)),
        }
    }
}
