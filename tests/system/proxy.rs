//! Behind a real nginx with its default settings, under a path prefix.

use std::{fs, process::Command};

use scrollgate_harness::{Call, Node, Process, client, free_ports, wait_until};

use crate::acme::{Acme, upserts};

pub struct Nginx {
    pub url: String,
    _process: Process,
    _directory: tempfile::TempDir,
}

impl Nginx {
    /// The listeners are under `/public` and `/private`.
    pub fn before(node: &Node) -> Self {
        let (directory, port) = (tempfile::tempdir().unwrap(), free_ports());
        let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|it| format!("{it}_temp_path {it};"));
        let config = format!(
            "daemon off; master_process off; pid pid; error_log stderr; events {{}}
             http {{ access_log off; {} server {{ listen 127.0.0.1:{port};
                 location /public/ {{ proxy_pass {}/; }} location /private/ {{ proxy_pass {}/; }} }} }}",
            paths.concat(),
            node.public_url(),
            node.private_url(),
        );
        fs::write(directory.path().join("nginx.conf"), config).unwrap();
        let process = Process::start(
            Command::new("nginx").args(["-c", "nginx.conf", "-p"]).arg(directory.path()),
        );
        let url = format!("http://127.0.0.1:{port}");
        wait_until("nginx", || client().get(format!("{url}/private/healthz")).try_reply().is_ok());
        Self { url, _process: process, _directory: directory }
    }
}

/// A buffering proxy would hold these few bytes for good, so no clock is needed.
#[test]
#[ignore = "needs nginx; use tests/run"]
fn each_line_of_a_stream_passes_before_the_next_is_written() {
    let acme = Acme::embedded();
    let nginx = Nginx::before(&acme);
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
