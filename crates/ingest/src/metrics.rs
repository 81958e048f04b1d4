//! The Prometheus metrics of the intake and the writers.

use std::sync::LazyLock;

use prometheus::{
    Histogram, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, register_histogram,
    register_int_counter, register_int_counter_vec, register_int_gauge, register_int_gauge_vec,
};
use scrollgate_log::format::ChangeOutcome;

/// Each metric is described by its help text in [`register`].
pub struct Metrics {
    pub accepted: IntCounter,
    pub direct: IntCounter,
    /// One counter for each outcome: applied, unchanged, stale and rejected.
    decided: [IntCounter; 4],
    pub erasures: IntCounter,
    pub projected_changes: IntCounter,
    pub projection_failures: IntCounter,
    pub projections_loading: IntGaugeVec,
    pub commit_seconds: Histogram,
    pub wait_seconds: Histogram,
    pub takeovers: IntCounter,
    pub hanging_transactions: IntCounter,
    pub lanes: IntGauge,
    pub warm_standby: IntGaugeVec,
    pub lanes_loading: IntGauge,
    pub backlog: IntGaugeVec,
    pub open_transaction: IntGaugeVec,
}

pub static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| register().expect("metric names are unique"));

fn register() -> prometheus::Result<Metrics> {
    let decided: IntCounterVec = register_int_counter_vec!(
        "scrollgate_decided_changes_total",
        "Changes decided by this worker's writers.",
        &["outcome"]
    )?;
    Ok(Metrics {
        accepted: register_int_counter!(
            "scrollgate_accepted_changes_total",
            "Changes stored durably, in the inbox or by a direct write."
        )?,
        direct: register_int_counter!(
            "scrollgate_direct_changes_total",
            "Changes that this worker's writers decided without their passing through the inbox."
        )?,
        decided: ["applied", "unchanged", "stale", "rejected"]
            .map(|outcome| decided.with_label_values(&[outcome])),
        erasures: register_int_counter!(
            "scrollgate_erasures_total",
            "Erasures of objects that this worker's writers have applied."
        )?,
        projected_changes: register_int_counter!(
            "scrollgate_projected_changes_total",
            "Changes that this worker's writers have added to projected feeds."
        )?,
        projection_failures: register_int_counter!(
            "scrollgate_projection_failures_total",
            "Objects and feeds that could not be projected."
        )?,
        projections_loading: register_int_gauge_vec!(
            "scrollgate_projections_loading",
            "Projections that do not cover all of the lane's objects yet.",
            &["lane"]
        )?,
        commit_seconds: register_histogram!(
            "scrollgate_writer_commit_seconds",
            "Time to write and commit a transaction."
        )?,
        wait_seconds: register_histogram!(
            "scrollgate_writer_wait_seconds",
            "Time for which a transaction waited for those of other lanes."
        )?,
        takeovers: register_int_counter!(
            "scrollgate_writer_takeovers_total",
            "Times that this worker has taken over a lane."
        )?,
        hanging_transactions: register_int_counter!(
            "scrollgate_writer_hanging_transactions_total",
            "Transactions that Kafka had left hanging, and that this worker ended."
        )?,
        lanes: register_int_gauge!(
            "scrollgate_writer_lanes",
            "Lanes that this worker is writing."
        )?,
        warm_standby: register_int_gauge_vec!(
            "scrollgate_standby_warm",
            "1 while this worker has an up-to-date copy of a lane that it does not write, otherwise 0.",
            &["lane"]
        )?,
        lanes_loading: register_int_gauge!(
            "scrollgate_standby_loading_lanes",
            "Lanes whose copy on this worker has not caught up yet."
        )?,
        open_transaction: register_int_gauge_vec!(
            "scrollgate_open_transaction_seconds",
            "How long an open transaction has been blocking the lane's readers.",
            &["lane"]
        )?,
        backlog: register_int_gauge_vec!(
            "scrollgate_inbox_backlog_batches",
            "Batches in the inbox that are waiting for the lane's writer.",
            &["lane"]
        )?,
    })
}

impl Metrics {
    pub fn count_outcome(&self, outcome: ChangeOutcome) {
        let [applied, unchanged, stale, rejected] = &self.decided;
        match outcome {
            ChangeOutcome::Applied => applied.inc(),
            ChangeOutcome::Unchanged => unchanged.inc(),
            ChangeOutcome::Stale => stale.inc(),
            ChangeOutcome::Rejected(_) => rejected.inc(),
        }
    }
}
