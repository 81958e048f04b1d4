//! The provider's checks: `reconcile` and `audit`.

use std::{fs, process::Command};

use scrollgate_harness::{Call, Ended, Kafka, Node, Process, RawRecord, Replica, scrollgate};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, upserts},
    copy::{ids, under_live_writes},
};

fn reconcile(gateway: &Node, export: &[Value], since: &str, flags: &[&str]) -> Ended {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!(export).to_string()).unwrap();
    let mut command = gateway.command(&["reconcile", "--tenant=acme", "--collection=users"]);
    command.arg(file.path()).args(["--since", since, "--settle=100ms", "--json"]).args(flags);
    Process::run(&mut command)
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn what_was_never_sent_is_found_and_repaired_with_the_roles_apart() {
    let kafka = Kafka::shared();
    let (worker, acme) = (kafka.node("ingest"), Acme::on(kafka.node("gateway")));
    let write = |changes: Value| {
        worker.ingest("tenant=acme&collection=users", changes.to_string()).expect(200);
    };
    write(upserts(0..400, 0));
    write(json!({ "version": 5, "object": { "id": 2 } }));
    let mut replica = acme.replica();
    let (since, mut truth) = (replica.cursor.clone(), replica.objects.clone());
    truth.remove("1");
    truth.insert("2".into(), json!({ "id": 2, "plan": "pro" }));
    truth.insert("new".into(), json!({ "id": "new" }));
    let export: Vec<_> = truth.values().cloned().collect();
    // It comes after the export, which must not undo it.
    truth.insert("3".into(), json!({ "id": 3, "late": true }));
    write(json!({ "object": truth["3"] }));

    let expected = json!([["new"], ["1"], ["2"]]);
    assert_eq!(ids(reconcile(&acme, &export, &since, &[]), 1), expected);
    assert_eq!(ids(reconcile(&acme, &export, &since, &["--repair"]), 0), expected);
    replica.sync(&acme, &acme.key, "users");
    assert_eq!(replica.objects, truth);
}

#[test]
fn live_changes_are_no_differences() {
    let acme = Acme::embedded();
    acme.write(upserts(0..400, 0));
    under_live_writes(&acme, || {
        let since = acme.replica().cursor;
        let export: Vec<_> = acme.replica().objects.into_values().collect();
        assert_eq!(ids(reconcile(&acme, &export, &since, &[]), 0), json!([[], [], []]));
    });
}

#[test]
fn a_truncated_export_deletes_nothing_unless_confirmed() {
    let acme = Acme::embedded();
    acme.write(upserts(0..10, 0));
    let Replica { cursor, objects, .. } = acme.replica();
    let export: Vec<_> = objects.into_values().take(4).collect();
    reconcile(&acme, &export, &cursor, &["--repair"]).failure("would delete 6 of the feed's 10");
    assert_eq!(acme.replica().objects.len(), 10);
    reconcile(&acme, &export, &cursor, &["--repair", "--confirm"]).success();
    assert_eq!(acme.replica().objects.len(), 4);
}

fn audit(place: impl FnOnce(&mut Command) -> &mut Command) -> (Option<i32>, Value) {
    let ended = Process::run(place(scrollgate().args(["audit", "--json"])));
    (ended.code, serde_json::from_str(&ended.stdout).unwrap_or_else(|_| panic!("{ended:?}")))
}

#[test]
fn audit_reads_the_embedded_log_of_a_running_server() {
    let acme = Acme::embedded();
    acme.write(upserts(0..100, 0));
    acme.post("", r#"{"object":{"id":820982911946154508}}"#).expect(200);
    acme.write(json!({ "operation": "delete", "object_id": 0 }));
    let clean = json!({ "feeds": 1, "objects": 100, "findings": [] });
    assert_eq!(audit(|audit| audit.arg("--data-dir").arg(acme.data_dir())), (Some(0), clean));
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn audit_names_records_forged_into_kafka() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    acme.write(upserts(0..3, 1));
    let audit =
        || audit(|audit| audit.args(["--kafka", &kafka.brokers, "--topic-prefix", &kafka.prefix]));
    assert_eq!(under_live_writes(&acme, audit).0, Some(0));

    let mut records = kafka.records("feed.users").into_iter();
    let (with_headers, bare) = (records.next().unwrap(), records.next().unwrap());
    for record in [with_headers, RawRecord { headers: Vec::new(), ..bare }] {
        let value = record.value.as_ref().map(|value| value.replace(r#""x""#, r#""y""#));
        kafka.produce("feed.users", &RawRecord { value, ..record });
    }
    let (code, report) = audit();
    let named = report["findings"].as_array().unwrap().iter();
    let named = named.map(|it| json!([it["tenant"], it["collection"], it["object_id"]]));
    let expected = json!([["acme", "users", "0"], ["acme", "users", "1"]]);
    assert_eq!((code, named.collect()), (Some(1), expected));
}
