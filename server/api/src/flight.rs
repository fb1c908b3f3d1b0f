//! Flight's unary calls. Those that carry rows are served below tonic's codec, in [`crate::streaming`].

use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo, HandshakeRequest, HandshakeResponse,
    PollInfo, PutResult, SchemaResult, Ticket,
};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use lakerun_base::error::quoted;
use lakerun_base::{Reason, error};
use lakerun_proto::json;
use lakerun_proto::v1::maintenance_service_server::MaintenanceService;
use lakerun_proto::v1::pipe_service_server::PipeService;
use lakerun_proto::v1::run_service_server::RunService;
use lakerun_proto::v1::table_service_server::TableService;
use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use crate::calls::{Calls, Reply};
use crate::status::status;
use crate::{flight_sql, get, ipc};

type Replies<T> = BoxStream<'static, std::result::Result<T, Status>>;

fn one<M: prost::Name>(message: M) -> Replies<arrow_flight::Result> {
    stream::iter([Ok(arrow_flight::Result::new(json::to_bytes(&message)))]).boxed()
}

fn many<M: prost::Name + 'static>(messages: Replies<M>) -> Replies<arrow_flight::Result> {
    messages.map(|message| Ok(arrow_flight::Result::new(json::to_bytes(&message?)))).boxed()
}

