//! The routes with which a portal token creates, lists and revokes its tenant's keys.

use std::sync::Arc;

use axum::{
    extract::State,
    http::{StatusCode, header::CACHE_CONTROL},
    response::IntoResponse,
};
use scrollgate_control::{ActiveKey, Grant, KeyOptions};
use scrollgate_web::{Code, Json, ListParameters, NoParameters, Path, Problem, ProblemBody, Query};

use crate::{
    Gateway,
    access::PortalAccess,
    admin::keys::{KeyInfo, KeyList, NewKey, created, key_not_found, key_page},
    hints::hide_log_details,
};

/// A portal token can create keys while it sees fewer than this many.
const MAX_KEYS: usize = 100;

impl Gateway {
    /// Returns whether a key with these options reads nothing that the token cannot read. The token
    /// may see and revoke exactly those keys.
    pub(crate) fn could_have_made(
        &self,
        PortalAccess(token): &PortalAccess,
        key: &KeyOptions,
    ) -> bool {
        let has_projection = token.projection.is_none() || token.projection == key.projection;
        // A key that `omits_private` stays within any token that names no collections.
        has_projection
            && token.covers(&key.collections)
            && (key.omits_private || self.sees_named_collections(token, key))
    }

    /// Checks a key's collections against a token that names none. Such a token covers every name, but
    /// naming a collection would also open it if it were private, now or once it has been created.
    fn sees_named_collections(&self, token: &Grant, key: &KeyOptions) -> bool {
        let catalog = self.control.catalog();
        let sees = |name| catalog.get(name).is_some_and(|collection| token.sees(collection));
        token.collections.is_some() || key.collections.iter().flatten().all(sees)
    }

    /// Catches up, and returns the tenant's keys that the token could have made, oldest first.
    async fn keys_within(&self, token: &PortalAccess) -> Result<Vec<Arc<ActiveKey>>, Problem> {
        let mut keys = self.control.keys(&token.0.tenant).await?;
        keys.retain(|active| self.could_have_made(token, &active.key.options));
        Ok(keys)
    }
}

/// Create a key
///
/// The key may outlive the portal token, but never has wider access. It gets the token's `collections`
/// and `projection`, unless the request narrows them.
#[utoipa::path(
    post, path = "/keys", tag = "portal", security(("portal_token" = [])),
    request_body = NewKey,
    responses(
        (status = 201, body = KeyInfo, description = "The new key, including its secret."),
        (
            status = 403, body = ProblemBody, content_type = "application/problem+json",
            description = "The credential is not a portal token, or the key would have wider access.",
        ),
    ),
)]
pub async fn create_own_key(
    State(gateway): State<Arc<Gateway>>,
    portal: PortalAccess,
    _: Query<NoParameters>,
    Json(new): Json<NewKey>,
) -> Result<impl IntoResponse, Problem> {
    let PortalAccess(token) = &portal;
    if gateway.keys_within(&portal).await?.len() >= MAX_KEYS {
        return Err(Code::InvalidRequest
            .because(format_args!("the limit of {MAX_KEYS} keys is reached; revoke one first")));
    }
    let mut options = new.options();
    options.collections = options.collections.or_else(|| token.collections.clone());
    options.projection = options.projection.or_else(|| token.projection.clone());
    if !gateway.could_have_made(&portal, &options) {
        return Err(Code::Forbidden.because(
            "a key cannot have wider access than this portal token; name only collections that \
             `GET /feed` lists, and omit `projection`",
        ));
    }
    options.omits_private = token.collections.is_none() && options.collections.is_some();

    token.ensure_still_valid().await?;
    let issued = gateway.control.issue_key(token.tenant.clone(), options).await;
    let (key, secret) = issued.map_err(hide_log_details)?;
    if let Err(problem) = gateway.recheck_portal_token(token).await {
        gateway.control.revoke_key(&key.tenant, &key.id).await.map_err(hide_log_details)?;
        return Err(problem);
    }
    Ok(created(&key, &secret))
}

/// List your keys
#[utoipa::path(
    get, path = "/keys", tag = "portal", security(("portal_token" = [])),
    params(ListParameters),
    responses((
        status = 200, body = KeyList,
        description = "The keys that the portal token could have created, oldest first. If there \
                       are more, the `Link` header points to the next page.",
    )),
)]
pub async fn list_own_keys(
    State(gateway): State<Arc<Gateway>>,
    portal: PortalAccess,
    Query(list): Query<ListParameters>,
) -> Result<impl IntoResponse, Problem> {
    Ok(([(CACHE_CONTROL, "no-store")], key_page(&gateway.keys_within(&portal).await?, list)?))
}

/// Revoke a key
#[utoipa::path(
    delete, path = "/keys/{id}", tag = "portal", security(("portal_token" = [])),
    params(("id" = String, Path, description = "The key's id, which is not its secret.")),
    responses((
        status = 204,
        description = "The key is revoked. Within 2 s, gateways refuse it and end its streams.",
    )),
)]
pub async fn revoke_own_key(
    State(gateway): State<Arc<Gateway>>,
    portal: PortalAccess,
    Path(id): Path<String>,
    _: Query<NoParameters>,
) -> Result<StatusCode, Problem> {
    let tenant = &portal.0.tenant;
    let is_hidden = gateway.control.keys(tenant).await?.iter().any(|active| {
        active.key.id == id && !gateway.could_have_made(&portal, &active.key.options)
    });
    if is_hidden || !gateway.control.revoke_key(tenant, &id).await.map_err(hide_log_details)? {
        return Err(key_not_found());
    }
    Ok(StatusCode::NO_CONTENT)
}
