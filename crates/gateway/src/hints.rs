//! The routes that add, list and remove hint endpoints. Each exists once for tenants, and once for
//! the provider on a tenant's behalf. The hints themselves are sent by the `hints` crate.

use std::{collections::BTreeSet, sync::Arc};

use axum::{
    Extension,
    extract::State,
    http::{StatusCode, header::CACHE_CONTROL},
    response::{IntoResponse, Response},
};
use scrollgate_control::{self as control, EndpointId, EndpointOptions, HintBody, ProjectionName};
use scrollgate_hints::{Attempt, DeliveryState, check_secret, new_secret};
use scrollgate_protocol::{CollectionName, Tenant, Timestamp};
use scrollgate_web::{Code, EventSubject, Json, NoParameters, Path, Problem, Query, TokenRole};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    Gateway,
    access::{Access, Admin, KeyAccess, TenantHeader, vary_by_tenant},
};

pub fn routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new()
        .routes(routes!(add_hint, list_hints))
        .routes(routes!(remove_hint))
        .layer(vary_by_tenant())
}

pub fn routes_on_behalf() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new()
        .routes(routes!(add_hint_on_behalf, list_hints_on_behalf))
        .routes(routes!(remove_hint_on_behalf))
}

/// A hint endpoint to add.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewEndpoint {
    /// The URL to which hints are sent. It must resolve to a public address, unless the operator
    /// has allowed its network.
    url: String,
    /// The collections whose changes trigger a hint. The default is every collection that the
    /// credential may read.
    #[schema(value_type = Option<Vec<String>>)]
    collections: Option<BTreeSet<CollectionName>>,
    /// The body of each hint. By default a hint has no body. With `json` the body is `{}`, for
    /// verifiers that insist on parsing JSON.
    body: Option<HintBody>,
    /// Your own secret for signing the hints: `whsec_`, followed by 24 to 64 random bytes in padded
    /// base64. By default a secret is generated.
    secret: Option<String>,
    /// Sends hints only for changes to this projection. Only the provider can choose it. A tenant's endpoint
    /// has the projection of its credential.
    #[schema(value_type = Option<String>)]
    projection: Option<ProjectionName>,
}

/// A URL that receives a hint whenever one of the tenant's feeds changes.
#[derive(Serialize, ToSchema)]
#[schema(as = Endpoint)]
struct EndpointInfo {
    id: String,
    /// The secret for verifying the hints' signatures. It is returned only once, when the endpoint
    /// is added.
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<String>,
    url: String,
    /// The collections whose changes trigger a hint, or `null` for all collections.
    #[schema(value_type = Option<Vec<String>>)]
    collections: Option<BTreeSet<CollectionName>>,
    body: HintBody,
    /// The projection whose changes trigger a hint. It is absent if the endpoint has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    projection: Option<ProjectionName>,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
    state: EndpointState,
    /// The result of the latest delivery attempt. While attempts keep having the same result, its
    /// time is updated only once a minute.
    last_outcome: Option<Attempt>,
}

/// The delivery state of a hint endpoint.
///
/// - `active`: The last attempt succeeded, or no attempt has finished yet.
/// - `failing`: The last attempt failed, and is being retried.
/// - `disabled`: The endpoint responded with 410, or failed for three days. To enable it, remove it
///   and add it again.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum EndpointState {
    Active,
    Failing,
    Disabled,
}

