//! Publishes a running part's status in this worker's metrics and in the state topic.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use scrollgate_log::{Log, Partition, Topic, format};
use scrollgate_protocol::Timestamp;
use scrollgate_runtime::TaskGroup;

use super::{
    HoldStatus, NeedsOperator, PostgresStatus, STATUS_KEY_PREFIX, SourceState, SourceStatus,
};
use crate::{SourceName, WorkerResources, lane_of_part, metrics::METRICS, runner::Connector};

/// The minimum interval between two reports that have the same state but differ in something else,
/// such as the lag.
const UPDATE_INTERVAL: Duration = Duration::from_secs(2);
/// How often an unchanged status is published again, to show that the part still has an owner.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);

/// The states that an owner can report, with their values of the `state` metric label.
const STATE_LABELS: [(SourceState, &str); 3] = [
    (SourceState::Running, "running"),
    (SourceState::Failing, "failing"),
    (SourceState::Stopped, "stopped"),
];

/// An attempt to write a status to the state topic.
struct Report {
    status: SourceStatus,
    is_stored: bool,
    /// The intervals count from the end of the write, so that a slow one does not make the next one due.
    ended_at: Timestamp,
}

impl Report {
    /// Returns whether `status` is due to follow this report. A jump of the clock in either direction
    /// makes it due, because the stored status then has a wrong time.
    fn is_next_due(&self, status: &SourceStatus, now: Timestamp) -> bool {
        let is_unchanged = self.is_stored && self.status == *status;
        let interval = if is_unchanged { HEARTBEAT_INTERVAL } else { UPDATE_INTERVAL };
        self.status.state != status.state || now.distance(self.ended_at) >= interval
    }
}

/// Tracks and publishes the status of one part. Dropping it removes the part's gauges, so that only
/// the current owner exports them.
pub struct StatusReporter {
    log: Arc<dyn Log>,
    partition: Partition,
    tasks: TaskGroup,
    status: SourceStatus,
    last_report: Option<Report>,
}

impl StatusReporter {
    pub(crate) fn new(
        resources: &WorkerResources,
        name: &SourceName,
        part: u32,
        tasks: &TaskGroup,
    ) -> Self {
        let log = Arc::clone(&resources.services.log);
        // Create the counters, so that they are exported as 0 before their first increment.
        for counter in [&METRICS.changes, &METRICS.skipped, &METRICS.drift, &METRICS.rollbacks] {
            counter.with_label_values(&[&**name]);
        }
        let status = SourceStatus {
            name: name.to_string(),
            part,
            state: SourceState::Running,
            debezium_collection: None,
            fields: BTreeMap::new(),
            lag: 0,
            drift: 0,
            last_error: None,
            last_error_at: None,
            updated_at: Timestamp(0),
            holds: Vec::new(),
            postgres: None,
        };
        Self {
            partition: Topic::State.partition(lane_of_part(name, part, log.lanes())),
            log,
            tasks: tasks.clone(),
            status,
            last_report: None,
        }
    }

    /// Adds the parts of the status that follow from the source's settings.
    pub fn describe(&mut self, connector: &dyn Connector) {
        self.status.debezium_collection = connector.debezium_collection();
        self.status.fields = connector.selected_fields();
        self.status.postgres = connector.postgres_status();
    }

    /// Returns the part of the status that only a PostgreSQL source has.
    pub fn postgres(&mut self) -> &mut PostgresStatus {
        self.status.postgres.get_or_insert_default()
    }

    /// Records the end of a PostgreSQL source's snapshot, and returns how many rows it read.
    pub fn finish_snapshot(&mut self, is_resync: bool) -> u64 {
        METRICS.resyncs.with_label_values(&[&self.status.name]).inc_by(is_resync.into());
        let status = self.postgres();
        status.resyncs += u64::from(is_resync);
        status.snapshot.take().map_or(0, |snapshot| snapshot.rows)
    }

    pub fn set_lag(&mut self, lag: u64) {
        self.status.lag = lag;
    }

    /// Sets the number of a shim's held feeds, and the ones to list in the status.
    pub fn set_holds(&mut self, count: usize, listed: Vec<HoldStatus>) {
        let labels = [self.status.name.as_str(), &self.status.part.to_string()];
        METRICS.held_feeds.with_label_values(&labels).set(count as i64);
        self.status.holds = listed;
    }

