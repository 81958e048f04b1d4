//! A client that reads a scrollgate feed as a typed async stream.
//!
//! Create a [`Feed`] from a URL and a key. [`Feed::follow`] streams changes as they are committed,
//! and [`Feed::catch_up`] reads up to the feed's current end. Both return [`Lines`], a stream of
//! [`Line`]s. [`Feed::digests`] and [`Feed::objects`] help to find where a copy differs from its
//! feed. To start at a time instead of a cursor, use [`Feed::follow_since`] or
//! [`Feed::catch_up_since`].
//!
//! A program that keeps a copy can tell the provider whether it is correct, with [`Feed::reporter`].
//!
//! With a partner key, [`Feed::tenants`] lists the tenants, and [`Feed::for_tenant`] chooses one.
//!
//! The crate needs a tokio runtime. Only a [`Reporter`] has a background task, so a stream sends
//! requests only while it is polled.
//!
//! # Example
//!
//! This follows a feed, and verifies the count and checksum at every checkpoint.
//!
//! ```no_run
//! use std::collections::HashMap;
//!
//! use scrollgate_client::{Digest, Error, Event, Feed, Report, Tally};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let feed = Feed::new("https://feeds.example.com/feed/customers", "sgk_…")?;
//! let (mut digests, mut tally) = (HashMap::new(), Tally::default());
//! let reporter = feed.reporter();
//! let mut lines = feed.follow("");
//! while let Some(line) = lines.next().await {
//!     let line = match line {
//!         Err(Error::Expired(_)) => return Err("start again, with an empty copy".into()),
//!         line => line?,
//!     };
//!     match line.event {
//!         Event::Upsert { change, object } => {
//!             let digest = Digest::of_text(&change.object_id, object.get())?;
//!             tally.replace(digests.insert(change.object_id, digest), Some(digest));
//!         }
//!         Event::Delete { change } => tally.replace(digests.remove(&change.object_id), None),
//!         Event::Checkpoint(expected) => {
//!             reporter.record(Report::of_feed(&line.cursor, tally, expected));
//!             if tally != expected {
//!                 reporter.close().await;
//!                 return Err("the copy is wrong".into());
//!             }
//!         }
//!         _ => {}
//!     }
//!     // Save `line.cursor` together with the change, and pass it to `follow` next time.
//! }
//! # Ok(())
//! # }
//! ```
//!
//! # Retries
//!
//! The client retries after a connection error, a timeout, and the statuses 408, 429 and 5xx. A
//! stream resumes from the cursor of the last line that it returned, so reconnecting never skips or
//! repeats a change.
//!
//! The delay between attempts grows exponentially, with jitter, from about 100 ms to at most 15 s.
//! If the server's `Retry-After` is longer, the client waits for that instead, whether it is a
//! number of seconds or a date. Each retry is logged as a `tracing` warning. [`Feed::retry_for`]
//! limits how long the client keeps trying.

#![warn(missing_docs)]

mod backoff;
mod compare;
mod error;
mod line;
mod reader;
mod report;
mod response;
mod schema;
mod tenants;

use std::{sync::Arc, time::Duration};

use reqwest::{
    Client, RequestBuilder,
    header::{AUTHORIZATION, HeaderValue},
    redirect,
};
use scrollgate_protocol::tenant_header;
use tokio::sync::Semaphore;
use url::Url;

use reader::{Mode, Position};

pub use compare::{Bucket, Digests};
pub use error::{Error, Problem};
pub use line::{Change, Event, Line};
pub use reader::Lines;
pub use report::{Report, Reporter};
pub use response::parse_retry_after;
pub use scrollgate_protocol::{Digest, Tally};
pub use tenants::TenantCursor;

/// A client for one feed or account: its URL, its key and the retry settings.
#[derive(Debug, Clone)]
pub struct Feed {
    http: Client,
    url: Url,
    authorization: HeaderValue,
    /// The tenant that a partner key reads.
    tenant: Option<String>,
    retry_for: Duration,
    idle_timeout: Duration,
    /// Limits the reports in flight, so that a partner's many tenants need few connections.
    report_permits: Arc<Semaphore>,
}

