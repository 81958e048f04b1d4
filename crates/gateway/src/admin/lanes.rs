//! `GET /admin/lanes`, which reports each lane's lag, backlog and integrity, the number of workers,
//! this gateway's load, and the status of backups and imports.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use axum::{Json, extract::State, http::HeaderMap};
use scrollgate_log::{ConsumerGroup, Topic};
use scrollgate_web::{NoParameters, Query};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use utoipa::ToSchema;

use super::lane_copies::LaneCopy;
use crate::{Gateway, access::Admin, metrics::METRICS, shards::RequestOrigin};

/// How long to wait for the log. The rest of the report is most needed while the log is unreachable.
const LOG_TIMEOUT: Duration = Duration::from_secs(2);

static NODE_ID: LazyLock<String> = LazyLock::new(|| format!("{:08x}", rand::random::<u32>()));

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Lanes)]
pub struct LaneList {
    /// A random id that changes whenever the gateway restarts. It distinguishes gateways that share
    /// one address.
    node: String,
    /// The number of changes that this gateway has served since it started.
    served_changes: u64,
    /// The number of streams that are open on this gateway.
    streams: i64,
    /// The number of workers that are running, or `null` if the log does not answer. A worker that
    /// has died is counted for about 6 s more.
    workers: Option<usize>,
    /// Whether tenants and writers get 503 until an import is complete.
    // A shard that runs the first release sends neither this field nor the next two.
    #[serde(default)]
    awaits_import: bool,
    /// The age of the last full export that was saved, or `null` if there has been none.
    backup_age_seconds: Option<f64>,
    /// Whether `--backup-max-age` is set, and no backup is that recent.
    #[serde(default)]
    backup_overdue: bool,
    lanes: Vec<LaneInfo>,
}

/// The state of one lane in a gateway's local copy of the feeds.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Lane)]
struct LaneInfo {
    lane: u32,
    /// The shard that holds the lane, which is 0 in a deployment without shards.
    // A shard that runs the first release sends neither this field nor the next.
    #[serde(default)]
    shard: u32,
    /// Whether that shard has failed to answer. The other fields then say nothing about the lane.
    #[serde(default)]
    missing: bool,
    /// The number of batches that are waiting for the lane's writer, or `null` if it is not known.
    /// A source's transaction adds 1 until the lane's next write.
    backlog: Option<u64>,
    /// A number that rises by one with each change in the lane, or `null` if it is not known yet.
    sequence: Option<u64>,
    /// The time since the gateway last confirmed that it had all of the lane's changes, or `null`
    /// if it never has.
    lag_seconds: Option<f64>,
    /// Whether the gateway's copy of the lane is consistent, so that its feeds can be read.
    settled: bool,
    /// The number of feeds that are quarantined, plus the number of partitions that have lost
    /// records.
    damaged: usize,
    /// The workers that have a copy of the lane. `null` if no worker reports its copies, as on the
    /// embedded log and at format level 1, where every worker has every lane.
    copies: Option<Vec<LaneCopy>>,
    /// The gateways' snapshots of the lane, or `null` if snapshots are turned off.
    snapshots: Option<LaneSnapshots>,
}

/// What the lane's gateway found when it last listed the snapshots, which it does every minute.
#[derive(Serialize, Deserialize, ToSchema)]
struct LaneSnapshots {
    /// The age of the newest snapshot, or `null` if the gateway has found none.
    age_seconds: Option<f64>,
    /// Whether the lane could be saved, and yet has no snapshot from the last two intervals.
    overdue: bool,
}

