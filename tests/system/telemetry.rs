//! Metrics, alerts, traces and logs.

use std::{collections::BTreeMap, fs, process::Command};

use data_encoding::HEXLOWER;
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest, trace::v1::Span,
};
use prost::Message;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use reqwest::Method;
use scrollgate_harness::{
    Call, Kafka, Mock, Node, Process, Signal, TEST_TIMEOUT, assert_mentions, eventually,
    repository, wait_until,
};
use serde_json::{Value, json};

use crate::acme::{Acme, upserts};

fn read_repository_file(path: &str) -> String {
    fs::read_to_string(repository().join(path)).unwrap()
}

/// Returns every word in `text` that starts with `scrollgate_`.
fn metric_names(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("scrollgate_"))
}

#[test]
#[ignore = "needs promtool; use tests/run"]
fn metrics_are_valid_documented_and_match_the_alerts_and_dashboard() {
    // The node runs a shim and a PostgreSQL source, so that their metrics exist too.
    let api = Mock::always(500);
    let acme = Acme::on(crate::sources::github::start(&api, "github", "secret"));
    acme.reconfigure(|serve| {
        let file = serve.get_current_dir().unwrap().join("config.toml");
        let postgres = crate::sources::documented_config("postgres.md", "app");
        fs::write(&file, fs::read_to_string(&file).unwrap() + &postgres).unwrap();
        serve.env("DATABASE_URL", "postgres://127.0.0.1:1");
    });
    acme.restart();
    acme.write(upserts(0..1, 0));
    let metrics = eventually("the first measurements", || {
        let metrics = acme.private(Method::GET, "/metrics").expect(200).text().to_owned();
        ["open_transaction", "source_lag_bytes", "source_held_feeds"]
            .iter()
            .all(|name| metrics.contains(name))
            .then_some(metrics)
    });
    // Metrics must not be labelled with tenant names.
    assert!(!metrics.contains("acme"));
    let alerts = read_repository_file("deploy/monitoring/alerts.yaml");
    let dashboard = read_repository_file("deploy/monitoring/dashboard.json");
    for used in metric_names(&alerts).chain(metric_names(&dashboard)) {
        assert!(metric_names(&metrics).any(|name| name == used), "{used} does not exist");
    }
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE scrollgate_")) {
        assert_mentions(
            &read_repository_file("docs/operations.md"),
            &format!("| `{}", name.split(' ').next().unwrap()),
        );
    }

    let directory = tempfile::tempdir().unwrap();
    let promtool = |words: &str| {
        let mut command = Command::new("promtool");
        command.args(words.split(' ')).current_dir(repository().join("deploy/monitoring"));
        command
    };
    fs::write(directory.path().join("metrics"), metrics).unwrap();
    let metrics = fs::File::open(directory.path().join("metrics")).unwrap();
    Process::run(promtool("check metrics").stdin(metrics)).success();
    Process::run(&mut promtool("check config prometheus.yaml")).success();
    Process::run(&mut promtool("test rules alerts.test.yaml")).success();

    // Convert the dashboard's queries to recording rules, so that promtool can check their syntax.
    let dashboard: Value =
        serde_json::from_str(&dashboard.replace("$__rate_interval", "1m")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.filter_map(|panel| panel["targets"].as_array()).flatten().zip(0..);
    let rules: Value = targets
        .map(|(target, n)| json!({ "record": format!("r{n}"), "expr": target["expr"] }))
        .collect();
    let file = directory.path().join("rules");
    fs::write(&file, json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string())
        .unwrap();
    Process::run(promtool("check rules").arg(file)).success();
}

