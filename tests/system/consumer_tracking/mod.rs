//! The list of consumers: their positions, their reports, and who may see them.

mod credentials;
mod deployments;
mod positions;
mod reports;

use std::{
    thread,
    time::{Duration, Instant, SystemTime},
};

use reqwest::{Method, blocking::RequestBuilder};
use scrollgate_harness::{Call, Node, Replica, TEST_TIMEOUT, checksum, wait_until};
use serde_json::{Value, json};

use crate::acme::Acme;

/// Returns the consumers of one page, or `None` while the gateway cannot list them.
fn try_list(request: RequestBuilder) -> Option<Vec<Value>> {
    let reply = request.reply();
    (reply.status != 503).then(|| reply.expect(200).json()["consumers"].as_array().unwrap().clone())
}

fn admin_list(gateway: &Node, query: &str) -> RequestBuilder {
    gateway.admin(Method::GET, &format!("/consumers{query}"))
}

/// Waits until the list has one consumer for each row of `expected`, with the row's values in `fields`,
/// which are separated by spaces. Returns the consumers.
#[track_caller]
fn wait_for_list(
    request: impl Fn() -> RequestBuilder,
    fields: &str,
    expected: Value,
) -> Vec<Value> {
    let started = Instant::now();
    loop {
        let consumers = try_list(request());
        let row =
            |entry: &Value| Value::from_iter(fields.split(' ').map(|name| entry[name].clone()));
        let found = consumers.as_ref().map(|all| Value::from_iter(all.iter().map(row)));
        if found.as_ref() == Some(&expected) {
            return consumers.unwrap();
        }
        assert!(started.elapsed() < TEST_TIMEOUT, "expected {expected}, but found {found:?}");
        thread::sleep(Duration::from_millis(100));
    }
}

/// Calls [`wait_for_list`] for all consumers.
#[track_caller]
fn wait_for(gateway: &Node, fields: &str, expected: Value) -> Vec<Value> {
    wait_for_list(|| admin_list(gateway, ""), fields, expected)
}

/// Returns the report of a consumer that has this copy.
fn report_of(copy: &Replica) -> Value {
    json!({ "cursor": copy.cursor, "count": copy.objects.len(), "checksum": checksum(&copy.objects) })
}

/// Returns the report of a consumer that has lost one object of this copy.
fn wrong_report_of(copy: &Replica) -> Value {
    let mut objects = copy.objects.clone();
    objects.pop_first().unwrap();
    json!({ "cursor": copy.cursor, "count": objects.len(), "checksum": checksum(&objects) })
}

fn post_report(gateway: &Node, key: &str, feed: &str, report: &Value) -> RequestBuilder {
    let (name, query) = feed.split_once('?').unwrap_or((feed, ""));
    gateway
        .public(Method::POST, &format!("/feed/{name}/report?{query}"))
        .bearer_auth(key)
        .json(report)
}

/// Reads one page, and returns its last cursor.
#[track_caller]
fn read(gateway: &Node, key: &str, path: &str) -> String {
    let last = gateway.feed(key, path).expect(200).lines().pop().unwrap();
    last["cursor"].as_str().unwrap().into()
}

/// The number of consumers that [`many_consumers`] prepares.
const MANY: usize = 300;

/// Returns a function that makes each of [`MANY`] consumers poll an empty feed.
pub fn many_consumers(acme: &Acme) -> impl Fn() {
    let names = Vec::from_iter((0..10).map(|number| format!("c{number}")));
    for name in &names {
        acme.put_collection(name, json!({}));
    }
    let keys = Vec::from_iter((0..MANY / names.len()).map(|_| acme.new_key("acme")));
    let path = format!("/_all?collections={}", names.join(","));
    move || keys.iter().for_each(|key| _ = acme.feed(key, &path).expect(200))
}

/// Waits until [`MANY`] consumers are listed whose last read was at or after `time`.
#[track_caller]
pub fn wait_for_many(gateway: &Node, time: SystemTime) {
    // The list's times are rounded down to milliseconds.
    let is_recent = |one: &&Value| parse_time(&one["last_read"]) + Duration::from_millis(1) > time;
    wait_until("every consumer's last read", || {
        try_list(admin_list(gateway, ""))
            .is_some_and(|all| all.iter().filter(is_recent).count() == MANY)
    });
}

fn parse_time(time: &Value) -> SystemTime {
    humantime::parse_rfc3339(time.as_str().unwrap()).unwrap()
}
