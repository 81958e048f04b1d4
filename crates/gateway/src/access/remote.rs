//! Code that JWT verification and forward authentication share: the HTTP client for calling the
//! provider's services, and the parsing of the tenants and collections that those services name.

use std::{collections::BTreeSet, time::Duration};

use reqwest::{Client, Response, redirect};
use scrollgate_protocol::{CollectionName, Tenant, limits::MIB};
use scrollgate_runtime::BoxError;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use url::Url;

/// The timeout for one call to a service of the provider.
pub const TIMEOUT: Duration = Duration::from_secs(3);
/// The capacity of the JWT cache, and of the forward endpoint's cache.
pub const MAX_CACHED_CREDENTIALS: u64 = 100_000;

/// A URL whose scheme is `http` or `https`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Url")]
pub struct HttpUrl(pub Url);

impl TryFrom<Url> for HttpUrl {
    type Error = &'static str;

    fn try_from(url: Url) -> Result<Self, Self::Error> {
        let is_http = ["http", "https"].contains(&url.scheme());
        is_http.then_some(Self(url)).ok_or("the URL must start with https:// or http://")
    }
}

/// Whether a client may use the proxy that environment variables such as `HTTPS_PROXY` name.
pub enum ProxyUse {
    FromEnvironment,
    Never,
}

/// Creates a client that does not follow redirects.
pub fn client(proxy_use: ProxyUse) -> reqwest::Result<Client> {
    let builder = Client::builder().redirect(redirect::Policy::none()).timeout(TIMEOUT);
    match proxy_use {
        ProxyUse::FromEnvironment => builder.build(),
        ProxyUse::Never => builder.no_proxy().build(),
    }
}

/// Parses a response's JSON body. Fails unless the status is 200 and the body is at most 1 MiB.
pub async fn read_json<T: DeserializeOwned>(mut response: Response) -> Result<T, BoxError> {
    if response.status() != 200 {
        return Err(format!("the response has status {}", response.status()).into());
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        if body.len() > MIB {
            return Err("the response is larger than 1 MiB".into());
        }
    }
    Ok(serde_json::from_slice(&body)?)
}

/// Parses a tenant's name from a JSON string or integer.
pub fn parse_tenant(value: &Value) -> Option<Tenant> {
    match value {
        Value::String(name) => name.parse().ok(),
        Value::Number(number) if !number.is_f64() => number.to_string().parse().ok(),
        _ => None,
    }
}

/// Returns the name of a credential's holder. A value that could not be a tenant's name is ignored, because
/// the name is only for display.
pub fn parse_holder(value: &Value) -> Option<String> {
    parse_tenant(value).map(|name| name.to_string())
}

/// Returns the entries that are valid collection names. The others are skipped, because the
/// provider's list may also contain permissions that have nothing to do with scrollgate.
pub fn parse_collections(names: Vec<String>) -> BTreeSet<CollectionName> {
    names.into_iter().filter_map(|name| name.parse().ok()).collect()
}
