//! Tests of sources, through which a node fetches changes itself. This file has their shared
//! helpers, and the test of invalid source configuration.

mod debezium;
mod debezium_edge_cases;
mod debezium_keys;
mod debezium_rows;
mod failures;
pub mod github;
mod github_repository;
mod input_topic;
mod moves;
mod reconcile;
mod schemas;
mod stripe;
mod stripe_products;
mod table;
mod topics;

use std::{fs, process::Command};

use reqwest::Method;
use scrollgate_harness::{Call, Node, eventually, repository};
use serde_json::Value;

/// Writes `config` to `config.toml` in the command's working directory, and makes `serve` use it.
pub fn configure(serve: &mut Command, config: &str) {
    fs::write(serve.get_current_dir().unwrap().join("config.toml"), config).unwrap();
    serve.arg("--config=config.toml").env("no_proxy", "*");
}

/// Returns the TOML block that declares the source `name` in a page of the docs. Tests use these
/// blocks, so that the documented examples are known to work.
pub fn documented_config(page: &str, name: &str) -> String {
    let page = fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let mut blocks = page.split("```").filter_map(|block| block.strip_prefix("toml"));
    blocks.find(|block| block.contains(&format!("[sources.{name}]"))).unwrap().into()
}

/// Waits until `/admin/sources` lists a part whose status meets the condition, and returns that
/// status.
#[track_caller]
pub fn wait_for_status(gateway: &Node, condition: impl Fn(&Value) -> bool) -> Value {
    eventually("a source's status", || {
        let sources = gateway.admin(Method::GET, "/sources").expect(200).json();
        sources["sources"].as_array().unwrap().iter().find(|part| condition(part)).cloned()
    })
}

#[test]
fn an_invalid_source_prevents_startup_with_an_error_that_names_the_setting() {
    let stripe = documented_config("shim.md", "stripe");
    let github = documented_config("shim.md", "github");
    let topic = documented_config("sources.md", "invoices") + "kafka = '127.0.0.1:0'\n";
    for (config, cause) in [
        (stripe.replace("\"stripe\"", "\"strype\""), "sources.stripe: kind"),
        (stripe.replace("tenant", "tennant"), "tennant"),
        (stripe.clone() + "sweep_every = 'often'", "sources.stripe: sweep_every"),
        (stripe.clone(), "there is no collection customers"),
        (stripe + "[collections.customers]\n[collections.subscriptions]", "webhook_secret_env"),
        (github.replace("\"/number\"", "\"number\""), "types.issue.id: a JSON Pointer"),
        (github.replace("301", "503"), "types.issue.gone_statuses"),
        (topic.replace("collection =", "# "), "sources.invoices: missing field `collection`"),
        (topic.replace("kafka =", "# "), "name the brokers"),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let mut serve = scrollgate_harness::scrollgate();
        serve
            .args(["serve", "--listen=127.0.0.1:0", "--private-listen=127.0.0.1:0"])
            .current_dir(&directory);
        configure(serve.env_remove("STRIPE_WEBHOOK_SECRET"), &config);
        scrollgate_harness::Process::run(&mut serve).failure(cause);
    }
}
