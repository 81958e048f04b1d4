//! The speed of a verified bootstrap with the npm package, against only parsing the same lines.

use std::process::{Command, Stdio};

use scrollgate_harness::{Broker, repository};
use serde_json::Value;

use crate::{
    deployment::{BATCH_SIZE, BULK_TENANT, Deployment},
    measure::{median_of_runs, print_comparison},
};

const OBJECTS: u32 = 1_000_000;

pub fn run(broker: &Broker) {
    let package = repository().join("clients/typescript");
    let build = Command::new("node").arg("build.mjs").current_dir(&package).status();
    assert!(build.unwrap().success());

    let deployment = Deployment::start(broker);
    deployment.write_batches(0..OBJECTS / BATCH_SIZE, |_| BULK_TENANT.into());
    let mut script = Command::new("node");
    script.arg(package.join("test/benchmark.mjs"));
    script.args([&deployment.gateway.public_url(), "things"]);
    script.env("SCROLLGATE_KEY", deployment.gateway.new_key(BULK_TENANT)).stderr(Stdio::inherit());

    let [parse, replayed, download, bootstrap] = median_of_runs(|_| {
        let seconds: Value = serde_json::from_slice(&script.output().unwrap().stdout).unwrap();
        ["parse", "replayed", "download", "bootstrap"]
            .map(|name| f64::from(OBJECTS) / seconds[name]["wall"].as_f64().unwrap())
    });
    let label = "TypeScript bootstrap, objects/s";
    print_comparison(label, bootstrap, "downloading and JSON.parse", download);
    print_comparison(label, bootstrap, "JSON.parse from memory", parse);
    let label = "TypeScript bootstrap from memory, objects/s";
    print_comparison(label, replayed, "JSON.parse from memory", parse);
}
