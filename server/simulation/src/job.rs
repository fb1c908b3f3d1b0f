//! An orchestrator and its writers, with retries, speculation, second thoughts and sudden exits.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, RecordBatch, StringArray};
use futures::future::{join, join_all};
use lakerun_base::{Properties, Reason, Result, error};
use lakerun_ledger::{CommitRequest, Mode, Receipt, RunOptions, TableName};
use lakerun_model::change::Sequence;
use lakerun_model::format::Format;
use lakerun_runs::{Caller, NewRun, Runs};
use lakerun_tables::merge::MergeOptions;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::cluster::{Cluster, TRIES};
use crate::truth::Kind;

pub const TABLE: &str = "db.t";
/// So few that merges meet, and more than one job has rows.
pub const KEYS: u64 = 6;

/// What a run's callers asked for and were told.
#[derive(Clone, Default)]
pub struct Told {
    pub number: u64,
    pub mode: Mode,
    pub shares: bool,
    /// The lengths that the table's history had from the first `BeginRun` until its answer.
    pub began_within: Range<usize>,
    pub streams: usize,
    pub receipts: Vec<Receipt>,
    pub request: CommitRequest,
    pub left_no_trace: bool,
    /// It had landed when the ledger went back, so attempts that were sealed after that cannot count.
    pub landed_unrecorded: bool,
}

pub type Journal = Mutex<BTreeMap<String, Told>>;

/// An attempt's two rows, which give their keys and say where they came from.
pub fn rows_of(job: u64, stream: usize, attempt: i64) -> [String; 2] {
    [0, 1].map(|part| format!("{}/{job}/{stream}/{attempt}/{part}", (job + 2 * stream as u64 + part) % KEYS))
}

pub fn key_of(row: &str) -> &str {
    &row[..1]
}

pub fn maintenance_job() -> lakerun_maintenance::Job {
    let table = TableName::Name(TABLE.into());
    lakerun_maintenance::Job {
        caller: Caller::anyone(),
        table,
        format: None,
        uuid: None,
        dry_run: false,
        progress: Default::default(),
    }
}

pub struct Job {
    pub cluster: Arc<Cluster>,
    pub journal: Arc<Journal>,
    pub number: u64,
    /// It is a plain append, which is committed at this time together with others.
    pub burst_at: Option<Instant>,
    pub partition_by: Vec<String>,
    pub table_properties: Properties,
}

impl Job {
    pub async fn run(self) {
        let world = &self.cluster.world;
        let others = [Mode::Overwrite, Mode::Overwrite, Mode::Ignore, Mode::ErrorIfExists];
        let merge = Mode::Merge(MergeOptions { keys: vec!["key".into()], ..Default::default() });
        let mode = if world.chance(0.8) { world.pick(&[Mode::Append, merge]) } else { world.pick(&others) };
        let mode = if self.burst_at.is_some() { Mode::Append } else { mode };
        let asked_after = self.cluster.truth.commits().len();
        let Some(id) = self.cluster.retrying(|| self.begin(&mode)).await else { return };
        let streams = if self.burst_at.is_some() { 1 } else { world.roll(1..3) as usize };
        let began_within = asked_after..self.cluster.truth.commits().len() + 1;
        self.journal.lock().insert(
            id.clone(),
            Told { number: self.number, mode, shares: self.shares(), began_within, streams, ..Told::default() },
        );

        let hasty = self.burst_at.is_none() && world.chance(0.3);
        let plain = CommitRequest { expected_streams: Some(streams), ..Default::default() };
        // An orchestrator may ask until the run is whole, without waiting for its writers to hear so.
        let asking = async {
            for _ in 0..if hasty { TRIES } else { 0 } {
                world.wait(50..300).await;
                if !self.commit(&id, &plain).await.is_err_and(|error| error.reason == Reason::IncompleteRun) {
                    break;
                }
            }
        };
        let (receipts, ()) = join(join_all((0..streams).map(|stream| self.stream(&id, stream))), asking).await;
        let Some(receipts) = receipts.into_iter().collect::<Option<Vec<_>>>().filter(|_| world.chance(0.9)) else {
            return if world.chance(0.5) {
                self.abort(&id).await
            };
        };
        let request = CommitRequest {
            receipts: if !hasty && world.chance(0.5) { receipts } else { vec![] },
            // Two jobs may carry one number, as a batch that is sent again does.
            sequence: (!hasty && self.burst_at.is_none() && world.chance(0.3)).then(|| Sequence {
                lanes: [].into(),
                writer: "w".into(),
                number: self.number as i64 / 2,
                follows: None,
            }),
            ..plain
        };
        self.tell(&id, |told| told.request = request.clone());
        if let Some(burst_at) = self.burst_at {
            sleep_until(burst_at).await;
        }
        let meddling = async {
            world.wait(0..400).await;
            match world.roll(0..10) {
                0 | 1 => self.abort(&id).await,
                2 | 3 => self.commit(&id, &request).await.unwrap_or(()),
                4 => drop(self.attempt(&id, 0).await),
                _ => {}
            }
        };
        let committing = async {
            let gives_up = world.chance(0.2);
            let done = match gives_up {
                true => self.commit(&id, &request).await.ok(),
                false => self.cluster.retrying(|| self.commit(&id, &request)).await,
            };
            if done.is_none() && world.chance(0.5) {
                self.abort(&id).await;
            }
        };
        join(committing, meddling).await;
    }

