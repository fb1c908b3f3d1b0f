//! One connection to the HTTP port. Probes come without TLS, and tokens must not, so the port speaks both.

use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use super::guard::Route;
use crate::access::Certified;
use crate::server::Server;

const STREAMS: u32 = 32;
/// For the first byte, and then for the TLS handshake.
const OPENING_TIMEOUT: Duration = Duration::from_secs(5);
/// For the head of a request, from the end of the one before. It is longer than proxies keep an idle connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How long the requests in progress get, once a connection is to end.
const LAST_REQUESTS: Duration = Duration::from_secs(300);
/// The first byte of a TLS handshake, and of no HTTP request.
const HANDSHAKE: u8 = 0x16;

pub(super) async fn serve(server: Server, router: Router, socket: TcpStream, is_open: bool) -> Option<()> {
    let _ = socket.set_nodelay(true);
    let is_local = socket.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback());
    let route = Route { is_encrypted: false, is_local, is_open };
    let mut first = [0];
    timeout(OPENING_TIMEOUT, socket.peek(&mut first)).await.ok()?.ok()?;
    let Some(tls) = server.access.tls.as_ref().filter(|_| first == [HANDSHAKE]) else {
        return speak(&server, router, socket, route, None).await;
    };
    let (stream, peer) = timeout(OPENING_TIMEOUT, tls.accept(socket, &["h2", "http/1.1"])).await.ok()?.ok()?;
    speak(&server, router, stream, Route { is_encrypted: true, ..route }, peer).await
}

async fn speak(
    server: &Server,
    router: Router,
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    route: Route,
    peer: Option<Certified>,
) -> Option<()> {
    let _tracked = server.connections.token();
    let has_asked = Notify::new();
    let service = hyper::service::service_fn(|mut request: http::Request<Incoming>| {
        has_asked.notify_one();
        request.extensions_mut().insert(route);
        if let Some(peer) = &peer {
            request.extensions_mut().insert(peer.clone());
        }
        router.clone().oneshot(request)
    });
    let draining = &server.calls.draining;
    let is_stopping = draining.is_cancelled();
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .keep_alive(!is_stopping);
    http.http2().max_concurrent_streams(STREAMS);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(io), service));
    let age = Duration::from_secs(server.calls.runs.limits().connection_age_seconds.into());
    tokio::select! {
        ended = &mut connection => return ended.ok(),
        () = draining.cancelled(), if !is_stopping => {}
        () = sleep(age.mul_f64(rand::random_range(0.9..1.1))) => {}
    }
    // hyper drops a connection that is shut down before it has read a request. Its client would not ask again.
    tokio::select! {
        ended = &mut connection => return ended.ok(),
        _ = timeout(HEAD_TIMEOUT, has_asked.notified()) => {}
    }
    connection.as_mut().graceful_shutdown();
    timeout(LAST_REQUESTS, connection).await.ok()?.ok()
}
