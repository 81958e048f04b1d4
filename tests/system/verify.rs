//! The `digests` and `objects` routes, and `verify`.

use std::collections::BTreeMap;

use data_encoding::HEXLOWER;
use scrollgate_harness::{Call, Process, assert_mentions, checksum, wait_until};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    acme::{Acme, each, upserts},
    copy::{Copy, ids, on_both_databases, under_live_writes},
};

on_both_databases!(
    each_kind_of_damage_is_named_and_repaired_under_live_writes,
    a_table_that_only_lags_agrees,
    a_repair_works_beside_a_running_mirror,
);

const LOST: &str = "DELETE FROM users WHERE id = '7'";
const ADDED: &str = r#"INSERT INTO users VALUES ('it''s', '{"id":"x"}')"#;
const ALTERED: &str = r#"UPDATE users SET object = '{"id":9,"padding":"?"}' WHERE id = '9'"#;
const GARBLED: &str = "UPDATE users SET object = '{' WHERE id = '10'";

fn each_kind_of_damage_is_named_and_repaired_under_live_writes(copy: Copy) {
    let cases = [
        (&[LOST][..], json!([["7"], [], []])),
        (&[ADDED], json!([[], ["it's"], []])),
        (&[ALTERED, GARBLED], json!([[], [], ["10", "9"]])),
        (&[LOST, ADDED], json!([["7"], ["it's"], []])),
    ];
    under_live_writes(&copy.acme, || {
        for (damage, expected) in cases {
            copy.run("mirror").success();
            damage.iter().for_each(|sql| _ = copy.database.query(sql));
            copy.run("mirror").failure("scrollgate verify");
            assert_eq!(ids(copy.run("verify"), 1), expected);
            assert_eq!(ids(copy.run("verify --repair"), 0), expected);
            assert_eq!(ids(copy.run("verify"), 0), json!([[], [], []]));
        }
    });
    copy.run("mirror").success();
    assert!(copy.equals_feed());
}

fn a_table_that_only_lags_agrees(copy: Copy) {
    copy.run("mirror").success();
    let before = copy.database.objects("users");
    copy.acme.write(upserts(300..900, 1));
    copy.acme.write(json!({ "operation": "delete", "object_id": 1 }));
    let verified = under_live_writes(&copy.acme, || copy.run("verify --repair"));
    assert_eq!(ids(verified, 0), json!([[], [], []]));
    assert_eq!(copy.database.objects("users"), before);
}

fn a_repair_works_beside_a_running_mirror(copy: Copy) {
    let mut mirror = copy.follow();
    under_live_writes(&copy.acme, || {
        copy.database.query(LOST);
        assert_eq!(ids(copy.run("verify --repair"), 0), json!([["7"], [], []]));
    });
    mirror.until("the last change", |_| copy.equals_feed().then_some(()));
}

#[test]
fn a_check_that_cannot_tell_exits_with_2() {
    let copy = Copy::of_users(scrollgate_harness::Database::sqlite());
    let cannot_tell = |command: &mut _, cause| {
        let ended = Process::run(command);
        assert_eq!((ended.code, &*ended.stdout), (Some(2), ""), "{ended:?}");
        assert_mentions(&ended.stderr, cause);
    };
    cannot_tell(&mut copy.command("verify"), "copy.db");
    copy.run("mirror").success();
    cannot_tell(copy.command("verify").env("SCROLLGATE_KEY", "sgk_x"), "401");
    let mut late = copy.command("verify --retry-for 1s");
    copy.acme.stop(scrollgate_harness::Signal::SIGTERM);
    wait_until("the port to close", || copy.acme.users("").try_reply().is_err());
    cannot_tell(&mut late, "cannot be reached");
}

fn under(objects: &BTreeMap<String, Value>, prefix: &str) -> BTreeMap<String, Value> {
    let is_under = |id: &str| HEXLOWER.encode(&Sha256::digest(id)).starts_with(prefix);
    objects.clone().into_iter().filter(|(id, _)| is_under(id)).collect()
}

#[test]
fn digests_list_up_to_256_objects_and_sum_up_more() {
    let acme = Acme::embedded();
    let digests = |prefix: &str| {
        let mut lines = acme.users(&format!("/digests?prefix={prefix}")).expect(200).lines();
        assert_eq!(lines.pop(), acme.users("?cursor=now").expect(200).lines().pop());
        lines
    };
    acme.write(upserts(0..257, 0));
    let objects = acme.replica().objects;
    let sums = (0..256).map(|byte| format!("{byte:02x}")).filter_map(|prefix| {
        let part = Some(under(&objects, &prefix)).filter(|part| !part.is_empty())?;
        Some(json!({ "prefix": prefix, "count": part.len(), "checksum": checksum(&part) }))
    });
    assert_eq!(digests(""), sums.collect::<Vec<_>>());

    acme.write(json!({ "operation": "delete", "object_id": 0 }));
    let objects = acme.replica().objects;
    for prefix in ["", "a", "5f"] {
        let mut found = digests(prefix);
        found.sort_by_key(|line| line["object_id"].as_str().map(String::from));
        let expected = under(&objects, prefix).into_iter().map(|(id, object)| {
            json!({ "object_id": id, "digest": checksum(&[(id.clone(), object)].into()) })
        });
        assert_eq!(found, expected.collect::<Vec<_>>());
    }
    acme.users("/digests?prefix=xy").problem(400, "invalid_request", "hex");
}

#[test]
fn objects_give_each_ids_latest_change() {
    let acme = Acme::embedded();
    acme.write(upserts(0..3, 0));
    acme.write(json!([{ "object": { "id": 0 } }, { "operation": "delete", "object_id": 1 }]));
    let feed = acme.users("").expect(200).lines();
    let found = acme.users("/objects?id=1&id=never&id=0&id=1").expect(200).lines();
    assert_eq!(each(&found, "operation"), json!(["upsert", "delete", "checkpoint"]));
    assert_eq!(found, feed[3..]);
    acme.users(&format!("/objects?{}", "id=1&".repeat(101))).problem(400, "invalid_request", "100");
}
