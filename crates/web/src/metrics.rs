use std::{sync::LazyLock, time::Instant};

use axum::{
    extract::{MatchedPath, Request},
    middleware::Next,
    response::Response,
};
use prometheus::{HistogramVec, register_histogram_vec};

static REQUESTS: LazyLock<HistogramVec> = LazyLock::new(|| {
    register_histogram_vec!(
        "scrollgate_http_request_seconds",
        "Time until a response's headers, by the route's pattern.",
        &["route", "status"],
        vec![0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0]
    )
    .expect("the name is unique")
});

/// Middleware. It labels by pattern and not by path, which would name tenants.
pub async fn measure(request: Request, next: Next) -> Response {
    let (route, started) = (request.extensions().get::<MatchedPath>().cloned(), Instant::now());
    let response = next.run(request).await;
    let (route, status) = (route.as_ref().map_or("none", MatchedPath::as_str), response.status());
    REQUESTS.with_label_values(&[route, status.as_str()]).observe(started.elapsed().as_secs_f64());
    response
}
