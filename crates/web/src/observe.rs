//! Middleware that assigns each request an id, runs it in a tracing span, and records its latency.
//!
//! The span and the metric contain the route's pattern instead of the URL, because a URL can
//! contain a tenant's name or a token.

use std::{array, sync::LazyLock, time::Instant};

use axum::{
    extract::{MatchedPath, Request},
    http::{HeaderMap, HeaderName, HeaderValue, Method, request::Parts},
    response::Response,
};
use prometheus::{HistogramVec, register_histogram_vec};
use scrollgate_runtime::trace;
use tracing::{Instrument, Span, field::Empty};

use crate::Next;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// A client's request id that is longer than this is replaced with a random one.
const MAX_REQUEST_ID_BYTES: usize = 128;
/// Health checks and metric scrapes arrive every few seconds, and would only clutter the traces.
const UNTRACED_ROUTES: [&str; 3] = ["/healthz", "/readyz", "/metrics"];

static REQUEST_SECONDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    register_histogram_vec!(
        "scrollgate_http_request_seconds",
        "Time from receiving a request until its response headers are ready, by route pattern.",
        &["route", "status"],
        vec![0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0]
    )
    .expect("the name is unique")
});

/// Who sends requests to a listener. Only the provider's trace context is honoured, so that a
/// tenant cannot control what is traced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    Tenant,
    Provider,
}

tokio::task_local! {
    /// The id and the route of the request that [`observe_without_span`] is running.
    static UNTRACED_REQUEST: (HeaderValue, &'static str);
}

/// The middleware function. It returns the request's id in the `x-request-id` response header.
pub async fn observe(caller: Caller, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let started = Instant::now();
    let route = route.as_ref().map_or("none", MatchedPath::as_str);
    let id = request_id(request.headers());
    let span = match UNTRACED_ROUTES.contains(&route) {
        true => Span::none(),
        false => request_span(&id, request.method(), route),
    };
    let span = match request.headers().get(trace::HEADER).map(HeaderValue::to_str) {
        Some(Ok(parent)) if caller == Caller::Provider => trace::with_parent(span, parent),
        _ => span,
    };
    let mut response = next.run(request).instrument(span.clone()).await;

    let seconds = record(&mut response, id, route, started);
    span.record("http.response.status_code", i64::from(response.status().as_u16()));
    if !span.is_none() {
        span.in_scope(|| tracing::debug!(target: "scrollgate::requests", seconds, "answered"));
    }
    response
}

/// Does the same as [`observe`] for a `GET` request that is neither traced nor logged.
///
/// A span would cost an empty poll more than reading the view does. So it is created only if the handler
/// logs something, which the handler must do through [`in_request_span`].
pub async fn observe_without_span<F: Future<Output = Response>>(
    route: &'static str,
    request: Parts,
    handler: impl FnOnce(Parts) -> F,
) -> Response {
    let started = Instant::now();
    let id = request_id(&request.headers);
    let mut response = UNTRACED_REQUEST.scope((id.clone(), route), handler(request)).await;
    record(&mut response, id, route, started);
    response
}

/// Runs `log` so that its lines carry the request's id, also within [`observe_without_span`].
pub fn in_request_span(log: impl FnOnce()) {
    let span = UNTRACED_REQUEST.try_with(|(id, route)| request_span(id, &Method::GET, route));
    span.unwrap_or_else(|_| Span::none()).in_scope(log);
}

/// Returns the id that the client has sent, or a random one.
fn request_id(headers: &HeaderMap) -> HeaderValue {
    let is_usable =
        |id: &&HeaderValue| (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()) && id.to_str().is_ok();
    headers.get(REQUEST_ID).filter(is_usable).cloned().unwrap_or_else(|| {
        let random = rand::random::<u64>();
        let digits: [u8; 16] =
            array::from_fn(|index| b"0123456789abcdef"[(random >> (4 * index)) as usize & 15]);
        HeaderValue::from_bytes(&digits).expect("hexadecimal digits are valid in a header")
    })
}

fn request_span(id: &HeaderValue, method: &Method, route: &str) -> Span {
    tracing::info_span!(
        "request",
        request_id = id.to_str().unwrap_or_default(),
        http.request.method = method.as_str(),
        http.route = route,
        http.response.status_code = Empty,
    )
}

/// Adds the id to the response, and records the request's latency. Returns the latency in seconds.
fn record(response: &mut Response, id: HeaderValue, route: &str, started: Instant) -> f64 {
    let seconds = started.elapsed().as_secs_f64();
    REQUEST_SECONDS.with_label_values(&[route, response.status().as_str()]).observe(seconds);
    response.headers_mut().insert(REQUEST_ID, id);
    seconds
}
