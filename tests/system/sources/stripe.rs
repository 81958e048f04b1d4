//! The shim against a mock of Stripe's API. The mock shows the worst behaviour that Stripe
//! documents: failed requests, and webhooks that are lost, repeated, reordered or out of date.

use std::{
    collections::BTreeMap,
    process::Command,
    sync::Arc,
    time::{Duration, SystemTime},
};

use data_encoding::HEXLOWER;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::{Method, blocking::RequestBuilder};
use scrollgate_harness::{
    Call, Kafka, Mock, MockRequest, MockResponse, Node, Replica, Signal, wait_until,
};
use serde_json::{Value, json};

use super::{configure, documented_config, github::hmac, wait_for_status};
use crate::moves::{run, start_awaiting};

pub const SECRET: &str = "whsec_c2VjcmV0";

/// The data of the mock Stripe account, and the failures that its API simulates.
struct Account {
    /// All objects by id, including deleted customers and cancelled subscriptions.
    objects: BTreeMap<String, Value>,
    random: StdRng,
    /// The probability that a request gets a 429 or a 500.
    failure_rate: f64,
    /// If true, every page of a list fails except the first.
    fails_midway: bool,
}

impl Account {
    /// Serves a request for one object, or for a page of up to ten objects.
    fn respond(&mut self, request: &MockRequest) -> MockResponse {
        let path = request.uri.path();
        let query = request.uri.query().unwrap_or_default();
        let after = query.split_once("starting_after=").map(|(_, id)| id);
        if request.header("authorization") != "Bearer sk_test" {
            return MockResponse::status(401);
        } else if self.random.random_bool(self.failure_rate)
            || (self.fails_midway && after.is_some())
        {
            return MockResponse::status(if self.random.random() && !self.fails_midway {
                429
            } else {
                500
            });
        }
        if let Some((_, id)) = path["/v1/".len()..].split_once('/') {
            return self.objects.get(id).map_or(MockResponse::status(404), MockResponse::ok);
        }
        let is_listed = |(id, object): &(&String, &Value)| {
            path.contains(object["object"].as_str().unwrap())
                && object["deleted"] != true
                && (object["status"] != "canceled" || query.contains("status=all"))
                && after.is_none_or(|after| ***id < *after)
        };
        let listed: Vec<_> =
            self.objects.iter().rev().filter(is_listed).map(|(_, object)| object).collect();
        MockResponse::ok(
            json!({ "object": "list", "data": listed[..listed.len().min(10)], "has_more": listed.len() > 10 }),
        )
    }

    /// Changes an object, and returns the webhook event for the change. If `ends` is true, a
    /// customer is deleted or a subscription is cancelled. The event's type and its copy of the
    /// object are deliberately unreliable, because the shim must fetch the object instead.
    fn change(&mut self, kind: &str, number: u32, ends: bool) -> Value {
        let id = format!("{}_{number:03}", &kind[..3]);
        let object = match (kind, ends) {
            ("customer", true) => json!({ "id": id, "object": kind, "deleted": true }),
            _ => {
                json!({ "id": id, "object": kind, "status": if ends { "canceled" } else { "active" }, "n": self.random.random::<u32>() })
            }
        };
        self.objects.insert(id.clone(), object);
        json!({ "type": "customer.subscription.deleted", "data": { "object": { "id": id, "object": kind, "stale": true } } })
    }

    /// Creates or updates an object, and returns the webhook event.
    fn upsert(&mut self, kind: &str, number: u32) -> Value {
        self.change(kind, number, false)
    }

    /// Deletes a customer or cancels a subscription, and returns the webhook event.
    fn end(&mut self, kind: &str, number: u32) -> Value {
        self.change(kind, number, true)
    }

    /// Returns the objects that the feed of this kind should hold. That includes cancelled
    /// subscriptions, but not deleted customers.
    fn live(&self, kind: &str) -> BTreeMap<String, Value> {
        self.objects
            .clone()
            .into_iter()
            .filter(|(_, object)| object["object"] == kind && object["deleted"] != true)
            .collect()
    }
}

/// The mock API server, and the account that it serves.
struct Stripe {
    account: Arc<Mutex<Account>>,
    server: Mock,
}

impl Stripe {
    /// Starts the server with 25 customers and 25 subscriptions, of which one is cancelled.
    fn start() -> Self {
        let random = StdRng::seed_from_u64(18);
        let mut account =
            Account { objects: BTreeMap::new(), random, failure_rate: 0.0, fails_midway: false };
        for n in 0..25 {
            account.upsert("customer", n);
            account.change("subscription", n, n == 3);
        }
        let account = Arc::new(Mutex::new(account));
        let shared = Arc::clone(&account);
        Self { account, server: Mock::start(move |request| shared.lock().respond(request)) }
    }

