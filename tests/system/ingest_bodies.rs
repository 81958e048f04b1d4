//! The request bodies and files that `/ingest` and `scrollgate push` accept, and the errors for
//! those that they reject.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use flate2::{Compression, write::GzEncoder};
use reqwest::Method;
use scrollgate_harness::{
    Call, INGEST_TOKEN, Process, ProcessOutput, Replica, TEST_TIMEOUT, assert_mentions,
};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::acme::{Acme, field_values, upserts};

on_both_logs!(the_largest_object_and_a_large_body_arrive_intact);

const PLAIN_NDJSON: &str = "{\"id\":1,\"name\":\"Zoë\"}\n{\"id\":2,\"name\":\"李\"}\n";

/// Writes `content` to a file, and runs `scrollgate push` on it for the tenant's `users`.
fn push(acme: &Acme, tenant: &str, flags: &[&str], content: &[u8]) -> ProcessOutput {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    let mut push = acme.command(&["push", "--tenant", tenant, "--collection", "users"]);
    Process::run(push.args(flags).arg(file.path()))
}

#[test]
fn byte_order_marks_line_endings_and_layout_do_not_affect_the_feed() {
    let acme = Acme::embedded();
    let expected = json!({ "1": { "id": 1, "name": "Zoë" }, "2": { "id": 2, "name": "李" } });
    let array = format!("{:#}", json!([expected["1"], expected["2"]]));
    let files = [
        PLAIN_NDJSON.into(),
        format!("\u{feff}{PLAIN_NDJSON}"),
        PLAIN_NDJSON.replace('\n', "\r\n"),
        PLAIN_NDJSON.replace('\n', "\r"),
        format!("\n \n{}", PLAIN_NDJSON.replace('\n', "\n\n")),
        PLAIN_NDJSON.trim_end().into(),
        format!("{:#}\n{:#}", expected["1"], expected["2"]),
        format!("\u{feff}{}\r\n", array.replace('\n', "\r\n")),
    ];
    for (case, file) in files.into_iter().enumerate() {
        push(&acme, &format!("pushed{case}"), &["--objects"], file.as_bytes()).success();
        let query = format!("tenant=posted{case}&collection=users&format=objects");
        // The content type is deliberately wrong, because `/ingest` must ignore it.
        acme.ingest(&query, file).header("content-type", "text/csv").expect(200);
        for tenant in [format!("pushed{case}"), format!("posted{case}")] {
            let replica = Replica::bootstrap(&acme, &acme.new_key(&tenant), "users");
            assert_eq!(json!(replica.objects), expected, "{tenant}");
        }
    }
}

