//! Every tool must take the largest objects that the server accepts. Those consist of line
//! separators, which are served as escapes of up to three times their size.

use std::fs;

use scrollgate_client::Feed;
use scrollgate_harness::{
    Call, Database, Kafka, Mock, MockResponse, Node, Process, Replica, scrollgate,
};
use serde_json::json;
use tokio::runtime::Runtime;

use crate::{
    acme::Acme,
    conformance::driver::{Driver, Library},
    mirror_fixture::{MirrorFixture, differing_ids, on_both_databases},
};

on_both_databases!(the_largest_objects_are_mirrored_verified_and_repaired);

/// Returns an object of exactly 1 MiB, which is almost entirely `separator`.
fn largest_object(id: &str, separator: char) -> String {
    let start = format!(r#"{{"id":"{id}","literal":"\\u2028","a":""#);
    let room = (1 << 20) - start.len() - 2;
    let width = separator.len_utf8();
    [start, separator.to_string().repeat(room / width), "x".repeat(room % width), "\"}".into()]
        .concat()
}

fn write_largest_objects(acme: &Acme) {
    for (id, separator) in [("nel", '\u{85}'), ("ls", '\u{2028}'), ("ps", '\u{2029}')] {
        acme.post("&format=objects", largest_object(id, separator)).expect(200);
    }
}

fn the_largest_objects_are_mirrored_verified_and_repaired(fixture: MirrorFixture) {
    write_largest_objects(&fixture.acme);
    let run = |arguments| Process::run(&mut fixture.command_for("_all", arguments));
    run("mirror").success();
    fixture.database.query("DELETE FROM users WHERE id = 'nel'");
    assert_eq!(differing_ids(run("verify --repair"), 0), json!([["users/nel"], [], []]));
    assert!(fixture.equals_feed());
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn the_largest_objects_are_mirrored_from_kafka() {
    let acme = Acme::on(Kafka::shared().node("ingest,gateway"));
    let fixture = MirrorFixture { acme, database: Database::sqlite() };
    the_largest_objects_are_mirrored_verified_and_repaired(fixture);
}

#[test]
fn the_client_asks_for_no_more_objects_than_always_fit_in_one_response() {
    let checkpoint =
        json!({ "cursor": "1", "operation": "checkpoint", "count": 0, "checksum": "0" });
    let gateway = Mock::start(move |_| {
        MockResponse::ok(format!("{checkpoint}\n"))
            .with_header("content-type", "application/x-ndjson")
    });
    let feed = Feed::new(&gateway.url("/feed/users"), "k").unwrap();
    let ids = Vec::from_iter((0..100).map(|id| id.to_string()));
    Runtime::new().unwrap().block_on(feed.objects(&ids)).unwrap();
    let requests = gateway.received();
    let counts = requests.iter().map(|request| request.uri.query().unwrap().matches("id=").count());
    assert_eq!(counts.clone().sum::<usize>(), ids.len());
    // An object is served with up to 3 MiB, and a gateway refuses a response of over 112 MiB.
    assert!(counts.max().unwrap() * 3 < 112);
}

#[test]
fn the_largest_objects_pass_through_tail_audit_reconcile_push_export_and_import() {
    let acme = Acme::embedded();
    write_largest_objects(&acme);
    let objects = acme.replica().objects;
    let mut command = scrollgate();
    command.args(["tail", &(acme.public_url() + "/feed/users")]).env("SCROLLGATE_KEY", &acme.key);
    let mut tail = Process::start(&mut command);
    tail.until("a checkpoint", |tail| tail.stdout().find("checksum"));
    Process::run(scrollgate().args(["audit", "--data-dir"]).arg(acme.data_dir())).success();

    // Write the objects to a file exactly as they were served.
    let lines = tail.stdout();
    let served =
        lines.lines().filter_map(|line| line.split_once(r#","object":"#)?.1.strip_suffix('}'));
    let served = Vec::from_iter(served);
    assert!(served.len() == 3 && served.iter().all(|object| object.len() > 2_000_000));
    let file = acme.data_dir().join("file");
    fs::write(&file, served.join("\n")).unwrap();
    let reconcile = |flags: &[&str]| {
        let mut command = acme.command(&["reconcile", "--tenant=acme", "--collection=users"]);
        Process::run(command.args(["--since", &acme.replica().cursor]).args(flags).arg(&file))
    };
    reconcile(&[]).success();
    acme.write(json!({ "operation": "delete", "object_id": "nel" }));
    reconcile(&["--repair"]).success();
    assert!(acme.replica().objects == objects);
    let mut push = acme.command(&["push", "--tenant=copy", "--collection=users", "--objects"]);
    Process::run(push.arg(&file)).success();
    assert!(Replica::bootstrap(&acme, &acme.new_key("copy"), "users").objects == objects);
    // The server's own limit still counts the bytes that it receives.
    acme.post("&format=objects", served[0].to_owned()).expect(413);

    Process::run(acme.command(&["export"]).arg(&file)).success();
    let new = Node::embedded();
    Process::run(new.command(&["import"]).arg(&file)).success();
    assert!(Replica::bootstrap(&new, &acme.key, "users").objects == objects);
}

#[test]
#[ignore = "needs Python and Node packages; use tests/run"]
fn the_client_libraries_verify_the_largest_objects() {
    let acme = Acme::embedded();
    write_largest_objects(&acme);
    for library in [Library::Python, Library::TypeScript] {
        let driver = Driver::start(library);
        driver.call("client", json!({ "url": acme.public_url(), "key": acme.key }));
        driver.call("replica", json!({ "feed": "users" }));
        driver.run("sync");
        assert_eq!(driver.run("objects")["users"].as_object().unwrap().len(), 3);
    }
}
