//! A Kafka broker of one's own, which may be killed.

use std::{fs, net::TcpListener, process::Command};

use tempfile::TempDir;

use crate::repository;

pub struct Broker {
    pub(crate) directory: TempDir,
    pub(crate) port: u16,
    count: u16,
}

/// The first of two. They are below the range that the system hands out, so they stay free.
pub fn free_ports() -> u16 {
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let mut ports = std::iter::repeat_with(|| rand::random_range(20_000..30_000));
    ports.find(|&port| is_free(port) && is_free(port + 1)).unwrap()
}

impl Broker {
    pub(crate) fn prepare() -> Self {
        Self { directory: TempDir::new().unwrap(), port: free_ports(), count: 1 }
    }

    pub fn start() -> Self {
        Self::cluster(1)
    }

    /// So many brokers, which start and stop together.
    pub fn cluster(count: u16) -> Self {
        let mut brokers = Self::prepare();
        brokers.count = count;
        brokers.resume();
        brokers
    }

    /// The first broker's process.
    pub fn id(&self) -> u32 {
        fs::read_to_string(self.directory.path().join("broker-0/pid"))
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn kill(&self) {
        self.script("stop");
    }

    pub fn resume(&self) {
        self.script("start");
    }

    fn script(&self, verb: &str) {
        let mut script = Command::new(repository().join("deploy/kafka/cluster"));
        script
            .arg(verb)
            .arg(self.directory.path())
            .args([self.count, self.port].map(|it| it.to_string()));
        let output = script.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.kill();
    }
}
