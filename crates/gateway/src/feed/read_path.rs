//! The steps that every read of a tenant's data goes through, whichever route it arrives on.
//!
//! 1. [`AuthorizedRead::new`] checks that this shard holds the tenant, and resolves the request to
//!    the collections that the credential may read.
//! 2. [`pass_barrier`] waits until this node has everything that was committed before the request.
//! 3. The view is read under the credential's restrictions. Pages and streams do that with
//!    [`AuthorizedRead::scan`], which asks for step 2 when it needs it. The routes that answer from
//!    a single snapshot use [`AuthorizedRead::fresh`].
//!
//! A rule about who may read what belongs in [`AuthorizedRead::new`]. Routes do not read the view
//! themselves. The rule runs once for each request, so an open stream relies on its credential being
//! revoked, and on the scan's [`Audience`] for what depends on a collection's settings. A rule that changes
//! which collections an account read covers must also expire that account's cursors, through their epoch.

use std::{collections::BTreeSet, sync::Arc};

use scrollgate_control::{Collection, SharedCatalog};
use scrollgate_log::{NotCaughtUp, ReadBarrier};
use scrollgate_protocol::{CollectionName, Cursor, FeedTag, Tenant};
use scrollgate_view::{
    Error, FeedId, FeedState, Snapshot, View,
    scan::{Audience, FeedScan, OpenFeed, ReadRefusal, Selection},
};
use scrollgate_web::{Code, Problem};

use crate::{Gateway, access::Access, collection_not_found, consumers::Observer};

