//! The admin routes that empty a feed, set its loading state, and erase a tenant.
//!
//! Each appends a command to the inbox, so that the lane's writer applies it in order with the
//! tenant's changes.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode};
use scrollgate_log::format::CommandAction;
use scrollgate_protocol::Tenant;
use scrollgate_web::{Json, NoParameters, Path, Problem, Query};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::{Gateway, access::Admin};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = FeedState)]
pub struct LoadingState {
    /// Whether the provider is still filling the feed. While this is `true`, the tenant gets 503
    /// for it.
    loading: bool,
}

/// Appends a command to the inbox, and returns 202 once it is durable.
async fn submit_command(
    gateway: &Gateway,
    tenant: Tenant,
    action: CommandAction,
) -> Result<StatusCode, Problem> {
    let inbox = &gateway.services.inbox;
    inbox.append(inbox.encode_command(tenant, action)).await?;
    Ok(StatusCode::ACCEPTED)
}

/// Empty a feed
///
/// Removes the feed's objects and their stored versions, expires its cursors, and puts it in the
/// loading state. Then send the objects again, and set `loading` to `false` with `PUT
/// /admin/tenants/{tenant}/feed/{collection}/state`.
#[utoipa::path(
    delete, path = "/admin/tenants/{tenant}/feed/{collection}", tag = "admin",
    security(("admin_token" = [])),
    params(("tenant" = String, Path), ("collection" = String, Path)),
    responses((
        status = 202,
        description = "The request is durable, and will be applied in order with the tenant's \
                       changes.",
    )),
)]
pub async fn empty_feed(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path((tenant, name)): Path<(Tenant, String)>,
    _: Query<NoParameters>,
) -> Result<StatusCode, Problem> {
    let collection = super::collections::current_collection(&gateway, &name).await?;
    submit_command(
        &gateway,
        tenant,
        CommandAction::Empty(collection.name.clone(), collection.incarnation),
    )
    .await
}

/// Set a feed's loading state
#[utoipa::path(
    put, path = "/admin/tenants/{tenant}/feed/{collection}/state", tag = "admin",
    security(("admin_token" = [])),
    params(("tenant" = String, Path), ("collection" = String, Path)),
    request_body = LoadingState,
    responses((
        status = 202,
        description = "The request is durable, and will be applied in order with the tenant's \
                       changes.",
    )),
)]
pub async fn put_feed_state(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path((tenant, name)): Path<(Tenant, String)>,
    _: Query<NoParameters>,
    Json(LoadingState { loading }): Json<LoadingState>,
) -> Result<StatusCode, Problem> {
    let collection = super::collections::current_collection(&gateway, &name).await?;
    let action =
        CommandAction::SetLoading(collection.name.clone(), collection.incarnation, loading);
    submit_command(&gateway, tenant, action).await
}

/// Erase a tenant
#[utoipa::path(
    delete, path = "/admin/tenants/{tenant}", tag = "admin", security(("admin_token" = [])),
    params(("tenant" = String, Path)),
    responses((
        status = 202,
        description = "The tenant's keys are revoked and its hint endpoints are removed. Its feeds \
                       will be emptied.",
    )),
)]
pub async fn erase_tenant(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Path(tenant): Path<Tenant>,
    _: Query<NoParameters>,
) -> Result<StatusCode, Problem> {
    gateway.control.erase_tenant(&tenant).await?;
    let accepted = submit_command(&gateway, tenant.clone(), CommandAction::Erase).await?;
    gateway.erase_consumers(&tenant).await?;
    Ok(accepted)
}
