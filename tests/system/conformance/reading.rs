//! Reading feeds, which every library can do.

use std::{fs, time::Duration};

use reqwest::Method;
use scrollgate_client::Digest;
use scrollgate_harness::{Call, HttpFault::*, assert_mentions, eventually, repository};
use serde_json::{Value, json};

use super::{Fixture, Library, parse};
use crate::{
    acme::{delete, field_values, upserts},
    loading_and_deletion::{empty_feed, finish_loading},
};

/// Writes 30 objects with characters of every length in UTF-8, and then deletes one.
fn write_varied_objects(fixture: &Fixture) {
    let upsert =
        |id: usize| json!({ "object": { "id": id, "text": "é€😀\u{2028}\n".repeat(id % 3) } });
    fixture.acme.write((0..30).map(upsert).chain([delete(7)]).collect());
}

/// Reads lines up to the first checkpoint after a change. A reconnect can repeat a checkpoint.
fn next_changes(fixture: &Fixture) -> Vec<Value> {
    eventually("a change", || {
        Some(fixture.run("read").as_array()?.clone()).filter(|lines| lines.len() > 1)
    })
}

/// Asserts that a library's lines are the node's own lines after `query`.
#[track_caller]
fn assert_lines(fixture: &Fixture, lines: &[Value], query: &str) {
    let expected = fixture.acme.users(query).expect(200).lines();
    for field in ["operation", "cursor", "object_id"] {
        assert_eq!(field_values(lines, field), field_values(&expected, field));
    }
    for (line, expected) in lines.iter().zip(&expected).filter(|(it, _)| !it["object"].is_null()) {
        assert_eq!(parse(&line["object"]), expected["object"]);
        assert_eq!(line["collection"], "users");
    }
}