    /// Sends one stream, and aborts.
    pub async fn give_up(self) {
        let Some(id) = self.cluster.retrying(|| self.begin(&Mode::Append)).await else { return };
        self.journal.lock().insert(id.clone(), Told { number: self.number, streams: 1, ..Told::default() });
        self.stream(&id, 0).await;
        self.abort(&id).await;
    }

    fn shares(&self) -> bool {
        !self.number.is_multiple_of(4)
    }

    fn tell(&self, id: &str, news: impl FnOnce(&mut Told)) {
        news(self.journal.lock().get_mut(id).unwrap());
    }

    async fn begin(&self, mode: &Mode) -> Result<String> {
        let options = RunOptions {
            mode: mode.clone(),
            pipeline: Some(mode.name().into()),
            coalesce: (self.number % 4 == 3 && self.burst_at.is_none()).then_some(1),
            share_commit: self.shares(),
            idempotency_key: Some(self.number.to_string()),
            partition_by: self.partition_by.clone(),
            table_properties: self.table_properties.clone(),
            ..RunOptions::default()
        };
        let request = NewRun {
            table: TableName::Name(TABLE.into()),
            format: (self.cluster.truth.kind == Kind::Delta).then_some(Format::Delta),
            options,
            schema: None,
            lease_seconds: self.cluster.world.pick(&[5, 60, 3600]),
        };
        let begin = |runs: Arc<Runs>| async move { runs.begin(&Caller::anyone(), request).await };
        Ok(self.cluster.call(&format!("begin job {} to {}", self.number, mode.name()), begin).await?.run.id)
    }

    async fn stream(&self, id: &str, stream: usize) -> Option<Receipt> {
        let world = &self.cluster.world;
        let send = || self.cluster.retrying(|| self.attempt(id, stream));
        let mut receipts = join_all((0..if world.chance(0.25) { 2 } else { 1 }).map(|_| send())).await;
        receipts.retain(Option::is_some);
        if receipts.is_empty() { None } else { world.pick(&receipts) }
    }

    async fn attempt(&self, id: &str, stream: usize) -> Result<Receipt> {
        let dies = self.cluster.world.chance(0.1);
        let put = |runs: Arc<Runs>| async move {
            let mut attempt = runs.start_attempt(&Caller::anyone(), id, &stream.to_string()).await?;
            let rows = rows_of(self.number, stream, attempt.number());
            let batch = RecordBatch::try_from_iter([
                ("key", Arc::new(StringArray::from_iter_values(rows.iter().map(|row| key_of(row)))) as ArrayRef),
                ("row", Arc::new(StringArray::from(rows.to_vec()))),
                ("part", Arc::new(Int32Array::from(vec![0, 1]))),
            ])?;
            let sent = async {
                attempt.set_schema(&batch.schema()).await?;
                attempt.write(batch).await?;
                if dies { Err(error!(MissingSeal, "the writer died")) } else { attempt.seal(2).await }
            };
            match sent.await {
                Ok(receipt) => Ok(receipt),
                Err(error) => Err(attempt.fail(error).await),
            }
        };
        let receipt = self.cluster.call(&format!("put {id}/{stream}"), put).await?;
        self.tell(id, |told| told.receipts.push(receipt.clone()));
        Ok(receipt)
    }

    async fn commit(&self, id: &str, request: &CommitRequest) -> Result<()> {
        let commit = |runs: Arc<Runs>| async move { runs.commit(&Caller::anyone(), id, request).await };
        let answer = self.cluster.call(&format!("commit {id}"), commit).await;
        match &answer {
            Ok(view) if !view.run.skipped => self.cluster.truth.check_ended(&view.run),
            Err(error) if error.reason != Reason::Conflict => {}
            _ => self.tell(id, |told| told.left_no_trace = true),
        }
        answer.map(drop)
    }

    async fn abort(&self, id: &str) {
        let abort = |runs: Arc<Runs>| async move { runs.abort(&Caller::anyone(), id, "").await };
        if self.cluster.call(&format!("abort {id}"), abort).await.is_ok() {
            self.tell(id, |told| told.left_no_trace = true);
        }
    }
}
