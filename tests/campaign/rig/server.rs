//! Processes that are started again when they end, as an orchestrator would do.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use parking_lot::Mutex;
use reqwest::{Method, blocking::RequestBuilder};
use scrollgate_harness::{
    ADMIN_TOKEN, Call, Ended, Process, Signal, client, free_ports, serve, wait_until,
};

use super::disk::Disk;

pub struct Supervised {
    pub name: String,
    command: Mutex<Command>,
    process: Mutex<Option<Process>>,
    /// Set while a fault gives it reason to log errors, and to end.
    may_fail: AtomicBool,
    /// How often it has ended by itself.
    pub revivals: AtomicUsize,
    incidents: Mutex<Vec<String>>,
}

impl Supervised {
    pub fn start(name: &str, mut command: Command) -> Self {
        Self {
            name: name.into(),
            process: Some(Process::start(&mut command)).into(),
            command: command.into(),
            may_fail: false.into(),
            revivals: 0.into(),
            incidents: Mutex::default(),
        }
    }

    pub fn signal(&self, signal: Signal) {
        self.process.lock().as_ref().unwrap().signal(signal);
    }

    pub fn stop(&self, signal: Signal) {
        let mut process = self.process.lock().take().unwrap();
        process.signal(signal);
        self.inspect(&process.wait(), signal == Signal::SIGTERM);
    }

    pub fn resume(&self) {
        *self.process.lock() = Some(Process::start(&mut self.command.lock()));
    }

    pub fn revive(&self) {
        let mut process = self.process.lock();
        if let Some(ended) = process.as_mut().and_then(Process::try_wait) {
            self.inspect(&ended, true);
            self.revivals.fetch_add(1, SeqCst);
            *process = Some(Process::start(&mut self.command.lock()));
        }
    }

    /// From now on it may log errors, and end.
    pub fn excuse(&self) {
        self.listen_for_alarms(
            &self.process.lock().as_ref().map(Process::stderr).unwrap_or_default(),
        );
        self.may_fail.store(true, SeqCst);
    }

    pub fn expect_health(&self) {
        self.may_fail.store(false, SeqCst);
    }

    fn listen_for_alarms(&self, log: &str) {
        let may_fail = self.may_fail.load(SeqCst);
        let alarm =
            log.lines().find(|it| it.contains("panicked") || !may_fail && it.contains("ERROR"));
        self.incidents.lock().extend(alarm.map(|it| format!("alarms: {} logged {it}", self.name)));
    }

    fn inspect(&self, Ended { code, stderr, .. }: &Ended, ended_itself: bool) {
        self.listen_for_alarms(stderr);
        if ended_itself && *code != Some(0) && !self.may_fail.load(SeqCst) {
            let last = stderr.lines().last().unwrap_or_default();
            self.incidents
                .lock()
                .push(format!("crashes: {} ended with {code:?} after {last}", self.name));
        }
        super::keep_log(&self.name, stderr);
    }

    pub fn finish(&self) -> Vec<String> {
        self.stop(Signal::SIGKILL);
        std::mem::take(&mut self.incidents.lock())
    }
}

/// One `scrollgate serve`, which keeps its ports.
pub struct Server {
    pub process: Supervised,
    pub disk: Disk,
    /// That of the public listener. The private one has the next.
    port: u16,
    /// A load balancer would send it nothing, because it is being replaced.
    pub is_rolling: AtomicBool,
}

impl Server {
    pub fn start(name: &str, port: u16, adjust: impl FnOnce(&mut Command)) -> Self {
        let (disk, mut serve) = (Disk::new(), serve());
        serve.envs([
            ("SCROLLGATE_LISTEN", &*format!("127.0.0.1:{port}")),
            ("SCROLLGATE_PRIVATE_LISTEN", &format!("127.0.0.1:{}", port + 1)),
            ("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"),
            ("SCROLLGATE_RETENTION_INTERVAL", "2s"),
        ]);
        adjust(&mut serve);
        let process = Supervised::start(name, disk.around(&serve));
        Self { process, disk, port, is_rolling: false.into() }
    }

    pub fn alone() -> Self {
        Self::start("node", free_ports(), |_| {})
    }

    pub fn public_url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn private(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("http://127.0.0.1:{}{path}", self.port + 1);
        client().request(method, url).bearer_auth(ADMIN_TOKEN)
    }

    pub fn probe(&self, path: &str) -> Option<String> {
        let reply =
            self.private(Method::GET, path).timeout(Duration::from_secs(2)).try_reply().ok()?;
        (reply.status == 200).then(|| reply.text().into())
    }

    pub fn is_ready(&self) -> bool {
        self.probe("/readyz").is_some()
    }

    pub fn wait_until_ready(&self) {
        wait_until(&self.process.name, || self.is_ready());
    }

    pub fn metric(&self, series: &str) -> Option<usize> {
        self.probe("/metrics")?
            .lines()
            .find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
    }

    pub fn writes_lanes(&self, count: usize) -> bool {
        self.metric("scrollgate_writer_lanes") == Some(count)
    }
}
