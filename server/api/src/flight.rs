//! Flight's actions. `DoPut` is served below tonic's codec, in [`crate::put`].

use arrow_flight::flight_service_server::FlightService;
use arrow_flight::*;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use lakerun_proto::json;
use lakerun_proto::v1::run_service_server::RunService;
use lakerun_tables::error::quoted;
use lakerun_tables::{Reason, error};
use tonic::{Request, Response, Status, Streaming};

use crate::calls::Calls;
use crate::status::status;

type Reply<T> = std::result::Result<Response<T>, Status>;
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
        let body = act(self, request).await?;
        Ok(Response::new(stream::iter([Ok(arrow_flight::Result::new(body))]).boxed()))
    }

    async fn list_actions(&self, _: Request<Empty>) -> Reply<Self::ListActionsStream> {
        let action = |(name, description): &(&str, &str)| ActionType {
            r#type: (*name).into(),
            description: (*description).into(),
        };
        Ok(Response::new(stream::iter(ACTIONS.iter().map(action).map(Ok).collect::<Vec<_>>()).boxed()))
    }

    async fn do_put(&self, _: Request<Streaming<FlightData>>) -> Reply<Self::DoPutStream> {
        Err(status(error!(Internal, "DoPut was routed to the codec")))
    }

    async fn handshake(&self, _: Request<Streaming<HandshakeRequest>>) -> Reply<Self::HandshakeStream> {
        not_served("Handshake")
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Reply<Self::ListFlightsStream> {
        not_served("ListFlights")
    }

    async fn get_flight_info(&self, _: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        not_served("GetFlightInfo")
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Reply<PollInfo> {
        not_served("PollFlightInfo")
    }

    async fn get_schema(&self, _: Request<FlightDescriptor>) -> Reply<SchemaResult> {
        not_served("GetSchema")
    }

    async fn do_get(&self, _: Request<Ticket>) -> Reply<Self::DoGetStream> {
        not_served("DoGet")
    }

    async fn do_exchange(&self, _: Request<Streaming<FlightData>>) -> Reply<Self::DoExchangeStream> {
        not_served("DoExchange")
    }
}