#[test]
fn a_file_that_is_not_utf8_is_rejected_with_an_encoding_error() {
    let acme = Acme::embedded();
    // UTF-16 in both byte orders, UTF-16 without a byte order mark, and Latin-1.
    let files: [Vec<u8>; 4] = [
        format!("\u{feff}{PLAIN_NDJSON}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("\u{feff}{PLAIN_NDJSON}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        r#"{"id":1}"#.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        b"{\"id\":1}\n{\"id\":\"Zo\xeb\"}".into(),
    ];
    for file in files {
        push(&acme, "acme", &["--objects"], &file).failure("as UTF-8");
        acme.post("&format=objects", file).expect_problem(400, "invalid_request", "as UTF-8");
    }
    assert_eq!(acme.replica().changes_read, 0);
}

#[test]
fn one_malformed_change_rejects_the_whole_body() {
    let acme = Acme::embedded();
    let body = r#"{"object":{"id":"good"}}

{"object":{"name":"no id"}}
{"collection":"nothing","object":{"id":1}}
{"object":{"id":1},"verison":1}
"#;
    let problem =
        acme.post("", body).expect_problem(400, "invalid_request", "Nothing was written").json();
    let errors = problem["errors"].as_array().unwrap();
    assert_eq!(
        [field_values(errors, "index"), field_values(errors, "line")],
        [json!([1, 2, 3]), json!([3, 4, 5])]
    );
    let pushed = push(&acme, "acme", &[], body.as_bytes()).failure(":3: the id is missing");
    assert_mentions(&pushed.stderr, ":5: a change has no member \"verison\"");
    assert_eq!(acme.replica().changes_read, 0);
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_body_may_be_compressed() {
    let acme = Acme::embedded();
    let post = |encoding, body| acme.post("", body).header("content-encoding", encoding);
    let [first, second] = [0..2, 2..5].map(|ids| upserts(ids, 0).to_string().into_bytes());
    post("gzip", gzip(&first)).expect(200);
    post("zstd", zstd::encode_all(&second[..], 1).unwrap()).expect(200);
    assert_eq!(acme.replica().objects.len(), 5);

    let truncated = gzip(&first)[..20].to_vec();
    post("gzip", truncated).expect_problem(400, "invalid_request", "Content-Encoding");
    post("br", first).expect_problem(400, "invalid_request", "gzip or zstd");
}

#[test]
fn an_oversized_request_gets_an_error_that_states_the_limit() {
    let acme = Acme::embedded();
    let spaces = vec![b' '; (32 << 20) + 1];
    let bomb = acme.post("", zstd::encode_all(&spaces[..], 1).unwrap());
    bomb.header("content-encoding", "zstd").expect_problem(413, "too_large", "32 MiB");
    acme.post("", spaces).expect_problem(413, "too_large", "32 MiB");
    acme.post("", upserts(0..1, 1 << 20).to_string()).expect_problem(413, "too_large", "1 MiB");
    let deep = format!(r#"{{"object":{{"id":1,"a":{}"#, "[".repeat(100_000));
    acme.post("", deep).expect_problem(413, "too_large", "100");
}

fn the_largest_object_and_a_large_body_arrive_intact(acme: &Acme) {
    // U+2028 takes three bytes here, but is served as a six-byte escape, which doubles the object.
    let padding = "\u{2028}".repeat(((1 << 20) - r#"{"id":"big","x":""}"#.len()) / 3);
    let big = json!({ "id": "big", "x": padding });
    acme.write(json!({ "object": big }));
    assert_eq!(acme.write(upserts(0..12_000, 1_000))["applied"], 12_000);
    let replica = acme.replica();
    assert_eq!((replica.objects.len(), &replica.objects["big"]), (12_001, &big));
}

#[test]
fn writing_needs_a_token_and_known_parameters() {
    let acme = Acme::embedded();
    for token in ["", "guess", &acme.key] {
        let request = acme.private(Method::POST, "/ingest").bearer_auth(token);
        request.expect_problem(401, "unauthorized", "ingest token");
    }
    acme.post("&mode=merge", "").expect_problem(400, "invalid_request", "merge");
    acme.post("&tennant=x", "").expect_problem(400, "invalid_request", "tennant");
    acme.ingest("tenant=%FF", "").expect_problem(400, "invalid_request", "UTF-8");
    assert_eq!(acme.post("", "").expect(200).json()["applied"], 0);
}

#[test]
fn a_response_announces_the_end_of_the_connection_only_if_the_body_was_left_unread() {
    let acme = Acme::embedded();
    let mut socket = TcpStream::connect(&acme.private_url()["http://".len()..]).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let head = |path: &str, length: &str| {
        format!(
            "POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {INGEST_TOKEN}\r\n\
             {length}\r\n\r\n"
        )
    };
    // The body of the last request never arrives.
    let requests = [
        head("/ingest", "Content-Length: 2") + "[]",
        head("/ingest", "Transfer-Encoding: chunked") + "2\r\n[]\r\n0\r\n\r\n",
        head("/nowhere", "Content-Length: 2"),
    ];
    socket.write_all(requests.concat().as_bytes()).unwrap();
    let mut received = String::new();
    socket.read_to_string(&mut received).unwrap();
    let responses = received.split("HTTP/1.1 ").skip(1);
    let summary: Vec<_> =
        responses.map(|text| (&text[..3], text.contains("connection: close"))).collect();
    assert_eq!(summary, [("200", false), ("200", false), ("404", true)], "{received}");
}

#[test]
fn push_splits_a_file_larger_than_the_body_limit_and_keeps_its_order() {
    let acme = Acme::embedded();
    let padding = "x".repeat(100_000);
    let line =
        |n| format!("{}\n", json!({ "object": { "id": n % 7, "n": n, "padding": padding } }));
    let file: String = (0..350).map(line).collect();
    let report = push(&acme, "acme", &[], file.as_bytes()).success();
    assert_eq!(report, "350 applied, 0 unchanged, 0 stale, 0 rejected\n");
    let objects: Vec<_> = acme.replica().objects.into_values().collect();
    assert_eq!(field_values(&objects, "n"), json!([343, 344, 345, 346, 347, 348, 349]));

    // `push` has already sent the first request when it finds the syntax error in line 31.
    let broken = format!("{}{{oops}}\n", (0..30).map(line).collect::<String>());
    let pushed = push(&acme, "other", &[], broken.as_bytes()).failure(":31: expected a key");
    assert_mentions(&pushed.stderr, "first 21 changes were written");
}

#[test]
fn push_reads_standard_input_and_reports_rejections() {
    let acme = Acme::embedded();
    let file = NamedTempFile::new().unwrap();
    let change = |n| json!({ "tenant": "acme", "version": 1, "object": { "id": 1, "n": n } });
    fs::write(&file, json!([change(1), change(2)]).to_string()).unwrap();
    let mut push = acme.command(&["push", "-", "--collection", "users", "--json"]);
    let pushed = Process::run(push.stdin(file.reopen().unwrap())).failure("rejected");
    let report: serde_json::Value = serde_json::from_str(&pushed.stdout).unwrap();
    assert_eq!([&report["applied"], &report["rejected"][0]["index"]], [1, 1]);
}

#[test]
fn push_names_csv_and_warns_of_an_empty_file_and_of_a_pointer_as_the_tenant() {
    let acme = Acme::embedded();
    for csv in
        ["id,name\n1,Zoë\n", "\u{feff}\"id\";\"name\"\r\n1;\"{}\"\r\n", "id\tname\n", "1,2\n"]
    {
        push(&acme, "acme", &["--objects"], csv.as_bytes()).failure("looks like CSV");
    }
    let warning = |tenant, content: &str| {
        let output = push(&acme, tenant, &["--objects"], content.as_bytes());
        assert_eq!(output.code, Some(0), "{output:?}");
        output.stderr
    };
    for empty in ["", "\u{feff}\r\n", "[]"] {
        scrollgate_harness::assert_mentions(&warning("acme", empty), "nothing was sent");
    }
    scrollgate_harness::assert_mentions(
        &warning("/account_id", PLAIN_NDJSON),
        "not a JSON Pointer",
    );
    assert_eq!(warning("acme", PLAIN_NDJSON), "");
}
