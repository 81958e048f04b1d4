//! [`Relay`], which sends a feed's changes to a webhook handler.
//!
//! A relay has two threads, which share a SQLite file:
//!
//! - The *reader* is a [`Mirror`]. In the transaction that applies a line, `enqueue` also adds an event
//!   to a queue. The event may be sent once a checkpoint after it has been verified.
//! - The `dispatcher` takes events from the `queue`, and sends each as a `webhook` until it is accepted.
//!
//! The file also has the object that the handler last accepted for each id. An event's type and its
//! `previous` are derived from that object when the event is sent. Only one event of an id is in flight
//! at a time, so every attempt has the same body. `state` has the file's format.

mod dispatcher;
mod enqueue;
mod queue;
mod state;
mod webhook;

use std::{path::PathBuf, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use scrollgate_client::{Error, Feed};
use tokio::{
    sync::{Notify, watch},
    task::spawn_blocking,
    time::timeout,
};

use self::{
    dispatcher::{Dispatcher, Phase},
    queue::Queue,
    state::StateFile,
};
pub use self::{enqueue::QueueWriter, webhook::Handler};
use crate::{
    CursorStatus, DatabaseTarget, Mirror, Reports, Tallies,
    compare::Report,
    database::OpenMode,
    next_line,
    tables::{Slot, Tables},
    validate_cursor,
};

/// How long a relay that is stopping waits for the responses to its requests in flight.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(8);

/// The settings of a relay.
pub struct Relay {
    pub feed: Feed,
    /// A hash of the feed's URL, the key and the tenant. While it stays the same, the state file is
    /// known to belong to this feed without asking the gateway.
    pub fingerprint: String,
    pub handler: Handler,
    pub state_path: PathBuf,
    /// The maximum number of events in flight.
    pub concurrency: usize,
    /// The size of the queue at which reading pauses.
    pub max_queue_bytes: u64,
    /// Whether a new state file takes the objects that already exist without sending them.
    pub skip_existing: bool,
    /// The `webhook-id`s of queued events that are to be dropped.
    pub skipped_events: Vec<String>,
    /// Whether to start by reading the whole feed again.
    pub rebuild: bool,
    pub reports: Reports,
}

/// The two halves of a relay whose state file has been opened.
struct Parts {
    mirror: Mirror,
    starts_with_rebuild: bool,
    dispatcher: Dispatcher,
}

impl Relay {
    /// Runs until `shutdown` completes, or until an error. Calls `on_verified` at the first checkpoint,
    /// and after each rebuild.
    pub async fn run(
        self,
        shutdown: impl Future<Output = ()>,
        on_verified: impl Fn(&Tallies, Option<Report>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let mut shutdown = pin!(shutdown);
        let (phase, phases) = watch::channel(Phase::Running);
        let Parts { mut mirror, starts_with_rebuild, dispatcher } = tokio::select! {
            parts = spawn_blocking(move || self.open(phases)) => parts??,
            () = &mut shutdown => return Ok(()),
        };
        let mut sending = spawn_blocking(move || dispatcher.run());
        let reading = spawn_blocking(move || {
            let result = mirror.run(starts_with_rebuild, true, on_verified);
            (result, mirror)
        });
        // The mirror holds the state file's lock, so it is kept until the dispatcher has stopped.
        let (result, _mirror) = tokio::select! {
            result = &mut sending => return result?,
            ended = reading => ended.map(|(result, mirror)| (result, Some(mirror)))?,
            () = &mut shutdown => (Ok(()), None),
        };
        // If the key was revoked or the collection removed, the queued events are still correct.
        if let Err(error) = &result
            && error.is::<Error>()
        {
            tracing::warn!("the feed cannot be read; sending the queued events before exiting");
            phase.send_replace(Phase::Draining);
            tokio::select! {
                drained = &mut sending => return drained?.and(result),
                () = &mut shutdown => {}
            }
        }
        phase.send_replace(Phase::Stopping);
        match timeout(SHUTDOWN_TIMEOUT, sending).await {
            Ok(stopped) => result.and(stopped?),
            Err(_) => {
                tracing::warn!("stopping without a response; the next run repeats the request");
                result
            }
        }
    }

    /// Locks the state file, and creates it or checks that it belongs to the feed.
    fn open(self, phases: watch::Receiver<Phase>) -> Result<Parts> {
        let Self { feed, fingerprint, state_path, .. } = &self;
        let in_file = || format!("cannot use the state file {}", state_path.display());
        let mut file = StateFile::open(state_path, feed.collection()).with_context(in_file)?;
        let wake = Arc::new(Notify::new());
        let target = DatabaseTarget::Sqlite(state_path.clone());
        let mut tables = Tables::open(&target, feed.collection(), OpenMode::RelayState)?;
        tables.queue = Some(QueueWriter {
            wake: Arc::clone(&wake),
            max_bytes: self.max_queue_bytes,
            fingerprint: fingerprint.clone(),
            is_rebuild_requested: self.rebuild,
        });
        tables.reports = Some(self.reports.clone());
        tables.claim().with_context(in_file)?;

        let stored = file.summary()?;
        // A bootstrap into a new table would send every object again. A rebuild sends only differences.
        let has_lost_copy = stored.is_some() && tables.cursor(Slot::Live)?.is_none();
        let stored = match stored {
            Some(stored) => stored,
            None => {
                let end = next_line(&mut feed.catch_up("now"))?.context("the feed is empty")?;
                file.create(&end.cursor, fingerprint, self.skip_existing)?
            }
        };
        // Check before anything is sent, so that no handler gets another tenant's events.
        if stored.fingerprint != *fingerprint {
            let cursor = tables.cursor(Slot::Live)?.filter(|cursor| !cursor.is_empty());
            let status = validate_cursor(feed, &cursor.unwrap_or(stored.first_cursor));
            if status.with_context(in_file)? == CursorStatus::Valid {
                tables.save_fingerprint()?;
            }
        }

        let mut queue = Queue::new(file.into_connection());
        for webhook_id in &self.skipped_events {
            queue.skip(webhook_id)?;
        }
        Ok(Parts {
            mirror: Mirror::of_tables(self.feed, tables),
            starts_with_rebuild: self.rebuild || stored.is_rebuilding || has_lost_copy,
            dispatcher: Dispatcher {
                queue,
                handler: Arc::new(self.handler),
                concurrency: self.concurrency,
                wake,
                phases,
            },
        })
    }
}
