//! `PipeService`. Its JSON actions call these same methods.

use lakerun_base::{Result, error};
use lakerun_ledger as ours;
use lakerun_ledger::PipeDefinition;
use lakerun_model::conform::Conversion;
use lakerun_proto::v1 as wire;
use lakerun_proto::v1::pipe_service_server::PipeService;
use lakerun_proto::v1::{
    DeletePipeResponse, ListPipesRequest, ListPipesResponse, Pipe, PipeMode, PipeRequest, PipeStatus, PipeTable,
    PipeTablesRequest, Producer, ResumePipeRequest, VerifiedTable, VerifyPipeResponse,
};
use lakerun_sources::{Comparison, Order};
use tonic::Request;

use crate::call::Call;
use crate::calls::{Calls, Reply};
use crate::maintenance::{read_policy, write_policy};
use crate::messages::DELETE_MODES;
use crate::messages::{FORMATS, given, read_enum, time, write_enum};

const MODES: [(PipeMode, bool); 2] = [(PipeMode::AppendOnly, false), (PipeMode::Merge, true)];
const SCHEMA_CHANGES: [(wire::SchemaChanges, ours::SchemaChanges); 3] = [
    (wire::SchemaChanges::Process, ours::SchemaChanges::Process),
    (wire::SchemaChanges::Ignore, ours::SchemaChanges::Ignore),
    (wire::SchemaChanges::Halt, ours::SchemaChanges::Halt),
];
const STATES: [(wire::PipeState, ours::PipeState); 4] = [
    (wire::PipeState::Running, ours::PipeState::Running),
    (wire::PipeState::Quiesced, ours::PipeState::Quiesced),
    (wire::PipeState::Stopped, ours::PipeState::Stopped),
    (wire::PipeState::Halted, ours::PipeState::Halted),
];

const MIRROR_STATES: [(wire::MirrorState, ours::MirrorState); 4] = [
    (wire::MirrorState::Copying, ours::MirrorState::Copying),
    (wire::MirrorState::Following, ours::MirrorState::Following),
    (wire::MirrorState::Halted, ours::MirrorState::Halted),
    (wire::MirrorState::Gone, ours::MirrorState::Gone),
];

pub fn definition(pipe: Pipe) -> Result<PipeDefinition> {
    Ok(PipeDefinition {
        name: pipe.name,
        mapping: pipe.mapping,
        excluded_tables: pipe.excluded_tables,
        upload_policy: pipe.upload_policy,
        merges: read_enum("mode", &MODES, pipe.mode)?.unwrap_or_default(),
        partial_records: pipe.partial_records,
        operation_column: given(pipe.operation_column),
        time_column: given(pipe.time_column),
        schema_changes: read_enum("schema_changes", &SCHEMA_CHANGES, pipe.schema_changes)?.unwrap_or_default(),
        drop_tables: pipe.drop_tables,
        dead_letter_table: given(pipe.dead_letter_table),
        needs_existing_tables: pipe.create_tables == Some(false),
        format: read_enum("format", &FORMATS, pipe.format)?,
        table_properties: pipe.table_properties,
        conversion: Conversion {
            strict: false,
            truncate_timestamps: pipe.truncate_timestamps,
            time_zone: given(pipe.time_zone),
        },
        staging_location: given(pipe.staging_location),
        order_column: given(pipe.order_column),
        commits_together: pipe.commit_together,
        source: given(pipe.source),
        delete_mode: read_enum("delete_mode", &DELETE_MODES, pipe.delete_mode)?,
        maintenance: pipe.maintenance.map(read_policy).transpose()?,
    })
}

