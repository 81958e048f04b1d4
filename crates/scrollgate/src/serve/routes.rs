//! Builds the routers of the public and the private listener from the node's roles.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    http::{
        HeaderName, Method,
        header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, LINK, RETRY_AFTER},
    },
};
use scrollgate_gateway::{console_routes, portal_page_routes, with_tenant_alias};
use scrollgate_protocol::tenant_header;
use scrollgate_web::{Caller, Code, PREFERENCE_APPLIED, Problem, middleware, observe};
use tower_http::cors::{AllowOrigin, CorsLayer};

use super::{
    Node, deployment,
    direct_reads::DirectReads,
    guard::Guard,
    import_gate::with_import_gate,
    openapi,
    operations::{node_routes, process_routes},
    startup::Startup,
};
use crate::config::{Config, Origin, Role};

/// One router for each listener.
pub struct Routes {
    pub public: Router,
    pub private: Router,
    /// Takes the reads of feeds before `public` sees them. It needs every layer that `public` has.
    pub direct_reads: Option<DirectReads>,
}

impl Routes {
    /// Returns the routers to use until the node has started. The private listener serves
    /// `/healthz`, `/metrics` and a gateway's [`deployment`] routes. A gateway also serves the files of the
    /// console and the portal. Every other route returns 503.
    pub fn while_starting(config: &Config, startup: &Arc<Startup>) -> Self {
        let mut private = Router::from(process_routes());
        let mut public = Router::new();
        if config.has_role(Role::Gateway) {
            private = private.merge(deployment::routes().with_state(Arc::clone(startup)));
            private = private.merge(console_routes());
            public = public.merge(portal_page_routes(&config.portal));
        }
        let private = private.route_layer(Guard::layer(startup));
        let startup = Arc::clone(startup);
        let private = with_fallbacks_and_telemetry(private, Caller::Provider)
            .fallback(async move || startup.problem());
        // The reason can name brokers and topics, so tenants do not get it.
        let public = public.fallback(async || Problem::retry_later("this node is starting"));
        Self { public: with_cors(&config.cors_origins, public), private, direct_reads: None }
    }

    /// Returns the routers for a node that has started.
    pub fn for_node(node: &Arc<Node>, startup: &Arc<Startup>, config: &Config) -> Self {
        let mut public = Router::from(openapi::routes());
        let mut private = Router::from(process_routes());
        if let Some(gateway) = &node.gateway {
            // `forwarding` sends a request for another shard's tenant to that shard, which receives
            // it on its `forwarded_routes`.
            public =
                public.merge(gateway.with_shard_forwarding(scrollgate_gateway::tenant_routes()));
            public = public.merge(portal_page_routes(&config.portal));
            private = private
                .merge(console_routes())
                .merge(gateway.with_shard_forwarding(scrollgate_gateway::admin_routes()))
                .merge(gateway.forwarded_routes())
                .merge(deployment::routes().with_state(Arc::clone(startup)));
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
        private = private.merge(node_routes().with_state(Arc::clone(node)));
        // This layer is what authenticates operators, so it must come after every route.
        let guard = Guard::layer(startup);
        let [public, private] = [public, private].map(|router| router.route_layer(guard.clone()));
        let public = with_import_gate(public, Caller::Tenant, &node.control);
        let private = with_import_gate(private, Caller::Provider, &node.control);
        let public = with_fallbacks_and_telemetry(public, Caller::Tenant);
        Self {
            public: with_cors(&config.cors_origins, public),
            private: with_tenant_alias(with_fallbacks_and_telemetry(private, Caller::Provider)),
            direct_reads: (node.gateway.as_ref()).and_then(|gateway| {
                DirectReads::new(gateway, &node.control, cors(&config.cors_origins))
            }),
        }
    }
}

/// Adds the 404 and 405 responses, and the middleware that records metrics and a trace span for
/// each request.
fn with_fallbacks_and_telemetry(router: Router, caller: Caller) -> Router {
    let no_route = "this listener has no such route; /feed is on a gateway's public listener, \
                    /admin on a gateway's private listener, and /ingest on a worker's \
                    private listener";
    router
        .fallback(async move || Code::NotFound.because(no_route))
        .method_not_allowed_fallback(async || {
            Code::MethodNotAllowed.because("`Allow` lists this route's methods")
        })
        .layer(middleware(move |request, next| observe(caller, request, next)))
}

fn with_cors(origins: &[Origin], router: Router) -> Router {
    match cors(origins) {
        Some(cors) => router.layer(cors),
        None => router,
    }
}

/// Returns the layer that lets web pages from `origins` call the routes. Cross-origin cookies are not
/// allowed, because no route reads a cookie.
fn cors(origins: &[Origin]) -> Option<CorsLayer> {
    if origins.is_empty() {
        return None;
    }
    let origins = match origins.iter().any(|origin| origin.0 == "*") {
        true => AllowOrigin::any(),
        false => AllowOrigin::list(origins.iter().filter_map(|origin| origin.0.parse().ok())),
    };
    let [prefer, last_event_id, tenant] =
        ["prefer", "last-event-id", tenant_header::NAME].map(HeaderName::from_static);
    let cors = CorsLayer::new()
        .allow_origin(origins)
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers([AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, prefer, last_event_id, tenant])
        .expose_headers([LINK, PREFERENCE_APPLIED, RETRY_AFTER])
        .max_age(Duration::from_hours(1));
    Some(cors)
}
