//! Quotas, slow clients, and holding back bulk writers.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
    time::Duration,
};

use reqwest::Method;
use scrollgate_harness::{
    Call, INGEST_TOKEN, Kafka, Node, PATIENCE, Signal, assert_mentions, eventually, wait_until,
};

use crate::acme::{Acme, upserts};

fn with(variable: &str, value: &str) -> Acme {
    Acme::on(Node::start(|serve| _ = serve.env(variable, value)).ready())
}

fn send(url: &str, text: &str) -> TcpStream {
    let mut connection = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    connection.write_all(text.as_bytes()).unwrap();
    connection
}

fn until_closed(mut connection: TcpStream) -> String {
    let mut answer = String::new();
    connection.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn a_tenants_requests_are_limited_over_all_its_keys_and_no_others() {
    let acme = with("SCROLLGATE_TENANT_REQUESTS_PER_SECOND", "1");
    let (second, other) = (acme.new_key("acme"), acme.new_key("other"));
    let refused = eventually("a refusal", || {
        acme.users("").reply();
        Some(acme.feed(&second, "").reply()).filter(|reply| reply.status != 200)
    });
    assert_eq!(refused.problem(429, "rate_limited", "1 requests").header("retry-after"), Some("1"));
    acme.feed(&other, "/users").expect(200);
    acme.admin(Method::GET, "/tenants/acme/feed").expect(200);
    wait_until("the quota to return", || acme.users("").reply().status == 200);
}

#[test]
fn streams_and_long_polls_share_a_quota_that_closing_gives_back() {
    let acme = with("SCROLLGATE_TENANT_STREAMS", "2");
    let (first, _second) = (acme.stream("").open(), acme.stream("").open());
    acme.stream("").problem(429, "rate_limited", "2 open streams");
    let poll = || acme.users("").header("prefer", "wait=1");
    assert_eq!(poll().expect(429).header("retry-after"), Some("1"));
    acme.users("").expect(200);
    acme.feed(&acme.new_key("other"), "/users").header("prefer", "stream").open();
    acme.admin(Method::GET, "/tenants/acme/feed/users").header("prefer", "stream").open();
    drop(first);
    wait_until("a free place", || poll().reply().status == 200);
}

#[test]
fn zero_lifts_the_quota_of_streams() {
    let acme = with("SCROLLGATE_TENANT_STREAMS", "0");
    let _streams: Vec<_> = (0..110).map(|_| acme.stream("").open()).collect();
    assert_eq!(acme.metric("scrollgate_streams"), 110.0);
}

#[test]
fn slow_headers_slow_bodies_and_stalled_readers_are_let_go() {
    let acme = with("SCROLLGATE_CLIENT_TIMEOUT", "2s");
    acme.write(upserts(0..200, 100_000));
    let mut idle = acme.stream("?cursor=now").open();
    let _stalled = acme.stream("").open();
    let silent = send(&acme.public_url(), "GET /feed HTTP/1.1\r\nHost: x\r\n");
    let post = |url: String, path, token: &str| {
        send(
            &url,
            &format!(
                "POST {path} HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Length: 999\r\n\r\n"
            ),
        )
    };
    let bodies = [
        post(acme.public_url(), "/hints", &acme.key),
        post(acme.private_url(), "/ingest", INGEST_TOKEN),
    ];
    for mut dripping in bodies {
        dripping.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let mut answer = [0; 12];
        wait_until("an answer", || {
            dripping.read_exact(&mut answer).is_ok() || dripping.write_all(b" ").is_err()
        });
        assert_eq!(&answer, b"HTTP/1.1 408");
    }
    assert_eq!(until_closed(silent), "");
    wait_until("the stalled stream's end", || acme.metric("scrollgate_streams") == 1.0);
    acme.write(upserts(200..201, 0));
    assert_eq!(idle.next_changes()[0]["object_id"], "200");
}

#[test]
fn large_uploads_that_stand_still_hold_up_no_small_compressed_one() {
    let acme = Acme::embedded();
    let head = format!(
        "POST /ingest HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {INGEST_TOKEN}\r\n\
         content-length: {}\r\nexpect: 100-continue\r\n\r\n",
        32 << 20
    );
    let mut stalled = [(); 4].map(|()| send(&acme.private_url(), &head));
    // Leave to go on comes once the body has its room.
    stalled.iter_mut().for_each(|upload| upload.read_exact(&mut [0; 12]).unwrap());
    let small = zstd::encode_all(upserts(0..100, 1_000).to_string().as_bytes(), 1).unwrap();
    acme.post("", small).header("content-encoding", "zstd").expect(200);
}

#[test]
fn connections_past_the_cap_are_refused_and_the_other_listener_stays_open() {
    let acme = with("SCROLLGATE_MAX_CONNECTIONS", "8");
    let streams: Vec<_> = (0..8).map(|_| acme.stream("").open()).collect();
    let refusal = until_closed(send(&acme.public_url(), "GET /feed HTTP/1.1\r\n\r\n"));
    assert_mentions(&refusal, "HTTP/1.1 503");
    assert_mentions(&refusal, "too many connections");
    assert_eq!(acme.metric(r#"scrollgate_connections{listener="public"}"#), 8.0);
    drop(streams);
    wait_until("a free place", || acme.users("").reply().status == 200);
}

#[test]
fn pages_that_nobody_reads_shorten_only_their_own_tenants() {
    let acme = Acme::embedded();
    for tenant in ["acme", "other"] {
        acme.ingest(
            &format!("tenant={tenant}&collection=users"),
            upserts(0..500, 10_000).to_string(),
        )
        .expect(200);
    }
    let request = format!("GET /feed/users HTTP/1.1\r\nAuthorization: Bearer {}\r\n\r\n", acme.key);
    let changes = |key: &str| acme.feed(key, "/users").expect(200).lines().len();
    let (whole, mut unread) = (changes(&acme.key), Vec::new());
    wait_until("short pages", || {
        // Two, because the sockets' buffers can take all of one.
        unread.extend((0..8).map(|_| send(&acme.public_url(), &request.repeat(2))));
        assert!(unread.len() < 200);
        changes(&acme.key) < whole
    });
    assert_eq!(acme.replica().objects.len(), 500);
    assert_eq!(changes(&acme.new_key("other")), whole);
    drop(unread);
    wait_until("whole pages", || changes(&acme.key) == whole);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn a_backlog_holds_back_bulk_but_not_its_neighbour() {
    let kafka = Kafka::shared();
    let node = || {
        Node::start(|serve| kafka.configure(serve.env("SCROLLGATE_LANES", "1"), "ingest,gateway"))
            .ready()
    };
    let first = Acme::on(node());
    first.write(upserts(0..1, 0));
    first.stop(Signal::SIGTERM).success();
    // The lane's writer does not go on with a recreated inbox, so nothing is decided.
    kafka.delete("inbox");
    wait_until("the inbox to be gone", || kafka.partitions("inbox") == 0);
    let stuck = Node::start(|serve| kafka.configure(serve.env("SCROLLGATE_LANES", "1"), "ingest"));
    wait_until("the lane to stop", || stuck.log().contains("recreated"));
    let post = |tenant, ids| {
        let request = stuck
            .ingest(&format!("tenant={tenant}&collection=users"), upserts(ids, 1_000).to_string());
        request.header("prefer", "respond-async")
    };
    // Its offset is that of the last one decided in the old inbox.
    post("neighbour", 0..1).expect(202);
    post("bulk", 0..1_000).expect(202);
    post("bulk", 1_000..2_000).expect(202);
    let refused = post("bulk", 2_000..3_000).problem(429, "rate_limited", "nothing was written");
    assert_eq!(refused.header("retry-after"), Some("1"));
    post("neighbour", 1..2).expect(202);
    assert_eq!(stuck.metric("scrollgate_accepted_changes_total"), 2_002.0);
}

#[test]
fn bulk_from_many_connections_waits_its_turn_and_all_of_it_arrives() {
    let acme = Acme::embedded();
    thread::scope(|scope| {
        for first in (0..24_000).step_by(6_000) {
            let request = acme.post("", upserts(first..first + 6_000, 100).to_string());
            scope.spawn(|| request.header("prefer", "respond-async").expect(202));
        }
    });
    acme.write(upserts(24_000..24_001, 0));
    assert_eq!(acme.feed(&acme.key, "").expect(200).json()["feeds"][0]["count"], 24_001);
}