/// The feeds that a request names, before any check.
pub enum Requested<'a> {
    Feed(&'a str),
    /// The tenant's account, optionally limited to a comma-separated list of collections.
    Account(Option<&'a str>),
}

/// A request that may read the selected feeds, and that this shard can serve.
pub struct AuthorizedRead {
    gateway: Arc<Gateway>,
    access: Access,
    selection: Selection,
}

impl AuthorizedRead {
    /// Authorises the request. Fails with 404 if it names a collection that does not exist or that
    /// the credential may not read, and asks for forwarding if another shard holds the tenant.
    pub async fn new(
        gateway: Arc<Gateway>,
        access: Access,
        requested: Requested<'_>,
    ) -> Result<Self, Problem> {
        gateway.ensure_tenant_is_local(&access.tenant)?;
        let selection = match requested {
            Requested::Feed(name) => {
                Selection::One(gateway.readable_collection(&access, name).await?.name.clone())
            }
            Requested::Account(list) => {
                let mut named = BTreeSet::new();
                for name in list.iter().flat_map(|list| list.split(',')) {
                    named.insert(
                        gateway.readable_collection(&access, name.trim()).await?.name.clone(),
                    );
                }
                Selection::Account {
                    named: list.map(|_| named),
                    allowed: access.collections.clone(),
                }
            }
        };
        Ok(Self { gateway, access, selection })
    }

    pub fn gateway(&self) -> &Arc<Gateway> {
        &self.gateway
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    pub fn into_access(self) -> Access {
        self.access
    }

    /// Returns what records the consumer's position, or `None` if this request is not tracked.
    pub fn observer(&self) -> Option<Observer> {
        Observer::new(&self.gateway, &self.access, &self.selection)
    }

    /// The provider may read a feed that is still loading, in order to check it. A tenant may not.
    fn sees_loading_feeds(&self) -> bool {
        self.access.is_provider()
    }

    /// Returns a scan from the beginning of the selected feeds.
    pub fn scan(&self) -> FeedScan {
        let mut scan = FeedScan::new(self.access.tenant.clone(), self.selection.clone());
        scan.audience = Audience::of(&self.access);
        scan.history_from = self.access.history_from.unwrap_or_default();
        scan.ignores_loading = self.sees_loading_feeds();
        scan
    }

    /// Passes the read barrier, after which the selected feeds can be read from one snapshot.
    pub async fn fresh(&self) -> Result<FreshRead, Problem> {
        let Self { gateway, access, selection } = self;
        let catalog = loop {
            let before = pass_barrier(gateway, &access.tenant, ReadBarrier::Watermark).await?;
            if Arc::ptr_eq(&before, &gateway.control.catalog()) {
                break before;
            }
        };
        let selected = catalog.values().filter(|collection| selection.covers(&collection.name));
        Ok(FreshRead {
            view: Arc::clone(&gateway.view),
            tenant: access.tenant.clone(),
            feeds: selected
                .filter_map(|found| Some((FeedId::read_by(access, found)?, Arc::clone(found))))
                .collect(),
            sees_loading_feeds: self.sees_loading_feeds(),
        })
    }
}

/// Makes a new scan continue after `cursor`. Fails with 400 if the cursor belongs to another feed.
pub fn resume(scan: &mut FeedScan, cursor: Cursor) -> Result<(), Problem> {
    if cursor.feed != scan.cursor.feed {
        return Err(Code::InvalidCursor
            .because("this cursor belongs to another feed; save a separate cursor for each feed"));
    }
    scan.cursor = cursor;
    Ok(())
}

/// Waits until this node has caught up with the control topic and with the tenant's lane.
///
/// Returns the catalog from before the wait. The barrier holds only if the catalog is still the
/// same afterwards: a collection that finished loading in between may not have all its changes in
/// the view.
pub async fn pass_barrier(
    gateway: &Gateway,
    tenant: &Tenant,
    barrier: ReadBarrier,
) -> Result<SharedCatalog, NotCaughtUp> {
    let before = gateway.control.catalog();
    gateway.catch_up(tenant, barrier).await?;
    Ok(before)
}

/// A read that is authorised and has passed the read barrier.
pub struct FreshRead {
    view: Arc<View>,
    tenant: Tenant,
    feeds: Vec<(FeedId, Arc<Collection>)>,
    sees_loading_feeds: bool,
}

/// One feed in a snapshot, which the request may read.
pub struct ReadableFeed<'a> {
    pub snapshot: Snapshot<'a>,
    pub state: FeedState,
    /// The cursor of the feed's checkpoint.
    pub head: Cursor,
    /// Whether the feed is still loading. This is true only for the provider, because a tenant gets
    /// [`Unreadable::Loading`] instead.
    pub is_loading: bool,
}

/// Why a selected feed cannot be read at the moment.
pub enum Unreadable {
    Loading,
    /// The error gives the cause.
    Damaged(Error),
}

impl FreshRead {
    /// Calls `visit` for each selected feed, all in one snapshot. `visit` must not wait for
    /// anything.
    pub fn map_feeds<T>(
        &self,
        mut visit: impl FnMut(&CollectionName, Result<ReadableFeed, Unreadable>) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        self.view.read(|snapshot| {
            let visit_feed = |(id, collection): &(FeedId, Arc<Collection>)| {
                let feed = match OpenFeed::new(snapshot, id, collection) {
                    Ok(feed) if feed.is_loading && !self.sees_loading_feeds => {
                        Err(Unreadable::Loading)
                    }
                    Ok(OpenFeed { state, is_loading }) => {
                        let head = state.cursor(FeedTag::named(&self.tenant, &collection.name));
                        Ok(ReadableFeed { snapshot, state, head, is_loading })
                    }
                    Err(error @ (Error::Damaged | Error::Truncated(_))) => {
                        Err(Unreadable::Damaged(error))
                    }
                    Err(error) => return Err(error),
                };
                visit(&collection.name, feed)
            };
            self.feeds.iter().map(visit_feed).collect()
        })
    }

    /// Calls `read` for the feed of a [`Requested::Feed`], or fails if that feed cannot be read.
    pub fn with_feed<T>(
        &self,
        mut read: impl FnMut(ReadableFeed) -> Result<T, Error>,
    ) -> Result<T, Problem> {
        let mut results = self.map_feeds(|_, feed| match feed {
            Ok(feed) => read(feed).map(Ok),
            Err(Unreadable::Loading) => Ok(Err(refusal_to_problem(ReadRefusal::Loading))),
            Err(Unreadable::Damaged(error)) => Err(error),
        })?;
        // The collection may have been removed since the request was authorised.
        results.pop().ok_or_else(collection_not_found)?
    }
}

/// Turns the reason for refusing a read into its HTTP response.
pub fn refusal_to_problem(refusal: ReadRefusal) -> Problem {
    let again = "read again without a cursor, into an empty table";
    match refusal {
        ReadRefusal::Loading => Code::FeedLoading
            .because("the provider is still filling this feed; keep your copy, and try again"),
        ReadRefusal::BehindHorizon => Code::CursorExpired.because(format_args!(
            "the feed was emptied after this cursor, or deletes after it were purged; {again}. \
             A bootstrap must finish within the collection's tombstone_retention less its history"
        )),
        ReadRefusal::UnknownCursor => Code::CursorExpired.because(format_args!(
            "the feed no longer has this cursor, or the cursor belongs to a different selection \
             of collections; {again}"
        )),
        ReadRefusal::NoCollection => collection_not_found(),
    }
}
