//! The admin API. The listener's middleware checks the operator's role and records the event. Every
//! handler takes [`Admin`](crate::access::Admin), so it cannot be reached without that check.

mod backup;
mod collections;
mod damage;
mod export;
mod feeds;
mod import;
pub mod keys;
mod lane_copies;
mod lanes;
mod operators;
mod partner_keys;
mod projections;
mod rejects;
mod restore;
mod tenant_alias;
mod tenants;

use std::sync::Arc;

use utoipa_axum::{router::OpenApiRouter, routes};

pub use self::restore::ImportPart;
pub use self::{
    lane_copies::LaneCopies, operators::index_event, rejects::index_reject,
    tenant_alias::with_tenant_alias,
};
use crate::{Gateway, feed, hints, portal};

/// Returns the routes that only other shards call. They are not part of the OpenAPI document.
pub fn shard_routes() -> axum::Router<Arc<Gateway>> {
    axum::Router::new()
        .route("/occupant/{name}", axum::routing::get(collections::get_tenant_with_objects))
}

/// Returns the admin API, for the private listener.
pub fn routes() -> OpenApiRouter<Arc<Gateway>> {
    OpenApiRouter::new()
        .routes(routes!(collections::list_collections))
        .routes(routes!(
            collections::get_collection,
            collections::put_collection,
            collections::remove_collection
        ))
        .routes(routes!(projections::list_projections))
        .routes(routes!(
            projections::get_projection,
            projections::put_projection,
            projections::remove_projection
        ))
        .routes(routes!(damage::list_damage))
        .routes(routes!(export::export))
        .routes(routes!(import::import))
        .routes(routes!(backup::create_backup))
        .routes(routes!(backup::report_saved_backup))
        .merge(restore::routes())
        .routes(routes!(feeds::empty_feed))
        .routes(routes!(feeds::put_feed_state))
        .routes(routes!(feeds::erase_tenant))
        .routes(routes!(keys::create_key, keys::list_keys))
        .routes(routes!(keys::revoke_key))
        .routes(routes!(partner_keys::create_partner_key, partner_keys::list_partner_keys))
        .routes(routes!(partner_keys::change_partner_key, partner_keys::revoke_partner_key))
        .routes(routes!(lanes::list_lanes))
        .routes(routes!(operators::list_events))
        .routes(routes!(operators::whoami))
        .routes(routes!(rejects::list_rejects))
        .routes(routes!(tenants::list_tenants))
        .merge(crate::consumers::admin_routes())
        .merge(feed::routes_on_behalf())
        .merge(hints::routes_on_behalf())
        .merge(portal::admin_routes())
}
