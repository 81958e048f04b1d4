//! `mirror --columns`: the views with a typed column for each member.

use std::process::Command;

use reqwest::Method;
use scrollgate_harness::{Call, Database, Process, assert_mentions};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::mirror_fixture::{MirrorFixture, on_both_databases, start_following};

on_both_databases!(
    columns_have_the_types_and_exact_values_of_the_data,
    any_string_and_any_name_of_a_member_can_be_queried,
    a_schema_decides_the_types_and_other_values_are_in_extra,
    a_view_follows_new_members_and_types_below_the_users_views,
    members_beyond_the_limit_are_in_extra,
    a_view_gives_way_to_a_collection_or_table_of_its_name,
    a_partners_view_covers_all_tenants,
);

/// Writes objects to `items`, which it creates if necessary. Their ids are `0`, `1` and so on.
fn write(fixture: &MirrorFixture, objects: &[&str]) {
    fixture.acme.put_collection("items", json!({}));
    for (id, object) in objects.iter().enumerate() {
        let change = format!(r#"{{"collection":"items","object_id":"{id}","object":{object}}}"#);
        fixture.acme.post("", change).expect(200);
    }
}

/// Runs `mirror --columns` for `feed`, and returns its standard error.
#[track_caller]
fn mirror(fixture: &MirrorFixture, feed: &str) -> String {
    let ended = Process::run(&mut fixture.command_for(feed, "mirror --columns"));
    assert_eq!(ended.code, Some(0), "{ended:?}");
    ended.stderr
}

fn is_sqlite(fixture: &MirrorFixture) -> bool {
    matches!(fixture.database, Database::Sqlite(_))
}

/// Returns the value of an expression for each row of `items_columns`, as text.
#[track_caller]
fn select(fixture: &MirrorFixture, expression: &str) -> Vec<String> {
    let sql = format!(
        "SELECT coalesce(CAST({expression} AS TEXT), 'NULL') FROM items_columns ORDER BY _id"
    );
    fixture.database.query(&sql).concat()
}

/// Returns the `_extra` of a row.
fn extra(fixture: &MirrorFixture, row: usize) -> Value {
    serde_json::from_str(&select(fixture, "_extra")[row].replace("NULL", "null")).unwrap()
}

/// Asserts the types of a row's columns, which are named as in SQLite and as in PostgreSQL.
#[track_caller]
fn assert_types(fixture: &MirrorFixture, row: usize, expected: &[[&str; 3]]) {
    for [column, sqlite, postgres] in expected {
        let (function, expected) =
            if is_sqlite(fixture) { ("typeof", sqlite) } else { ("pg_typeof", postgres) };
        assert_eq!(select(fixture, &format!("{function}({column})"))[row], *expected, "{column}");
    }
}

/// Returns the quoted name of the column of a member that cannot have its own name.
fn renamed(prefix: &str, member: &str) -> String {
    format!("\"{prefix}_{}\"", data_encoding::HEXLOWER.encode(&Sha256::digest(member)[..4]))
}

fn columns_have_the_types_and_exact_values_of_the_data(fixture: MirrorFixture) {
    write(
        &fixture,
        &[
            r#"{"id":9223372036854775807,"ok":true,"price":19.99,"object":"x","tags":["a",{"n":1.10}],"mixed":1,"nil":null}"#,
            r#"{"id":-9223372036854775808,"ok":false,"price":12345678901234567890.123456789,"mixed":"one"}"#,
            r#"{"id":820982911946154508,"ok":null,"price":18446744073709551615,"mixed":{"a":[1.0]}}"#,
            r#"{"price":1e-999999,"tags":[0e999999999]}"#,
            r#"{"price":7,"tags":["3e12345"]}"#,
        ],
    );
    mirror(&fixture, "items");
    assert_types(
        &fixture,
        0,
        &[
            ["id", "integer", "bigint"],
            ["ok", "integer", "boolean"],
            ["price", "real", "numeric"],
            ["object", "text", "text"],
            ["tags", "text", "jsonb"],
            ["mixed", "text", "text"],
            ["nil", "null", "text"],
        ],
    );
    let ids = ["9223372036854775807", "-9223372036854775808", "820982911946154508", "NULL", "NULL"];
    assert_eq!(select(&fixture, "id"), ids);
    assert_eq!(select(&fixture, "CAST(ok AS INTEGER)")[..3], ["1", "0", "NULL"]);
    assert_eq!(select(&fixture, "mixed")[..3], ["1", "one", r#"{"a":[1.0]}"#]);
    let (prices, tags) = (select(&fixture, "price"), select(&fixture, "tags"));
    assert_eq!(prices[..3], ["19.99", "12345678901234567890.123456789", "18446744073709551615"]);
    assert_eq!(
        [&*prices[4], &tags[0].replace(' ', ""), &tags[4]],
        ["7", r#"["a",{"n":1.10}]"#, r#"["3e12345"]"#]
    );
    // PostgreSQL's `numeric` cannot hold these exponents.
    let expected = match is_sqlite(&fixture) {
        true => ["1e-999999", "[0e999999999]", "NULL"],
        false => ["NULL", "NULL", r#"{"tags":[0e999999999],"price":1e-999999}"#],
    };
    let extras = select(&fixture, "_extra");
    assert_eq!([&prices[3], &tags[3], &extras[3]], expected);
    assert_eq!(extras[..3], ["NULL"; 3]);
}

fn any_string_and_any_name_of_a_member_can_be_queried(fixture: MirrorFixture) {
    let long = ["é".repeat(40) + "a", "é".repeat(40) + "b"];
    let plain = [
        "a\"b", "it's", "a.b", "a[0]", "$1", r"back\", r"\u0000", "é", "name", "a", "xmin", "m0",
        "document",
    ];
    let others = ["Name", "true", "_id", "a\0", "a\u{1}0", &long[0], &long[1], ""];
    let numbered =
        plain.iter().chain(&others).zip(0..).map(|(name, n)| format!("{}:{n}", json!(name)));
    let names = format!("{{{}}}", Vec::from_iter(numbered).join(","));
    let strings = r#"{"nul":"a\u0000b","text":"\\u0000 \u00010 \"\\\\ \ud83d\ude00","deep":{"k\u0000":["\\\u0000"]},"\u00e9":70}"#;
    write(&fixture, &[&names, strings]);
    assert_mentions(&mirror(&fixture, "items"), r#"the member "_id" is in the column "_id_"#);

    let quoted = |name: &str| format!("\"{}\"", name.replace('"', "\"\""));
    let only_in_sqlite =
        |name| if is_sqlite(&fixture) { renamed(name, name) } else { quoted(name) };
    let columns = plain.into_iter().map(quoted).chain([
        only_in_sqlite("Name"),
        only_in_sqlite("true"),
        renamed("_id", "_id"),
        renamed("a_", "a\0"),
        renamed("a_0", "a\u{1}0"),
        renamed(&"é".repeat(27), &long[0]),
        renamed(&"é".repeat(27), &long[1]),
    ]);
    let columns = Vec::from_iter(columns);
    for (n, column) in columns.iter().enumerate() {
        assert_eq!(select(&fixture, column)[0], n.to_string(), "{column}");
    }
    assert_eq!(extra(&fixture, 0), json!({ "": 20 }));
    assert_eq!(select(&fixture, "é")[1], "70");
    assert_eq!(select(&fixture, "text")[1], "\\u0000 \u{1}0 \"\\\\ 😀");

    let nul = if is_sqlite(&fixture) { '\0' } else { '\u{fffd}' };
    assert_eq!(select(&fixture, "nul")[1], format!("a{nul}b"));
    let deep: Value = serde_json::from_str(&select(&fixture, "deep")[1]).unwrap();
    assert_eq!(deep, json!({ format!("k{nul}"): [format!("\\{nul}")] }));
    let replaced = json!({ "nul": "a\0b", "deep": { "k\0": ["\\\0"] } });
    assert_eq!(extra(&fixture, 1), if is_sqlite(&fixture) { Value::Null } else { replaced });
}

/// The system's SQLite is usually older than the mirror's, and has other limits and rules for paths.
#[test]
#[ignore = "needs Python; use tests/run"]
fn the_systems_sqlite_reads_the_view() {
    let fixture = MirrorFixture::new(Database::sqlite());
    let filler = String::from_iter((0..490).map(|n| format!(r#","m{n}":{n}.5"#)));
    let object =
        r#""a\"b.c[":1,"\u00e9\\":2,"a\u0000":3,"a":"x\u0000y","n":0.30000000000000004,"":4"#;
    write(&fixture, &[&format!("{{{object}{filler}}}"), r#"{"é\\":5}"#]);
    mirror(&fixture, "items");
    let script = "import json, sqlite3, sys
rows = sqlite3.connect(sys.argv[1]).execute('SELECT * FROM items_columns ORDER BY _id')
print(json.dumps([row[:8] for row in rows]))";
    let path = fixture.database.target().replace("sqlite:", "");
    let rows = Process::run(Command::new("python3").args(["-c", script, &path])).success();
    let expected = json!([
        ["0", r#"{"":4}"#, 1, 2, 3, "x\0y", 0.30000000000000004, 0.5],
        ["1", null, null, 5, null, null, null, null],
    ]);
    assert_eq!(serde_json::from_str::<Value>(&rows).unwrap(), expected);
}

fn a_schema_decides_the_types_and_other_values_are_in_extra(fixture: MirrorFixture) {
    write(
        &fixture,
        &[
            r#"{"total":5,"count":1,"ok":true,"code":7,"size":18446744073709551615,"other":1}"#,
            r#"{"total":"NaN","count":"12abc","ok":1}"#,
        ],
    );
    let types = [
        ("total", "number"),
        ("count", "integer"),
        ("ok", "boolean"),
        ("code", "string"),
        ("size", "integer"),
        ("unused", "boolean"),
    ];
    let properties =
        Map::from_iter(types.map(|(name, it)| (name.into(), json!({ "type": [it, "null"] }))));
    fixture.acme.put_collection(
        "items",
        json!({ "schema": { "properties": properties }, "schema_mode": "warn" }),
    );
    assert_mentions(&mirror(&fixture, "_all"), r#"some values of "count" do not have the type"#);
    assert_types(
        &fixture,
        0,
        &[
            ["total", "integer", "numeric"],
            ["count", "integer", "bigint"],
            ["code", "text", "text"],
            ["other", "integer", "bigint"],
            ["unused", "null", "boolean"],
        ],
    );
    assert_eq!(select(&fixture, "size")[0], "18446744073709551615");
    for column in ["total", "count", "ok"] {
        assert_eq!(select(&fixture, column)[1], "NULL");
    }
    assert_eq!(extra(&fixture, 1), json!({ "total": "NaN", "count": "12abc", "ok": 1 }));
}

fn a_view_follows_new_members_and_types_below_the_users_views(fixture: MirrorFixture) {
    let MirrorFixture { acme, database } = &fixture;
    write(&fixture, &[r#"{"a":1,"b":1}"#]);
    let mut following =
        start_following(&mut fixture.command_for("items", "mirror --columns --follow"));
    let mut write_and_wait = |object: &str| {
        write(&fixture, &[object]);
        following.until("the row", |_| {
            (database.query("SELECT object FROM items") == [[object]]).then_some(())
        });
    };
    let grants = "SELECT privilege_type FROM information_schema.table_privileges
                  WHERE table_name = 'items_columns' AND grantee = 'PUBLIC'";
    if !is_sqlite(&fixture) {
        database.query("GRANT SELECT ON items_columns TO PUBLIC");
    }
    // The view changes in the same transaction as the row.
    write_and_wait(r#"{"a":1.5,"b":1}"#);
    assert_eq!(select(&fixture, "a"), ["1.5"]);
    assert!(is_sqlite(&fixture) || database.query(grants) == [["SELECT"]]);

    database.query("CREATE VIEW mine AS SELECT a, b FROM items_columns");
    write_and_wait(r#"{"a":2.5,"b":"two","c":true}"#);
    assert_eq!(select(&fixture, "CAST(c AS INTEGER)"), ["1"]);
    if !is_sqlite(&fixture) {
        assert_eq!(
            (select(&fixture, "b"), extra(&fixture, 0)),
            (vec!["NULL".into()], json!({ "b": "two" }))
        );
        assert_mentions(&following.stderr(), "other objects depend on the view");
    }
    drop(following);

    // An expired cursor rebuilds the table below both views.
    acme.admin(Method::DELETE, "/tenants/acme/feed/items").expect(202);
    write(&fixture, &[r#"{"d":4,"a":3.5,"b":"three"}"#]);
    acme.admin(Method::PUT, "/tenants/acme/feed/items/state")
        .json(&json!({ "loading": false }))
        .expect(202);
    assert_mentions(&mirror(&fixture, "items"), "the cursor has expired");
    assert_eq!(database.query("SELECT CAST(a AS TEXT) FROM mine"), [["3.5"]]);
    assert_eq!(select(&fixture, "d"), ["4"]);
    database.query("DROP VIEW mine");
    mirror(&fixture, "items");
    assert_eq!(select(&fixture, "b"), ["three"]);

    // A run without the flag leaves the view as it is, and it still hides nothing.
    write(&fixture, &[r#"{"d":"four","e":5}"#]);
    Process::run(&mut fixture.command_for("items", "mirror")).success();
    assert_eq!(extra(&fixture, 0), json!({ "d": "four", "e": 5 }));

    let column = |name: &str, kind: &str| {
        format!(
            r#"{{"member":"{name}","name":"{name}","type":"{kind}","spellings":["\"{name}\""]}}"#
        )
    };
    let stored = [("a", "number"), ("b", "text"), ("c", "boolean"), ("d", "integer")];
    let stored = format!("[{}]", stored.map(|(name, kind)| column(name, kind)).join(","));
    assert_eq!(
        database.query("SELECT * FROM _scrollgate_views"),
        [["items", "1", "items_columns", &stored]]
    );
}

fn members_beyond_the_limit_are_in_extra(fixture: MirrorFixture) {
    let members = Vec::from_iter((0..2_100).map(|n| format!(r#""m{n}":{n}.5"#)));
    write(&fixture, &[&format!("{{{}}}", members.join(","))]);
    assert_mentions(&mirror(&fixture, "items"), "some members have no column");
    assert_eq!(select(&fixture, "m499"), ["499.5"]);
    let extra = extra(&fixture, 0);
    assert_eq!((extra.as_object().unwrap().len(), &extra["m500"]), (1_600, &json!(500.5)));
}

fn a_view_gives_way_to_a_collection_or_table_of_its_name(fixture: MirrorFixture) {
    let MirrorFixture { acme, database } = &fixture;
    let long = "a".repeat(63);
    let add = |collection: &str| {
        acme.put_collection(collection, json!({}));
        acme.write(json!({ "collection": collection, "object": { "id": collection } }));
    };
    add("items");
    add(&long);
    database.query("CREATE VIEW users_columns AS SELECT 'mine' AS id");
    mirror(&fixture, "_all");
    add("items_columns");
    assert_mentions(&mirror(&fixture, "_all"), "is now _columns_items");
    for (view, id) in [
        ("users_columns", "mine"),
        ("_columns_items", "items"),
        ("items_columns", "items_columns"),
        ("items_columns_columns", "items_columns"),
        (&renamed(&format!("_columns_{}", &long[..45]), &long), &long),
    ] {
        assert_eq!(database.query(&format!("SELECT id FROM {view}")), [[id]]);
    }
    assert_eq!(database.query("SELECT _id FROM _columns_users WHERE id = 7"), [["7"]]);
}

fn a_partners_view_covers_all_tenants(fixture: MirrorFixture) {
    let MirrorFixture { acme, database } = &fixture;
    write(&fixture, &[r#"{"n":1,"tenant":"member"}"#]);
    acme.ingest("tenant=globex&collection=items", r#"{"object":{"id":"1","n":2.5}}"#).expect(200);
    let key = acme
        .admin(Method::POST, "/keys")
        .json(&json!({ "tenants": ["acme", "globex"] }))
        .expect(201)
        .json();
    let mut command = fixture.command_for("items", "mirror --columns --all-tenants");
    Process::run(command.env("SCROLLGATE_KEY", key["key"].as_str().unwrap())).success();
    let rows =
        database.query("SELECT tenant, _id, CAST(n AS TEXT) FROM items_columns ORDER BY tenant");
    assert_eq!(rows, [["acme", "0", "1"], ["globex", "1", "2.5"]]);
    assert_eq!(select(&fixture, &renamed("tenant", "tenant")), ["member", "NULL"]);
}

#[test]
#[ignore = "needs PostgreSQL; use tests/run"]
fn a_long_query_of_the_view_does_not_hold_up_the_rows() {
    let fixture = MirrorFixture::new(Database::postgres());
    write(&fixture, &[r#"{"a":1}"#]);
    mirror(&fixture, "items");
    let mut reader =
        ::postgres::Client::connect(&fixture.database.target(), ::postgres::NoTls).unwrap();
    reader.batch_execute("BEGIN; SELECT * FROM items_columns").unwrap();
    write(&fixture, &[r#"{"a":2,"b":3}"#]);
    let ended = Process::run(&mut fixture.command_for("items", "mirror --columns"));
    assert_eq!(ended.code, Some(2), "{ended:?}");
    assert_mentions(&ended.stderr, "the rows are up to date, but");
    assert_eq!((select(&fixture, "a"), extra(&fixture, 0)), (vec!["2".into()], json!({ "b": 3 })));

    let mut following =
        start_following(&mut fixture.command_for("items", "mirror --columns --follow"));
    drop(reader);
    following
        .until("the column", |_| fixture.database.try_query("SELECT b FROM items_columns").ok());
}
