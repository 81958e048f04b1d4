//! The servers that scrollgate is compared with. Each ends with its handle.

use std::process::Command;

use scrollgate_harness::{Peer, Process, free_ports, repository};
use tempfile::TempDir;

/// Serves the files in its directory.
pub fn nginx() -> Peer {
    Peer::nginx("sendfile off; keepalive_requests 100000000; root .;")
}

pub fn durable_streams() -> Peer {
    Peer::start(|directory, port| {
        let mut server = Command::new("durable-streams-server");
        server.args(["--port", &port.to_string(), "--data-dir"]).arg(directory);
        server
    })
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