impl EndpointInfo {
    fn new(endpoint: &control::Endpoint, delivery: Option<DeliveryState>) -> Self {
        let EndpointOptions { url, collections, body, projection, .. } = endpoint.options.clone();
        Self {
            id: endpoint.id.clone(),
            secret: None,
            url,
            collections,
            body,
            projection,
            created_at: endpoint.created_at,
            state: match delivery {
                Some(DeliveryState { disabled: true, .. }) => EndpointState::Disabled,
                Some(DeliveryState { failing_since: Some(_), .. }) => EndpointState::Failing,
                _ => EndpointState::Active,
            },
            last_outcome: delivery.map(|delivery| delivery.last),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Endpoints)]
struct EndpointList {
    hints: Vec<EndpointInfo>,
}

impl EndpointList {
    /// Cuts each URL down to its origin, because its user name, path or query may be a secret.
    fn hide_urls(&mut self) {
        for EndpointInfo { url, .. } in &mut self.hints {
            let origin = url::Url::parse(url).map(|url| url.origin().ascii_serialization());
            *url = origin.unwrap_or_default() + "/…";
        }
    }
}

impl IntoResponse for EndpointList {
    fn into_response(self) -> Response {
        ([(CACHE_CONTROL, "no-store")], axum::Json(self)).into_response()
    }
}

/// Converts an error for a tenant. An error from the log can name topics and brokers, so it is
/// logged, and the tenant gets a general message instead.
pub fn hide_log_details(error: control::Error) -> Problem {
    let control::Error::Log(error) = error else { return error.into() };
    tracing::warn!(%error, "a request failed");
    Problem::retry_later("the change could not be stored")
}

impl Gateway {
    /// Returns whether the credential may list and remove an endpoint. It must be able to read everything
    /// that causes a hint, because the endpoint's last outcome shows when that has changed.
    fn may_manage(&self, access: &Access, endpoint: &EndpointOptions) -> bool {
        let catalog = self.control.catalog();
        let named = endpoint.collections.iter().flatten().filter_map(|name| catalog.get(name));
        let mut private = named.filter(|collection| collection.private && !endpoint.omits_private);
        let sees_private = access.visibility().sees_private();
        access.covers(&endpoint.collections)
            && (access.projection.is_none() || access.projection == endpoint.projection)
            && (sees_private || private.next().is_none())
    }

    async fn add_hint(&self, access: &Access, new: NewEndpoint) -> Result<Response, Problem> {
        if new.collections.as_ref().is_some_and(BTreeSet::is_empty) {
            return Err(Code::InvalidRequest
                .because("collections is empty; omit it to select all collections"));
        }
        for name in new.collections.iter().flatten() {
            self.readable_collection(access, name).await?;
        }
        if new.projection.is_some() && new.projection != access.projection && !access.is_provider()
        {
            return Err(Code::InvalidRequest
                .because("only the provider can choose an endpoint's `projection`; omit it"));
        }
        if let Some(secret) = &new.secret {
            check_secret(secret).map_err(|reason| Code::InvalidRequest.because(reason))?;
        }
        let secret = new.secret.unwrap_or_else(new_secret);
        let url = self.hints.check_url(&new.url).await;
        let collections = new.collections.or_else(|| access.collections.clone());
        let options = EndpointOptions {
            url: url.map_err(|reason| Code::InvalidRequest.because(reason))?,
            projection: new.projection.or_else(|| access.projection.clone()),
            omits_private: collections.is_some() && !access.visibility().sees_private(),
            collections,
            body: new.body.unwrap_or_default(),
            // An endpoint that was added with a key ends when the key expires or is revoked.
            key: access.key_id().map(Into::into),
        };
        let added = self.control.add_endpoint(access.tenant.clone(), secret, options).await;
        let added = added.map_err(hide_log_details)?;
        if access.is_portal()
            && let Err(problem) = self.recheck_portal_token(access).await
        {
            self.control.remove_endpoint(&added.endpoint_id()).await.map_err(hide_log_details)?;
            return Err(problem);
        }
        let subject = Extension(EventSubject::target(&added.id));
        let body =
            EndpointInfo { secret: Some(added.secret.clone()), ..EndpointInfo::new(&added, None) };
        Ok((StatusCode::CREATED, [(CACHE_CONTROL, "no-store")], subject, axum::Json(body))
            .into_response())
    }

    async fn list_hints(&self, access: &Access) -> Result<EndpointList, Problem> {
        tokio::try_join!(self.control.catch_up(), self.hints.catch_up())?;
        let endpoints = self.control.endpoints(&access.tenant);
        let visible =
            endpoints.iter().filter(|it| access.owns(it) && self.may_manage(access, &it.options));
        let hints = visible
            .map(|endpoint| {
                EndpointInfo::new(endpoint, self.hints.delivery_state(&endpoint.endpoint_id()))
            })
            .collect();
        Ok(EndpointList { hints })
    }

