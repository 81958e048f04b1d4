//! A worker's periodic jobs: updating the lanes' metrics, trimming the inbox, compacting the embedded
//! log, and keeping each feed topic's settings in line with its collection.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use scrollgate_log::{Lane, Offset, Topic, hanging::LastStableOffset};
use scrollgate_runtime::BoxError;
use scrollgate_services::Services;
use scrollgate_view::LaneState;

use crate::{lanes::LaneSupervisor, metrics::METRICS};

const METRICS_INTERVAL: Duration = Duration::from_secs(2);
/// Measuring open transactions queries every partition. So that its cost does not grow with the number of
/// collections, it waits one [`METRICS_INTERVAL`] for every so many, up to [`MAX_ROUNDS`].
const COLLECTIONS_PER_ROUND: usize = 50;
const MAX_ROUNDS: usize = 10;
const TRIM_INTERVAL: Duration = Duration::from_secs(10);
const TOPIC_SETTINGS_INTERVAL: Duration = Duration::from_mins(1);

/// Runs all the jobs concurrently, and never returns. A job that fails runs again at its next interval.
pub async fn run(services: Services, lanes: Arc<LaneSupervisor>) {
    let update_metrics = async {
        let mut blocked_since = BlockedSince::new();
        for round in 0_usize.. {
            // After an error the gauges keep their previous values.
            let _ = measure_backlog(&services).await;
            let rounds = services.control.catalog().len().div_ceil(COLLECTIONS_PER_ROUND);
            if round.is_multiple_of(rounds.clamp(1, MAX_ROUNDS)) {
                let _ = measure_open_transactions(&services, &mut blocked_since).await;
            }
            count_loading_projections(&services);
            tokio::time::sleep(METRICS_INTERVAL).await;
        }
    };
    let trim = async {
        let mut trimmed_to = BTreeMap::new();
        loop {
            log_failure(trim_inbox(&services, &lanes, &mut trimmed_to).await);
            tokio::time::sleep(TRIM_INTERVAL.min(services.retention_interval)).await;
        }
    };
    let sync_settings = async {
        loop {
            tokio::time::sleep(TOPIC_SETTINGS_INTERVAL).await;
            // The settings apply to whole topics, so one worker is enough: the owner of lane 0.
            if lanes.owns(0) {
                log_failure(sync_topic_history(&services).await);
            }
        }
    };
    let compact = async {
        loop {
            log_failure(compact_feeds(&services).await);
            tokio::time::sleep(services.retention_interval).await;
        }
    };
    tokio::join!(update_metrics, trim, sync_settings, compact);
}

fn log_failure(result: Result<(), BoxError>) {
    if let Err(error) = result {
        tracing::warn!("{error}");
    }
}

/// Returns the offset of the lane's last decided inbox record, according to this node's view.
fn last_decided(services: &Services, lane: Lane) -> Option<Offset> {
    services.view.status(lane).borrow().last_decided()
}

/// Updates the gauge of undecided inbox records. Every worker measures every lane, so that a lane
/// without a writer is reported too.
async fn measure_backlog(services: &Services) -> Result<(), BoxError> {
    let ends = services.log.high_watermarks(&Topic::Inbox.partitions(services.log.lanes())).await?;
    for (lane, end) in (0..).zip(ends) {
        if let Some(backlog) = end.ok().and_then(|end| services.view.backlog(lane, end)) {
            METRICS.backlog.with_label_values(&[lane.to_string()]).set(backlog.cast_signed());
        }
    }
    Ok(())
}

