//! `scrollgate reconcile` on feeds that a source has filled. The rows and the messages
//! follow the documentation of PostgreSQL and Debezium.

use std::fs;

use scrollgate_harness::{
    Kafka, Node, Process, ProcessOutput, RawRecord, Replica, assert_mentions, wait_until,
};
use serde_json::{Value, json};

use super::{configure, wait_for_status};
use crate::mirror_fixture::differing_ids;

struct Fixture {
    node: Node,
    key: String,
}

impl Fixture {
    /// Starts a source, and sends it the rows. `key_columns` make up each message's key.
    fn start(settings: &str, key_columns: &[&str], rows: &[Value]) -> Self {
        let kafka = Kafka::shared();
        kafka.create("rows", 1, &[]);
        for row in rows {
            let key: Vec<_> =
                key_columns.iter().map(|name| format!("\"{name}\":{}", row[name])).collect();
            let value = Some(json!({ "op": "c", "after": row }).to_string());
            kafka.produce(
                "rows",
                &RawRecord { key: format!("{{{}}}", key.join(",")), value, ..RawRecord::default() },
            );
        }
        let config = format!(
            "[collections.users]\n[sources.rows]\nkind = 'debezium'\ntopic = '{}'\nkafka = '{}'\ncollection = 'users'\ntenant = 'acme'\n{settings}",
            kafka.name("rows"),
            kafka.brokers
        );
        Self::serve(&config, rows.len())
    }

    /// Starts a node, and waits until its source has published `objects` objects and reported its status.
    fn serve(config: &str, objects: usize) -> Self {
        let node = Node::start(|serve| configure(serve, config)).ready();
        let fixture = Self { key: node.new_key("acme"), node };
        wait_until("the objects", || fixture.replica().objects.len() == objects);
        wait_for_status(&fixture.node, |_| true);
        fixture
    }

    fn replica(&self) -> Replica {
        Replica::bootstrap(&self.node, &self.key, "users")
    }

    fn reconcile(&self, rows: &[Value], flags: &[&str]) -> ProcessOutput {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, rows.iter().map(|row| format!("{row}\n")).collect::<String>()).unwrap();
        let mut command = self.node.command(&[
            "reconcile",
            "--tenant=acme",
            "--collection=users",
            "--settle=0s",
            "--json",
        ]);
        Process::run(command.arg(file.path()).args(["--since", &self.replica().cursor]).args(flags))
    }
}

/// Each column as `to_json` exports it in the zone Europe/Berlin, and as Debezium sends it without a schema.
fn columns() -> [Value; 2] {
    let columns = [
        ("at", json!("2024-02-29T13:34:56.5+01:00"), json!("2024-02-29T12:34:56.500000Z")),
        (
            "times",
            json!(["2024-02-29T13:00:00+01:00", null]),
            json!(["2024-02-29T12:00:00.000000Z", null]),
        ),
        ("clock", json!("17:30:00+02"), json!("15:30:00Z")),
        ("day", json!("2024-02-29"), json!(19_782)),
        ("local", json!("1970-01-02T00:00:00.5"), json!(86_400_500_000_u64)),
        ("bytes", json!("\\x0102ff"), json!("AQL/")),
        ("total", json!(7.25), json!("7.25")),
        ("price", json!(0.42), json!("Kg==")),
        ("document", json!({ "a": [1] }), json!("{\"a\": [1]}")),
        ("name", json!("Zoë"), json!("Zoë")),
    ];
    let exported = columns.iter().map(|(name, value, _)| (*name, value.clone())).collect();
    [exported, columns.into_iter().map(|(name, _, value)| (name, value)).collect()]
}

