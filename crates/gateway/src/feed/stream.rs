//! Serves a feed as a stream that stays open.
//!
//! The next chunk is read only when the previous one has been sent. A client that stops reading
//! therefore holds one chunk of memory, and no queue builds up for it.

use std::convert::Infallible;

use axum::{
    body::Bytes,
    http::{HeaderName, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use scrollgate_protocol::limits::{self, KIB};
use scrollgate_runtime::TenantPermit;
use scrollgate_view::FeedWatch;
use scrollgate_web::{PREFERENCE_APPLIED, Problem};
use tokio::time::Instant;

use super::{page::PageLimit, reader::FeedReader};
use crate::{access::Access, memory::one_chunk_at_a_time, metrics::METRICS};

/// The response header that stops nginx from buffering a response. Only streams have it, so the
/// forwarding layer and the listener also use it to recognise them.
pub const NO_BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");
const CHUNK_LIMIT: PageLimit = PageLimit { changes: usize::MAX, bytes: 256 * KIB };

/// The state of an open stream. The response body owns it, and drops it when the stream ends.
pub struct FeedStream {
    access: Access,
    reader: FeedReader,
    watch: FeedWatch,
    /// Whether the last chunk ended with a checkpoint, so that the stream must wait for a change.
    caught_up: bool,
    /// Counts the stream against its tenant's quota.
    _permit: Option<TenantPermit>,
}

impl FeedStream {
    /// Reads the first chunk, and returns a response whose body continues from there.
    pub async fn respond(
        access: Access,
        mut reader: FeedReader,
        permit: Option<TenantPermit>,
    ) -> Result<Response, Problem> {
        let watch = reader.watch();
        // Read the first chunk before sending the headers, so that an error can still set the
        // status.
        let first = reader.first_page(CHUNK_LIMIT).await?;
        reader.record_progress();
        let headers = [
            (CONTENT_TYPE, reader.framing.content_type()),
            (PREFERENCE_APPLIED, "stream"),
            (NO_BUFFERING, "no"),
        ];
        METRICS.streams.inc();
        let state =
            Self { access, reader, watch, caught_up: first.has_checkpoint(), _permit: permit };
        let rest =
            stream::unfold(state, |mut state| async { Some((state.next_chunk().await?, state)) });
        let chunks = stream::iter([first.buffer.into_chunk()]).chain(rest).map(Ok::<_, Infallible>);
        Ok((headers, one_chunk_at_a_time(chunks, ())).into_response())
    }

    /// Waits for the next chunk, which is only a checkpoint if it is a heartbeat. Returns `None` to
    /// end the stream.
    ///
    /// Any error ends the stream without a message. If the error persists, the client receives it
    /// as the response when it reconnects.
    async fn next_chunk(&mut self) -> Option<Bytes> {
        let draining = self.reader.gateway.draining.clone();
        let cursor_before = self.reader.cursor();
        let heartbeat_at = Instant::now() + limits::HEARTBEAT;
        loop {
            if self.caught_up {
                tokio::select! {
                    () = self.watch.changed() => {}
                    () = tokio::time::sleep_until(heartbeat_at) => {}
                    () = draining.cancelled() => {}
                    () = self.access.invalidated() => {}
                }
            }
            if draining.is_cancelled() || !self.access.is_valid() {
                return None;
            }
            // The box keeps the state of a read out of the future of an idle stream.
            let Some(page) = Box::pin(self.reader.try_next_page(CHUNK_LIMIT)).await.ok()? else {
                // There was no memory. Repeat the checks above, and then wait for memory again.
                self.caught_up = false;
                continue;
            };
            // The watch also fires for events that do not affect this reader, such as a change to a
            // collection that it has not selected. Send nothing then, unless a heartbeat is due.
            let has_progress = !self.caught_up || self.reader.cursor() != cursor_before;
            if has_progress || heartbeat_at <= Instant::now() {
                self.caught_up = page.has_checkpoint();
                self.reader.record_progress();
                return Some(page.buffer.into_chunk());
            }
        }
    }
}

impl Drop for FeedStream {
    fn drop(&mut self) {
        METRICS.streams.dec();
    }
}
