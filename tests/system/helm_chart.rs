//! The Helm chart: validates it, installs it in a real Kubernetes API server, and runs the pods
//! that it describes as local processes.

use std::{fs, path::Path, process::Command};

use data_encoding::BASE64;
use reqwest::Method;
use scrollgate_harness::{
    ADMIN_TOKEN, Call, INGEST_TOKEN, Kubernetes, Node, Process, ProcessOutput, Replica,
    SecuredBroker, assert_mentions, repository, scrollgate,
};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The values without which the chart does not render.
const REQUIRED_VALUES: &str = "--set kafka.bootstrapServers=kafka:9092,auth.existingSecret=tokens";

/// Runs `helm VERB CHART FLAGS`. `verb` and `flags` are split at spaces.
fn helm(mut command: Command, verb: &str, flags: &str) -> ProcessOutput {
    command.args(verb.split(' ')).arg(repository().join("helm/scrollgate"));
    Process::run(command.args(flags.split(' ')))
}

fn render(flags: &str) -> ProcessOutput {
    helm(Command::new("helm"), "template scrollgate", flags)
}

#[test]
#[ignore = "needs Helm; use tests/run"]
fn the_chart_passes_lint_and_rejects_invalid_values() {
    helm(Command::new("helm"), "lint --strict", REQUIRED_VALUES).success();
    let schema = "collections.users.schema.minProperties=2,collections.teams.history=2h";
    let config = render(&format!("{REQUIRED_VALUES},{schema}")).success();
    assert_mentions(&config, r#"schema = "{\"minProperties\":2}""#);
    let hidden = "collections.users.private=true,collections.users.projections.v1.exclude={/email}";
    let config = render(&format!("{REQUIRED_VALUES},{hidden}")).success();
    for line in ["private = true", "[collections.users.projections.v1]", r#"exclude = ["/email"]"#]
    {
        assert_mentions(&config, line);
    }
    let snapshots = "snapshots.url=s3://bucket/feeds,snapshots.retention=2d,\
                     snapshots.env.AWS_ALLOW_HTTP=true,snapshots.existingSecret=store";
    let pods = render(&format!("{REQUIRED_VALUES},{snapshots}")).success();
    for line in [
        r#"{name: SCROLLGATE_SNAPSHOTS, value: "s3://bucket/feeds"}"#,
        r#"{name: SCROLLGATE_SNAPSHOT_RETENTION, value: "2d"}"#,
        r#"{name: AWS_ALLOW_HTTP, value: "true"}"#,
        r#"secretRef: {name: "store"}"#,
    ] {
        assert_eq!(pods.matches(line).count(), 2, "{line} must be set for both roles");
    }
    let pods = render(&format!("{REQUIRED_VALUES},awaitImport=true")).success();
    assert_eq!(pods.matches("/readyz?ignore_import=true").count(), 2, "it is for both roles");
    render("--set auth.existingSecret=tokens").failure("kafka.bootstrapServers");
    for (values, cause) in [
        ("auth.existingSecret=", "auth.existingSecret"),
        ("gateway.replicaCount=3", "replicaCount"),
        ("collections.users.histroy=1h", "histroy"),
        ("kafka.sasl.mechanism=PLAIN", "together"),
        ("kafka.sasl.mechanism=OAUTHBEARER", "oidc.tokenEndpointUrl"),
        ("kafka.sasl.mechanism=AWS_MSK_IAM", "kafka.tls.enabled"),
        ("kafka.sasl.oidc.clientId=app", "only for the mechanism OAUTHBEARER"),
        ("kafka.sasl.awsRegion=eu-west-1", "only for AWS_MSK_IAM"),
        ("kafka.tls.caSecret=ca", "kafka.tls.enabled"),
        ("auth.jwt.issuer=me", "jwks_url"),
        ("terminationGracePeriodSeconds=20", "the drain"),
        ("gateway.shards=13", "kafka.lanes"),
        ("scrub.maxAge=soon", "maxAge"),
        ("backup.enabled=true", "set backup.url"),
        ("snapshots.interval=1h", "snapshots.url"),
        ("snapshots.url=s3://key:secret@bucket", "url"),
        ("ingress.enabled=true", "ingress.host"),
        ("httpRoute.enabled=true", "parentRefs"),
        ("ingest.autoscaling.enabled=true,ingest.resources=null", "requests.cpu"),
    ] {
        render(&format!("{REQUIRED_VALUES},{values}")).failure(cause);
    }
}

#[test]
#[ignore = "needs Helm; use tests/run"]
fn the_chart_renders_the_documented_values_for_managed_kafka() {
    let page = fs::read_to_string(repository().join("docs/managed-kafka.md")).unwrap();
    let directory = TempDir::new().unwrap();
    let values = directory.path().join("values.yaml");
    let mut examples = page.split("```").filter_map(|block| block.strip_prefix("yaml"));
    let mut assert_renders = |flags: &str, lines: &[&str]| {
        fs::write(&values, examples.next().unwrap()).unwrap();
        let flags = format!("-f {} --set auth.existingSecret=tokens,{flags}", values.display());
        let manifests = render(&flags).success();
        for line in lines {
            assert_mentions(&manifests, line);
        }
        assert!(!manifests.contains("sasl.password"));
    };
    assert_renders(
        "kafka.sasl.oidc.caSecret=login-ca",
        &[
            r#""security.protocol" = "SASL_SSL""#,
            r#""sasl.mechanism" = "OAUTHBEARER""#,
            r#""sasl.oauthbearer.method" = "oidc""#,
            r#""sasl.oauthbearer.token.endpoint.url" = "https://login.example.com/oauth2/token""#,
            r#""sasl.oauthbearer.client.id" = "scrollgate""#,
            r#""sasl.oauthbearer.client.secret" = "file:/etc/scrollgate/sasl/client-secret""#,
            r#""sasl.oauthbearer.scope" = "kafka""#,
            r#""sasl.oauthbearer.extensions" = "identityPoolId=pool-abcd,logicalCluster=lkc-12345""#,
            r#""https.ca.location" = "/etc/scrollgate/oidc-ca/ca.crt""#,
            "mountPath: /etc/scrollgate/oidc-ca,",
            r#"secretName: "login-ca""#,
            r#"secretName: "kafka-oidc""#,
        ],
    );
    assert_renders(
        "kafka.sasl.awsRegion=eu-west-1,kafka.topicSettings.segment\\.bytes=",
        &[
            r#""security.protocol" = "SASL_SSL""#,
            r#""sasl.mechanism" = "AWS_MSK_IAM""#,
            r#""sasl.aws.region" = "eu-west-1""#,
            r#""segment.bytes" = """#,
            "eks.amazonaws.com/role-arn: arn:aws:iam::123456789012:role/scrollgate",
        ],
    );
}

#[test]
#[ignore = "needs Helm and Prometheus; use tests/run"]
fn the_scrub_jobs_alert_fires_unless_a_run_has_recently_succeeded() {
    assert!(!render(REQUIRED_VALUES).success().contains("CronJob"));
    let flags = "scrub.enabled=true,prometheusRule.enabled=true --show-only templates/scrub.yaml";
    let manifests = render(&format!("{REQUIRED_VALUES},{flags} --namespace feeds")).success();
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("rules"), manifests.rsplit_once("\nspec:\n").unwrap().1)
        .unwrap();

    // The CronJob is created at time 0, and the alert is evaluated two days later.
    let case = |series: &[(&str, u32)], fires: bool| {
        let series = series.iter().map(|(name, hours)| {
            let labels = r#"{namespace="feeds",cronjob="scrollgate-scrub"}"#;
            let values = format!("{}x600", hours * 3600);
            json!({ "series": format!("kube_cronjob_{name}{labels}"), "values": values })
        });
        let expr = r#"count(ALERTS{alertstate="firing"}) or vector(0)"#;
        let samples = json!([{ "labels": "{}", "value": u8::from(fires) }]);
        json!({
            "interval": "5m", "input_series": Vec::from_iter(series),
            "promql_expr_test": [{ "expr": expr, "eval_time": "48h", "exp_samples": samples }],
        })
    };
    let tests = [
        case(&[("created", 0), ("status_last_successful_time", 24)], false),
        case(&[("created", 0), ("status_last_successful_time", 10)], true),
        case(&[("created", 0)], true),
        case(&[], true),
    ];
    let file = json!({ "rule_files": ["rules"], "evaluation_interval": "5m", "tests": tests });
    fs::write(directory.path().join("tests"), file.to_string()).unwrap();
    let mut promtool = Command::new("promtool");
    Process::run(promtool.args(["test", "rules", "tests"]).current_dir(&directory)).success();
}

#[test]
#[ignore = "needs Helm; use tests/run"]
fn the_chart_renders_operators_and_the_portals_settings() {
    let values = "auth.operators.helpdesk.role=support,auth.operators.helpdesk.tokenKey=desk,\
                  portal.color=#123,eventRetention=90d,ingress.enabled=true,ingress.host=feeds.test";
    let manifests = render(&format!("{REQUIRED_VALUES},{values}")).success();
    let variable = manifests.split_once("token_env = \"").unwrap().1.split('"').next().unwrap();
    // Both the workers and the gateways get the token.
    assert_eq!(manifests.matches(&format!("- name: {variable}\n")).count(), 2);
    for line in [
        "[operators.helpdesk]",
        r#"role = "support""#,
        r#"key: "desk""#,
        r##"color = "#123""##,
        r#"{name: SCROLLGATE_EVENT_RETENTION, value: "90d"}"#,
        r#"{name: SCROLLGATE_PUBLIC_URL, value: "http://feeds.test"}"#,
    ] {
        assert_mentions(&manifests, line);
    }
    render(&format!("{REQUIRED_VALUES},auth.operators.ada.role=admin")).failure("tokenKey");
}

#[test]
#[ignore = "needs Helm; use tests/run"]
fn the_chart_passes_on_the_consumer_retention_and_the_standby_delay() {
    let values = format!("{REQUIRED_VALUES},consumerRetention=0s,standbyDelay=20m");
    let manifests = render(&values).success();
    assert_mentions(&manifests, r#"{name: SCROLLGATE_STANDBY_DELAY, value: "20m"}"#);
    assert_mentions(&manifests, r#"{name: SCROLLGATE_CONSUMER_RETENTION, value: "0s"}"#);
}

#[test]
fn the_compose_file_runs_the_kafka_version_that_the_tests_use() {
    let read = |path| fs::read_to_string(repository().join(path)).unwrap();
    let compose = read("deploy/compose.yaml");
    let version = compose.split_once("apache/kafka:").unwrap().1.lines().next().unwrap();
    let dependency = format!("kafka_2.13</artifactId><version>{version}<");
    assert_mentions(&read("deploy/kafka/pom.xml"), &dependency);
}

/// Returns a CRD that accepts any content. It stands in for the CRDs of the Prometheus operator and
/// the Gateway API, which the test cluster lacks.
fn custom_resource_definition([group, kind]: [&str; 2]) -> Value {
    let plural = kind.to_lowercase() + "s";
    let schema = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{plural}.{group}"), "annotations": { "api-approved.kubernetes.io": "unapproved" } },
        "spec": {
            "group": group, "scope": "Namespaced", "names": { "kind": kind, "plural": plural },
            "versions": [{ "name": "v1", "served": true, "storage": true, "schema": { "openAPIV3Schema": schema } }],
        },
    })
}

/// Turns a command into a pod's container, because the test cluster has no kubelet. The pod's volumes
/// are written below `root`, its paths are rewritten to match, and it listens on free ports. `command`
/// must already have the subcommand.
fn configure_as_pod(command: &mut Command, cluster: &Kubernetes, pod: &Value, root: &Path) {
    let list = |value: &Value| value.as_array().unwrap().clone();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let relocate = |value: &Value| {
        let paths = ["/etc/scrollgate", "/var/lib/scrollgate"].iter();
        let moved = paths.fold(text(value), |moved, path| {
            moved.replace(path, &format!("{}{path}", root.display()))
        });
        moved.replace("0.0.0.0:8080", "127.0.0.1:0").replace("0.0.0.0:8081", "127.0.0.1:0")
    };
    let secret = |name: &Value| cluster.get(&format!("secret/{}", text(name)))["data"].take();
    let decode =
        |value: &Value| String::from_utf8(BASE64.decode(text(value).as_bytes()).unwrap()).unwrap();

    let container = &pod["containers"][0];
    for mount in list(&container["volumeMounts"]) {
        let directory = relocate(&mount["mountPath"]);
        fs::create_dir_all(&directory).unwrap();
        let volume =
            list(&pod["volumes"]).into_iter().find(|volume| volume["name"] == mount["name"]);
        let volume = volume.unwrap_or_default();
        let (files, content): (_, &dyn Fn(&Value) -> String) =
            match volume["configMap"]["name"].as_str() {
                Some(name) => (cluster.get(&format!("configmap/{name}"))["data"].take(), &relocate),
                None if volume["secret"].is_object() => {
                    (secret(&volume["secret"]["secretName"]), &decode)
                }
                None => continue,
            };
        for (name, value) in files.as_object().unwrap() {
            fs::write(format!("{directory}/{name}"), content(value)).unwrap();
        }
    }
    assert_eq!(container["args"][0].as_str(), command.get_args().next().unwrap().to_str());
    command.env_clear().args(list(&container["args"])[1..].iter().map(relocate));
    for variable in list(&container["env"]) {
        let value = match variable["valueFrom"].get("secretKeyRef") {
            Some(from) => decode(&secret(&from["name"])[text(&from["key"])]),
            None => text(&variable["value"]),
        };
        command.env(text(&variable["name"]), value);
    }
}

/// Runs a workload's pod as a local process, and checks that its probes succeed.
fn run_pod(cluster: &Kubernetes, workload: &str, root: &Path) -> Node {
    let pod = cluster.get(workload)["spec"]["template"]["spec"].take();
    let node = Node::start(|serve| configure_as_pod(serve, cluster, &pod, root)).ready();
    let container = &pod["containers"][0];
    for probe in ["livenessProbe", "readinessProbe"] {
        assert_eq!(container[probe]["httpGet"]["port"], "private");
        node.private(Method::GET, container[probe]["httpGet"]["path"].as_str().unwrap())
            .expect(200);
    }
    node
}

#[test]
#[ignore = "needs Kubernetes' programs and Java; use tests/run"]
fn the_chart_installs_under_restricted_pod_security_and_its_pods_work() {
    let cluster = Kubernetes::start();
    let root = TempDir::new().unwrap();
    let monitoring = "monitoring.coreos.com";
    let kinds = [
        [monitoring, "ServiceMonitor"],
        [monitoring, "PrometheusRule"],
        ["gateway.networking.k8s.io", "HTTPRoute"],
    ];
    let definitions = json!({ "apiVersion": "v1", "kind": "List", "items": kinds.map(custom_resource_definition) });
    cluster.apply(&definitions.to_string(), "--server-side").success();
    let secured = SecuredBroker::start();
    for acl in SecuredBroker::documented_acls() {
        secured.grant(&acl);
    }

    // Use the example values from the docs, adjusted for the local broker.
    let guide = fs::read_to_string(repository().join("docs/kubernetes.md")).unwrap();
    let values = root.path().join("values.yaml");
    fs::write(&values, guide.split("```").find_map(|block| block.strip_prefix("yaml")).unwrap())
        .unwrap();
    let production = format!(
        "-f {} --set kafka.bootstrapServers={},kafka.lanes=2,kafka.properties.socket\\.send\\.buffer\\.bytes=2097152 \
         --set httpRoute.enabled=true,httpRoute.parentRefs[0].name=edge,quotas.requestsPerSecond=0 \
         --set sources.stripe.api_url=http://127.0.0.1:0,sources.stripe.types.customer.gone_statuses={{404,410}}",
        values.display(),
        secured.sasl_address,
    );
    // The API server must accept each variant, and reject one that breaks the `restricted` level.
    let dry_run = |flags: &str| {
        cluster.apply(&render(flags).success(), "--dry-run=server --warnings-as-errors")
    };
    dry_run(REQUIRED_VALUES).success();
    dry_run(&production).success();
    let postgres = "sources.app.kind=postgres,sources.app.tables.lines.parent.columns={invoice_id}";
    let config = render(&format!("{REQUIRED_VALUES},{postgres}")).success();
    assert_mentions(
        &config,
        r#""tables" = { "lines" = { "parent" = { "columns" = ["invoice_id"] } } }"#,
    );
    let sharded = format!("{REQUIRED_VALUES},gateway.shards=2,networkPolicy.enabled=true");
    assert_mentions(&dry_run(&sharded).success(), "service/scrollgate-gateway-1");
    let urls = "http://scrollgate-gateway-0:8081,http://scrollgate-gateway-1:8081";
    assert_eq!(render(&sharded).success().matches(urls).count(), 2);
    dry_run(&format!("{REQUIRED_VALUES},securityContext.allowPrivilegeEscalation=true"))
        .failure("restricted");

    // Create the secrets that the example values refer to, and install the chart.
    for secret in [
        format!(
            "scrollgate-tokens --from-literal=admin-token={ADMIN_TOKEN} --from-literal=ingest-token={INGEST_TOKEN}"
        ),
        "stripe --from-literal=api-key=k --from-literal=webhook-secret=s".into(),
        format!("kafka-ca --from-file=ca.crt={}", secured.file("tls.crt").display()),
        format!("kafka-user --from-file=password={}", secured.file("password").display()),
    ] {
        cluster.kubectl(&format!("create secret generic {secret}")).success();
    }
    helm(cluster.command("helm"), "install scrollgate", &production).success();
    // The only services that are exposed are the public one and the one for webhooks.
    for exposure in ["ingress/scrollgate", "httproute/scrollgate"] {
        let spec = cluster.get(exposure)["spec"].to_string();
        let counts = ["scrollgate-", "scrollgate-public", "scrollgate-webhooks"]
            .map(|service| spec.matches(service).count());
        assert_eq!(counts, [2, 1, 1]);
    }
    assert_mentions(
        &cluster.get("prometheusrule/scrollgate").to_string(),
        "example.com/scrollgate/docs/runbook.md#",
    );

    let worker = run_pod(&cluster, "deployment/scrollgate-ingest", &root.path().join("worker"));
    let gateway = run_pod(&cluster, "statefulset/scrollgate-gateway", &root.path().join("gateway"));
    worker.ingest("tenant=acme&collection=invoices&format=objects", r#"{"number":7}"#).expect(200);
    assert!(
        Replica::bootstrap(&gateway, &gateway.new_key("acme"), "invoices")
            .objects
            .contains_key("7")
    );
    worker.public(Method::POST, "/sources/stripe").expect_problem(401, "unauthorized", "signature");

    let erasure = r#"{"operation":"delete","object_id":7,"erase":true}"#;
    worker.ingest("tenant=acme&collection=invoices", erasure).expect(200);
    let job = cluster.get("cronjob/scrollgate-scrub")["spec"]["jobTemplate"]["spec"].take();
    assert_eq!(job["template"]["metadata"]["labels"]["app.kubernetes.io/component"], "scrub");
    assert!(!job.to_string().contains("scrollgate-tokens"));
    let mut scrub = scrollgate();
    let directory = root.path().join("scrub");
    configure_as_pod(scrub.arg("scrub"), &cluster, &job["template"]["spec"], &directory);
    assert_mentions(&Process::run(&mut scrub).success(), "invoices  records=1");

    let logs = worker.log() + &gateway.log();
    assert!(logs.lines().all(|line| !line.contains("WARN") || line.contains("stripe")), "{logs}");
}
