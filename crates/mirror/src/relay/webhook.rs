//! Formats an event as a Standard Webhook, signs it, and makes one attempt to send it.

use std::{error::Error, fmt, time::Duration};

use anyhow::{Context, Result};
use data_encoding::{BASE64, BASE64_NOPAD};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::{
    Client, Response, Url,
    header::{CONTENT_TYPE, DATE, RETRY_AFTER},
    redirect,
};
use scrollgate_client::parse_retry_after;
use scrollgate_protocol::{Timestamp, json::quote, limits::KIB, tenant_header};
use sha2::Sha256;
use tokio::time::timeout;

/// The longest wait that a handler's `Retry-After` can cause.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(1);
/// This is below the 5 s after which common web servers close an idle connection, so that a request is
/// not lost to a connection that is just being closed.
const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(3);
// A response's body is read only within these limits, and only so that its connection can be reused.
const MAX_BODY_BYTES: u64 = 64 * KIB as u64;
const BODY_TIMEOUT: Duration = Duration::from_millis(500);

/// The parts of a request that are the same in every attempt.
pub struct Webhook {
    id: String,
    event_type: String,
    object_id: String,
    body: String,
}

impl Webhook {
    /// Describes the change of an object from `previous` to `object`, or returns `None` if it exists in
    /// neither. Their JSON texts are inserted unchanged, so no number is rounded.
    pub fn new(
        id: String,
        collection: &str,
        object_id: String,
        time: &str,
        object: Option<String>,
        previous: Option<String>,
    ) -> Option<Self> {
        let (action, data, previous) = match (object.as_deref(), previous.as_deref()) {
            (Some(object), None) => ("created", object, "null"),
            (Some(object), Some(previous)) => ("updated", object, previous),
            (None, Some(previous)) => ("deleted", previous, previous),
            (None, None) => return None,
        };
        let event_type = format!("{collection}.{action}");
        let body = format!(
            r#"{{"type":{},"timestamp":{},"data":{data},"previous":{previous}}}"#,
            quote(&event_type),
            quote(time)
        );
        Some(Self { id, event_type, object_id, body })
    }
}

impl fmt::Display for Webhook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} {:?})", self.id, self.event_type, self.object_id)
    }
}

/// Why the handler has not accepted a request.
pub struct Failure {
    pub cause: String,
    /// The minimum time until the next attempt.
    pub retry_after: Duration,
}

/// The tenant's webhook handler.
///
/// This type does not implement `Debug`, because it holds the secret, and the URL may hold another.
pub struct Handler {
    http: Client,
    url: Url,
    signer: Hmac<Sha256>,
    timeout: Duration,
    /// The tenant that a partner key reads.
    tenant: Option<String>,
}

impl Handler {
    /// Validates the URL and the secret. `timeout` limits each request.
    pub fn new(url: &str, secret: &str, timeout: Duration, tenant: Option<&str>) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.context("--to must be a URL that starts with http:// or https://")?;
        let key = decode_secret(secret).context(
            "SCROLLGATE_RELAY_SECRET must be whsec_ followed by base64; \
             make one with: echo whsec_$(openssl rand -base64 32)",
        )?;
        let http = Client::builder()
            // A proxy in the environment is for reaching the feed. The handler is the tenant's own.
            .no_proxy()
            .no_zstd()
            .redirect(redirect::Policy::none())
            .pool_idle_timeout(IDLE_CONNECTION_TIMEOUT)
            .user_agent(concat!("scrollgate-relay/", env!("CARGO_PKG_VERSION")))
            .build()?;
        let tenant = tenant.map(Into::into);
        Ok(Self { http, url, signer: Hmac::new_from_slice(&key)?, timeout, tenant })
    }

    /// Makes one attempt. Only a 2xx status counts as success.
    pub(super) async fn send(&self, webhook: &Webhook) -> Result<(), Failure> {
        let response = match timeout(self.timeout, self.post(webhook)).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(error)) => Err(root_cause(&error.without_url())),
            Err(_) => Err(format!("no response within {:?}", self.timeout)),
        };
        let response = response.map_err(|cause| Failure { cause, retry_after: Duration::ZERO })?;
        let status = response.status();
        let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        let retry_after = header(RETRY_AFTER).and_then(|it| parse_retry_after(it, header(DATE)));
        if response.content_length().is_some_and(|length| length <= MAX_BODY_BYTES) {
            let _ = timeout(BODY_TIMEOUT, response.bytes()).await;
        }
        if status.is_success() {
            return Ok(());
        }
        let advice = if status.is_redirection() { ", and redirects are not followed" } else { "" };
        Err(Failure {
            cause: format!("the handler answered {status}{advice}"),
            retry_after: retry_after.unwrap_or_default().min(MAX_RETRY_AFTER),
        })
    }

    async fn post(&self, webhook: &Webhook) -> reqwest::Result<Response> {
        let Webhook { id, object_id, body, .. } = webhook;
        // Handlers reject old timestamps, so each attempt is signed anew.
        let seconds = Timestamp::now().0 / 1000;
        let mac = self.signer.clone().chain_update(format!("{id}.{seconds}.")).chain_update(body);
        let mut request = (self.http.post(self.url.clone()))
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", seconds)
            .header(
                "webhook-signature",
                format!("v1,{}", BASE64.encode(&mac.finalize().into_bytes())),
            )
            .header("scrollgate-object-id", tenant_header::encode(object_id));
        if let Some(tenant) = &self.tenant {
            request = request.header(tenant_header::NAME, tenant_header::encode(tenant));
        }
        request.body(body.clone()).send().await
    }
}

/// Returns the key in a secret of the form `whsec_BASE64`.
fn decode_secret(secret: &str) -> Option<Vec<u8>> {
    let encoded = secret.trim().strip_prefix("whsec_")?.trim_end_matches('=');
    // Like the Standard Webhooks libraries, ignore the unused bits of the last character.
    let mut base64 = BASE64_NOPAD.specification();
    base64.check_trailing_bits = false;
    base64.encoding().ok()?.decode(encoded.as_bytes()).ok().filter(|key| !key.is_empty())
}

/// Returns the message of an error's innermost cause, which is the most specific one.
fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
