//! The middleware that forwards a request to the shard that holds its tenant, and the middleware
//! that receives the request there.
//!
//! The tenant is often known only after authentication, so the local handler always runs first. If
//! another shard holds the tenant, the handler returns a response marked with [`ForShard`], and
//! [`forward`] replaces it with that shard's response.

use std::sync::Arc;

use axum::{
    Extension, Router,
    body::Bytes,
    extract::{Request, State},
    http::{
        self, HeaderMap, Uri,
        header::{CONNECTION, TRANSFER_ENCODING},
    },
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
use futures_util::stream;
use scrollgate_runtime::{BoxError, TenantPermit};
use scrollgate_web::{ForShard, Problem};
use tokio_util::sync::CancellationToken;

use crate::{
    Gateway, admin, consumers, feed,
    memory::one_chunk_at_a_time,
    metrics::METRICS,
    shards::{
        FORWARDED_PATH_PREFIX, READ_BUFFER_BYTES, RequestOrigin, SHARD_HEADER, ShardBody,
        request_target,
    },
};

/// The number of read buffers that a relayed response can hold: the chunk that is being sent, the next
/// chunk, and the buffer into which the connection reads.
const BUFFERS_PER_RESPONSE: usize = 3;

/// A response extension which says that another shard has produced the response.
#[derive(Clone)]
pub struct Relayed;

/// A response extension with the body of a `POST` request that is to be forwarded. The handler supplies it,
/// because it has already consumed the request.
#[derive(Clone)]
pub struct ForwardedBody(pub Bytes);

impl Gateway {
    /// Attaches the gateway to `routes` as their state. In a sharded deployment, it also adds the
    /// middleware that forwards requests for other shards' tenants.
    pub fn with_shard_forwarding(self: &Arc<Self>, routes: impl Into<Router<Arc<Self>>>) -> Router {
        let routes = routes.into().with_state(Arc::clone(self));
        if self.shards.settings.urls.is_empty() {
            routes
        } else {
            routes.route_layer(from_fn_with_state(Arc::clone(self), forward))
        }
    }

    /// Returns the routes under `/forwarded`, which other shards call on the private listener. The
    /// router is empty in a deployment without sharding.
    pub fn forwarded_routes(self: &Arc<Self>) -> Router {
        let routes = feed::routes().merge(consumers::portal_routes()).merge(admin::routes());
        let routes = Router::from(routes).merge(admin::shard_routes());
        let routes = routes
            .with_state(Arc::clone(self))
            .route_layer(from_fn_with_state(Arc::clone(self), receive));
        if self.shards.settings.urls.is_empty() {
            Router::new()
        } else {
            Router::new().nest(FORWARDED_PATH_PREFIX, routes)
        }
    }
}

/// Accepts a request from another shard if it is a `GET`, a consumer's report or an export, and if the
/// sender agrees with this gateway about its shard number and the number of shards.
async fn receive(
    State(gateway): State<Arc<Gateway>>,
    mut request: Request,
    next: Next,
) -> Response {
    let shards = &gateway.shards.settings;
    let own = format!("{} of {}", shards.own, shards.count());
    let path = request.uri().path();
    let is_report = path.starts_with("/feed/") && path.ends_with("/report");
    if request.headers().get(SHARD_HEADER).is_none_or(|expected| *expected != *own)
        || !(request.method() == "GET" || is_report || path == "/admin/backup")
    {
        return Problem::retry_later(format_args!("this is shard {own}")).into_response();
    }
    request.extensions_mut().insert(RequestOrigin::OtherShard);
    ([(SHARD_HEADER, own)], next.run(request).await).into_response()
}

/// Runs the local handler, and forwards the request if the handler asks for that.
async fn forward(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let uri = request.uri().clone();
    let headers = request.headers().clone();
    forward_if_marked(&gateway, &uri, &headers, next.run(request).await).await
}

/// Replaces a `response` that is marked with [`ForShard`] with that shard's response to the request.
pub async fn forward_if_marked(
    gateway: &Gateway,
    uri: &Uri,
    headers: &HeaderMap,
    mut response: Response,
) -> Result<Response, Problem> {
    let Some(ForShard { shard, tenant }) = response.extensions_mut().remove() else {
        return Ok(response);
    };
    METRICS.forwarded_requests.inc();
    let draining = gateway.draining.clone();
    let body = response.extensions_mut().remove().map(|ForwardedBody(body)| body);
    let call = gateway.shards.send(shard, request_target(uri), headers, body);
    let upstream = draining.run_until_cancelled(call).await;
    let upstream =
        upstream.ok_or_else(|| Problem::retry_later("this gateway is shutting down"))??;
    let permit = gateway.quotas.memory.acquire(&tenant, bytes_to_reserve(&upstream)).await?;
    Ok(relay(upstream, permit, draining))
}

/// Returns how much of its tenant's memory limit a relayed response takes.
fn bytes_to_reserve(upstream: &http::Response<ShardBody>) -> usize {
    let body = upstream.body();
    // A stream is idle for most of its life, so a reservation would only limit the number of streams,
    // which has a quota of its own. Buffers of the usual size count as part of its connection.
    if upstream.headers().contains_key(feed::NO_BUFFERING)
        && body.read_buffer_bytes == READ_BUFFER_BYTES
    {
        return 0;
    }
    let buffer_bytes = BUFFERS_PER_RESPONSE * body.read_buffer_bytes;
    body.remaining().map_or(buffer_bytes, |bytes| buffer_bytes.min(bytes as usize))
}

/// Converts another shard's response into the response for the client.
///
/// A stream may end only between lines. At such a point, it ends normally if this gateway is
/// shutting down or the other shard fails. Any other failure aborts the response, so that the
/// client cannot mistake it for a complete one.
fn relay(
    upstream: http::Response<ShardBody>,
    permit: Option<TenantPermit>,
    draining: CancellationToken,
) -> Response {
    let (http::response::Parts { status, mut headers, .. }, upstream) = upstream.into_parts();
    for name in [CONNECTION, TRANSFER_ENCODING, SHARD_HEADER] {
        headers.remove(name);
    }
    let is_stream = headers.contains_key(feed::NO_BUFFERING);
    let is_between_lines = true;
    // The next chunk is read only after the client has taken the previous one. A slow client
    // therefore slows the other shard down, instead of filling this gateway's memory.
    let chunks = stream::try_unfold(
        (upstream, is_between_lines),
        move |(mut upstream, is_between_lines)| {
            let draining = draining.clone();
            async move {
                let may_end = is_stream && is_between_lines;
                let chunk: Option<Bytes> = tokio::select! {
                    biased;
                    () = draining.cancelled(), if may_end => None,
                    chunk = upstream.chunk() => match chunk {
                        Err(_) if may_end => None,
                        chunk => chunk?,
                    },
                };
                Ok::<_, BoxError>(chunk.map(|chunk| {
                    let is_between_lines = chunk.ends_with(b"\n");
                    (chunk, (upstream, is_between_lines))
                }))
            }
        },
    );
    (status, headers, Extension(Relayed), one_chunk_at_a_time(chunks, permit)).into_response()
}
