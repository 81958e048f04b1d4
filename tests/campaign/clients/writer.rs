//! A provider that writes late, repeated and conflicting versions, and changes without any.

use std::{
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use rand::{RngExt, rngs::StdRng};
use reqwest::Method;
use serde_json::json;

use super::{Tenant, route::Route};
use crate::history::{Answer, COLLECTIONS, Change, LEDGER, MARK, Request};

const IDS: u32 = 200;
/// Longer than a write waits for its outcome.
const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Writer<'a> {
    pub tenant: &'a Tenant,
    pub route: Route<'a>,
    pub random: StdRng,
    /// The changes of a request that failed. They go again, as a new request.
    pub unsure: Option<Vec<Change>>,
}

impl Writer<'_> {
    fn change(&mut self, request: u64) -> Change {
        let (tenant, random) = (self.tenant.name, &mut self.random);
        let version = random.random_bool(0.8).then(|| request + random.random_range(0..20));
        let id = match version {
            Some(_) => format!("{tenant}-v{}", random.random_range(0..IDS)),
            None => format!("{tenant}-u{}", random.random_range(0..IDS / 10)),
        };
        let variant = random.random_range(0..3);
        let object = json!({ "id": id, "version": version, "text": "é\"".repeat(20 * variant) });
        let object = random.random_bool(0.85).then(|| object.to_string());
        Change { collection: random.random_range(0..2), id, version, object }
    }

    fn changes(&mut self, request: u64) -> Vec<Change> {
        let most = if self.random.random_bool(0.02) { 990 } else { 100 };
        (0..self.random.random_range(1..most)).map(|_| self.change(request)).collect()
    }

    /// Gives the request's number if it was acknowledged.
    pub fn write(&mut self) -> Option<u64> {
        let (tenant, number) = (self.tenant, self.tenant.sent.fetch_add(1, SeqCst) + 1);
        let inner = self.unsure.take().unwrap_or_else(|| self.changes(number));
        let [first, last] = ["begun", "done"].map(|stage| {
            let object = Some(json!({ "tenant": tenant.name, stage: number }).to_string());
            Change { collection: LEDGER, id: MARK.into(), version: None, object }
        });
        let changes = [&[first], &inner[..], &[last]].concat();
        let body: String = changes.iter().map(|change| line(change, number)).collect();
        let prefer = if self.random.random_bool(0.1) { "respond-async" } else { "" };

        let (path, sent_at) = (format!("/ingest?tenant={}", tenant.name), Instant::now());
        let answer = self.route.attempt(
            tenant,
            |worker| {
                worker
                    .private(Method::POST, &path)
                    .header("prefer", prefer)
                    .body(body)
                    .timeout(TIMEOUT)
            },
            |response| match response.status().as_u16() {
                202 => Some(Answer::Accepted),
                _ => response.json().ok().map(Answer::Decided),
            },
        );
        let answer =
            answer.unwrap_or(if self.route.is_refused { Answer::Refused } else { Answer::Unknown });
        let request = Request { changes, sent_at, answered_at: Instant::now(), answer };
        let is_acknowledged = request.is_acknowledged();
        tenant.story.lock().requests.insert(number, request);
        self.unsure = (!is_acknowledged).then_some(inner);
        is_acknowledged.then_some(number)
    }
}

fn line(Change { collection, id, version, object }: &Change, request: u64) -> String {
    let (collection, version) = (COLLECTIONS[*collection], json!(version));
    let what =
        object.as_ref().map_or(r#""operation":"delete""#.into(), |it| format!(r#""object":{it}"#));
    format!(
        r#"{{"collection":"{collection}","object_id":"{id}","version":{version},"meta":{{"request":{request}}},{what}}}"#
    )
}
