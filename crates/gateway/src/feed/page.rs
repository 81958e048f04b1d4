//! Encodes the lines of a page, or of one chunk of a stream, within its tenant's memory limit.

use scrollgate_protocol::{
    CollectionName, Cursor,
    limits::KIB,
    line::{Checkpoint, Framing},
};
use scrollgate_view::scan;
use tokio::time::Instant;

use crate::memory::{ResponseBuffer, UNCOUNTED_BYTES};

/// An upper bound on what framing adds to a stored line: two cursors, a collection's name and
/// punctuation.
pub const LINE_OVERHEAD_BYTES: usize = 256;
/// An upper bound on one collection's entry in an account's checkpoint, apart from its name.
const ACCOUNT_ENTRY_BYTES: usize = 96;
/// The room that a page always keeps for a single feed's checkpoint, and for the fields that
/// [`Page::convert_to_document`] adds.
pub const TRAILER_BYTES: usize = 512;
/// How far beyond [`PageLimit::bytes`] a buffer grows in advance, so that an ordinary last line does
/// not make it grow again.
const LAST_LINE_BYTES: usize = 32 * KIB;

/// When a page is full. The change that reaches either limit is the page's last, so a page can
/// exceed `bytes` by part of one change.
#[derive(Clone, Copy)]
pub struct PageLimit {
    pub changes: usize,
    pub bytes: usize,
}

/// The encoded lines of one response, or of one chunk of a stream.
pub struct Page {
    framing: Framing,
    pub limit: PageLimit,
    pub buffer: ResponseBuffer,
    /// The number of changes in `buffer`.
    pub changes: usize,
    /// Where in `buffer` the checkpoint starts, if the page ends with one.
    checkpoint_offset: Option<usize>,
    /// The capacity that the next line needs, if the memory limit has refused it.
    refused_capacity: Option<usize>,
}

impl scan::LineSink for Page {
    #[inline]
    fn has_capacity(&mut self, line_bytes: usize) -> bool {
        !self.is_full() && self.try_reserve(line_bytes + LINE_OVERHEAD_BYTES)
    }

    #[inline]
    fn push(&mut self, cursor: &Cursor, collection: Option<&CollectionName>, line: &[u8]) {
        let collection = collection.map(|name| &**name);
        self.framing.write_change(&mut self.buffer.bytes, cursor, collection, line);
        self.changes += 1;
    }
}

impl Page {
    pub fn new(framing: Framing, limit: PageLimit, buffer: ResponseBuffer) -> Self {
        Self { framing, limit, buffer, changes: 0, checkpoint_offset: None, refused_capacity: None }
    }

