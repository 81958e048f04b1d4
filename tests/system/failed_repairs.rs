//! Each kind of source recovers the changes that Kafka aborts when the repair of a hanging transaction
//! fails. The proxy drops the inbox's commit marker, and then the commit request of the repair.

use data_encoding::HEXLOWER;
use reqwest::Method;
use scrollgate_harness::{
    Broker, Call, Kafka, Mock, MockResponse, NetworkFault, Node, PostgresServer, Proxy, RawRecord,
    Replica, Signal, wait_until,
};
use serde_json::{Value, json};

use crate::{
    postgres::fixture::{create_database, init},
    sources::{configure, documented_config, github::hmac},
};

/// A node with one source, under its own topic prefix.
struct Deployment<'a> {
    kafka: &'a Kafka,
    proxy: &'a Proxy,
    node: Node,
}

impl<'a> Deployment<'a> {
    fn start(kafka: &'a Kafka, proxy: &'a Proxy, config: &str, variables: &[(&str, &str)]) -> Self {
        let node = Node::start(|serve| {
            kafka.configure(serve, "ingest,gateway");
            configure(serve.envs(variables.iter().copied()), config);
        });
        Self { kafka, proxy, node: node.ready() }
    }

    /// Starts a node whose source reads the new topic `theirs` into `users`.
    fn with_topic_source(kafka: &'a Kafka, proxy: &'a Proxy, settings: &str) -> Self {
        kafka.create("theirs", 1, &[]);
        let config = format!(
            "[collections.users]\n[sources.theirs]\ncollection = 'users'\ntopic = '{}'\n{settings}",
            kafka.name("theirs")
        );
        Self::start(kafka, proxy, &config, &[])
    }

    fn produce(&self, key: Value, value: Value) {
        let (key, value) = (key.to_string(), Some(value.to_string()));
        self.kafka.produce("theirs", &RawRecord { key, value, ..RawRecord::default() });
    }

    /// Makes Kafka abort the changes of the transaction that `send_input` causes, after it has committed
    /// the source's progress.
    fn lose_changes_of(&self, send_input: impl FnOnce()) {
        let Self { kafka, proxy, node } = self;
        proxy.lose_markers(vec![kafka.name("inbox")], send_input);
        proxy.with_fault("scrollgate", NetworkFault::LostEndTxn, || {
            wait_until("the repair", || node.log().contains("repairing a transaction"));
            let before = proxy.lost_commits();
            wait_until("the repair's commit", || proxy.lost_commits() > before);
            node.stop(Signal::SIGKILL);
        });
        node.resume();
    }

    /// Waits until the feed has exactly these objects, and a matching checkpoint.
    #[track_caller]
    fn wait_for_ids(&self, tenant: &str, collection: &str, ids: &[&str]) {
        let key = self.node.new_key(tenant);
        wait_until(&format!("{collection} of {tenant} to have {ids:?}"), || {
            let page = self.node.feed(&key, &format!("/{collection}")).reply();
            let mut replica = Replica::default();
            page.status == 200 && replica.apply(&page.lines()) && replica.objects.keys().eq(ids)
        });
    }

    fn rollbacks(&self) -> f64 {
        self.node.metric("scrollgate_source_rollbacks_total")
    }
}

/// The four cases share one broker, because starting it takes longer than a case does.
#[test]
#[ignore = "needs Java, Maven and PostgreSQL; use tests/run"]
fn no_source_loses_changes_when_the_repair_of_its_hanging_transaction_fails() {
    let proxy = Proxy::default();
    let broker = Broker::behind_proxies(1, "", |port| proxy.listen_for(port));
    changes_source_reads_again(&Kafka::at(broker.address()), &proxy);
    debezium_source_still_moves_the_row(&Kafka::at(broker.address()), &proxy);
    shim_fetches_again(&Kafka::at(broker.address()), &proxy);
    postgres_source_resyncs(&Kafka::at(broker.address()), &proxy);
}

