//! Reads a request body, with a timeout for clients that stall or send too slowly.

use std::time::{Duration, Instant};

use axum::{
    body::{BodyDataStream, HttpBody},
    extract::{FromRequest, Request},
    http::header::EXPECT,
};
use bytes::Bytes;
use futures_util::StreamExt;
use scrollgate_protocol::limits::KIB;

use crate::{Code, Problem};

/// A body that keeps arriving more slowly than this eventually times out. Otherwise a client could
/// hold memory indefinitely by sending one byte at a time.
const MIN_BYTES_PER_SECOND: f64 = (16 * KIB) as f64;

/// The maximum time for reading and discarding the body of a refused request.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

/// How long the server waits for a stalled client. The listener adds it to the extensions of every
/// request.
#[derive(Clone, Copy)]
pub struct ClientTimeout(pub Duration);

/// Extracts the request body as a sequence of chunks.
///
/// The reader starts with a time budget of one [`ClientTimeout`]. Waiting for the client uses the
/// budget up, and every 16 KiB that arrives adds one second back, up to the initial amount. The
/// time that the caller spends between chunks does not count.
pub struct BodyReader {
    chunks: BodyDataStream,
    timeout: Duration,
    /// How much longer the reader may wait for the client. It never exceeds `timeout`.
    time_left: Duration,
}

impl<S: Sync> FromRequest<S> for BodyReader {
    type Rejection = std::convert::Infallible;

    async fn from_request(request: Request, _: &S) -> Result<Self, Self::Rejection> {
        let &ClientTimeout(timeout) =
            request.extensions().get().expect("the listener adds a ClientTimeout to every request");
        Ok(Self { chunks: request.into_body().into_data_stream(), timeout, time_left: timeout })
    }
}

/// Calls [`BodyReader::discard`] for a request that is refused before its handler has run.
pub async fn discard_body(request: Request) {
    // A client that sent `Expect` sends no body until the server starts to read.
    if !request.headers().contains_key(EXPECT) && !request.body().is_end_stream() {
        let Ok(body) = BodyReader::from_request(request, &()).await;
        body.discard();
    }
}

impl BodyReader {
    /// Reads and discards the rest of the body in a separate task. If the connection closed while the
    /// client was still sending, the client would see a connection reset instead of the error response.
    pub fn discard(mut self) {
        tokio::spawn(tokio::time::timeout(DISCARD_TIMEOUT, async move {
            while let Ok(Some(_)) = self.next().await {}
        }));
    }

    /// Returns a lower bound on the number of unread bytes. It is 0 if the client did not declare
    /// the body's length.
    pub fn min_remaining(&self) -> u64 {
        HttpBody::size_hint(&self.chunks).lower()
    }

    /// Returns the next chunk, or `None` at the end of the body. Fails with 408 when the time
    /// budget is used up, and with 400 if the body is incomplete.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Problem> {
        let started = Instant::now();
        let Ok(chunk) = tokio::time::timeout(self.time_left, self.chunks.next()).await else {
            self.time_left = Duration::ZERO;
            return Err(Code::Timeout.because("the body arrived too slowly; nothing was written"));
        };
        let truncated =
            |_| Code::InvalidRequest.because("the body was cut short; nothing was written");
        let chunk = chunk.transpose().map_err(truncated)?;
        let extra_seconds = chunk.as_ref().map_or(0, Bytes::len) as f64 / MIN_BYTES_PER_SECOND;
        let time_left = self.time_left.saturating_sub(started.elapsed())
            + Duration::from_secs_f64(extra_seconds);
        self.time_left = time_left.min(self.timeout);
        Ok(chunk)
    }
}
