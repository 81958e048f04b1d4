//! Roles, events and portal tokens with separate workers, shards, and nodes of the first release.

use reqwest::Method;
use scrollgate_harness::{
    Call, Kafka, Node, Release, SecuredBroker, Signal, assert_mentions, free_ports, wait_until,
};
use serde_json::json;

use super::{ADA_TOKEN, SUPPORT_TOKEN, configure, events, portal_token, private, public, text};
use crate::{acme::upserts, shards::configure_shard};

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn shards_record_each_action_once_and_share_portal_tokens() {
    let kafka = Kafka::shared();
    let port = free_ports();
    let urls = [port, port + 1].map(|port| format!("http://127.0.0.1:{port}"));
    let worker = Node::start(|serve| {
        configure(serve, "");
        kafka.configure(serve, "ingest");
    });
    let gateways = [0, 1].map(|index| {
        Node::start(|serve| {
            configure(serve, "event_retention = '90d'");
            serve.env("SCROLLGATE_PRIVATE_LISTEN", &urls[index]["http://".len()..]);
            configure_shard(serve, index, &urls);
            kafka.configure(serve, "gateway");
        })
    });
    // The tenant `abc` belongs to the second shard.
    let [other, owner] = gateways.map(Node::ready);
    let worker = worker.ready();
    assert_eq!(kafka.settings("events")["retention.ms"], "7776000000");
    assert_eq!(kafka.partitions("events"), 1);

    other.put_collection("users", json!({}));
    let write = |token| {
        private(&worker, token, "POST /ingest?tenant=abc&collection=users").json(&upserts(0..1, 0))
    };
    write(SUPPORT_TOKEN).expect(403);
    write(ADA_TOKEN).expect(200);
    private(&other, SUPPORT_TOKEN, "GET /admin/tenants/abc/feed/users").expect(200);
    // Calling a shard as another shard would avoids neither the roles nor the events.
    let as_shard = |token, path: &str| {
        private(&owner, token, &format!("GET /forwarded/admin{path}"))
            .header("scrollgate-shard", "1 of 2")
    };
    as_shard(SUPPORT_TOKEN, "/export").expect(403);
    as_shard(SUPPORT_TOKEN, "/tenants/abc/feed/users/digests").expect(200);
    for _ in 0..2 {
        as_shard(ADA_TOKEN, "/export").expect(200);
    }
    assert_mentions(other.admin(Method::GET, "/export").expect(200).text(), r#""kind":"end""#);
    private(&other, SUPPORT_TOKEN, "GET /admin/tenants").expect(200);

    let token = portal_token(&owner, "abc", json!({}));
    let mut stream = other.feed(&token, "/users").header("prefer", "stream").open();
    let key = public(&other, &token, "POST /keys").expect(201).json();
    owner.feed(&text(&key["key"]), "/users").expect(200);
    other.admin(Method::DELETE, "/tenants/abc").expect(202);
    stream.wait_for_end();

    let recorded = events(&owner, "");
    assert_eq!(events(&other, ""), recorded);
    let session = recorded[8].rsplit(' ').next().unwrap();
    let expected = [
        "admin collection.put - users",
        "ada feed.write abc users",
        "helpdesk feed.read abc users",
        "helpdesk digest.read abc users",
        "ada deployment.export - shard/1",
        "ada deployment.export - shard/1",
        "admin deployment.export - -",
        "admin deployment.export - shard/1",
        &format!("admin portal.create abc {session}"),
        &format!("portal:{session} feed.read abc users"),
        &format!("portal:{session} key.create abc {}", text(&key["id"])),
        "admin tenant.erase abc -",
    ];
    assert_eq!(recorded, expected);

    // Further tokens add nothing to the control topic, and a secret in a path reaches no topic.
    for gateway in [&other, &owner] {
        portal_token(gateway, "abc", json!({}));
    }
    let control = kafka.records("control");
    assert_eq!(control.iter().filter(|record| record.key.starts_with("portal")).count(), 1);
    other.admin(Method::DELETE, &format!("/tenants/abc/keys/{}", text(&key["key"]))).expect(404);
    assert!(kafka.records("events").iter().all(|it| !it.value.as_ref().unwrap().contains("sgk_")));

    // A gateway without the setting restores the default, but never shortens the retention.
    for (found, expected) in [("1000000", "31536000000"), ("-1", "-1")] {
        kafka.set("events", &[("retention.ms", found)]);
        other.reconfigure(|serve| configure(serve, ""));
        other.restart();
        assert_eq!(kafka.settings("events")["retention.ms"], expected);
    }
}

#[test]
#[ignore = "needs Java, Maven and the first release; use tests/run"]
fn a_deployment_that_may_not_create_the_events_topic_works_but_cannot_be_upgraded() {
    let secured = SecuredBroker::start();
    let mut kafka = Kafka::at(secured.broker.address());
    kafka.prefix = "scrollgate".into();
    let old = Node::start(|serve| kafka.configure(Release::First.select(serve), "gateway")).ready();
    old.put_collection("users", json!({}));

    // The last documented ACL is the one that allows creating topics.
    for acl in SecuredBroker::documented_acls().split_last().unwrap().1 {
        secured.grant(acl);
    }
    let new = Node::start(|serve| {
        crate::kafka_security::configure_sasl(&secured, "PLAIN", serve.arg("--roles=gateway"));
    });
    let new = new.ready();
    new.new_key("acme");
    assert_mentions(&new.log(), "key.create");
    assert_eq!(new.metric("scrollgate_event_failures_total"), 1.0);
    let missing = "the topic scrollgate.events does not exist; create it";
    assert_mentions(new.admin(Method::GET, "/topics").expect(200).text(), missing);
    new.admin(Method::GET, "/events").expect_problem(503, "unavailable", missing);
    new.admin(Method::POST, "/upgrade").expect_problem(503, "unavailable", missing);

    let create_topic = || {
        kafka.create("events", 1, &[("cleanup.policy", "delete")]);
        wait_until("the topic", || new.admin(Method::GET, "/events").reply().status == 200);
    };
    create_topic();
    // At level 1, events are stored without disturbing the first release, and there is no portal.
    new.admin(Method::POST, "/tenants/acme/portal").expect_problem(409, "upgrade_required", "");
    new.put_collection("users", json!({}));
    assert_eq!(events(&new, ""), ["admin collection.put - users"]);
    old.feed(&old.new_key("acme"), "").expect(200);
    old.stop(Signal::SIGTERM).success();

    // From level 2 on, nothing is changed or read without its event.
    new.admin(Method::POST, "/upgrade").expect(200);
    let leaked = new.admin(Method::POST, "/tenants/acme/keys").expect(201).json();
    kafka.delete("events");
    wait_until("the fault", || new.admin(Method::GET, "/topics").reply().text().contains(missing));
    new.admin(Method::POST, "/tenants/late/keys").expect_problem(503, "unavailable", missing);
    new.admin(Method::GET, "/tenants/acme/feed/users").expect_problem(503, "unavailable", missing);
    assert!(
        !kafka.records("control").iter().any(|it| it.value.iter().any(|it| it.contains("late")))
    );

    // The exception is a revocation, which is then only a log line.
    new.admin(Method::DELETE, &format!("/tenants/acme/keys/{}", text(&leaked["id"]))).expect(204);
    new.feed(&text(&leaked["key"]), "").expect(401);
    assert_mentions(&new.log(), "key.revoke");
}
