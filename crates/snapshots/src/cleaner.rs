//! Removes old snapshots and abandoned uploads, and sets the metrics that describe the store.
//!
//! Every node cleans all series, including those of lanes that it does not follow, and those that no node
//! saves any more. Erased data therefore leaves the store for as long as any node can reach it.

use std::sync::Arc;

use scrollgate_view::View;

use crate::{
    LaneSnapshots, Snapshots,
    format::Series,
    inventory::Inventory,
    metrics::{METRICS, count_failure},
};

pub async fn run(snapshots: Arc<Snapshots>, view: Arc<View>) {
    loop {
        match snapshots.inventory().await {
            Ok(inventory) => {
                note_newest(&snapshots, &inventory, &view);
                remove_obsolete(&snapshots, &inventory).await;
            }
            Err(error) => tracing::warn!("could not list the snapshots; will retry: {error}"),
        }
        measure(&snapshots, &view);
        tokio::time::sleep(snapshots.schedule.next_check()).await;
    }
}

async fn remove_obsolete(snapshots: &Snapshots, inventory: &Inventory) {
    let mut last_error = None;
    for name in inventory.obsolete() {
        if let Err(error) = snapshots.remove(name).await {
            count_failure("remove");
            last_error = Some(error);
        }
    }
    if let Some(error) = last_error {
        tracing::warn!("could not remove an old snapshot; will retry: {error}");
    }
}

fn note_newest(snapshots: &Snapshots, inventory: &Inventory, view: &View) {
    let newest = (0..view.lanes()).filter_map(|lane| {
        Some((lane, inventory.current(Series::new(lane, view.copy_kind())).next()?.time))
    });
    *snapshots.newest.lock() = newest.collect();
}

/// Sets the gauges. This also runs while the store cannot be listed, so that the ages keep rising.
fn measure(snapshots: &Snapshots, view: &View) {
    let mut overdue_lanes = 0;
    for lane in 0..view.lanes() {
        let LaneSnapshots { age, is_overdue } = snapshots.of_lane(view, lane);
        match age.filter(|_| view.copyable_as_of(lane).is_some()) {
            Some(age) => METRICS.age.with_label_values(&[lane.to_string()]).set(age.as_secs_f64()),
            None => _ = METRICS.age.remove_label_values(&[lane.to_string()]),
        }
        overdue_lanes += i64::from(is_overdue);
    }
    METRICS.overdue_lanes.set(overdue_lanes);
}