    /// Sets the state to `stopped`, with an error that explains the first hold.
    pub fn report_holds(&mut self) {
        let Some(HoldStatus { id, tenant, collection, detail, .. }) = self.status.holds.first()
        else {
            return;
        };
        let message = format!(
            "changes to {collection} of {tenant} are held, because {detail}. If the objects have \
             really been deleted, run `scrollgate confirm-deletes {} {id}`",
            self.status.name
        );
        self.report_error(&NeedsOperator(message).into());
    }

    /// Counts one change that a sweep found and no webhook reported.
    pub fn count_drift(&mut self) {
        self.status.drift += 1;
        METRICS.drift.with_label_values(&[&self.status.name]).inc();
    }

    /// Sets the state to `running`. The last error stays in the status.
    pub fn report_running(&mut self) {
        self.status.state = SourceState::Running;
        self.publish_if_due();
    }

    /// Sets the state to `stopped` for a [`NeedsOperator`] error, and to `failing` for any other.
    /// An error that repeats is logged and timestamped only the first time.
    pub fn report_error(&mut self, error: &anyhow::Error) {
        // The error and its causes, cut to 1,000 characters.
        let message = format!("{:.1000}", format!("{error:#}"));
        let state =
            if error.is::<NeedsOperator>() { SourceState::Stopped } else { SourceState::Failing };
        let status = &mut self.status;
        if status.state != state || status.last_error.as_ref() != Some(&message) {
            tracing::warn!(source = status.name, part = status.part, "{message}");
            status.last_error_at = Some(Timestamp::now());
        }
        status.state = state;
        status.last_error = Some(message);
        self.publish_if_due();
    }

    /// Publishes the status if a report is due. Call this on every iteration of a part's loop.
    ///
    /// A new state is published at once, any other difference after [`UPDATE_INTERVAL`], and an
    /// unchanged status after [`HEARTBEAT_INTERVAL`]. A failed write counts as a difference.
    pub fn publish_if_due(&mut self) {
        let now = Timestamp::now();
        let status = &mut self.status;
        if self.last_report.as_ref().is_some_and(|last| !last.is_next_due(status, now)) {
            return;
        }
        status.updated_at = now;

        let name = status.name.as_str();
        let part: &str = &status.part.to_string();
        for (state, label) in STATE_LABELS {
            let is_current = state == status.state;
            METRICS.state.with_label_values(&[name, part, label]).set(is_current.into());
        }
        METRICS.lag.with_label_values(&[name, part]).set(status.lag.cast_signed());
        let last_error_seconds = status.last_error_at.map_or(0, |at| at.0.cast_signed() / 1000);
        METRICS.last_error.with_label_values(&[name, part]).set(last_error_seconds);
        if let Some(postgres) = &status.postgres {
            postgres.export_metrics(name);
        }

        let record = format::json_record(format!("{STATUS_KEY_PREFIX}{name}/{part}"), status);
        let written = self.tasks.block_on(self.log.append(&self.partition, record));
        let is_stored = matches!(written, Some(Ok(_)));
        self.last_report =
            Some(Report { status: status.clone(), is_stored, ended_at: Timestamp::now() });
    }
}

impl Drop for StatusReporter {
    fn drop(&mut self) {
        let name = self.status.name.as_str();
        let part: &str = &self.status.part.to_string();
        for (_, label) in STATE_LABELS {
            _ = METRICS.state.remove_label_values(&[name, part, label]);
        }
        if let Some(postgres) = &self.status.postgres {
            postgres.remove_metrics(name);
        }
        for gauge in [&METRICS.lag, &METRICS.last_error, &METRICS.held_feeds] {
            _ = gauge.remove_label_values(&[name, part]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_is_due_after_its_interval_and_after_the_clock_was_set_back() {
        let status = SourceStatus {
            name: "app".into(),
            part: 0,
            state: SourceState::Running,
            debezium_collection: None,
            fields: BTreeMap::new(),
            lag: 0,
            drift: 0,
            last_error: None,
            last_error_at: None,
            updated_at: Timestamp(3_590_000),
            holds: Vec::new(),
            postgres: None,
        };
        let due_times = |is_stored| {
            let last = Report { status: status.clone(), is_stored, ended_at: Timestamp(3_600_000) };
            [0, 3_601_000, 3_602_000, 3_630_000]
                .map(|now| last.is_next_due(&status, Timestamp(now)))
        };
        assert_eq!(due_times(true), [true, false, false, true]);
        assert_eq!(due_times(false), [true, false, true, true]);
    }
}