/// Show the lanes
///
/// This gateway reports the lanes of its own shard, and asks one gateway of each other shard for
/// the rest. The lanes of a shard that does not respond within 3 s are `missing`, and not settled.
#[utoipa::path(
    get, path = "/admin/lanes", tag = "admin", security(("admin_token" = [])),
    responses((status = 200, body = LaneList, description = "The current state of every lane.")),
)]
pub async fn list_lanes(
    State(gateway): State<Arc<Gateway>>,
    _: Admin,
    origin: RequestOrigin,
    headers: HeaderMap,
    _: Query<NoParameters>,
) -> Json<LaneList> {
    let (own, others, workers, mut copies) = tokio::join!(
        own_lanes(&gateway),
        gateway.shards.get_status_from_others::<LaneList>(origin, "/admin/lanes", &headers),
        count_workers(&gateway, origin),
        list_copies(&gateway, origin),
    );
    let shard_of = |lane| lane % gateway.shards.settings.count();
    // Another shard's response also has placeholders, for the lanes that it does not hold.
    let others = others.into_iter().flat_map(|(shard, report)| {
        report.lanes.into_iter().filter(move |info| shard_of(info.lane) == shard)
    });
    let mut reported: BTreeMap<_, _> = others.chain(own).map(|info| (info.lane, info)).collect();
    let lanes = (0..gateway.view.lanes()).map(|lane| {
        let placeholder = || LaneInfo { lane, missing: true, ..LaneInfo::default() };
        let copies = copies.as_mut().map(|copies| copies.remove(&lane).unwrap_or_default());
        LaneInfo {
            shard: shard_of(lane),
            copies,
            ..reported.remove(&lane).unwrap_or_else(placeholder)
        }
    });
    Json(LaneList {
        node: NODE_ID.clone(),
        served_changes: METRICS.served_changes.get(),
        streams: METRICS.streams.get(),
        workers,
        awaits_import: gateway.control.awaits_import(),
        backup_age_seconds: gateway.control.backup_age().map(|age| age.as_secs_f64()),
        backup_overdue: gateway.control.is_backup_overdue(),
        lanes: lanes.collect(),
    })
}

/// Reports the lanes of this gateway's shard.
async fn own_lanes(gateway: &Gateway) -> Vec<LaneInfo> {
    let inboxes: Vec<_> = gateway.own_lanes().map(|lane| Topic::Inbox.partition(lane)).collect();
    let ends = timeout(LOG_TIMEOUT, gateway.services.log.high_watermarks(&inboxes)).await;
    let mut ends = ends.into_iter().flatten().flatten();
    let report = |lane| {
        let status = gateway.view.status(lane).borrow().clone();
        let inbox_end = ends.next().and_then(Result::ok).filter(|_| status.settled);
        LaneInfo {
            lane,
            backlog: inbox_end.map(|end| status.backlog(end)),
            sequence: status.last_commit.map(|commit| commit.sequence - commit.skipped),
            lag_seconds: status.confirmed_at.map(|at| at.elapsed().as_secs_f64()),
            settled: status.settled,
            damaged: status.quarantined + status.truncated.len(),
            snapshots: gateway.snapshots.as_ref().map(|snapshots| {
                let found = snapshots.of_lane(&gateway.view, lane);
                let age_seconds = found.age.map(|age| age.as_secs_f64());
                LaneSnapshots { age_seconds, overdue: found.is_overdue }
            }),
            ..LaneInfo::default()
        }
    };
    gateway.own_lanes().map(report).collect()
}

/// Another shard does not need the count, because it asks the log itself.
async fn count_workers(gateway: &Gateway, origin: RequestOrigin) -> Option<usize> {
    if origin == RequestOrigin::OtherShard {
        return None;
    }
    let count = gateway.services.log.count_members(ConsumerGroup::Writers);
    timeout(LOG_TIMEOUT, count).await.ok()?.ok()
}

/// Another shard does not need the copies either.
async fn list_copies(
    gateway: &Gateway,
    origin: RequestOrigin,
) -> Option<BTreeMap<u32, Vec<LaneCopy>>> {
    if origin == RequestOrigin::OtherShard || gateway.services.control.level() < 2 {
        return None;
    }
    timeout(LOG_TIMEOUT, gateway.lane_copies.list()).await.ok()?.ok()
}
