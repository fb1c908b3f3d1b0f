//! Rows that are posted over HTTP. Each post is judged alone, and then packed with others into one run.

mod conversion;
mod joining;
mod packer;

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use lakerun_base::cpu::compute;
use lakerun_base::{Reason, Result, fail};
use lakerun_lake::Place;
use lakerun_ledger::{Mode, Policy, Run, RunState, check_name};
use lakerun_runs::{Caller, Grant, NewRun, Runs};
use tokio::time::Instant;

pub use self::conversion::Content;
pub use self::joining::join_batches;
use self::packer::{Packer, Parcel};

/// How often a post is packed again because its run has lost a race.
const TRIES: usize = 5;
/// How long a post waits for an earlier one with its key. It is more than that one's lease.
const KEY_PATIENCE: Duration = Duration::from_secs(45);
/// After this, it finishes that one's commit itself.
const COMMIT_PATIENCE: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(50);

pub struct Post {
    /// The table, and the options of its runs.
    pub run: NewRun,
    pub content: Content,
    /// With the digest of the body.
    pub key: Option<(String, String)>,
}

pub struct Posted {
    /// `None` if there were no rows.
    pub run: Option<Run>,
    pub rows: usize,
    pub replayed: bool,
}

/// Clones are the same service.
#[derive(Clone)]
pub struct Posts {
    runs: Arc<Runs>,
    packer: Packer,
    /// Held by a post that creates its table, so that the next is judged by that table's columns.
    creating: Arc<tokio::sync::Mutex<()>>,
}

impl Posts {
    pub fn new(runs: Arc<Runs>) -> Self {
        Self { packer: Packer::new(runs.clone()), creating: Arc::default(), runs }
    }

    /// Refuses what can be refused before the body is read.
    pub async fn admit(&self, caller: &Caller, run: &NewRun) -> Result<Place> {
        if !matches!(run.options.mode, Mode::Append | Mode::ErrorIfExists) {
            fail!(InvalidRequest, "a post appends, and the saved table has another mode");
        }
        let place = self.runs.tables().locate(&run.table).await?;
        [Grant::Write, Grant::Commit]
            .iter()
            .try_for_each(|grant| caller.check(&[*grant], &place, self.runs.lake(), "it"))?;
        Ok(place)
    }

    /// The run in which a post with this key has landed. It waits for one that is under way.
    async fn landed_before(&self, place: &Place, (key, digest): &(String, String)) -> Result<Option<Run>> {
        let ledger = self.runs.ledger();
        let began = Instant::now();
        while let Some(earlier) = ledger.keyed_post(&place.key(), key).await? {
            let run = match ledger.run(&earlier.run_id).await {
                Err(error) if error.reason == Reason::RunNotFound => None,
                found => Some(found?),
            };
            match run {
                Some(run) if run.state == RunState::Committed && self.runs.commit_stands(&run).await? => {
                    if earlier.digest != *digest {
                        fail!(InvalidRequest, "the Idempotency-Key was used for another body");
                    }
                    return Ok(Some(run));
                }
                Some(run) if !run.has_ended() => {
                    if began.elapsed() > KEY_PATIENCE {
                        fail!(
                            Unavailable,
                            "an earlier post with this Idempotency-Key is still under way, in run {}",
                            run.id
                        );
                    } else if run.state == RunState::Open && run.has_expired() {
                        let _ = self.runs.abort(&Caller::anyone(), &run.id, "its lease expired").await;
                    } else if run.state == RunState::Committing && began.elapsed() > COMMIT_PATIENCE {
                        // Its own caller may have died, and a frozen run can wait for one until its greatest age.
                        self.runs.finish_commit(&run).await?;
                    }
                    tokio::time::sleep(LOOK_EVERY).await;
                }
                _ => ledger.release_post_keys(&earlier.run_id).await?,
            }
        }
        Ok(None)
    }

    /// Posts make small files, so a table that they create is compacted in the background.
    async fn give_policy(&self, place: &Place, run: &Run) {
        let Some(layout) = run.layout() else { return };
        let ledger = self.runs.ledger();
        if let Err(error) =
            ledger.set_policy(&place.key(), (&run.spec.table, &layout.uuid), Some(&Policy::compacting()), "").await
        {
            tracing::warn!(table = %run.spec.table, %error, "it has no policy");
        }
    }

    /// Returns once the rows are committed. `place` is what [`Self::admit`] gave.
    pub async fn post(&self, caller: &Caller, place: &Place, Post { run, content, key }: Post) -> Result<Posted> {
        key.as_ref().map_or(Ok(()), |(key, _)| check_name("the Idempotency-Key", key))?;
        let content = Arc::new(content);
        let branch = run.options.branch.as_deref();
        for _ in 0..TRIES {
            if let Some(key) = &key
                && let Some(run) = self.landed_before(place, key).await?
            {
                let content = content.clone();
                return Ok(Posted {
                    run: Some(run),
                    rows: compute(move || content.row_count()).await?,
                    replayed: true,
                });
            }
            let mut table = self.runs.lake().detect(place, branch).await?;
            let mut creating = None;
            if table.is_none() {
                let turn = self.creating.lock().await;
                table = self.runs.lake().detect(place, branch).await?;
                creating = table.is_none().then_some(turn);
            }
            let layout = table.map(|table| table.layout().clone());
            let content = content.clone();
            let options = run.options.clone();
            let rows: RecordBatch = compute(move || content.rows_for(layout.as_ref(), &options)).await?;
            let count = rows.num_rows();
            if count == 0 {
                return Ok(Posted { run: None, rows: 0, replayed: false });
            }
            match self.packer.send(caller, place, &run, Parcel { rows, key: key.clone() }).await {
                Ok(Some(landed)) => {
                    if creating.is_some() {
                        self.give_policy(place, &landed).await;
                    }
                    return Ok(Posted { run: Some(landed), rows: count, replayed: false });
                }
                Ok(None) => {}
                Err(error) if error.reason == Reason::Conflict => {}
                Err(error) => return Err(error),
            }
        }
        fail!(Unavailable, "other writers keep changing the table, and none of the rows has landed; post them again")
    }
}
