//! The checker, which compares a recorded history with what the protocol guarantees. It uses only
//! the history, and shares no code with the product.
//!
//! Each tenant is checked separately, in five steps:
//!
//! 1. The markers in the final ledger show in which order the write requests were decided. That
//!    order must agree with what the writers observed ([`check_request_order`]).
//! 2. The [`Model`] decides the same requests in that order, and must reach the same outcomes.
//! 3. Every line that a reader received must match the model ([`SessionChecker`]).
//! 4. Every snapshot of a mirror or replica must equal the model's state after some whole request.
//! 5. A relay's events must be the model's changes, in order ([`relay`]).
//!
//! # Findings
//!
//! Each finding starts with one of these prefixes. The tests of planted bugs and of tampering
//! search for them.
//!
//! | prefix | what went wrong |
//! | --- | --- |
//! | `once:` | A request was lost, took effect twice, or took effect although it was refused. |
//! | `order:` | Requests took effect, or changes were delivered, in the wrong order. |
//! | `outcomes:` | The response to a write has different outcomes than the model. |
//! | `lines:` | A line is malformed, or is not the model's change for its sequence number. |
//! | `aborted:` | A reader received a change from an aborted transaction. |
//! | `gaps:` | A reader missed a change that the collection's history still has to hold. |
//! | `cursors:` | A cursor went back, or a change repeated the previous cursor. |
//! | `checkpoints:` | A checkpoint does not match its reader's copy, or splits a request. |
//! | `fresh:` | A checkpoint omits a write that was answered before the read was requested. |
//! | `mirror:` | A mirror or a library's replica held a state that no whole request produced. |
//! | `relay:` | A relay's event was lost, repeated, reordered or wrong. |
//!
//! The remaining prefixes are those of incidents, which are recorded during the run:
//!
//! | prefix | what went wrong |
//! | --- | --- |
//! | `recovery:` | The deployment did not recover in time, or a feed was unreadable at the end. |
//! | `rolling:` | A request and its retry both failed during a rolling restart. |
//! | `restore:` | A cursor from the changes that a restore lost did not get 410. |
//! | `sources:` | A feed did not become equal to the provider's rows. |
//! | `visibility:` | A reader received another tenant's row, or what its projection hides. |
//! | `erasure:` | A reader received a change that had been erased. |
//! | `answers:` | A client got an HTTP status that no fault can explain. |
//! | `alarms:` | A process panicked, or logged an error that no fault can explain. |
//! | `crashes:` | A process exited with a failure that no fault can explain. |

mod model;
mod relay;
mod session;

use std::collections::{BTreeSet, HashMap};

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::history::{Episode, History, MARKER_ID, TenantHistory, WriteRequest, WriteResult};
use model::Model;
use session::SessionChecker;

/// Describes one violation. It starts with a prefix from the tables above.
type Finding = String;

/// Keeps the output short when one problem affects many of a tenant's readers.
const MAX_FINDINGS_PER_TENANT: usize = 4;

/// What the checker found in one history, and how much it checked.
#[derive(Default)]
pub struct CheckResult {
    /// The history has passed if this is empty.
    pub findings: Vec<Finding>,
    /// The number of lines checked, not counting checkpoints.
    pub lines: usize,
    pub checkpoints: usize,
    /// The number of checkpoints that were out of date, but within the known limit of the freshness
    /// guarantee. They are not findings.
    pub old_checkpoints: usize,
}

/// One line of a feed. A checkpoint has only `cursor` and `operation` of these fields.
#[derive(Deserialize)]
struct Line<'a> {
    cursor: &'a str,
    operation: &'a str,
    /// Present only in the account's feed.
    collection: Option<&'a str>,
    #[serde(default)]
    object_id: &'a str,
    #[serde(default)]
    sequence: usize,
    #[serde(default)]
    time: &'a str,
    version: Option<&'a str>,
    meta: Option<Meta>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
}

/// The `meta` that the campaign's writers attach to every change.
#[derive(Deserialize, Clone, Copy)]
struct Meta {
    request: u64,
}

/// Everything that one tenant's read sessions are compared with.
struct Oracle<'a> {
    model: Model<'a>,
    /// The write requests that took effect, in the order in which they were decided.
    requests: Vec<&'a WriteRequest>,
    episodes: &'a [Episode],
    /// The `time` of each change, by collection and sequence number. The model cannot predict it,
    /// so the first session that contains the change sets the value for all the others.
    times: HashMap<(usize, usize), &'a str>,
}

