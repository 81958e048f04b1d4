//! Sources.

mod debezium;
pub mod github;
mod stripe;
mod topics;

use std::{fs, process::Command};

use reqwest::Method;
use scrollgate_harness::{Call, Node, eventually, repository};
use serde_json::Value;

/// Gives `serve` a configuration file with this text.
pub fn configure(serve: &mut Command, config: &str) {
    fs::write(serve.get_current_dir().unwrap().join("config.toml"), config).unwrap();
    serve.arg("--config=config.toml").env("no_proxy", "*");
}

/// The TOML block of a page in the docs that declares this source.
fn documented(page: &str, name: &str) -> String {
    let page = fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let mut blocks = page.split("```").filter_map(|block| block.strip_prefix("toml"));
    blocks.find(|block| block.contains(&format!("[sources.{name}]"))).unwrap().into()
}

/// Waits until a part's status is as wanted.
#[track_caller]
fn status(gateway: &Node, wanted: impl Fn(&Value) -> bool) -> Value {
    eventually("a source's status", || {
        let sources = gateway.admin(Method::GET, "/sources").expect(200).json();
        sources["sources"].as_array().unwrap().iter().find(|part| wanted(part)).cloned()
    })
}

#[test]
fn a_bad_source_stops_the_start_and_names_its_key() {
    let (stripe, github) = (documented("shim.md", "stripe"), documented("shim.md", "github"));
    let topic = documented("sources.md", "invoices") + "kafka = '127.0.0.1:0'\n";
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
        let (directory, mut serve) =
            (tempfile::tempdir().unwrap(), scrollgate_harness::scrollgate());
        serve
            .args(["serve", "--listen=127.0.0.1:0", "--private-listen=127.0.0.1:0"])
            .current_dir(&directory);
        configure(serve.env_remove("STRIPE_WEBHOOK_SECRET"), &config);
        scrollgate_harness::Process::run(&mut serve).failure(cause);
    }
}
