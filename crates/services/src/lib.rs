//! What the gateway role and the ingest role share within one process.
//!
//! - [`Services`] bundles the process's log, its copy of the control topic, its view and its inbox.
//! - [`Inbox`] is the only interface for writing to the inbox topic. `/ingest`, the admin routes and
//!   the sources all use it, so the choice of lane and the limits of a batch are defined once.
//! - [`enforce_schema`] and [`SchemaWarner`] apply the collections' schemas to changes.
//! - [`BulkPacer`] slows bulk writes down while a gateway lags.
//! - [`EventLog`] records what operators and the portal's users do.
//! - [`TopicMonitor`] finds the mistakes that operators make with topics.
//!
//! The monitor, the retention of events and the measuring of lag have the crate's only tasks. The
//! invariant is that all of a tenant's changes and commands go to that tenant's lane, in the order in
//! which the caller gave them.

mod batch;
mod events;
mod inbox;
mod pacing;
mod schemas;
mod topics;

use std::{sync::Arc, time::Duration};

use scrollgate_control::Control;
use scrollgate_log::Log;
use scrollgate_view::View;

pub use batch::{BatchOptions, EncodedBatch, EncodedRecord, fits_in_batch};
pub use events::{
    EventLog, KEY_REVOKE_ACTION, PARTNER_KEY_REVOKE_ACTION, PendingEvent, UPGRADE_ACTION,
};
pub use inbox::Inbox;
pub use pacing::{BulkPacer, limit_writes_while_lagging};
pub use schemas::{SchemaWarner, SchemaWarnings, enforce_schema};
pub use topics::TopicMonitor;

/// The handles that both roles work with. A process has one of each, and clones share them.
#[derive(Clone)]
pub struct Services {
    pub log: Arc<dyn Log>,
    pub control: Arc<Control>,
    pub view: Arc<View>,
    pub inbox: Inbox,
    pub pacer: Arc<BulkPacer>,
    pub events: Arc<EventLog>,
    pub schema_warner: Arc<SchemaWarner>,
    /// How often to look for history and deletes that have expired.
    pub retention_interval: Duration,
}

impl Services {
    pub fn new(
        log: Arc<dyn Log>,
        control: Arc<Control>,
        view: Arc<View>,
        topics: Arc<TopicMonitor>,
        events: Arc<EventLog>,
        retention_interval: Duration,
    ) -> Self {
        let inbox = Inbox::new(Arc::clone(&log), Arc::clone(&control), Arc::clone(&view), topics);
        let schema_warner = Arc::new(SchemaWarner::new());
        let pacer = Arc::new(BulkPacer::new(Arc::clone(&control)));
        Self { log, control, view, inbox, pacer, events, schema_warner, retention_interval }
    }
}
