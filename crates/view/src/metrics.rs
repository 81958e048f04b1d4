use std::sync::LazyLock;

use prometheus::{
    GaugeVec, IntCounter, IntGaugeVec, register_gauge_vec, register_int_counter,
    register_int_gauge_vec,
};

pub struct Metrics {
    pub lag: GaugeVec,
    pub settled: IntGaugeVec,
    pub mismatched_feeds: IntGaugeVec,
    pub short_partitions: IntGaugeVec,
    pub applied: IntCounter,
    pub pruned: IntCounter,
    pub rebuilds: IntCounter,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("names are unique"));

fn register() -> prometheus::Result<Metrics> {
    let by_lane = |name: &str, help: &str| register_int_gauge_vec!(name, help, &["lane"]);
    Ok(Metrics {
        lag: register_gauge_vec!(
            "scrollgate_view_lag_seconds",
            "Time since the view was last known to have all of the lane.",
            &["lane"]
        )?,
        settled: by_lane("scrollgate_view_settled", "1 while the lane can be read.")?,
        mismatched_feeds: by_lane(
            "scrollgate_view_mismatched_feeds",
            "Feeds that disagree with their writer's checksum even after a rebuild.",
        )?,
        short_partitions: by_lane(
            "scrollgate_view_short_partitions",
            "Feed partitions that lack the last record that their writer committed.",
        )?,
        pruned: register_int_counter!(
            "scrollgate_view_pruned_changes_total",
            "Superseded changes dropped from the view."
        )?,
        rebuilds: register_int_counter!(
            "scrollgate_view_rebuilds_total",
            "Feeds read from the log again because they disagreed with their writer."
        )?,
        applied: register_int_counter!(
            "scrollgate_view_applied_changes_total",
            "Changes applied to the view."
        )?,
    })
}
