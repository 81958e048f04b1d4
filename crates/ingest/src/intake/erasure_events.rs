//! The events of a request that erases objects. Only the request's body shows that it does, so the
//! middleware that records all other events cannot record these.

use futures_util::future::try_join_all;
use scrollgate_log::{
    Result,
    format::{Event, QueuedChange},
};
use scrollgate_protocol::Feed;
use scrollgate_services::EventLog;
use scrollgate_web::Operator;

const ACTION: &str = "object.erase";
/// A request that erases in more feeds than this gets a single event, without a tenant.
const MAX_FEEDS: usize = 100;

/// Returns the feeds in which `changes` erase objects, up to one more than [`MAX_FEEDS`].
pub fn affected_feeds(changes: &[QueuedChange]) -> Vec<Feed> {
    let mut feeds = Vec::new();
    for QueuedChange { change, .. } in changes.iter().filter(|queued| queued.erase) {
        if feeds.len() <= MAX_FEEDS && !feeds.contains(&change.feed) {
            feeds.push(change.feed.clone());
        }
    }
    feeds
}

/// Records an event for each feed. It does not name the objects, because an id can be personal data.
pub async fn record(events: &EventLog, operator: &Operator, feeds: Vec<Feed>) -> Result<()> {
    let new_event = || Event::now(&operator.name, ACTION);
    if feeds.len() > MAX_FEEDS {
        return events.record(new_event()).await;
    }
    let record_feed = |Feed { tenant, collection }| {
        let target = Some(collection.to_string());
        events.record(Event { tenant: Some(tenant), target, ..new_event() })
    };
    try_join_all(feeds.into_iter().map(record_feed)).await.map(drop)
}
