//! An orchestrator that stages a row for each of some tables, and commits them together.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use futures::future::join;
use lakerun_base::Result;
use lakerun_ledger::{CommitRequest, Mode, RunOptions, RunState};
use lakerun_model::format::Format;
use lakerun_runs::{Caller, NewRun, Runs};
use lakerun_tables::merge::MergeOptions;

use super::tables::{IN_FOLDER, IN_LEDGER, Tables, name_of};
use crate::cluster::Cluster;
use crate::job::{KEYS, key_of};
use crate::truth::Kind;

pub struct Publisher {
    pub cluster: Arc<Cluster>,
    pub tables: Arc<Tables>,
    pub number: u64,
}

impl Publisher {
    /// For a time with no faults.
    pub async fn create_tables(self) {
        let mut ids = Vec::new();
        for table in IN_LEDGER {
            ids.push(self.stage(table, Mode::Append).await.expect("a run is staged when nothing fails"));
        }
        self.tables.journal.lock().together.push(ids.clone());
        let created = self.commit(&ids, false).await;
        self.cluster.world.require(created.is_ok(), format_args!("the tables cannot be created: {created:?}"));
    }

    pub async fn run(self) {
        let world = &self.cluster.world;
        let [a, b] = IN_LEDGER;
        let tables = world.pick(&[vec![a], vec![b], vec![a, b], vec![a, b], vec![b, a], vec![a, IN_FOLDER]]);
        let allow_partial = tables.contains(&IN_FOLDER);
        let mut ids = Vec::new();
        for table in tables {
            let mode = match world.roll(0..10) {
                _ if table == IN_FOLDER => Mode::Append,
                0 => Mode::Overwrite,
                1..5 => Mode::Merge(MergeOptions { keys: vec!["key".into()], ..Default::default() }),
                _ => Mode::Append,
            };
            let Some(id) = self.stage(table, mode).await else { return };
            ids.push(id);
        }
        if !allow_partial {
            self.tables.journal.lock().together.push(ids.clone());
        }
        let any_run = world.pick(&ids);
        let meddling = async {
            world.wait(0..600).await;
            match world.roll(0..10) {
                0 | 1 => self.abort(&any_run).await,
                2 | 3 => self.commit(&ids, allow_partial).await.unwrap_or(()),
                _ => {}
            }
        };
        let committing = async {
            let gives_up = world.chance(0.3);
            let done = match gives_up {
                true => self.commit(&ids, allow_partial).await.ok(),
                false => self.cluster.retrying(|| self.commit(&ids, allow_partial)).await,
            };
            if done.is_none() && world.chance(0.5) {
                self.abort(&any_run).await;
            }
        };
        join(committing, meddling).await;
    }

    /// Returns the id of a run that has its row.
    async fn stage(&self, table: &str, mode: Mode) -> Option<String> {
        let id = self.cluster.retrying(|| self.begin(table, &mode)).await?;
        let row = format!("{}/{}", self.number % KEYS, self.number);
        self.tables.journal.lock().sent.insert(id.clone(), (mode, row.clone()));
        self.cluster.retrying(|| self.put(&id, &row)).await?;
        Some(id)
    }

    async fn begin(&self, table: &str, mode: &Mode) -> Result<String> {
        let world = &self.cluster.world;
        let is_delta = table == IN_FOLDER && self.cluster.truth.kind == Kind::Delta;
        let properties = match is_delta {
            true => vec![("delta.enableRowTracking", if world.is_hosted { "true" } else { "false" })],
            false => vec![
                ("write.merge.mode", if world.is_hosted { "merge-on-read" } else { "copy-on-write" }),
                ("write.metadata.previous-versions-max", "1"),
                ("write.metadata.delete-after-commit.enabled", if world.has_statements { "true" } else { "false" }),
            ],
        };
        let options = RunOptions {
            mode: mode.clone(),
            pipeline: Some(mode.name().into()),
            share_commit: true,
            idempotency_key: Some(format!("{table}{}", self.number)),
            table_properties: properties.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect(),
            ..RunOptions::default()
        };
        let request = NewRun {
            table: name_of(table),
            format: is_delta.then_some(Format::Delta),
            options,
            schema: None,
            lease_seconds: world.pick(&[60, 3600]),
        };
        let begin = |runs: Arc<Runs>| async move { runs.begin(&Caller::anyone(), request).await };
        let what = format!("begin job {} to {} {table}", self.number, mode.name());
        Ok(self.cluster.call(&what, begin).await?.run.id)
    }

    async fn put(&self, id: &str, row: &str) -> Result<()> {
        let batch = RecordBatch::try_from_iter([
            ("key", Arc::new(StringArray::from(vec![key_of(row)])) as ArrayRef),
            ("row", Arc::new(StringArray::from(vec![row])) as ArrayRef),
        ])?;
        let put = |runs: Arc<Runs>| async move {
            let mut attempt = runs.start_attempt(&Caller::anyone(), id, "only").await?;
            let sent = async {
                attempt.set_schema(&batch.schema()).await?;
                attempt.write(batch).await?;
                attempt.seal(1).await
            };
            match sent.await {
                Ok(receipt) => Ok(receipt),
                Err(error) => Err(attempt.fail(error).await),
            }
        };
        self.cluster.call(&format!("put {id}"), put).await.map(drop)
    }

    async fn commit(&self, ids: &[String], allow_partial: bool) -> Result<()> {
        let request = CommitRequest { expected_streams: Some(1), ..Default::default() };
        let requests: Vec<(String, CommitRequest)> = ids.iter().map(|id| (id.clone(), request.clone())).collect();
        let commit =
            |runs: Arc<Runs>| async move { runs.commit_runs(&Caller::anyone(), &requests, allow_partial).await };
        let what = format!("commit {ids:?}{}", if allow_partial { " with allow_partial" } else { "" });
        let committed = self.cluster.call(&what, commit).await?;
        let world = &self.cluster.world;
        world.require(committed.is_atomic != allow_partial, "a commit misleads on being atomic");
        for view in &committed.runs {
            if view.run.state == RunState::Committed {
                self.tables.journal.lock().acknowledged.insert(view.run.id.clone());
            } else {
                world.require(allow_partial, format_args!("an atomic commit has succeeded without {}", view.run.id));
            }
        }
        Ok(())
    }

    async fn abort(&self, id: &str) {
        let abort = |runs: Arc<Runs>| async move { runs.abort(&Caller::anyone(), id, "").await };
        if self.cluster.call(&format!("abort {id}"), abort).await.is_ok() {
            self.tables.journal.lock().refused.insert(id.into());
        }
    }
}
