//! The calls for finding where a copy differs from its feed.

use serde::Deserialize;

use crate::{
    Digest, Error, Event, Feed, Line, Tally,
    response::{Backoff, Response},
};

/// Proxies refuse URLs of more than 8 KiB, and escaping can triple an id.
const ID_BYTES: usize = 2_000;

/// The live objects for which the hex SHA-256 of the id has some prefix.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Digests {
    /// Either all objects, or all longer prefixes.
    pub buckets: Vec<Bucket>,
    /// Where the feed stood.
    pub cursor: String,
}

/// A part of [`Digests`].
#[derive(Debug, Clone, Deserialize)]
#[serde(untagged)]
pub enum Bucket {
    /// One of at most 256 objects.
    Object {
        /// Its id.
        object_id: String,
        /// Its share of the checksum.
        digest: Digest,
    },
    /// A prefix that is two digits longer, and is not empty.
    Prefix {
        /// In hex.
        prefix: String,
        /// Of the objects under it.
        #[serde(flatten)]
        tally: Tally,
    },
}

impl Feed {
    /// What lies under a prefix. The empty one covers the feed.
    pub async fn digests(&self, prefix: &str) -> Result<Digests, Error> {
        let (lines, checkpoint) = self.ask("digests", &[("prefix", prefix)]).await?;
        let buckets = lines.iter().map(|line| serde_json::from_str(line));
        Ok(Digests { buckets: buckets.collect::<Result<_, _>>()?, cursor: checkpoint.cursor })
    }

    /// The latest change of each id that has one.
    pub async fn objects(&self, ids: &[impl AsRef<str>]) -> Result<Vec<Line>, Error> {
        let (mut ids, mut changes) = (ids.iter().map(AsRef::as_ref).peekable(), Vec::new());
        while ids.peek().is_some() {
            let (mut query, mut bytes) = (Vec::new(), 0);
            while query.len() < scrollgate_protocol::limits::LOOKED_UP_IDS
                && let Some(id) = ids.next_if(|id| bytes == 0 || bytes + id.len() <= ID_BYTES)
            {
                bytes += id.len() + 2;
                query.push(("id", id));
            }
            for text in self.ask("objects", &query).await?.0 {
                changes.push(Line::parse(text)?);
            }
        }
        Ok(changes)
    }

    async fn ask(&self, route: &str, query: &[(&str, &str)]) -> Result<(Vec<String>, Line), Error> {
        let (mut url, mut backoff) = (self.url.clone(), Backoff::default());
        url.path_segments_mut().expect("an HTTP URL has a path").push(route);
        url.query_pairs_mut().clear().extend_pairs(query);
        loop {
            let attempt = async {
                let mut response = Response::to(self, self.http.get(url.clone())).await?;
                let mut lines = Vec::new();
                while let Some(line) = response.line().await? {
                    lines.push(line);
                }
                // Only the checkpoint shows that nothing is missing.
                match lines.pop().map(Line::parse) {
                    Some(Ok(last @ Line { event: Event::Checkpoint(_), .. })) => Ok((lines, last)),
                    _ => Err(Error::Unreachable("the answer was cut short".into())),
                }
            };
            match attempt.await {
                Ok(answer) => return Ok(answer),
                Err(error) => backoff.wait(self, error).await?,
            }
        }
    }
}
