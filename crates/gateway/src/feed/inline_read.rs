//! Limits how long a page is read on an async worker.
//!
//! A page whose rows are in memory takes a fraction of a millisecond, and moving it to a blocking thread
//! would add much to that. A page from disk would hold up the worker's other requests. Only the clock can
//! tell the two apart, so the read starts on the worker, and stops once it has proved to be slow.

use std::time::{Duration, Instant};

use scrollgate_protocol::{CollectionName, Cursor, limits::KIB};
use scrollgate_view::scan::LineSink;

use super::page::{Page, PageLimit};

const TIME_LIMIT: Duration = Duration::from_micros(500);
/// How much is read between two looks at the clock.
const SLICE: PageLimit = PageLimit { changes: 64, bytes: 64 * KIB };

/// A sink that fills a page, and refuses further lines once it has taken longer than [`TIME_LIMIT`].
pub struct InlineRead<'a> {
    page: &'a mut Page,
    deadline: Instant,
    /// The size of the page at which the current slice ends.
    slice_end: PageLimit,
    has_reserved: bool,
}

impl<'a> InlineRead<'a> {
    pub fn new(page: &'a mut Page) -> Self {
        let slice_end = next_slice_end(page);
        Self { page, deadline: Instant::now() + TIME_LIMIT, slice_end, has_reserved: false }
    }

    /// Returns `false` if there is no time for another slice.
    #[cold]
    fn start_next_slice(&mut self) -> bool {
        if !std::mem::replace(&mut self.has_reserved, true) && !self.page.is_full() {
            self.page.reserve_estimated_size();
        }
        self.slice_end = next_slice_end(self.page);
        Instant::now() < self.deadline
    }
}

fn next_slice_end(page: &Page) -> PageLimit {
    PageLimit {
        changes: page.changes + SLICE.changes,
        bytes: page.buffer.bytes.len() + SLICE.bytes,
    }
}

impl LineSink for InlineRead<'_> {
    #[inline]
    fn has_capacity(&mut self, line_bytes: usize) -> bool {
        let is_within_slice = self.page.changes < self.slice_end.changes
            && self.page.buffer.bytes.len() < self.slice_end.bytes;
        (is_within_slice || self.start_next_slice()) && self.page.has_capacity(line_bytes)
    }

    #[inline]
    fn push(&mut self, cursor: &Cursor, collection: Option<&CollectionName>, line: &[u8]) {
        self.page.push(cursor, collection, line);
    }
}

#[cfg(test)]
mod tests {
    use scrollgate_protocol::{FeedTag, Tenant, line::Framing};

    use super::*;
    use crate::memory::ResponseMemory;

    #[test]
    fn an_inline_read_stops_after_one_slice_only_if_its_time_is_up() {
        let tenant: Tenant = "acme".parse().unwrap();
        let cursor = Cursor::start(FeedTag::named(&tenant, "users"));
        let line = br#"{"operation":"delete","object_id":"1"}"#;
        for (time_left, changes) in
            [(Duration::ZERO, SLICE.changes), (Duration::from_hours(1), 500)]
        {
            let limit = PageLimit { changes: 500, bytes: 1024 * KIB };
            let mut page = Page::new(Framing::Ndjson, limit, ResponseMemory::new().buffer(&tenant));
            let mut read = InlineRead::new(&mut page);
            read.deadline = Instant::now() + time_left;
            while read.has_capacity(line.len()) {
                read.push(&cursor, None, line);
            }
            assert_eq!((page.changes, page.is_full()), (changes, changes == limit.changes));
        }
    }
}
