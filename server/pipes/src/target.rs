//! One table that a connection writes to, and the run that holds its events until the next commit.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::{Field, Schema};
use lakerun_base::{Error, Result};
use lakerun_lake::Place;
use lakerun_ledger::{CommitRequest, Mode, Run, RunOptions, TableName};
use lakerun_model::change::{Follows, Sequence};
use lakerun_model::layout::Layout;
use lakerun_rows::write::FileOptions;
use lakerun_runs::{Grant, NewRun, OpenAttempt};
use lakerun_tables::merge::MergeOptions;

use crate::convert::{Converted, merge_options, run_schema};
use crate::sharing::SoleSource;
use crate::writer::Writer;

const STREAM: &str = "events";
/// Two source tables make a target shared, and a third changes nothing.
const SOURCES_NOTED: usize = 2;

/// How a target's runs begin, beyond what the pipe says.
#[derive(Default)]
pub(crate) struct Opening {
    /// Of a new table.
    pub columns: Vec<Field>,
    pub partition_by: Vec<String>,
    /// `None` to append.
    pub keys: Option<Vec<String>>,
}

pub(crate) struct OpenRun {
    id: String,
    attempt: OpenAttempt,
    pub layout: Layout,
    pub merge: Option<MergeOptions>,
    pub events: u64,
    last: Option<i64>,
}

/// A run that waits only for its commit.
pub(crate) struct Sealed {
    pub id: String,
    pub request: CommitRequest,
    layout: Layout,
    events: u64,
    last: Option<i64>,
}

pub(crate) struct Target {
    pub name: String,
    pub place: Place,
    /// As last seen. `None` if there is no table.
    pub layout: Option<Layout>,
    /// Of the last event in the table.
    pub committed: Option<i64>,
    pub open: Option<OpenRun>,
    /// It is the dead-letter table, to which the pipe's rules for its other tables do not apply.
    pub is_dead_letter_table: bool,
    /// The ledger knows that the pipe's policy covers it.
    pub is_maintained: bool,
    /// Of its runs on this connection.
    pub warnings: BTreeSet<String>,
    /// The first source tables that this connection has told the ledger of.
    pub sources: Vec<Arc<str>>,
}

impl Target {
    pub async fn find(writer: &Writer, name: String, is_dead_letter_table: bool) -> Result<Self> {
        let place = writer.runs.tables().locate(&TableName::Name(name.clone())).await?;
        writer.caller.check(&[Grant::Commit], &place, writer.runs.lake(), "it")?;
        let mut target = Self {
            name,
            place,
            layout: None,
            committed: None,
            open: None,
            is_dead_letter_table,
            is_maintained: false,
            warnings: BTreeSet::new(),
            sources: vec![],
        };
        writer.runs.operations().await_drop(&target.place).await?;
        if let Some(state) = writer.runs.lake().detect(&target.place, None).await? {
            target.committed = state.sequence(&writer.name).await?;
            target.layout = Some(state.layout().clone());
        }
        Ok(target)
    }

    /// Call it before any row of `source` is written.
    pub async fn note_source(&mut self, writer: &Writer, source: &Arc<str>) -> Result<()> {
        if self.sources.len() < SOURCES_NOTED && !self.sources.contains(source) {
            writer.runs.ledger().note_source(&self.place.key(), &writer.name, source, self.committed.is_some()).await?;
            self.sources.push(source.clone());
        }
        Ok(())
    }

    /// The columns that events must fit.
    pub fn current_layout(&self) -> Option<&Layout> {
        self.open.as_ref().map(|open| &open.layout).or(self.layout.as_ref())
    }

    async fn begin(&mut self, writer: &Writer, options: RunOptions, opening: &Opening) -> Result<Run> {
        let definition = &writer.definition;
        let is_new = self.layout.is_none();
        let options = RunOptions {
            pipeline: Some(writer.name.clone()),
            partition_by: if is_new { opening.partition_by.clone() } else { vec![] },
            table_properties: definition.table_properties.clone(),
            needs_existing_table: !is_new || (definition.needs_existing_tables && !self.is_dead_letter_table),
            conversion: definition.conversion.clone(),
            files: FileOptions {
                delete_mode: definition.delete_mode.filter(|_| options.merge().is_some()),
                ..FileOptions::default()
            },
            ..options
        };
        let request = NewRun {
            table: TableName::Name(self.name.clone()),
            format: definition.format.filter(|_| is_new),
            schema: is_new.then(|| Schema::new(opening.columns.clone())),
            lease_seconds: 0,
            options,
        };
        let run = writer.runs.begin(&writer.caller, request).await?.run;
        // A connection that comes after this check finds the run in the ledger, and ends it.
        if let Err(error) = writer.fence.check().await {
            if let Err(cause) = writer.runs.abort(&writer.caller, &run.id, &error.to_string()).await {
                tracing::warn!(run_id = run.id, %cause, "a run is left to the producer's next connection");
            }
            return Err(error);
        }
        self.warnings.extend(run.spec.warnings.iter().cloned());
        Ok(run)
    }

