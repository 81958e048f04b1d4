//! A client that acts as the provider and writes random changes. They include out-of-order,
//! repeated and conflicting versions, and changes without a version, so that every outcome occurs.

use std::{
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use rand::{RngExt, rngs::StdRng};
use reqwest::Method;
use serde_json::json;

use super::{RunFlags, Tenant, VERSIONED_TENANTS, failover::FailoverClient};
use crate::history::{COLLECTIONS, Change, LEDGER, MARKER_ID, WriteRequest, WriteResult};

// The numbers of distinct ids that a tenant writes with and without a version. They are small, so
// that most changes meet a stored object.
const VERSIONED_IDS: u32 = 200;
const UNVERSIONED_IDS: u32 = 20;

/// Longer than the 10 s for which a worker waits for the outcomes before it responds with 202.
const TIMEOUT: Duration = Duration::from_secs(15);

/// Sends one tenant's write requests, one at a time, and records them in the tenant's history.
pub struct Writer<'a> {
    pub tenant: &'a Tenant,
    pub flags: &'a RunFlags,
    pub client: FailoverClient<'a>,
    pub random: StdRng,
    /// The changes of the last request, without its markers, if it was not acknowledged. They are
    /// sent again under a new request number.
    pub changes_to_retry: Option<Vec<Change>>,
}

impl Writer<'_> {
    fn random_change(&mut self, request: u64) -> Change {
        let tenant = self.tenant.name;
        let random = &mut self.random;
        // Versions rise with the request number, but the ranges of nearby requests overlap. A
        // version can therefore be higher than, equal to or lower than the stored one.
        let has_version = VERSIONED_TENANTS.contains(&tenant) || random.random_bool(0.8);
        let version = has_version.then(|| request + random.random_range(0..20));
        // The model relies on each id being written either always with a version, or never.
        let id = match version {
            Some(_) => format!("{tenant}-v{}", random.random_range(0..VERSIONED_IDS)),
            None => format!("{tenant}-u{}", random.random_range(0..UNVERSIONED_IDS)),
        };
        // With three variants of the object, an equal version is sometimes a repeat and sometimes a
        // conflict. The text has a non-ASCII character, and one that JSON must escape.
        let variant = random.random_range(0..3);
        let object = json!({ "id": id, "version": version, "text": "é\"".repeat(20 * variant) });
        let is_upsert = random.random_bool(0.85);
        let object = is_upsert.then(|| object.to_string());
        Change { collection: random.random_range(0..2), id, version, object }
    }

    /// Returns fewer than 100 changes, except for an occasional large request.
    fn random_changes(&mut self, request: u64) -> Vec<Change> {
        let limit = if self.random.random_bool(0.02) { 990 } else { 100 };
        (0..self.random.random_range(1..limit)).map(|_| self.random_change(request)).collect()
    }

    /// Sends one request, which is a retry if the last one failed. Returns the request's number if
    /// it was acknowledged.
    pub fn write(&mut self) -> Option<u64> {
        let (tenant, flags) = (self.tenant, self.flags);
        let _gate = flags.write_gate.read();
        let number = tenant.requests_sent.fetch_add(1, SeqCst) + 1;
        let payload = self.changes_to_retry.take().unwrap_or_else(|| self.random_changes(number));
        let [first_marker, last_marker] = markers(tenant.name, number);
        let changes = [&[first_marker], &payload[..], &[last_marker]].concat();
        let body: String = changes.iter().map(|change| encode_change(change, number)).collect();
        let prefer = if self.random.random_bool(0.1) { "respond-async" } else { "" };

        let path = format!("/ingest?tenant={}", tenant.name);
        let sent_at = Instant::now();
        let result = self.client.attempt(
            tenant,
            |worker| {
                worker
                    .private_request(Method::POST, &path)
                    .header("prefer", prefer)
                    .body(body)
                    .timeout(TIMEOUT)
            },
            |response| match response.status().as_u16() {
                202 => Some(WriteResult::Accepted),
                _ => response.json().ok().map(WriteResult::Decided),
            },
        );
        let result = match result {
            Some(result) => result,
            None if self.client.was_refused => WriteResult::Refused,
            None => WriteResult::Unknown,
        };
        let request = WriteRequest { changes, sent_at, answered_at: Instant::now(), result };
        let is_acknowledged = request.is_acknowledged();
        if is_acknowledged {
            flags.acknowledged_changes.fetch_add(request.changes.len(), SeqCst);
        }
        tenant.history.lock().requests.insert(number, request);
        self.changes_to_retry = (!is_acknowledged).then_some(payload);
        is_acknowledged.then_some(number)
    }
}

/// Returns the [markers](MARKER_ID) with which a request begins and ends.
fn markers(tenant: &str, request: u64) -> [Change; 2] {
    let version = VERSIONED_TENANTS.contains(&tenant).then_some(request);
    // A marker with a version would be stale behind a later request's, unless it has an id of its own.
    let first_id = version.map_or(MARKER_ID.into(), |_| format!("{MARKER_ID}-{request}"));
    [("begun", first_id), ("done", MARKER_ID.into())].map(|(stage, id)| {
        let object = Some(json!({ "tenant": tenant, stage: request }).to_string());
        Change { collection: LEDGER, id, version, object }
    })
}

/// Encodes a change for `POST /ingest`, with the number of its request in `meta`.
fn encode_change(Change { collection, id, version, object }: &Change, request: u64) -> String {
    let collection = COLLECTIONS[*collection];
    let version = json!(version);
    let content = match object {
        Some(object) => format!(r#""object":{object}"#),
        None => r#""operation":"delete""#.into(),
    };
    format!(
        r#"{{"collection":"{collection}","object_id":"{id}","version":{version},"meta":{{"request":{request}}},{content}}}"#
    )
}
