//! Streaming through a real nginx with its default settings, under a path prefix.

use scrollgate_harness::{Call, ExternalServer, client, wait_until};

use crate::acme::{Acme, upserts};

/// Starts an nginx that serves the URLs of a node's two listeners under `/public` and `/private`.
pub fn nginx_in_front_of(public: &str, private: &str) -> ExternalServer {
    ExternalServer::nginx(&format!(
        "location /public/ {{ proxy_pass {public}/; }} location /private/ {{ proxy_pass {private}/; }}"
    ))
}

/// Each change is written only after the previous one has arrived. A buffering proxy would hold so
/// few bytes indefinitely, so the test does not need to measure latency.
#[test]
#[ignore = "needs nginx; use tests/run"]
fn nginx_forwards_each_line_of_a_stream_without_buffering() {
    let acme = Acme::embedded();
    let nginx = nginx_in_front_of(&acme.public_url(), &acme.private_url());
    let request =
        || client().get(format!("{}/public/feed/users", nginx.url)).bearer_auth(&acme.key);
    let mut stream = request().header("prefer", "stream").open();
    let mut events = request().header("accept", "text/event-stream").open();
    for id in 0..3 {
        acme.write(upserts(id..id + 1, 0));
        assert_eq!(stream.next_changes()[0]["object"]["id"], id);
        wait_until("the event", || {
            events.next_line().unwrap().contains(&format!(r#""object_id":"{id}""#))
        });
    }
}