/// Checks every tenant's history. The findings also include the incidents of the run.
pub fn check(history: &History) -> CheckResult {
    let mut result = CheckResult { findings: history.incidents.clone(), ..CheckResult::default() };
    for tenant in &history.tenants {
        let findings = check_tenant(tenant, &history.episodes, &mut result);
        for finding in findings.iter().take(MAX_FINDINGS_PER_TENANT) {
            result.findings.push(format!("{finding:.300} ({})", tenant.name));
        }
    }
    result
}

/// Returns the findings of one tenant, and adds to the counts in `result`.
fn check_tenant(
    tenant: &TenantHistory,
    episodes: &[Episode],
    result: &mut CheckResult,
) -> Vec<Finding> {
    if tenant.final_ledger.is_empty() {
        return vec!["recovery: the ledger was not read, so nothing else can be checked".into()];
    }
    let order = request_order(&tenant.final_ledger);
    let mut findings = Vec::from_iter(check_request_order(tenant, &order).err());

    let mut oracle =
        Oracle { model: Model::new(), requests: Vec::new(), episodes, times: HashMap::new() };
    let mut first_wrong_outcome = None;
    for &number in &order {
        let Some(request) = tenant.requests.get(&number) else { continue };
        let expected = oracle.model.decide(number, &request.changes);
        oracle.requests.push(request);
        if let WriteResult::Decided(body) = &request.result
            && reported_outcomes(body) != expected
        {
            first_wrong_outcome
                .get_or_insert(format!("outcomes: request {number} got {body}, not {expected}"));
        }
    }
    findings.extend(first_wrong_outcome);

    for session in &tenant.sessions {
        let checker = SessionChecker::new(session.feed);
        if let Err(finding) = checker.check(&session.responses, &mut oracle, result) {
            findings.push(format!("{finding}, for the {}", session.reader));
        }
    }

    if !tenant.mirror_snapshots.iter().all(|snapshot| oracle.model.has_had_state(snapshot)) {
        findings.push("mirror: its tables did not match the state after any request".into());
    }
    findings.extend(relay::check_events(tenant, &oracle.model).err());
    findings
}

/// Converts the response to a write into the form that [`Model::decide`] returns.
fn reported_outcomes(body: &Value) -> Value {
    let rejected: Vec<_> =
        body["rejected"].as_array().unwrap().iter().map(|reject| &reject["index"]).collect();
    json!([[body["applied"], body["unchanged"], body["stale"]], rejected])
}

/// Returns the numbers of the requests in the order of their first markers in the ledger.
fn request_order(ledger: &str) -> Vec<u64> {
    let lines = ledger.lines().map(|line| serde_json::from_str::<Line>(line).unwrap());
    let is_first_marker = |line: &Line| {
        line.object_id.starts_with(MARKER_ID) && line.object.unwrap().get().contains("begun")
    };
    lines.filter(is_first_marker).map(|line| line.meta.unwrap().request).collect()
}

/// Checks the order in which the requests took effect, and returns the first violation:
///
/// - No request takes effect twice, and a refused request does not take effect at all.
/// - Every acknowledged request takes effect, and before any request that was sent after its
///   acknowledgement.
fn check_request_order(tenant: &TenantHistory, order: &[u64]) -> Result<(), Finding> {
    let mut decided = BTreeSet::new();
    // The latest time at which any of the requests in `decided` was sent.
    let mut latest_sent_at = None;
    for number in order {
        let request =
            tenant.requests.get(number).filter(|request| request.result != WriteResult::Refused);
        let request = request.ok_or(format!("once: request {number} was refused or never sent"))?;
        if !decided.insert(number) {
            return Err(format!("once: request {number} took effect twice"));
        }
        if request.is_acknowledged() && Some(request.answered_at) < latest_sent_at {
            return Err(format!("order: request {number} took effect after a later one"));
        }
        latest_sent_at = latest_sent_at.max(Some(request.sent_at));
    }
    for (number, request) in &tenant.requests {
        if request.is_acknowledged() && !decided.contains(number) {
            return Err(format!("once: request {number} was acknowledged, and is lost"));
        }
    }
    Ok(())
}
