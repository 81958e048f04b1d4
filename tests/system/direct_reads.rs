//! Reads of feeds that bypass the router, and large pages that are read under a read lease.

use reqwest::Method;
use scrollgate_harness::{Call, MockResponse, Node, Signal};
use serde_json::{Value, json};

use crate::{
    acme::{Acme, upserts},
    auth_fixture::AuthFixture,
};

#[test]
fn a_read_gets_the_same_response_with_and_without_the_router() {
    const ORIGIN: &str = "https://app.example.com";
    for origins in [None, Some(("SCROLLGATE_CORS_ORIGINS", ORIGIN))] {
        let acme = Acme::on(Node::start(|serve| _ = serve.envs(origins)).ready());
        acme.write(upserts(0..5, 100));
        let cases = [
            ("", "origin", ORIGIN, 200),
            ("?limit=2", "accept-encoding", "gzip", 200),
            ("?cursor=now", "accept-encoding", "zstd", 200),
            ("?format=json", "prefer", "wait=1", 200),
            ("?cursor=oops", "origin", ORIGIN, 400),
            ("?unknown=1", "accept", "*/*", 400),
            ("", "scrollgate-tenant", "another", 404),
            ("", "accept-encoding", "identity;q=0", 406),
        ];
        for (query, name, value, status) in cases {
            // Only the router decodes a path.
            let [direct, routed] = ["users", "user%73"].map(|collection| {
                let request = acme.feed(&acme.key, &format!("/{collection}{query}"));
                let response =
                    request.header(name, value).header("x-request-id", "7").send().unwrap();
                assert_eq!(response.status(), status, "{query} with {name}");
                let mut headers = response.headers().clone();
                headers.remove("date");
                (headers, response.bytes().unwrap())
            });
            assert_eq!(direct, routed, "{query} with {name}");
        }
        let counted =
            r#"scrollgate_http_request_seconds_count{route="/feed/{collection}",status="400"}"#;
        assert_eq!(acme.metric(counted), 4.0);
        acme.public(Method::GET, "/feed/users").expect(401);
    }
}

#[test]
fn a_warning_about_a_read_has_the_id_of_its_request() {
    let auth = AuthFixture::start(|serve| {
        serve.arg("--log-format=json").env("SCROLLGATE_LOG", "info");
    });
    auth.forward.set_handler(|_| MockResponse::status(500));
    let reply = auth.acme.feed("a-session", "/users").expect(503);
    let log = auth.acme.stop(Signal::SIGTERM).stderr;
    let line = log.lines().find(|line| line.contains("the forward endpoint")).unwrap();
    let span = &serde_json::from_str::<Value>(line).unwrap()["span"];
    assert_eq!(span["request_id"], reply.header("x-request-id").unwrap());
    assert_eq!(span["http.route"], "/feed/{collection}");
}

#[test]
fn a_large_bootstrap_right_after_a_write_ends_with_that_write() {
    let acme = Acme::embedded();
    acme.write(upserts(0..1_200, 0));
    for round in 1..=3 {
        // This poll gives the lane a read lease.
        acme.users("?cursor=now").expect(200);
        acme.write(upserts(0..1, round));
        let first = acme.users("").expect(200);
        let second = acme.users(first.next_page().unwrap()).expect(200);
        let lines = [first.lines(), second.lines()].concat();
        let [.., last_change, checkpoint] = &lines[..] else { panic!("too few lines") };
        assert_eq!(lines.len(), 1_200 + round + 1);
        assert_eq!(last_change["object"], json!({ "id": 0, "padding": "x".repeat(round) }));
        assert_eq!(checkpoint["count"], 1_200);
    }
}
