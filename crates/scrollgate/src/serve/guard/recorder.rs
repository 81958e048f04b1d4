//! Runs a request's handler, and records its event at the right moment.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use axum::{extract::Request, http::StatusCode, response::Response};
use governor::{DefaultDirectRateLimiter, Quota};
use moka::future::Cache;
use scrollgate_gateway::Relayed;
use scrollgate_log::format::Event;
use scrollgate_protocol::{Tenant, Timestamp};
use scrollgate_services::EventLog;
use scrollgate_web::{Caller, Code, EventSubject, Next, Problem, discard_body};
use tracing::Instrument;

use super::policy::Recording;

/// For this long after a read has been recorded, the same read by the same actor is not recorded again.
/// The console and the portal repeat their reads every few seconds.
const REPEATED_READ_WINDOW: Duration = Duration::from_mins(10);
/// How many changes a tenant can attempt in the portal at once. It regains one each minute.
const PORTAL_CHANGE_BURST: NonZeroU32 = NonZeroU32::new(200).unwrap();
const PORTAL_CHANGE_INTERVAL: Duration = Duration::from_mins(1);
/// The capacity of each cache. Losing an entry only allows more events.
const MAX_CACHE_ENTRIES: u64 = 100_000;

/// A request that has an event.
pub struct RecordedRequest {
    pub events: Arc<EventLog>,
    pub event: Event,
    pub recording: Recording,
    pub caller: Caller,
    pub is_ingest: bool,
}

/// An event's actor, action, tenant and target.
type ReadKey = (String, String, Option<Tenant>, Option<String>);

/// Limits how many events this node records.
pub struct Recorder {
    recent_reads: Cache<ReadKey, ()>,
    portal_changes: Cache<Tenant, Arc<DefaultDirectRateLimiter>>,
}

impl Recorder {
    pub fn new() -> Self {
        let time_to_refill = PORTAL_CHANGE_INTERVAL * PORTAL_CHANGE_BURST.get();
        Self {
            recent_reads: Cache::builder()
                .max_capacity(MAX_CACHE_ENTRIES)
                .time_to_live(REPEATED_READ_WINDOW)
                .build(),
            portal_changes: Cache::builder()
                .max_capacity(MAX_CACHE_ENTRIES)
                .time_to_idle(time_to_refill)
                .build(),
        }
    }

    /// Counts one change, and fails with 429 if the tenant has made too many. Every change is recorded,
    /// so this is what keeps one tenant from filling the events topic.
    pub async fn count_portal_change(&self, tenant: &Tenant) -> Result<(), Problem> {
        let new_limiter = async {
            let quota = Quota::with_period(PORTAL_CHANGE_INTERVAL).expect("the interval is not 0");
            Arc::new(DefaultDirectRateLimiter::direct(quota.allow_burst(PORTAL_CHANGE_BURST)))
        };
        self.portal_changes.get_with_by_ref(tenant, new_limiter).await.check().map_err(|_| {
            Code::RateLimited.because("you have made too many changes in the portal; wait a minute")
        })
    }

    /// Runs the handler. If the event cannot be stored, no data is sent, and nothing is changed
    /// unless [`EventLog::begin`] allows it.
    pub async fn run(
        &self,
        recorded: RecordedRequest,
        request: Request,
        next: Next,
    ) -> Result<Response, Problem> {
        match recorded.recording {
            Recording::Read => self.record_read(recorded, next.run(request).await).await,
            // A task of its own is not cancelled when the client disconnects, so the event always
            // gets the outcome.
            Recording::Change => {
                let task = tokio::spawn(run_change(recorded, request, next).in_current_span());
                task.await.map_err(|_| Problem::retry_later("the request failed unexpectedly"))?
            }
        }
    }

    async fn record_read(
        &self,
        RecordedRequest { events, event, caller, .. }: RecordedRequest,
        response: Response,
    ) -> Result<Response, Problem> {
        // The shard that holds the data records the read, so asking that shard directly hides nothing.
        if !response.status().is_success() || response.extensions().get::<Relayed>().is_some() {
            return Ok(response);
        }
        let Event { actor, action, tenant, target, .. } = event.clone();
        let record = events.record(Event { time: Timestamp::now(), ..event });
        let recorded =
            self.recent_reads.try_get_with((actor, action, tenant, target), record).await;
        recorded.map_err(|error| not_recorded(caller, &error))?;
        Ok(response)
    }
}

async fn run_change(
    RecordedRequest { events, event, caller, is_ingest, .. }: RecordedRequest,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let pending = match events.begin(event).await {
        Ok(pending) => pending,
        Err(error) => {
            discard_body(request).await;
            return Err(not_recorded(caller, &error));
        }
    };
    let mut response = next.run(request).await;
    // After a 5xx, the change may have been made. So may a part of a write that gets 409.
    let status = response.status();
    if status.is_client_error() && !(is_ingest && status == StatusCode::CONFLICT) {
        events.withdraw(pending).await;
        return Ok(response);
    }
    let subject = response.extensions_mut().remove::<EventSubject>();
    let add_subject = |event: &mut Event| {
        if let Some(EventSubject { tenant, target }) = subject {
            event.tenant = event.tenant.take().or(tenant);
            event.target = target.or(event.target.take());
        }
    };
    events.complete(pending, add_subject).await;
    Ok(response)
}

/// The cause can name topics and brokers, so a tenant does not get it.
fn not_recorded(caller: Caller, cause: &scrollgate_log::Error) -> Problem {
    tracing::warn!(error = %cause, "refusing a request, because its event could not be stored");
    let summary = "the request was not carried out, because it could not be recorded";
    match caller {
        Caller::Provider => Code::Unavailable.because(format_args!("{summary}: {cause}")),
        Caller::Tenant => Problem::retry_later(summary),
    }
}
