//! The shim, against a provider that behaves as Stripe documents, at its worst.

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
use scrollgate_harness::{Answer, Call, Kafka, Mock, Node, Received, Replica, Signal, wait_until};
use serde_json::{Value, json};

use super::{configure, documented, github::hmac, status};

const SECRET: &str = "whsec_c2VjcmV0";

struct Account {
    /// Deleted customers and cancelled subscriptions stay here.
    objects: BTreeMap<String, Value>,
    random: StdRng,
    failure_rate: f64,
    /// Every page but a list's first fails.
    fails_midway: bool,
}

impl Account {
    fn answer(&mut self, request: &Received) -> Answer {
        let (path, query) = (request.uri.path(), request.uri.query().unwrap_or_default());
        let after = query.split_once("starting_after=").map(|(_, id)| id);
        if request.header("authorization") != "Bearer sk_test" {
            return Answer::status(401);
        } else if self.random.random_bool(self.failure_rate)
            || (self.fails_midway && after.is_some())
        {
            return Answer::status(if self.random.random() && !self.fails_midway {
                429
            } else {
                500
            });
        }
        if let Some((_, id)) = path["/v1/".len()..].split_once('/') {
            return self.objects.get(id).map_or(Answer::status(404), Answer::ok);
        }
        let is_listed = |(id, object): &(&String, &Value)| {
            path.contains(object["object"].as_str().unwrap())
                && object["deleted"] != true
                && (object["status"] != "canceled" || query.contains("status=all"))
                && after.is_none_or(|after| ***id < *after)
        };
        let listed: Vec<_> =
            self.objects.iter().rev().filter(is_listed).map(|(_, object)| object).collect();
        Answer::ok(
            json!({ "object": "list", "data": listed[..listed.len().min(10)], "has_more": listed.len() > 10 }),
        )
    }

    /// Gives the event, whose copy of the object is not to be trusted.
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

    fn live(&self, kind: &str) -> BTreeMap<String, Value> {
        self.objects
            .clone()
            .into_iter()
            .filter(|(_, it)| it["object"] == kind && it["deleted"] != true)
            .collect()
    }
}

struct Stripe {
    account: Arc<Mutex<Account>>,
    server: Mock,
}

impl Stripe {
    fn start() -> Self {
        let random = StdRng::seed_from_u64(18);
        let mut account =
            Account { objects: BTreeMap::new(), random, failure_rate: 0.0, fails_midway: false };
        (0..25).for_each(|n| {
            _ = [account.change("customer", n, false), account.change("subscription", n, n == 3)]
        });
        let account = Arc::new(Mutex::new(account));
        let shared = Arc::clone(&account);
        Self { account, server: Mock::start(move |request| shared.lock().answer(request)) }
    }

    fn configure(&self, serve: &mut Command, sweep_every: &str) {
        let keys = format!(
            "api_url = '{}'\nsweep_every = '{sweep_every}'\nrequests_per_second = 200",
            self.server.url("")
        );
        configure(
            serve,
            &format!(
                "[collections.customers]\n[collections.subscriptions]{}{keys}",
                documented("shim.md", "stripe")
            ),
        );
        serve
            .env("STRIPE_API_KEY", "sk_test")
            .env("STRIPE_WEBHOOK_SECRET", format!("whsec_old,{SECRET}"));
    }

    #[track_caller]
    fn wait_for_feeds(&self, gateway: &Node, key: &str) {
        // Until then the feeds can be empty, and turn to loading between the two reads below.
        wait_until("a sweep", || {
            self.server
                .received()
                .iter()
                .any(|it| it.uri.query().is_some_and(|query| query.contains("limit=")))
        });
        wait_until("the feeds to converge", || {
            ["customer", "subscription"].iter().all(|kind| {
                gateway.feed(key, &format!("/{kind}s")).reply().status == 200
                    && Replica::of(gateway, key, &format!("{kind}s")).objects
                        == self.account.lock().live(kind)
            })
        });
    }

    fn wait_for_sweeps(&self, count: usize) {
        let begun = || {
            self.server.received().iter().filter(|it| it.uri == "/v1/customers?limit=100").count()
        };
        let goal = begun() + count;
        wait_until("more sweeps", || begun() >= goal);
    }
}

fn webhook(worker: &Node, event: &Value, secret: &str, age: u64) -> RequestBuilder {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() - age;
    let signature = HEXLOWER.encode(&hmac(secret.as_bytes(), &format!("{time}.{event}")));
    let request = worker.public(Method::POST, "/sources/stripe").body(event.to_string());
    request.header("stripe-signature", format!("t={time},v1=00,v1={signature},v0=00"))
}

