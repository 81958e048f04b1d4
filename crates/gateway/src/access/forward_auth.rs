//! Forward authentication: the gateway sends a tenant's `Authorization` header to an endpoint of
//! the provider, which responds with the tenant's name and permissions.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use axum::http::{HeaderValue, header::AUTHORIZATION};
use moka::future::Cache;
use reqwest::Client;
use scrollgate_control::{CollectionScope, Grant, ProjectionName};
use scrollgate_protocol::{Tenant, Timestamp};
use scrollgate_runtime::{BoxError, root_cause};
use scrollgate_web::Problem;
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::{
    invalid_credential,
    remote::{self, HttpUrl, ProxyUse},
};
use crate::metrics::METRICS;

/// How long the endpoint's decision is cached, and how often an open stream is revalidated.
const CACHE_TTL: Duration = Duration::from_secs(5);
/// Limits the load on the provider's endpoint. The cache cannot do that, because anyone can send
/// requests with made-up credentials.
const MAX_CONCURRENT_CALLS: usize = 64;

/// The `[auth.forward]` table of the configuration file.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForwardSettings {
    url: HttpUrl,
}

/// The body with which the endpoint accepts a credential.
#[derive(Deserialize)]
struct EndpointResponse {
    tenant: Value,
    collections: Option<Vec<String>>,
    expires_at: Option<Timestamp>,
    history_from: Option<Timestamp>,
    projection: Option<ProjectionName>,
    #[serde(default)]
    consumer: Value,
}

/// A validated [`EndpointResponse`]. The cache holds this instead of a [`Grant`], so that each
/// request has a grant of its own, which can be revoked separately.
#[derive(Clone)]
struct Permissions {
    tenant: Tenant,
    collections: CollectionScope,
    expires_at: Option<Timestamp>,
    history_from: Option<Timestamp>,
    projection: Option<ProjectionName>,
    holder: Option<String>,
}

/// A caching client for the provider's forward endpoint.
pub struct ForwardAuth {
    url: HttpUrl,
    http: Client,
    call_permits: Semaphore,
    /// The endpoint's decisions, by the SHA-256 hash of the header. `None` means that it refused.
    cache: Cache<[u8; 32], Option<Permissions>>,
}

impl ForwardAuth {
    pub fn new(ForwardSettings { url }: ForwardSettings) -> reqwest::Result<Self> {
        Ok(Self {
            url,
            // A proxy could read the tenants' credentials.
            http: remote::client(ProxyUse::Never)?,
            call_permits: Semaphore::new(MAX_CONCURRENT_CALLS),
            cache: Cache::builder()
                .max_capacity(remote::MAX_CACHED_CREDENTIALS)
                .time_to_live(CACHE_TTL)
                .build(),
        })
    }

    /// Returns the grant for a credential. Fails with 401 if the endpoint refuses the credential,
    /// and with 503 if it returns no usable response.
    pub async fn check(&self, authorization: &HeaderValue) -> Result<Grant, Problem> {
        let fetch = async {
            self.call_endpoint(authorization)
                .await
                .map_err(|error| METRICS.forward_auth_failures.record(&root_cause(&*error)))
        };
        // Concurrent requests with the same credential share one call. Failures are not cached.
        let cached = self.cache.try_get_with(Sha256::digest(authorization).into(), fetch).await;
        let permissions =
            cached.map_err(|_| Problem::retry_later("the credential cannot be checked now"))?;
        let Permissions { tenant, collections, expires_at, history_from, projection, holder } =
            permissions.ok_or_else(invalid_credential)?;
        let grant = Grant {
            collections,
            expires_at,
            history_from,
            projection,
            holder,
            ..Grant::unlimited(tenant)
        };
        if grant.is_valid() { Ok(grant) } else { Err(invalid_credential()) }
    }

    /// Asks the endpoint about a credential. Returns `None` if the endpoint responds with 401.
    async fn call_endpoint(
        &self,
        authorization: &HeaderValue,
    ) -> Result<Option<Permissions>, BoxError> {
        let permit = tokio::time::timeout(remote::TIMEOUT, self.call_permits.acquire()).await;
        let _permit = permit.map_err(|_| "too many calls to the endpoint are in progress")?;
        let mut authorization = authorization.clone();
        authorization.set_sensitive(true);
        let request = self.http.get(self.url.0.clone()).header(AUTHORIZATION, authorization);
        let response = request.send().await?;
        if response.status() == 401 {
            return Ok(None);
        }
        let EndpointResponse {
            tenant,
            collections,
            expires_at,
            history_from,
            projection,
            consumer,
        } = remote::read_json(response).await?;
        let tenant = remote::parse_tenant(&tenant)
            .ok_or("the response's `tenant` is not a valid tenant name")?;
        Ok(Some(Permissions {
            tenant,
            collections: collections.map(remote::parse_collections),
            expires_at,
            history_from,
            projection,
            holder: remote::parse_holder(&consumer),
        }))
    }

    /// Checks the credential repeatedly until the request ends, which drops the grant. Revokes the
    /// grant if the endpoint no longer allows everything in it, or returns no usable response.
    pub async fn revalidate_periodically(
        self: Arc<Self>,
        authorization: HeaderValue,
        grant: Weak<Grant>,
    ) {
        loop {
            tokio::time::sleep(CACHE_TTL).await;
            let Some(grant) = grant.upgrade() else { return };
            let is_still_allowed = self.check(&authorization).await.is_ok_and(|latest| {
                latest.tenant == grant.tenant
                    && latest.covers(&grant.collections)
                    // A credential that no longer names its collections has lost the private ones.
                    && latest.collections.is_some() == grant.collections.is_some()
                    && latest.projection == grant.projection
                    && latest.history_from <= grant.history_from
            });
            if !is_still_allowed {
                grant.revoked.cancel();
                return;
            }
        }
    }
}
