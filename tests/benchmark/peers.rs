//! The servers that scrollgate is compared with. Each ends with its handle.

use std::{
    fs::{self, Permissions},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
    process::Command,
};

use scrollgate_harness::{Process, Signal, free_ports, repository};
use tempfile::TempDir;

pub struct Peer {
    pub url: String,
    process: Process,
    pub directory: TempDir,
}

impl Peer {
    fn start(command: impl FnOnce(&TempDir, u16) -> Command) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_ports());
        let mut process = Process::start(&mut command(&directory, port));
        process.until("a peer", |_| TcpStream::connect(("127.0.0.1", port)).ok());
        Self { url: format!("http://127.0.0.1:{port}"), process, directory }
    }

    /// Serves the files in its directory.
    pub fn nginx() -> Self {
        Self::start(|directory, port| {
            let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
            let paths = paths.map(|it| format!("{it}_temp_path {it};")).concat();
            let config = format!(
                "daemon off; worker_processes auto; pid pid; error_log stderr; events {{}}
                 http {{ {paths} access_log off; sendfile off; keepalive_requests 100000000;
                         server {{ listen 127.0.0.1:{port} reuseport; root .; }} }}"
            );
            fs::write(directory.path().join("nginx.conf"), config).unwrap();
            // Started by root, the workers run as nobody.
            fs::set_permissions(directory, Permissions::from_mode(0o755)).unwrap();
            let mut nginx = Command::new("nginx");
            nginx.args(["-c", "nginx.conf", "-p"]).arg(directory.path());
            nginx
        })
    }

    pub fn durable_streams() -> Self {
        Self::start(|directory, port| {
            let mut server = Command::new("durable-streams-server");
            server.args(["--port", &port.to_string(), "--data-dir"]).arg(directory.path());
            server
        })
    }
}

impl Drop for Peer {
    /// SIGKILL would leave nginx's workers running.
    fn drop(&mut self) {
        self.process.signal(Signal::SIGTERM);
        self.process.wait();
    }
}

pub struct Postgres {
    pub url: String,
    directory: TempDir,
}

fn postgres(verb: &str, directory: &TempDir) -> Command {
    let mut script = Command::new(repository().join("tests/postgres"));
    script.arg(verb).arg(directory.path());
    script
}

impl Postgres {
    pub fn start() -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_ports().to_string());
        let settings = "-c fsync=on -c wal_level=replica -c max_connections=300 \
                        -c shared_buffers=2GB -c max_wal_size=8GB";
        let url = Process::run(postgres("start", &directory).args([&port, settings])).success();
        Self { url: url.trim().into(), directory }
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        Process::run(&mut postgres("stop", &self.directory));
    }
}
