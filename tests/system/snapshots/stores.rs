//! Snapshots in remote stores: a real S3 server, and mocks that fail.

use std::collections::BTreeSet;

use scrollgate_harness::{
    Call, Kafka, Mock, MockResponse, Node, Process, Replica, S3Server, Signal, assert_mentions,
    remove_cloud_variables, serve, use_s3_endpoint, wait_until,
};
use serde_json::{Value, json};

use super::{APPLIED, LOADED, now_millis, time_of};
use crate::acme::{Acme, upserts};

#[test]
#[ignore = "needs Kafka and SeaweedFS; use tests/run"]
fn workers_and_gateways_start_from_their_snapshots_in_s3() {
    let (mut s3, kafka) = (S3Server::start(), Kafka::shared());
    let [worker, gateway] = ["ingest", "gateway"].map(|role| {
        let node = Node::start(|serve| {
            kafka.configure(serve, role);
            s3.configure(serve.env("SCROLLGATE_SNAPSHOT_INTERVAL", "3s"));
        });
        node.ready()
    });
    gateway.put_collection("users", json!({}));
    // These tenants cover all four lanes.
    let tenants = Vec::from_iter((0..20).map(|tenant| tenant.to_string()));
    let write = |version: u32| -> Value {
        let change = |tenant| json!({ "tenant": tenant, "version": version, "object": { "id": 1, "v": version } });
        let body = Value::from_iter(tenants.iter().map(change)).to_string();
        worker.ingest("collection=users", body).retry_on(&[202, 503]).expect(200).json()
    };
    // A repeated write counts as unchanged, so the feeds are checked for its effect at the end.
    write(2);

    // Each role saves each lane, and removes the snapshots that it has superseded.
    let written = now_millis();
    let mut first = None;
    wait_until("snapshots of both roles to be replaced", || {
        let objects = s3.objects();
        let manifests = objects.iter().filter(|name| name.ends_with(".manifest"));
        let recent = Vec::from_iter(manifests.filter(|name| time_of(name) > Some(written)));
        let series = BTreeSet::from_iter(recent.iter().map(|name| name.rsplitn(3, '-').last()));
        first = first.take().or(recent.first().map(|name| name.replace(".manifest", "")));
        let is_gone = |first: &String| !objects.iter().any(|name| name.starts_with(first));
        series.len() == 8 && first.as_ref().is_some_and(is_gone)
    });

    for node in [&worker, &gateway] {
        node.stop(Signal::SIGTERM).success();
    }
    for node in [&worker, &gateway] {
        std::fs::remove_dir_all(node.data_dir()).unwrap();
        node.reconfigure(|serve| _ = serve.env_remove("SCROLLGATE_SNAPSHOT_INTERVAL"));
        node.resume();
    }
    // The worker knows the stored versions, although it has not read one change from Kafka.
    assert_eq!(write(1)["stale"], 20);
    for node in [&worker, &gateway] {
        assert_eq!([LOADED, APPLIED].map(|name| node.metric(name)), [4.0, 0.0]);
    }
    write(3);
    for tenant in &tenants {
        let replica = Replica::bootstrap(&gateway, &gateway.new_key(tenant), "users");
        assert_eq!((&replica.objects["1"]["v"], replica.changes_read), (&json!(3), 2));
    }
}

#[test]
fn a_snapshot_store_that_never_answers_does_not_stop_a_node() {
    let store = Mock::silent();
    let node = Node::start(|serve| {
        use_s3_endpoint(serve, &store.url(""));
        serve.args(["--snapshots", "s3://bucket", "--snapshot-interval", "2s"]);
    });
    let acme = Acme::on(node.ready());
    acme.write(upserts(0..2, 0));
    assert_eq!(acme.replica().objects.len(), 2);
    assert_mentions(&acme.log(), "could not load a snapshot; reading the lane from the log");
    acme.stop(Signal::SIGTERM).success();
}

