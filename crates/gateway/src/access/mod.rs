//! Authentication: determines who sent a request, and which feeds they may read.
//!
//! A handler takes [`Admin`] to require an operator's token, or [`Access`] to require a tenant's
//! credential. [`Authenticator`] supports three kinds of tenant credential, and tries them in this
//! order: a key that scrollgate issued, a JWT that the provider signed ([`jwt`]), and any
//! credential that the provider's forward endpoint accepts ([`forward_auth`]). A partner key
//! also needs a header that chooses its tenant ([`partner`]). A portal token ([`portal`]) is checked
//! like a key.

mod claims;
mod forward_auth;
mod jwks;
mod jwt;
mod partner;
mod portal;
mod remote;

use std::{ops::Deref, sync::Arc};

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, HeaderValue, header::AUTHORIZATION, request::Parts},
};
use scrollgate_control::{ActiveKey, Control, Grant, Key, PortalSession, PrivateAccess};
use scrollgate_protocol::Tenant;
use scrollgate_runtime::TaskGroup;
use scrollgate_web::{Code, Operator, Problem, bearer};
use serde::Deserialize;

use self::{
    forward_auth::{ForwardAuth, ForwardSettings},
    jwt::{JwtVerifier, ValidJwtSettings},
};
pub use self::{
    partner::{KeyAccess, TenantHeader, vary_by_tenant},
    portal::PortalAccess,
};
use crate::Gateway;

/// The `[auth]` table of the configuration file. It lets tenants authenticate with credentials that
/// the provider issued, in addition to scrollgate's keys.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AuthSettings {
    jwt: Option<ValidJwtSettings>,
    forward: Option<ForwardSettings>,
}

/// An extractor for the operator whom the listener's middleware has admitted to this route.
pub struct Admin(pub Operator);

impl FromRequestParts<Arc<Gateway>> for Admin {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Gateway>) -> Result<Self, Problem> {
        let operator = parts.extensions.get().cloned();
        operator.map(Self).ok_or_else(|| Code::Unauthorized.because("this needs the admin token"))
    }
}

/// Permission to read one tenant's feeds. It dereferences to the [`Grant`], which names the tenant
/// and the collections. As an extractor, it authenticates the `Authorization` header.
pub struct Access {
    grant: Arc<Grant>,
    credential: Credential,
}

/// The kind of credential from which an [`Access`] was created.
#[derive(Clone)]
enum Credential {
    /// The provider is acting on the tenant's behalf.
    AdminToken,
    /// A key that scrollgate issued.
    Key { key: Arc<ActiveKey> },
    /// A partner key. The grant is for one of its tenants, once that has been chosen.
    Partner { key: Arc<ActiveKey> },
    /// A portal token.
    Portal,
    /// A JWT that the provider signed.
    Jwt,
    /// A credential that the forward endpoint accepted. The header is kept for revalidation.
    ForwardAuth { endpoint: Arc<ForwardAuth>, authorization: HeaderValue },
}

impl Deref for Access {
    type Target = Grant;

    fn deref(&self) -> &Grant {
        &self.grant
    }
}

impl Access {
    /// Grants the provider access to all of a tenant's feeds. Taking [`Admin`] ensures that the
    /// operator's token has been checked.
    pub fn on_behalf_of(tenant: Tenant, _: Admin) -> Self {
        let grant = Grant { private: PrivateAccess::Always, ..Grant::unlimited(tenant) };
        Self { grant: grant.into(), credential: Credential::AdminToken }
    }

    /// Authenticates the `access_token` query parameter. It exists for a browser's `EventSource`,
    /// which cannot send an `Authorization` header.
    pub async fn from_url_token(
        gateway: &Gateway,
        token: &str,
        headers: &HeaderMap,
    ) -> Result<Self, Problem> {
        let authorization =
            format!("Bearer {token}").try_into().map_err(|_| invalid_credential())?;
        let access = Self::authenticate(gateway, Some(&authorization)).await?;
        let access = access.for_requested_tenant(gateway, headers).await?;
        if access.expires_at.is_none() {
            return Err(Code::Unauthorized.because(
                "access_token accepts only a credential that expires, \
                 because URLs are often logged",
            ));
        }
        Ok(access)
    }

    /// Authenticates an `Authorization` header, and counts the request against the tenant's quota.
    pub async fn from_header(gateway: &Gateway, headers: &HeaderMap) -> Result<Self, Problem> {
        let access = Self::authenticate(gateway, headers.get(AUTHORIZATION)).await?;
        access.for_requested_tenant(gateway, headers).await
    }

    async fn authenticate(
        gateway: &Gateway,
        authorization: Option<&HeaderValue>,
    ) -> Result<Self, Problem> {
        let Some(authorization) = authorization else {
            return Err(
                Code::Unauthorized.because("send your key as `Authorization: Bearer <key>`")
            );
        };
        gateway.authenticator.authenticate(authorization).await
    }

    pub fn is_provider(&self) -> bool {
        matches!(self.credential, Credential::AdminToken)
    }

