//! One scrollgate node of the deployment, with its process, its disk and its ports.

use std::{process::Command, sync::atomic::AtomicBool, time::Duration};

use parking_lot::Mutex;
use reqwest::{Method, blocking::RequestBuilder};
use scrollgate_harness::{ADMIN_TOKEN, Call, Release, Signal, client, serve, wait_until};

use super::{disk::Disk, host::Host, process::SupervisedProcess};

/// One `scrollgate serve` process. It keeps the same ports and the same disk across restarts.
pub struct Server {
    pub process: SupervisedProcess,
    pub disk: Disk,
    pub host: Host,
    /// The command before it is wrapped for the disk.
    serve: Mutex<Command>,
    /// The port of the public listener. The private listener uses the next port.
    port: u16,
    /// Set during a rolling restart, from the server's exit until it is ready again. Clients avoid
    /// the server meanwhile, as a load balancer would.
    pub is_out_of_rotation: AtomicBool,
}

impl Server {
    /// Starts a server on a new disk. `configure` adds flags to the `serve` command.
    pub fn start(name: &str, port: u16, configure: impl FnOnce(&mut Command)) -> Self {
        let host = Host::new();
        let disk = Disk::new(&host.boot_id_file());
        let mut serve = serve();
        serve.envs([
            ("SCROLLGATE_LISTEN", &*format!("127.0.0.1:{port}")),
            ("SCROLLGATE_PRIVATE_LISTEN", &format!("127.0.0.1:{}", port + 1)),
            ("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"),
            ("SCROLLGATE_RETENTION_INTERVAL", "2s"),
        ]);
        serve.envs(crate::planted_bugs::variable());
        host.configure(&mut serve);
        configure(&mut serve);
        let process = SupervisedProcess::start(name, disk.wrap_command(&serve));
        Self {
            process,
            disk,
            host,
            serve: Mutex::new(serve),
            port,
            is_out_of_rotation: false.into(),
        }
    }

    /// Makes the server's later starts use this release.
    pub fn select(&self, release: Release) {
        let mut serve = self.serve.lock();
        self.process.set_command(self.disk.wrap_command(release.select(&mut serve)));
    }

    /// Kills the server, deletes its view and starts it again, so that it rebuilds the view from
    /// the log. Does not wait for it to be ready.
    pub fn restart_without_view(&self) {
        self.process.stop(Signal::SIGKILL);
        self.disk.delete_view();
        self.process.start_again();
    }

    pub fn public_url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    /// Returns a request to the private listener, with the admin token.
    pub fn private_request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("http://127.0.0.1:{}{path}", self.port + 1);
        client().request(method, url).bearer_auth(ADMIN_TOKEN)
    }

    /// Fetches `path` from the private listener. Returns `None` unless the server responds with 200
    /// within 2 s, because it may be down or frozen.
    pub fn try_get(&self, path: &str) -> Option<String> {
        let request = self.private_request(Method::GET, path).timeout(Duration::from_secs(2));
        let reply = request.try_reply().ok()?;
        (reply.status == 200).then(|| reply.text().into())
    }

    pub fn is_ready(&self) -> bool {
        self.try_get("/readyz").is_some()
    }

    pub fn wait_until_ready(&self) {
        wait_until(&self.process.name, || self.is_ready());
    }

    /// Returns the value of one series, which is given with its labels. Returns `None` if the
    /// server does not respond or does not have the series.
    pub fn metric(&self, series: &str) -> Option<usize> {
        self.try_get("/metrics")?
            .lines()
            .find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
    }

    /// Returns whether this server runs the writers of exactly `count` lanes.
    pub fn owns_lanes(&self, count: usize) -> bool {
        self.metric("scrollgate_writer_lanes") == Some(count)
    }
}
