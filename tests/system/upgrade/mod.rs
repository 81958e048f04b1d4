//! Format levels: upgrades, rollbacks, and running beside the first release. This file has the
//! tests' shared fixture and helpers.

/// Turns each listed `fn(Deployment)` into two tests, `embedded::NAME` and `kafka::NAME`. Both start
/// with one node of the first release.
macro_rules! from_the_first_release {
    ($($test:ident),* $(,)?) => {
        mod embedded {$(
            #[test]
            #[ignore = "needs the first release; use tests/run"]
            fn $test() {
                super::$test($crate::upgrade::Deployment::start(None));
            }
        )*}

        mod kafka {$(
            #[test]
            #[ignore = "needs Kafka and the first release; use tests/run"]
            fn $test() {
                let kafka = scrollgate_harness::Kafka::shared();
                super::$test($crate::upgrade::Deployment::start(Some(kafka)));
            }
        )*}
    };
}

mod erasure;
mod kafka_dump;
mod level_1;
mod new_deployment;
mod old_clients;
mod old_nodes;
mod raising;
mod rolling;
mod side_by_side;
mod standbys;
mod stored_data;

use std::process::Command;

use reqwest::Method;
use scrollgate_harness::{
    Call, Kafka, Node, Process, ProcessOutput, Release, client, eventually, free_ports, serve,
};
use serde_json::{Value, json};

use crate::acme::Acme;

/// The error with which the first release exits on an upgraded log.
const NEWER_FORMAT: &str = "the log holds data in format 2";

/// The topics of a [`Deployment`] on Kafka.
const TOPICS: [&str; 7] =
    ["inbox", "receipts", "rejects", "positions", "control", "state", "feed.users"];

/// One tenant for the first of the four lanes, and one for the last. Two workers or two shards never
/// have both.
const TENANTS: [&str; 2] = ["21", "abc"];

/// A deployment that the first release has created, and that is therefore at level 1.
struct Deployment {
    /// `None` for the embedded log.
    kafka: Option<Kafka>,
    /// The deployment's first node, which has both roles.
    acme: Acme,
}

impl Deployment {
    fn start(kafka: Option<Kafka>) -> Self {
        let node = Node::start(|serve| configure(serve, Release::First, kafka.as_ref()));
        Self { acme: Acme::on(node.ready()), kafka }
    }

    /// Makes the node's next start use these roles.
    fn set_roles(&self, roles: &str) {
        self.acme.reconfigure(|serve| _ = serve.env("SCROLLGATE_ROLES", roles));
    }

    /// Starts the first release on the stopped node's data directory, and asserts that it exits
    /// because of the log's format, without having answered a request with anything but 503.
    #[track_caller]
    fn assert_refused_by_the_first_release(&self) {
        let port = free_ports();
        let [public, private] = [port, port + 1].map(|port| format!("127.0.0.1:{port}"));
        let mut command = serve();
        configure(&mut command, Release::First, self.kafka.as_ref());
        command.args(["--listen", &public, "--private-listen", &private]);
        let mut process = Process::start(command.arg("--data-dir").arg(self.acme.data_dir()));
        let ended = eventually("the first release to exit", || {
            for url in [format!("http://{public}/feed/users"), format!("http://{private}/readyz")] {
                if let Ok(reply) = client().get(url).bearer_auth(&self.acme.key).try_reply() {
                    reply.expect(503);
                }
            }
            process.try_wait()
        });
        ended.failure(NEWER_FORMAT);
    }
}

/// Makes `serve` run this release, on Kafka if that is given. Every setting is a variable, so that a
/// test can change it for a later start.
fn configure(serve: &mut Command, release: Release, kafka: Option<&Kafka>) {
    release.select(serve).env("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32");
    if let Some(kafka) = kafka {
        serve.env("SCROLLGATE_KAFKA", &kafka.brokers).env("SCROLLGATE_TOPIC_PREFIX", &kafka.prefix);
    }
}

/// Starts a node on Kafka, and waits until it is ready.
fn start_node(kafka: &Kafka, release: Release, roles: &str) -> Node {
    let adjust = |serve: &mut Command| {
        configure(serve.env("SCROLLGATE_ROLES", roles), release, Some(kafka));
    };
    Node::start(adjust).ready()
}

/// Returns the format level that a gateway reports.
#[track_caller]
fn level(gateway: &Node) -> u64 {
    let status = gateway.admin(Method::GET, "/upgrade").expect(200).json();
    assert_eq!(status["latest"], 2, "{status}");
    status["level"].as_u64().unwrap()
}

/// Raises the deployment to level 2.
#[track_caller]
fn upgrade(gateway: &Node) {
    let status = gateway.admin(Method::POST, "/upgrade").expect(200).json();
    assert_eq!(status, json!({ "level": 2, "latest": 2 }));
}

/// Asserts that a node's log reports no record that the node could not read or verify, and that the
/// node has not taken an upgrade or a rollback for a loss of records.
#[track_caller]
fn assert_read_every_record(log: &str) {
    for warning in
        ["skipping a", "disagrees with its writer", "has lost", "from its start", "not served"]
    {
        assert!(!log.contains(warning), "{warning:?} is in {log}");
    }
}

/// Returns a command of this release that reads a tenant's feed. `arguments` are separated by spaces.
fn tenant_command(release: Release, arguments: &str, url: &str, key: &str) -> Command {
    let mut command = scrollgate_harness::scrollgate();
    release.select(&mut command).args(arguments.split(' ')).arg(url).env("SCROLLGATE_KEY", key);
    command
}

/// Asserts that a mirror has succeeded from its stored cursor. After a 410 it would succeed too, but
/// only by downloading the feed again.
#[track_caller]
fn assert_mirror_continued(mirror: ProcessOutput) {
    assert!(!mirror.stderr.contains("expired"), "{mirror:?}");
    mirror.success();
}

/// Returns the list that an admin route responds with, such as the `keys` of `/tenants/acme/keys`.
#[track_caller]
fn admin_list(gateway: &Node, path: &str) -> Vec<Value> {
    let name = path.rsplit('/').next().unwrap();
    gateway.admin(Method::GET, path).expect(200).json()[name].as_array().unwrap().clone()
}
