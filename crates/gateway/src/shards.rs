//! Shards: which lanes this gateway holds, and the HTTP client for calling the other shards.
//!
//! A call to another shard goes to the same path under `/forwarded` on that shard's private
//! listener. It carries the original request's credential, which the receiver checks again. The
//! receiver never forwards such a request further, so requests cannot loop. The middleware on both
//! sides is in [`crate::forwarding`].

use std::time::Duration;

use axum::{
    body::{Body, BodyDataStream, Bytes, HttpBody},
    extract::FromRequestParts,
    http::{HeaderMap, HeaderName, Request, Response, Uri, header::LINK, request::Parts},
};
use futures_util::{StreamExt, future::join_all};
use hyper_tls::HttpsConnector;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use scrollgate_log::Lane;
use scrollgate_protocol::{Tenant, limits::KIB, tenant_header};
use scrollgate_runtime::{BoxError, root_cause};
use scrollgate_web::{Code, Prefer, Problem};
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use url::Url;

use crate::{Gateway, metrics::METRICS};

/// The path under which a gateway serves requests from other shards.
pub const FORWARDED_PATH_PREFIX: &str = "/forwarded";
/// Names the shard for which a request is meant, such as `1 of 4`. The receiver refuses a request
/// that does not match its own configuration, and otherwise repeats the header in its response.
pub const SHARD_HEADER: HeaderName = HeaderName::from_static("scrollgate-shard");
/// The request headers that are copied to a forwarded request.
const FORWARDED_HEADERS: [&str; 7] = [
    "accept",
    "accept-encoding",
    "authorization",
    "last-event-id",
    "prefer",
    tenant_header::NAME,
    "x-request-id",
];
/// How long to wait for another shard's response headers, in addition to a long poll's own wait.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(12);
/// How long to wait for another shard's part of a status report.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
/// How long another shard may pause within a response body. It must exceed the interval between a
/// stream's heartbeats (15 s).
const READ_TIMEOUT: Duration = Duration::from_secs(75);
/// How long an unused connection is kept. It is shorter than the other shard's idle timeout (75 s).
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// The size of a connection's read buffer. It is small, so that a response whose client has stopped
/// reading stays on the other shard. This is why the client is hyper's: reqwest's buffers always grow
/// to 400 KiB.
pub const READ_BUFFER_BYTES: usize = 16 * KIB;
/// A response's headers must fit in the read buffer, and its `Link` repeats the request's query at up
/// to three times the length. A request with a longer target than this needs a larger buffer.
const MAX_SHORT_TARGET_BYTES: usize = 4 * KIB;
/// The size of the read buffer for a long target, which can have up to 64 KiB.
const LONG_TARGET_READ_BUFFER_BYTES: usize = 256 * KIB;

type HttpClient = Client<HttpsConnector<HttpConnector>, Body>;

/// How the gateways are divided into shards.
#[derive(Clone)]
pub struct ShardSettings {
    /// The URL of each shard's private listener. If the list is empty, this gateway holds every
    /// lane.
    pub urls: Vec<Url>,
    /// The number of this gateway's shard, counting from 0.
    pub own: u32,
}

impl ShardSettings {
    /// Returns the number of shards, which is 1 in a deployment without sharding.
    pub fn count(&self) -> u32 {
        self.urls.len().max(1) as u32
    }

    /// Returns whether the lane belongs to this gateway's shard.
    pub fn holds(&self, lane: Lane) -> bool {
        lane % self.count() == self.own
    }
}

/// The client for calling other shards.
pub struct Shards {
    pub settings: ShardSettings,
    http: HttpClient,
    http_for_long_targets: HttpClient,
}

/// The body of another shard's response.
pub struct ShardBody {
    chunks: BodyDataStream,
    /// The size of the connection's read buffer, which also limits the size of a chunk.
    pub read_buffer_bytes: usize,
}

impl ShardBody {
    /// Returns the number of unread bytes, if the response declared its length.
    pub fn remaining(&self) -> Option<u64> {
        HttpBody::size_hint(&self.chunks).exact()
    }

    /// Returns the next chunk, or `None` at the end of a complete body.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, BoxError> {
        Ok(timeout(READ_TIMEOUT, self.chunks.next()).await?.transpose()?)
    }

    async fn json<T: DeserializeOwned>(mut self) -> Result<T, BoxError> {
        let mut text = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            text.extend_from_slice(&chunk);
        }
        Ok(serde_json::from_slice(&text)?)
    }
}

/// An extractor for who sent a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RequestOrigin {
    /// A tenant or the provider. The response must cover all shards.
    Client,
    /// Another shard. The response must cover only this shard's lanes.
    OtherShard,
}

impl<S: Sync> FromRequestParts<S> for RequestOrigin {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        Ok(parts.extensions.get().copied().unwrap_or(Self::Client))
    }
}

/// Another shard's part of a list.
pub struct ShardResponse<T> {
    pub body: T,
    /// Whether the response had a `Link` to a next page.
    pub has_more: bool,
}

/// Counts and logs a failed call, and returns a 503 problem that does not reveal the cause.
fn shard_unreachable(shard: u32, cause: &str) -> Problem {
    METRICS.shard_failures.record(&format!("shard {shard}: {cause}"));
    Problem::retry_later(format_args!("shard {shard} of the gateways is unreachable"))
}

