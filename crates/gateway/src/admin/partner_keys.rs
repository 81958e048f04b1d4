//! The admin routes that create, list, change and revoke partner keys.

use std::{collections::BTreeSet, sync::Arc};

use axum::{
    Extension,
    extract::State,
    http::{StatusCode, header::CACHE_CONTROL},
    response::IntoResponse,
};
use scrollgate_control::PartnerKey;
use scrollgate_protocol::{Tenant, limits::PARTNER_BODY_BYTES};
use scrollgate_web::{
    Code, EventSubject, LargeJson, ListParameters, NoParameters, Path, Problem, Query, next_link,
    page_size,
};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::keys::{KeyInfo, key_request};
use crate::{Gateway, access::Admin};

/// Bounds the size of a page. It ends with the key that brings it to this many tenants.
const MAX_TENANTS_PER_PAGE: usize = 20_000;

key_request! {
    /// A new partner key. Its settings apply to each of its tenants.
    pub struct NewPartnerKey {
        /// The tenants that the key may read, from 1 to 10,000. They need not have any data yet.
        #[schema(value_type = Vec<String>)]
        tenants: BTreeSet<Tenant>,
    }
}

/// A change to a partner key.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PartnerKeyChange {
    /// The whole new list, of up to 10,000 tenants. It may be empty.
    #[schema(value_type = Vec<String>)]
    tenants: BTreeSet<Tenant>,
}

/// A key with which a partner reads several tenants' feeds.
#[derive(Serialize, ToSchema)]
#[schema(as = PartnerKey)]
pub struct PartnerKeyInfo {
    #[serde(flatten)]
    key: KeyInfo,
    /// The tenants that the key may read, sorted by name.
    #[schema(value_type = Vec<String>)]
    tenants: BTreeSet<Tenant>,
}

impl From<PartnerKey> for PartnerKeyInfo {
    fn from(key: PartnerKey) -> Self {
        Self { key: KeyInfo::new(&key.to_key()), tenants: key.tenants }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = PartnerKeys)]
struct PartnerKeyList {
    keys: Vec<PartnerKeyInfo>,
}

fn key_not_found() -> Problem {
    Code::NotFound.because("there is no partner key with that id; `GET /admin/keys` lists them")
}

/// Create a partner key
///
/// The response is the only place where the secret appears. The body may have up to 8 MiB.
#[utoipa::path(
    post, path = "/admin/keys", tag = "admin", security(("admin_token" = [])),
    request_body = NewPartnerKey,
    responses((
        status = 201, body = PartnerKeyInfo, description = "The new key, including its secret.",
    )),
)]
pub async fn create_partner_key(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    _: Query<NoParameters>,
    LargeJson(new): LargeJson<NewPartnerKey, PARTNER_BODY_BYTES>,
) -> Result<impl IntoResponse, Problem> {
    let (options, tenants) = (new.options(), new.tenants);
    if tenants.is_empty() {
        return Err(Code::InvalidRequest.because("tenants is empty; name at least one tenant"));
    }
    let (key, secret) = gateway.control.issue_partner_key(tenants, options).await?;
    let subject = Extension(EventSubject::target(&*key.id));
    let mut info = PartnerKeyInfo::from(key);
    info.key.key = Some(secret.expose_secret().into());
    Ok((StatusCode::CREATED, [(CACHE_CONTROL, "no-store")], subject, axum::Json(info)))
}

/// List the partner keys
#[utoipa::path(
    get, path = "/admin/keys", tag = "admin", security(("admin_token" = [])),
    params(ListParameters),
    responses((
        status = 200, body = PartnerKeyList,
        description = "The partner keys that have not been revoked, oldest first. If there are \
                       more, the `Link` header points to the next page.",
    )),
)]
pub async fn list_partner_keys(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Query(ListParameters { mut cursor, limit }): Query<ListParameters>,
) -> Result<impl IntoResponse, Problem> {
    let size = page_size(limit)?;
    gateway.control.catch_up().await?;
    let mut keys = Vec::new();
    let mut tenant_count = 0;
    let next = loop {
        let Some(key) = gateway.control.next_partner_key(cursor.as_deref())? else { break None };
        if keys.len() == size || tenant_count >= MAX_TENANTS_PER_PAGE {
            break Some(ListParameters { cursor, limit });
        }
        cursor = Some(key.id.to_string());
        tenant_count += key.tenants.len();
        keys.push(key.into());
    };
    Ok((next_link(next), axum::Json(PartnerKeyList { keys })))
}

/// Replace a partner key's tenants
///
/// The secret stays the same. The body may have up to 8 MiB.
#[utoipa::path(
    patch, path = "/admin/keys/{id}", tag = "admin", security(("admin_token" = [])),
    params(("id" = String, Path, description = "The key's id, which is not its secret.")),
    request_body = PartnerKeyChange,
    responses((
        status = 200, body = PartnerKeyInfo,
        description = "The key. Within 2 s, gateways end its access to the tenants that it has \
                       lost.",
    )),
)]
pub async fn change_partner_key(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(id): Path<String>,
    _: Query<NoParameters>,
    LargeJson(change): LargeJson<PartnerKeyChange, PARTNER_BODY_BYTES>,
) -> Result<axum::Json<PartnerKeyInfo>, Problem> {
    let key = gateway.control.set_partner_tenants(&id, change.tenants).await?;
    Ok(axum::Json(key.ok_or_else(key_not_found)?.into()))
}

/// Revoke a partner key
#[utoipa::path(
    delete, path = "/admin/keys/{id}", tag = "admin", security(("admin_token" = [])),
    params(("id" = String, Path, description = "The key's id, which is not its secret.")),
    responses((
        status = 204,
        description = "The key is revoked. Within 2 s, gateways refuse it and end its streams.",
    )),
)]
pub async fn revoke_partner_key(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(id): Path<String>,
    _: Query<NoParameters>,
) -> Result<StatusCode, Problem> {
    let key_exists = gateway.control.revoke_partner_key(&id).await?;
    key_exists.then_some(StatusCode::NO_CONTENT).ok_or_else(key_not_found)
}
