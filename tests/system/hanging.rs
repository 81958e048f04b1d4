//! Transactions that Kafka ends without writing all their markers.

use std::{ops::Range, thread};

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use reqwest::Method;
use scrollgate_harness::{
    Broker, Call, Kafka, Node, PATIENCE, Proxy, RawRecord, Signal, Trouble, eventually, wait_until,
};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, each, upserts},
    sources::configure,
};

struct Scene {
    acme: Acme,
    kafka: Kafka,
    _broker: Broker,
    proxy: Proxy,
}

impl Scene {
    /// With one object, which comes from the source, so that it has started too.
    fn start() -> Self {
        let proxy = Proxy::default();
        let broker = Broker::behind(1, "", |port| proxy.before(port));
        let kafka = Kafka::at(broker.address());
        kafka.create("theirs", 1, &[]);
        let source = format!(
            "[collections.users]\n[sources.theirs]\nkind = 'changes'\ncollection = 'users'\ntopic = '{}'",
            kafka.name("theirs")
        );
        let node = Node::start(|serve| {
            kafka.configure(serve, "ingest,gateway");
            configure(serve, &source);
        });
        let node = node.ready();
        let scene =
            Self { acme: Acme { key: node.new_key("acme"), node }, kafka, _broker: broker, proxy };
        scene.send(0);
        scene.expect_once(1);
        scene
    }

    fn send(&self, id: u32) {
        let value = Some(json!({ "tenant": "acme", "object": { "id": id } }).to_string());
        self.kafka.produce("theirs", &RawRecord { value, ..RawRecord::default() });
    }

    fn lose_markers<T>(&self, topics: &[&str], meanwhile: impl FnOnce() -> T) -> T {
        self.proxy.lose_markers(topics.iter().map(|it| self.kafka.name(it)).collect(), meanwhile)
    }

    fn accept(&self, ids: Range<u32>) {
        let post = self.acme.post("", upserts(ids, 0).to_string());
        post.header("prefer", "respond-async").expect(202);
    }

    /// The ids before the first checkpoint that can be had.
    fn ids(&self) -> Value {
        eventually("a checkpoint", || {
            let reply = Some(self.acme.users("").reply()).filter(|it| it.status == 200)?;
            let mut lines = reply.lines();
            lines
                .pop_if(|last| last["operation"] == "checkpoint")
                .map(|_| each(&lines, "object_id"))
        })
    }

    /// A view skips a record that was committed twice, so this also reads the topic.
    fn expect_once(&self, count: u32) {
        wait_until("the changes", || self.ids() == first_ids(count));
        let records = self.kafka.records("feed.users");
        assert_eq!(records.iter().filter(|it| it.key != "probe").count(), count as usize);
    }
}

fn first_ids(count: u32) -> Value {
    (0..count).map(|id| id.to_string()).collect()
}

#[test]
#[ignore = "needs Java and Maven; use tests/run"]
fn the_next_writer_ends_a_hanging_transaction_and_loses_nothing() {
    let scene = Scene::start();
    let Scene { acme, proxy, .. } = &scene;
    let applied = || acme.metric(r#"scrollgate_decided_changes_total{outcome="applied"}"#);

    // With a part that can be read, it commits, and nothing is decided again.
    for (id, topics) in
        (1..).zip([&["positions"][..], &["feed.users"], &["positions", "feed.users"]])
    {
        scene.lose_markers(topics, || acme.write(upserts(id..id + 1, 0)));
        assert_eq!(scene.ids(), first_ids(id + 1), "{topics:?}");
        wait_until("the count", || {
            acme.metric("scrollgate_writer_hanging_transactions_total") == f64::from(id)
        });
        assert_eq!(applied(), f64::from(id + 1), "{topics:?}");
    }
    scene.lose_markers(&["positions"], || scene.accept(4..5));
    scene.expect_once(5);

    scene.kafka.expire("receipts");
    scene.lose_markers(&["positions", "feed.users"], || scene.accept(5..6));
    scene.expect_once(6);

    // The only worker starts with the lane held up.
    scene.lose_markers(&["positions"], || scene.accept(6..7));
    acme.restart();
    scene.expect_once(7);

    // Kafka aborts what a dead writer left.
    for (ids, topic) in [(7..8, "feed.users"), (8..900, "positions")] {
        proxy.trouble("scrollgate", Trouble::LostEndTxn, || {
            let before = proxy.lost_commits();
            scene.accept(ids.clone());
            wait_until("a commit", || proxy.lost_commits() > before);
            acme.stop(Signal::SIGKILL);
        });
        thread::scope(|scope| _ = scene.lose_markers(&[topic], || scope.spawn(|| acme.resume())));
        scene.expect_once(ids.end);
    }

    let versioned = json!({ "object": { "id": 0 }, "version": 1 });
    acme.write(json!([versioned]));
    let conflict = json!({ "object": { "id": 0, "name": "other" }, "version": 1 });
    scene.lose_markers(&["rejects"], || acme.post("", conflict.to_string()).reply());
    wait_until("the reject", || {
        let reply = acme.admin(Method::GET, "/rejects").reply();
        reply.status == 200 && reply.text().matches("version_conflict").count() == 1
    });
    assert_eq!(acme.metric("scrollgate_view_mismatched_feeds"), 0.0);
}

#[test]
#[ignore = "needs Java and Maven; use tests/run"]
fn a_source_ends_its_hanging_transaction_and_loses_nothing() {
    let scene = Scene::start();
    for (id, topics) in (1..).zip([&["inbox"][..], &["state"], &["inbox", "state"]]) {
        scene.lose_markers(topics, || scene.send(id));
        scene.expect_once(id + 1);
    }
    scene.send(4);
    scene.expect_once(5);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn another_producers_open_transaction_in_rejects_costs_no_takeover() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    let change = |name: u32| json!({ "object": { "id": 0, "name": name }, "version": 1 });
    acme.write(change(0));
    let stranger: BaseProducer =
        kafka.client().set("transactional.id", &kafka.prefix).create().unwrap();
    stranger.init_transactions(PATIENCE).unwrap();
    stranger.begin_transaction().unwrap();
    let rejects = kafka.name("rejects");
    for lane in 0..kafka.partitions("rejects") {
        stranger.send(BaseRecord::to(&rejects).partition(lane).key("k").payload("v")).unwrap();
    }
    stranger.flush(PATIENCE).unwrap();

    // A busy machine can cost some takeovers, but not one for each commit.
    let takeovers = || acme.metric("scrollgate_writer_takeovers_total");
    let before = takeovers();
    (1..=12).for_each(|name| _ = acme.post("", change(name).to_string()).expect(409));
    assert!(takeovers() < before + 10.0);
}
