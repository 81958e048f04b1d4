//! Turns an async function into a layer, for the middleware that every request passes.
//!
//! axum clones a route for each request, and again at each of its layers. With `axum::middleware::from_fn`,
//! each clone allocates a copy of all inner layers, which is a large part of the cost of a small request.
//! These layers share their inner route instead.

use std::{convert::Infallible, sync::Arc};

use axum::{extract::Request, response::Response, routing::Route};
use futures_util::FutureExt;
use tower::{Layer, Service, layer::layer_fn, service_fn};

/// The inner layers of a route, and its handler.
pub struct Next(Route);

impl Next {
    pub fn run(mut self, request: Request) -> impl Future<Output = Response> + Send {
        // A route is always ready, so it needs no call of `poll_ready`.
        self.0.call(request).map(|Ok(response)| response)
    }
}

/// What `Router::layer` requires of a layer's service.
pub trait RouteService:
    Service<Request, Response = Response, Error = Infallible, Future: Send + 'static>
    + Clone
    + Send
    + Sync
    + 'static
{
}

impl<S> RouteService for S where
    S: Service<Request, Response = Response, Error = Infallible, Future: Send + 'static>
        + Clone
        + Send
        + Sync
        + 'static
{
}

/// Returns a layer that passes each request to `function`.
pub fn middleware<F, Fut>(
    function: F,
) -> impl Layer<Route, Service: RouteService> + Clone + Send + Sync + 'static
where
    F: Fn(Request, Next) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Response> + Send + 'static,
{
    layer_fn(move |inner: Route| {
        let shared = Arc::new((function.clone(), inner));
        service_fn(move |request: Request| {
            let (function, inner) = &*shared;
            function(request, Next(inner.clone())).map(Ok::<_, Infallible>)
        })
    })
}
