//! The clients that put traffic on the deployment, and record it in the history.
//!
//! There are two kinds of [`Tenant`], and [`Workload`] starts the threads of each:
//!
//! - A *busy* tenant has two writers that write continuously, and readers that use pages, long
//!   polls, streams and repeated bootstraps.
//! - A *quiet* tenant tests hints. Its reader reads only after a hint, and its writer writes only
//!   after the reader has received the previous write. Every write is therefore the last change to
//!   the feed, and a lost hint stalls the tenant, which the wait for recovery reports.

mod consumers;
mod failover;
mod reader;
mod workload;
mod writer;

use std::{
    collections::BTreeMap,
    mem, slice,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use reqwest::Method;
use scrollgate_harness::{Call, Mock, client};
use serde_json::json;

use crate::{
    deployment::{Deployment, Profile, Server},
    history::{ACCOUNT, COLLECTIONS, TenantHistory},
};
pub use consumers::{Consumers, MIRROR, POSTGRES_MIRROR, PYTHON_CLIENT, RELAY, TYPESCRIPT_CLIENT};
use failover::FailoverClient;
use reader::Reader;
pub use workload::{RunFlags, Workload};

// The numbers in the names are chosen so that each lane has one busy and one quiet tenant.
const BUSY_TENANTS: [&str; 4] = ["busy-0", "busy-8", "busy-1", "busy-3"];
const QUIET_TENANTS: [&str; 4] = ["quiet-2", "quiet-0", "quiet-8", "quiet-6"];
/// The tenants of two lanes give every change a version, so that those lanes get direct writes.
const VERSIONED_TENANTS: [&str; 4] = ["busy-1", "busy-3", "quiet-8", "quiet-6"];

// The names of the long-lived readers, which run from the start of a run to its end.
const PAGER: &str = "pager";
const ACCOUNT_POLLER: &str = "account's long poll";
const CHURN_STREAM: &str = "stream";
const ACCOUNT_STREAM: &str = "account's stream";
const HINTED_READER: &str = "hinted reader";

/// How long each read at the end of a run may take to reach a checkpoint.
const FINAL_READ_TIMEOUT: Duration = Duration::from_secs(60);

/// The state that one tenant's writers and readers share.
pub struct Tenant {
    name: &'static str,
    key: String,
    /// The server that receives the tenant's hints. Only a quiet tenant has one.
    hint_endpoint: Option<Mock>,
    /// The number of write requests so far, which is also the number of the latest request.
    requests_sent: AtomicU64,
    /// For each long-lived reader, the highest request number that it has received a change of.
    reader_progress: BTreeMap<&'static str, AtomicU64>,
    history: Mutex<TenantHistory>,
    incidents: Mutex<Vec<String>>,
    /// The start time of each failed attempt whose retry also failed.
    pub failed_retries: Mutex<Vec<Instant>>,
}

impl Tenant {
    /// Creates the busy tenants and then the quiet ones, with their keys and hint endpoints.
    pub fn create_all(deployment: &Deployment, profile: Profile) -> Vec<Self> {
        let names = BUSY_TENANTS.into_iter().chain(QUIET_TENANTS);
        names.map(|name| Self::create(name, deployment, profile)).collect()
    }

    fn create(name: &'static str, deployment: &Deployment, profile: Profile) -> Self {
        let post = |resource, body| {
            let path = format!("/admin/tenants/{name}/{resource}");
            let request = deployment.gateways[0].private_request(Method::POST, &path);
            request.json(&body).expect(201).json()
        };
        let hint_endpoint = QUIET_TENANTS.contains(&name).then(|| Mock::always(204));
        if let Some(endpoint) = &hint_endpoint {
            post("hints", json!({ "url": endpoint.url("/") }));
        }
        let readers: &[_] = match hint_endpoint {
            Some(_) => &[HINTED_READER],
            None => &[PAGER, ACCOUNT_POLLER, CHURN_STREAM, ACCOUNT_STREAM],
        };
        // An account is not served while any of its collections is loading, as those of sources can be.
        let scope = match profile {
            Profile::All => json!({ "collections": COLLECTIONS }),
            Profile::Core | Profile::Upgrade => json!({}),
        };
        Self {
            name,
            key: post("keys", scope)["key"].as_str().unwrap().into(),
            hint_endpoint,
            requests_sent: 0.into(),
            reader_progress: readers.iter().map(|&reader| (reader, 0.into())).collect(),
            history: TenantHistory { name, ..TenantHistory::default() }.into(),
            incidents: Mutex::default(),
            failed_retries: Mutex::default(),
        }
    }

    fn record_incident(&self, finding: String) {
        self.incidents.lock().push(format!("{finding} ({})", self.name));
    }

    /// Returns the number that the tenant's next write request will have.
    pub fn next_request_number(&self) -> u64 {
        self.requests_sent.load(SeqCst) + 1
    }

    /// Describes a long-lived reader that has not yet received a change of `request` or of a later
    /// request. Returns `None` if all of them have.
    pub fn reader_behind(&self, request: u64) -> Option<String> {
        let (reader, _) =
            self.reader_progress.iter().find(|(_, progress)| progress.load(SeqCst) < request)?;
        Some(format!("the {reader} of {}", self.name))
    }

    /// Requests a checkpoint for this tenant from each gateway, and describes the first one that is
    /// missing. Returns `None` if every gateway sends one.
    pub fn missing_checkpoint(&self, deployment: &Deployment) -> Option<String> {
        let sends_checkpoint = |gateway: &Server| {
            let request =
                client().get(gateway.public_url("/feed/_all?cursor=now")).bearer_auth(&self.key);
            request.try_reply().is_ok_and(|reply| reply.text().contains(r#""checkpoint""#))
        };
        let gateway = deployment.gateways.iter().find(|gateway| !sends_checkpoint(gateway))?;
        Some(format!("a checkpoint of {} from {}", self.name, gateway.process.name))
    }

    /// Reads each feed from its start on each gateway, at the end of a run. Returns the tenant's
    /// history, which includes those reads, and its incidents.
    pub fn finish(&self, deployment: &Deployment) -> (TenantHistory, Vec<String>) {
        let mut final_ledger = String::new();
        for gateway in &deployment.gateways {
            for feed in [ACCOUNT, "churn", "ledger"] {
                let client = FailoverClient::new(slice::from_ref(gateway), None);
                let mut reader = Reader::new(self, client, "final reader", feed);
                let started = Instant::now();
                let mut has_checkpoint = false;
                let timeout = crate::planted_bugs::shortened(FINAL_READ_TIMEOUT);
                while !has_checkpoint && started.elapsed() < timeout {
                    has_checkpoint = reader.read_page();
                }
                if !has_checkpoint {
                    self.record_incident(format!("recovery: {feed} cannot be read"));
                }
                let lines = reader.finish();
                if feed == "ledger" {
                    final_ledger = lines;
                }
            }
        }
        let history = TenantHistory { final_ledger, ..mem::take(&mut self.history.lock()) };
        let incidents = mem::take(&mut *self.incidents.lock());
        (history, incidents)
    }
}
