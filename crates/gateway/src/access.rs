//! Who is asking, and what they may read.

use std::sync::Arc;

use axum::{extract::FromRequestParts, http::request::Parts};
use scrollgate_control::LiveKey;
use scrollgate_protocol::Tenant;
use scrollgate_web::{Code, Power, Problem, bearer};

use crate::Gateway;

/// Proof that the request has the admin token.
pub struct Admin;

impl FromRequestParts<Arc<Gateway>> for Admin {
    type Rejection = Problem;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, Problem> {
        gateway.tokens.require(Power::Admin, &parts.headers).map(|()| Self)
    }
}

/// Leave to read one tenant's feeds.
pub struct Access {
    pub tenant: Tenant,
    /// `None` for the provider, on the tenant's behalf.
    key: Option<Arc<LiveKey>>,
}

impl Access {
    pub fn on_behalf_of(tenant: Tenant, _: Admin) -> Self {
        Self { tenant, key: None }
    }

    pub fn may_read(&self, collection: &str) -> bool {
        self.key.as_ref().is_none_or(|key| key.may_read(collection))
    }

    pub fn check(&self) -> Result<(), Problem> {
        if self.key.as_ref().is_none_or(|key| key.is_valid()) { Ok(()) } else { Err(bad_key()) }
    }

    pub async fn ended(&self) {
        match &self.key {
            Some(key) => key.ended().await,
            None => std::future::pending().await,
        }
    }
}

fn bad_key() -> Problem {
    Code::Unauthorized
        .because("the key is unknown, expired or revoked; ask the provider for a new one")
}

impl FromRequestParts<Arc<Gateway>> for Access {
    type Rejection = Problem;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, Problem> {
        let no_key =
            || Code::Unauthorized.because("send your key as `Authorization: Bearer <key>`");
        let secret = bearer(&parts.headers).ok_or_else(no_key)?;
        let key = gateway.control.authenticate(secret).await?.ok_or_else(bad_key)?;
        Ok(Self { tenant: key.tenant.clone(), key: Some(key) })
    }
}
