//! One attempt of a stream, from its schema to its receipt.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use async_trait::async_trait;
use lakerun_base::ambient::random;
use lakerun_base::cpu::compute;
use lakerun_base::{Error, Reason, Result, fail};
use lakerun_ledger::{AttemptId, FileSet, Receipt, Run, RunState, Spec, check_name};
use lakerun_model::evolve;
use lakerun_model::layout::Layout;
use lakerun_model::size::pieces;
use lakerun_rows::write;
use lakerun_rows::write::{Destination, FileRegister, RowWriter, Settings};
use lakerun_tables::merge::{ChangeEncoder, change_layout};
use tokio::time::Instant;

use crate::access::{Caller, Grant};
use crate::heartbeat::with_heartbeat;
use crate::metrics::{METRICS, by_outcome};
use crate::quota::StreamSlot;
use crate::service::Runs;

/// Renewing also tells an attempt that its run has ended, so it is done at least this often.
const RENEW_AT_LEAST_EVERY: Duration = Duration::from_secs(5);
const SHAPED_BYTES: usize = 8 << 20;

/// An attempt that the ledger knows. It counts for nothing until [`Self::seal`] returns.
pub struct OpenAttempt {
    runs: Arc<Runs>,
    id: AttemptId,
    run: Run,
    /// `None` before the schema, after the seal, and if the run drops its rows.
    writer: Option<RowWriter>,
    /// In a merge, makes rows into changes.
    encoder: Option<Arc<ChangeEncoder>>,
    rows: u64,
    /// The fields that it sends and the table lacks.
    added_ids: HashSet<i32>,
    renewed: Instant,
    /// The ledger may have stored its seal, so that a commit may have taken its files.
    sent_seal: bool,
    _slot: StreamSlot,
}

fn renewal_period(run: &Run) -> Duration {
    Duration::from_millis(run.lease_ms as u64 / 4).min(RENEW_AT_LEAST_EVERY)
}

/// The fields that a stream of `schema` sends, and that only the run's `layout` has.
pub(crate) fn added_ids(spec: &Spec, layout: &Layout, schema: &Schema) -> Result<HashSet<i32>> {
    let Some(last) = spec.last_fixed_id else { return Ok(HashSet::new()) };
    Ok(evolve::sent_ids(layout, schema)?.into_iter().filter(|id| *id > last).collect())
}

impl Runs {
    /// Returns the run once its layout takes `schema`, and has a folder for files.
    pub(crate) async fn fit_layout(&self, mut run: Run, schema: &Schema) -> Result<Run> {
        while let Some(layout) = self.layout_for(&run.spec, run.own_layout.as_ref().map(|(_, own)| own), schema).await?
        {
            let replaced = self.ledger.replace_layout(&run, &layout).await?;
            run = self.ledger.run(&run.id).await?;
            if replaced {
                break;
            }
        }
        // The ledger has the layout before the table is created for it, so an abort can find that table.
        while let Some(layout) = run.layout().filter(|layout| !layout.is_placed()) {
            let Layout { location, data_location, .. } = self.table_of(&run)?.create_empty(layout).await?;
            let placed = Layout { location, data_location, ..layout.clone() };
            let noted = async {
                self.ledger.replace_layout(&run, &placed).await?;
                let run = self.ledger.run(&run.id).await?;
                run.check_open().map(|_| run)
            };
            run = match noted.await {
                Ok(run) => run,
                Err(error) => {
                    // An abort that came meanwhile has looked for the table too early.
                    Box::pin(self.sweep_or_warn(&run.id)).await;
                    return Err(error);
                }
            };
        }
        Ok(run)
    }

    /// Keeps a run's lease alive while the time goes on our own work. A run that has ended is noticed afterwards.
    pub async fn renewing<T>(&self, run: &Run, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.renewing_all(&[run], work).await
    }