fn pipe(definition: PipeDefinition) -> Pipe {
    Pipe {
        name: definition.name,
        mapping: definition.mapping,
        excluded_tables: definition.excluded_tables,
        upload_policy: definition.upload_policy,
        mode: write_enum(&MODES, definition.merges),
        partial_records: definition.partial_records,
        operation_column: definition.operation_column.unwrap_or_default(),
        time_column: definition.time_column.unwrap_or_default(),
        schema_changes: write_enum(&SCHEMA_CHANGES, definition.schema_changes),
        drop_tables: definition.drop_tables,
        dead_letter_table: definition.dead_letter_table.unwrap_or_default(),
        create_tables: Some(!definition.needs_existing_tables),
        format: definition.format.map_or(0, |format| write_enum(&FORMATS, format)),
        table_properties: definition.table_properties,
        time_zone: definition.conversion.time_zone.unwrap_or_default(),
        truncate_timestamps: definition.conversion.truncate_timestamps,
        staging_location: definition.staging_location.unwrap_or_default(),
        order_column: definition.order_column.unwrap_or_default(),
        commit_together: definition.commits_together,
        source: definition.source.unwrap_or_default(),
        delete_mode: definition.delete_mode.map_or(0, |mode| write_enum(&DELETE_MODES, mode)),
        maintenance: definition.maintenance.map(write_policy),
    }
}

fn producer(producer: ours::Producer) -> Producer {
    let connected = producer.is_reading();
    let ours::Producer { name, seen_ms, progress, now_ms, .. } = producer;
    let source = progress.source.unwrap_or_default();
    let table = |(name, table): (String, ours::TableProgress)| PipeTable {
        name,
        position: table.position,
        committed_events: table.committed_events,
        committed_at: time(table.committed_ms),
        waiting_events: table.waiting_events,
        lag_seconds: table.lag_seconds(now_ms),
        state: table.state.map_or(0, |state| write_enum(&MIRROR_STATES, state)),
        copied_rows: table.copied_rows,
        estimated_rows: table.estimated_rows,
        copy_reason: table.copy_reason,
        error: table.error,
    };
    Producer {
        name,
        connected,
        seen_at: time(Some(seen_ms)),
        position: progress.position,
        received_position: progress.received_position,
        ignored_events: progress.ignored_events,
        replayed_events: progress.replayed_events,
        dead_letters: progress.dead_letters,
        error: progress.error,
        backlog: source.backlog,
        retained_wal_bytes: source.retained_bytes,
        lanes: source.lanes,
        tables: progress.tables.into_iter().map(table).collect(),
    }
}

fn status(status: lakerun_pipes::PipeStatus) -> PipeStatus {
    let warnings = status.warnings();
    let lakerun_pipes::PipeStatus { pipe: own, producers } = status;
    PipeStatus {
        warnings,
        pipe: Some(pipe(own.definition)),
        state: write_enum(&STATES, own.state),
        error: own.error,
        configured: own.configured,
        producers: producers.into_iter().map(producer).collect(),
    }
}

fn verified(Comparison { table: name, digests }: Comparison) -> VerifiedTable {
    match digests {
        Err(error) => VerifiedTable { name, error, ..VerifiedTable::default() },
        Ok([source, lake]) => VerifiedTable {
            name,
            equal: source == lake,
            source_rows: source.rows,
            rows: lake.rows,
            source_checksum: format!("{:016x}", source.checksum),
            checksum: format!("{:016x}", lake.checksum),
            error: String::new(),
        },
    }
}

impl Calls {
    /// A source may take hours over an order, so this does not hold up a server that stops.
    async fn order(
        &self,
        call: &Call,
        pipe: &str,
        order: Order,
    ) -> Result<(lakerun_pipes::PipeStatus, Vec<Comparison>)> {
        let answered = self.draining.run_until_cancelled(self.sources.order(&call.caller, pipe, order)).await;
        answered.unwrap_or_else(|| Err(error!(Unavailable, "the server is stopping")))
    }

