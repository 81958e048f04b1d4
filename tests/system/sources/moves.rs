//! A source's progress in an export and an import.

use std::fs;

use scrollgate_harness::{Replica, Signal, assert_mentions, wait_until};
use serde_json::{Value, json};

use super::{
    configure,
    table::{Table, event},
};
use crate::moves::{run, start_awaiting};

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_source_continues_after_a_move_and_still_knows_the_tenant_of_each_row() {
    let files = tempfile::tempdir().unwrap();
    let files = files.path();
    let table = Table::start(1, "");
    let give_away = |id: u32| {
        table.send(json!({ "id": id }), event("u", json!({ "id": id, "account": "globex" })));
    };
    let key = table.node.new_key("acme");
    (1..=3).for_each(|id| table.insert(id, "acme"));
    table.wait_for_ids("acme", &["1", "2", "3"]);
    run(&table.node, files, "export full").success();
    give_away(1);
    table.wait_for_ids("acme", &["2", "3"]);
    // `--since` reads only the last line. This one claims to be older than the log's tombstones.
    let full = fs::read_to_string(files.join("full")).unwrap();
    let mut end: Value = serde_json::from_str(full.lines().next_back().unwrap()).unwrap();
    end["next"]["time"] = "2020-01-01T00:00:00Z".into();
    fs::write(files.join("aged"), end.to_string()).unwrap();
    run(&table.node, files, "export rest --since aged").success();
    assert_mentions(&fs::read_to_string(files.join("rest")).unwrap(), "reset_sources");
    let mut replica = Replica::bootstrap(&table.node, &key, "users");
    let changes_before = replica.changes_read;
    table.node.stop(Signal::SIGTERM).success();

    give_away(2);
    let config = fs::read_to_string(table.node.data_dir().with_file_name("config.toml")).unwrap();
    let new = start_awaiting("3", |serve| configure(serve, &config));
    run(&new, files, "import full --keep-waiting").success();
    run(&new, files, "import rest").success();
    wait_until("the second row to leave", || {
        replica.sync(&new, &key, "users");
        replica.objects.keys().eq(["3"])
    });
    // A source that started again would have brought the first row back for a moment.
    assert_eq!(replica.changes_read, changes_before + 1);
}