#[test]
fn a_webhook_only_marks_and_the_fetch_decides() {
    let stripe = Stripe::start();
    stripe.account.lock().fails_midway = true;
    let node = Node::start(|serve| stripe.configure(serve, "6h")).ready();
    let key = node.new_key("acme");
    status(&node, |it| {
        it["state"] == "failing" && it["last_error"].as_str().unwrap().contains("500")
    });
    node.feed(&key, "/customers").problem(503, "feed_loading", "");
    stripe.account.lock().fails_midway = false;
    stripe.wait_for_feeds(&node, &key);

    let events =
        ["customer", "subscription"].map(|kind| stripe.account.lock().change(kind, 7, true));
    webhook(&node, &events[0], "whsec_wrong", 0).problem(401, "unauthorized", "does not fit");
    webhook(&node, &events[0], SECRET, 400).problem(401, "unauthorized", "5 minutes");
    webhook(&node, &json!({ "data": { "object": { "id": "x", "object": "payout" } } }), SECRET, 0)
        .expect(200);
    stripe.account.lock().failure_rate = 1.0;
    events.iter().for_each(|event| _ = webhook(&node, event, SECRET, 0).expect(200));
    node.restart();
    stripe.account.lock().failure_rate = 0.0;
    stripe.wait_for_feeds(&node, &key);
    assert_eq!(node.metric("scrollgate_source_drift_total"), 0.0);
    assert!(!node.log().contains("sk_test"));
}

#[test]
fn sweeps_count_the_drift_and_write_nothing_else() {
    let stripe = Stripe::start();
    let node = Node::start(|serve| stripe.configure(serve, "1s")).ready();
    let key = node.new_key("acme");
    stripe.wait_for_feeds(&node, &key);
    stripe.wait_for_sweeps(2);
    assert_eq!(node.metric("scrollgate_source_changes_total"), 50.0);

    stripe.account.lock().fails_midway = true;
    stripe.account.lock().change("customer", 1, true);
    status(&node, |it| it["state"] == "failing");
    assert_eq!(Replica::of(&node, &key, "customers").objects.len(), 25);
    let mut account = stripe.account.lock();
    account.fails_midway = false;
    _ = [account.change("customer", 2, false), account.change("customer", 99, false)];
    drop(account);
    stripe.wait_for_feeds(&node, &key);
    stripe.wait_for_sweeps(2);
    assert_eq!(
        ["drift", "changes"].map(|it| node.metric(&format!("scrollgate_source_{it}_total"))),
        [3.0, 53.0]
    );

    node.admin(Method::DELETE, "/tenants/acme/feed/customers").expect(202);
    wait_until("the feed to be filled again", || {
        node.metric("scrollgate_source_changes_total") == 78.0
    });
    stripe.wait_for_feeds(&node, &key);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn the_feed_converges_through_bad_webhooks_failures_and_kill_9() {
    let (stripe, kafka, mut random) = (Stripe::start(), Kafka::shared(), StdRng::seed_from_u64(1));
    stripe.account.lock().failure_rate = 0.1;
    let workers = [(); 2].map(|()| {
        Node::start(|serve| {
            kafka.configure(serve, "ingest");
            stripe.configure(serve, "2s");
        })
    });
    workers.iter().for_each(Node::wait_until_ready);
    let (gateway, mut on_their_way) = (kafka.node("gateway"), Vec::new());
    for round in 0..240 {
        let kind = ["customer", "subscription"][random.random_range(0..2)];
        let event =
            stripe.account.lock().change(kind, random.random_range(0..40), random.random_bool(0.3));
        // Dropped, sent once or repeated, and then held back and reordered.
        on_their_way.extend(vec![event; random.random_range(0..3)]);
        while on_their_way.len() > 5 {
            let event = on_their_way.swap_remove(random.random_range(0..on_their_way.len()));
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
            .filter(|it| {
                it.private(Method::GET, "/metrics")
                    .expect(200)
                    .text()
                    .contains("scrollgate_source_lag{")
            })
            .count()
    };
    wait_until("one owner", || owners() == 1);

    let notes: Vec<_> =
        kafka.records("state").into_iter().filter_map(|it| Some((it.key, it.value?))).collect();
    let members = |start: &str| {
        let note: Value =
            serde_json::from_str(&notes.iter().find(|(key, _)| key.starts_with(start)).unwrap().1)
                .unwrap();
        Vec::from_iter(note.as_object().unwrap().keys().cloned()).join(" ")
    };
    // Stored formats.
    assert_eq!(members("source/stripe/0/dirty/"), "failures id kind tenant");
    assert_eq!(
        members("source/stripe/0/sweep/customer/acme"),
        "failures kind life page retry_at swept_at tenant"
    );
    assert_eq!(
        members("source-status/stripe/0"),
        "drift lag last_error last_error_at name part state updated_at"
    );
}

#[test]
fn a_connect_account_is_a_tenant_of_its_own() {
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
    let mut event = stripe.account.lock().change("customer", 1, false);
    event["account"] = "acct_1".into();
    node.wait_until_ready();
    webhook(&node, &event, SECRET, 0).expect(200);
    stripe.wait_for_feeds(&node, &node.new_key("acct_1"));
    assert!(stripe.server.received().iter().all(|it| it.header("stripe-account") == "acct_1"));
}
