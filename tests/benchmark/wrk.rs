//! Runs wrk. For requests as cheap as an empty poll, the benchmark's own client would be the bottleneck,
//! and would make all servers look alike.

use std::{fs, process::Command};

use tempfile::TempDir;

use crate::measure::load_duration;

/// Sends each of the requests in turn for [`load_duration`], on `connections` connections, and returns the requests per
/// second. wrk reads no bodies, but any status of 400 or more, and any socket error, panics.
pub fn requests_per_second(url: &str, connections: usize, requests: &[&str]) -> f64 {
    // Rust and Lua escape a line break in the same way.
    let list: String = requests.iter().map(|request| format!("{request:?},")).collect();
    let script = format!(
        "local requests, sent = {{ {list} }}, 0
         function request() sent = sent + 1 return requests[sent % #requests + 1] end"
    );
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("requests.lua");
    fs::write(&path, script).unwrap();
    let mut wrk = Command::new("wrk");
    wrk.args(["--threads", "2", "--connections", &connections.to_string()]);
    wrk.args(["--duration", &format!("{}s", load_duration().as_secs())]);
    let output = wrk
        .arg("--script")
        .arg(path)
        .arg(url)
        .output()
        .expect("the benchmark needs wrk on the PATH");
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
    let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
    rate.unwrap().trim().parse().unwrap()
}
