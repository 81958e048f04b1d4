//! A Kafka broker of one's own, which may be killed.

use std::{
    fs,
    net::TcpListener,
    path::PathBuf,
    process::Command,
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

use nix::{sys::signal::kill, unistd::Pid};
use tempfile::TempDir;

use crate::{Signal, repository, wait_until};

pub struct Broker {
    pub(crate) directory: TempDir,
    pub(crate) port: u16,
    count: u16,
    proxies: Vec<u16>,
}

/// The first of eight. They are below the range that the system hands out, so they stay free.
pub fn free_ports() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| rand::random_range(0..BLOCKS).into());
    const BLOCKS: u16 = 1_024;
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let mut ports = std::iter::repeat_with(|| 20_000 + NEXT.fetch_add(1, Relaxed) % BLOCKS * 8);
    ports.find(|&first| (first..first + 8).all(is_free)).unwrap()
}

impl Broker {
    pub(crate) fn prepare() -> Self {
        Self {
            directory: TempDir::new().unwrap(),
            port: free_ports(),
            count: 1,
            proxies: Vec::new(),
        }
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

    /// The same, reached only through proxies. `proxy` gets each broker's port, and gives its own.
    pub fn behind(count: u16, settings: &str, proxy: impl Fn(u16) -> u16) -> Self {
        let mut brokers = Self::prepare();
        brokers.count = count;
        for broker in 0..count {
            let port = proxy(brokers.port + 2 * broker);
            let settings =
                format!("{settings}\nadvertised.listeners=PLAINTEXT://127.0.0.1:{port}\n");
            fs::create_dir(brokers.file(broker, "")).unwrap();
            fs::write(brokers.file(broker, "extra.properties"), settings).unwrap();
            brokers.proxies.push(port);
        }
        brokers.resume();
        brokers
    }

    fn file(&self, broker: u16, name: &str) -> PathBuf {
        self.directory.path().join(format!("broker-{broker}/{name}"))
    }

    /// A broker's process.
    pub fn id(&self, broker: u16) -> u32 {
        fs::read_to_string(self.file(broker, "pid")).unwrap().trim().parse().unwrap()
    }

    /// Since it last started.
    pub fn log(&self, broker: u16) -> String {
        fs::read_to_string(self.file(broker, "log")).unwrap()
    }

    pub fn address(&self) -> String {
        let ports = if self.proxies.is_empty() { &[self.port][..] } else { &self.proxies };
        ports.iter().map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(",")
    }

    pub fn signal(&self, broker: u16, signal: Signal) {
        kill(Pid::from_raw(self.id(broker).cast_signed()), signal).unwrap();
    }

    pub fn stop_one(&self, broker: u16, signal: Signal) {
        self.signal(broker, signal);
        let command_line = format!("/proc/{}/cmdline", self.id(broker));
        wait_until("a broker to end", || fs::read(&command_line).unwrap_or_default().is_empty());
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
        if !self.proxies.is_empty() {
            // They restart often, and a cold JVM's optimising compiler would take the whole machine.
            script.env("JDK_JAVA_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC");
        }
        let output = script.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.kill();
    }
}
