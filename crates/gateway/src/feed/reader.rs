//! Reading a feed page by page. Between pages a reader holds only its cursor.

use std::sync::Arc;

use bytes::Bytes;
use scrollgate_log::Proof;
use scrollgate_protocol::{Cursor, Feed, FeedTag, Tally, limits::KIB, line::Framing};
use scrollgate_view::{Error, FeedWatch, View};
use scrollgate_web::{Allowance, Code, Portion, Problem};

use super::request::Start;
use crate::{Gateway, metrics::METRICS};

/// So much is read on the async worker. A backlog may have to come from disk, and so is not.
const GLANCE: Limit = Limit { changes: 64, bytes: 64 * KIB };

/// A page ends with the change that reaches either.
#[derive(Clone, Copy)]
pub struct Limit {
    pub changes: usize,
    pub bytes: usize,
}

#[derive(Default)]
pub struct Page {
    bytes: Vec<u8>,
    /// Any page larger than a glance has one.
    memory: Option<Portion>,
    pub changes: usize,
    /// It ends with a checkpoint.
    pub closed: bool,
}

impl AsRef<[u8]> for Page {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Page {
    /// Lines that end with a checkpoint, and are already paid for.
    pub fn closed(bytes: Vec<u8>, memory: Portion) -> Self {
        Self { bytes, memory: Some(memory), changes: 0, closed: true }
    }

    /// They count against their tenant until the connection has taken them.
    pub fn into_bytes(mut self) -> Bytes {
        let Some(memory) = &mut self.memory else { return self.bytes.into() };
        memory.resize(self.bytes.capacity());
        Bytes::from_owner(self)
    }

    fn is_full(&self, limit: Limit) -> bool {
        self.changes >= limit.changes || self.bytes.len() >= limit.bytes
    }
}

/// Why a scan stopped.
enum Stop {
    Full,
    End(Tally),
    /// The feed, as far as the view has it, does not contain the cursor.
    Lost,
}

#[derive(Clone)]
pub struct Reader {
    view: Arc<View>,
    memory: Arc<Allowance>,
    feed: Feed,
    cursor: Cursor,
    framing: Framing,
    /// The best proof since the request arrived that the view has caught up.
    proof: Option<Proof>,
}

impl Reader {
    pub async fn open(
        gateway: &Gateway,
        feed: Feed,
        start: Start,
        framing: Framing,
    ) -> Result<Self, Problem> {
        let tag = FeedTag::of(&feed);
        let (view, memory) = (Arc::clone(&gateway.view), Arc::clone(&gateway.quotas.page_bytes));
        let mut reader =
            Self { view, memory, feed, cursor: Cursor::start(tag), framing, proof: None };
        match start {
            Start::Beginning => {}
            Start::After(cursor) if cursor.feed == tag => reader.cursor = cursor,
            Start::After(_) => {
                return Err(Code::InvalidCursor
                    .because("this cursor is of another feed; keep one for each"));
            }
            Start::Now => {
                reader.catch_up(Proof::Watermark).await?;
                reader.cursor = reader.view.read(|view| view.feed(&reader.feed))?.cursor(tag);
            }
        }
        Ok(reader)
    }

    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    pub fn framing(&self) -> Framing {
        self.framing
    }

    /// Call it before reading, or a change just after the read would be missed.
    pub fn watch(&self) -> FeedWatch {
        self.view.watch(&self.feed)
    }

    pub async fn page(&mut self, limit: Limit) -> Result<Page, Problem> {
        let mut page = Page::default();
        loop {
            match (self.fill(&mut page, limit).await, self.proof) {
                (Ok(Stop::Full), _) => break,
                (Ok(Stop::End(tally)), Some(_)) => {
                    self.framing.write_checkpoint(&mut page.bytes, &self.cursor, tally);
                    page.closed = true;
                    break;
                }
                // An old checkpoint could accuse a correct replica. Old changes do no harm.
                (Ok(Stop::End(_)) | Err(Error::Unsettled), None) => {
                    match self.catch_up(Proof::Watermark).await {
                        Err(_) if page.changes > 0 => break,
                        caught_up => caught_up?,
                    }
                }
                (Ok(Stop::Lost), Some(Proof::Probe)) => {
                    return Err(Code::CursorExpired.because(
                        "the feed no longer has this cursor; read again without one, into an empty table",
                    ));
                }
                // The cursor may come from a gateway that is further on.
                (Ok(Stop::Lost), _) => self.catch_up(Proof::Probe).await?,
                (Err(error), _) => return Err(error.into()),
            }
        }
        METRICS.served.inc_by(page.changes as u64);
        Ok(page)
    }

    async fn catch_up(&mut self, proof: Proof) -> Result<(), Problem> {
        self.view.catch_up(self.view.lane_of(&self.feed.tenant), proof).await?;
        self.proof = Some(proof);
        Ok(())
    }

    async fn fill(&mut self, page: &mut Page, limit: Limit) -> Result<Stop, Error> {
        let glance = Limit {
            changes: limit.changes.min(GLANCE.changes),
            bytes: limit.bytes.min(GLANCE.bytes),
        };
        match self.scan(page, glance)? {
            Stop::Full if !page.is_full(limit) => {}
            stop => return Ok(stop),
        }
        let likely = (page.bytes.len() / page.changes + 16).saturating_mul(limit.changes);
        let likely = likely.min(limit.bytes);
        page.memory = page.memory.take().or_else(|| self.memory.take(&self.feed.tenant, likely));
        if page.memory.is_none() {
            return Ok(Stop::Full);
        }
        let (mut reader, mut longer) = (self.clone(), std::mem::take(page));
        let rest = tokio::task::spawn_blocking(move || {
            longer.bytes.reserve(likely);
            (reader.scan(&mut longer, limit), reader.cursor, longer)
        });
        let stop;
        (stop, self.cursor, *page) = rest.await.expect("scanning does not panic");
        stop
    }

    fn scan(&mut self, page: &mut Page, limit: Limit) -> Result<Stop, Error> {
        self.view.read(|snapshot| {
            let state = snapshot.feed(&self.feed)?;
            let head = state.cursor(self.cursor.feed);
            if !self.cursor.leads_to(&head) {
                return Ok(Stop::Lost);
            }
            for line in snapshot.lines(&state, self.cursor.after)? {
                if page.is_full(limit) {
                    return Ok(Stop::Full);
                }
                let (after, line) = line?;
                self.cursor = Cursor { epoch: head.epoch, after, ..self.cursor };
                self.framing.write_change(&mut page.bytes, &self.cursor, line);
                page.changes += 1;
            }
            self.cursor = head;
            Ok(Stop::End(state.tally))
        })
    }
}
