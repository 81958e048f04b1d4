//! Connecting to Kafka with TLS, SASL and ACLs, and the errors when the connection fails at
//! startup.

use std::{fs, process::Command};

use reqwest::Method;
use scrollgate_harness::{
    Call, Kafka, Mock, Node, PASSWORD, Process, SecuredBroker, assert_mentions, repository,
    scrollgate, wait_until,
};
use serde_json::json;

use crate::acme::{Acme, upserts};

/// Configures a command to authenticate as the user `scrollgate` with this SASL mechanism.
pub fn configure_sasl(secured: &SecuredBroker, mechanism: &str, command: &mut Command) {
    let [authority, password] = ["tls.crt", "password"].map(|name| secured.file(name));
    let properties = format!(
        "security.protocol=SASL_SSL; sasl.mechanism={mechanism}; sasl.username=scrollgate;
         sasl.password=file:{}; ssl.ca.location={}",
        password.display(),
        authority.display(),
    );
    command
        .env("SCROLLGATE_KAFKA", &secured.sasl_address)
        .env("SCROLLGATE_KAFKA_PROPERTIES", properties);
}

/// Asserts that a node exits at startup with exactly one error message, which contains `cause`, and
/// that the password is not logged.
#[track_caller]
fn assert_startup_fails(adjust: impl FnOnce(&mut Command), cause: &str) {
    let node = Node::start(adjust);
    let log = node.wait().failure(cause).stderr;
    assert_eq!(log.lines().filter(|line| !line.contains(" INFO ")).count(), 1, "{log}");
    assert!(!log.contains("s3cret"), "{log}");
}

/// Creates the topics in the table of `docs/kafka.md`, with the settings that the table lists.
fn create_documented_topics(kafka: &Kafka) {
    let page = fs::read_to_string(repository().join("docs/kafka.md")).unwrap();
    for row in page.lines().filter(|line| line.contains("`cleanup.policy=")) {
        let words = row.split('`').skip(1).step_by(2).chain(["max.message.bytes=8388608"]);
        let settings: Vec<_> = words.clone().filter_map(|word| word.split_once('=')).collect();
        for topic in words.filter(|word| !word.contains('=')) {
            let partitions = if ["control", "events", "workers"].contains(&topic) { 1 } else { 4 };
            kafka.create(&topic.replace("COLLECTION", "users"), partitions, &settings);
        }
    }
}

#[test]
#[ignore = "needs Java and Maven; use tests/run"]
fn a_user_with_exactly_the_documented_acls_can_do_everything() {
    let secured = SecuredBroker::start();
    let mut kafka = Kafka::at(secured.broker.address());
    kafka.prefix = "scrollgate".into();
    create_documented_topics(&kafka);
    let scram = |serve: &mut Command| configure_sasl(&secured, "SCRAM-SHA-512", serve);
    let scram_with = |property| {
        move |serve: &mut Command| {
            scram(serve);
            let properties =
                serve.get_envs().find(|(name, _)| *name == "SCROLLGATE_KAFKA_PROPERTIES");
            let properties = format!("{};{property}", properties.unwrap().1.unwrap().display());
            serve.env("SCROLLGATE_KAFKA_PROPERTIES", properties);
        }
    };
    assert_startup_fails(scram_with("sasl.password=s3cret-but-wrong"), "invalid credentials");
    assert_startup_fails(scram_with("ssl.ca.location=/etc/ssl/certs"), "certificate verify failed");
    assert_startup_fails(scram_with("sasl.pasword=s3cret"), "sasl.pasword");
    assert_startup_fails(scram_with("acks=1"), "must set the Kafka property acks itself");
    assert_startup_fails(scram, "grant the ACLs");

    // The last documented ACL allows creating and altering topics. Everything else works without
    // it.
    let acls = SecuredBroker::documented_acls();
    let (create_topics_acl, needed) = acls.split_last().unwrap();
    for acl in needed {
        secured.grant(acl);
    }
    let acme = Acme::on(
        Node::start(|serve| scram(serve.env("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32")))
            .ready(),
    );
    let receiver = Mock::always(204);
    let hints = acme.admin(Method::POST, "/tenants/acme/hints");
    hints.json(&json!({ "url": receiver.url("/") })).expect(201);
    receiver.request(0);
    for id in 0..3 {
        acme.write(upserts(id..id + 1, 0));
    }
    wait_until("the inbox to be trimmed", || kafka.records("inbox").len() == 1);
    assert!(!acme.log().contains("WARN"), "{}", acme.log());
    acme.admin(Method::PUT, "/collections/teams").expect_problem(
        503,
        "unavailable",
        "may not create",
    );

    secured.grant(create_topics_acl);
    acme.put_collection("teams", json!({}));
    acme.put_collection("users", json!({ "history": "2h" }));
    assert_eq!(kafka.settings("feed.users")["min.compaction.lag.ms"], "7200000");

    let mut audit = scrollgate();
    configure_sasl(&secured, "PLAIN", audit.arg("audit"));
    assert_mentions(&Process::run(&mut audit).success(), "1 feeds with 3 objects");

    // A second node authenticates with a client certificate, and is configured through a file.
    let [certificate, key] = ["tls.crt", "tls.key"].map(|name| secured.file(name));
    let config = format!(
        "kafka = {:?}\n[kafka_properties]\nsecurity.protocol = 'SSL'\nssl.ca.location = {certificate:?}
         ssl.certificate.location = {certificate:?}\n'ssl.key.location' = {key:?}
         [topic_settings]\nsegment.ms = 7654321\nreplication.factor = 1",
        secured.mutual_tls_address
    );
    fs::write(secured.file("mutual.toml"), config).unwrap();
    let other = Node::start(|serve| {
        serve.args(["--roles=gateway", "--config"]).arg(secured.file("mutual.toml"));
    });
    other.wait_until_ready();
    assert_eq!(other.feed(&acme.key, "/users").expect(200).lines().len(), 4);
    other.put_collection("orders", json!({}));
    assert_eq!(kafka.settings("feed.orders")["segment.ms"], "7654321");
    assert!(!acme.log().contains(PASSWORD));
}

#[test]
fn an_unreachable_broker_fails_startup_with_one_error() {
    // This listener never responds. A closed port would not do, because another process could bind
    // it during the test.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    assert_startup_fails(|serve| _ = serve.args(["--kafka", &address]), &address);
}
