//! While one run of a table is committed, the posts for the next gather. So the files follow the time, not the posts.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use futures::FutureExt;
use lakerun_base::{Error, Result, error};
use lakerun_lake::Place;
use lakerun_ledger::{CommitRequest, Mode, Run, RunOptions};
use lakerun_runs::{Caller, NewRun, Runs};
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// How long the first post waits for others.
const LINGER: Duration = Duration::from_millis(20);
/// A key whose server has died is free again after this.
const LEASE_SECONDS: u32 = 15;

pub struct Parcel {
    pub rows: RecordBatch,
    /// With the digest of the body.
    pub key: Option<(String, String)>,
}

struct Waiting {
    parcel: Parcel,
    answer: oneshot::Sender<Result<Option<Run>>>,
}

/// Posts share a run only if it is the run that each would have begun.
type QueueKey = (Arc<str>, String);

#[derive(Clone)]
pub struct Packer {
    runs: Arc<Runs>,
    /// A queue is there for as long as a task works it off. Its length is bounded by the server's open streams.
    queues: Arc<Mutex<HashMap<QueueKey, Vec<Waiting>>>>,
}

struct Courier {
    packer: Packer,
    caller: Caller,
    table_key: String,
    run: NewRun,
}

impl Packer {
    pub fn new(runs: Arc<Runs>) -> Self {
        Self { runs, queues: Arc::default() }
    }

    /// Returns the run that has committed the parcel, or `None` if another post has just taken its key.
    pub async fn send(&self, caller: &Caller, place: &Place, run: &NewRun, parcel: Parcel) -> Result<Option<Run>> {
        let key = (caller.name.clone(), serde_json::to_string(&(place.key(), run.format, &run.options))?);
        let (answer, answered) = oneshot::channel();
        let start = || {
            let options = RunOptions { mode: Mode::Append, share_commit: true, ..run.options.clone() };
            let run = NewRun { options, lease_seconds: LEASE_SECONDS, ..run.clone() };
            tokio::spawn(
                Courier { packer: self.clone(), caller: caller.clone(), table_key: place.key(), run }
                    .work_off(key.clone()),
            );
            vec![]
        };
        self.queues.lock().entry(key.clone()).or_insert_with(start).push(Waiting { parcel, answer });
        answered.await.map_err(Error::internal)?
    }

    /// The first post of a queue, and all others with its columns. Takes the queue away if it is empty.
    fn next_pack(&self, key: &QueueKey) -> Option<Vec<Waiting>> {
        let mut queues = self.queues.lock();
        let Some(schema) = queues.get(key)?.first().map(|first| first.parcel.rows.schema()) else {
            queues.remove(key);
            return None;
        };
        Some(queues.get_mut(key)?.extract_if(.., |waiting| waiting.parcel.rows.schema() == schema).collect())
    }
}

impl Courier {
    async fn work_off(self, key: QueueKey) {
        loop {
            tokio::time::sleep(LINGER).await;
            let Some(pack) = self.packer.next_pack(&key) else { return };
            let (parcels, answers): (Vec<_>, Vec<_>) = pack.into_iter().map(|it| (it.parcel, it.answer)).unzip();
            // The queue must outlive a panic, or later posts would wait in it for ever.
            let delivered = AssertUnwindSafe(self.deliver(parcels)).catch_unwind().await;
            let delivered = delivered.unwrap_or_else(|_| Err(error!(OutcomeUnknown, "writing the rows panicked")));
            for (index, answer) in answers.into_iter().enumerate() {
                let own = delivered.as_ref().map(|(run, is_in)| is_in[index].then(|| run.clone()));
                let _ = answer.send(own.map_err(Error::clone));
            }
        }
    }

    /// Returns the run, and for each parcel whether it is in it.
    async fn deliver(&self, parcels: Vec<Parcel>) -> Result<(Run, Vec<bool>)> {
        let runs = &self.packer.runs;
        let schema = parcels.first().map(|first| first.rows.schema().as_ref().clone());
        let run = runs.begin(&self.caller, NewRun { schema, ..self.run.clone() }).await?.run;
        let error = match self.fill_and_commit(&run, parcels).await {
            Ok(delivered) => return Ok(delivered),
            Err(error) => error,
        };
        match runs.abort(&self.caller, &run.id, &error.to_string()).await {
            Ok(_) => Err(error),
            Err(_) => Err(error!(OutcomeUnknown, "the rows may have landed, in run {}: {error}", run.id)),
        }
    }

    async fn fill_and_commit(&self, run: &Run, parcels: Vec<Parcel>) -> Result<(Run, Vec<bool>)> {
        let runs = &self.packer.runs;
        let keys: Vec<_> = parcels.iter().filter_map(|parcel| parcel.key.clone()).collect();
        let claimed = if keys.is_empty() {
            vec![]
        } else {
            runs.ledger().claim_post_keys(&self.table_key, &run.id, &keys).await?
        };
        let mut claimed = claimed.into_iter();
        let is_in: Vec<_> = parcels.iter().map(|parcel| parcel.key.is_none() || claimed.next() == Some(true)).collect();
        let batches: Vec<_> =
            parcels.into_iter().zip(&is_in).filter(|(_, is_in)| **is_in).map(|(it, _)| it.rows).collect();
        let Some(first) = batches.first() else {
            return Ok((runs.abort(&self.caller, &run.id, "other posts have its keys").await?.run, is_in));
        };
        let rows = arrow::compute::concat_batches(first.schema_ref(), &batches)?;
        drop(batches);
        let count = rows.num_rows() as u64;
        let mut attempt = runs.start_attempt(&self.caller, &run.id, "posts").await?;
        attempt.set_schema(rows.schema_ref()).await?;
        attempt.write(rows).await?;
        attempt.seal(count).await?;
        drop(attempt);
        let request = CommitRequest { expected_streams: Some(1), ..CommitRequest::default() };
        Ok((runs.commit(&self.caller, &run.id, &request).await?.run, is_in))
    }
}
