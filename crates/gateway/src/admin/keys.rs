//! The admin routes that create, list and revoke tenants' keys.

use std::{collections::BTreeSet, sync::Arc};

use axum::{
    Extension,
    extract::State,
    http::{StatusCode, header::CACHE_CONTROL},
    response::IntoResponse,
};
use scrollgate_control::{self as control, ActiveKey, KeyOptions, ProjectionName};
use scrollgate_protocol::{CollectionName, Tenant, Timestamp};
use scrollgate_web::{
    Code, EventSubject, Json, ListParameters, NoParameters, Path, Problem, Query,
};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Gateway, access::Admin};

/// Declares a request body that has its own fields, followed by the settings of every kind of key.
///
/// With `#[serde(flatten)]`, errors would not name the wrong field, and the OpenAPI schema could not
/// forbid unknown ones.
macro_rules! key_request {
    ($(#[$attribute:meta])* pub struct $name:ident { $($own_fields:tt)* }) => {
        $(#[$attribute])*
        #[derive(Deserialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own_fields)*
            /// A description of the key for your own use, of up to 256 bytes.
            label: Option<String>,
            /// The collections that the key may read. The default is all that are not private,
            /// including any that are created later.
            #[schema(value_type = Option<Vec<String>>)]
            collections: Option<BTreeSet<scrollgate_protocol::CollectionName>>,
            /// When the key expires. By default it never does.
            #[schema(value_type = Option<String>, format = DateTime)]
            expires_at: Option<scrollgate_protocol::Timestamp>,
            /// Hides earlier history: a change from before this time is visible only while it is the
            /// latest change to its object.
            #[schema(value_type = Option<String>, format = DateTime)]
            history_from: Option<scrollgate_protocol::Timestamp>,
            /// Makes the key read the projection of this name, and hides the collections that do not
            /// define one.
            #[schema(value_type = Option<String>)]
            projection: Option<scrollgate_control::ProjectionName>,
        }

        impl $name {
            pub fn options(&self) -> scrollgate_control::KeyOptions {
                scrollgate_control::KeyOptions {
                    label: self.label.clone(),
                    collections: self.collections.clone(),
                    expires_at: self.expires_at,
                    history_from: self.history_from,
                    projection: self.projection.clone(),
                    omits_private: false,
                }
            }
        }
    };
}
pub(super) use key_request;

key_request! {
    /// The options for a new key.
    pub struct NewKey {}
}

/// A key with which a tenant reads its feeds.
#[derive(Serialize, ToSchema)]
#[schema(as = Key)]
pub struct KeyInfo {
    /// Identifies the key in the admin API. It is not a secret.
    id: String,
    /// The secret, which the tenant sends as a bearer token. It is returned only once, when the key
    /// is created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    label: Option<String>,
    /// The collections that the key may read, or `null` for all collections.
    #[schema(value_type = Option<Vec<String>>)]
    collections: Option<BTreeSet<CollectionName>>,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
    /// When the key expires, or `null` if it never does.
    #[schema(value_type = Option<String>, format = DateTime)]
    expires_at: Option<Timestamp>,
    /// A change from before this time is visible only while it is the latest change to its object.
    #[schema(value_type = Option<String>, format = DateTime)]
    history_from: Option<Timestamp>,
    /// The projection that the key reads. It is absent if the key reads the original objects.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    projection: Option<ProjectionName>,
}

impl KeyInfo {
    pub fn new(key: &control::Key) -> Self {
        let KeyOptions { label, collections, expires_at, history_from, projection, .. } =
            key.options.clone();
        Self {
            id: key.id.clone(),
            key: None,
            label,
            collections,
            created_at: key.created_at,
            expires_at,
            history_from,
            projection,
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Keys)]
pub struct KeyList {
    keys: Vec<KeyInfo>,
}

/// Returns the response for a new key.
pub fn created(key: &control::Key, secret: &SecretString) -> impl IntoResponse + use<> {
    let subject = Extension(EventSubject::target(&key.id));
    let key = KeyInfo { key: Some(secret.expose_secret().into()), ..KeyInfo::new(key) };
    (StatusCode::CREATED, [(CACHE_CONTROL, "no-store")], subject, axum::Json(key))
}

/// Returns the response with the requested page of `all`, which must be sorted by id.
pub fn key_page(
    all: &[Arc<ActiveKey>],
    list: ListParameters,
) -> Result<impl IntoResponse + use<>, Problem> {
    let (link, keys) =
        list.page(all.iter().map(|active| KeyInfo::new(&active.key)), |key| &key.id)?;
    Ok((link, axum::Json(KeyList { keys })))
}

pub fn key_not_found() -> Problem {
    Code::NotFound.because("this tenant has no key with that id; list its keys")
}

/// Create a key
///
/// The response is the only place where the secret appears, because scrollgate stores only its
/// hash.
#[utoipa::path(
    post, path = "/admin/tenants/{tenant}/keys", tag = "admin", security(("admin_token" = [])),
    params(("tenant" = String, Path)),
    request_body = NewKey,
    responses((status = 201, body = KeyInfo, description = "The new key, including its secret.")),
)]
pub async fn create_key(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(tenant): Path<Tenant>,
    _: Query<NoParameters>,
    Json(new): Json<NewKey>,
) -> Result<impl IntoResponse, Problem> {
    let (key, secret) = gateway.control.issue_key(tenant, new.options()).await?;
    Ok(created(&key, &secret))
}

/// List a tenant's keys
#[utoipa::path(
    get, path = "/admin/tenants/{tenant}/keys", tag = "admin", security(("admin_token" = [])),
    params(("tenant" = String, Path), ListParameters),
    responses((
        status = 200, body = KeyList,
        description = "The keys that have not been revoked, oldest first. If there are more, the \
                       `Link` header points to the next page.",
    )),
)]
pub async fn list_keys(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(tenant): Path<Tenant>,
    Query(list): Query<ListParameters>,
) -> Result<impl IntoResponse, Problem> {
    key_page(&gateway.control.keys(&tenant).await?, list)
}

/// Revoke a key
#[utoipa::path(
    delete, path = "/admin/tenants/{tenant}/keys/{id}", tag = "admin",
    security(("admin_token" = [])),
    params(
        ("tenant" = String, Path),
        ("id" = String, Path, description = "The key's id, which is not its secret."),
    ),
    responses((
        status = 204,
        description = "The key is revoked. Within 2 s, gateways refuse it and end its streams.",
    )),
)]
pub async fn revoke_key(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path((tenant, id)): Path<(Tenant, String)>,
    _: Query<NoParameters>,
) -> Result<StatusCode, Problem> {
    let key_exists = gateway.control.revoke_key(&tenant, &id).await?;
    key_exists.then_some(StatusCode::NO_CONTENT).ok_or_else(key_not_found)
}
