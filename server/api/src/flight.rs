//! Flight's unary calls. Those that carry rows are served below tonic's codec, in [`crate::streaming`].

use arrow_flight::flight_service_server::FlightService;
use arrow_flight::*;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use lakerun_proto::json;
use lakerun_proto::v1::pipe_service_server::PipeService;
use lakerun_proto::v1::run_service_server::RunService;
use lakerun_proto::v1::table_service_server::TableService;
use lakerun_tables::error::quoted;
use lakerun_tables::{Reason, error};
use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use crate::calls::{Calls, Reply};
use crate::status::status;
use crate::{flight_sql, get, ipc};

type Replies<T> = BoxStream<'static, std::result::Result<T, Status>>;

macro_rules! actions {
    ($($name:literal => $method:ident, $description:literal;)+) => {
        const ACTIONS: &[(&str, &str)] = &[$(($name, $description)),+];

        async fn act(calls: &Calls, request: Request<Action>) -> std::result::Result<Vec<u8>, Status> {
            let (headers, extensions, action) = request.into_parts();
            let refuse = |cause| status(Reason::InvalidRequest.because(cause).about(&action.r#type));
            match action.r#type.as_str() {
                $($name => {
                    let request = Request::from_parts(headers, extensions, json::from_bytes(&action.body).map_err(refuse)?);
                    Ok(json::to_bytes(calls.$method(request).await?.get_ref()))
                })+
                other => Err(status(error!(InvalidRequest, "the action {} is none of {}", quoted(other), [$($name),+].join(", ")))),
            }
        }
    };
}

actions! {
    "BeginRun" => begin_run, "Opens a run on a table";
    "CommitRun" => commit_run, "Publishes a run's rows as one version";
    "AbortRun" => abort_run, "Ends a run and deletes its files";
    "GetRun" => get_run, "Describes a run";
    "RenewRun" => renew_run, "Extends a run's lease";
    "ListRuns" => list_runs, "Lists runs, newest first";
    "ResolveRun" => resolve_run, "Takes an operator's word on whether a stuck run landed";
    "ListTables" => list_tables, "Lists tables by name";
    "DescribeTable" => describe_table, "Describes one version of a table";
    "GetTableHistory" => get_table_history, "Lists a table's commits, newest first";
    "CreatePipe" => create_pipe, "Defines a pipe";
    "UpdatePipe" => update_pipe, "Replaces a pipe's definition";
    "DeletePipe" => delete_pipe, "Forgets a pipe";
    "ListPipes" => list_pipes, "Lists pipes by name";
    "GetPipe" => get_pipe, "Shows a pipe's positions, lag and errors";
    "QuiescePipe" => quiesce_pipe, "Commits what a pipe has received, and takes no more";
    "StopPipe" => stop_pipe, "Discards what a pipe has not committed, and takes no more";
    "ResumePipe" => resume_pipe, "Lets a pipe take events again";
}

async fn act_for_driver(
    calls: &Calls,
    name: &'static str,
    request: Request<Action>,
) -> Reply<Replies<arrow_flight::Result>> {
    let acted = calls.attached(name, request, async |call, action| {
        let (connection, span) = (call.connection.clone(), call.span.clone());
        // A commit goes on when its caller leaves.
        let (body, transaction) =
            calls.tasks.spawn(flight_sql::act(calls.clone(), call, action).instrument(span)).await??;
        Ok((body, transaction.and_then(|transaction| connection.header_for(transaction))))
    });
    let (body, token) = acted.await?.into_inner();
    let mut response = Response::new(stream::iter(body.map(arrow_flight::Result::new).map(Ok)).boxed());
    if let Some(token) = token {
        response.metadata_mut().insert("authorization", token);
    }
    Ok(response)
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
        let body = act(self, request).await?;
        Ok(Response::new(stream::iter([Ok(arrow_flight::Result::new(body))]).boxed()))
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
        self.attached("GetFlightInfo", request, async |call, descriptor| {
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
