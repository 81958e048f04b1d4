//! Serves `GET /feed/{collection}` without axum's router.
//!
//! Polls are most of a gateway's requests, and matching the route and calling its boxed layers would cost
//! an empty poll more than its handler does. This module calls the same handler and the same layers
//! directly, so the response does not depend on which way a request takes.

use std::{convert::Infallible, future::ready, sync::Arc};

use axum::{
    extract::FromRequestParts,
    http::{Method, Request, request::Parts},
    response::{IntoResponse, Response},
};
use scrollgate_web::{ForShard, Problem, Query};
use tower::{Layer, ServiceExt, service_fn};

use super::{authenticate_and_serve, no_store};
use crate::{Gateway, access::vary_by_tenant, forwarding::forward_if_marked, memory::compression};

/// The pattern of the route that [`read_directly`] serves.
pub const DIRECT_ROUTE: &str = "/feed/{collection}";
const PATH_PREFIX: &str = "/feed/";

/// Returns whether [`read_directly`] can serve the request. A path that needs decoding is left to the router.
pub fn is_direct_read<B>(request: &Request<B>) -> bool {
    let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
    let name = request.uri().path().strip_prefix(PATH_PREFIX).unwrap_or_default();
    request.method() == Method::GET && !name.is_empty() && name.bytes().all(is_plain)
}

/// Responds to a request for which [`is_direct_read`] holds.
pub async fn read_directly(gateway: Arc<Gateway>, mut request: Parts) -> Response {
    let response = read(Arc::clone(&gateway), &mut request).await.into_response();
    if response.extensions().get::<ForShard>().is_some() {
        let forward = forward_if_marked(&gateway, &request.uri, &request.headers, response);
        return Box::pin(forward).await.into_response();
    }
    // These layers only change a response, so they can be applied after the handler has run.
    let mut response = Some(response);
    let handler = service_fn(move |_: Request<()>| {
        ready(Ok::<_, Infallible>(response.take().expect("the service is called once")))
    });
    let service = (vary_by_tenant(), no_store(), compression::layer()).layer(handler);
    let Ok(response) = service.oneshot(Request::from_parts(request, ())).await;
    compression::finish(response).await.into_response()
}

async fn read(gateway: Arc<Gateway>, request: &mut Parts) -> Result<Response, Problem> {
    let Query(parameters) = Query::from_request_parts(request, &()).await?;
    let name = &request.uri.path()[PATH_PREFIX.len()..];
    authenticate_and_serve(gateway, name, parameters, &request.headers).await
}
