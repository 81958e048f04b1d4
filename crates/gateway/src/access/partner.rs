//! The `Scrollgate-Tenant` header, with which a partner key chooses one of its tenants.

use std::sync::Arc;

use axum::{
    extract::FromRequestParts,
    http::{
        HeaderMap, HeaderValue,
        header::{AUTHORIZATION, VARY},
        request::Parts,
    },
};
use scrollgate_control::{Control, Endpoint, Grant};
use scrollgate_protocol::{Tenant, tenant_header};
use scrollgate_web::{Code, Problem};
use tower_http::set_header::SetResponseHeaderLayer;
use utoipa::IntoParams;

use super::{Access, Credential, invalid_credential};
use crate::{Gateway, shards::RequestOrigin};

/// Describes the header in the OpenAPI document.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "the header is parsed by `requested_tenant`")]
pub struct TenantHeader {
    /// With a partner key: the tenant that the request is for, percent-encoded. Any other
    /// credential may name only its own tenant.
    #[param(rename = "Scrollgate-Tenant", nullable = false)]
    tenant: Option<String>,
}

/// Returns the layer that tells caches that one URL and one key can give several tenants' responses.
pub fn vary_by_tenant() -> SetResponseHeaderLayer<HeaderValue> {
    SetResponseHeaderLayer::appending(VARY, HeaderValue::from_static(tenant_header::NAME))
}

fn requested_tenant(headers: &HeaderMap) -> Result<Option<Tenant>, Problem> {
    let mut values = headers.get_all(tenant_header::NAME).iter();
    let Some(value) = values.next() else { return Ok(None) };
    let tenant = tenant_header::decode(value.as_bytes()).filter(|_| values.next().is_none());
    tenant.map(Some).ok_or_else(|| {
        Code::InvalidRequest.because(
            "send one Scrollgate-Tenant header, with a tenant's name in percent-encoded UTF-8",
        )
    })
}

/// Returns the error for a tenant that the credential does not have, whether or not it exists.
fn tenant_not_found() -> Problem {
    Code::NotFound.because(
        "there is no such tenant, or your credential may not read it; \
         `GET /tenants` lists the tenants that you can read",
    )
}

/// Returns why a request can no longer use the partner key that has this grant.
pub(super) fn access_ended(key: &Grant) -> Problem {
    if key.is_valid() { tenant_not_found() } else { invalid_credential() }
}

impl Access {
    /// Applies the header to a credential that has been authenticated, and counts the request against
    /// the quota of the tenant that it is for.
    pub(super) async fn for_requested_tenant(
        self,
        gateway: &Gateway,
        headers: &HeaderMap,
    ) -> Result<Self, Problem> {
        let chosen = self.choose_tenant(&gateway.control, headers).await;
        // A refused request counts against the credential's own quota.
        gateway.quotas.count_request(&chosen.as_ref().unwrap_or(&self).tenant)?;
        chosen
    }

    async fn choose_tenant(&self, control: &Control, headers: &HeaderMap) -> Result<Self, Problem> {
        match (&self.credential, requested_tenant(headers)?) {
            (Credential::Partner { .. }, None) => Err(Code::InvalidRequest.because(
                "this is a partner key, so choose a tenant with the header Scrollgate-Tenant; \
                 `GET /tenants` lists the tenants that you can read",
            )),
            (Credential::Partner { key }, Some(tenant)) => {
                let grant = Box::pin(control.partner_grant(&key.key.id, &tenant)).await?;
                Ok(self.with_grant(grant.ok_or_else(|| access_ended(&key.grant))?.into()))
            }
            (_, Some(tenant)) if tenant != self.tenant => Err(tenant_not_found()),
            _ => Ok(self.with_grant(Arc::clone(&self.grant))),
        }
    }

    fn with_grant(&self, grant: Arc<Grant>) -> Self {
        Self { grant, credential: self.credential.clone() }
    }

    fn partner_id(&self) -> Option<&str> {
        match &self.credential {
            Credential::Partner { key } => Some(&key.key.id),
            _ => None,
        }
    }

    /// Returns whether the endpoint is the caller's to list and remove. A partner and its tenants are
    /// different parties, and an endpoint's URL may contain a secret.
    pub fn owns(&self, endpoint: &Endpoint) -> bool {
        self.is_provider() || endpoint.partner() == self.partner_id()
    }
}

/// An extractor for the routes on which a partner key may leave the header out, and so refer to all of
/// its tenants. The [`Access`] then has the key's id in the place of a tenant's name.
pub struct KeyAccess(pub Access);

impl FromRequestParts<Arc<Gateway>> for KeyAccess {
    type Rejection = Problem;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, Problem> {
        let access = Access::authenticate(gateway, parts.headers.get(AUTHORIZATION)).await?;
        if parts.headers.contains_key(tenant_header::NAME) {
            return access.for_requested_tenant(gateway, &parts.headers).await.map(Self);
        }
        // Another shard has already counted the request that it is collecting the answer to.
        if parts.extensions.get() != Some(&RequestOrigin::OtherShard) {
            gateway.quotas.count_request(&access.tenant)?;
        }
        Ok(Self(access))
    }
}

impl KeyAccess {
    /// Returns an [`Access`] for each of up to `count` tenants whose names sort after `after`.
    pub fn tenants(&self, control: &Control, after: Option<&str>, count: usize) -> Vec<Access> {
        let Self(access) = self;
        match access.partner_id().filter(|&id| *id == *access.tenant) {
            Some(id) => {
                let grants = control.partner_grants(id, after, count).into_iter();
                grants.map(|grant| access.with_grant(grant.into())).collect()
            }
            None if Some(&*access.tenant) > after => {
                vec![access.with_grant(Arc::clone(&access.grant))]
            }
            None => Vec::new(),
        }
    }
}
