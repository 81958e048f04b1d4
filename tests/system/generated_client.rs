//! Generates a client from `/openapi.json` with openapi-python-client, and calls every route with it.
//! The calls are in `tests/generated_client`.

use std::{fs, process::Command};

use reqwest::Method;
use scrollgate_harness::{ADMIN_TOKEN, Call, Mock, MockResponse, Node, Process, repository};

use crate::sources::{configure, documented_config};

/// Starts a node that may send hints to `mock`, and has the source `github`, which calls `mock` too.
fn start_node(mock: &Mock) -> Node {
    let source =
        documented_config("shim.md", "github").replace("https://api.github.com", &mock.url(""));
    let node = Node::start(|serve| {
        serve.envs([
            ("GITHUB_TOKEN", "token"),
            ("GITHUB_WEBHOOK_SECRET", "secret"),
            ("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"),
        ]);
        configure(serve, &format!("[collections.issues]{source}"));
    });
    node.ready()
}

#[test]
#[ignore = "needs Python packages; use tests/run"]
fn a_client_is_generated_without_warnings_and_parses_the_responses_of_every_route() {
    let mock = Mock::start(|_| MockResponse::ok("[]"));
    let node = start_node(&mock);
    let directory = tempfile::tempdir().unwrap();
    let document = node.public(Method::GET, "/openapi.json").expect(200);
    fs::write(directory.path().join("openapi.json"), document.text()).unwrap();
    // The default hooks only format the code.
    fs::write(directory.path().join("config.yaml"), "post_hooks: []").unwrap();

    let mut generate = Command::new("openapi-python-client");
    generate.args(["generate", "--path=openapi.json", "--config=config.yaml", "--meta=none"]);
    generate.args(["--output-path=generated", "--fail-on-warning"]);
    Process::run(generate.current_dir(&directory)).success();

    let mut script = Command::new("python3");
    script.arg("-B").arg(repository().join("tests/generated_client/call_every_route.py"));
    script.args([&node.public_url(), &node.private_url(), ADMIN_TOKEN, &mock.url("/hint")]);
    Process::run(script.env("PYTHONPATH", directory.path()).env("no_proxy", "*")).success();
}