macro_rules! actions {
    ($($name:literal => $results:ident($method:ident), $description:literal;)+) => {
        const ACTIONS: &[(&str, &str)] = &[$(($name, $description)),+];

        pub(crate) async fn act(calls: &Calls, request: Request<Action>) -> std::result::Result<Replies<arrow_flight::Result>, Status> {
            let (headers, extensions, action) = request.into_parts();
            let refuse = |cause| status(Reason::InvalidRequest.because(cause).about(&action.r#type));
            match action.r#type.as_str() {
                $($name => {
                    crate::request_limits::check_json([&*action.body]).map_err(status)?;
                    let request = Request::from_parts(headers, extensions, json::from_bytes(&action.body).map_err(refuse)?);
                    Ok($results(calls.$method(request).await?.into_inner()))
                })+
                other => Err(status(error!(InvalidRequest, "the action {} is none of {}", quoted(other), [$($name),+].join(", ")))),
            }
        }
    };
}

actions! {
    "BeginRun" => one(begin_run), "Opens a run on a table";
    "CommitRun" => one(commit_run), "Publishes a run's rows as one version";
    "CommitRuns" => one(commit_runs), "Publishes runs on several tables, all or none";
    "AbortRun" => one(abort_run), "Ends a run and deletes its files";
    "GetRun" => one(get_run), "Describes a run";
    "RenewRun" => one(renew_run), "Extends a run's lease";
    "ListRuns" => one(list_runs), "Lists runs, newest first";
    "ImportFiles" => one(import_files), "Adds Parquet files to a table where they are";
    "ResolveRun" => one(resolve_run), "Takes an operator's word on whether a stuck run landed";
    "ListTables" => one(list_tables), "Lists tables by name";
    "DescribeTable" => one(describe_table), "Describes one version of a table";
    "GetTableHistory" => one(get_table_history), "Lists a table's commits, newest first";
    "AlterTable" => one(alter_table), "Changes a table's columns, properties, partitioning, order, tags or branches";
    "RegisterTables" => one(register_tables), "Finds the tables of a ledger catalog again in its warehouse";
    "CompactTable" => many(compact_table), "Packs small files and folds in deletes";
    "DeleteRows" => many(delete_rows), "Deletes the rows that meet a condition";
    "ExpireVersions" => many(expire_versions), "Forgets old versions, and deletes the files that only they need";
    "RemoveOrphans" => many(remove_orphans), "Deletes old files that no version or run names";
    "RestoreTable" => many(restore_table), "Gives a table the rows and columns of an earlier version";
    "RewriteManifests" => many(rewrite_manifests), "Regroups an Iceberg table's manifests by partition";
    "FastForward" => many(fast_forward), "Moves an Iceberg table's main to a branch";
    "GetTableHealth" => one(get_table_health), "Counts a table's files by size";
    "SetTablePolicy" => one(set_table_policy), "Sets or removes a table's background maintenance";
    "CreatePipe" => one(create_pipe), "Defines a pipe";
    "UpdatePipe" => one(update_pipe), "Replaces a pipe's definition";
    "DeletePipe" => one(delete_pipe), "Forgets a pipe";
    "ListPipes" => one(list_pipes), "Lists pipes by name";
    "GetPipe" => one(get_pipe), "Shows a pipe's positions, lag and errors";
    "QuiescePipe" => one(quiesce_pipe), "Commits what a pipe has received, and takes no more";
    "StopPipe" => one(stop_pipe), "Discards what a pipe has not committed, and takes no more";
    "ResumePipe" => one(resume_pipe), "Lets a pipe take events again";
    "SyncPipe" => one(sync_pipe), "Waits until a pipe has committed all that its source has";
    "RecopyPipe" => one(recopy_pipe), "Has a pipe copy tables again from PostgreSQL";
    "VerifyPipe" => one(verify_pipe), "Compares a pipe's tables with PostgreSQL's";
}

async fn act_for_driver(
    calls: &Calls,
    name: &'static str,
    request: Request<Action>,
) -> Reply<Replies<arrow_flight::Result>> {
    let acted = calls.attached(name, request, async |call, action| {
        let span = call.span.clone();
        // A commit goes on when its caller leaves.
        calls.tasks.spawn(flight_sql::act(calls.clone(), call, action).instrument(span)).await?
    });
    let results = |body: Option<Vec<u8>>| stream::iter(body.map(arrow_flight::Result::new).map(Ok)).boxed();
    Ok(acted.await?.map(results))
}

fn below_codec<T>() -> Reply<T> {
    Err(status(error!(Internal, "a call that carries rows was routed to the codec")))
}

fn not_served<T>(method: &str) -> Reply<T> {
    Err(Status::unimplemented(format!("UNIMPLEMENTED: lakerun does not serve {method}")))
}

#[tonic::async_trait]
impl FlightService for Calls {
    type HandshakeStream = Replies<HandshakeResponse>;
    type ListFlightsStream = Replies<FlightInfo>;
    type DoGetStream = Replies<FlightData>;
    type DoPutStream = Replies<PutResult>;
    type DoExchangeStream = Replies<FlightData>;
    type DoActionStream = Replies<arrow_flight::Result>;
    type ListActionsStream = Replies<ActionType>;

    async fn do_action(&self, request: Request<Action>) -> Reply<Self::DoActionStream> {
        if let Some((name, _)) = flight_sql::ACTIONS.iter().find(|(name, _)| *name == request.get_ref().r#type) {
            return act_for_driver(self, name, request).await;
        }
        act(self, request).await.map(Response::new)
    }

    async fn list_actions(&self, _: Request<Empty>) -> Reply<Self::ListActionsStream> {
        let action = |(name, description): &(&str, &str)| ActionType {
            r#type: (*name).into(),
            description: (*description).into(),
        };
        Ok(Response::new(
            stream::iter(ACTIONS.iter().chain(&flight_sql::ACTIONS).map(action).map(Ok).collect::<Vec<_>>()).boxed(),
        ))
    }

    async fn do_put(&self, _: Request<Streaming<FlightData>>) -> Reply<Self::DoPutStream> {
        below_codec()
    }

    async fn handshake(&self, _: Request<Streaming<HandshakeRequest>>) -> Reply<Self::HandshakeStream> {
        not_served("Handshake")
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Reply<Self::ListFlightsStream> {
        not_served("ListFlights")
    }

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        let agent = request.metadata().get("user-agent").and_then(|agent| agent.to_str().ok());
        let is_adbc = agent.is_some_and(|agent| agent.contains("ADBC"));
        self.attached("GetFlightInfo", request, async |call, descriptor| {
            // That driver makes this call as it connects, before any transaction.
            if is_adbc && !call.connection.has_id() {
                call.add_to_reply("authorization", call.connection.first_token()?);
            }
            Ok(get::flight_info(self, &call, &descriptor).await?.with_descriptor(descriptor))
        })
        .await
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Reply<PollInfo> {
        not_served("PollFlightInfo")
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> Reply<SchemaResult> {
        self.attached("GetSchema", request, async |call, descriptor| {
            let schema = match flight_sql::command(&descriptor.cmd)? {
                Some(command) => ipc::frame_schema(&flight_sql::schema(self, &call, command).await?)?.into(),
                None => get::flight_info(self, &call, &descriptor).await?.schema,
            };
            Ok(SchemaResult { schema })
        })
        .await
    }

    async fn do_get(&self, _: Request<Ticket>) -> Reply<Self::DoGetStream> {
        below_codec()
    }

    async fn do_exchange(&self, _: Request<Streaming<FlightData>>) -> Reply<Self::DoExchangeStream> {
        below_codec()
    }
}