#[test]
fn each_providers_refusal_of_snapshots_is_logged_without_credentials() {
    // Like a real server, this one repeats the request when it refuses a signature.
    let store = Mock::start(|request| {
        let body = format!("<Error><Code>AccessDenied</Code>echoed {request:?}</Error>");
        MockResponse { body, ..MockResponse::status(403) }
    });
    let endpoint = store.url("");
    let google_account = json!({
        "gcs_base_url": endpoint, "disable_oauth": true,
        "client_email": "", "private_key_id": "", "private_key": "hunter2",
    });
    let google_account = google_account.to_string();
    let aws = [
        ("AWS_ENDPOINT", &*endpoint),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_ACCESS_KEY_ID", "hunter2-id"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2-key"),
        ("AWS_SESSION_TOKEN", "hunter2-token"),
    ];
    let azure = [
        ("AZURE_STORAGE_ENDPOINT", &*endpoint),
        ("AZURE_ALLOW_HTTP", "true"),
        ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
        ("AZURE_STORAGE_SAS_KEY", "sv=2024&sig=hunter2"),
    ];
    let google = [("GOOGLE_SERVICE_ACCOUNT_KEY", &*google_account), ("GOOGLE_ALLOW_HTTP", "true")];
    let aws_with = |variable| [&aws[..], &[variable]].concat();
    for (url, variables, cause) in [
        ("s3://bucket/a", &aws[..], "AccessDenied"),
        ("az://container/a", &azure, "AccessDenied"),
        ("gs://bucket/a", &google, "AccessDenied"),
        ("s3://bucket/a", &aws_with(("AWS_ALLOW_HTTP", "false")), "does not use HTTPS"),
        ("s3://bucket/a", &aws_with(("AWS_SESSION_TOKEN", "hunter2\n")), "could not list"),
    ] {
        let node = Node::start(|serve| {
            remove_cloud_variables(serve);
            serve.envs(variables.iter().copied()).env("SCROLLGATE_LOG", "info,object_store=trace");
            serve.args(["--snapshots", url]);
        });
        let node = node.ready();
        wait_until(cause, || node.log().contains(cause));
        assert!(node.metric(r#"scrollgate_snapshot_failures_total{operation="list"}"#) > 0.0);
        let log = node.log();
        assert!(!log.contains("hunter2") && !log.contains("echoed"), "{log}");
    }
}

#[test]
fn a_key_that_is_given_in_place_of_its_files_path_is_not_logged() {
    let directory = tempfile::tempdir().unwrap();
    for variable in ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT"] {
        let mut command = serve();
        remove_cloud_variables(&mut command);
        command.current_dir(&directory).args(["--snapshots", "gs://bucket"]);
        command.env(variable, "{\n  \"private_key\": \"hunter2\"\n}\n");
        let log = Process::run(&mut command).failure("service account file").stderr;
        assert!(!log.contains("hunter2"), "{log}");
    }
}

#[test]
fn a_snapshot_whose_upload_fails_gets_no_manifest_and_is_reported_as_overdue() {
    let store = Mock::start(|request| match request.method.as_str() {
        "PUT" if request.body.is_empty() => MockResponse::status(200).with_header("etag", "1"),
        "PUT" => MockResponse::status(403),
        _ => MockResponse::ok("<ListBucketResult></ListBucketResult>"),
    });
    let node = Node::start(|serve| {
        use_s3_endpoint(serve, &store.url(""));
        serve.args(["--snapshots", "s3://bucket", "--snapshot-interval", "2s"]);
    });
    let acme = Acme::on(node.ready());
    acme.write(upserts(0..2, 0));
    wait_until("repeated failures", || {
        acme.metric(r#"scrollgate_snapshot_failures_total{operation="save"}"#) >= 2.0
            && acme.metric("scrollgate_snapshot_overdue_lanes") == 1.0
    });
    let uploads = store.received().into_iter().filter(|request| request.method == "PUT");
    let files = uploads.map(|request| request.uri.path().rsplit('/').next().unwrap().to_owned());
    assert_eq!(BTreeSet::from_iter(files), ["000000", "started"].map(String::from).into());
    assert_eq!(acme.replica().objects.len(), 2);
}
