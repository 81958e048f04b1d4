//! Reports to the provider how the live tables have compared with their checkpoints.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use scrollgate_client::{Feed, Report, Reporter};
use tokio::time::timeout;

use crate::{Tallies, replica::Replica, tables::Tables};

/// How long a command waits for its last reports.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// The reports of one command. Clones share them, so the command can send the last ones while its
/// mirror is still blocked on another thread.
#[derive(Clone)]
pub struct Reports {
    feed: Feed,
    /// The reporter of each [selected tenant](Tables::select_tenant).
    reporters: Arc<Mutex<BTreeMap<Option<String>, Reporter>>>,
}

impl Reports {
    pub fn new(feed: &Feed) -> Self {
        Self { feed: feed.clone(), reporters: Arc::default() }
    }

    /// Sends the reports that are still unsent.
    pub async fn close(self) {
        let reporters = std::mem::take(&mut *self.reporters.lock()).into_values();
        let _ = timeout(CLOSE_TIMEOUT, join_all(reporters.map(Reporter::close))).await;
    }
}

impl Tables {
    /// Reports that the live tables had the tallies `own` at a checkpoint. Does not wait.
    pub fn report(&self, cursor: &str, own: &Tallies, expected: &Tallies) {
        let Some(Reports { feed, reporters }) = &self.reports else { return };
        let report = if self.is_account() {
            Report::of_account(cursor, own, expected)
        } else {
            let tally = |all: &Tallies| all.get(&self.feed_name).copied().unwrap_or_default();
            Report::of_feed(cursor, tally(own), tally(expected))
        };
        let mut reporters = reporters.lock();
        let reporter = reporters.entry(self.tenant.clone());
        reporter.or_insert_with(|| self.of_selected_tenant(feed).reporter()).record(report);
    }

    /// Reports the tables that no longer exist as empty.
    pub fn report_dropped_tables(&mut self, live: &Replica) {
        if live.is_at_checkpoint {
            let mut own = live.tallies.clone();
            own.retain(|collection, _| self.database.exists(collection).unwrap_or(true));
            self.report(&live.cursor, &own, &live.tallies);
        }
    }

    /// Ends the reports of the selected tenant.
    pub fn stop_reporting(&self) {
        if let Some(reports) = &self.reports {
            reports.reporters.lock().remove(&self.tenant);
        }
    }
}
