//! The speed of a verified bootstrap with the Python package, against only parsing the same lines.

use std::process::{Command, Stdio};

use scrollgate_harness::{Broker, repository};
use serde_json::Value;

use crate::{
    deployment::{BATCH_SIZE, BULK_TENANT, Deployment},
    measure::{median_of_runs, print_comparison},
};

const OBJECTS: u32 = 1_000_000;

pub fn run(broker: &Broker) {
    let deployment = Deployment::start(broker);
    deployment.write_batches(0..OBJECTS / BATCH_SIZE, |_| BULK_TENANT.into());
    let mut script = Command::new("python3");
    script.current_dir(repository().join("clients/python")).env("PYTHONPATH", "src");
    script.args(["tests/benchmark.py", &deployment.gateway.public_url(), "things"]);
    script.env("SCROLLGATE_KEY", deployment.gateway.new_key(BULK_TENANT)).stderr(Stdio::inherit());

    let [json, msgspec, blocking, asyncio, sqlite] = median_of_runs(|_| {
        let seconds: Value = serde_json::from_slice(&script.output().unwrap().stdout).unwrap();
        ["json", "msgspec", "blocking", "asyncio", "sqlite"]
            .map(|name| f64::from(OBJECTS) / seconds[name]["wall"].as_f64().unwrap())
    });
    for (label, rate) in [("blocking", blocking), ("asyncio", asyncio), ("into SQLite", sqlite)] {
        let label = format!("Python bootstrap, {label}, objects/s");
        print_comparison(&label, rate, "json.loads", json);
    }
    print_comparison("Python bootstrap, blocking, objects/s", blocking, "msgspec", msgspec);
}
