//! Each stated limit at and past its edge, and many requests at the edge at once.

use std::{sync::Barrier, thread};

use reqwest::{Method, blocking::RequestBuilder};
use scrollgate_harness::{Call, Replica, peak_heap};
use serde_json::json;

use crate::acme::{Acme, upserts};

const MIB: usize = 1 << 20;

/// A JSON object of exactly so many bytes.
fn object(bytes: usize) -> String {
    format!(r#"{{"id":1,"x":"{}"}}"#, "x".repeat(bytes - r#"{"id":1,"x":""}"#.len()))
}

/// The same text, with spaces up to so many bytes.
fn padded(text: &str, bytes: usize) -> String {
    text.to_owned() + &" ".repeat(bytes - text.len())
}

/// `request` gets the limit, and then one more.
#[track_caller]
fn edge(limit: usize, named: &str, request: impl Fn(usize) -> RequestBuilder) {
    let at = request(limit).reply();
    assert!((200..300).contains(&at.status), "{}", at.text());
    let past = request(limit + 1).reply();
    assert!([400, 413].contains(&past.status) && past.text().contains(named), "{}", past.text());
}

#[test]
fn a_change_may_reach_each_limit_and_not_pass_it() {
    let acme = Acme::embedded();
    let post = |member: &str, text: String| {
        acme.post("", format!(r#"{{"{member}":{text},"object":{{"id":1}}}}"#))
    };
    let bare = |text: String| acme.post("&format=objects", text);
    // The limits on names count bytes, and not characters.
    let name = |bytes: usize| format!(r#""é{}""#, "x".repeat(bytes - 2));
    edge(128, "128", |bytes| post("tenant", name(bytes)));
    edge(512, "512", |bytes| post("object_id", name(bytes)));
    edge(4096, "4 KiB", |bytes| post("meta", object(bytes)));
    edge(u32::MAX as usize, "revision", |revision| post("revision", revision.to_string()));
    edge(MIB, "1 MiB", |bytes| bare(object(bytes)));
    edge(100, "100", |depth| {
        bare(format!(r#"{{"id":1,"a":{}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1)))
    });
    edge(32 * MIB, "32 MiB", |bytes| bare(padded(r#"{"id":2}"#, bytes)));
    edge(32 * MIB, "32 MiB", |bytes| {
        let body = zstd::encode_all(padded(r#"{"id":3}"#, bytes).as_bytes(), 1).unwrap();
        acme.post("&format=objects", body).header("content-encoding", "zstd")
    });
    edge(1, "version", |more| {
        post("version", (u128::from(u64::MAX - 1) + more as u128).to_string())
    });
    assert_eq!(acme.replica().objects.len(), 4);
}

#[test]
fn administering_may_reach_each_limit_and_not_pass_it() {
    let acme = Acme::embedded();
    let put = |name: &str| acme.admin(Method::PUT, &format!("/collections/{name}"));
    let new_key = || acme.admin(Method::POST, "/tenants/acme/keys");
    edge(63, "63", |bytes| put(&"c".repeat(bytes)));
    edge(64 << 10, "64 KiB", |bytes| new_key().body(padded("{}", bytes)));
    edge(256, "256", |bytes| new_key().json(&json!({ "label": "x".repeat(bytes) })));
    edge(256, "256", |bytes| put("users").json(&json!({ "id_field": "x".repeat(bytes) })));
    edge(100, "100", |ids| acme.users(&format!("/objects?{}", vec!["id=1"; ids].join("&"))));

    (3..1_000).for_each(|number| _ = put(&format!("c{number}")).expect(200));
    edge(1_000, "1000 collections", |number| put(&format!("c{number}")));
    let everywhere =
        (3..=1_000).map(|it| json!({ "collection": format!("c{it}"), "object": { "id": 1 } }));
    assert_eq!(acme.write(everywhere.collect())["applied"], 998);
    let account = acme.feed(&acme.key, "/_all").expect(200).lines();
    assert_eq!(account[998]["feeds"].as_array().unwrap().len(), 1_000);
}

/// The tiniest changes take the most memory for their size.
#[test]
fn a_crowd_of_requests_at_the_limits_takes_bounded_memory() {
    let acme = Acme::embedded();
    let tiny = |count| r#"{"id":1}"#.repeat(count);
    let bomb = zstd::encode_all(&vec![b' '; 33 * MIB][..], 1).unwrap();
    // The last value of most is wrong, so they are read whole and cost the writer nothing.
    let crowd = [
        (1, "identity", tiny(1_000_000).into(), 200),
        (1, "identity", tiny(1_000_001).into(), 413),
        (40, "identity", (tiny(MIB / 8 - 1) + "{}").into(), 400),
        (20, "identity", (padded("", 32 * MIB - 2) + "{}").into_bytes(), 400),
        (100, "zstd", bomb, 413),
    ];
    let crowd =
        crowd.map(|(count, encoding, body, status)| (count, encoding, &*body.leak(), status));
    let start = Barrier::new(crowd.iter().map(|kind| kind.0).sum());
    let post = |encoding, body: &'static [u8]| {
        start.wait();
        let request = || acme.ingest("tenant=crowd&collection=users&format=objects", body);
        let mut replies = (0..30).map(|_| request().header("content-encoding", encoding).reply());
        replies.find(|reply| reply.status != 429).unwrap()
    };
    let peak = peak_heap(acme.id(), || {
        thread::scope(|scope| {
            for (count, encoding, body, status) in crowd {
                (0..count)
                    .for_each(|_| _ = scope.spawn(move || post(encoding, body).expect(status)));
            }
            acme.write(upserts(0..3, 0));
        });
    });
    assert!(peak < 1024 * MIB, "{} MiB", peak / MIB);
    assert_eq!(acme.replica().objects.len(), 3);
    assert_eq!(Replica::of(&acme, &acme.new_key("crowd"), "users").changes_read, 1);
}
