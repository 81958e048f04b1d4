//! Behind a real nginx with its default settings, under a path prefix.

use scrollgate_harness::{Call, Node, Peer, client, wait_until};

use crate::acme::{Acme, upserts};

/// The listeners are under `/public` and `/private`.
pub fn nginx_before(node: &Node) -> Peer {
    let (public, private) = (node.public_url(), node.private_url());
    Peer::nginx(&format!(
        "location /public/ {{ proxy_pass {public}/; }} location /private/ {{ proxy_pass {private}/; }}"
    ))
}

/// A buffering proxy would hold these few bytes for good, so no clock is needed.
#[test]
#[ignore = "needs nginx; use tests/run"]
fn each_line_of_a_stream_passes_before_the_next_is_written() {
    let acme = Acme::embedded();
    let nginx = nginx_before(&acme);
    let request =
        || client().get(format!("{}/public/feed/users", nginx.url)).bearer_auth(&acme.key);
    let mut stream = request().header("prefer", "stream").open();
    let mut events = request().header("accept", "text/event-stream").open();
    for id in 0..3 {
        acme.write(upserts(id..id + 1, 0));
        assert_eq!(stream.next_changes()[0]["object"]["id"], id);
        wait_until("the event", || {
            events.text().unwrap().contains(&format!(r#""object_id":"{id}""#))
        });
    }
}
