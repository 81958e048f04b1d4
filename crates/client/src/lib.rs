//! Follows a scrollgate feed as a typed stream. It reconnects by itself, and never skips or repeats
//! a change.
//!
//! ```no_run
//! use std::collections::HashMap;
//!
//! use scrollgate_client::{Digest, Error, Event, Feed, Tally};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let feed = Feed::new("https://feeds.example.com/feed/customers", "sgk_…")?;
//! let (mut digests, mut tally) = (HashMap::new(), Tally::default());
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
//!         Event::Checkpoint(expected) => assert_eq!(tally, expected),
//!         _ => {}
//!     }
//!     // Save `line.cursor` together with the change, and give it to `follow` next time.
//! }
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod compare;
mod error;
mod line;
mod lines;
mod response;

use std::time::Duration;

use reqwest::{Client, header::HeaderValue, redirect};
use url::Url;

pub use compare::{Bucket, Digests};
pub use error::{Error, Problem};
pub use line::{Change, Event, Line};
pub use lines::Lines;
pub use scrollgate_protocol::{Digest, Tally};

/// One feed, and the credential to read it with.
#[derive(Debug, Clone)]
pub struct Feed {
    http: Client,
    url: Url,
    authorization: HeaderValue,
    retry_for: Duration,
    silence: Duration,
}

impl Feed {
    /// `url` ends in `/feed/{collection}`, or in `/feed/_all` for the whole account. A `cursor` in its query is left out.
    pub fn new(url: &str, key: &str) -> Result<Self, Error> {
        let is_http = |url: &Url| ["http", "https"].contains(&url.scheme());
        let url = Url::parse(url).ok().filter(is_http);
        let mut url =
            url.ok_or(Error::Invalid("the feed's URL must start with https:// or http://"))?;
        let query: Vec<_> = url.query_pairs().into_owned().filter(|it| it.0 != "cursor").collect();
        url.query_pairs_mut().clear().extend_pairs(query);
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty();

        let authorization = HeaderValue::try_from(format!("Bearer {}", key.trim()));
        let mut authorization =
            authorization.or(Err(Error::Invalid("the key is not plain text")))?;
        authorization.set_sensitive(true);
        let http = Client::builder().redirect(redirect::Policy::none());
        let is_local = matches!(url.host_str(), Some("127.0.0.1" | "localhost" | "[::1]"));
        let http = if is_local { http.no_proxy() } else { http }
            .build()
            .map_err(|error| Error::broken(&error))?;
        let silence = 3 * scrollgate_protocol::limits::HEARTBEAT;
        Ok(Self { http, url, authorization, retry_for: Duration::MAX, silence })
    }

    /// Gives up after failing for this long. By default, what may pass is retried for ever.
    #[must_use]
    pub fn retry_for(self, retry_for: Duration) -> Self {
        Self { retry_for, ..self }
    }

    /// Reconnects after hearing nothing for this long. The default, 45 s, is three heartbeats.
    #[must_use]
    pub fn reconnect_after_silence(self, silence: Duration) -> Self {
        Self { silence, ..self }
    }

    /// The last segment of the URL's path.
    pub fn collection(&self) -> &str {
        self.url.path().rsplit('/').next().unwrap_or_default()
    }

    /// One collection's own feed, beside this one. An account has no digests but its collections'.
    #[must_use]
    pub fn sibling(&self, collection: &str) -> Self {
        let mut feed = self.clone();
        feed.url.path_segments_mut().expect("an HTTP URL has a path").pop().push(collection);
        feed.url.set_query(None);
        feed
    }

    /// Every line after `cursor`, as it commits. It ends only with an error.
    ///
    /// An empty cursor is the feed's beginning, and `now` its end.
    pub fn follow(&self, cursor: &str) -> Lines {
        Lines::new(self, cursor, lines::Mode::Stream)
    }

    /// The lines after `cursor`, read in pages. It ends with the first checkpoint, which covers all
    /// that was written before this call.
    pub fn catch_up(&self, cursor: &str) -> Lines {
        Lines::new(self, cursor, lines::Mode::Pages)
    }
}
