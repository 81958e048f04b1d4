//! An HTTP client for the server's private listener.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use backon::{ExponentialBuilder, Retryable};
use reqwest::{Client, Method, RequestBuilder, StatusCode, Url, redirect};
use scrollgate_client::Feed;
use scrollgate_protocol::tenant_header;
use scrollgate_web::find_next_link;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_mins(2);

/// Sends requests with a bearer token to the private listener.
pub struct ApiClient {
    http: Client,
    base: Url,
    token: SecretString,
}

/// Where a request goes.
struct Address<'a> {
    url: Url,
    /// The tenant's name, if the URL starts with `/admin/tenant` and so does not contain it.
    tenant_in_header: Option<&'a str>,
}

/// A response whose body has been read.
pub struct ApiResponse {
    pub status: StatusCode,
    /// The parsed body, or `Null` if the body is not JSON.
    pub body: Value,
    /// The query string of the next page, from the `Link` header.
    next_query: Option<String>,
}

/// What [`ApiClient::send_with_retries`] does when a request gets no response.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnNoResponse {
    /// Retry. Use this once the server has responded to a request, because it is then probably
    /// restarting.
    Retry,
    /// Return the error. Use this for the first request, because a wrong URL is the likelier cause.
    Fail,
}

impl ApiResponse {
    /// Returns the body of a successful response, or an error for any other response.
    ///
    /// A 2xx response other than 202 or 204 must contain a JSON object. Otherwise `--url` probably
    /// points to a different service.
    pub fn into_body(self) -> Result<Value> {
        let is_from_scrollgate = self.body.is_object()
            || [StatusCode::ACCEPTED, StatusCode::NO_CONTENT].contains(&self.status);
        if self.status.is_success() && is_from_scrollgate {
            Ok(self.body)
        } else {
            Err(self.to_error())
        }
    }

    /// Converts an error response into an error with the server's `detail` as its message.
    pub fn to_error(&self) -> anyhow::Error {
        match self.body["detail"].as_str() {
            Some(detail) => anyhow!("{detail} ({})", self.status),
            None => anyhow!(
                "the response ({}) does not look like one from scrollgate; check --url",
                self.status
            ),
        }
    }
}

