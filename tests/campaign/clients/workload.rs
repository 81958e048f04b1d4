//! The writer and reader threads that each tenant runs while the faults are injected.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread::{Scope, sleep},
    time::Duration,
};

use parking_lot::RwLock;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use scrollgate_harness::Mock;

use super::{
    ACCOUNT_POLLER, ACCOUNT_STREAM, CHURN_STREAM, HINTED_READER, PAGER, Tenant,
    failover::FailoverClient, reader::Reader, writer::Writer,
};
use crate::{deployment::Deployment, history::ACCOUNT};

/// The client threads run for as long as their flag is set. Readers have a separate flag so that
/// they can be stopped first: a reader of a stream checks its flag only when a line arrives.
#[derive(Default)]
pub struct RunFlags {
    pub reading: AtomicBool,
    pub writing: AtomicBool,
    /// Each request holds this lock for reading, so holding it for writing pauses all writers.
    pub write_gate: RwLock<()>,
    pub acknowledged_changes: AtomicUsize,
    /// The busy writers hardly pause until this many changes have been acknowledged.
    pub quota: AtomicUsize,
}

impl RunFlags {
    pub fn has_met_quota(&self) -> bool {
        self.acknowledged_changes.load(SeqCst) >= self.quota.load(SeqCst)
    }
}

/// Starts the client threads of one tenant in `scope`.
#[derive(Clone, Copy)]
pub struct Workload<'scope, 'env> {
    pub tenant: &'scope Tenant,
    pub deployment: &'scope Deployment,
    pub flags: &'scope RunFlags,
    pub scope: &'scope Scope<'scope, 'env>,
}

impl<'scope> Workload<'scope, '_> {
    /// Spawns the threads and returns. `seed` initialises the writers' random number generators.
    pub fn start(self, seed: u64) {
        match &self.tenant.hint_endpoint {
            Some(endpoint) => self.start_quiet(endpoint, seed),
            None => self.start_busy(seed),
        }
    }

    /// Spawns a reader that reads only after a hint, and a writer that waits for that reader.
    fn start_quiet(self, hint_endpoint: &'scope Mock, seed: u64) {
        let mut hints_handled = 0;
        self.spawn_reader(HINTED_READER, ACCOUNT, None, move |reader| {
            let hints_received = hint_endpoint.count();
            if hints_handled < hints_received {
                hints_handled = hints_received;
                self.read_to_checkpoint(reader);
            }
            sleep_less_than_millis(20);
        });
        self.scope.spawn(move || {
            let mut writer = self.writer(None, seed);
            while self.is_writing() {
                if let Some(request) = writer.write() {
                    while self.tenant.reader_behind(request).is_some() && self.is_writing() {
                        sleep_less_than_millis(400);
                    }
                }
            }
        });
    }

    /// Spawns two writers, and a reader for each way to read.
    fn start_busy(self, seed: u64) {
        self.spawn_reader(PAGER, "ledger", None, |reader| {
            // The pager waits only once it has caught up.
            if reader.read_page() {
                sleep_less_than_millis(200);
            }
        });
        self.spawn_reader(ACCOUNT_POLLER, ACCOUNT, None, Reader::long_poll);

        // Each gateway is preferred by one stream, and each worker by one writer.
        let streams = [(CHURN_STREAM, "churn"), (ACCOUNT_STREAM, ACCOUNT)];
        for (server, (name, feed)) in streams.into_iter().enumerate() {
            self.spawn_reader(name, feed, Some(server), move |reader| {
                // Reconnect after 2,000 lines on average, to test resuming from any line.
                reader.read_stream(|| self.is_reading() && rand::random_bool(0.9995));
            });
            self.scope.spawn(move || {
                let mut writer = self.writer(Some(server), seed + server as u64);
                while self.is_writing() {
                    // A failed request is retried without this delay.
                    if writer.write().is_some() {
                        let limit = if self.flags.has_met_quota() { 400 } else { 20 };
                        sleep(Duration::from_millis(writer.random.random_range(0..limit)));
                    }
                }
            });
        }

        // Every few seconds, a new reader bootstraps one of the feeds that are being compacted.
        self.scope.spawn(move || {
            for feed in ["churn", ACCOUNT].into_iter().cycle().take_while(|_| self.is_reading()) {
                let mut reader = self.reader("bootstrap reader", feed, None);
                self.read_to_checkpoint(&mut reader);
                reader.finish();
                sleep_less_than_millis(5_000);
            }
        });
    }

    /// Spawns a long-lived reader, which calls `read` repeatedly until the readers are stopped.
    fn spawn_reader(
        self,
        name: &'static str,
        feed: &'static str,
        preferred_gateway: Option<usize>,
        mut read: impl FnMut(&mut Reader<'scope>) + Send + 'scope,
    ) {
        self.scope.spawn(move || {
            let mut reader = self.reader(name, feed, preferred_gateway);
            while self.is_reading() {
                read(&mut reader);
            }
            reader.finish();
        });
    }

    /// Reads pages until one ends with a checkpoint, or until the readers are stopped.
    fn read_to_checkpoint(self, reader: &mut Reader) {
        while !reader.read_page() && self.is_reading() {}
    }

    fn reader(
        self,
        name: &'static str,
        feed: &'static str,
        preferred_gateway: Option<usize>,
    ) -> Reader<'scope> {
        let client = FailoverClient::new(&self.deployment.gateways, preferred_gateway);
        Reader::new(self.tenant, client, name, feed)
    }

    fn writer(self, preferred_worker: Option<usize>, seed: u64) -> Writer<'scope> {
        Writer {
            tenant: self.tenant,
            flags: self.flags,
            client: FailoverClient::new(&self.deployment.workers, preferred_worker),
            random: StdRng::seed_from_u64(seed),
            changes_to_retry: None,
        }
    }

    fn is_reading(self) -> bool {
        self.flags.reading.load(SeqCst)
    }

    fn is_writing(self) -> bool {
        self.flags.writing.load(SeqCst)
    }
}

/// Sleeps for a random number of milliseconds below `limit`.
fn sleep_less_than_millis(limit: u64) {
    sleep(Duration::from_millis(rand::random_range(0..limit)));
}