    async fn steer(
        &self,
        call: &'static str,
        request: Request<PipeRequest>,
        state: ours::PipeState,
    ) -> Reply<PipeStatus> {
        self.attached(call, request, async |call, request| {
            self.pipes.set_state(&call.caller, &request.name, state, false).await.map(status)
        })
        .await
    }
}

#[tonic::async_trait]
impl PipeService for Calls {
    async fn create_pipe(&self, request: Request<Pipe>) -> Reply<PipeStatus> {
        let sources = self.sources.clone();
        self.detached("CreatePipe", request, async move |_, caller, pipe| {
            sources.create_pipe(&caller, definition(pipe)?).await.map(status)
        })
        .await
    }

    async fn update_pipe(&self, request: Request<Pipe>) -> Reply<PipeStatus> {
        let sources = self.sources.clone();
        self.detached("UpdatePipe", request, async move |_, caller, pipe| {
            sources.update_pipe(&caller, definition(pipe)?).await.map(status)
        })
        .await
    }

    async fn delete_pipe(&self, request: Request<PipeRequest>) -> Reply<DeletePipeResponse> {
        let sources = self.sources.clone();
        self.detached("DeletePipe", request, async move |_, caller, request| {
            let leftover = sources.delete_pipe(&caller, &request.name).await?;
            leftover.iter().for_each(|leftover| tracing::error!(pipe = request.name, "{leftover}"));
            Ok(DeletePipeResponse { slot_remains: leftover.is_some() })
        })
        .await
    }

    async fn list_pipes(&self, request: Request<ListPipesRequest>) -> Reply<ListPipesResponse> {
        let pipes = self.pipes.clone();
        self.detached("ListPipes", request, async move |_, caller, _| {
            let alone = |pipe| PipeStatus { producers: vec![], ..status(pipe) };
            Ok(ListPipesResponse { pipes: pipes.list(&caller).await?.into_iter().map(alone).collect() })
        })
        .await
    }

    async fn get_pipe(&self, request: Request<PipeRequest>) -> Reply<PipeStatus> {
        let pipes = self.pipes.clone();
        self.detached("GetPipe", request, async move |_, caller, request| {
            pipes.get(&caller, &request.name).await.map(status)
        })
        .await
    }

    async fn quiesce_pipe(&self, request: Request<PipeRequest>) -> Reply<PipeStatus> {
        self.steer("QuiescePipe", request, ours::PipeState::Quiesced).await
    }

    async fn stop_pipe(&self, request: Request<PipeRequest>) -> Reply<PipeStatus> {
        self.steer("StopPipe", request, ours::PipeState::Stopped).await
    }

    async fn sync_pipe(&self, request: Request<PipeRequest>) -> Reply<PipeStatus> {
        self.attached("SyncPipe", request, async |call, request| {
            Ok(status(self.order(&call, &request.name, Order::Sync).await?.0))
        })
        .await
    }

    async fn recopy_pipe(&self, request: Request<PipeTablesRequest>) -> Reply<PipeStatus> {
        self.attached("RecopyPipe", request, async |call, request| {
            Ok(status(self.order(&call, &request.name, Order::Recopy(request.tables)).await?.0))
        })
        .await
    }

    async fn verify_pipe(&self, request: Request<PipeTablesRequest>) -> Reply<VerifyPipeResponse> {
        self.attached("VerifyPipe", request, async |call, request| {
            let (_, comparisons) = self.order(&call, &request.name, Order::Verify(request.tables)).await?;
            let tables: Vec<_> = comparisons.into_iter().map(verified).collect();
            Ok(VerifyPipeResponse { equal: tables.iter().all(|table| table.equal), tables })
        })
        .await
    }

    async fn resume_pipe(&self, request: Request<ResumePipeRequest>) -> Reply<PipeStatus> {
        let pipes = self.pipes.clone();
        self.detached("ResumePipe", request, async move |_, caller, request| {
            pipes.set_state(&caller, &request.name, ours::PipeState::Running, request.skip).await.map(status)
        })
        .await
    }
}
