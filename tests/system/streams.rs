//! Following a feed live: long polls, streams and server-sent events.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    thread,
    time::{Duration, Instant},
};

use scrollgate_harness::{
    Call, LineStream, Node, Replica, Signal, TEST_TIMEOUT, assert_mentions, heap, wait_until,
};
use serde_json::{Value, json};

use crate::acme::{Acme, field_values, upserts};

on_both_logs!(
    a_stream_delivers_the_backlog_and_then_each_new_change,
    a_long_poll_waits_for_a_change_or_its_timeout
);

fn a_stream_delivers_the_backlog_and_then_each_new_change(acme: &Acme) {
    acme.write(upserts(0..2_500, 200));
    let mut stream = acme.stream("").header("accept-encoding", "gzip").open();
    assert_eq!(stream.header("preference-applied"), Some("stream"));
    assert_eq!(stream.header("x-accel-buffering"), Some("no"));
    assert_eq!(stream.header("cache-control"), Some("no-store"));

    let mut replica = Replica::default();
    replica.apply(&stream.until_checkpoint());
    assert_eq!(replica.objects.len(), 2_500);
    for deleted in 1..=3 {
        acme.write(json!({ "operation": "delete", "object_id": deleted }));
        replica.apply(&stream.next_changes());
        assert_eq!(replica.objects.len(), 2_500 - deleted);
    }
}

fn a_long_poll_waits_for_a_change_or_its_timeout(acme: &Acme) {
    let started = Instant::now();
    let empty = acme.users("").header("prefer", "wait=1").expect(200);
    assert!(started.elapsed() >= Duration::from_secs(1));
    assert_eq!(empty.header("preference-applied"), Some("wait=1"));
    assert_eq!(field_values(&empty.lines(), "operation"), json!(["checkpoint"]));

    thread::scope(|scope| {
        let held = scope.spawn(|| acme.users("").header("prefer", "wait=60").expect(200));
        // This request takes one second, which gives the other poll time to start waiting.
        acme.users("").header("prefer", "wait=1").expect(200);
        acme.write(upserts(0..1, 0));
        let lines = held.join().unwrap().lines();
        assert_eq!(field_values(&lines, "operation"), json!(["upsert", "checkpoint"]));
    });
}

#[test]
fn an_idle_stream_repeats_its_checkpoint() {
    let acme = Acme::embedded();
    acme.write(upserts(0..1, 0));
    let mut stream = acme.stream("?cursor=now").open();
    assert_eq!(stream.until_checkpoint(), stream.until_checkpoint());
}

/// Reads one server-sent event, asserts that its id is the line's cursor, and returns the line.
fn next_event(events: &mut LineStream) -> Value {
    let [id, data, blank] = [(); 3].map(|()| events.next_line().unwrap());
    let line: Value = serde_json::from_str(data.strip_prefix("data: ").unwrap()).unwrap();
    assert_eq!((id.strip_prefix("id: "), &*blank), (line["cursor"].as_str(), ""));
    line
}

#[test]
fn server_sent_events_carry_the_lines_and_resume_from_the_last_event_id() {
    let acme = Acme::embedded();
    acme.write(upserts(0..2, 0));
    let lines = acme.users("").expect(200).lines();
    let events = |query| acme.users(query).header("accept", "text/event-stream");

    let mut all = events("").open();
    assert_eq!(all.header("content-type"), Some("text/event-stream"));
    assert_eq!([(); 3].map(|()| next_event(&mut all)), lines[..]);
    acme.write(upserts(2..3, 0));
    assert_eq!(next_event(&mut all)["object_id"], "2");

    // `Last-Event-ID` takes precedence over the cursor in the URL.
    let resumed =
        events("?cursor=now").header("last-event-id", lines[0]["cursor"].as_str().unwrap());
    assert_eq!(next_event(&mut resumed.open()), lines[1]);
}

#[test]
fn a_stalled_reader_uses_few_resources_and_does_not_block_other_readers() {
    const OBJECTS: u32 = 640;
    let acme = Acme::embedded();
    for first in (0..OBJECTS).step_by(160) {
        acme.write(upserts(first..first + 160, 100_000));
    }
    let mut stalled = acme.stream("").open();
    let mut live = acme.stream("?cursor=now").open();
    let view_bytes = || fs::metadata(acme.data_dir().join("view.cache/data.mdb")).unwrap().len();
    let before = view_bytes();

    for id in OBJECTS..OBJECTS + 300 {
        acme.write(upserts(id..id + 1, 0));
        assert_eq!(live.next_changes()[0]["object_id"], id.to_string());
    }
    // The stalled stream has a backlog of 64 MB. The socket buffers accept a few megabytes of it,
    // and the gateway must not read further ahead.
    assert!(acme.metric("scrollgate_served_changes_total") < 300.0 + f64::from(OBJECTS) / 2.0);
    // If the stalled stream held an LMDB read transaction, no page could be reused, and each commit
    // would grow the file by 20 KiB or more.
    assert!(view_bytes() - before < 2 << 20);

    let mut replica = Replica::default();
    replica.apply(&stalled.until_checkpoint());
    assert_eq!(replica.changes_read, u64::from(OBJECTS) + 300);
    drop((stalled, live));
    wait_until("the streams to close", || acme.metric("scrollgate_streams") == 0.0);
}