    pub async fn open(&mut self, writer: &Writer, opening: Opening) -> Result<()> {
        let merge = opening.keys.clone().map(|keys| merge_options(&writer.definition, keys));
        let mode = merge.map_or(Mode::Append, Mode::Merge);
        let run = self.begin(writer, RunOptions { mode, ..Default::default() }, &opening).await?;
        let layout = run.layout().cloned().ok_or_else(|| Error::internal("a pipe's run has no layout"))?;
        let attempt = writer.runs.start_attempt(&writer.caller, &run.id, STREAM).await?;
        let open = self.open.insert(OpenRun {
            id: run.id,
            attempt,
            layout,
            merge: run.spec.options.merge().cloned(),
            events: 0,
            last: None,
        });
        open.attempt.set_schema(&*run_schema(&open.layout, open.merge.as_ref())?).await
    }

    pub async fn open_if_possible(&mut self, writer: &Writer, opening: Opening) {
        if self.open(writer, opening).await.is_err() {
            self.open = None;
        }
    }

    /// Writes the rows in order of position, which is above any written before.
    pub async fn write(&mut self, parts: Vec<Converted>) -> Result<()> {
        let Some(open) = &mut self.open else { return Err(Error::internal("a pipe's target has no run")) };
        let positions: Vec<_> = parts.iter().flat_map(|part| part.events.positions.iter().copied()).collect();
        let mut batches: Vec<RecordBatch> = parts.into_iter().map(|part| part.rows).collect();
        if !positions.is_sorted() {
            let mut order: Vec<_> = (0..positions.len() as u32).collect();
            order.sort_by_key(|row| positions[*row as usize]);
            batches =
                vec![take_record_batch(&concat_batches(&batches[0].schema(), &batches)?, &UInt32Array::from(order))?];
        }
        for batch in batches {
            // A run that has missed some rows must never be committed.
            if let Err(error) = open.attempt.write(batch).await {
                self.open = None;
                return Err(error);
            }
        }
        open.events += positions.len() as u64;
        open.last = open.last.max(positions.into_iter().max());
        Ok(())
    }

    pub async fn rest(&mut self) -> Result<()> {
        let Some(mut open) = self.open.take() else { return Ok(()) };
        open.attempt.renew().await.and(open.attempt.rest().await)?;
        self.open = Some(open);
        Ok(())
    }

    /// It conflicts if another connection of the producer has committed here meanwhile.
    fn request(&self, writer: &Writer, streams: usize, position: Option<i64>) -> CommitRequest {
        let follows = Some(Follows { number: self.committed });
        let sequence = position.map(|number| Sequence { writer: writer.name.clone(), number, follows });
        CommitRequest { expected_streams: Some(streams), sequence, ..Default::default() }
    }

    async fn note_committed(&mut self, writer: &Writer, run: &Run, position: Option<i64>) {
        self.committed = self.committed.max(position);
        if let Some(layout) = run.layout().filter(|_| writer.definition.maintenance.is_some() && !self.is_maintained) {
            let ledger = writer.runs.ledger();
            let table = TableName::Name(self.name.clone());
            let noted =
                ledger.set_policy(&self.place.key(), (&table, &layout.uuid), None, &writer.definition.name).await;
            self.is_maintained =
                noted.inspect_err(|error| tracing::warn!(%table, %error, "it has no policy yet")).is_ok();
        }
    }

    /// Ends the open run's stream, if there is such a run.
    pub async fn seal(&mut self, writer: &Writer) -> Result<Option<Sealed>> {
        let Some(OpenRun { id, mut attempt, layout, events, last, .. }) = self.open.take() else { return Ok(None) };
        attempt.seal(events).await?;
        Ok(Some(Sealed { request: self.request(writer, 1, last), id, layout, events, last }))
    }

    /// Returns the number of events that `run` has committed.
    pub async fn note_sealed_landed(&mut self, writer: &Writer, sealed: Sealed, run: &Run) -> u64 {
        self.note_committed(writer, run, sealed.last).await;
        self.layout = Some(sealed.layout);
        sealed.events
    }

    /// Returns the number of events that it has committed.
    pub async fn commit(&mut self, writer: &Writer) -> Result<u64> {
        let Some(sealed) = self.seal(writer).await? else { return Ok(0) };
        let run = writer.runs.commit(&writer.caller, &sealed.id, &sealed.request).await?.run;
        Ok(self.note_sealed_landed(writer, sealed, &run).await)
    }

    /// Commits a run that has no rows, as the event at `position` if there is one.
    pub async fn change(
        &mut self,
        writer: &Writer,
        options: RunOptions,
        opening: Opening,
        position: Option<i64>,
        condition: Option<&SoleSource<'_>>,
    ) -> Result<()> {
        let run = self.begin(writer, options, &opening).await?;
        // Rows that land after this check make a truncate's run conflict.
        if let Some(condition) = condition
            && let Some(table) = writer.runs.lake().detect(&self.place, None).await?
        {
            condition.check(&*table).await?;
        }
        let run = writer.runs.commit(&writer.caller, &run.id, &self.request(writer, 0, position)).await?.run;
        self.note_committed(writer, &run, position).await;
        self.layout = writer.runs.lake().detect(&self.place, None).await?.map(|state| state.layout().clone());
        Ok(())
    }
}
