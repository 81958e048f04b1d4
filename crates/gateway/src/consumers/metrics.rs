//! The metrics about consumers. The gateways of a shard report the same gauges for its lanes.

use std::sync::LazyLock;

use prometheus::{
    IntCounter, IntGauge, IntGaugeVec, register_int_counter, register_int_gauge,
    register_int_gauge_vec,
};

pub struct Metrics {
    pub consumers: IntGaugeVec,
    pub behind: IntGaugeVec,
    pub wrong_copies: IntGaugeVec,
    pub is_available: IntGauge,
    pub written: IntCounter,
    pub save_failures: IntCounter,
    pub dropped: IntCounter,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("names are unique"));

fn register() -> prometheus::Result<Metrics> {
    Ok(Metrics {
        consumers: register_int_gauge_vec!(
            "scrollgate_consumers",
            "Consumers, each of which is one credential that reads one collection.",
            &["lane"]
        )?,
        behind: register_int_gauge_vec!(
            "scrollgate_consumers_behind",
            "Consumers whose oldest unread change has at least the age in the label `age`.",
            &["lane", "age"]
        )?,
        wrong_copies: register_int_gauge_vec!(
            "scrollgate_consumers_wrong",
            "Consumers whose last report showed a wrong copy.",
            &["lane"]
        )?,
        is_available: register_int_gauge!(
            "scrollgate_consumer_tracking_up",
            "1 while this gateway can use the consumers topic, and otherwise 0."
        )?,
        written: register_int_counter!(
            "scrollgate_consumer_records_total",
            "Records written to the consumers topic."
        )?,
        save_failures: register_int_counter!(
            "scrollgate_consumer_save_failures_total",
            "Failed attempts to save the positions and reports that are waiting."
        )?,
        dropped: register_int_counter!(
            "scrollgate_consumer_updates_dropped_total",
            "Positions and reports that were dropped, because too many were waiting to be saved."
        )?,
    })
}