    /// Returns whether the page has reached its own limit or the memory limit.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.changes >= self.limit.changes
            || self.buffer.bytes.len() >= self.limit.bytes
            || self.refused_capacity.is_some()
    }

    /// Makes room for `additional` bytes. If the memory limit does not allow that, the page is full.
    #[inline]
    pub fn try_reserve(&mut self, additional: usize) -> bool {
        let needed = self.buffer.bytes.len() + additional + TRAILER_BYTES;
        needed <= self.buffer.bytes.capacity() || self.try_grow(needed)
    }

    fn try_grow(&mut self, needed: usize) -> bool {
        let capacity = self.buffer.bytes.capacity();
        // Doubling limits the copying. It pauses at the largest size that needs no permit, so that
        // a tenant at its limit can fill that size.
        let ceiling =
            if needed <= UNCOUNTED_BYTES { UNCOUNTED_BYTES } else { self.max_planned_capacity() };
        let target = needed.max(ceiling.min(2 * capacity));
        let has_grown = self.buffer.try_grow(target);
        self.refused_capacity = (!has_grown).then_some(target);
        has_grown
    }

    fn max_planned_capacity(&self) -> usize {
        self.limit.bytes.saturating_add(LAST_LINE_BYTES)
    }

    /// Grows the buffer to the size that the page will probably reach, if the memory limit allows
    /// it. The page must have at least one change.
    pub fn reserve_estimated_size(&mut self) {
        // The estimate is the average line so far, with a margin of 16 bytes a line.
        let line_bytes = self.buffer.bytes.len() / self.changes + 16;
        let estimate = line_bytes.saturating_mul(self.limit.changes).saturating_add(TRAILER_BYTES);
        self.buffer.try_grow(estimate.min(self.max_planned_capacity()));
    }

    /// Waits for the memory that was refused for the page's first line. Returns `false` if it is not
    /// available by `deadline`.
    pub async fn wait_for_memory(&mut self, deadline: Instant) -> bool {
        let capacity = self.refused_capacity.take().unwrap_or_default();
        self.buffer.wait_for_capacity(capacity, deadline).await
    }

    /// Appends the checkpoint, which must be the page's last line. Returns `false` if there is no
    /// memory for it.
    pub fn try_push_checkpoint(&mut self, cursor: &Cursor, checkpoint: &Checkpoint) -> bool {
        let entry_bytes = match checkpoint {
            Checkpoint::Feed(_) => 0,
            Checkpoint::Account(feeds) => {
                feeds.iter().map(|(name, _)| name.len() + ACCOUNT_ENTRY_BYTES).sum()
            }
        };
        let has_room = self.try_reserve(entry_bytes);
        if has_room {
            self.checkpoint_offset = Some(self.buffer.bytes.len());
            self.framing.write_checkpoint(&mut self.buffer.bytes, cursor, checkpoint);
        }
        has_room
    }

    pub fn has_checkpoint(&self) -> bool {
        self.checkpoint_offset.is_some()
    }

    /// Rewrites the page's NDJSON lines as the single JSON document that `format=json` returns. It
    /// works in place, because a copy would double the page's memory.
    pub fn convert_to_document(&mut self, cursor: &Cursor) {
        let bytes = &mut self.buffer.bytes;
        let checkpoint = bytes.split_off(self.checkpoint_offset.unwrap_or(bytes.len()));
        // A line never contains a raw newline, so every newline here ends a change.
        bytes.pop();
        for byte in bytes.iter_mut().filter(|byte| **byte == b'\n') {
            *byte = b',';
        }
        bytes.splice(..0, *br#"{"changes":["#);
        let has_more = checkpoint.is_empty();
        let middle = format!(r#"],"cursor":"{cursor}","has_more":{has_more},"checkpoint":"#);
        bytes.extend_from_slice(middle.as_bytes());
        bytes.extend_from_slice(checkpoint.strip_suffix(b"\n").unwrap_or(b"null"));
        bytes.push(b'}');
    }
}

#[cfg(test)]
mod tests {
    use scrollgate_protocol::{FeedTag, Tally, Tenant, limits::COLLECTION_NAME_BYTES};
    use scrollgate_view::scan::LineSink;

    use super::*;
    use crate::memory::ResponseMemory;

    /// A buffer that grew by itself would be larger than its permit.
    #[test]
    fn the_longest_framing_fits_in_the_reserved_capacity() {
        let tenant: Tenant = "acme".parse().unwrap();
        let name: CollectionName = "n".repeat(COLLECTION_NAME_BYTES).parse().unwrap();
        let cursor = Cursor { floor: 1, ..Cursor::start(FeedTag::named(&tenant, &name)) };
        let tally = Tally { count: u64::MAX, ..Tally::default() };
        let line = br#"{"operation":"delete","object_id":"1"}"#;
        let new_page = |framing| {
            let limit = PageLimit { changes: 1, bytes: 1 };
            Page::new(framing, limit, ResponseMemory::new().buffer(&tenant))
        };

        let mut page = new_page(Framing::ServerSentEvents);
        page.push(&cursor, Some(&name), line);
        assert!(page.buffer.bytes.len() <= line.len() + LINE_OVERHEAD_BYTES);

        let account = Checkpoint::Account(vec![(name, tally); 100]);
        for (checkpoint, entry_bytes) in [
            (Checkpoint::Feed(tally), 0),
            (account, 100 * (COLLECTION_NAME_BYTES + ACCOUNT_ENTRY_BYTES)),
        ] {
            for framing in [Framing::Ndjson, Framing::ServerSentEvents] {
                let mut page = new_page(framing);
                assert!(page.try_push_checkpoint(&cursor, &checkpoint));
                page.convert_to_document(&cursor);
                assert_eq!(page.buffer.bytes.capacity(), entry_bytes + TRAILER_BYTES);
            }
        }
    }
}
