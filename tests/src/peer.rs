//! Another project's HTTP server, which ends with its handle.

use std::{
    fs::{self, Permissions},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use tempfile::TempDir;

use crate::{Process, Signal, free_ports};

pub struct Peer {
    pub url: String,
    process: Process,
    pub directory: TempDir,
}

impl Peer {
    /// `command` gets a directory and a port.
    pub fn start(command: impl FnOnce(&Path, u16) -> Command) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_ports());
        let mut process = Process::start(&mut command(directory.path(), port));
        process.until("a peer", |_| TcpStream::connect(("127.0.0.1", port)).ok());
        Self { url: format!("http://127.0.0.1:{port}"), process, directory }
    }

    /// `server` holds its one server's directives. Paths are within the peer's directory.
    pub fn nginx(server: &str) -> Self {
        Self::start(|directory, port| {
            let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
            let paths = paths.map(|it| format!("{it}_temp_path {it};")).concat();
            let config = format!(
                "daemon off; worker_processes auto; pid pid; error_log stderr; events {{}}
                 http {{ {paths} access_log off; server {{ listen 127.0.0.1:{port} reuseport; {server} }} }}"
            );
            fs::write(directory.join("nginx.conf"), config).unwrap();
            // Started by root, the workers run as nobody.
            fs::set_permissions(directory, Permissions::from_mode(0o755)).unwrap();
            let mut nginx = Command::new("nginx");
            nginx.args(["-c", "nginx.conf", "-p"]).arg(directory);
            nginx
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
