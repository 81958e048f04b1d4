//! The routes for operators: `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;

use axum::{
    extract::State,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use scrollgate_web::{Code, NoParameters, Problem, ProblemBody, Query};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::Node;

/// Returns the routes that work before the node has started.
pub fn process_routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(healthz)).routes(routes!(metrics))
}

/// Returns the routes that need a started node.
pub fn node_routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new().routes(routes!(readyz))
}

/// Check that the process is alive
#[utoipa::path(get, path = "/healthz", tag = "operations", responses((status = 200, body = String, description = "The process is alive.")))]
async fn healthz(_: Query<NoParameters>) -> &'static str {
    "ok\n"
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ReadinessParameters {
    /// With `true`, a node counts as ready while `--await-import` makes it wait, so that a load balancer
    /// passes the import on to it.
    ignore_import: Option<bool>,
}

/// Check that this node is ready for requests
#[utoipa::path(
    get, path = "/readyz", tag = "operations",
    params(ReadinessParameters),
    responses(
        (status = 200, body = String, description = "The node is ready."),
        (status = 503, body = ProblemBody, content_type = "application/problem+json", description = "The node is not ready. `detail` gives the reason."),
    ),
)]
async fn readyz(
    State(node): State<Arc<Node>>,
    Query(ReadinessParameters { ignore_import }): Query<ReadinessParameters>,
) -> Result<&'static str, Problem> {
    let readiness = if ignore_import == Some(true) {
        node.check_ready_for_import()
    } else {
        node.check_ready()
    };
    readiness.map(|()| "ok\n").map_err(|reason| Code::Unavailable.because(reason))
}

/// Get the Prometheus metrics
#[utoipa::path(get, path = "/metrics", tag = "operations", responses((status = 200, body = String, description = "The metrics, in the Prometheus text format.")))]
async fn metrics(_: Query<NoParameters>) -> Result<Response, Problem> {
    let text = prometheus::TextEncoder::new().encode_to_string(&prometheus::gather());
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text.map_err(Problem::retry_later)?)
        .into_response())
}
