//! One table that a connection writes to, and the run that holds its events until the next commit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::{Field, Schema, SchemaRef};
use lakerun_base::{Error, Result};
use lakerun_lake::Place;
use lakerun_ledger::{CommitRequest, Mode, Run, RunOptions, TableName};
use lakerun_model::change::{Follows, Sequence};
use lakerun_model::layout::Layout;
use lakerun_rows::write::FileOptions;
use lakerun_runs::{Grant, NewRun, OpenAttempt};
use lakerun_tables::alter::Alteration;
use lakerun_tables::merge::MergeOptions;

use crate::convert::{Converted, merge_options, run_schema};
use crate::envelope::Events;
use crate::lanes::{Gap, Offset};
use crate::sharing::SoleSource;
use crate::writer::Writer;

const STREAM: &str = "events";
/// Two source tables make a target shared, and a third changes nothing.
const SOURCES_NOTED: usize = 2;

/// How a target's runs begin, beyond what the pipe says.
#[derive(Default)]
pub struct Opening {
    /// Of a new table.
    pub columns: Vec<Field>,
    pub partition_by: Vec<String>,
    /// `None` to append.
    pub keys: Option<Vec<String>>,
}

pub struct OpenRun {
    id: String,
    attempt: OpenAttempt,
    pub layout: Layout,
    pub merge: Option<MergeOptions>,
    pub events: u64,
    last: Option<i64>,
}

/// A run that waits only for its commit.
pub struct Sealed {
    pub id: String,
    pub request: CommitRequest,
    layout: Layout,
    events: u64,
}

pub struct Target {
    pub name: String,
    pub place: Place,
    /// As last seen. `None` if there is no table.
    pub layout: Option<Layout>,
    /// Of the last event in the table. For a source with lanes, it only counts the commits.
    pub committed: Option<i64>,
    /// In each lane that has been looked up, the offset of the last event in the table.
    lanes: BTreeMap<String, Option<i64>>,
    /// What the next commit stores of them.
    pub moved_lanes: BTreeMap<String, i64>,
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
            lanes: BTreeMap::new(),
            moved_lanes: BTreeMap::new(),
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

    /// The offset of the table's last event in each of these lanes.
    pub async fn offsets_in(&mut self, writer: &Writer, lanes: Vec<String>) -> Result<&BTreeMap<String, Option<i64>>> {
        let unknown: Vec<_> = lanes.into_iter().filter(|lane| !self.lanes.contains_key(lane)).collect();
        let is_worth_a_look = self.committed.is_some() && !unknown.is_empty();
        let table = if is_worth_a_look { writer.runs.lake().detect(&self.place, None).await? } else { None };
        for lane in unknown {
            let offset = match &table {
                Some(table) => table.sequence(&Sequence::lane_writer(&writer.name, &lane)).await?,
                None => None,
            };
            self.lanes.insert(lane, offset);
        }
        Ok(&self.lanes)
    }

    /// `events` without those that the table has.
    pub(crate) async fn without_replays(&mut self, writer: &Writer, events: Events) -> Result<Option<Events>> {
        let Some(lanes) = &writer.lanes else {
            let [_, fresh] = events.cut(self.committed);
            return Ok(fresh);
        };
        let mut names: Vec<_> = lanes.lock().ends_at(&events.positions).into_keys().collect();
        names.retain(|name| !self.lanes.contains_key(name));
        let has_every_event = !self.is_dead_letter_table;
        let stored = self.offsets_in(writer, names.clone()).await?;
        let mut lanes = lanes.lock();
        let gap = |name: &String| Gap::between(name, (*stored.get(name)?)? + 1, lanes.begun.get(name)?);
        if let Some(gap) = names.iter().find_map(gap).filter(|_| has_every_event) {
            lanes.gap = Some(gap);
            return Err(Error::internal("a lane cannot go on from where its table has it"));
        }
        let is_replay = |at: &Offset| stored.get(&*at.lane).is_some_and(|last| *last >= Some(at.offset));
        events.filter(|position| !lanes.at(position).is_some_and(is_replay))
    }

    fn move_lanes(&mut self, writer: &Writer, positions: &[i64]) {
        self.moved_lanes.extend(writer.lanes.iter().flat_map(|lanes| lanes.lock().ends_at(positions)));
    }