    pub async fn renewing_all<T>(&self, runs: &[&Run], work: impl Future<Output = Result<T>>) -> Result<T> {
        let renew = || {
            let ledger = self.ledger.clone();
            let ids: Vec<_> = runs.iter().map(|run| run.id.clone()).collect();
            async move {
                for id in ids {
                    ledger.renew(&id, None).await?;
                }
                Ok(())
            }
        };
        let period = runs.iter().map(|run| renewal_period(run)).min().unwrap_or(RENEW_AT_LEAST_EVERY);
        with_heartbeat(work, period, renew).await
    }

    pub fn write_limits(&self) -> write::Limits {
        write::Limits {
            row_bytes: self.limits.decoded_bytes,
            partitions: self.limits.partitions_per_attempt,
            spill_bytes: self.limits.spill_bytes,
            spill_folder: self.spill_folder.clone(),
        }
    }

    /// Where a run's files of this layout go.
    pub(crate) async fn destination(
        &self,
        run: &Run,
        layout: Layout,
        register: Arc<dyn FileRegister>,
    ) -> Result<Destination> {
        Ok(Destination {
            settings: Settings::new(&layout, &run.spec.options.files)?,
            storage: self.table_of(run)?.storage(&layout).await?,
            // A stream's name is the client's text, so it stays out of paths.
            file_stem: format!("{}-{:016x}", run.id, random()),
            budget: self.budget.clone(),
            limits: self.write_limits(),
            register,
            layout,
        })
    }

    /// From here on the stream's name must have a sealed attempt before the run can be committed.
    pub async fn start_attempt(self: &Arc<Self>, caller: &Caller, run_id: &str, stream: &str) -> Result<OpenAttempt> {
        check_name("the stream name", stream)?;
        self.check_run(caller, &[Grant::Write], run_id).await?;
        let slot = self.streams.take_slot(caller)?;
        let (run, id) = self.ledger.start_attempt(run_id, stream, &self.limits).await?;
        Ok(OpenAttempt {
            runs: self.clone(),
            id,
            run,
            writer: None,
            encoder: None,
            rows: 0,
            added_ids: HashSet::new(),
            renewed: Instant::now(),
            sent_seal: false,
            _slot: slot,
        })
    }
}

impl OpenAttempt {
    pub fn number(&self) -> i64 {
        self.id.number
    }

    /// The first schema to arrive defines a new table, and any may make the run's schema evolve.
    pub async fn set_schema(&mut self, schema: &Schema) -> Result<()> {
        let runs = self.runs.clone();
        runs.limits.check_schema(schema)?;
        if self.run.spec.drops_rows() {
            return Ok(());
        }
        self.run = runs.fit_layout(self.run.clone(), schema).await?;
        let spec = &self.run.spec;
        let whole = self.run.layout().ok_or_else(|| Error::internal("the run has no layout"))?;
        self.added_ids = added_ids(spec, whole, schema)?;
        // Another attempt's column may never reach the table, and its id or name could then go to another type.
        let mut layout = spec.restrict(whole, &self.added_ids);
        if let Some(merge) = spec.options.merge() {
            self.encoder = Some(Arc::new(ChangeEncoder::new(merge, schema, whole, &spec.options.conversion)?));
            layout = change_layout(merge, &layout)?;
        } else {
            layout = layout.before_numbering();
        }
        let register = Arc::new(Register { runs: runs.clone(), id: self.id.clone() });
        let schema = self.encoder.as_ref().map_or(schema, |encoder| &encoder.schema);
        let mut destination = runs.destination(&self.run, layout, register).await?;
        if self.encoder.is_some() {
            destination.settings = destination.settings.for_scratch();
        }
        self.writer = Some(RowWriter::new(schema, &spec.options.conversion, destination)?);
        Ok(())
    }

