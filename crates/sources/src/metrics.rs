use std::sync::LazyLock;

use prometheus::{IntCounterVec, IntGaugeVec, register_int_counter_vec, register_int_gauge_vec};

pub struct Metrics {
    pub state: IntGaugeVec,
    pub lag: IntGaugeVec,
    pub last_error: IntGaugeVec,
    pub changes: IntCounterVec,
    pub skipped: IntCounterVec,
    pub drift: IntCounterVec,
    pub webhooks: IntCounterVec,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| make().expect("names are unique"));

pub fn register() {
    LazyLock::force(&METRICS);
}

fn make() -> prometheus::Result<Metrics> {
    let by_part = |name: &str, help: &str| register_int_gauge_vec!(name, help, &["source", "part"]);
    let by_source = |name: &str, help: &str| register_int_counter_vec!(name, help, &["source"]);
    Ok(Metrics {
        state: register_int_gauge_vec!(
            "scrollgate_source_state",
            "1 for the state of each part that this worker runs.",
            &["source", "part", "state"]
        )?,
        lag: by_part(
            "scrollgate_source_lag",
            "Offsets that are not read yet, or webhooks that are not fetched yet.",
        )?,
        last_error: by_part(
            "scrollgate_source_last_error_timestamp_seconds",
            "When the part last failed, or 0.",
        )?,
        changes: by_source("scrollgate_source_changes_total", "Changes written to the inbox.")?,
        skipped: by_source(
            "scrollgate_source_skipped_total",
            "Records and objects that were passed over, and listed as rejects.",
        )?,
        drift: by_source("scrollgate_source_drift_total", "Changes that only a sweep found.")?,
        webhooks: register_int_counter_vec!(
            "scrollgate_source_webhooks_total",
            "Webhooks received.",
            &["source", "outcome"]
        )?,
    })
}
