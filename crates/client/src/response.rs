//! Sends one HTTP request, converts an error status to an [`Error`], and splits the body into
//! lines.

use std::time::{Duration, SystemTime};

use bytes::BytesMut;
use httpdate::parse_http_date;
use reqwest::{
    RequestBuilder,
    header::{CONTENT_TYPE, DATE, RETRY_AFTER},
};
use scrollgate_protocol::{limits::MIB, line::Framing};
use tokio::time::timeout;

use crate::{Error, Feed, Problem};

/// The maximum length of a line, which bounds the buffer. It exceeds the size of the largest object
/// after escaping.
const MAX_LINE_BYTES: usize = 8 * MIB;
/// The longest wait that a `Retry-After` header can cause.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(24);

/// A successful response, whose body is read one line at a time.
pub struct Response {
    body: reqwest::Response,
    /// Bytes that have been received but not yet returned as a line.
    buffer: BytesMut,
    idle_timeout: Duration,
}

/// Awaits one network operation, and converts a timeout or a failure to [`Error::Unreachable`].
pub async fn with_timeout<T>(
    idle_timeout: Duration,
    operation: impl Future<Output = reqwest::Result<T>>,
) -> Result<T, Error> {
    let timed_out = |_| Error::Unreachable(format!("no data was received for {idle_timeout:?}"));
    timeout(idle_timeout, operation)
        .await
        .map_err(timed_out)?
        .map_err(|error| Error::unreachable(&error))
}

/// Parses a `Retry-After` header, which is a number of seconds or an HTTP date. A date is compared
/// with the response's `Date` header if there is one, because this machine's clock may differ from
/// the server's.
pub fn parse_retry_after(value: &str, date: Option<&str>) -> Option<Duration> {
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let now = date.and_then(|date| parse_http_date(date).ok()).unwrap_or_else(SystemTime::now);
    parse_http_date(value).ok()?.duration_since(now).ok()
}

/// Converts a response with an error status into an [`Error`].
pub async fn refusal(feed: &Feed, body: reqwest::Response) -> Error {
    let header = |name| body.headers().get(name).and_then(|value| value.to_str().ok());
    let status = body.status().as_u16();
    let retry_after = header(RETRY_AFTER).and_then(|value| parse_retry_after(value, header(DATE)));
    let retry_after = retry_after.unwrap_or_default().min(MAX_RETRY_AFTER);
    let problem = match with_timeout(feed.idle_timeout, body.bytes()).await {
        Ok(body) => serde_json::from_slice(&body).unwrap_or_default(),
        // Only the body says whether a 410 is the gateway's, so a response that was cut is retried.
        Err(error) if status == 410 => return error,
        Err(_) => Problem::default(),
    };
    let problem = Problem { status, retry_after, ..problem };
    // Check the gateway's error code rather than the status. A 410 from a proxy does not mean
    // that the cursor has expired, and must not make the caller discard its copy.
    if problem.code == "cursor_expired" { Error::Expired(problem) } else { Error::Refused(problem) }
}

impl Response {
    /// Sends `request` with the feed's key. Fails unless the response has status 200 and an NDJSON
    /// body.
    pub async fn fetch(feed: &Feed, request: RequestBuilder) -> Result<Self, Error> {
        let body = with_timeout(feed.idle_timeout, feed.authorize(request).send()).await?;
        let header = |name| body.headers().get(name).and_then(|value| value.to_str().ok());
        let status = body.status().as_u16();
        let content_type = header(CONTENT_TYPE).unwrap_or_default();
        if status == 200 && content_type.starts_with(Framing::Ndjson.content_type()) {
            return Ok(Self { body, buffer: BytesMut::new(), idle_timeout: feed.idle_timeout });
        } else if status == 200 {
            return Err(Error::Malformed(format!("its content type is {content_type:?}")));
        }
        Err(refusal(feed, body).await)
    }

    /// Returns the next line without its newline, or `None` at the end of the body. A final line
    /// that has no newline is incomplete, and is dropped.
    pub async fn next_line(&mut self) -> Result<Option<String>, Error> {
        let mut searched = 0;
        loop {
            if let Some(found) = memchr::memchr(b'\n', &self.buffer[searched..]) {
                let line = self.buffer.split_to(searched + found + 1);
                let text = str::from_utf8(line.trim_ascii_end());
                return Ok(Some(text.map_err(|error| Error::Malformed(error.to_string()))?.into()));
            } else if self.buffer.len() > MAX_LINE_BYTES {
                return Err(Error::Malformed("a line is longer than 8 MiB".into()));
            }
            searched = self.buffer.len();
            let Some(chunk) = with_timeout(self.idle_timeout, self.body.chunk()).await? else {
                return Ok(None);
            };
            self.buffer.extend_from_slice(&chunk);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_a_number_of_seconds_or_any_form_of_http_date() {
        let date = Some("Sun, 06 Nov 1994 08:49:07 GMT");
        for value in [
            "30",
            "Sun, 06 Nov 1994 08:49:37 GMT",
            "Sunday, 06-Nov-94 08:49:37 GMT",
            "Sun Nov  6 08:49:37 1994",
        ] {
            assert_eq!(parse_retry_after(value, date), Some(Duration::from_secs(30)), "{value}");
        }
        assert_eq!(parse_retry_after("Sun, 06 Nov 1994 08:49:37 GMT", None), None);
        assert!(parse_retry_after("Fri, 31 Dec 9999 23:59:59 GMT", None) > Some(MAX_RETRY_AFTER));
        assert_eq!(parse_retry_after("soon", date), None);
    }
}
