//! The HTTP port: probes, metrics, the console, posted rows and the Iceberg REST catalog.

mod connection;
mod console;
mod guard;
mod iceberg;
mod measure;
mod rows;

use std::sync::Arc;

use axum::Router;
use axum::response::Response;
use axum::routing::{get, post};
use http::StatusCode;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use self::console::page;
use crate::server::{Server, accept};

/// What Prometheus expects.
const TEXT: &str = "text/plain; version=0.0.4";

#[derive(Clone)]
pub struct Web {
    pub server: Server,
    /// In Prometheus's text format, or why there are none.
    pub metrics: Arc<dyn Fn() -> Result<String, String> + Send + Sync>,
    pub allow_unauthenticated: bool,
}

impl Web {
    fn readiness(&self) -> Response {
        match self.server.why_unready() {
            Some(why) => page(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n")),
            None => page(StatusCode::OK, TEXT, "ok\n"),
        }
    }

    fn scrape(&self) -> Response {
        match (self.metrics)() {
            Ok(text) => page(StatusCode::OK, TEXT, text),
            Err(error) => page(StatusCode::INTERNAL_SERVER_ERROR, TEXT, format!("{error}\n")),
        }
    }

    fn router(&self) -> Router {
        let probe = |answer: fn(&Self) -> Response| {
            let web = self.clone();
            get(move || std::future::ready(answer(&web)))
        };
        Router::new()
            .route("/healthz", probe(|_| page(StatusCode::OK, TEXT, "ok\n")))
            .route("/readyz", probe(Self::readiness))
            .route("/metrics", probe(Self::scrape))
            .route("/api/tables/{name}/rows", post(rows::answer))
            .fallback(console::answer)
            .with_state(self.server.clone())
            .nest_service("/iceberg", iceberg::router(self.server.clone()))
            .layer(axum::middleware::from_fn(measure::measured))
    }

    /// Probes are answered until the process ends.
    pub async fn listen(self, listener: TcpListener) {
        let router = self.router();
        let slots = Arc::new(Semaphore::new(self.server.calls.runs.limits().connections));
        while let Some((socket, slot)) = accept(&listener, &slots).await {
            let served = connection::serve(self.server.clone(), router.clone(), socket, self.allow_unauthenticated);
            tokio::spawn(async move { drop((served.await, slot)) });
        }
    }
}