    pub async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        self.renew().await?;
        let mut row = self.rows;
        self.rows += batch.num_rows() as u64;
        METRICS.received_rows.add(batch.num_rows() as u64, &[]);
        let Some(mut writer) = self.writer.take() else { return Ok(()) };
        let write = async {
            let Some(encoder) = &self.encoder else { return writer.write(batch).await };
            for (piece, _) in pieces(batch, SHAPED_BYTES) {
                let encoder = encoder.clone();
                let first = row;
                row += piece.num_rows() as u64;
                writer.write(compute(move || encoder.encode(&piece, first)).await?).await?;
            }
            Ok(())
        };
        self.runs.renewing(&self.run, write).await?;
        self.writer = Some(writer);
        Ok(())
    }

    /// Gives back memory that others need. Call it now and then while no data arrives.
    pub async fn rest(&mut self) -> Result<()> {
        match &mut self.writer {
            Some(writer) => writer.trim().await,
            None => Ok(()),
        }
    }

    /// Once this returns, the attempt's files are durable and in the ledger.
    pub async fn seal(&mut self, rows: u64) -> Result<Receipt> {
        if rows != self.rows {
            fail!(RowCountMismatch, "the seal says {rows} rows, and {} arrived", self.rows);
        }
        let files = match self.writer.take() {
            Some(writer) => self.runs.renewing(&self.run, writer.finish()).await?,
            None if self.run.spec.drops_rows() => vec![],
            None => fail!(Internal, "an attempt was sealed before its schema, or after an error"),
        };
        if !self.run.spec.drops_rows() && files.iter().map(|file| file.rows).sum::<u64>() != rows {
            fail!(Internal, "the files do not hold the attempt's {rows} rows");
        }
        if let Some(layout) = self.run.layout().filter(|_| self.run.spec.options.replace_where().is_some()) {
            let layout = layout.before_numbering();
            self.runs.renewing(&self.run, self.runs.check_covered(&self.run, &layout, &files)).await?;
        }
        self.sent_seal = true;
        self.runs.ledger.seal(&self.id, rows as i64, &files, &self.added_ids).await?;
        METRICS.attempts.add(1, &by_outcome("sealed"));
        let AttemptId { run_id, stream, number } = self.id.clone();
        Ok(Receipt { run_id, stream, attempt: number, rows: rows as i64 })
    }

    /// Records the failure, deletes the attempt's files, and returns what to tell the writer.
    pub async fn fail(mut self, why: Error) -> Error {
        self.writer = None;
        METRICS.attempts.add(1, &by_outcome("failed"));
        // An abort deletes files under a writer's hands, and is then the real cause.
        let ended = self.runs.ledger.run(&self.id.run_id).await.ok().filter(|run| run.state != RunState::Open);
        let why = ended.filter(|_| why.reason == Reason::Unavailable).map_or(why, |run| run.wrong_state());
        tracing::info!(run_id = self.id.run_id, stream = ?self.id.stream, attempt = self.id.number, error = %why, "attempt failed");
        let ledger = &self.runs.ledger;
        let deleted = async {
            if ledger.fail_attempt(&self.id, &why.to_string()).await? {
                let mut files = ledger.named_files(FileSet::Attempt(&self.id)).await?;
                if self.sent_seal {
                    files = self.runs.not_in_table(&self.run, files).await?;
                }
                self.runs.delete_files(&self.run, files).await?;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = deleted.await {
            tracing::warn!(run_id = self.id.run_id, %error, "a failed attempt's files are kept until the run ends");
        }
        why
    }

    /// Extends the lease, as arriving rows do.
    pub async fn renew(&mut self) -> Result<()> {
        if self.renewed.elapsed() >= renewal_period(&self.run) {
            self.runs.ledger.renew(&self.id.run_id, None).await?;
            self.renewed = Instant::now();
        }
        Ok(())
    }
}

struct Register {
    runs: Arc<Runs>,
    id: AttemptId,
}

#[async_trait]
impl FileRegister for Register {
    async fn record(&self, uris: Vec<String>) -> Result<()> {
        let runs = self.runs.clone();
        let id = self.id.clone();
        // On a task of its own, the transaction never waits for the writer to poll it.
        tokio::spawn(async move { runs.ledger.name_files(&id, &uris, runs.limits.files_per_run).await }).await?
    }
}
