//! Reports, which tell the provider whether a copy has matched a checkpoint.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, timeout_at},
};

use crate::{
    Error, Feed, Tally,
    response::{refusal, with_timeout},
};

/// The time limit of one report. It is short, because a program waits for its last report.
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);
/// The number of reports that the [`Reporter`]s of a client and its clones send at a time.
pub const MAX_CONCURRENT_REPORTS: usize = 8;
/// The minimum time between two reports with the same verdict.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// A copy's own count and checksum at a checkpoint, together with those that the checkpoint stated.
#[derive(Debug, Clone)]
pub struct Report {
    body: Value,
    is_verified: bool,
}

impl Report {
    /// Describes the copy of one feed. `cursor` and `expected` are the checkpoint's.
    pub fn of_feed(cursor: &str, own: Tally, expected: Tally) -> Self {
        let mut body = comparison(own, expected);
        body["cursor"] = cursor.into();
        Self { body, is_verified: own == expected }
    }

    /// Describes the copy of an account. A collection that is missing from either map counts as
    /// empty there.
    pub fn of_account(
        cursor: &str,
        own: &BTreeMap<String, Tally>,
        expected: &BTreeMap<String, Tally>,
    ) -> Self {
        let unlisted = own.keys().filter(|name| !expected.contains_key(*name));
        let mut feeds = Vec::new();
        let mut is_verified = true;
        for name in expected.keys().chain(unlisted) {
            let [own, expected] =
                [own, expected].map(|tallies| tallies.get(name).copied().unwrap_or_default());
            is_verified &= own == expected;
            let mut feed = comparison(own, expected);
            feed["collection"] = name.as_str().into();
            feeds.push(feed);
        }
        Self { body: json!({ "cursor": cursor, "feeds": feeds }), is_verified }
    }

    /// Returns whether the copy matched the checkpoint.
    pub fn is_verified(&self) -> bool {
        self.is_verified
    }
}

fn comparison(own: Tally, expected: Tally) -> Value {
    let [mut own, expected] = [own, expected]
        .map(|tally| json!({ "count": tally.count, "checksum": tally.checksum.to_string() }));
    own["expected"] = expected;
    own
}

impl Feed {
    /// Sends one report, with a timeout of 2 s and without retries. Most programs should use
    /// [`Self::reporter`], which limits the rate.
    pub async fn report(&self, report: &Report) -> Result<(), Error> {
        let selection =
            Vec::from_iter(self.url.query_pairs().filter(|(name, _)| name == "collections"));
        let request = self.http.post(self.url_of("report")).query(&selection);
        let request = request.json(&report.body).timeout(REPORT_TIMEOUT);
        let response = with_timeout(self.idle_timeout, self.authorize(request).send()).await?;
        if response.status().is_success() { Ok(()) } else { Err(refusal(self, response).await) }
    }

    /// Starts a task that sends this feed's reports.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime.
    pub fn reporter(&self) -> Reporter {
        let (latest, reports) = watch::channel(None);
        Reporter { latest, task: tokio::spawn(send_reports(self.clone(), reports)) }
    }
}

/// Sends a copy's reports in the background: the first at once, another whenever the verdict
/// changes, and otherwise the latest one at most every 10 s. Failures are only logged.
#[derive(Debug)]
pub struct Reporter {
    latest: watch::Sender<Option<Report>>,
    task: JoinHandle<()>,
}

impl Reporter {
    /// Schedules `report`, in place of any that has not been sent. Call this at every checkpoint.
    pub fn record(&self, report: Report) {
        self.latest.send_replace(Some(report));
    }

    /// Sends the report that is still unsent, if there is one. Call this before the program exits.
    pub async fn close(self) {
        drop(self.latest);
        let _ = self.task.await;
    }
}

/// Runs until the [`Reporter`] is gone and its last report has had an attempt.
async fn send_reports(feed: Feed, mut reports: watch::Receiver<Option<Report>>) {
    let mut verdict = None;
    let mut due = Instant::now();
    while reports.changed().await.is_ok() {
        // This wait also ends when the reporter is closed.
        let is_news = |report: &Option<Report>| report.as_ref().map(Report::is_verified) != verdict;
        let _ = timeout_at(due, reports.wait_for(is_news)).await;
        let _permit = feed.report_permits.acquire().await;
        let Some(report) = reports.borrow_and_update().clone() else { continue };
        verdict = Some(report.is_verified);
        if let Err(error) = feed.report(&report).await {
            tracing::debug!("cannot report the state of the copy: {error}");
            let is_open = reports.has_changed().is_ok();
            if is_open && error.retry_after().is_some() {
                reports.mark_changed();
            }
        }
        due = Instant::now() + REPORT_INTERVAL;
    }
}