impl Feed {
    /// Creates a client without sending a request.
    ///
    /// `url` ends in `/feed/{collection}`, or in `/feed/_all` for the whole account. A `cursor`
    /// parameter in the URL is ignored, `since` is refused, and other parameters are kept.
    pub fn new(url: &str, key: &str) -> Result<Self, Error> {
        let is_http = |url: &Url| ["http", "https"].contains(&url.scheme());
        let url = Url::parse(url).ok().filter(is_http);
        let mut url =
            url.ok_or(Error::Invalid("the feed's URL must start with https:// or http://"))?;
        let query: Vec<_> =
            url.query_pairs().into_owned().filter(|(name, _)| name != "cursor").collect();
        if query.iter().any(|(name, _)| name == "since") {
            return Err(Error::Invalid(
                "remove `since` from the feed's URL; a copy can be verified only if it is read from \
                 the beginning",
            ));
        }
        url.query_pairs_mut().clear().extend_pairs(query);
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty();

        let authorization = HeaderValue::try_from(format!("Bearer {}", key.trim()));
        let mut authorization =
            authorization.or(Err(Error::Invalid("the key is not plain text")))?;
        authorization.set_sensitive(true);

        let mut builder = Client::builder().redirect(redirect::Policy::none());
        let is_local = matches!(url.host_str(), Some("127.0.0.1" | "localhost" | "[::1]"));
        if is_local {
            // A proxy from the environment might not be able to reach this machine's loopback
            // address.
            builder = builder.no_proxy();
        }
        let http = builder.build().map_err(|error| Error::unreachable(&error))?;
        let idle_timeout = 3 * scrollgate_protocol::limits::HEARTBEAT;
        Ok(Self {
            http,
            url,
            authorization,
            tenant: None,
            retry_for: Duration::MAX,
            idle_timeout,
            report_permits: Arc::new(Semaphore::new(report::MAX_CONCURRENT_REPORTS)),
        })
    }

    /// Limits how long temporary failures are retried. The client returns the error as soon as its
    /// next wait would end more than `retry_for` after the first of the consecutive failures. By
    /// default there is no limit.
    #[must_use]
    pub fn retry_for(self, retry_for: Duration) -> Self {
        Self { retry_for, ..self }
    }

    /// Sets how long the client waits for data before it reconnects. The default is 45 s, which is
    /// three heartbeat intervals.
    #[must_use]
    pub fn reconnect_after_silence(self, silence: Duration) -> Self {
        Self { idle_timeout: silence, ..self }
    }

    /// Returns the last segment of the URL's path: the collection's name, or `_all` for an account.
    pub fn collection(&self) -> &str {
        self.url.path().rsplit('/').next().unwrap_or_default()
    }

    /// Returns a client for `collection` on the same server, with the same key and settings, but
    /// without the URL's query.
    ///
    /// An account has no `digests` route, so use this to compare its collections one by one.
    #[must_use]
    pub fn sibling(&self, collection: &str) -> Self {
        let mut feed = self.clone();
        feed.url.path_segments_mut().expect("an HTTP URL has a path").pop().push(collection);
        feed.url.set_query(None);
        feed
    }

    /// Returns the URL of a route below the feed's, without a query.
    fn url_of(&self, route: &str) -> Url {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").push(route);
        url.set_query(None);
        url
    }

    /// Adds the key and the chosen tenant to a request.
    fn authorize(&self, request: RequestBuilder) -> RequestBuilder {
        let request = request.header(AUTHORIZATION, &self.authorization);
        match &self.tenant {
            Some(tenant) => request.header(tenant_header::NAME, tenant_header::encode(tenant)),
            None => request,
        }
    }

    /// Streams every line after `cursor`, including new changes as they are committed. The stream
    /// ends only after an error.
    ///
    /// Pass an empty cursor to start at the beginning of the feed, or `now` to start at its end.
    pub fn follow(&self, cursor: &str) -> Lines {
        Lines::new(self, Position::After(cursor.into()), Mode::Stream)
    }

    /// Reads the lines after `cursor` in pages. The stream ends with the first checkpoint, which
    /// covers every change that was committed before this call.
    pub fn catch_up(&self, cursor: &str) -> Lines {
        Lines::new(self, Position::After(cursor.into()), Mode::Pages)
    }

    /// Does the same as [`Self::follow`], from the first retained change at or after `time`, which
    /// is in RFC 3339 format. If there is no such change, it starts at the end of the feed.
    ///
    /// Checkpoints still cover all of the feed's objects, so these lines alone do not add up to them.
    pub fn follow_since(&self, time: &str) -> Lines {
        Lines::new(self, Position::Since(time.into()), Mode::Stream)
    }

    /// Does the same as [`Self::catch_up`], but starts where [`Self::follow_since`] does.
    pub fn catch_up_since(&self, time: &str) -> Lines {
        Lines::new(self, Position::Since(time.into()), Mode::Pages)
    }
}
