//! The HTTP port: probes and metrics.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use lakerun_api::{Server, accept};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const CONNECTIONS: usize = 256;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

fn answer(request: &Request<Incoming>, server: &Server, registry: &Registry) -> (StatusCode, String) {
    match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => (StatusCode::METHOD_NOT_ALLOWED, "".into()),
        "/healthz" => (StatusCode::OK, "ok\n".into()),
        "/readyz" => match server.why_unready() {
            Some(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
            None => (StatusCode::OK, "ok\n".into()),
        },
        "/metrics" => match TextEncoder::new().encode_to_string(&registry.gather()) {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        },
        _ => (StatusCode::NOT_FOUND, "the paths are /healthz, /readyz and /metrics\n".into()),
    }
}

pub async fn serve(listener: TcpListener, server: Server, registry: Registry) {
    let slots = Arc::new(Semaphore::new(CONNECTIONS));
    while let Some((socket, slot)) = accept(&listener, &slots).await {
        let (server, registry) = (server.clone(), registry.clone());
        let service = hyper::service::service_fn(move |request| {
            let (status, text) = answer(&request, &server, &registry);
            let mut response = Response::new(text);
            *response.status_mut() = status;
            response.headers_mut().insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static(TEXT_FORMAT));
            std::future::ready(Ok::<_, Infallible>(response))
        });
        tokio::spawn(async move {
            let mut http = hyper::server::conn::http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).keep_alive(false);
            let _ =
                tokio::time::timeout(CONNECTION_TIMEOUT, http.serve_connection(TokioIo::new(socket), service)).await;
            drop(slot);
        });
    }
}
