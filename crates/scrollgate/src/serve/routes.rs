//! What each listener serves.

use std::sync::{Arc, LazyLock, OnceLock};

use axum::{
    Router,
    extract::{Request, State},
    http::header::CONTENT_TYPE,
    middleware::from_fn,
    response::{IntoResponse, Response},
    routing::get,
};
use scrollgate_web::{Code, NoParameters, Problem, ProblemBody, Query};
use tower::ServiceExt;
use utoipa::openapi::{
    Info, OpenApi, Paths,
    security::{Http, HttpAuthScheme, SecurityScheme},
};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::Node;

pub struct Routes {
    public: Router,
    private: Router,
}

/// The public and the private router. They answer at once, and use `routes` when it is set.
pub fn once_started(routes: &Arc<OnceLock<Routes>>) -> (Router, Router) {
    let side = |choose: fn(&Routes) -> &Router| {
        let routes = Arc::clone(routes);
        Router::new().fallback(async move |request: Request| match routes.get() {
            Some(routes) => choose(routes).clone().oneshot(request).await.into_response(),
            None => Problem::retry_later("this node is starting").into_response(),
        })
    };
    let process = complete(process_routes().into());
    (side(|routes| &routes.public), process.reset_fallback().merge(side(|routes| &routes.private)))
}

impl Routes {
    pub fn of(node: Node) -> Self {
        let (mut public, mut private) =
            (Router::new().route("/openapi.json", get(openapi)), Router::new());
        if let Some(gateway) = &node.gateway {
            public =
                public.merge(scrollgate_gateway::feed_routes().with_state(Arc::clone(gateway)));
            private =
                private.merge(scrollgate_gateway::admin_routes().with_state(Arc::clone(gateway)));
        }
        if let Some(ingest) = &node.ingest {
            private =
                private.merge(scrollgate_ingest::routes().with_state(Arc::clone(&ingest.intake)));
        }
        private = private.merge(node_routes().with_state(Arc::new(node)));
        Self { public: complete(public), private: complete(private) }
    }
}

fn complete(router: Router) -> Router {
    let no_route = "this listener has no such route; /feed is on a gateway's public one, \
                    /admin on its private one, and /ingest on an ingest worker's private one";
    router
        .fallback(async move || Code::NotFound.because(no_route))
        .method_not_allowed_fallback(async || {
            Code::MethodNotAllowed.because("`Allow` lists this route's methods")
        })
        .layer(from_fn(scrollgate_web::measure))
}

fn process_routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(healthz)).routes(routes!(metrics))
}

fn node_routes() -> OpenApiRouter<Arc<Node>> {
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

async fn openapi(_: Query<NoParameters>) -> Response {
    static DOCUMENT: LazyLock<OpenApi> = LazyLock::new(describe);
    axum::Json(&*DOCUMENT).into_response()
}

fn describe() -> OpenApi {
    let mut info = Info::new("scrollgate", env!("CARGO_PKG_VERSION"));
    info.description = Some(
        "Routes tagged `feed` are on the public listener, and all others on the private one."
            .into(),
    );
    let mut document = OpenApi::new(info, Paths::new());
    document.merge(scrollgate_gateway::feed_routes().into_openapi());
    document.merge(scrollgate_ingest::routes().into_openapi());
    document.merge(scrollgate_gateway::admin_routes().into_openapi());
    document.merge(process_routes().into_openapi());
    document.merge(node_routes().into_openapi());
    for name in ["key", "ingest_token", "admin_token"] {
        let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        document.components.get_or_insert_default().add_security_scheme(name, bearer);
    }
    document
}
