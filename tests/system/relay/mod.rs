//! `scrollgate relay`. This file has the fixture that the tests share.

mod delivery;
mod recovery;
mod state;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    process::Command,
};

use reqwest::Method;
use scrollgate_harness::{
    Call, Database, Mock, MockRequest, MockResponse, Process, Signal, assert_mentions, scrollgate,
    wait_until,
};
use serde_json::{Value, json};

use crate::{acme::Acme, mirror_fixture::start_following};

const SECRET: &str = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";

/// A webhook handler, and the state file of a relay that calls it.
struct Receiver {
    handler: Mock,
    state: Database,
}

impl Receiver {
    fn new() -> Self {
        Self { handler: Mock::always(204), state: Database::sqlite() }
    }

    fn state_path(&self) -> PathBuf {
        self.state.target().strip_prefix("sqlite:").unwrap().into()
    }

    /// Returns a `relay` command. `flags` are separated by spaces.
    fn command_for(&self, url: &str, key: &str, flags: &str) -> Command {
        let mut command = scrollgate();
        command.args(["relay", url, "--json", "--to", &self.handler.url("/webhooks")]);
        command.arg("--state").arg(self.state_path()).args(flags.split_whitespace());
        command.env("SCROLLGATE_KEY", key).env("SCROLLGATE_RELAY_SECRET", SECRET);
        command
    }

    fn command(&self, acme: &Acme, feed: &str, flags: &str) -> Command {
        self.command_for(&format!("{}/feed/{feed}", acme.public_url()), &acme.key, flags)
    }

    /// Starts a relay, and waits until it has reached its first checkpoint.
    fn start(&self, acme: &Acme, feed: &str, flags: &str) -> Process {
        start_following(&mut self.command(acme, feed, flags))
    }

    fn answer(&self, status: u16) {
        self.handler.set_handler(move |_| MockResponse::status(status));
    }

    /// Returns the first request of each event. Asserts that an id's requests all have one body.
    fn events(&self) -> Vec<MockRequest> {
        let mut bodies = BTreeMap::new();
        let mut events = self.handler.received();
        events.retain(|request| {
            let earlier =
                bodies.insert(request.header("webhook-id").to_owned(), request.body.clone());
            assert!(earlier.as_ref().is_none_or(|body| *body == request.body), "{request:?}");
            earlier.is_none()
        });
        events
    }

    /// Waits for the events after the first `skipped`, and asserts their [summaries](summary).
    #[track_caller]
    fn expect(&self, relay: &mut Process, skipped: usize, expected: &[&str]) {
        let total = skipped + expected.len();
        relay.until("the events", |_| (self.events().len() >= total).then_some(()));
        self.wait_for_queue(relay, 0);
        assert_eq!(Vec::from_iter(self.events()[skipped..].iter().map(summary)), expected);
    }

    /// Waits until the queue has this many events.
    #[track_caller]
    fn wait_for_queue(&self, relay: &mut Process, length: usize) {
        relay.until("the queue's length", |_| {
            let rows = self.state.try_query("SELECT id FROM _relay_events").ok()?;
            (rows.len() == length).then_some(())
        });
    }

    /// Applies the events as a handler would, and returns its objects. Asserts that each event's type and
    /// `previous` agree with the events before it.
    fn replay(&self) -> BTreeMap<String, Value> {
        let mut objects = BTreeMap::new();
        for event in self.events() {
            let (id, body) = (event.header("scrollgate-object-id").to_owned(), body(&event));
            let action = body["type"].as_str().unwrap().rsplit('.').next().unwrap();
            let previous = match action {
                "deleted" => objects.remove(&id).filter(|object| *object == body["data"]),
                _ => objects.insert(id, body["data"].clone()),
            };
            assert_eq!(previous.is_none(), action == "created", "{body}");
            assert_eq!(body["previous"], previous.unwrap_or_default());
        }
        objects
    }

    fn ids(&self) -> BTreeSet<String> {
        self.events().iter().map(|event| event.header("webhook-id").into()).collect()
    }
}

fn body(request: &MockRequest) -> Value {
    serde_json::from_slice(&request.body).unwrap()
}

/// Describes an event as its type, its object's id, and the `v` of `previous` and of `data`.
fn summary(request: &MockRequest) -> String {
    let body = body(request);
    let [event_type, id] = [&body["type"], &body["data"]["id"]].map(|it| it.as_str().unwrap());
    format!("{event_type} {id} {}>{}", body["previous"]["v"], body["data"]["v"])
}

fn put(id: &str, v: impl Into<Value>) -> Value {
    json!({ "object": { "id": id, "v": v.into() } })
}

fn remove(id: &str) -> Value {
    json!({ "operation": "delete", "object_id": id })
}

/// Empties acme's `users` and fills it again, which expires its cursors.
fn refill(acme: &Acme, changes: impl ToString) {
    acme.admin(Method::DELETE, "/tenants/acme/feed/users").expect(202);
    acme.post("", changes.to_string()).expect(200);
    let state = acme.admin(Method::PUT, "/tenants/acme/feed/users/state");
    state.json(&json!({ "loading": false })).expect(202);
    wait_until("the refill", || acme.users("").reply().status == 200);
}

#[track_caller]
fn stop(mut relay: Process) {
    relay.signal(Signal::SIGTERM);
    let ended = relay.wait();
    assert!(!ended.stderr.contains("panicked"), "{ended:?}");
    ended.success();
}

/// Runs the command, and asserts that it exits with 2 and reports this cause. Returns the message.
#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) -> String {
    let ended = Process::run(command);
    assert_eq!(ended.code, Some(2), "{ended:?}");
    assert_mentions(&ended.stderr, cause);
    ended.stderr
}
