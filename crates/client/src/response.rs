//! One request, its lines, and the wait before the next after a failure.

use std::time::Duration;

use bytes::BytesMut;
use reqwest::{
    RequestBuilder,
    header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER},
};
use scrollgate_protocol::{limits::MIB, line::Framing};
use tokio::time::{Instant, sleep, timeout};

use crate::{Error, Feed, Problem};

/// Above the largest object after escaping.
const LINE_BYTES: usize = 8 * MIB;
const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(15);

pub struct Response {
    body: reqwest::Response,
    unread: BytesMut,
    silence: Duration,
}

async fn within<T>(
    silence: Duration,
    step: impl Future<Output = reqwest::Result<T>>,
) -> Result<T, Error> {
    let silent = |_| Error::Unreachable(format!("nothing came for {silence:?}"));
    timeout(silence, step).await.map_err(silent)?.map_err(|error| Error::broken(&error))
}

impl Response {
    pub async fn to(feed: &Feed, request: RequestBuilder) -> Result<Self, Error> {
        let request = request.header(AUTHORIZATION, &feed.authorization);
        let body = within(feed.silence, request.send()).await?;
        let header = |name| body.headers().get(name).and_then(|value| value.to_str().ok());
        let (status, kind) = (body.status().as_u16(), header(CONTENT_TYPE).unwrap_or_default());
        if status == 200 && kind.starts_with(Framing::Ndjson.content_type()) {
            return Ok(Self { body, unread: BytesMut::new(), silence: feed.silence });
        } else if status == 200 {
            return Err(Error::Malformed(format!("its type is {kind:?}")));
        }
        let seconds = header(RETRY_AFTER).and_then(|seconds| seconds.parse::<u16>().ok());
        let retry_after = Duration::from_secs(seconds.unwrap_or(0).into());
        let problem = within(feed.silence, body.json()).await.unwrap_or_default();
        let problem = Problem { status, retry_after, ..problem };
        // A proxy's 410 says nothing about the cursor, and must not cost anyone a copy.
        Err(if problem.code == "cursor_expired" {
            Error::Expired(problem)
        } else {
            Error::Refused(problem)
        })
    }

    /// A last line without its newline was cut short, and is left out.
    pub async fn line(&mut self) -> Result<Option<String>, Error> {
        let mut searched = 0;
        loop {
            if let Some(found) = memchr::memchr(b'\n', &self.unread[searched..]) {
                let line = self.unread.split_to(searched + found + 1);
                let text = str::from_utf8(line.trim_ascii_end());
                return Ok(Some(text.map_err(|error| Error::Malformed(error.to_string()))?.into()));
            } else if self.unread.len() > LINE_BYTES {
                return Err(Error::Malformed("a line is longer than 8 MiB".into()));
            }
            searched = self.unread.len();
            let Some(chunk) = within(self.silence, self.body.chunk()).await? else {
                return Ok(None);
            };
            self.unread.extend_from_slice(&chunk);
        }
    }
}

#[derive(Default)]
pub struct Backoff {
    failing_since: Option<Instant>,
}

impl Backoff {
    /// Waits as long as it has been failing, which doubles each time. Or gives the error back.
    pub async fn wait(&mut self, feed: &Feed, error: Error) -> Result<(), Error> {
        let failing = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        let Some(least) = error.retry_after() else { return Err(error) };
        // Readers that lost one gateway together must not all come back together.
        let wait = failing.clamp(FIRST_WAIT, LONGEST_WAIT).mul_f64(rand::random_range(0.5..1.0));
        let wait = wait.max(least);
        if failing + wait > feed.retry_for {
            return Err(error);
        }
        tracing::warn!("{error}; retrying in {wait:.1?}");
        sleep(wait).await;
        Ok(())
    }
}
