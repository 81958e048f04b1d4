//! The list of a tenant's feeds.

use std::sync::Arc;

use axum::{Json, extract::State};
use scrollgate_log::Proof;
use scrollgate_protocol::{CollectionName, Feed, FeedTag, Tenant};
use scrollgate_web::{NoParameters, Path, Problem, Query};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    Gateway,
    access::{Access, Admin},
};

#[derive(Serialize, ToSchema)]
pub struct Feeds {
    feeds: Vec<Checkpoint>,
}

#[derive(Serialize, ToSchema)]
struct Checkpoint {
    collection: String,
    cursor: String,
    count: u64,
    /// 32 hex digits.
    checksum: String,
}

/// List your feeds
#[utoipa::path(
    get, path = "/feed", tag = "feed", security(("key" = [])),
    responses((status = 200, body = Feeds, description = "The checkpoint of each collection that the key may read.")),
)]
pub async fn list_feeds(
    State(gateway): State<Arc<Gateway>>,
    access: Access,
    _: Query<NoParameters>,
) -> Result<Json<Feeds>, Problem> {
    list(&gateway, &access).await
}

/// List a tenant's feeds
#[utoipa::path(
    get, path = "/admin/tenants/{tenant}/feed", tag = "admin", security(("admin_token" = [])),
    params(("tenant" = String, Path)),
    responses((status = 200, body = Feeds, description = "The checkpoint of each collection.")),
)]
pub async fn list_feeds_on_behalf(
    State(gateway): State<Arc<Gateway>>,
    admin: Admin,
    Path(tenant): Path<Tenant>,
    _: Query<NoParameters>,
) -> Result<Json<Feeds>, Problem> {
    list(&gateway, &Access::on_behalf_of(tenant, admin)).await
}

async fn list(
    Gateway { control, view, .. }: &Gateway,
    access: &Access,
) -> Result<Json<Feeds>, Problem> {
    let lane = view.lane_of(&access.tenant);
    tokio::try_join!(control.catch_up(), view.catch_up(lane, Proof::Watermark))?;
    let feeds = view.read(|snapshot| {
        let checkpoint = |collection: &CollectionName| {
            let feed = Feed { tenant: access.tenant.clone(), collection: collection.clone() };
            let state = snapshot.feed(&feed)?;
            Ok(Checkpoint {
                collection: collection.to_string(),
                cursor: state.cursor(FeedTag::of(&feed)).to_string(),
                count: state.tally.count,
                checksum: state.tally.checksum.to_string(),
            })
        };
        control.collections().keys().filter(|name| access.may_read(name)).map(checkpoint).collect()
    })?;
    Ok(Json(Feeds { feeds }))
}
