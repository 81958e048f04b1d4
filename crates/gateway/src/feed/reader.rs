//! Reads a feed from the view, one page at a time.
//!
//! Between pages, a reader holds its cursor but no snapshot, so a slow client does not keep an LMDB
//! read transaction open.

use std::sync::Arc;

use scrollgate_log::ReadBarrier;
use scrollgate_protocol::{Cursor, Timestamp, limits::DEFAULT_PAGE_ITEMS, line::Framing};
use scrollgate_view::{
    Error, FeedWatch,
    scan::{FeedScan, LineSink, ScanStop, Selection},
};
use scrollgate_web::{Code, Problem};

use super::{
    inline_read::InlineRead,
    page::{Page, PageLimit},
    read_path::{AuthorizedRead, pass_barrier, refusal_to_problem, resume},
    request::ReadStart,
};
use crate::{Gateway, consumers::Observer, memory, metrics::METRICS};

/// One client's progress through a feed or an account.
pub struct FeedReader {
    pub gateway: Arc<Gateway>,
    scan: FeedScan,
    pub framing: Framing,
    observer: Option<Observer>,
}

impl FeedReader {
    /// Creates a reader at `start`. Fails with 400 if the cursor belongs to another feed.
    pub fn open(
        read: &AuthorizedRead,
        start: ReadStart,
        framing: Framing,
    ) -> Result<Self, Problem> {
        let mut scan = read.scan();
        match start {
            ReadStart::Beginning => {}
            ReadStart::After(cursor) => resume(&mut scan, cursor)?,
            ReadStart::Now => scan.from_now = true,
            ReadStart::Since(time) => scan.since = Some(time),
        }
        Ok(Self { gateway: Arc::clone(read.gateway()), scan, framing, observer: read.observer() })
    }

    /// Returns the cursor from which the next page continues.
    pub fn cursor(&self) -> Cursor {
        self.scan.cursor
    }

    /// Subscribes to changes of the selected feeds. Call this before reading a page, because
    /// otherwise a change that is committed just after the read would be missed.
    pub fn watch(&self) -> FeedWatch {
        let collection =
            if let Selection::One(name) = &self.scan.selection { Some(name) } else { None };
        self.gateway.view.watch(&self.scan.tenant, collection)
    }

    /// Does the same as [`Self::next_page`] for a request's first page, and records the cursor that the
    /// request sent as its consumer's position. With `now` or `since`, that is where the page ends.
    pub async fn first_page(&mut self, limit: PageLimit) -> Result<Page, Problem> {
        let sent = (!self.scan.from_now && self.scan.since.is_none()).then_some(self.scan.cursor);
        let page = self.next_page(limit).await;
        if let Some(observer) = &self.observer {
            match (&page, sent) {
                (Err(problem), _) if problem.code() == Code::CursorExpired => {
                    observer.cursor_expired();
                }
                (_, Some(cursor)) => observer.read_at(cursor),
                (Ok(_), None) => observer.read_at(self.scan.cursor),
                (Err(_), None) => {}
            }
        }
        page
    }

    /// Records the end of the last page as the consumer's position. A stream calls this for each chunk.
    pub fn record_progress(&self) {
        if let Some(observer) = &self.observer {
            observer.read_at(self.scan.cursor);
        }
    }

    /// Reads the next page, or fails with 429 if there is no memory for its first line.
    pub async fn next_page(&mut self, limit: PageLimit) -> Result<Page, Problem> {
        self.try_next_page(limit).await?.ok_or_else(memory::limit_reached)
    }

    /// Reads the next page. It ends with a checkpoint if it reaches the end of the feed, and this
    /// node has passed the read barrier.
    ///
    /// The page ends early at the memory limit. If there is no memory even for its first line, this
    /// waits briefly, and then returns `None`.
    pub async fn try_next_page(&mut self, limit: PageLimit) -> Result<Option<Page>, Problem> {
        let mut page = self.empty_page(limit);
        let mut memory_deadline = None;
        // A smaller feed could fit in an ordinary page, so its bootstrap has little to gain.
        self.scan.max_page_changes = limit.changes.max(DEFAULT_PAGE_ITEMS) as u64;
        self.scan.begin_page(self.gateway.view.has_read_lease(&self.scan.tenant));
        loop {
            match self.fill(&mut page).await? {
                ScanStop::End(checkpoint)
                    if page.try_push_checkpoint(&self.scan.cursor, &checkpoint) =>
                {
                    break;
                }
                ScanStop::Full | ScanStop::End(_) if page.changes > 0 => break,
                // Only the memory limit can end a page that is still empty.
                ScanStop::Full | ScanStop::End(_) => {
                    let deadline = *memory_deadline.get_or_insert_with(memory::wait_deadline);
                    if !page.wait_for_memory(deadline).await {
                        return Ok(None);
                    }
                }
                ScanStop::Yield => tokio::task::yield_now().await,
                ScanStop::NeedsBarrier(barrier) => match self.wait_for_barrier(barrier).await {
                    // The changes that were read so far are covered by the read lease or by an
                    // earlier barrier, so send them without a checkpoint.
                    Err(_) if page.changes > 0 => break,
                    result => result?,
                },
                ScanStop::Refused(refusal) => return Err(refusal_to_problem(refusal)),
            }
        }
        METRICS.served_changes.inc_by(page.changes as u64);
        Ok(Some(page))
    }

    fn empty_page(&self, limit: PageLimit) -> Page {
        Page::new(self.framing, limit, self.gateway.quotas.memory.buffer(&self.scan.tenant))
    }

    async fn wait_for_barrier(&mut self, barrier: ReadBarrier) -> Result<(), Problem> {
        let catalog_before = pass_barrier(&self.gateway, &self.scan.tenant, barrier).await?;
        self.scan.barrier_passed(barrier, catalog_before);
        Ok(())
    }

    /// Adds changes to `page` until the scan stops. It reads on the current thread for as long as
    /// [`InlineRead`] allows, and then continues on a blocking thread.
    async fn fill(&mut self, page: &mut Page) -> Result<ScanStop, Error> {
        let stop = step(&self.gateway, &mut self.scan, &mut InlineRead::new(page));
        if !matches!(stop, Ok(ScanStop::Full)) || page.is_full() {
            return stop;
        }
        Box::pin(self.fill_on_blocking_thread(page)).await
    }

    async fn fill_on_blocking_thread(&mut self, page: &mut Page) -> Result<ScanStop, Error> {
        // The blocking task must own the scan and the page, and returns both when it is done.
        let (gateway, mut scan) = (Arc::clone(&self.gateway), self.scan.clone());
        let mut owned_page = std::mem::replace(page, self.empty_page(page.limit));
        let task = tokio::task::spawn_blocking(move || {
            (step(&gateway, &mut scan, &mut owned_page), scan, owned_page)
        });
        let stop;
        (stop, self.scan, *page) = task.await.expect("a scan step does not panic");
        stop
    }
}

/// Advances the scan within one snapshot of the view.
fn step(
    gateway: &Gateway,
    scan: &mut FeedScan,
    sink: &mut impl LineSink,
) -> Result<ScanStop, Error> {
    let Gateway { view, control, .. } = gateway;
    view.read(|snapshot| scan.step(snapshot, &control.catalog(), Timestamp::now(), sink))
}