#[test]
fn every_alert_links_to_its_entry_in_the_runbook() {
    let alerts = read_repository_file("deploy/monitoring/alerts.yaml");
    for alert in alerts.split("- alert: ").skip(1) {
        let name = alert.lines().next().unwrap();
        assert_eq!(alerts.matches(&format!("- alert: {name}\n")).count(), 1, "{name} is repeated");
        assert_mentions(alert, &format!("runbook_url: docs/runbook.md#{}\n", name.to_lowercase()));
        assert_mentions(&read_repository_file("docs/runbook.md"), &format!("\n### {name}\n"));
    }
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn an_open_transaction_is_reported_as_a_delay_and_not_as_damage() {
    let kafka = Kafka::shared();
    let acme = Acme::on(kafka.node("ingest,gateway"));
    let other_producer: BaseProducer =
        kafka.client().set("transactional.id", &kafka.prefix).create().unwrap();
    other_producer.init_transactions(TEST_TIMEOUT).unwrap();
    other_producer.begin_transaction().unwrap();
    other_producer
        .send(BaseRecord::to(&kafka.name("feed.users")).partition(2).key("k").payload("v"))
        .unwrap();
    other_producer.flush(TEST_TIMEOUT).unwrap();
    let seconds = || acme.metric(r#"scrollgate_open_transaction_seconds{lane="2"}"#);
    wait_until("the metric to rise", || seconds() >= 2.0);
    assert_eq!(acme.metric("scrollgate_view_mismatched_feeds"), 0.0);
    other_producer.abort_transaction(TEST_TIMEOUT).unwrap();
    wait_until("the metric to fall", || seconds() == 0.0);
}

#[test]
#[ignore = "needs Kafka; use tests/run"]
fn one_trace_follows_a_change_from_the_provider_to_its_hint() {
    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    const PROVIDERS_SPAN: &str = "00f067aa0ba902b7";
    let kafka = Kafka::shared();
    let collector = Mock::always(200);
    let receiver = Mock::always(204);
    let [worker, gateway] = ["ingest", "gateway"].map(|role| {
        let node = Node::start(|serve| {
            serve.env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url("")).env("no_proxy", "*");
            serve.env("OTEL_BSP_SCHEDULE_DELAY", "100");
            kafka.configure(serve.env("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"), role);
        });
        node.ready()
    });
    let acme = Acme::on(gateway);
    let hints = acme.admin(Method::POST, "/tenants/acme/hints");
    hints.json(&json!({ "url": receiver.url("/") })).expect(201);
    receiver.request(0);

    let traceparent = format!("00-{TRACE}-{PROVIDERS_SPAN}-01");
    acme.users("").header("traceparent", &traceparent).expect(200);
    let post = worker.ingest("tenant=acme&collection=users", upserts(0..3, 0).to_string());
    post.header("traceparent", &traceparent).expect(200);
    // Group the trace's spans by parent id, and wait until all four levels have been exported.
    let spans: BTreeMap<String, Vec<Span>> = eventually("the trace's spans", || {
        let exports = collector.received().into_iter();
        let exports =
            exports.map(|request| ExportTraceServiceRequest::decode(request.body).unwrap());
        let scopes = exports
            .flat_map(|export| export.resource_spans)
            .flat_map(|resource| resource.scope_spans);
        let mut by_parent = BTreeMap::<_, Vec<_>>::new();
        for span in scopes
            .flat_map(|scope| scope.spans)
            .filter(|span| HEXLOWER.encode(&span.trace_id) == TRACE)
        {
            by_parent.entry(HEXLOWER.encode(&span.parent_span_id)).or_default().push(span);
        }
        Some(by_parent).filter(|found| found.len() == 4)
    });
    let mut parents = vec![PROVIDERS_SPAN.to_owned()];
    for name in ["request", "decide", "apply", "hint"] {
        let children: Vec<_> = parents.iter().filter_map(|id| spans.get(id)).flatten().collect();
        // Each node applies the change, so there can be several `apply` spans. There is only one
        // `request` span, because the tenant's read must not join the provider's trace.
        assert!(children.len() == 1 || name == "apply", "{spans:#?}");
        assert!(children.iter().all(|span| span.name == name), "{spans:#?}");
        parents = children.iter().map(|span| HEXLOWER.encode(&span.span_id)).collect();
    }
}

#[test]
fn json_logs_have_request_ids_and_no_urls() {
    let acme = Acme::on(
        Node::start(|serve| {
            // An event names its tenant, which would hide a URL that does.
            let filter = "info,scrollgate::requests=debug,scrollgate::events=off";
            serve.arg("--log-format=json").env("SCROLLGATE_LOG", filter);
        })
        .ready(),
    );
    let with_client_id = acme.users("").header("x-request-id", r#"theirs "1""#).expect(200);
    assert_eq!(with_client_id.header("x-request-id"), Some(r#"theirs "1""#));
    let with_generated_id = acme.users("?cursor=oops").expect(400);
    let log = acme.stop(Signal::SIGTERM).stderr;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for reply in [with_client_id, with_generated_id] {
        let line = lines
            .iter()
            .find(|line| line["span"]["request_id"].as_str() == reply.header("x-request-id"));
        assert_eq!(line.unwrap()["span"]["http.response.status_code"], reply.status);
    }
    assert!(!log.contains("oops") && !log.contains("acme"), "{log}");
}
