//! Records events in the events topic, and as log lines.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use prometheus::{IntCounter, register_int_counter};
use scrollgate_control::Control;
use scrollgate_log::{
    Log, Offset, Result, Topic,
    format::{Correction, Event, EventRecord},
};
use scrollgate_runtime::TaskGroup;

use crate::TopicMonitor;

/// The action of the event that raises the format level.
pub const UPGRADE_ACTION: &str = "deployment.upgrade";
/// The actions of the events that revoke keys.
pub const KEY_REVOKE_ACTION: &str = "key.revoke";
pub const PARTNER_KEY_REVOKE_ACTION: &str = "partner_key.revoke";

/// How often the retention of events is applied to the log.
const RETENTION_INTERVAL: Duration = Duration::from_hours(1);

static RECORDED: LazyLock<IntCounter> = LazyLock::new(|| {
    register_int_counter!("scrollgate_events_total", "Events that this node has recorded.")
        .expect("the name is unique")
});

static FAILURES: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Records that could not be written to the events topic.";
    register_int_counter!("scrollgate_event_failures_total", help).expect("the name is unique")
});

/// The only writer of the events topic in a running node.
pub struct EventLog {
    log: Arc<dyn Log>,
    control: Arc<Control>,
    topics: Arc<TopicMonitor>,
}

/// An event whose action is about to be attempted. If this is dropped, the event stays as it is.
pub struct PendingEvent {
    event: Event,
    /// `None` if the event could not be stored, and its action may go ahead without it.
    offset: Option<Offset>,
}

impl EventLog {
    pub fn new(log: &Arc<dyn Log>, control: &Arc<Control>, topics: &Arc<TopicMonitor>) -> Self {
        LazyLock::force(&RECORDED);
        LazyLock::force(&FAILURES);
        Self { log: Arc::clone(log), control: Arc::clone(control), topics: Arc::clone(topics) }
    }

    /// Applies the retention of events to the log now, and then every hour. See
    /// [`Log::retain_events`].
    pub async fn start_retention(&self, retention: Option<Duration>, tasks: &TaskGroup) {
        let log = Arc::clone(&self.log);
        apply_retention(&*log, retention).await;
        tasks.spawn("event retention", async move {
            loop {
                tokio::time::sleep(RETENTION_INTERVAL).await;
                apply_retention(&*log, retention).await;
            }
        });
    }

    /// Fails with the fault and its fix if the events topic does not exist.
    pub fn check_topic(&self) -> Result<()> {
        self.topics.check_exists(&Topic::Events)
    }

    /// Stores an event. After an error, the caller must not carry out the action.
    pub async fn record(&self, event: Event) -> Result<()> {
        write_line(&self.begin(event).await?.event);
        Ok(())
    }

    /// Stores the event of a change that is about to be attempted, so that no crash can leave the
    /// change without an event. Follow it with [`Self::complete`] or [`Self::withdraw`].
    pub async fn begin(&self, event: Event) -> Result<PendingEvent> {
        // A deployment of the first release may lack the permission to create the topic. It must keep
        // working, but cannot be upgraded until the topic exists.
        let is_topic_optional = self.control.level() < 2 && event.action != UPGRADE_ACTION;
        // A fault of the events topic must not keep a leaked key working.
        let is_revocation =
            [KEY_REVOKE_ACTION, PARTNER_KEY_REVOKE_ACTION].contains(&&*event.action);
        let stored = match self.check_topic().inspect_err(|_| FAILURES.inc()) {
            Ok(()) => self.append(event.clone().into()).await.map(Some),
            Err(_) if is_topic_optional => Ok(None),
            Err(fault) => Err(fault),
        };
        let offset = match stored {
            Err(error) if is_revocation => {
                tracing::warn!(%error, "a revocation's event could not be stored, and is only logged");
                None
            }
            stored => stored?,
        };
        Ok(PendingEvent { event, offset })
    }

    /// Keeps the event, and lets `amend` add its tenant or its target.
    pub async fn complete(&self, pending: PendingEvent, amend: impl FnOnce(&mut Event)) {
        let mut event = pending.event.clone();
        amend(&mut event);
        write_line(&event);
        if event != pending.event {
            self.correct(event, pending.offset.map(Correction::Replaces)).await;
        }
    }

    /// Removes the event, because nothing was changed.
    pub async fn withdraw(&self, PendingEvent { event, offset }: PendingEvent) {
        self.correct(event, offset.map(Correction::Withdraws)).await;
    }

    /// A failure only leaves the event as it was first stored, so it does not fail the request.
    async fn correct(&self, event: Event, correction: Option<Correction>) {
        if correction.is_some()
            && let Err(error) = self.append(EventRecord { event, correction }).await
        {
            tracing::warn!(%error, "could not add a request's outcome to its event");
        }
    }

    async fn append(&self, record: EventRecord) -> Result<Offset> {
        let offset = self.log.append(&Topic::Events.partition(0), record.to_record()).await;
        offset.inspect_err(|_| FAILURES.inc())
    }
}

async fn apply_retention(log: &dyn Log, retention: Option<Duration>) {
    if let Err(error) = log.retain_events(retention).await {
        tracing::warn!(%error, "could not apply the retention of events");
    }
}

fn write_line(Event { time, actor, action, tenant, target }: &Event) {
    RECORDED.inc();
    let (tenant, target) = (tenant.as_deref(), target.as_deref());
    tracing::info!(target: "scrollgate::events", %time, actor, action, tenant, target, "event");
}
