//! The server's side of the tenant portal: the admin route that creates a link to it, and the public
//! routes that only a portal token may use.

mod keys;
mod settings;

use std::{collections::BTreeSet, sync::Arc};

use axum::{
    Extension,
    extract::State,
    http::{StatusCode, header::CACHE_CONTROL},
    response::IntoResponse,
};
use scrollgate_control::{PortalOptions, PortalToken, ProjectionName};
use scrollgate_protocol::{CollectionName, Tenant, Timestamp};
use scrollgate_web::{EventSubject, Json, NoParameters, Path, Problem, ProblemBody, Query};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

pub use self::settings::{PortalSettings, PublicUrl};
use crate::{
    Gateway,
    access::{Admin, PortalAccess},
};

/// Returns the routes for the public listener.
pub fn routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new()
        .routes(routes!(get_portal_session))
        .routes(routes!(keys::create_own_key, keys::list_own_keys))
        .routes(routes!(keys::revoke_own_key))
}

/// Returns the routes for the private listener.
pub fn admin_routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new().routes(routes!(create_portal_link))
}

/// What a new portal token may read, and until when.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewPortalLink {
    /// The collections that the token may read. The default is all that are not private, including any
    /// that are created later.
    #[schema(value_type = Option<Vec<String>>)]
    collections: Option<BTreeSet<CollectionName>>,
    /// Makes the token read the projection of this name, and hides the collections that do not define one.
    #[schema(value_type = Option<String>)]
    projection: Option<ProjectionName>,
    /// When the token expires. The default is in one hour, and the limit is 7 days.
    #[schema(value_type = Option<String>, format = DateTime)]
    expires_at: Option<Timestamp>,
}

/// A link to a tenant's portal.
#[derive(Serialize, ToSchema)]
struct PortalLink {
    /// The portal token, which is a bearer token for the public listener.
    token: String,
    /// The portal's URL, with the token in its fragment.
    url: String,
    #[schema(value_type = String, format = DateTime)]
    expires_at: Timestamp,
}

/// Create a link to a tenant's portal
///
/// Whoever has the link can read the tenant's feeds, and create keys that outlive the link.
#[utoipa::path(
    post, path = "/admin/tenants/{tenant}/portal", tag = "admin", security(("admin_token" = [])),
    params(("tenant" = String, Path)),
    request_body = NewPortalLink,
    responses(
        (status = 201, body = PortalLink, description = "The link. It works at once on every gateway."),
        (
            status = 409, body = ProblemBody, content_type = "application/problem+json",
            description = "`upgrade_required`: the deployment is at format level 1.",
        ),
    ),
)]
async fn create_portal_link(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(tenant): Path<Tenant>,
    _: Query<NoParameters>,
    Json(NewPortalLink { collections, projection, expires_at }): Json<NewPortalLink>,
) -> Result<impl IntoResponse, Problem> {
    let options = PortalOptions { collections, projection, expires_at };
    let PortalToken { id, secret, expires_at } =
        gateway.control.issue_portal_token(tenant, options).await?;
    let token = secret.expose_secret().to_owned();
    let url = format!("{}/portal#token={token}", gateway.public_url);
    Ok((
        StatusCode::CREATED,
        [(CACHE_CONTROL, "no-store")],
        Extension(EventSubject::target(id)),
        axum::Json(PortalLink { token, url, expires_at }),
    ))
}

/// What the portal's page needs to know about its token and about the provider.
#[derive(Serialize, ToSchema)]
struct PortalSession {
    #[schema(value_type = String)]
    tenant: Tenant,
    /// The collections that the token may read, or `null` for all that are not private.
    #[schema(value_type = Option<Vec<String>>)]
    collections: Option<BTreeSet<CollectionName>>,
    #[schema(value_type = Option<String>)]
    projection: Option<ProjectionName>,
    #[schema(value_type = String, format = DateTime)]
    expires_at: Option<Timestamp>,
    /// The URL of the public listener, without a slash at its end.
    public_url: String,
    branding: Branding,
}

/// How the provider wants the portal to look. A field that it has not set is `null`.
#[derive(Serialize, ToSchema)]
struct Branding {
    name: Option<String>,
    /// The URL of an image.
    logo: Option<String>,
    /// The accent colour, as `#rgb` or `#rrggbb`.
    color: Option<String>,
}

/// Describe your portal token
#[utoipa::path(
    get, path = "/portal/session", tag = "portal", security(("portal_token" = [])),
    responses((status = 200, body = PortalSession, description = "The token's access, and the provider's branding.")),
)]
async fn get_portal_session(
    State(gateway): State<Arc<Gateway>>,
    PortalAccess(access): PortalAccess,
    _: Query<NoParameters>,
) -> impl IntoResponse {
    let session = PortalSession {
        tenant: access.tenant.clone(),
        collections: access.collections.clone(),
        projection: access.projection.clone(),
        expires_at: access.expires_at,
        public_url: gateway.public_url.to_string(),
        branding: gateway.portal.branding(),
    };
    ([(CACHE_CONTROL, "no-store")], axum::Json(session))
}
