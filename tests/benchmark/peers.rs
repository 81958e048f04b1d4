//! The servers that scrollgate is compared with. Each is stopped when its handle is dropped.

use std::{env, process::Command};

use scrollgate_harness::{ExternalServer, PostgresServer};

use crate::measure::print_comparison;

/// Starts nginx, which serves the files in the peer's directory.
pub fn nginx() -> ExternalServer {
    ExternalServer::nginx("sendfile off; keepalive_requests 100000000; root .;")
}

/// Starts a Durable Streams server with its default settings. Returns `None` if it is not installed.
pub fn durable_streams() -> Option<ExternalServer> {
    const PROGRAM: &str = "durable-streams-server";
    env::split_paths(&env::var_os("PATH")?).find(|directory| directory.join(PROGRAM).is_file())?;
    Some(ExternalServer::start(|directory, port| {
        let mut server = Command::new(PROGRAM);
        server.args(["--port", &port.to_string(), "--data-dir"]).arg(directory);
        server
    }))
}

/// Prints a result and its ratio to that of Durable Streams, which is NaN if it is not installed.
pub fn print_against_durable_streams(label: &str, value: f64, durable_streams: f64) {
    if durable_streams.is_nan() {
        println!("{label:<48}{value:>12.1}, not compared: Durable Streams is not installed");
    } else {
        print_comparison(label, value, "Durable Streams", durable_streams);
    }
}

/// Starts PostgreSQL. Writes are durable, as in production, and all 256 writers can connect at once.
pub fn postgres() -> PostgresServer {
    let settings = "-c fsync=on -c wal_level=replica -c max_connections=300 \
                    -c shared_buffers=2GB -c max_wal_size=8GB";
    PostgresServer::launch(String::new(), settings)
}
