//! A node whose disk is full must say so, and name the directory.

use std::{
    fs::{self, File},
    io,
    process::Command,
    time::SystemTime,
};

use reqwest::Method;
use scrollgate_harness::{
    Call, Kafka, Node, Process, ProcessOutput, assert_mentions, serve, wait_until,
};
use tempfile::TempDir;

use crate::{
    acme::{Acme, upserts},
    consumer_tracking::{many_consumers, wait_for_many},
};

/// Makes `serve` run on a new tmpfs with these mount options, which replaces its working directory.
/// The mount is in its own user and mount namespaces, so it needs no privileges.
fn use_small_disk(serve: &mut Command, options: &str) {
    let script = r#"mount -t tmpfs -o "$0" tmpfs "$PWD" && cd "$PWD" && exec "$@""#;
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", script, options]);
    unshare.arg(serve.get_program()).args(serve.get_args());
    unshare.current_dir(serve.get_current_dir().unwrap());
    for (name, value) in serve.get_envs() {
        match value {
            Some(value) => unshare.env(name, value),
            None => unshare.env_remove(name),
        };
    }
    *serve = unshare;
}

/// Fills the node's small disk with one file, and returns that file's path.
fn fill_disk(node: &Node) -> String {
    // The disk is mounted only in the node's namespace.
    let filler = format!("/proc/{}/cwd/filler", node.id());
    io::copy(&mut io::repeat(0), &mut File::create(&filler).unwrap()).unwrap_err();
    filler
}

#[track_caller]
fn assert_reports_full_disk(output: ProcessOutput, directory: &str) {
    let output = output.failure("the disk is full");
    let last_line = output.stderr.lines().last().unwrap();
    assert_mentions(last_line, "the disk is full");
    assert_mentions(last_line, directory);
    assert!(!output.stderr.contains("os error 5"), "{output:?}");
}

#[test]
#[ignore = "needs user namespaces; use tests/run"]
fn a_node_that_fills_its_disk_names_the_directory() {
    let acme = Acme::on(Node::start(|serve| use_small_disk(serve, "size=2m")).ready());
    // The node may exit before it responds.
    let _ = acme.post("", upserts(0..3, 1_000_000).to_string()).try_reply();
    assert_reports_full_disk(acme.wait(), acme.data_dir().join("log").to_str().unwrap());
}

#[test]
#[ignore = "needs Kafka and user namespaces; use tests/run"]
fn a_gateway_whose_view_fills_its_disk_names_the_directory() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    let gateway = Node::start(|serve| {
        kafka.configure(serve, "gateway");
        use_small_disk(serve, "size=2m");
    })
    .ready();
    acme.write(upserts(0..3, 1_000_000));
    let view = gateway.data_dir().join("view.cache");
    assert_reports_full_disk(gateway.wait(), view.to_str().unwrap());
}

#[test]
#[ignore = "needs user namespaces; use tests/run"]
fn a_node_that_cannot_create_one_of_its_files_names_the_directory() {
    // Each limit makes a different step of the start fail.
    let inodes = (1..=10).map(|count| format!("nr_inodes={count}"));
    let sizes = (4..200).step_by(12).map(|kib| format!("size={kib}k"));
    for options in inodes.chain(sizes) {
        let directory = TempDir::new().unwrap();
        let mut command = serve();
        // Without tokens in its environment, the node writes a file with new ones.
        command.env_remove("SCROLLGATE_ADMIN_TOKEN").env_remove("SCROLLGATE_INGEST_TOKEN");
        use_small_disk(command.current_dir(&directory), &options);
        let data_dir = directory.path().join("scrollgate-data");
        assert_reports_full_disk(Process::run(&mut command), data_dir.to_str().unwrap());
    }
}

#[test]
#[ignore = "needs user namespaces; use tests/run"]
fn reads_do_not_stop_a_node_whose_disk_is_full_and_their_consumers_are_saved_later() {
    let acme = Acme::on(Node::start(|serve| use_small_disk(serve, "size=16m")).ready());
    let poll_all = many_consumers(&acme);
    let filler = fill_disk(&acme);

    let started = SystemTime::now();
    wait_until("saving to fail", || {
        poll_all();
        acme.metric("scrollgate_consumer_save_failures_total") > 1.0
    });
    assert_mentions(&acme.log(), "the disk is full");
    poll_all();
    fs::remove_file(filler).unwrap();
    wait_for_many(&acme, started);
    acme.write(upserts(0..1, 0));
}

#[test]
#[ignore = "needs user namespaces; use tests/run"]
fn an_operators_reads_are_refused_on_a_full_disk_but_do_not_stop_the_node() {
    let acme = Acme::on(Node::start(|serve| use_small_disk(serve, "size=16m")).ready());
    let read = |tenant: usize| acme.admin(Method::GET, &format!("/tenants/{tenant:0128}/keys"));
    let filler = fill_disk(&acme);

    // The first events may still fit in the log's free pages.
    let served = (0..10_000).take_while(|&tenant| read(tenant).reply().status == 200).count();
    read(served).expect_problem(503, "unavailable", "the disk is full");
    acme.users("").expect(200);

    fs::remove_file(filler).unwrap();
    read(served).expect(200);
    wait_until("an event for every read that was served", || {
        let list = acme.admin(Method::GET, "/events?limit=10000").reply().json();
        let events = list["events"].as_array().into_iter().flatten();
        events.filter(|event| event["action"] == "key.list").count() == served + 1
    });
}