pub fn a_stream_delivers_each_change_once_through_faults(library: Library) {
    let fixture = Fixture::start(library);
    write_varied_objects(&fixture);
    fixture.connect(json!({ "idle_timeout": 2 }));
    fixture.proxy.inject([
        LoseResponse,
        CutAfterBytes(700),
        EndAfterLines(3),
        EndAfterLines(0),
        EndWithinLine(2),
        StallAfterLines(2),
        Answer(502, "", "<html>Bad Gateway</html>"),
        Split,
    ]);
    fixture.call("follow", json!({ "feed": "users" }));
    let lines = next_changes(&fixture);
    assert_lines(&fixture, &lines, "");
    fixture.proxy.wait_until_faults_are_used();

    let cursor = lines.last().unwrap()["cursor"].as_str().unwrap();
    fixture.acme.write(json!([delete(8), { "object": { "id": "new" } }]));
    assert_lines(&fixture, &next_changes(&fixture), &format!("?cursor={cursor}"));

    // A line with an unknown operation is skipped, and so is an unknown field.
    fixture.connect(json!({}));
    fixture.proxy.inject([Replace(r#""delete""#, r#""merge","count":"many","new":[1]"#)]);
    fixture.call("follow", json!({ "feed": "users", "cursor": cursor }));
    assert_eq!(field_values(&next_changes(&fixture), "object_id"), json!(["new", null]));
}

pub fn pages_reach_a_verified_checkpoint_through_faults(library: Library) {
    let fixture = Fixture::start(library);
    write_varied_objects(&fixture);
    fixture.connect(json!({ "idle_timeout": 2 }));
    fixture.proxy.inject([
        ShortPage(4),
        CutAfterBytes(300),
        EndAfterLines(1),
        EndAfterLines(0),
        EndWithinLine(1),
        StallAfterLines(1),
        Delay(Duration::from_millis(500)),
    ]);
    fixture.call("replica", json!({ "feed": "users" }));
    assert_eq!(fixture.run("sync"), fixture.acme.replica().cursor);
    fixture.proxy.wait_until_faults_are_used();
    fixture.assert_up_to_date();

    // Here every change arrives, and only the checkpoint is lost.
    fixture.acme.write(json!([delete(0), { "object": { "id": 1, "changed": "é€😀" } }]));
    fixture.proxy.inject([EndAfterLines(2), Split]);
    assert_eq!(fixture.run("sync"), fixture.acme.replica().cursor);
    fixture.proxy.wait_until_faults_are_used();
    fixture.assert_up_to_date();
}

pub fn retry_after_is_honoured(library: Library) {
    let fixture = Fixture::start(library);
    let dates = "date: Sun, 06 Nov 1994 08:49:37 GMT\r\nretry-after: Sun, 06 Nov 1994 08:49:38 GMT";
    fixture.proxy.inject([Answer(429, "retry-after: 1", ""), Answer(503, dates, "")]);
    fixture.call("follow", json!({ "feed": "users" }));
    fixture.run("read");
    let requests = fixture.proxy.requests();
    assert_eq!(requests.len(), 3);
    // A timer may fire a few milliseconds early.
    assert!(requests.windows(2).all(|pair| pair[1].at - pair[0].at > Duration::from_millis(980)));
}

pub fn objects_and_digests_are_exact(library: Library) {
    let fixture = Fixture::start(library);
    let vectors = fs::read(repository().join("crates/protocol/tests/checksum-vectors.json"));
    let vectors: Value = serde_json::from_slice(&vectors.unwrap()).unwrap();
    let vectors = vectors["digests"].as_array().unwrap();
    for vector in vectors {
        let object = json!({ "object_id": vector["object_id"], "object": vector["object_text"] });
        assert_eq!(fixture.call("digest", object), vector["digest"], "{}", vector["name"]);
    }

    let deepest = format!("{}1{}", r#"{"a":"#.repeat(100), "}".repeat(100));
    let awkward = r#"{"__proto__":{"toJSON":1},"in \"text\\":",12345678901234567890123",
        "n":[100000000000000000000000,99999999999999999999999,1180591620717411303424,-0,5e-324,
             0.12345678901234567890123,12345678901234567890123e-3,-9007199254740993,0.00001]}"#;
    let texts = vectors.iter().map(|vector| vector["object_text"].as_str().unwrap());
    let texts: Vec<_> = texts.chain([&deepest, awkward]).collect();
    let change = |(id, text)| format!(r#"{{"object_id":{id},"object":{text}}}"#);
    fixture.acme.post("", texts.iter().enumerate().map(change).collect::<String>()).expect(200);

    // The driver serialises each parsed object again, so equal digests show that parsing lost nothing.
    fixture.call("follow", json!({ "feed": "users" }));
    let lines = fixture.run("read");
    fixture.call("replica", json!({ "feed": "users" }));
    fixture.run("sync");
    let objects = fixture.run("objects");
    for (id, text) in texts.iter().enumerate() {
        for parsed in [&lines[id]["object"], &objects["users"][id.to_string()]] {
            let digests =
                [text, parsed.as_str().unwrap()].map(|it| Digest::of_text("", it).unwrap());
            assert_eq!(digests[0], digests[1], "{text} became {parsed}");
        }
    }
}

pub fn a_rounded_integer_fails_the_checkpoint(library: Library) {
    let fixture = Fixture::start(library);
    fixture.acme.write(json!({ "object": { "id": "a", "n": 820982911946154508_u64 } }));
    for feed in ["users", "_all"] {
        for (create, read) in [("follow", "read"), ("replica", "sync")] {
            fixture.proxy.inject([Replace("820982911946154508", "820982911946154500")]);
            fixture.call(create, json!({ "feed": feed }));
            fixture.run_failing(read, "ChecksumMismatchError");
        }
    }
}

pub fn errors_have_types(library: Library) {
    let fixture = Fixture::start(library);
    fixture.acme.write(upserts(0..1, 0));
    let cursor = fixture.acme.replica().cursor;
    let fails = |feed: &str, cursor: &str, error| {
        fixture.call("follow", json!({ "feed": feed, "cursor": cursor }));
        fixture.run_failing("read", error)["message"].as_str().unwrap().to_owned()
    };
    assert_mentions(&fails("teams", "", "NotFoundError"), "no such collection");
    fails("users", "NONSENSE", "InvalidRequestError");
    fixture.connect(json!({ "key": "sgk_wrong" }));
    fails("users", "", "UnauthorizedError");
    assert_eq!(fixture.proxy.requests().len(), 3, "a permanent error was retried");

    fixture.connect(json!({ "retry_for": 0 }));
    for (fault, error) in [
        (Answer(410, "", "Gone"), "ApiError"),
        (Answer(429, "retry-after: 60", ""), "RateLimitedError"),
        (Answer(504, "", ""), "UnavailableError"),
        (Answer(200, "content-type: text/html", "<html>\n"), "ProtocolError"),
        (Replace(r#""operation""#, "operation"), "ProtocolError"),
        (LoseResponse, "ConnectionFailedError"),
    ] {
        fixture.proxy.inject([fault]);
        fails("users", "", error);
    }
    empty_feed(&fixture.acme);
    eventually("the loading state", || {
        (fixture.acme.users("").reply().status == 503).then_some(())
    });
    fails("users", &cursor, "FeedLoadingError");

    // Only the body tells the node's 410 from a proxy's, so a client must ask again if it was cut.
    finish_loading(&fixture.acme);
    fixture.connect(json!({}));
    fixture.proxy.inject([CutAfterBytes(20)]);
    fails("users", &cursor, "CursorExpiredError");
}

pub fn a_partner_reads_each_tenants_account(library: Library) {
    let fixture = Fixture::start(library);
    let tenants = ["Müller, 100% & Co", "acme", "globex"];
    fixture.acme.put_collection("teams", json!({}));
    for tenant in tenants {
        let upsert =
            |name| json!({ "tenant": tenant, "collection": name, "object": { "id": tenant } });
        fixture.acme.write(json!([upsert("users"), upsert("teams")]));
    }
    let request = fixture.acme.admin(Method::POST, "/keys").json(&json!({ "tenants": tenants }));
    let key = request.expect(201).json()["key"].take();

    fixture.connect(json!({ "key": key }));
    fixture.proxy.inject([ShortPage(2), CutAfterBytes(10)]);
    assert_eq!(fixture.run("tenants"), json!(tenants));

    for tenant in tenants {
        fixture.connect(json!({ "key": key, "tenant": tenant }));
        fixture.call("follow", json!({ "feed": "_all" }));
        let lines = next_changes(&fixture);
        assert_eq!(field_values(&lines, "collection"), json!(["users", "teams", null]));
        assert_eq!(field_values(&lines, "object_id"), json!([tenant, tenant, null]));
        fixture.call("replica", json!({ "feed": "_all", "collections": ["teams"] }));
        fixture.run("sync");
        assert_eq!(fixture.objects("teams"), [(tenant.into(), json!({ "id": tenant }))].into());
        assert!(fixture.objects("users").is_empty());
    }
    fixture.connect(json!({ "key": key, "tenant": "initech" }));
    fixture.call("follow", json!({ "feed": "users" }));
    fixture.run_failing("read", "NotFoundError");
}

pub fn since_starts_at_a_time_and_resumes_by_cursor(library: Library) {
    let fixture = Fixture::start(library);
    fixture.acme.write(upserts(0..2, 0));
    std::thread::sleep(Duration::from_millis(10));
    fixture.acme.write(upserts(2..5, 0));
    let time = fixture.acme.users("").expect(200).lines()[2]["time"].take();
    // The `+` must be encoded in the query.
    let since = time.as_str().unwrap().replace('Z', "+00:00");
    fixture.proxy.inject([LoseResponse, EndAfterLines(1)]);
    fixture.call("follow", json!({ "feed": "users", "since": since }));
    assert_eq!(field_values(&next_changes(&fixture), "object_id"), json!(["2", "3", "4", null]));
}