    async fn remove_hint(&self, access: &Access, id: String) -> Result<StatusCode, Problem> {
        self.control.catch_up().await?;
        let endpoint_id = EndpointId { tenant: access.tenant.clone(), id };
        let is_visible = self
            .control
            .endpoints(&access.tenant)
            .iter()
            .filter(|endpoint| endpoint.id == endpoint_id.id && access.owns(endpoint))
            .any(|endpoint| self.may_manage(access, &endpoint.options));
        if !is_visible {
            return Err(Code::NotFound.because(
                "there is no hint endpoint with that id; list the endpoints to see their ids",
            ));
        }
        self.control.remove_endpoint(&endpoint_id).await.map_err(hide_log_details)?;
        Ok(StatusCode::NO_CONTENT)
    }
}

/// Add a hint endpoint
///
/// A hint is a signed webhook without data. It notifies you that a feed has changed, so that you do
/// not have to poll. With a partner key and no `Scrollgate-Tenant`, the endpoint covers all of the
/// key's tenants.
#[utoipa::path(
    post, path = "/hints", tag = "hints", security(("key" = [])),
    params(TenantHeader),
    request_body = NewEndpoint,
    responses((
        status = 201, body = EndpointInfo,
        description = "The new endpoint, including its secret. A first hint is sent to it \
                       immediately.",
    )),
)]
async fn add_hint(
    State(gateway): State<Arc<Gateway>>,
    KeyAccess(access): KeyAccess,
    _: Query<NoParameters>,
    Json(new): Json<NewEndpoint>,
) -> Result<Response, Problem> {
    gateway.add_hint(&access, new).await
}

/// List your hint endpoints
#[utoipa::path(
    get, path = "/hints", tag = "hints", security(("key" = [])),
    params(TenantHeader),
    responses((
        status = 200, body = EndpointList,
        description = "The endpoints whose collections the credential may read, oldest first.",
    )),
)]
async fn list_hints(
    State(gateway): State<Arc<Gateway>>,
    KeyAccess(access): KeyAccess,
    _: Query<NoParameters>,
) -> Result<EndpointList, Problem> {
    gateway.list_hints(&access).await
}

/// Remove a hint endpoint
#[utoipa::path(
    delete, path = "/hints/{id}", tag = "hints", security(("key" = [])),
    params(("id" = String, Path, description = "The endpoint's id."), TenantHeader),
    responses((status = 204, description = "The endpoint has been removed.")),
)]
async fn remove_hint(
    State(gateway): State<Arc<Gateway>>,
    KeyAccess(access): KeyAccess,
    Path(id): Path<String>,
    _: Query<NoParameters>,
) -> Result<StatusCode, Problem> {
    gateway.remove_hint(&access, id).await
}

/// Add a hint endpoint for a tenant
#[utoipa::path(
    post, path = "/admin/tenants/{tenant}/hints", tag = "admin", security(("admin_token" = [])),
    params(("tenant" = String, Path)),
    request_body = NewEndpoint,
    responses((
        status = 201, body = EndpointInfo,
        description = "The new endpoint, including its secret. It is not tied to a key, so \
                       revoking a key does not remove it.",
    )),
)]
async fn add_hint_on_behalf(
    State(gateway): State<Arc<Gateway>>,
    admin: Admin,
    Path(tenant): Path<Tenant>,
    _: Query<NoParameters>,
    Json(new): Json<NewEndpoint>,
) -> Result<Response, Problem> {
    gateway.add_hint(&Access::on_behalf_of(tenant, admin), new).await
}

/// List a tenant's hint endpoints
#[utoipa::path(
    get, path = "/admin/tenants/{tenant}/hints", tag = "admin", security(("admin_token" = [])),
    params(("tenant" = String, Path)),
    responses((
        status = 200, body = EndpointList,
        description = "The tenant's endpoints, oldest first. The role `support` gets only the origin \
                       of each URL.",
    )),
)]
async fn list_hints_on_behalf(
    State(gateway): State<Arc<Gateway>>,
    admin: Admin,
    Path(tenant): Path<Tenant>,
    _: Query<NoParameters>,
) -> Result<EndpointList, Problem> {
    let role = admin.0.role;
    let mut list = gateway.list_hints(&Access::on_behalf_of(tenant, admin)).await?;
    if role != TokenRole::Admin {
        list.hide_urls();
    }
    Ok(list)
}

/// Remove a tenant's hint endpoint
#[utoipa::path(
    delete, path = "/admin/tenants/{tenant}/hints/{id}", tag = "admin",
    security(("admin_token" = [])),
    params(("tenant" = String, Path), ("id" = String, Path, description = "The endpoint's id.")),
    responses((status = 204, description = "The endpoint has been removed.")),
)]
async fn remove_hint_on_behalf(
    State(gateway): State<Arc<Gateway>>,
    admin: Admin,
    Path((tenant, id)): Path<(Tenant, String)>,
    _: Query<NoParameters>,
) -> Result<StatusCode, Problem> {
    gateway.remove_hint(&Access::on_behalf_of(tenant, admin), id).await
}
