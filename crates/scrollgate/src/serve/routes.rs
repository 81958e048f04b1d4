//! What each listener serves.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{
        HeaderName, Method,
        header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, LINK, RETRY_AFTER},
    },
    middleware::from_fn_with_state,
    response::{IntoResponse, Response},
};
use scrollgate_web::{Caller, Code, NoParameters, PREFERENCE_APPLIED, Problem, ProblemBody, Query};
use tower_http::cors::{AllowOrigin, CorsLayer};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{Node, openapi};
use crate::config::Origin;

pub struct Routes {
    pub public: Router,
    pub private: Router,
}

/// Cookies are not allowed, and no route reads one.
fn allow(origins: &[Origin], router: Router) -> Router {
    if origins.is_empty() {
        return router;
    }
    let origins = match origins.iter().any(|origin| origin.0 == "*") {
        true => AllowOrigin::any(),
        false => AllowOrigin::list(origins.iter().filter_map(|origin| origin.0.parse().ok())),
    };
    let [prefer, last_event_id] = ["prefer", "last-event-id"].map(HeaderName::from_static);
    let cors = CorsLayer::new()
        .allow_origin(origins)
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers([AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, prefer, last_event_id])
        .expose_headers([LINK, PREFERENCE_APPLIED, RETRY_AFTER])
        .max_age(Duration::from_hours(1));
    router.layer(cors)
}

impl Routes {
    pub fn while_starting(origins: &[Origin]) -> Self {
        let starting =
            Router::new().fallback(async || Problem::retry_later("this node is starting"));
        let process = complete(process_routes().into(), Caller::Provider).reset_fallback();
        Self { public: allow(origins, starting.clone()), private: process.merge(starting) }
    }

    pub fn of(node: Node, origins: &[Origin]) -> Self {
        let (mut public, mut private) =
            (Router::from(openapi::routes()), Router::from(process_routes()));
        if let Some(gateway) = &node.gateway {
            public = public.merge(gateway.forwarding(scrollgate_gateway::tenant_routes()));
            private = private
                .merge(gateway.forwarding(scrollgate_gateway::admin_routes()))
                .merge(gateway.forwarded_routes());
            private = private
                .merge(scrollgate_ingest::admin_routes().with_state(Arc::clone(&node.intake)));
            private = private
                .merge(scrollgate_sources::admin_routes().with_state(Arc::clone(&node.statuses)));
        }
        if let Some((_, webhooks)) = &node.ingest {
            public = public.merge(scrollgate_sources::routes().with_state(Arc::clone(webhooks)));
            private =
                private.merge(scrollgate_ingest::routes().with_state(Arc::clone(&node.intake)));
        }
        private = private.merge(node_routes().with_state(Arc::new(node)));
        Self {
            public: allow(origins, complete(public, Caller::Tenant)),
            private: complete(private, Caller::Provider),
        }
    }
}

fn complete(router: Router, caller: Caller) -> Router {
    let no_route = "this listener has no such route; /feed is on a gateway's public one, \
                    /admin on its private one, and /ingest on an ingest worker's private one";
    router
        .fallback(async move || Code::NotFound.because(no_route))
        .method_not_allowed_fallback(async || {
            Code::MethodNotAllowed.because("`Allow` lists this route's methods")
        })
        .layer(from_fn_with_state(caller, scrollgate_web::observe))
}

pub fn process_routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(healthz)).routes(routes!(metrics))
}

pub fn node_routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new().routes(routes!(readyz))
}

/// Whether the process is alive
#[utoipa::path(get, path = "/healthz", tag = "operations", responses((status = 200, description = "It is.")))]
async fn healthz(_: Query<NoParameters>) -> &'static str {
    "ok\n"
}

/// Whether this node can do its roles' work
#[utoipa::path(
    get, path = "/readyz", tag = "operations",
    responses(
        (status = 200, description = "It can."),
        (status = 503, body = ProblemBody, content_type = "application/problem+json", description = "Why it cannot."),
    ),
)]
async fn readyz(
    State(node): State<Arc<Node>>,
    _: Query<NoParameters>,
) -> Result<&'static str, Problem> {
    node.readiness().map(|()| "ok\n").map_err(|reason| Code::Unavailable.because(reason))
}

/// Prometheus metrics
#[utoipa::path(get, path = "/metrics", tag = "operations", responses((status = 200, description = "In the text format.")))]
async fn metrics(_: Query<NoParameters>) -> Result<Response, Problem> {
    let text = prometheus::TextEncoder::new().encode_to_string(&prometheus::gather());
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text.map_err(Problem::retry_later)?)
        .into_response())
}