/// Opens a connection, and sends a request for acme's `users` for each of `headers`, all in one write.
fn send_requests(acme: &Acme, version: &str, headers: &[&str]) -> BufReader<TcpStream> {
    let request = |header| {
        let key = &acme.key;
        format!("GET /feed/users HTTP/{version}\r\nauthorization: Bearer {key}\r\n{header}\r\n\r\n")
    };
    let mut socket = TcpStream::connect(acme.public_url().trim_start_matches("http://")).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket.write_all(headers.iter().map(request).collect::<String>().as_bytes()).unwrap();
    BufReader::new(socket)
}

fn read_headers(socket: &mut impl BufRead) -> String {
    socket.lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect()
}

fn read_bytes(socket: &mut impl Read, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    socket.read_exact(&mut bytes).unwrap();
    bytes
}

fn read_chunk(socket: &mut impl BufRead) -> Vec<u8> {
    let size = usize::from_str_radix(&socket.lines().next().unwrap().unwrap(), 16).unwrap();
    read_bytes(socket, size + 2).strip_suffix(b"\r\n").unwrap().into()
}

#[test]
fn a_stream_follows_the_earlier_responses_of_its_connection_and_ends_it_cleanly() {
    let acme = Acme::embedded();
    // The page is larger than the socket's buffers, so it is still being sent when the stream is requested.
    acme.write(upserts(0..3, 1_000_000));
    let page = acme.users("").expect(200).body;
    let mut socket = send_requests(&acme, "1.1", &["host: a", "prefer: stream"]);
    assert_mentions(&read_headers(&mut socket), &format!("content-length: {}", page.len()));
    assert!(read_bytes(&mut socket, page.len()) == page);

    let headers = read_headers(&mut socket);
    assert_mentions(&headers, "transfer-encoding: chunked");
    assert_mentions(&headers, "connection: close");
    let mut streamed = Vec::new();
    while streamed.len() < page.len() {
        streamed.extend(read_chunk(&mut socket));
    }
    assert!(streamed == page);

    acme.signal(Signal::SIGTERM);
    // Heartbeats may come before the last chunk, which is empty.
    while !read_chunk(&mut socket).is_empty() {}
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
}

/// nginx uses this version for its upstream requests, unless it is told otherwise.
#[test]
fn a_stream_in_http_1_0_has_no_chunks() {
    let acme = Acme::embedded();
    acme.write(upserts(0..3, 0));
    let page = acme.users("").expect(200).body;
    let mut socket = send_requests(&acme, "1.0", &["prefer: stream"]);
    assert!(!read_headers(&mut socket).contains("chunked"));
    assert!(read_bytes(&mut socket, page.len()) == page);
}

#[test]
fn an_idle_stream_takes_less_than_8_kb_of_heap() {
    const STREAMS: usize = 2_000;
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let settings =
        [("SCROLLGATE_TENANT_REQUESTS_PER_SECOND", "0"), ("SCROLLGATE_TENANT_STREAMS", "0")];
    let acme = Acme::on(Node::start(|serve| _ = serve.envs(settings)).ready());
    let open = |_| {
        let mut socket = send_requests(&acme, "1.1", &["prefer: stream"]);
        read_headers(&mut socket);
        assert!(read_chunk(&mut socket).ends_with(b"}\n"));
        socket.into_inner()
    };
    let first: Vec<_> = (0..50).map(open).collect();
    let before = heap(acme.id());
    let streams: Vec<_> = (0..STREAMS).map(open).collect();
    let bytes_per_stream = heap(acme.id()).saturating_sub(before) / STREAMS;
    println!("each stream takes {bytes_per_stream} bytes");
    assert!(bytes_per_stream < 8_000, "each stream takes {bytes_per_stream} bytes");
    drop((first, streams));
    wait_until("the streams to close", || acme.metric("scrollgate_streams") == 0.0);
}
