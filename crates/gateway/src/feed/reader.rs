//! Reading a feed page by page. Between pages a reader holds only its place.

use std::sync::Arc;

use scrollgate_log::Proof;
use scrollgate_protocol::{Cursor, Timestamp, limits::KIB, line::Framing};
use scrollgate_view::{
    Error, FeedWatch,
    walk::{Page as _, Refusal, Selection, Stop, Walk},
};
use scrollgate_web::{Code, Problem};

use super::{
    page::{Limit, Page},
    request::Start,
};
use crate::{Gateway, access::Access, metrics::METRICS};

/// So much is read on the async worker. A backlog may have to come from disk, and so is not.
const GLANCE: Limit = Limit { changes: 64, bytes: 64 * KIB };

#[derive(Clone)]
pub struct Reader {
    pub gateway: Arc<Gateway>,
    walk: Walk,
    pub framing: Framing,
}

pub fn refusal(refusal: Refusal) -> Problem {
    let again = "read again without a cursor, into an empty table";
    match refusal {
        Refusal::Loading => Code::FeedLoading
            .because("the provider is still filling this feed; keep your copy, and try again"),
        Refusal::Overtaken => Code::CursorExpired.because(format_args!(
            "the feed was emptied after this cursor, or deletes after it were purged; {again}. \
             A bootstrap must finish within the collection's tombstone_retention less its history"
        )),
        Refusal::Unknown => Code::CursorExpired.because(format_args!(
            "the feed no longer has this cursor, or it is of other collections; {again}"
        )),
        Refusal::NoCollection => crate::no_collection(),
    }
}

impl Reader {
    pub fn open(
        gateway: Arc<Gateway>,
        access: &Access,
        selection: Selection,
        start: Start,
        framing: Framing,
    ) -> Result<Self, Problem> {
        let mut walk = Walk::new(access.tenant.clone(), selection);
        walk.history_from = access.history_from.unwrap_or_default();
        walk.ignores_loading = access.is_provider();
        match start {
            Start::Beginning => {}
            Start::After(cursor) if cursor.feed == walk.cursor.feed => walk.cursor = cursor,
            Start::After(_) => {
                return Err(Code::InvalidCursor
                    .because("this cursor is of another feed; keep one for each"));
            }
            Start::Now => walk.from_now = true,
        }
        Ok(Self { gateway, walk, framing })
    }

    pub fn cursor(&self) -> Cursor {
        self.walk.cursor
    }

    /// Call it before reading, or a change just after the read would be missed.
    pub fn watch(&self) -> FeedWatch {
        let collection =
            if let Selection::One(name) = &self.walk.selection { Some(name) } else { None };
        self.gateway.view.watch(&self.walk.tenant, collection)
    }

    pub async fn page(&mut self, limit: Limit) -> Result<Page, Problem> {
        let mut page = Page::new(self.framing, limit);
        loop {
            match self.fill(&mut page).await? {
                Stop::Full => break,
                Stop::Tired => tokio::task::yield_now().await,
                Stop::End(checkpoint) => {
                    page.close(&self.walk.cursor, &checkpoint);
                    break;
                }
                Stop::Prove(proof) => match self.prove(proof).await {
                    // Old changes do no harm.
                    Err(_) if page.changes > 0 => break,
                    proved => proved?,
                },
                Stop::Refused(why) => return Err(refusal(why)),
            }
        }
        METRICS.served.inc_by(page.changes as u64);
        Ok(page)
    }

    async fn prove(&mut self, proof: Proof) -> Result<(), Problem> {
        let before = self.gateway.control.collections();
        self.gateway.catch_up(&self.walk.tenant, proof).await?;
        self.walk.proved(proof, before);
        Ok(())
    }

    async fn fill(&mut self, page: &mut Page) -> Result<Stop, Error> {
        let limit = page.limit;
        page.limit = Limit {
            changes: limit.changes.min(GLANCE.changes),
            bytes: limit.bytes.min(GLANCE.bytes),
        };
        let stop = self.step(page);
        page.limit = limit;
        if !matches!(stop, Ok(Stop::Full)) || page.is_full() {
            return stop;
        }
        let likely = (page.bytes.len() / page.changes + 16).saturating_mul(limit.changes);
        let likely = likely.min(limit.bytes);
        let memory = &self.gateway.quotas.page_bytes;
        page.memory = page.memory.take().or_else(|| memory.take(&self.walk.tenant, likely));
        if page.memory.is_none() {
            return stop;
        }
        let (mut reader, mut longer) =
            (self.clone(), std::mem::replace(page, Page::new(self.framing, limit)));
        let rest = tokio::task::spawn_blocking(move || {
            longer.bytes.reserve(likely.saturating_sub(longer.bytes.len()));
            (reader.step(&mut longer), reader, longer)
        });
        let stop;
        (stop, *self, *page) = rest.await.expect("a step does not panic");
        stop
    }

    fn step(&mut self, page: &mut Page) -> Result<Stop, Error> {
        let Gateway { view, control, .. } = &*self.gateway;
        view.read(|snapshot| {
            self.walk.step(snapshot, &control.collections(), Timestamp::now(), page)
        })
    }
}
