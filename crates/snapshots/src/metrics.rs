//! The Prometheus metrics of snapshots.

use std::sync::LazyLock;

use prometheus::{
    GaugeVec, IntCounter, IntCounterVec, IntGauge, register_gauge_vec, register_int_counter,
    register_int_counter_vec, register_int_gauge,
};

/// Each metric is described by its help text in [`register`].
pub struct Metrics {
    pub loaded: IntCounter,
    pub ignored: IntCounter,
    pub saved: IntCounter,
    failures: IntCounterVec,
    pub age: GaugeVec,
    pub overdue_lanes: IntGauge,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("names are unique"));

/// Exports the counters at 0, so that an alert can see their first increase.
pub fn register_metrics() {
    for operation in ["list", "load", "save", "remove"] {
        METRICS.failures.with_label_values(&[operation]);
    }
}

pub fn count_failure(operation: &str) {
    METRICS.failures.with_label_values(&[operation]).inc();
}

fn register() -> prometheus::Result<Metrics> {
    Ok(Metrics {
        loaded: register_int_counter!(
            "scrollgate_snapshots_loaded_total",
            "Lanes that were loaded from a snapshot."
        )?,
        ignored: register_int_counter!(
            "scrollgate_snapshots_ignored_total",
            "Snapshots that were damaged, too old, or did not belong to the log."
        )?,
        saved: register_int_counter!(
            "scrollgate_snapshots_saved_total",
            "Snapshots that this node has saved."
        )?,
        failures: register_int_counter_vec!(
            "scrollgate_snapshot_failures_total",
            "Failed attempts to list, load, save or remove snapshots.",
            &["operation"]
        )?,
        age: register_gauge_vec!(
            "scrollgate_snapshot_age_seconds",
            "The age of the lane's newest snapshot for this kind of node.",
            &["lane"]
        )?,
        overdue_lanes: register_int_gauge!(
            "scrollgate_snapshot_overdue_lanes",
            "This node's lanes that have no snapshot from the last two intervals."
        )?,
    })
}