    /// Returns the key's id, or `None` if the credential is not a key that scrollgate issued.
    pub fn key_id(&self) -> Option<&str> {
        match &self.credential {
            Credential::Key { key } | Credential::Partner { key } => Some(&key.key.id),
            _ => None,
        }
    }

    /// Returns the `key_id` under which the credential's reads are listed, or `None` if it belongs to a
    /// person and not to a consumer. The result is never secret, and outlasts the renewal of a token.
    pub fn consumer_id(&self) -> Option<String> {
        let kind = match &self.credential {
            Credential::Jwt => "jwt",
            Credential::ForwardAuth { .. } => "forward",
            _ => return self.key_id().map(Into::into),
        };
        Some(self.holder.as_ref().map_or_else(|| kind.into(), |name| format!("{kind}:{name}")))
    }

    /// Ensures that a stream or long poll notices when its credential is withdrawn.
    ///
    /// Only the forward endpoint has to be polled for that. The grant of a key or a JWT is revoked
    /// by the code that follows the control topic or the JWKS.
    pub fn start_revalidation(&self) {
        if let Credential::ForwardAuth { endpoint, authorization } = &self.credential {
            let grant = Arc::downgrade(&self.grant);
            tokio::spawn(
                Arc::clone(endpoint).revalidate_periodically(authorization.clone(), grant),
            );
        }
    }

    /// Fails with the reason if the grant has expired or been revoked since the request arrived.
    pub async fn ensure_still_valid(&self) -> Result<(), Problem> {
        if self.is_valid() {
            return Ok(());
        }
        match &self.credential {
            // The grant is also revoked when the endpoint is unreachable, or reduces the access.
            // Neither case should result in a 401, so ask the endpoint again.
            Credential::ForwardAuth { endpoint, authorization } => {
                Box::pin(endpoint.check(authorization)).await?;
                Err(Problem::retry_later("the credential's permissions have changed"))
            }
            Credential::Partner { key } => Err(partner::access_ended(&key.grant)),
            _ => Err(invalid_credential()),
        }
    }
}

fn invalid_credential() -> Problem {
    Code::Unauthorized
        .because("the credential is unknown, expired or revoked; ask the provider for a new one")
}

impl FromRequestParts<Arc<Gateway>> for Access {
    type Rejection = Problem;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, Problem> {
        Self::from_header(gateway, &parts.headers).await
    }
}

/// Checks tenants' credentials with each of the configured methods.
pub struct Authenticator {
    control: Arc<Control>,
    jwt: Option<JwtVerifier>,
    forward: Option<Arc<ForwardAuth>>,
}

impl Authenticator {
    pub fn start(
        control: &Arc<Control>,
        AuthSettings { jwt, forward }: AuthSettings,
        tasks: &TaskGroup,
    ) -> reqwest::Result<Self> {
        Ok(Self {
            control: Arc::clone(control),
            jwt: jwt.map(|settings| JwtVerifier::start(settings, tasks)).transpose()?,
            forward: forward.map(ForwardAuth::new).transpose()?.map(Arc::new),
        })
    }

    /// The futures of the other methods are boxed, so that a request with a key need not move them around.
    async fn authenticate(&self, authorization: &HeaderValue) -> Result<Access, Problem> {
        let jwt_problem = match (bearer(authorization), &self.jwt) {
            (Some(token), _) if PortalSession::has_token_prefix(token) => {
                let session = Box::pin(self.control.authenticate_portal(token)).await?;
                let grant = session.ok_or_else(invalid_credential)?.grant.into();
                return Ok(Access { grant, credential: Credential::Portal });
            }
            // A key is never checked by another method, which could accept it after its revocation.
            (Some(secret), _) if Key::has_key_prefix(secret) => {
                let active =
                    self.control.authenticate(secret).await?.ok_or_else(invalid_credential)?;
                let grant = Arc::clone(&active.grant);
                let credential = match active.is_partner() {
                    true => Credential::Partner { key: active },
                    false => Credential::Key { key: active },
                };
                return Ok(Access { grant, credential });
            }
            (Some(token), Some(jwt)) => match Box::pin(jwt.check(token)).await {
                Some(Ok(grant)) => return Ok(Access { grant, credential: Credential::Jwt }),
                Some(Err(problem)) => Some(problem),
                None => None,
            },
            _ => None,
        };
        let Some(endpoint) = self.forward.clone() else {
            return Err(jwt_problem.unwrap_or_else(invalid_credential));
        };
        let grant = match (Box::pin(endpoint.check(authorization)).await, jwt_problem) {
            (Ok(grant), _) => grant.into(),
            // Both methods refused the credential. The JWT verifier's reason is more specific.
            (Err(problem), Some(jwt_problem)) if problem.code() == Code::Unauthorized => {
                return Err(jwt_problem);
            }
            (Err(problem), _) => return Err(problem),
        };
        let authorization = authorization.clone();
        Ok(Access { grant, credential: Credential::ForwardAuth { endpoint, authorization } })
    }
}
