//! Sends one hint as an HTTP request, signed according to the Standard Webhooks specification.

use std::time::{Duration, SystemTime};

use data_encoding::BASE64;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::{
    Client, StatusCode, Url,
    header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, RETRY_AFTER},
    redirect,
};
use scrollgate_control::{Endpoint, HintBody};
use scrollgate_protocol::{Timestamp, limits::KIB, tenant_header};
use scrollgate_runtime::{BoxError, root_cause};
use sha2::Sha256;
use tokio::sync::Semaphore;

use crate::{Attempt, addresses::AddressFilter, secret::signing_key};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Idle connections are closed quickly, so only an endpoint that gets frequent hints keeps one.
const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(3);
/// The limit on concurrent attempts in [`AttemptPool::Healthy`].
const MAX_HEALTHY_ATTEMPTS: usize = 4096;
/// The limit on concurrent attempts in [`AttemptPool::Unhealthy`].
const MAX_UNHEALTHY_ATTEMPTS: usize = 1024;

/// The contents of one hint.
pub struct Hint {
    /// The value of the `webhook-id` header.
    pub id: String,
    /// The names of the changed collections, separated by commas.
    pub collections: String,
}

/// The pool that an attempt takes its permit from. There are two pools, so that endpoints that time
/// out cannot use up the permits of endpoints that work.
#[derive(Clone, Copy)]
pub enum AttemptPool {
    Healthy,
    /// For endpoints whose last attempt failed or was slow.
    Unhealthy,
}

/// The HTTP client for hints. It connects only to addresses that its filter allows.
pub struct HintClient {
    pub filter: AddressFilter,
    http: Client,
    healthy_permits: Semaphore,
    unhealthy_permits: Semaphore,
}

impl HintClient {
    pub fn new(filter: AddressFilter) -> scrollgate_log::Result<Self> {
        let http = Client::builder()
            // Proxies and redirects are disabled, because either could bypass the address filter.
            .no_proxy()
            .no_zstd()
            .redirect(redirect::Policy::none())
            .dns_resolver(filter.clone())
            .timeout(REQUEST_TIMEOUT)
            .pool_idle_timeout(IDLE_CONNECTION_TIMEOUT)
            .user_agent(concat!("scrollgate/", env!("CARGO_PKG_VERSION")))
            .build()
            .map_err(|error| scrollgate_log::Error::unavailable("set up TLS for hints", error))?;
        Ok(Self {
            filter,
            http,
            healthy_permits: Semaphore::new(MAX_HEALTHY_ATTEMPTS),
            unhealthy_permits: Semaphore::new(MAX_UNHEALTHY_ATTEMPTS),
        })
    }

    /// Waits for a permit from `pool`, and makes one attempt to deliver the hint. Also returns the
    /// delay that the response asked for in `Retry-After`.
    pub async fn send(
        &self,
        endpoint: &Endpoint,
        hint: &Hint,
        pool: AttemptPool,
    ) -> (Attempt, Option<Duration>) {
        let permits = match pool {
            AttemptPool::Healthy => &self.healthy_permits,
            AttemptPool::Unhealthy => &self.unhealthy_permits,
        };
        let _permit = permits.acquire().await;
        let time = Timestamp::now();
        match self.post(endpoint, hint, time).await {
            Ok((status, retry_after)) => {
                (Attempt { time, status: Some(status.as_u16()), error: None }, retry_after)
            }
            Err(error) => (Attempt { time, status: None, error: Some(root_cause(&*error)) }, None),
        }
    }

    async fn post(
        &self,
        endpoint: &Endpoint,
        hint: &Hint,
        time: Timestamp,
    ) -> Result<(StatusCode, Option<Duration>), BoxError> {
        let url: Url = endpoint.options.url.parse()?;
        self.filter.check_ip_literal(&url)?;
        let mut request = self.http.post(url);
        let mut json = serde_json::json!({});
        if endpoint.partner().is_some() {
            request = request.header(tenant_header::NAME, tenant_header::encode(&endpoint.tenant));
            json["tenant"] = (*endpoint.tenant).into();
        }
        let (request, body) = match endpoint.options.body {
            HintBody::Empty => (request, String::new()),
            HintBody::Json => (request.header(CONTENT_TYPE, "application/json"), json.to_string()),
        };
        let seconds = time.0 / 1000;
        let request = request
            .header("webhook-id", &hint.id)
            .header("webhook-timestamp", seconds)
            .header("webhook-signature", sign(&endpoint.secret, &hint.id, seconds, &body)?)
            .header("scrollgate-collections", &hint.collections)
            .header(CONTENT_LENGTH, body.len());
        let response = request.body(body).send().await?;
        let outcome = (response.status(), retry_after(response.headers()));
        // The response body is not needed, but reading a small one lets the connection be reused.
        if response.content_length().is_some_and(|length| length <= 4 * KIB as u64) {
            let _ = response.bytes().await;
        }
        Ok(outcome)
    }
}

/// Parses `Retry-After`, which is a number of seconds or an HTTP date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let until_date =
        || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// Returns the value of the `webhook-signature` header.
fn sign(secret: &str, id: &str, seconds: u64, body: &str) -> Result<String, BoxError> {
    let key = signing_key(secret)?;
    let mac = Hmac::<Sha256>::new_from_slice(&key)?.chain_update(format!("{id}.{seconds}.{body}"));
    Ok(format!("v1,{}", BASE64.encode(&mac.finalize().into_bytes())))
}
