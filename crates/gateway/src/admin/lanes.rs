use std::sync::{Arc, LazyLock};

use axum::{Json, extract::State};
use scrollgate_web::{NoParameters, Query};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Gateway, access::Admin, metrics::METRICS};

static NODE: LazyLock<String> = LazyLock::new(|| format!("{:08x}", rand::random::<u32>()));

#[derive(Serialize, ToSchema)]
pub struct Lanes {
    /// Random for each start. It tells gateways behind one address apart.
    node: String,
    /// By this gateway, since its start.
    served_changes: u64,
    streams: i64,
    lanes: Vec<Lane>,
}

#[derive(Serialize, ToSchema)]
struct Lane {
    lane: u32,
    /// Rises by one with each change.
    sequence: Option<u64>,
    /// Time since this gateway was last known to have all of the lane.
    lag_seconds: Option<f64>,
    /// Whether it can be read.
    settled: bool,
    /// Feeds and partitions that disagree with their writer.
    damaged: usize,
}

/// Show this gateway's lanes
#[utoipa::path(
    get, path = "/admin/lanes", tag = "admin", security(("admin_token" = [])),
    responses((status = 200, body = Lanes, description = "As they are now, also while the log is out of reach.")),
)]
pub async fn list_lanes(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    _: Query<NoParameters>,
) -> Json<Lanes> {
    let lanes = (0..gateway.view.lanes()).map(|lane| {
        let status = gateway.view.status(lane).borrow().clone();
        Lane {
            lane,
            sequence: status.position.map(|position| position.sequence),
            lag_seconds: status.confirmed_at.map(|at| at.elapsed().as_secs_f64()),
            settled: status.settled,
            damaged: status.quarantined + status.short.len(),
        }
    });
    Json(Lanes {
        node: NODE.clone(),
        served_changes: METRICS.served.get(),
        streams: METRICS.streams.get(),
        lanes: lanes.collect(),
    })
}