    /// Configures a node with the Stripe example from `docs/shim.md`, changed to call this mock.
    fn configure(&self, serve: &mut Command, sweep_every: &str) {
        let extra_settings = format!(
            "api_url = '{}'\nsweep_every = '{sweep_every}'\nrequests_per_second = 200",
            self.server.url("")
        );
        configure(
            serve,
            &format!(
                "[collections.customers]\n[collections.subscriptions]{}{extra_settings}",
                documented_config("shim.md", "stripe")
            ),
        );
        serve
            .env("STRIPE_API_KEY", "sk_test")
            .env("STRIPE_WEBHOOK_SECRET", format!("whsec_old,{SECRET}"));
    }

    /// Waits until both feeds match the account.
    #[track_caller]
    fn wait_for_feeds(&self, gateway: &Node, key: &str) {
        // Before the first sweep starts, a feed is served as empty. It could then enter the loading
        // state between the two reads below, and fail the second one.
        wait_until("a sweep", || {
            self.server
                .received()
                .iter()
                .any(|request| request.uri.query().is_some_and(|query| query.contains("limit=")))
        });
        wait_until("the feeds to converge", || {
            ["customer", "subscription"].iter().all(|kind| {
                gateway.feed(key, &format!("/{kind}s")).reply().status == 200
                    && Replica::bootstrap(gateway, key, &format!("{kind}s")).objects
                        == self.account.lock().live(kind)
            })
        });
    }

    /// Waits until `count` more sweeps of the customers have started.
    fn wait_for_sweeps(&self, count: usize) {
        let started = || {
            self.server
                .received()
                .iter()
                .filter(|request| request.uri == "/v1/customers?limit=100")
                .count()
        };
        let target = started() + count;
        wait_until("more sweeps", || started() >= target);
    }
}

/// Builds a webhook request, signed with `secret` and a timestamp that is `age` seconds old.
pub fn webhook(worker: &Node, event: &Value, secret: &str, age: u64) -> RequestBuilder {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() - age;
    let signature = HEXLOWER.encode(&hmac(secret.as_bytes(), &format!("{time}.{event}")));
    let request = worker.public(Method::POST, "/sources/stripe").body(event.to_string());
    request.header("stripe-signature", format!("t={time},v1=00,v1={signature},v0=00"))
}

#[test]
fn a_webhook_only_triggers_a_fetch_and_its_payload_is_not_stored() {
    let stripe = Stripe::start();
    stripe.account.lock().fails_midway = true;
    let node = Node::start(|serve| stripe.configure(serve, "6h")).ready();
    let key = node.new_key("acme");
    wait_for_status(&node, |part| {
        part["state"] == "failing" && part["last_error"].as_str().unwrap().contains("500")
    });
    node.feed(&key, "/customers").expect_problem(503, "feed_loading", "");
    stripe.account.lock().fails_midway = false;
    stripe.wait_for_feeds(&node, &key);

    let events = ["customer", "subscription"].map(|kind| stripe.account.lock().end(kind, 7));
    webhook(&node, &events[0], "whsec_wrong", 0).expect_problem(
        401,
        "unauthorized",
        "does not fit",
    );
    webhook(&node, &events[0], SECRET, 400).expect_problem(401, "unauthorized", "5 minutes");
    webhook(&node, &json!({ "data": { "object": { "id": "x", "object": "payout" } } }), SECRET, 0)
        .expect(200);

    // Webhooks that were accepted while the API was down must survive a crash. The next sweep is
    // six hours away, so only they can bring the feeds up to date.
    stripe.account.lock().failure_rate = 1.0;
    for event in &events {
        webhook(&node, event, SECRET, 0).expect(200);
    }
    node.restart();
    stripe.account.lock().failure_rate = 0.0;
    stripe.wait_for_feeds(&node, &key);
    assert_eq!(node.metric("scrollgate_source_drift_total"), 0.0);
    assert!(!node.log().contains("sk_test"));
}

#[test]
fn a_restored_shim_sweeps_at_once_for_the_webhooks_that_the_backup_lacks() {
    let files = tempfile::tempdir().unwrap();
    let stripe = Stripe::start();
    let old = Node::start(|serve| stripe.configure(serve, "6h")).ready();
    let key = old.new_key("acme");
    stripe.wait_for_feeds(&old, &key);
    run(&old, files.path(), "export backup").success();
    let event = stripe.account.lock().end("customer", 7);
    webhook(&old, &event, SECRET, 0).expect(200);
    stripe.wait_for_feeds(&old, &key);
    old.stop(Signal::SIGTERM).success();

    let new = start_awaiting("3", |serve| stripe.configure(serve, "6h"));
    run(&new, files.path(), "import backup").success();
    new.wait_until_ready();
    stripe.wait_for_feeds(&new, &key);
}

