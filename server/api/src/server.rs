//! Connections. They are accepted here, not by tonic, so that each one's receive window comes out of the budget.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightServiceServer;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use lakerun_proto::v1::run_service_server::RunServiceServer;
use lakerun_runs::Runs;
use lakerun_tables::budget::{KIB, MIB};
use lakerun_tables::{Error, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::service::Routes;
use tower::ServiceExt;

use crate::calls::{Calls, SavedTables};

const DO_PUT: &str = "/arrow.flight.protocol.FlightService/DoPut";
const MAX_REQUEST_BYTES: usize = 16 * MIB;
/// A new connection gets this fraction of the free window pool, between these bounds. The least is HTTP/2's own.
const WINDOW_DIVISOR: usize = 16;
const WINDOW_BYTES: (usize, usize) = (64 * KIB, 8 * MIB);
/// Finds peers that vanished without a word. The wait is long because a busy Python client answers late.
const PING_EVERY: Duration = Duration::from_secs(60);
const PING_TIMEOUT: Duration = Duration::from_secs(240);

#[derive(Clone)]
pub struct Server {
    calls: Calls,
    routes: Routes,
    stop: CancellationToken,
}

impl Server {
    /// Starts the reaper too.
    pub async fn start(runs: Arc<Runs>, saved: SavedTables) -> Result<Self> {
        let (tasks, stop) = (TaskTracker::new(), CancellationToken::new());
        tasks.spawn(runs.clone().reap(stop.clone()));
        let calls = Calls { runs, saved: Arc::new(saved), tasks };

        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_serving::<RunServiceServer<Calls>>().await;
        reporter.set_serving::<FlightServiceServer<Calls>>().await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(lakerun_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let routes = Routes::new(RunServiceServer::new(calls.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(FlightServiceServer::new(calls.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(health)
            .add_service(reflection().build_v1().map_err(Error::internal)?)
            .add_service(reflection().build_v1alpha().map_err(Error::internal)?);
        Ok(Self { calls, routes: routes.prepare(), stop })
    }

    /// Accepts connections until it is dropped.
    pub async fn listen(&self, listener: TcpListener) {
        let slots = Arc::new(Semaphore::new(self.calls.runs.limits().connections.min(Semaphore::MAX_PERMITS)));
        while let Ok(slot) = slots.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((socket, _)) => {
                    let _ = socket.set_nodelay(true);
                    let connection = self.clone().serve(socket);
                    tokio::spawn(async move {
                        connection.await;
                        drop(slot);
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "a connection was not accepted");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// Serves one connection to its end.
    pub async fn serve(self, io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let pool = &self.calls.runs.budget().windows;
        let window = (pool.free_bytes() / WINDOW_DIVISOR).clamp(WINDOW_BYTES.0, WINDOW_BYTES.1);
        let _reserved = pool.try_reserve(window);
        let server = self.clone();
        let service = hyper::service::service_fn(move |request: http::Request<Incoming>| {
            let Self { calls, routes, stop } = server.clone();
            async move {
                match request.uri().path() {
                    DO_PUT => Ok::<_, Infallible>(crate::put::serve(&calls, request.into_body(), stop)),
                    _ => routes.oneshot(request).await,
                }
            }
        });
        let connection = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .initial_connection_window_size(window as u32)
            // A stream that is made to wait leaves room for the connection's other calls.
            .initial_stream_window_size((window / 2) as u32)
            .max_frame_size((window / 16).max(16 * KIB) as u32)
            .max_concurrent_streams(u32::try_from(self.calls.runs.limits().open_streams + 256).ok())
            .keep_alive_interval(PING_EVERY)
            .keep_alive_timeout(PING_TIMEOUT)
            .serve_connection(TokioIo::new(io), service);
        let mut connection = std::pin::pin!(connection);
        let ended = tokio::select! {
            ended = &mut connection => ended,
            () = self.stop.cancelled() => {
                connection.as_mut().graceful_shutdown();
                self.calls.tasks.track_future(connection).await
            }
        };
        ended.unwrap_or_else(|error| tracing::debug!(%error, "a connection failed"));
    }

    /// Fails the attempts in progress as retryable, and gives other calls `grace` to finish.
    pub async fn stop(&self, grace: Duration) {
        self.stop.cancel();
        self.calls.tasks.close();
        if tokio::time::timeout(grace, self.calls.tasks.wait()).await.is_err() {
            tracing::warn!("stopping with calls unfinished; the next start settles them");
        }
    }
}
