//! Runs SeaweedFS, a real server for the S3 protocol.

use std::{env, fs, process::Command};

use serde_json::json;
use tempfile::TempDir;

use crate::{Process, free_ports};

const ACCESS_KEY: &str = "test-access-key";
const SECRET_KEY: &str = "test-secret-key";

/// A server on loopback with one bucket, named `bucket`. Dropping it kills the server.
pub struct S3Server {
    url: String,
    process: Process,
    _directory: TempDir,
}

/// Removes the caller's cloud settings, so that the command cannot reach a real object store.
pub fn remove_cloud_variables(command: &mut Command) {
    let is_cloud = |name: &str| {
        ["AWS_", "AZURE_", "GOOGLE_", "SERVICE_ACCOUNT"].iter().any(|start| name.starts_with(start))
    };
    for (name, _) in env::vars().filter(|(name, _)| is_cloud(name)) {
        command.env_remove(name);
    }
}

/// Points a node's S3 client at `url`. It gets static credentials, and so asks no metadata service.
pub fn use_s3_endpoint(serve: &mut Command, url: &str) {
    remove_cloud_variables(serve);
    serve.envs([
        ("AWS_ENDPOINT", url),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
        ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
    ]);
}

impl S3Server {
    pub fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let credentials = json!([{ "accessKey": ACCESS_KEY, "secretKey": SECRET_KEY }]);
        let identity = json!({ "name": "test", "credentials": credentials, "actions": ["Admin"] });
        let config = json!({ "identities": [identity] });
        fs::write(directory.path().join("s3.json"), config.to_string()).unwrap();

        let port = free_ports();
        let mut weed = Command::new("weed");
        remove_cloud_variables(&mut weed);
        weed.current_dir(&directory).args([
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
        ]);
        weed.args(["-master.telemetry=false", "-master.peers=none", "-volume.max=32"]);
        weed.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]);
        weed.args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]);
        for (name, port) in ["s3", "master", "volume", "filer"].iter().zip((port..).step_by(2)) {
            weed.arg(format!("-{name}.port={port}")).arg(format!("-{name}.port.grpc={}", port + 1));
        }
        let url = format!("http://127.0.0.1:{port}");
        let mut process = Process::start(&mut weed);
        process.until("a bucket", |_| curl("PUT", &format!("{url}/bucket")));
        Self { url, process, _directory: directory }
    }

    /// Makes a node keep its snapshots below `s3://bucket/feeds`.
    pub fn configure(&self, serve: &mut Command) {
        use_s3_endpoint(serve, &self.url);
        serve.env("SCROLLGATE_SNAPSHOTS", "s3://bucket/feeds");
    }

    /// Returns the names of the bucket's first 1,000 objects.
    pub fn objects(&mut self) -> Vec<String> {
        let listing =
            self.process.until("a listing", |_| curl("GET", &format!("{}/bucket", self.url)));
        let keys = listing.split("<Key>").skip(1);
        keys.map(|rest| rest.split_once("</Key>").unwrap().0.to_owned()).collect()
    }
}

/// Sends a signed request without a body. Returns the response's body if the request succeeds.
fn curl(method: &str, url: &str) -> Option<String> {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--fail", "--noproxy", "*", "--request", method, url]);
    curl.args([
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "--user",
        &format!("{ACCESS_KEY}:{SECRET_KEY}"),
    ]);
    curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
    let output = Process::run(&mut curl);
    (output.code == Some(0)).then_some(output.stdout)
}
