use std::sync::LazyLock;

use prometheus::{IntCounter, IntGauge, register_int_counter, register_int_gauge};

pub struct Metrics {
    pub served: IntCounter,
    pub streams: IntGauge,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("names are unique"));

fn register() -> prometheus::Result<Metrics> {
    Ok(Metrics {
        served: register_int_counter!(
            "scrollgate_served_changes_total",
            "Changes put into pages and streams."
        )?,
        streams: register_int_gauge!("scrollgate_streams", "Open streams.")?,
    })
}
