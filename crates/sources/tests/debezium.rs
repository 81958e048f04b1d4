//! Messages that were captured from Debezium, and kinds that are known from its documents.

use std::{collections::BTreeMap, fs};

use scrollgate_sources::debezium::{Message, read};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

fn fixture(name: &str) -> String {
    fs::read_to_string(format!(
        "{}/../../tests/fixtures/debezium/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

/// The rows that the messages leave by table and id, and the reasons of those that were refused.
fn fold(name: &str) -> (BTreeMap<(String, String), Value>, Vec<String>) {
    #[derive(Deserialize)]
    struct Captured {
        topic: String,
        key: Box<RawValue>,
        value: Box<RawValue>,
    }
    let (mut rows, mut refusals) = (BTreeMap::new(), Vec::new());
    for line in fixture(name).lines() {
        let Captured { topic, key, value } = serde_json::from_str(line).unwrap();
        let table = topic.rsplit('.').next().unwrap().to_owned();
        match read(key.get().as_bytes(), value.get().as_bytes(), "/account_id") {
            Ok(Message::Upsert { id, tenant, object }) => {
                let object: Value = serde_json::from_str(&object).unwrap();
                assert_eq!(object["account_id"], *tenant);
                rows.insert((table, id), object);
            }
            Ok(Message::Delete { id }) => assert!(rows.remove(&(table, id)).is_some()),
            Ok(Message::Nothing) => assert_eq!(value.get(), "null"),
            Err(error) => refusals.push(error.to_string()),
        }
    }
    (rows, refusals)
}

/// As PostgreSQL itself spells them.
fn true_rows() -> BTreeMap<(String, String), Value> {
    let tables: BTreeMap<String, Vec<Value>> = serde_json::from_str(&fixture("rows.json")).unwrap();
    let id = |row: &Value| {
        row.get("id").cloned().unwrap_or(json!([row["invoice_id"], row["line_no"]])).to_string()
    };
    tables
        .iter()
        .flat_map(|(table, rows)| {
            rows.iter().map(move |row| ((table.clone(), id(row)), row.clone()))
        })
        .collect()
}

#[test]
fn with_schemas_columns_come_out_as_postgresql_spells_them() {
    let ((rows, refusals), truth) = (fold("defaults.ndjson"), true_rows());
    for (key, row) in &rows {
        // Row 1 lacks its refused update. A default stands in for a NULL memo.
        let differs = |name: &str| {
            ["issued_at", "blob", "memo"].contains(&name)
                || (key.1 == "1" && ["paid", "status"].contains(&name))
        };
        for (name, value) in row.as_object().unwrap().iter().filter(|(name, _)| !differs(name)) {
            assert_eq!(*value, truth[key][name], "{key:?} {name}");
        }
    }
    assert_eq!((rows.len(), refusals.len()), (truth.len() - 1, 2));
    assert!(
        refusals.iter().all(|it| it.contains("column body; set REPLICA IDENTITY FULL")),
        "{refusals:?}"
    );
}

#[test]
fn without_schemas_columns_pass_through() {
    let ((rows, refusals), truth) = (fold("recommended.ndjson"), true_rows());
    assert!(refusals.is_empty() && rows.keys().eq(truth.keys()), "{refusals:?}");
    for (key, row) in &rows {
        ["account_id", "big", "memo", "body", "tags", "quantity"]
            .iter()
            .for_each(|name| assert_eq!(row[name], truth[key][name]));
    }
    let first = &rows[&("invoices".into(), "1".into())];
    assert_eq!([&first["total"], &first["due_on"]], ["7.90", "2024-02-29Z"]);
}

fn create(key: &str, column: Value) -> Result<Message, String> {
    let value = json!({ "op": "c", "after": { "column": column } });
    read(key.as_bytes(), value.to_string().as_bytes(), "acme").map_err(|error| format!("{error:#}"))
}

#[test]
fn what_cannot_be_followed_is_refused_with_its_reason() {
    assert!(fold("truncate.ndjson").1[0].contains("truncated"));
    assert!(
        ["", "null"]
            .iter()
            .all(|key| create(key, json!(1)).unwrap_err().contains("no primary key"))
    );
    assert!(create("Struct{id=1}", json!(1)).unwrap_err().contains("not JSON"));
    let (marker, base64) =
        ("__debezium_unavailable_value", "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==");
    let as_map = json!({ marker: marker }).to_string();
    for column in json!([
        marker,
        base64,
        [marker],
        [base64],
        marker.as_bytes(),
        ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"],
        as_map
    ])
    .as_array()
    .unwrap()
    {
        assert!(
            create("1", column.clone()).unwrap_err().contains("REPLICA IDENTITY FULL"),
            "{column}"
        );
    }
    assert!(create("1", json!(format!("about {marker}"))).is_ok());
    assert_eq!(read(b"", br#"{"op":"m"}"#, "acme").unwrap(), Message::Nothing);
}

#[test]
fn distinct_keys_give_distinct_ids() {
    let keys = [
        r#"{"a":"1,2","b":"3"}"#,
        r#"{"a":"1","b":"2,3"}"#,
        r#"{"a":1,"b":11}"#,
        r#"{"a":11,"b":1}"#,
        r#"{"id":9007199254740993}"#,
    ];
    let ids = keys.map(|key| match create(key, json!(1)) {
        Ok(Message::Upsert { id, .. }) => id,
        other => panic!("{other:?}"),
    });
    assert_eq!(ids, [r#"["1,2","3"]"#, r#"["1","2,3"]"#, "[1,11]", "[11,1]", "9007199254740993"]);
}
