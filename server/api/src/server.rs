//! Connections. They are accepted here, not by tonic, so that each one's receive window comes out of the budget.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightServiceServer;
use lakerun_base::budget::MIB;
use lakerun_base::{Error, Result, error};
use lakerun_maintenance::Maintenance;
use lakerun_pipes::Pipes;
use lakerun_proto::v1::Pipe;
use lakerun_proto::v1::maintenance_service_server::MaintenanceServiceServer;
use lakerun_proto::v1::pipe_service_server::PipeServiceServer;
use lakerun_proto::v1::run_service_server::RunServiceServer;
use lakerun_proto::v1::table_service_server::TableServiceServer;
use lakerun_runs::{Caller, Runs};
use lakerun_sources::{Posts, SourceConfigs, Sources};
use lakerun_sql::{Engine, Executor};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::service::Routes;
use tonic_health::server::HealthReporter;
use tower::{ServiceBuilder, ServiceExt};

use crate::access::{Access, AccessConfig, Authenticate, Certified, Connection};
use crate::calls::{Calls, SavedTables};
use crate::http2::{MAX_WINDOW_BYTES, MIN_WINDOW_BYTES, RequestBody};
use crate::status::status;
use crate::{exchange, get, http2, messages, put, streaming};

const FLIGHT: &str = "/arrow.flight.protocol.FlightService/";
const MAX_REQUEST_BYTES: usize = 16 * MIB;
/// A new connection gets this fraction of the free window pool.
const WINDOW_DIVISOR: usize = 16;
/// A peer holds a connection no longer than this in the TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// After the grace period: for failed attempts to clean up, and then for the last replies to go out.
const CLEAN_UP: Duration = Duration::from_millis(2500);
const LAST_REPLIES: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Server {
    pub(crate) calls: Calls,
    routes: Routes,
    pub(crate) access: Arc<Access>,
    health: HealthReporter,
    pub(crate) connections: TaskTracker,
    /// Nothing new is taken.
    draining: CancellationToken,
}

/// Waits for a free slot, and then for a connection.
pub(crate) async fn accept(
    listener: &TcpListener,
    slots: &Arc<Semaphore>,
) -> Option<(TcpStream, OwnedSemaphorePermit)> {
    let slot = slots.clone().acquire_owned().await.ok()?;
    loop {
        match listener.accept().await {
            Ok((socket, _)) => return Some((socket, slot)),
            Err(error) => tracing::warn!(%error, "a connection was not accepted"),
        }
        sleep(Duration::from_millis(100)).await;
    }
}