#[test]
fn sweeps_count_drift_and_write_only_the_objects_that_changed() {
    let stripe = Stripe::start();
    let node = Node::start(|serve| stripe.configure(serve, "1s")).ready();
    let key = node.new_key("acme");
    stripe.wait_for_feeds(&node, &key);
    stripe.wait_for_sweeps(2);
    assert_eq!(node.metric("scrollgate_source_changes_total"), 50.0);

    // A sweep that fails part of the way through must not delete anything.
    stripe.account.lock().fails_midway = true;
    stripe.account.lock().end("customer", 1);
    wait_for_status(&node, |part| part["state"] == "failing");
    assert_eq!(Replica::bootstrap(&node, &key, "customers").objects.len(), 25);
    let mut account = stripe.account.lock();
    account.fails_midway = false;
    account.upsert("customer", 2);
    account.upsert("customer", 99);
    drop(account);
    stripe.wait_for_feeds(&node, &key);
    stripe.wait_for_sweeps(2);
    assert_eq!(
        ["drift", "changes"].map(|name| node.metric(&format!("scrollgate_source_{name}_total"))),
        [3.0, 53.0]
    );

    // The shim refills an emptied feed.
    node.admin(Method::DELETE, "/tenants/acme/feed/customers").expect(202);
    wait_until("the feed to be filled again", || {
        node.metric("scrollgate_source_changes_total") == 78.0
    });
    stripe.wait_for_feeds(&node, &key);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn the_feed_converges_despite_unreliable_webhooks_api_failures_and_sigkill() {
    let stripe = Stripe::start();
    let kafka = Kafka::shared();
    let mut random = StdRng::seed_from_u64(1);
    stripe.account.lock().failure_rate = 0.1;
    let workers = [(); 2].map(|()| {
        Node::start(|serve| {
            kafka.configure(serve, "ingest");
            stripe.configure(serve, "2s");
        })
    });
    for worker in &workers {
        worker.wait_until_ready();
    }
    let gateway = kafka.node("gateway");
    let mut in_flight = Vec::new();
    for round in 0..240 {
        let kind = ["customer", "subscription"][random.random_range(0..2)];
        let event =
            stripe.account.lock().change(kind, random.random_range(0..40), random.random_bool(0.3));
        // Each webhook is dropped, sent once or sent twice. Deliveries are then delayed and
        // reordered.
        in_flight.extend(vec![event; random.random_range(0..3)]);
        while in_flight.len() > 5 {
            let event = in_flight.swap_remove(random.random_range(0..in_flight.len()));
            webhook(&workers[round % 2], &event, SECRET, 0).expect(200);
        }
        if round % 100 == 50 {
            let worker = &workers[round / 100];
            worker.stop(Signal::SIGKILL);
            worker.resume();
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    stripe.wait_for_feeds(&gateway, &gateway.new_key("acme"));
    let owners = || {
        workers
            .iter()
            .filter(|worker| {
                worker
                    .private(Method::GET, "/metrics")
                    .expect(200)
                    .text()
                    .contains("scrollgate_source_lag{")
            })
            .count()
    };
    wait_until("one owner", || owners() == 1);

    let state_entries: Vec<_> = kafka
        .records("state")
        .into_iter()
        .filter_map(|record| Some((record.key, record.value?)))
        .collect();
    let field_names = |start: &str| {
        let entry: Value = serde_json::from_str(
            &state_entries.iter().find(|(key, _)| key.starts_with(start)).unwrap().1,
        )
        .unwrap();
        Vec::from_iter(entry.as_object().unwrap().keys().cloned()).join(" ")
    };
    // These assertions pin the stored format of the shim's state entries.
    assert_eq!(field_names("source/stripe/0/dirty/"), "failures id kind tenant");
    assert_eq!(
        field_names("source/stripe/0/sweep/customer/acme"),
        "failures kind life page retry_at swept_at tenant"
    );
    assert_eq!(
        field_names("source-status/stripe/0"),
        "drift lag last_error last_error_at name part state updated_at"
    );
}

#[test]
fn a_stripe_connect_account_becomes_its_own_tenant() {
    let stripe = Stripe::start();
    let node = Node::start(|serve| {
        stripe.configure(serve, "6h");
        let file = serve.get_current_dir().unwrap().join("config.toml");
        std::fs::write(
            &file,
            std::fs::read_to_string(&file).unwrap().replace("\"acme\"", "'/account'"),
        )
        .unwrap();
    });
    let mut event = stripe.account.lock().upsert("customer", 1);
    event["account"] = "acct_1".into();
    node.wait_until_ready();
    webhook(&node, &event, SECRET, 0).expect(200);
    stripe.wait_for_feeds(&node, &node.new_key("acct_1"));
    assert!(
        stripe.server.received().iter().all(|request| request.header("stripe-account") == "acct_1")
    );
}
