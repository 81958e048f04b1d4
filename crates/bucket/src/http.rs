//! The HTTP client for `object_store`. The library's own client would link a second TLS library, and
//! would put the bodies of error responses into its errors.

use std::time::Duration;

use async_trait::async_trait;
use http_body_util::BodyExt;
use object_store::{
    ClientConfigKey, ClientOptions,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
        HttpResponseBody, HttpService,
    },
};
use reqwest::{Body, Client, redirect::Policy};

use crate::redact;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The time limit of one attempt, after which the library may retry the request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Debug)]
pub struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let allows_http = options.get_config_value(&ClientConfigKey::AllowHttp);
        let client = Client::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REQUEST_TIMEOUT)
            // A redirect would take the session token to another host.
            .redirect(Policy::none())
            // The library compares the length of a body with its Content-Length.
            .no_zstd()
            .build()
            .map_err(|error| object_store::Error::Generic {
                store: "HTTP",
                source: error.into(),
            })?;
        Ok(HttpClient::new(Service { client, allows_http: allows_http.as_deref() == Some("true") }))
    }
}

#[derive(Debug)]
struct Service {
    client: Client,
    allows_http: bool,
}

#[async_trait]
impl HttpService for Service {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if !self.allows_http && request.uri().scheme_str() != Some("https") {
            let problem = "the endpoint does not use HTTPS; to allow that, set AWS_ALLOW_HTTP, \
                           AZURE_ALLOW_HTTP or GOOGLE_ALLOW_HTTP to true";
            return Err(HttpError::new_boxed(HttpErrorKind::InvalidRequest, problem.into()));
        }
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let request = self.client.request(head.method, head.uri.to_string());
        let response = request.headers(head.headers).body(body).send().await;
        let mut response = response.map_err(classify)?;

        if response.status().is_client_error() || response.status().is_server_error() {
            let start = response.chunk().await.ok().flatten().unwrap_or_default();
            let mut reduced =
                HttpResponse::new(redact::error_code(&start).unwrap_or_default().into());
            *reduced.status_mut() = response.status();
            *reduced.headers_mut() = response.headers().clone();
            return Ok(reduced);
        }
        let (status, headers) = (response.status(), response.headers().clone());
        let body = HttpResponseBody::new(Body::from(response).map_err(classify));
        let mut response = HttpResponse::new(body);
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(response)
    }
}

/// Chooses the error's kind, from which the library decides whether to retry.
fn classify(error: reqwest::Error) -> HttpError {
    let kind = if error.is_builder() {
        HttpErrorKind::InvalidRequest
    } else if error.is_connect() {
        HttpErrorKind::Connect
    } else if error.is_timeout() {
        HttpErrorKind::Timeout
    } else {
        HttpErrorKind::Interrupted
    };
    HttpError::new(kind, error.without_url())
}
