//! Counts and times the HTTP port's requests. Every label has a fixed set of values.

use std::sync::LazyLock;
use std::time::Instant;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use opentelemetry::KeyValue;
use opentelemetry::metrics::Histogram;

const SECONDS: [f64; 9] = [0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0];

static DURATION: LazyLock<Histogram<f64>> = LazyLock::new(|| {
    let meter = opentelemetry::global::meter("lakerun");
    let histogram = meter.f64_histogram("lakerun.http.request.duration");
    histogram
        .with_description("Requests to the HTTP port, apart from probes")
        .with_unit("s")
        .with_boundaries(SECONDS.into())
        .build()
});

pub(super) async fn measured(request: Request, next: Next) -> Response {
    let first_step = request.uri().path().split('/').nth(1);
    let area = ["iceberg", "console", "api"].into_iter().find(|area| first_step == Some(area));
    let began = Instant::now();
    let response = next.run(request).await;
    if let Some(area) = area {
        let labels = [KeyValue::new("area", area), KeyValue::new("status", i64::from(response.status().as_u16()))];
        DURATION.record(began.elapsed().as_secs_f64(), &labels);
    }
    response
}
