//! One `scrollgate serve`.

use std::{
    fs,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

use nix::sys::signal::Signal;
use parking_lot::{Mutex, RwLock};
use reqwest::{
    Method,
    blocking::{Body, RequestBuilder},
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Call, Ended, Process, client, scrollgate};

pub const ADMIN_TOKEN: &str = "admin-secret";
pub const INGEST_TOKEN: &str = "ingest-secret";

/// With the tokens above, few lanes, and any free ports.
pub fn serve() -> Command {
    let mut command = scrollgate();
    command.arg("serve").envs([
        ("SCROLLGATE_LISTEN", "127.0.0.1:0"),
        ("SCROLLGATE_PRIVATE_LISTEN", "127.0.0.1:0"),
        ("SCROLLGATE_LANES", "4"),
        ("SCROLLGATE_RETENTION_INTERVAL", "300ms"),
        ("SCROLLGATE_ADMIN_TOKEN", ADMIN_TOKEN),
        ("SCROLLGATE_INGEST_TOKEN", INGEST_TOKEN),
    ]);
    command
}

pub struct Node {
    command: Mutex<Command>,
    process: Mutex<Process>,
    /// The public and the private listener. Each start gets new ports.
    urls: RwLock<[String; 2]>,
    is_running: AtomicBool,
    directory: TempDir,
}

impl Node {
    /// Both roles on the embedded log, ready.
    pub fn embedded() -> Self {
        Self::start(|_| {}).ready()
    }

    /// `adjust` may override any setting, and runs in a directory of the node's own.
    pub fn start(adjust: impl FnOnce(&mut Command)) -> Self {
        let (directory, mut command) = (TempDir::new().unwrap(), serve());
        command.current_dir(&directory);
        adjust(&mut command);
        let mut process = Process::start(&mut command);
        Self {
            urls: listeners(&mut process).into(),
            command: command.into(),
            process: process.into(),
            is_running: true.into(),
            directory,
        }
    }

    pub fn ready(self) -> Self {
        self.wait_until_ready();
        self
    }

    pub fn is_ready(&self) -> bool {
        self.private(Method::GET, "/readyz").reply().status == 200
    }

    pub fn wait_until_ready(&self) {
        self.process.lock().until("/readyz", |_| self.is_ready().then_some(()));
    }

    pub fn signal(&self, signal: Signal) {
        self.process.lock().signal(signal);
    }

    /// After this, other threads' requests go to a closed port, and not to whoever gets the old one.
    pub fn stop(&self, signal: Signal) -> Ended {
        *self.urls.write() = ["http://127.0.0.1:0"; 2].map(String::from);
        self.signal(signal);
        self.wait()
    }

    pub fn wait(&self) -> Ended {
        self.is_running.store(false, Ordering::SeqCst);
        self.process.lock().wait()
    }

    /// For the next start.
    pub fn reconfigure(&self, adjust: impl FnOnce(&mut Command)) {
        adjust(&mut self.command.lock());
    }

    /// Starts again as before, and waits until ready.
    pub fn resume(&self) {
        assert!(!self.is_running.swap(true, Ordering::SeqCst), "stop the node first");
        let mut process = Process::start(&mut self.command.lock());
        *self.urls.write() = listeners(&mut process);
        *self.process.lock() = process;
        self.wait_until_ready();
    }

    /// After kill -9.
    pub fn restart(&self) {
        self.stop(Signal::SIGKILL);
        self.resume();
    }

    pub fn data_dir(&self) -> PathBuf {
        self.directory.path().join("scrollgate-data")
    }

    /// Kills the node, removes its directory, and starts it again.
    pub fn wipe(&self) {
        self.stop(Signal::SIGKILL);
        fs::remove_dir_all(self.data_dir()).unwrap();
        self.resume();
    }

    pub fn id(&self) -> u32 {
        self.process.lock().id()
    }

    pub fn log(&self) -> String {
        self.process.lock().stderr()
    }

    pub fn public_url(&self) -> String {
        self.urls.read()[0].clone()
    }

    pub fn private_url(&self) -> String {
        self.urls.read()[1].clone()
    }

    pub fn public(&self, method: Method, path: &str) -> RequestBuilder {
        client().request(method, self.public_url() + path)
    }

    pub fn private(&self, method: Method, path: &str) -> RequestBuilder {
        client().request(method, self.private_url() + path)
    }

    /// `path` follows `/admin`.
    pub fn admin(&self, method: Method, path: &str) -> RequestBuilder {
        self.private(method, &format!("/admin{path}")).bearer_auth(ADMIN_TOKEN)
    }

    /// `path` follows `/feed`.
    pub fn feed(&self, key: &str, path: &str) -> RequestBuilder {
        self.public(Method::GET, &format!("/feed{path}")).bearer_auth(key)
    }

    pub fn ingest(&self, query: &str, body: impl Into<Body>) -> RequestBuilder {
        self.private(Method::POST, &format!("/ingest?{query}")).bearer_auth(INGEST_TOKEN).body(body)
    }

    #[track_caller]
    pub fn put_collection(&self, name: &str, settings: Value) -> Value {
        self.admin(Method::PUT, &format!("/collections/{name}")).json(&settings).expect(200).json()
    }

    /// A new key for all of the tenant's collections.
    #[track_caller]
    pub fn new_key(&self, tenant: &str) -> String {
        let request = self.admin(Method::POST, &format!("/tenants/{tenant}/keys")).json(&json!({}));
        request.expect(201).json()["key"].as_str().unwrap().into()
    }

    /// A provider's command, aimed at this node.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = scrollgate();
        command.args(arguments).args(["--url", &self.private_url()]);
        command.env("SCROLLGATE_ADMIN_TOKEN", ADMIN_TOKEN);
        command
    }

    /// The sum of the series that start with `series`, of which there must be one.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let metrics = self.private(Method::GET, "/metrics").expect(200);
        let lines = metrics.text().lines().filter(|line| line.starts_with(series));
        let values = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no metric {series}"))
    }
}

fn listeners(process: &mut Process) -> [String; 2] {
    let line = process.until("the listeners' addresses", |process| {
        Some(process.stderr().split_once("listening")?.1.split_once('\n')?.0.to_owned())
    });
    // Text and JSON spell them alike, but for the signs between.
    let words: Vec<_> = line.split([' ', '=', '"']).filter(|word| word.len() > 1).collect();
    ["public", "private"]
        .map(|name| format!("http://{}", words.windows(2).find(|pair| pair[0] == name).unwrap()[1]))
}
