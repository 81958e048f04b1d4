//! The part of a status that only a PostgreSQL source has.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::metrics::METRICS;

/// How far a PostgreSQL source has got, and what its slot costs the server.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PostgresStatus {
    /// The name of the source's replication slot.
    pub slot: String,
    /// The collections that the source fills.
    pub collections: Vec<String>,
    /// How much of the server's write-ahead log (WAL) is not in the feeds yet.
    pub lag_bytes: u64,
    /// How long ago the database was in the state that the feeds have.
    pub lag_seconds: u64,
    /// How much WAL the server must keep because of the slot.
    pub retained_wal_bytes: u64,
    /// Set while the source takes a snapshot.
    pub snapshot: Option<SnapshotStatus>,
    /// The number of resyncs that the source has completed since it started on its current worker.
    pub resyncs: u64,
    pub waiting_for: Option<WaitReason>,
    /// The process ids of the PostgreSQL sessions that the source is waiting for.
    pub blocking_pids: Vec<i32>,
    /// The slots of other scrollgate sources that nothing was reading when this one connected. A slot
    /// whose source no longer exists makes the server keep its WAL until somebody drops it.
    pub other_inactive_slots: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SnapshotStatus {
    pub reason: String,
    /// The table that is being read.
    pub table: Option<String>,
    /// The number of rows that have been read, from all tables.
    pub rows: u64,
    /// The number of rows to read, according to PostgreSQL's statistics.
    pub estimated_rows: u64,
}

/// What a PostgreSQL source is waiting for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum WaitReason {
    /// A connection to the server.
    Connection,
    /// The end of the transactions that were writing when a snapshot was requested.
    OpenTransactions,
    /// The other tables, which must catch up with a new snapshot before tenants can read it.
    Stream,
}

/// The values of the `reason` metric label.
const WAIT_LABELS: [(WaitReason, &str); 3] = [
    (WaitReason::Connection, "connection"),
    (WaitReason::OpenTransactions, "open_transactions"),
    (WaitReason::Stream, "stream"),
];

impl PostgresStatus {
    pub fn set_waiting(&mut self, reason: Option<WaitReason>, blocking_pids: Vec<i32>) {
        self.waiting_for = reason;
        self.blocking_pids = blocking_pids;
    }

    fn gauges(&self) -> [(&'static prometheus::IntGaugeVec, u64); 5] {
        let (rows, estimated_rows) = self
            .snapshot
            .as_ref()
            .map_or((0, 0), |snapshot| (snapshot.rows, snapshot.estimated_rows));
        [
            (&METRICS.lag_bytes, self.lag_bytes),
            (&METRICS.lag_seconds, self.lag_seconds),
            (&METRICS.retained_wal, self.retained_wal_bytes),
            (&METRICS.snapshot_rows, rows),
            (&METRICS.snapshot_estimated_rows, estimated_rows),
        ]
    }

    pub(super) fn export_metrics(&self, source: &str) {
        METRICS.resyncs.with_label_values(&[source]);
        for (gauge, value) in self.gauges() {
            gauge.with_label_values(&[source]).set(value.cast_signed());
        }
        for (reason, label) in WAIT_LABELS {
            METRICS
                .waiting
                .with_label_values(&[source, label])
                .set((self.waiting_for == Some(reason)).into());
        }
    }

    pub(super) fn remove_metrics(&self, source: &str) {
        for (gauge, _) in self.gauges() {
            _ = gauge.remove_label_values(&[source]);
        }
        for (_, label) in WAIT_LABELS {
            _ = METRICS.waiting.remove_label_values(&[source, label]);
        }
    }
}