    /// For a table that has been dropped.
    pub(crate) fn forget_table(&mut self) {
        self.layout = None;
        self.committed = None;
        self.lanes.clear();
        self.is_maintained = false;
        self.sources.clear();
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
        let defines_table = is_new || options.overwrite_schema;
        let options = RunOptions {
            pipeline: Some(writer.name.clone()),
            partition_by: if defines_table { opening.partition_by.clone() } else { vec![] },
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
            schema: defines_table.then(|| Schema::new(opening.columns.clone())),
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

    /// Begins a run that replaces the table's columns and rows. Its caller writes the streams.
    pub async fn begin_copy(&mut self, writer: &Writer, opening: &Opening) -> Result<Run> {
        self.begin(writer, RunOptions { mode: Mode::Overwrite, overwrite_schema: true, ..Default::default() }, opening)
            .await
    }

    /// For a copy whose `streams` are all sealed.
    pub fn sealed_copy(&self, writer: &Writer, run_id: String, layout: Layout, streams: usize) -> Sealed {
        Sealed { id: run_id, request: self.request(writer, streams, None), layout, events: 0 }
    }

    /// The schema that [`Self::write_rows`] takes. In a merge, it ends with the operation, the names of the unsent
    /// columns, and the previous key.
    pub fn run_schema(&self) -> Result<SchemaRef> {
        let open = self.open.as_ref().ok_or_else(|| Error::internal("a pipe's target has no run"))?;
        run_schema(&open.layout, open.merge.as_ref())
    }

    pub async fn write_rows(&mut self, rows: RecordBatch) -> Result<()> {
        // A run that has missed some rows must never be committed.
        let mut open = self.open.take().ok_or_else(|| Error::internal("a pipe's target has no run"))?;
        open.events += rows.num_rows() as u64;
        open.attempt.write(rows).await?;
        self.open = Some(open);
        Ok(())
    }

    /// Gives up the open run, if there is one.
    pub async fn discard(&mut self, writer: &Writer, why: &str) -> Result<()> {
        self.moved_lanes.clear();
        let Some(OpenRun { id, attempt, .. }) = self.open.take() else { return Ok(()) };
        drop(attempt);
        writer.runs.abort(&writer.caller, &id, why).await.map(drop)
    }

    /// Changes the table's columns, and no position.
    pub async fn alter(&mut self, writer: &Writer, alterations: Vec<Alteration>) -> Result<()> {
        let options = RunOptions { mode: Mode::Append, alterations, ..RunOptions::default() };
        self.change(writer, options, Opening::default(), None, None).await
    }

    pub async fn open_if_possible(&mut self, writer: &Writer, opening: Opening) {
        if self.open(writer, opening).await.is_err() {
            self.open = None;
        }
    }

    /// Writes the rows in order of position, which is above any written before.
    pub(crate) async fn write(&mut self, writer: &Writer, parts: Vec<Converted>) -> Result<()> {
        let positions: Vec<_> = parts.iter().flat_map(|part| part.events.positions.iter().copied()).collect();
        let mut batches: Vec<RecordBatch> = parts.into_iter().map(|part| part.rows).collect();
        if !positions.is_sorted() {
            let mut order: Vec<_> = (0..positions.len() as u32).collect();
            order.sort_by_key(|row| positions[*row as usize]);
            batches =
                vec![take_record_batch(&concat_batches(&batches[0].schema(), &batches)?, &UInt32Array::from(order))?];
        }
        for batch in batches {
            self.write_rows(batch).await?;
        }
        self.move_lanes(writer, &positions);
        if let Some(open) = &mut self.open {
            open.last = open.last.max(positions.into_iter().max());
        }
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
        let lanes = self.moved_lanes.clone();
        let number = if lanes.is_empty() { position } else { Some(self.committed.unwrap_or(0) + 1) };
        let sequence = number.map(|number| Sequence { writer: writer.name.clone(), number, follows, lanes });
        CommitRequest { expected_streams: Some(streams), sequence, ..Default::default() }
    }

    async fn note_committed(&mut self, writer: &Writer, run: &Run, request: &CommitRequest) {
        self.committed = self.committed.max(request.sequence.as_ref().map(|sequence| sequence.number));
        self.lanes.extend(std::mem::take(&mut self.moved_lanes).into_iter().map(|(lane, offset)| (lane, Some(offset))));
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
        Ok(Some(Sealed { request: self.request(writer, 1, last), id, layout, events }))
    }

    /// Returns the number of events that `run` has committed.
    pub async fn note_sealed_landed(&mut self, writer: &Writer, sealed: Sealed, run: &Run) -> u64 {
        self.note_committed(writer, run, &sealed.request).await;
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
    pub(crate) async fn change(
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
        self.move_lanes(writer, position.as_slice());
        let request = self.request(writer, 0, position);
        let run =
            writer.runs.commit(&writer.caller, &run.id, &request).await.inspect_err(|_| self.moved_lanes.clear())?.run;
        self.note_committed(writer, &run, &request).await;
        self.layout = writer.runs.lake().detect(&self.place, None).await?.map(|state| state.layout().clone());
        Ok(())
    }
}
