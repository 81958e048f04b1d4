//! Passes tenants' reads of feeds to the gateway without axum's router, whose layers would be much of the
//! cost of an empty poll.
//!
//! This file takes the place of the layers that [`routes`](super::routes) adds. The guard has nothing to do
//! for a tenant's own credential, so only telemetry and CORS remain.

use std::{convert::Infallible, sync::Arc};

use axum::{
    http::{Request, request::Parts},
    response::Response,
};
use futures_util::{FutureExt, future::BoxFuture};
use scrollgate_control::Control;
use scrollgate_gateway::{DIRECT_ROUTE, Gateway, is_direct_read, read_directly};
use scrollgate_web::observe_without_span;
use tower::{Layer, ServiceExt, service_fn};
use tower_http::cors::CorsLayer;

use super::guard::has_portal_token;
use crate::telemetry::needs_request_spans;

/// Serves `GET /feed/{collection}` on the public listener.
pub struct DirectReads {
    gateway: Arc<Gateway>,
    control: Arc<Control>,
    cors: Option<CorsLayer>,
}

impl DirectReads {
    /// Returns `None` if every request needs a span, and so has to pass the router.
    pub fn new(
        gateway: &Arc<Gateway>,
        control: &Arc<Control>,
        cors: Option<CorsLayer>,
    ) -> Option<Self> {
        (!needs_request_spans()).then(|| Self {
            gateway: Arc::clone(gateway),
            control: Arc::clone(control),
            cors,
        })
    }

    pub fn accepts<B>(&self, request: &Request<B>) -> bool {
        is_direct_read(request) && !has_portal_token(request) && !self.control.awaits_import()
    }

    /// Responds to a request that [`Self::accepts`].
    pub fn serve(&self, request: Parts) -> BoxFuture<'static, Response> {
        let gateway = Arc::clone(&self.gateway);
        let Some(cors) = &self.cors else { return read(gateway, request) };
        let service = cors.layer(service_fn(move |request: Request<()>| {
            read(Arc::clone(&gateway), request.into_parts().0).map(Ok::<_, Infallible>)
        }));
        service.oneshot(Request::from_parts(request, ())).map(|Ok(response)| response).boxed()
    }
}

fn read(gateway: Arc<Gateway>, request: Parts) -> BoxFuture<'static, Response> {
    observe_without_span(DIRECT_ROUTE, request, |request| read_directly(gateway, request)).boxed()
}