/// Updates each settled lane's gauge of the projections that are loading.
fn count_loading_projections(Services { log, control, view, .. }: &Services) {
    let catalog = control.catalog();
    let established = view.established();
    for lane in 0..log.lanes() {
        let status = view.status(lane).borrow().clone();
        if status.settled {
            let state = LaneState::of(&status);
            let loading = catalog.values().flat_map(|collection| {
                collection
                    .projections
                    .values()
                    .filter(|stored| !state.covers(&collection.name, stored))
            });
            let gauge = METRICS.projections_loading.with_label_values(&[lane.to_string()]);
            gauge.set(loading.count() as i64);
        } else if !established.contains(&lane) {
            // This fails only if the series does not exist.
            let _ = METRICS.projections_loading.remove_label_values(&[lane.to_string()]);
        }
    }
}

/// For each partition that an open transaction is blocking, when it was first seen blocked at its
/// current last stable offset.
type BlockedSince = BTreeMap<LastStableOffset, Instant>;

/// Updates each lane's gauge with the longest time for which one of its partitions has been blocked at
/// the same offset.
async fn measure_open_transactions(
    services: &Services,
    blocked_since: &mut BlockedSince,
) -> Result<(), BoxError> {
    let Services { log, control, .. } = services;
    let feeds = control.catalog().keys().cloned().map(Topic::Feed).collect::<Vec<_>>();
    let topics = feeds.iter().chain([&Topic::Inbox, &Topic::Positions]);
    let partitions: Vec<_> = topics.flat_map(|topic| topic.partitions(log.lanes())).collect();
    let stable_offsets = LastStableOffset::fetch(&**log, &partitions).await?;
    let previous = std::mem::take(blocked_since);
    let mut seconds_by_lane = vec![0; log.lanes() as usize];
    for stable in stable_offsets.into_iter().flatten().filter(|stable| stable.is_blocked) {
        let since = previous.get(&stable).copied().unwrap_or_else(Instant::now);
        let longest = &mut seconds_by_lane[stable.partition.lane as usize];
        *longest = since.elapsed().as_secs().max(*longest);
        blocked_since.insert(stable, since);
    }
    for (lane, seconds) in seconds_by_lane.into_iter().enumerate() {
        METRICS.open_transaction.with_label_values(&[lane.to_string()]).set(seconds.cast_signed());
    }
    Ok(())
}

/// Deletes the decided inbox records of this worker's lanes. The last decided record is kept, because
/// the next writer reads it to check that the inbox has not been recreated.
async fn trim_inbox(
    services: &Services,
    lanes: &LaneSupervisor,
    trimmed_to: &mut BTreeMap<Lane, Offset>,
) -> Result<(), BoxError> {
    for lane in (0..services.log.lanes()).filter(|&lane| lanes.owns(lane)) {
        if let Some(offset) = last_decided(services, lane)
            && trimmed_to.get(&lane) != Some(&offset)
        {
            services.log.trim_inbox(lane, offset).await?;
            lanes.direct.note_trimmed(lane, offset);
            trimmed_to.insert(lane, offset);
        }
    }
    Ok(())
}

/// Compacts the feed topics of the embedded log. This has no effect on Kafka, which compacts its topics
/// itself.
async fn compact_feeds(Services { log, control, .. }: &Services) -> Result<(), BoxError> {
    let collections = control.catalog();
    for name in collections.keys().chain(collections.removed_names()) {
        // Read the setting again, because compacting the earlier collections can take a long time. A
        // removed collection keeps no history.
        let history = control.catalog().get(name).map(|collection| collection.history.duration());
        log.compact(name, history.unwrap_or_default()).await?;
    }
    Ok(())
}

/// Sets each feed topic's history to its collection's `history`. Changing that setting updates both
/// the feed topic and the control topic, so an interrupted change can leave them with different values.
async fn sync_topic_history(services: &Services) -> Result<(), BoxError> {
    for name in services.control.catalog().keys() {
        services.control.catch_up().await?;
        if let Some(collection) = services.control.catalog().get(name) {
            match services.log.set_history(name, collection.history.duration()).await {
                // The topic monitor reports this, and it must not hold up the other collections.
                Err(scrollgate_log::Error::BadTopic(_)) => {}
                result => result?,
            }
        }
    }
    Ok(())
}
