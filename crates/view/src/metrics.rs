//! The view's Prometheus metrics.

use std::sync::LazyLock;

use prometheus::{
    GaugeVec, IntCounter, IntGaugeVec, register_gauge_vec, register_int_counter,
    register_int_gauge_vec,
};

/// Each metric is described by its help text in [`register`].
pub struct Metrics {
    pub lag: GaugeVec,
    pub settled: IntGaugeVec,
    pub mismatched_feeds: IntGaugeVec,
    pub truncated_partitions: IntGaugeVec,
    pub applied: IntCounter,
    pub pruned: IntCounter,
    pub rebuilds: IntCounter,
    pub used_bytes: prometheus::IntGauge,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("names are unique"));

fn register() -> prometheus::Result<Metrics> {
    let by_lane = |name: &str, help: &str| register_int_gauge_vec!(name, help, &["lane"]);
    Ok(Metrics {
        lag: register_gauge_vec!(
            "scrollgate_view_lag_seconds",
            "Time since the view was last confirmed to be up to date with the lane.",
            &["lane"]
        )?,
        settled: by_lane(
            "scrollgate_view_settled",
            "1 while the lane is settled and can be read, otherwise 0.",
        )?,
        mismatched_feeds: by_lane(
            "scrollgate_view_mismatched_feeds",
            "Feeds that do not match their writer's checksum even after a rebuild.",
        )?,
        truncated_partitions: by_lane(
            "scrollgate_view_short_partitions",
            "Feed partitions that end before the last record that their writer committed.",
        )?,
        used_bytes: prometheus::register_int_gauge!(
            "scrollgate_view_used_bytes",
            "The part of the view's file that holds data."
        )?,
        pruned: register_int_counter!(
            "scrollgate_view_pruned_changes_total",
            "Superseded changes removed from the view."
        )?,
        rebuilds: register_int_counter!(
            "scrollgate_view_rebuilds_total",
            "Feeds read from the log again because they did not match their writer's checksum."
        )?,
        applied: register_int_counter!(
            "scrollgate_view_applied_changes_total",
            "Changes applied to the view."
        )?,
    })
}

impl Metrics {
    /// Removes the series of a lane that the view no longer follows.
    pub fn remove_lane(&self, lane: scrollgate_log::Lane) {
        let label = [lane.to_string()];
        // Removing fails only if the series does not exist.
        let _ = self.lag.remove_label_values(&label);
        for gauge in [&self.settled, &self.mismatched_feeds, &self.truncated_partitions] {
            let _ = gauge.remove_label_values(&label);
        }
    }
}
