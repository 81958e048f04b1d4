//! The gateway's Prometheus metrics.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus::{
    IntCounter, IntGauge, register_int_counter, register_int_counter_vec, register_int_gauge,
};

const FAILURE_LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Metrics {
    pub served_changes: IntCounter,
    pub streams: IntGauge,
    pub request_quota_exceeded: IntCounter,
    pub stream_quota_exceeded: IntCounter,
    pub memory_quota_exceeded: IntCounter,
    pub jwks_failures: FailureReporter,
    pub forward_auth_failures: FailureReporter,
    pub forwarded_requests: IntCounter,
    pub shard_failures: FailureReporter,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| register().expect("names are unique"));

fn register() -> prometheus::Result<Metrics> {
    let rate_limited = register_int_counter_vec!(
        "scrollgate_rate_limited_total",
        "Requests refused because their tenant was over a quota.",
        &["quota"]
    )?;
    let auth_failures = register_int_counter_vec!(
        "scrollgate_auth_failures_total",
        "Calls to the provider's JWKS or forward endpoint that returned no usable response.",
        &["service"]
    )?;
    let auth_failures_of = |service| FailureReporter {
        log_prefix: format!("cannot check credentials with the {service} endpoint"),
        count: auth_failures.with_label_values(&[service]),
        last_logged_at: Mutex::default(),
    };
    Ok(Metrics {
        served_changes: register_int_counter!(
            "scrollgate_served_changes_total",
            "Changes served in pages and streams."
        )?,
        streams: register_int_gauge!("scrollgate_streams", "Open streams.")?,
        request_quota_exceeded: rate_limited.with_label_values(&["requests"]),
        stream_quota_exceeded: rate_limited.with_label_values(&["streams"]),
        memory_quota_exceeded: rate_limited.with_label_values(&["memory"]),
        forwarded_requests: register_int_counter!(
            "scrollgate_forwarded_requests_total",
            "Requests forwarded to another shard."
        )?,
        shard_failures: FailureReporter {
            log_prefix: "cannot forward a request".into(),
            count: register_int_counter!(
                "scrollgate_shard_failures_total",
                "Calls to another shard that returned no usable response."
            )?,
            last_logged_at: Mutex::default(),
        },
        jwks_failures: auth_failures_of("jwks"),
        forward_auth_failures: auth_failures_of("forward"),
    })
}

/// Counts every failed call to a remote service. Logs at most one failure in each
/// [`FAILURE_LOG_INTERVAL`], so that an outage does not flood the log.
pub struct FailureReporter {
    log_prefix: String,
    count: IntCounter,
    last_logged_at: Mutex<Option<Instant>>,
}

impl FailureReporter {
    pub fn record(&self, cause: &str) {
        self.count.inc();
        let mut last_logged_at = self.last_logged_at.lock();
        if last_logged_at.is_none_or(|at| at.elapsed() > FAILURE_LOG_INTERVAL) {
            *last_logged_at = Some(Instant::now());
            scrollgate_web::in_request_span(|| tracing::warn!("{}: {cause}", self.log_prefix));
        }
    }
}
