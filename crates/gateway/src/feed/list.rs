//! The list of a tenant's feeds.

use std::sync::Arc;

use axum::{Json, extract::State};
use scrollgate_control::Collection;
use scrollgate_protocol::{Feed, FeedTag, Tally, Tenant};
use scrollgate_view::{Error, FeedId};
use scrollgate_web::{NoParameters, Path, Problem, Query};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    Gateway,
    access::{Access, Admin},
};

#[derive(Serialize, ToSchema)]
pub struct Feeds {
    feeds: Vec<Listed>,
}

#[derive(Default, Serialize, ToSchema)]
struct Listed {
    collection: String,
    /// Left out for a feed that is loading or damaged.
    #[serde(flatten)]
    checkpoint: Option<Checkpoint>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    loading: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    damaged: bool,
}

#[derive(Serialize, ToSchema)]
struct Checkpoint {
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

async fn list(gateway: &Gateway, access: &Access) -> Result<Json<Feeds>, Problem> {
    gateway.check_is_here(&access.tenant)?;
    let collections = gateway.fresh_collections(&access.tenant).await?;
    let feeds = gateway.view.read(|snapshot| {
        let describe = |collection: &Arc<Collection>| {
            let feed = Feed { tenant: access.tenant.clone(), collection: collection.name.clone() };
            let (tag, mut listed) = (
                FeedTag::of(&feed),
                Listed { collection: collection.name.to_string(), ..Listed::default() },
            );
            let state = match snapshot.feed(&FeedId { feed, incarnation: collection.incarnation }) {
                Err(Error::Damaged) => return Ok(Listed { damaged: true, ..listed }),
                state => state?,
            };
            listed.loading = collection.loading || state.horizon.loading;
            if !listed.loading || access.is_provider() {
                let (cursor, Tally { count, checksum }) =
                    (state.cursor(tag).to_string(), state.tally);
                listed.checkpoint =
                    Some(Checkpoint { cursor, count, checksum: checksum.to_string() });
            }
            Ok(listed)
        };
        collections.values().filter(|it| access.may_read(&it.name)).map(describe).collect()
    })?;
    Ok(Json(Feeds { feeds }))
}