fn with(row: &Value, fields: Value) -> Value {
    row.as_object()
        .unwrap()
        .clone()
        .into_iter()
        .chain(fields.as_object().unwrap().clone())
        .collect()
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn only_real_differences_are_reported_and_they_are_repaired_in_the_spelling_of_the_source() {
    let [exported, sent] = columns();
    let row = |base: &Value, line: u32| {
        with(base, json!({ "invoice": 6, "line": line, "secret": "private" }))
    };
    let fields = Vec::from_iter(
        sent.as_object().unwrap().keys().map(String::as_str).chain(["invoice", "line"]),
    );
    let fixture = Fixture::start(
        &format!("fields = {fields:?}"),
        &["invoice", "line"],
        &[1, 2, 3].map(|line| row(&sent, line)),
    );
    let output = fixture.reconcile(&[1, 2, 3].map(|line| row(&exported, line)), &[]);
    assert_mentions(&output.stderr, "does not publish them: secret");
    assert_eq!(differing_ids(output, 0), json!([[], [], []]));

    let changed = with(&row(&exported, 2), json!({ "at": "2024-02-29T13:34:56.5+00:00" }));
    let export = [row(&exported, 1), changed, row(&exported, 4)];
    assert_eq!(
        differing_ids(fixture.reconcile(&export, &["--repair"]), 0),
        json!([["[6,4]"], ["[6,3]"], ["[6,2]"]])
    );
    let objects = fixture.replica().objects;
    assert_eq!(objects["[6,2]"]["at"], "2024-02-29T13:34:56.500000Z");
    assert_eq!(
        objects["[6,4]"],
        with(&sent, json!({ "invoice": 6, "line": 4, "document": "{\"a\":[1]}" }))
    );
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_key_that_is_not_published_and_an_unknown_encoding_are_not_blamed_on_the_feed() {
    let sent = json!({ "token": "AQL/", "name": "Zoë", "wait": 86_400_000_000_u64 });
    let fixture = Fixture::start("fields = ['name', 'wait']", &["token"], &[sent]);
    let exported = json!({ "token": "\\x0102ff", "name": "Zoë", "wait": "1 day" });
    let assert_undecided = |output: ProcessOutput, cause| {
        assert_eq!(output.code, Some(2), "{output:?}");
        assert_mentions(&output.stderr, cause);
    };
    assert_undecided(fixture.reconcile(&[with(&exported, json!({ "id": 1 }))], &[]), "--key");

    let output = fixture.reconcile(std::slice::from_ref(&exported), &["--key=token"]);
    assert_mentions(&output.stderr, "the column wait was not compared");
    assert_eq!(differing_ids(output, 0), json!([[], [], []]));

    let export = [with(&exported, json!({ "token": "\\x00" })), exported];
    assert_undecided(
        fixture.reconcile(&export, &["--key=token", "--repair"]),
        "how the source spells the column wait",
    );
    assert_eq!(fixture.replica().objects.len(), 1);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_repair_does_not_publish_a_field_that_a_changes_source_leaves_out() {
    let kafka = Kafka::shared();
    kafka.create("theirs", 1, &[]);
    let row = json!({ "id": 1, "name": "Ada", "secret": "s" });
    let value = Some(json!({ "object": row }).to_string());
    kafka.produce("theirs", &RawRecord { value, ..RawRecord::default() });
    let config = format!(
        "[collections.users]\n[sources.theirs]\nkind = 'changes'\ntopic = '{}'\nkafka = '{}'\n\
         collection = 'users'\ntenant = 'acme'\nfields = ['id', 'name']",
        kafka.name("theirs"),
        kafka.brokers
    );
    let fixture = Fixture::serve(&config, 1);
    let rows = [row];
    assert_mentions(&fixture.reconcile(&rows, &["--repair"]).stderr, r#"the field "secret""#);
    assert_eq!(fixture.replica().objects["1"], json!({ "id": 1, "name": "Ada" }));

    let renamed = [json!({ "id": 1, "name": "Eve" })];
    fixture.reconcile(&renamed, &["--repair"]).success();
    assert_eq!(fixture.replica().objects["1"], renamed[0]);
    fixture.reconcile(&rows, &["--repair", "--all-fields"]).success();
    assert_eq!(fixture.replica().objects["1"], rows[0]);
}
