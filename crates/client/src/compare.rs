//! Requests to the `digests` and `objects` routes, which find the objects in which a copy differs
//! from its feed.

use serde::Deserialize;

use crate::{Digest, Error, Event, Feed, Line, Tally, backoff::Backoff, response::Response};

/// The maximum total length of the ids in one request. Proxies reject URLs of more than 8 KiB, and
/// percent-encoding can triple the length of an id.
const MAX_ID_BYTES_PER_REQUEST: usize = 2_000;

/// The maximum number of ids in one request. A gateway refuses to send a response of more than
/// 112 MiB, and an object can be served with 3 MiB.
const MAX_IDS_PER_REQUEST: usize = 32;

/// The result of [`Feed::digests`]: a summary of the live objects under one prefix.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Digests {
    /// One [`Bucket::Object`] per object if the prefix covers at most 256 objects. Otherwise, one
    /// [`Bucket::Prefix`] per longer prefix. The two kinds are never mixed.
    pub buckets: Vec<Bucket>,
    /// The feed's cursor at the time of the summary.
    pub cursor: String,
}

/// One entry of [`Digests`].
#[derive(Debug, Clone, Deserialize)]
#[serde(untagged)]
pub enum Bucket {
    /// A single object.
    Object {
        /// The object's id.
        object_id: String,
        /// The object's digest, which is its contribution to the feed's checksum.
        digest: Digest,
    },
    /// A prefix that is two hex digits longer than the requested one, and covers at least one
    /// object.
    Prefix {
        /// The complete prefix, in hex.
        prefix: String,
        /// The count and checksum of the objects under the prefix.
        #[serde(flatten)]
        tally: Tally,
    },
}

impl Feed {
    /// Summarises the live objects for which the hex SHA-256 of the id starts with `prefix`. The
    /// empty prefix covers the whole feed.
    ///
    /// To find where a copy differs, start with the empty prefix, and repeat the call for each
    /// longer prefix whose count or checksum differs from the copy's.
    pub async fn digests(&self, prefix: &str) -> Result<Digests, Error> {
        let (lines, checkpoint) = self.fetch_lines("digests", &[("prefix", prefix)]).await?;
        let buckets = lines.iter().map(|line| serde_json::from_str(line));
        Ok(Digests { buckets: buckets.collect::<Result<_, _>>()?, cursor: checkpoint.cursor })
    }

    /// Returns the latest change of each id, and omits ids that have none. A long list of ids is
    /// split over several requests.
    pub async fn objects(&self, ids: &[impl AsRef<str>]) -> Result<Vec<Line>, Error> {
        let mut ids = ids.iter().map(AsRef::as_ref).peekable();
        let mut changes = Vec::new();
        while ids.peek().is_some() {
            let mut query = Vec::new();
            let mut bytes = 0;
            // Each request takes at least one id, however long that id is.
            while query.len() < MAX_IDS_PER_REQUEST
                && let Some(id) =
                    ids.next_if(|id| bytes == 0 || bytes + id.len() <= MAX_ID_BYTES_PER_REQUEST)
            {
                // The 2 extra bytes, once tripled, allow for the `&id=` before the id.
                bytes += id.len() + 2;
                query.push(("id", id));
            }
            let (lines, _checkpoint) = self.fetch_lines("objects", &query).await?;
            for text in lines {
                changes.push(Line::parse(text)?);
            }
        }
        Ok(changes)
    }

    /// Requests a route below the feed's URL, with retries. Returns the lines before the closing
    /// checkpoint, and the checkpoint.
    async fn fetch_lines(
        &self,
        route: &str,
        query: &[(&str, &str)],
    ) -> Result<(Vec<String>, Line), Error> {
        let mut url = self.url_of(route);
        url.query_pairs_mut().extend_pairs(query);
        let mut backoff = Backoff::new(self.retry_for);
        loop {
            let attempt = async {
                let mut response = Response::fetch(self, self.http.get(url.clone())).await?;
                let mut lines = Vec::new();
                while let Some(line) = response.next_line().await? {
                    lines.push(line);
                }
                // A complete response ends with a checkpoint. Without one, lines may be missing.
                match lines.pop().map(Line::parse) {
                    Some(Ok(last @ Line { event: Event::Checkpoint(_), .. })) => Ok((lines, last)),
                    _ => Err(Error::Unreachable("the response was incomplete".into())),
                }
            };
            match attempt.await {
                Ok(result) => return Ok(result),
                Err(error) => backoff.wait(error).await?,
            }
        }
    }
}