impl Shards {
    pub fn new(settings: ShardSettings) -> native_tls::Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(Duration::from_secs(2)));
        tcp.set_keepalive(Some(Duration::from_secs(15)));
        let connector = HttpsConnector::from((tcp, native_tls::TlsConnector::new()?.into()));
        let client = |read_buffer_bytes| {
            Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .http1_max_buf_size(read_buffer_bytes)
                .build(connector.clone())
        };
        Ok(Self {
            settings,
            http: client(READ_BUFFER_BYTES),
            http_for_long_targets: client(LONG_TARGET_READ_BUFFER_BYTES),
        })
    }

    /// Returns the other shards that must be called to serve a request about all tenants. There are
    /// none if the request came from another shard.
    pub fn others(&self, origin: RequestOrigin) -> impl Iterator<Item = u32> {
        (0..self.settings.count())
            .filter(move |&shard| shard != self.settings.own && origin == RequestOrigin::Client)
    }

    /// Sends a `GET` request for `target`, which is a path with its query, to another shard.
    /// `headers` are those of the client's request.
    pub async fn get(
        &self,
        shard: u32,
        target: &str,
        headers: &HeaderMap,
    ) -> Result<Response<ShardBody>, Problem> {
        self.send(shard, target, headers, None).await
    }

    /// Does the same as [`Self::get`], but sends a `POST` request if there is a `body`.
    pub async fn send(
        &self,
        shard: u32,
        target: &str,
        headers: &HeaderMap,
        body: Option<Bytes>,
    ) -> Result<Response<ShardBody>, Problem> {
        let base = self.settings.urls[shard as usize].as_str().trim_end_matches('/');
        let url = format!("{base}{FORWARDED_PATH_PREFIX}{target}");
        let mut request = if body.is_some() { Request::post(url) } else { Request::get(url) };
        for (name, value) in
            headers.iter().filter(|(name, _)| FORWARDED_HEADERS.contains(&name.as_str()))
        {
            request = request.header(name, value);
        }
        let request = request.header(SHARD_HEADER, format!("{shard} of {}", self.settings.count()));
        let request = request
            .body(body.map_or_else(Body::empty, Body::from))
            .map_err(|error| shard_unreachable(shard, &root_cause(&error)))?;
        let (http, read_buffer_bytes) = if target.len() <= MAX_SHORT_TARGET_BYTES {
            (&self.http, READ_BUFFER_BYTES)
        } else {
            (&self.http_for_long_targets, LONG_TARGET_READ_BUFFER_BYTES)
        };
        let time_limit = RESPONSE_TIMEOUT + Prefer::from_headers(headers).wait.unwrap_or_default();
        let response = timeout(time_limit, http.request(request))
            .await
            .map_err(|_| shard_unreachable(shard, "the request timed out"))?;
        let response = response.map_err(|error| shard_unreachable(shard, &root_cause(&error)))?;
        // Without this header the response did not come from the route, so a 401 or a 404 in it
        // would say nothing about the feed, and must not reach the client.
        if !response.headers().contains_key(SHARD_HEADER) {
            return Err(shard_unreachable(
                shard,
                "it is starting, or disagrees with this gateway about --shards",
            ));
        }
        Ok(response.map(|body| ShardBody {
            chunks: Body::new(body).into_data_stream(),
            read_buffer_bytes,
        }))
    }

    /// Sends the same request to each of [`Self::others`] concurrently, and parses the JSON
    /// responses.
    pub async fn get_json_from_others<T: DeserializeOwned>(
        &self,
        origin: RequestOrigin,
        target: &str,
        headers: &HeaderMap,
    ) -> Vec<Result<ShardResponse<T>, Problem>> {
        join_all(self.others(origin).map(|shard| self.get_json(shard, target, headers))).await
    }

    /// Does the same as [`Self::get_json_from_others`] for a status report, which must not wait for a
    /// shard that is frozen. Returns the number and the report of each shard that answers promptly.
    pub async fn get_status_from_others<T: DeserializeOwned>(
        &self,
        origin: RequestOrigin,
        target: &str,
        headers: &HeaderMap,
    ) -> Vec<(u32, T)> {
        let get_status = async |shard| {
            let response = timeout(STATUS_TIMEOUT, self.get_json(shard, target, headers)).await;
            Some((shard, response.ok()?.ok()?.body))
        };
        join_all(self.others(origin).map(get_status)).await.into_iter().flatten().collect()
    }

    async fn get_json<T: DeserializeOwned>(
        &self,
        shard: u32,
        target: &str,
        headers: &HeaderMap,
    ) -> Result<ShardResponse<T>, Problem> {
        let response = self.get(shard, target, headers).await?;
        let has_more = response.headers().contains_key(LINK);
        if !response.status().is_success() {
            return Err(shard_unreachable(shard, &format!("it answered {}", response.status())));
        }
        let body = response.into_body().json().await;
        let body = body.map_err(|error| shard_unreachable(shard, &root_cause(&*error)))?;
        Ok(ShardResponse { body, has_more })
    }
}

/// Returns the request's path and query, in the form that [`Shards::get`] takes.
pub fn request_target(uri: &Uri) -> &str {
    uri.path_and_query().map_or("/", |target| target.as_str())
}

impl Gateway {
    /// Succeeds if this shard holds the tenant's lane. Otherwise it returns a problem that makes
    /// the forwarding middleware send the request to the right shard.
    pub(crate) fn ensure_tenant_is_local(&self, tenant: &Tenant) -> Result<(), Problem> {
        let lane = self.view.lane_of(tenant);
        let shards = &self.shards.settings;
        if shards.holds(lane) {
            Ok(())
        } else {
            Err(Code::Unavailable
                .because("another shard holds this feed")
                .for_shard(lane % shards.count(), tenant.clone()))
        }
    }

    /// Returns the lanes that this gateway's shard holds.
    pub(crate) fn own_lanes(&self) -> impl Iterator<Item = Lane> {
        (0..self.view.lanes()).filter(|&lane| self.shards.settings.holds(lane))
    }
}
