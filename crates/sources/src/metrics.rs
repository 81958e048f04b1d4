//! The Prometheus metrics of sources.

use std::sync::LazyLock;

use prometheus::{IntCounterVec, IntGaugeVec, register_int_counter_vec, register_int_gauge_vec};

pub struct Metrics {
    pub state: IntGaugeVec,
    pub lag: IntGaugeVec,
    pub last_error: IntGaugeVec,
    pub held_feeds: IntGaugeVec,
    pub lag_bytes: IntGaugeVec,
    pub lag_seconds: IntGaugeVec,
    pub retained_wal: IntGaugeVec,
    pub snapshot_rows: IntGaugeVec,
    pub snapshot_estimated_rows: IntGaugeVec,
    pub waiting: IntGaugeVec,
    pub resyncs: IntCounterVec,
    pub rollbacks: IntCounterVec,
    pub changes: IntCounterVec,
    pub skipped: IntCounterVec,
    pub drift: IntCounterVec,
    pub webhooks: IntCounterVec,
}

pub static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| create().expect("metric names are unique"));

/// Adds the metrics to the default Prometheus registry.
pub fn register() {
    LazyLock::force(&METRICS);
}

fn create() -> prometheus::Result<Metrics> {
    let part_gauge =
        |name: &str, help: &str| register_int_gauge_vec!(name, help, &["source", "part"]);
    let source_gauge = |name: &str, help: &str| register_int_gauge_vec!(name, help, &["source"]);
    let source_counter =
        |name: &str, help: &str| register_int_counter_vec!(name, help, &["source"]);
    Ok(Metrics {
        state: register_int_gauge_vec!(
            "scrollgate_source_state",
            "1 for the current state of each part that this worker runs.",
            &["source", "part", "state"]
        )?,
        lag: part_gauge(
            "scrollgate_source_lag",
            "Offsets that have not been read yet, webhooks whose objects have not been fetched yet, or seconds behind PostgreSQL.",
        )?,
        last_error: part_gauge(
            "scrollgate_source_last_error_timestamp_seconds",
            "When the part last failed, or 0 if it has not failed.",
        )?,
        held_feeds: part_gauge(
            "scrollgate_source_held_feeds",
            "Feeds whose changes a shim has stopped, because of a mass delete or lost access.",
        )?,
        lag_bytes: source_gauge(
            "scrollgate_source_lag_bytes",
            "How much of PostgreSQL's WAL is not in the feeds yet.",
        )?,
        lag_seconds: source_gauge(
            "scrollgate_source_lag_seconds",
            "How long ago PostgreSQL was in the state that the feeds have.",
        )?,
        retained_wal: source_gauge(
            "scrollgate_source_retained_wal_bytes",
            "How much WAL PostgreSQL must keep because of the source's slot.",
        )?,
        snapshot_rows: source_gauge(
            "scrollgate_source_snapshot_rows",
            "Rows that the current snapshot has read, or 0 if there is none.",
        )?,
        snapshot_estimated_rows: source_gauge(
            "scrollgate_source_snapshot_estimated_rows",
            "Rows that the current snapshot is expected to read, or 0 if there is none.",
        )?,
        waiting: register_int_gauge_vec!(
            "scrollgate_source_waiting",
            "1 for what a PostgreSQL source is waiting for.",
            &["source", "reason"]
        )?,
        resyncs: source_counter(
            "scrollgate_source_resyncs_total",
            "Resyncs that a PostgreSQL source has completed.",
        )?,
        rollbacks: source_counter(
            "scrollgate_source_rollbacks_total",
            "Transactions that a source repeated, because the repair of a hanging transaction did not finish.",
        )?,
        changes: source_counter(
            "scrollgate_source_changes_total",
            "Changes written to the inbox.",
        )?,
        skipped: source_counter(
            "scrollgate_source_skipped_total",
            "Records and objects that were skipped and listed as rejects.",
        )?,
        drift: source_counter(
            "scrollgate_source_drift_total",
            "Changes that a sweep found and no webhook reported.",
        )?,
        webhooks: register_int_counter_vec!(
            "scrollgate_source_webhooks_total",
            "Webhooks received.",
            &["source", "outcome"]
        )?,
    })
}
