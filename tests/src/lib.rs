//! Runs the `scrollgate` binary as processes on loopback, and drives them as users would.
//!
//! Anything unexpected panics, because every caller is a test or a benchmark.

mod broker;
mod browser;
mod database;
mod http;
mod kafka;
mod kubernetes;
mod mock;
mod node;
mod peer;
mod process;
mod proxy;
mod replica;
mod secured;

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

pub use broker::{Broker, free_ports};
pub use browser::Browser;
pub use database::Database;
pub use http::{Call, Lines, Reply, client};
pub use kafka::{Kafka, RawRecord};
pub use kubernetes::Kubernetes;
pub use mock::{Answer, Mock, Received};
pub use nix::sys::signal::Signal;
pub use node::{ADMIN_TOKEN, INGEST_TOKEN, Node, serve};
pub use peer::Peer;
pub use process::{Ended, Process, heap, peak_heap, scrollgate};
pub use proxy::{Proxy, Trouble};
pub use replica::{Replica, checksum, digest};
pub use secured::{PASSWORD, SecuredBroker};

/// Long enough for a loaded machine. No test relies on anything being quicker.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// Waits until `look` finds something.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(5), PATIENCE / 500));
    }
}

/// Waits until `holds` does.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

#[track_caller]
pub fn assert_mentions(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is not in {text:?}");
}