impl Server {
    /// Starts the reaper too. With no `configured_pipes`, those that the ledger has from a configuration stay as they are.
    pub async fn start(
        runs: Arc<Runs>,
        executor: Arc<Executor>,
        saved: SavedTables,
        configured_pipes: Option<Vec<Pipe>>,
        sources: SourceConfigs,
        access: AccessConfig,
    ) -> Result<Self> {
        let maintenance = Maintenance::new(runs.clone());
        let pipes = Pipes::new(runs.clone());
        let sources = Sources::new(runs.clone(), sources);
        let posts = Posts::new(runs.clone());
        if let Some(configured) = configured_pipes {
            sources.configure(configured.into_iter().map(crate::pipes::definition).collect::<Result<_>>()?).await?;
        }
        let access = Arc::new(Access::new(access)?);
        let tasks = TaskTracker::new();
        let draining = CancellationToken::new();
        let stop = CancellationToken::new();
        tokio::spawn(draining.clone().run_until_cancelled_owned(runs.clone().observe().await));
        let defaults = saved.iter().map(|(name, table)| Ok((name.clone(), messages::new_run(table.clone())?)));
        let sql = Engine::new(runs.clone(), executor, defaults.collect::<Result<_>>()?);
        tasks.spawn(runs.clone().reap(draining.clone()));
        tasks.spawn(maintenance.clone().resume_operations(draining.clone()));
        let calls = Calls {
            runs,
            maintenance,
            pipes,
            sources,
            posts,
            sql,
            saved: Arc::new(saved),
            tasks,
            draining: draining.clone(),
            stop,
        };

        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_serving::<RunServiceServer<Calls>>().await;
        reporter.set_serving::<TableServiceServer<Calls>>().await;
        reporter.set_serving::<MaintenanceServiceServer<Calls>>().await;
        reporter.set_serving::<PipeServiceServer<Calls>>().await;
        reporter.set_serving::<FlightServiceServer<Calls>>().await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(lakerun_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let routes = Routes::new(RunServiceServer::new(calls.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(FlightServiceServer::new(calls.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(TableServiceServer::new(calls.clone()))
            .add_service(MaintenanceServiceServer::new(calls.clone()))
            .add_service(PipeServiceServer::new(calls.clone()))
            .add_service(health)
            .add_service(reflection().build_v1().map_err(Error::internal)?)
            .add_service(reflection().build_v1alpha().map_err(Error::internal)?);
        Ok(Self {
            calls,
            routes: routes.prepare(),
            access,
            health: reporter,
            connections: TaskTracker::new(),
            draining,
        })
    }

    /// Takes its share of the tables' policies and the pipes' sources from now on. A server for one command does not.
    pub fn work_in_background(&self) {
        self.calls.tasks.spawn(self.calls.sources.clone().run(self.draining.clone()));
        self.calls.tasks.spawn(self.calls.maintenance.clone().follow_policies(self.draining.clone()));
    }

    pub fn why_unready(&self) -> Option<&'static str> {
        match () {
            () if self.draining.is_cancelled() => Some("stopping"),
            () if !self.calls.runs.ledger_answers() => Some("the ledger does not answer, or is read-only"),
            () => None,
        }
    }

    /// Accepts connections until it is dropped.
    pub async fn listen(&self, listener: TcpListener) {
        let slots = Arc::new(Semaphore::new(self.calls.runs.limits().connections));
        while let Some((socket, slot)) = accept(&listener, &slots).await {
            let _ = socket.set_nodelay(true);
            let server = self.clone();
            tokio::spawn(async move {
                match &server.access.tls {
                    None => server.serve(socket).await,
                    Some(tls) => match timeout(HANDSHAKE_TIMEOUT, tls.accept(socket, &["h2"])).await {
                        Ok(Ok((stream, name))) => server.serve_as(stream, name).await,
                        Ok(Err(error)) => tracing::debug!(%error, "a TLS handshake failed"),
                        Err(_) => tracing::debug!("a TLS handshake took too long"),
                    },
                }
                drop(slot);
            });
        }
    }

    async fn route(
        self,
        mut request: http::Request<RequestBody>,
    ) -> Result<http::Response<tonic::body::Body>, Infallible> {
        if self.draining.is_cancelled() {
            return Ok(status(error!(Unavailable, "the server is stopping")).into_http());
        }
        if let Some((caller, connection)) = request.extensions_mut().get_mut::<(Caller, Connection)>()
            && let Err(error) = connection.catch_up(&self.calls.runs, caller).await
        {
            return Ok(status(error).into_http());
        }
        match request.uri().path().strip_prefix(FLIGHT) {
            Some("DoPut") => Ok(streaming::serve(&self.calls, "DoPut", request, put::put)),
            Some("DoGet") => Ok(streaming::serve(&self.calls, "DoGet", request, get::get)),
            Some("DoExchange") => Ok(streaming::serve(&self.calls, "DoExchange", request, exchange::exchange)),
            _ => match crate::request_limits::measured(request.map(tonic::body::Body::new), MAX_REQUEST_BYTES).await {
                Ok(request) => self.routes.oneshot(request).await,
                Err(error) => Ok(status(error).into_http()),
            },
        }
    }

    /// Serves one connection to its end.
    pub async fn serve(self, io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        self.serve_as(io, None).await;
    }

    async fn serve_as(self, io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, peer: Option<Certified>) {
        let _tracked = self.connections.token();
        let pool = &self.calls.runs.budget().windows;
        let window_bytes = (pool.free_bytes() / WINDOW_DIVISOR).clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES);
        let _reserved = pool.try_reserve(window_bytes);
        let limits = self.calls.runs.limits();
        let settings = http2::Settings { window_bytes, max_streams: limits.open_streams as u32 + 256 };
        let server = self.clone();
        let stack = ServiceBuilder::new()
            .layer_fn(|inner| Authenticate { access: self.access.clone(), inner })
            .service_fn(move |request| server.clone().route(request));
        let answer = move |mut request: http::Request<RequestBody>| {
            if let Some(peer) = &peer {
                request.extensions_mut().insert(peer.clone());
            }
            stack.clone().oneshot(request)
        };
        // Clients that connected together should not all come back together.
        let age = Duration::from_secs(limits.connection_age_seconds.into());
        let leave = self.draining.run_until_cancelled(sleep(age.mul_f64(rand::random_range(0.9..1.1))));
        let ended = http2::serve(io, settings, leave, answer).await;
        ended.unwrap_or_else(|error| tracing::debug!(%error, "a connection failed"));
    }

    /// Takes nothing new, lets calls finish until `grace` ends, and then fails the attempts that remain as retryable.
    pub async fn stop(&self, grace: impl Future<Output = ()>) {
        self.draining.cancel();
        self.health.set_service_status("", tonic_health::ServingStatus::NotServing).await;
        self.health.set_not_serving::<RunServiceServer<Calls>>().await;
        self.health.set_not_serving::<TableServiceServer<Calls>>().await;
        self.health.set_not_serving::<MaintenanceServiceServer<Calls>>().await;
        self.health.set_not_serving::<PipeServiceServer<Calls>>().await;
        self.health.set_not_serving::<FlightServiceServer<Calls>>().await;
        self.calls.tasks.close();
        self.connections.close();
        tokio::select! {
            () = self.calls.tasks.wait() => {}
            () = grace => {}
        }
        self.calls.stop.cancel();
        if timeout(CLEAN_UP, self.calls.tasks.wait()).await.is_err() {
            tracing::warn!("stopping with calls unfinished; another replica or the next start settles them");
        }
        let _ = timeout(LAST_REPLIES, self.connections.wait()).await;
    }
}