impl ApiClient {
    pub fn new(base: Url, token: SecretString) -> Result<Self> {
        ensure!(
            ["http", "https"].contains(&base.scheme()),
            "--url must start with http:// or https://"
        );
        let http = Client::builder().redirect(redirect::Policy::none());
        // Ignore the proxy environment variables for a server on this machine.
        let is_local = matches!(base.host_str(), Some("127.0.0.1" | "localhost" | "[::1]"));
        let http = if is_local { http.no_proxy() } else { http };
        Ok(Self {
            http: http.connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT).build()?,
            base,
            token,
        })
    }

    /// Returns a client that reads a tenant's feed through the admin API.
    pub fn feed(&self, tenant: &str, collection: &str) -> Result<Feed> {
        let Address { url, tenant_in_header } =
            self.address(&["admin", "tenants", tenant, "feed", collection]);
        let feed = Feed::new(url.as_str(), self.token.expose_secret())?;
        Ok(match tenant_in_header {
            Some(tenant) => feed.for_tenant(tenant),
            None => feed,
        })
    }

    /// Appends the segments in `path` to the base URL. Each is percent-encoded, so a tenant's name
    /// stays one segment even if it contains a slash.
    ///
    /// URL libraries and proxies resolve `.` and `..`, which would lead to another route or tenant, so
    /// such a name goes in a header. Other names stay in the path, as the first release needs.
    fn address<'a>(&self, path: &[&'a str]) -> Address<'a> {
        let has_dot_segment = |name: &str| name.split('/').any(|part| matches!(part, "." | ".."));
        let (path, tenant_in_header) = match path {
            ["admin", "tenants", tenant, rest @ ..] if has_dot_segment(tenant) => {
                ([&["admin", "tenant"], rest].concat(), Some(*tenant))
            }
            _ => (path.to_vec(), None),
        };
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path);
        Address { url, tenant_in_header }
    }

    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.request_to(method, &self.address(path))
    }

    fn request_to(&self, method: Method, address: &Address) -> RequestBuilder {
        let request = self.http.request(method, address.url.clone());
        let request = request.bearer_auth(self.token.expose_secret());
        match address.tenant_in_header {
            Some(tenant) => request.header(tenant_header::NAME, tenant_header::encode(tenant)),
            None => request,
        }
    }

    /// Sends `request` once and reads the response. An HTTP error status is not an `Err`.
    pub async fn send(&self, request: RequestBuilder) -> Result<ApiResponse> {
        let response = request.send().await.map_err(|error| self.no_response_error(&error))?;
        let link = find_next_link(response.headers())?;
        let next_query = link.and_then(|link| link.strip_prefix('?')).map(str::to_owned);
        let status = response.status();
        let bytes = response.bytes().await.map_err(|error| self.no_response_error(&error))?;
        Ok(ApiResponse {
            status,
            body: serde_json::from_slice(&bytes).unwrap_or_default(),
            next_query,
        })
    }

    /// Sends the request that `build_request` returns. Retries up to 8 times while the status is
    /// 429, 502, 503 or 504, and calls `on_retry` with the error before each retry.
    pub async fn send_with_retries(
        &self,
        build_request: impl Fn() -> RequestBuilder,
        on_no_response: OnNoResponse,
        on_retry: impl Fn(&anyhow::Error),
    ) -> Result<ApiResponse> {
        // An outer `Err` is retried. The result inside an outer `Ok` is final.
        let attempt = || async {
            match self.send(build_request()).await {
                Ok(response) if matches!(response.status.as_u16(), 429 | 502..=504) => {
                    Err(response.to_error())
                }
                Err(error) if on_no_response == OnNoResponse::Retry => Err(error),
                result => Ok(result),
            }
        };
        let backoff =
            ExponentialBuilder::new().with_max_delay(Duration::from_secs(10)).with_max_times(8);
        attempt.retry(backoff).notify(|error, _| on_retry(error)).await?
    }

    /// Sends `request` once, and returns the JSON body if it succeeds.
    pub async fn call(&self, request: RequestBuilder) -> Result<Value> {
        self.send(request).await?.into_body()
    }

    /// Like [`Self::call`], but retries and logs a warning for each retry. A missing response is
    /// retried too, so use this only after the server has responded to an earlier request.
    pub async fn call_with_retries(
        &self,
        build_request: impl Fn() -> RequestBuilder,
    ) -> Result<Value> {
        let warn = |error: &anyhow::Error| tracing::warn!("{error:#}");
        self.send_with_retries(build_request, OnNoResponse::Retry, warn).await?.into_body()
    }

    /// Sends a GET request, and returns a 200 response with its body unread, for the caller to
    /// stream. Any other status is an error.
    pub async fn download(&self, path: &[&str]) -> Result<reqwest::Response> {
        self.open(self.request(Method::GET, path)).await?.map_err(|refusal| refusal.to_error())
    }

    /// Does the same as [`Self::download`] for any request, but returns another status as the inner error.
    pub async fn open(
        &self,
        request: RequestBuilder,
    ) -> Result<Result<reqwest::Response, ApiResponse>> {
        let response = request.send().await.map_err(|error| self.no_response_error(&error))?;
        let status = response.status();
        if status == StatusCode::OK {
            return Ok(Ok(response));
        }
        let body = response.json().await.unwrap_or_default();
        Ok(Err(ApiResponse { status, body, next_query: None }))
    }

    fn no_response_error(&self, error: &reqwest::Error) -> anyhow::Error {
        let origin = self.base.origin().ascii_serialization();
        anyhow!("no answer from {origin}: {}", scrollgate_runtime::root_cause(error))
    }

    /// Fetches every page of a list, and returns all of the items. The field that holds a page's
    /// items has the same name as the last segment of `path`.
    pub async fn list(&self, path: &[&str]) -> Result<Vec<Value>> {
        self.list_up_to(path, &[], usize::MAX).await
    }

    /// Does the same as [`Self::list`] with query parameters, and stops after `limit` items.
    pub async fn list_up_to(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
        limit: usize,
    ) -> Result<Vec<Value>> {
        let mut address = self.address(path);
        for (name, value) in query {
            address.url.query_pairs_mut().append_pair(name, value);
        }
        let mut items = Vec::new();
        loop {
            let mut response = self.send(self.request_to(Method::GET, &address)).await?;
            address.url.set_query(response.next_query.take().as_deref());
            let page = response.into_body()?[path[path.len() - 1]].take();
            items.extend(serde_json::from_value::<Vec<Value>>(page)?);
            if address.url.query().is_none() || items.len() >= limit {
                items.truncate(limit);
                return Ok(items);
            }
        }
    }
}
