use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus::{
    IntCounter, IntGauge, register_int_counter, register_int_counter_vec, register_int_gauge,
};

pub struct Metrics {
    pub served: IntCounter,
    pub streams: IntGauge,
    pub over_requests: IntCounter,
    pub over_streams: IntCounter,
    pub jwks: Failures,
    pub forward: Failures,
    pub forwarded: IntCounter,
    pub shard_failures: Failures,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("names are unique"));

fn register() -> prometheus::Result<Metrics> {
    let limited = register_int_counter_vec!(
        "scrollgate_rate_limited_total",
        "Requests refused because their tenant was over a quota.",
        &["quota"]
    )?;
    let failures = register_int_counter_vec!(
        "scrollgate_auth_failures_total",
        "Times that a service of the provider's gave no usable answer about credentials.",
        &["service"]
    )?;
    let failures_of = |service| Failures {
        what: format!("cannot check credentials with the {service} endpoint"),
        count: failures.with_label_values(&[service]),
        logged_at: Mutex::default(),
    };
    Ok(Metrics {
        served: register_int_counter!(
            "scrollgate_served_changes_total",
            "Changes put into pages and streams."
        )?,
        streams: register_int_gauge!("scrollgate_streams", "Open streams.")?,
        over_requests: limited.with_label_values(&["requests"]),
        over_streams: limited.with_label_values(&["streams"]),
        forwarded: register_int_counter!(
            "scrollgate_forwarded_requests_total",
            "Requests passed on to another shard."
        )?,
        shard_failures: Failures {
            what: "cannot pass a request on".into(),
            count: register_int_counter!(
                "scrollgate_shard_failures_total",
                "Times that another shard gave no usable answer."
            )?,
            logged_at: Mutex::default(),
        },
        jwks: failures_of("jwks"),
        forward: failures_of("forward"),
    })
}

/// Counts every failure of a service, and logs few enough that an outage does not flood the log.
pub struct Failures {
    what: String,
    count: IntCounter,
    logged_at: Mutex<Option<Instant>>,
}

impl Failures {
    pub fn failed(&self, cause: &str) {
        self.count.inc();
        let mut logged_at = self.logged_at.lock();
        if logged_at.is_none_or(|at| at.elapsed() > Duration::from_secs(10)) {
            *logged_at = Some(Instant::now());
            tracing::warn!("{}: {cause}", self.what);
        }
    }
}
