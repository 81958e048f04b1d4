//! Portal tokens as credentials. They read like keys, and can also use the portal's own routes.

use std::sync::Arc;

use axum::{extract::FromRequestParts, http::request::Parts};
use scrollgate_web::{Code, Problem};

use super::{Access, Credential, KeyAccess};
use crate::Gateway;

/// An extractor that requires a portal token. Any other valid credential gets 403.
pub struct PortalAccess(pub Access);

impl FromRequestParts<Arc<Gateway>> for PortalAccess {
    type Rejection = Problem;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, Problem> {
        let KeyAccess(access) = KeyAccess::from_request_parts(parts, gateway).await?;
        if !access.is_portal() {
            return Err(Code::Forbidden
                .because("only a portal token may use this route; ask the provider for a link"));
        }
        Ok(Self(access))
    }
}

impl Access {
    pub fn is_portal(&self) -> bool {
        matches!(self.credential, Credential::Portal)
    }
}

impl Gateway {
    /// Catches up, and fails if the portal token has ended since the request arrived. Call this after
    /// storing something that outlives the token, and remove that again if it fails.
    ///
    /// A tenant's erasure ends its tokens first, and then removes what the tenant has. So a record that the
    /// erasure missed comes after the end of the tokens in the control topic.
    pub(crate) async fn recheck_portal_token(&self, token: &Access) -> Result<(), Problem> {
        self.control.catch_up().await?;
        token.ensure_still_valid().await
    }
}
