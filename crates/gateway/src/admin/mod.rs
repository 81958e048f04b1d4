//! The admin routes. Each takes [`Admin`](crate::access::Admin) first, which checks the token.

mod collections;
mod damage;
mod export;
mod feeds;
mod keys;
mod lanes;
mod rejects;
mod tenants;

use std::sync::Arc;

use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{Gateway, console, feed, hints};

/// For other shards alone.
pub fn shard_routes() -> axum::Router<Arc<Gateway>> {
    axum::Router::new().route("/occupant/{name}", axum::routing::get(collections::show_occupant))
}

pub fn routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new()
        .routes(routes!(collections::list_collections))
        .routes(routes!(
            collections::get_collection,
            collections::put_collection,
            collections::remove_collection
        ))
        .routes(routes!(damage::list_damage))
        .routes(routes!(export::export))
        .routes(routes!(export::import))
        .routes(routes!(feeds::empty_feed))
        .routes(routes!(feeds::put_feed_state))
        .routes(routes!(feeds::erase_tenant))
        .routes(routes!(keys::create_key, keys::list_keys))
        .routes(routes!(keys::revoke_key))
        .routes(routes!(lanes::list_lanes))
        .routes(routes!(console::console))
        .routes(routes!(console::console_file))
        .routes(routes!(rejects::list_rejects))
        .routes(routes!(tenants::list_tenants))
        .merge(feed::routes_on_behalf())
        .merge(hints::routes_on_behalf())
}
