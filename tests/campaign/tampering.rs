//! Tests that the checker can fail. Each case edits a history that has passed, so that it breaks
//! one guarantee, and the checker must then report the matching finding.

use std::time::Duration;

use crate::{
    check::check,
    history::{History, ReadResponse, TenantHistory, WriteRequest, WriteResult},
};

/// Text that the findings must contain, and the edit that must cause that finding.
type Tampering = (&'static str, fn(&mut TenantHistory));

const TAMPERINGS: [Tampering; 11] = [
    // Add an acknowledged request that is not in the ledger. Real request numbers start at 1.
    ("once: request 0 was acknowledged, and is lost", |tenant| {
        let copy = decided_requests(tenant).next().unwrap().clone();
        tenant.requests.insert(0, copy);
    }),
    // Make every request appear in the ledger twice.
    ("took effect twice", |tenant| tenant.final_ledger = tenant.final_ledger.repeat(2)),
    // Claim that a request which took effect got 429.
    ("was refused", |tenant| {
        decided_requests(tenant).next().unwrap().result = WriteResult::Refused;
    }),
    // Claim that the last request was answered at the start of the run.
    ("took effect after a later one", |tenant| {
        let start = decided_requests(tenant).next().unwrap().sent_at;
        decided_requests(tenant).last().unwrap().answered_at = start;
    }),
    // Change a count in the response to a write.
    ("outcomes: ", |tenant| {
        let request = decided_requests(tenant).next().unwrap();
        let WriteResult::Decided(body) = &mut request.result else { return };
        body["stale"] = 1_000.into();
    }),
    // Deliver another tenant's objects.
    ("another change has this sequence", |tenant| {
        edit_first_page(tenant, |lines| lines.replace("busy-0", "busy-1"));
    }),
    // Give one reader different times than the others, as lines of an aborted transaction have.
    ("aborted: ", |tenant| {
        edit_first_page(tenant, |lines| lines.replace(r#""time":"2"#, r#""time":"1"#));
    }),
    // Drop the first line of a page.
    ("gaps: ", |tenant| edit_first_page(tenant, |lines| lines.split_once('\n').unwrap().1.into())),
    // Deliver a page twice, so that the cursor goes back.
    ("cursors: ", |tenant| edit_first_page(tenant, |lines| lines.repeat(2))),
    // Claim that every page was requested 3 s later, when its checkpoint was already out of date.
    ("fresh: ", |tenant| {
        for response in pager_responses(tenant) {
            response.requested_at += Duration::from_secs(3);
        }
    }),
    // Remove one row of `churn` from the mirror's last snapshot.
    ("mirror: ", |tenant| {
        let [_ledger, churn] = tenant.mirror_snapshots.last_mut().unwrap();
        churn.pop_first();
    }),
];

fn decided_requests(tenant: &mut TenantHistory) -> impl Iterator<Item = &mut WriteRequest> {
    tenant.requests.values_mut().filter(|request| request.is_decided())
}

/// Returns the responses of the reader that reads the ledger in pages.
fn pager_responses(tenant: &mut TenantHistory) -> impl Iterator<Item = &mut ReadResponse> {
    let session = tenant.sessions.iter_mut().find(|session| session.reader == "pager");
    session.unwrap().responses.iter_mut()
}

/// Applies `edit` to the pager's first page that contains an upsert.
fn edit_first_page(tenant: &mut TenantHistory, edit: impl Fn(&str) -> String) {
    let page = pager_responses(tenant).find(|page| page.lines.contains("upsert")).unwrap();
    page.lines = edit(&page.lines);
}

/// These edit the history of the tenant that has the relay.
const RELAY_TAMPERINGS: [Tampering; 3] = [
    ("relay: the handler got", |tenant| {
        let first = tenant.relay_events[0].id.clone();
        tenant.relay_events.retain(|event| event.id != first);
    }),
    ("relay: the handler got", |tenant| tenant.relay_events.reverse()),
    ("were sent again", |tenant| {
        let last = tenant.relay_events.last().unwrap().clone();
        tenant.relay_events.extend(vec![last; tenant.relay_restarts + 1]);
    }),
];

/// Applies each tampering to a fresh copy of the first tenant's history, and asserts that the
/// checker reports it. That tenant is `busy-0`, the one that has a mirror.
pub fn assert_each_is_detected(history: &History) {
    let with_relay = history.tenants.iter().find(|tenant| !tenant.relay_events.is_empty()).unwrap();
    let cases = TAMPERINGS.map(|case| (&history.tenants[0], case));
    let relay_cases = RELAY_TAMPERINGS.map(|case| (with_relay, case));
    for (tenant, (expected, tamper)) in cases.into_iter().chain(relay_cases) {
        let mut tenant = tenant.clone();
        tamper(&mut tenant);
        let findings = check(&History { tenants: vec![tenant], ..History::default() }).findings;
        scrollgate_harness::assert_mentions(&findings.join("\n"), expected);
    }
}
