use std::sync::Arc;

use axum::{Json, extract::State, response::IntoResponse};
use scrollgate_control::Catalog;
use scrollgate_protocol::Tenant;
use scrollgate_view::{Error, FeedId, View};
use scrollgate_web::{Code, ListParameters, Problem, Query, next_link, page_size};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Gateway, access::Admin};

/// A page also ends with the tenant that takes it past so many feeds.
const PAGE_FEEDS: usize = 50_000;

#[derive(Serialize, ToSchema)]
struct Tenants {
    tenants: Vec<TenantFeeds>,
}

#[derive(Serialize, ToSchema)]
struct TenantFeeds {
    tenant: String,
    feeds: Vec<FeedCount>,
}

#[derive(Serialize, ToSchema)]
struct FeedCount {
    collection: String,
    /// Live objects.
    count: u64,
}

/// List the tenants
#[utoipa::path(
    get, path = "/admin/tenants", tag = "admin", security(("admin_token" = [])),
    params(ListParameters),
    responses((status = 200, body = Tenants, description = "Those that have had a change, and were not erased since, by name. It continues through `Link`.")),
)]
pub async fn list_tenants(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    Query(ListParameters { cursor, limit }): Query<ListParameters>,
) -> Result<impl IntoResponse, Problem> {
    let after = cursor.as_deref().map(str::parse::<Tenant>).transpose();
    let after = after
        .map_err(|_| Code::InvalidCursor.because("take the cursor from the last page's Link"))?;
    let (size, view) = (page_size(limit)?, Arc::clone(&gateway.view));
    gateway.catch_up_everywhere().await?;
    let catalog = gateway.control.collections();

    let page = tokio::task::spawn_blocking(move || page(&view, &catalog, after.as_ref(), size));
    let (tenants, has_more) = page.await.map_err(Problem::retry_later)??;
    let last = tenants.last().filter(|_| has_more);
    let next = last.map(|last| ListParameters { cursor: Some(last.tenant.clone()), limit });
    Ok((next_link(next), Json(Tenants { tenants })))
}

fn page(
    view: &View,
    catalog: &Catalog,
    after: Option<&Tenant>,
    size: usize,
) -> Result<(Vec<TenantFeeds>, bool), Error> {
    view.read(|snapshot| {
        (0..view.lanes()).try_for_each(|lane| snapshot.lane(lane).map(drop))?;
        let mut tenants = Vec::<TenantFeeds>::new();
        let first = after.map_or_else(Vec::new, |tenant| [tenant.as_bytes(), b"\x01"].concat());
        for (feeds, feed) in snapshot.feeds(&first)?.enumerate() {
            let (FeedId { feed, incarnation }, state) = feed?;
            if state.is_blank() || catalog.live(&feed.collection, incarnation).is_none() {
                continue;
            }
            let count =
                FeedCount { collection: feed.collection.to_string(), count: state.tally.count };
            let is_full = tenants.len() == size || (feeds >= PAGE_FEEDS && !tenants.is_empty());
            match tenants.last_mut() {
                Some(last) if last.tenant == *feed.tenant => last.feeds.push(count),
                _ if is_full => return Ok((tenants, true)),
                _ => tenants
                    .push(TenantFeeds { tenant: feed.tenant.to_string(), feeds: vec![count] }),
            }
        }
        Ok((tenants, false))
    })
}