fn changes_source_reads_again(kafka: &Kafka, proxy: &Proxy) {
    let deployment = Deployment::with_topic_source(kafka, proxy, "kind = 'changes'");
    let send = |id: u32| {
        deployment.produce(json!(id), json!({ "tenant": "acme", "object": { "id": id } }));
    };
    send(1);
    deployment.wait_for_ids("acme", "users", &["1"]);

    deployment.lose_changes_of(|| send(2));
    send(3);
    deployment.wait_for_ids("acme", "users", &["1", "2", "3"]);
    assert_eq!(deployment.rollbacks(), 1.0);
    // The source went back by one transaction, and not to the beginning.
    wait_until("two changes", || deployment.node.metric("scrollgate_source_changes_total") == 2.0);
}

/// The update has no previous row, so only the source's state says which feed must lose the row.
fn debezium_source_still_moves_the_row(kafka: &Kafka, proxy: &Proxy) {
    let settings = "kind = 'debezium'\ntenant = '/account'";
    let deployment = Deployment::with_topic_source(kafka, proxy, settings);
    let send = |op: &str, account: &str| {
        let event = json!({ "op": op, "before": null, "after": { "id": 1, "account": account } });
        deployment.produce(json!({ "id": 1 }), event);
    };
    send("c", "acme");
    deployment.wait_for_ids("acme", "users", &["1"]);

    deployment.lose_changes_of(|| send("u", "globex"));
    deployment.wait_for_ids("globex", "users", &["1"]);
    deployment.wait_for_ids("acme", "users", &[]);
    assert_eq!(deployment.rollbacks(), 1.0);
}

/// Issue 2 is never listed, so only the webhook's dirty marker can bring it into the feed.
fn shim_fetches_again(kafka: &Kafka, proxy: &Proxy) {
    let issue = |number: u32| json!({ "number": number, "title": "t" });
    let api = Mock::start(move |request| {
        match request.uri.path().rsplit('/').next().unwrap().parse::<u32>() {
            Ok(number) => MockResponse::ok(issue(number)),
            Err(_) => MockResponse::ok(json!([issue(1)])),
        }
    });
    let source = documented_config("shim.md", "github")
        .replace("1.3", "20")
        .replace("https://api.github.com", &api.url(""));
    let config = format!("[collections.issues]{source}");
    let secrets = [("GITHUB_TOKEN", "t"), ("GITHUB_WEBHOOK_SECRET", "secret")];
    let deployment = Deployment::start(kafka, proxy, &config, &secrets);
    deployment.wait_for_ids("example%2Fapp", "issues", &["1"]);

    deployment.lose_changes_of(|| {
        let event = json!({ "repository": { "full_name": "example/app" }, "issue": issue(2) });
        let signature = HEXLOWER.encode(&hmac(b"secret", &event.to_string()));
        let request = deployment.node.public(Method::POST, "/sources/github");
        request
            .header("x-github-event", "issues")
            .header("x-hub-signature-256", format!("sha256={signature}"))
            .body(event.to_string())
            .expect(200);
    });
    deployment.wait_for_ids("example%2Fapp", "issues", &["1", "2"]);
    assert_eq!(deployment.rollbacks(), 1.0);
}

fn postgres_source_resyncs(kafka: &Kafka, proxy: &Proxy) {
    let server = PostgresServer::start();
    let database = create_database(
        &server,
        "CREATE TABLE invoices (id int PRIMARY KEY, account_id text);
         INSERT INTO invoices VALUES (1, 'acme')",
    );
    let url = database.target();
    let config = init(&url, &["--apply"]).success();
    let deployment = Deployment::start(kafka, proxy, &config, &[("DATABASE_URL", url.as_str())]);
    deployment.wait_for_ids("acme", "invoices", &["1"]);

    deployment.lose_changes_of(|| _ = database.query("UPDATE invoices SET id = 2"));
    deployment.wait_for_ids("acme", "invoices", &["2"]);

    // The resync has deleted the repair's marker, so the source goes on to stream.
    database.query("INSERT INTO invoices VALUES (3, 'acme')");
    deployment.wait_for_ids("acme", "invoices", &["2", "3"]);
    assert_eq!(deployment.node.metric("scrollgate_source_resyncs_total"), 1.0);
}
