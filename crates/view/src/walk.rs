//! A reader's way through a feed or an account: what it is shown, and when it is refused. No waiting.

use std::{collections::BTreeSet, sync::Arc};

use itertools::{Either, Itertools};
use scrollgate_control::{Catalog, Collections, Scope};
use scrollgate_log::Proof;
use scrollgate_protocol::{
    ACCOUNT, CollectionName, Cursor, Epoch, Feed, FeedTag, Period, Tenant, Timestamp,
    line::Checkpoint,
};

use crate::{Error, FeedId, FeedState, Snapshot, tables::Hide};

/// A step passes over at most so many lines that it leaves out.
const HIDDEN_LINES: usize = 20_000;

#[derive(Debug, Clone)]
pub enum Selection {
    One(CollectionName),
    /// The collections that were asked for, and those that the credential may read.
    Account {
        named: Scope,
        allowed: Scope,
    },
}

impl Selection {
    pub fn covers(&self, name: &CollectionName) -> bool {
        let has = |scope: &Scope| scope.as_ref().is_none_or(|names| names.contains(name));
        match self {
            Self::One(one) => one == name,
            Self::Account { named, allowed } => has(named) && has(allowed),
        }
    }

    pub fn tag(&self, tenant: &Tenant) -> FeedTag {
        FeedTag::named(tenant, if let Self::One(name) = self { name } else { ACCOUNT })
    }
}

/// Takes the lines of a walk.
pub trait Page {
    fn is_full(&self) -> bool;

    /// Only an account's lines have a `collection`.
    fn push(&mut self, cursor: &Cursor, collection: Option<&CollectionName>, line: &[u8]);
}

/// Why a step ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Stop {
    Full,
    /// It has passed over many lines. Go on with a new snapshot.
    Tired,
    End(Checkpoint),
    /// Catch up with control and the lane, call [`Walk::proved`], and go on.
    Prove(Proof),
    Refused(Refusal),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    Loading,
    /// The cursor is behind the horizon.
    Overtaken,
    /// The cursor is of another life of the log, of another selection, or past the end.
    Unknown,
    NoCollection,
}

#[derive(Debug, Clone)]
pub struct Walk {
    pub tenant: Tenant,
    pub selection: Selection,
    pub cursor: Cursor,
    /// It skips to the end first.
    pub from_now: bool,
    pub history_from: Timestamp,
    /// The provider may read a feed that is loading.
    pub ignores_loading: bool,
    /// The cursor carries it only where deletes are purged.
    floor: u64,
    /// The best proof since the request arrived, and the collections from before it was asked for.
    proof: Option<(Proof, Collections)>,
}

/// The selected feeds in one snapshot, taken as one.
struct Extent {
    feeds: Vec<(CollectionName, FeedState)>,
    epoch: Epoch,
    head: u64,
    horizon: u64,
    is_loading: bool,
}

impl Walk {
    /// From the beginning.
    pub fn new(tenant: Tenant, selection: Selection) -> Self {
        Self {
            cursor: Cursor::start(selection.tag(&tenant)),
            tenant,
            selection,
            from_now: false,
            history_from: Timestamp(0),
            ignores_loading: false,
            floor: 0,
            proof: None,
        }
    }

    /// `before` must be from before the proof was asked for. Otherwise a collection could finish
    /// loading between the two, and half of it be certified.
    pub fn proved(&mut self, proof: Proof, before: Collections) {
        self.proof = Some((proof, before));
    }

    pub fn step(
        &mut self,
        snapshot: Snapshot,
        collections: &Collections,
        now: Timestamp,
        page: &mut impl Page,
    ) -> Result<Stop, Error> {
        let proof = self
            .proof
            .as_ref()
            .filter(|(_, before)| Arc::ptr_eq(before, collections))
            .map(|(proof, _)| *proof);
        // Being behind is never a reason to refuse. And an old checkpoint could accuse a correct copy.
        let once =
            |needed, stop| Ok(if proof >= Some(needed) { stop } else { Stop::Prove(needed) });
        let extent = match self.extent(snapshot, collections) {
            Err(Error::Unsettled) if proof.is_none() => return Ok(Stop::Prove(Proof::Watermark)),
            extent => extent?,
        };
        let extent = match extent {
            Ok(extent) if !extent.is_loading || self.ignores_loading => extent,
            Ok(_) => return once(Proof::Watermark, Stop::Refused(Refusal::Loading)),
            Err(Stop::Refused(refusal)) => return once(Proof::Watermark, Stop::Refused(refusal)),
            Err(stop) => return Ok(stop),
        };
        let head = Cursor { epoch: extent.epoch, after: extent.head, floor: 0, ..self.cursor };
        if self.cursor.epoch == Epoch::START {
            if proof.is_none() {
                return Ok(Stop::Prove(Proof::Watermark));
            }
            self.begin(snapshot, collections, &extent, head, now)?;
        } else if !self.cursor.leads_to(&head) {
            // It may come from a gateway that is further on.
            return once(Proof::Probe, Stop::Refused(Refusal::Unknown));
        } else if extent.horizon > self.cursor.after.max(self.cursor.floor) {
            return once(Proof::Watermark, Stop::Refused(Refusal::Overtaken));
        }
        if let Some(stop) = self.show(snapshot, &extent, page)? {
            return Ok(stop);
        }
        self.cursor = head;
        once(Proof::Watermark, Stop::End(self.checkpoint(extent)))
    }

    /// A bootstrap is shown a line at or below its floor only while that is the latest for its id. So
    /// it needs no delete from there, and a purge up to there does not expire it.
    fn begin(
        &mut self,
        snapshot: Snapshot,
        catalog: &Catalog,
        extent: &Extent,
        head: Cursor,
        now: Timestamp,
    ) -> Result<(), Error> {
        if std::mem::take(&mut self.from_now) {
            self.cursor = head;
            return Ok(());
        }
        let mut is_carried = true;
        self.floor = extent.head;
        if let (Selection::One(name), [(_, feed)]) = (&self.selection, &extent.feeds[..]) {
            let collection = &catalog[name];
            self.floor = snapshot
                .newest_before(feed, now.less(collection.history.duration()))?
                .max(extent.horizon);
            is_carried = extent.horizon > 0 || collection.tombstone_retention != Period::forever();
        }
        self.cursor = Cursor { after: 0, floor: if is_carried { self.floor } else { 0 }, ..head };
        Ok(())
    }

    /// `None` at the end.
    fn show(
        &mut self,
        snapshot: Snapshot,
        extent: &Extent,
        page: &mut impl Page,
    ) -> Result<Option<Stop>, Error> {
        let hide = Hide { up_to: self.floor.max(self.cursor.floor), before: self.history_from };
        let (mut feeds, mut hidden) = (Vec::new(), 0);
        for (name, feed) in extent.feeds.iter().filter(|(_, feed)| feed.head > self.cursor.after) {
            feeds.push(
                snapshot
                    .lines(feed, self.cursor.after, hide)?
                    .map_ok(move |(at, line)| (at, name, line)),
            );
        }
        let rows = match feeds.into_iter().exactly_one() {
            Ok(only) => Either::Left(only),
            Err(all) => Either::Right(
                all.kmerge_by(|a, b| a.as_ref().ok().map(|a| a.0) < b.as_ref().ok().map(|b| b.0)),
            ),
        };
        for row in rows {
            let (after, name, line) = row?;
            if line.is_some() && page.is_full() {
                return Ok(Some(Stop::Full));
            }
            self.cursor.after = after;
            match line {
                Some(line) => page.push(&self.cursor, self.is_account().then_some(name), line),
                None if hidden == HIDDEN_LINES => return Ok(Some(Stop::Tired)),
                None => hidden += 1,
            }
        }
        Ok(None)
    }

    fn is_account(&self) -> bool {
        matches!(self.selection, Selection::Account { .. })
    }

    fn checkpoint(&self, extent: Extent) -> Checkpoint {
        match self.is_account() {
            true => Checkpoint::Account(
                extent.feeds.into_iter().map(|(name, feed)| (name, feed.tally)).collect(),
            ),
            false => Checkpoint::Feed(extent.feeds[0].1.tally),
        }
    }

    fn extent(&self, snapshot: Snapshot, catalog: &Catalog) -> Result<Result<Extent, Stop>, Error> {
        let (named, allowed) = match &self.selection {
            Selection::Account { named, allowed } => (named, allowed),
            Selection::One(name) => {
                let Some(collection) = catalog.get(name) else {
                    return Ok(Err(Stop::Refused(Refusal::NoCollection)));
                };
                let feed = Feed { tenant: self.tenant.clone(), collection: name.clone() };
                let state = snapshot.feed(&FeedId { feed, incarnation: collection.incarnation })?;
                return Ok(Ok(Extent {
                    feeds: vec![(name.clone(), state)],
                    epoch: state.epoch,
                    head: state.head,
                    horizon: state.horizon.limit(),
                    is_loading: collection.loading || state.horizon.loading,
                }));
            }
        };
        if named.iter().flatten().any(|name| !catalog.contains_key(name)) {
            return Ok(Err(Stop::Refused(Refusal::NoCollection)));
        }
        let lane = snapshot.lane(snapshot.lane_of(&self.tenant))?;
        let covers = |name: &CollectionName| self.selection.covers(name);
        let live = || catalog.values().filter(|collection| covers(&collection.name));
        let lost = lane.lost_at.iter().filter(|(name, _)| covers(name)).map(|(_, at)| *at);
        let spelled = [named, allowed].map(|it| it.as_ref().map_or("*".into(), spell)).join(" ");
        let mut extent = Extent {
            feeds: live().map(|it| (it.name.clone(), FeedState::default())).collect(),
            epoch: lane.generation.map_or(Epoch::START, |it| Epoch::of(&spelled, 0, it)),
            head: 0,
            horizon: lost.max().unwrap_or(0),
            is_loading: live().any(|collection| collection.loading),
        };
        for (FeedId { feed, incarnation }, state) in snapshot.feeds_of(&self.tenant)? {
            if !covers(&feed.collection) {
                continue;
            } else if catalog.is_removed(&feed.collection, incarnation) {
                // None of its lines is shown any more, its deletes included.
                extent.horizon = extent.horizon.max(state.head);
                continue;
            } else if !catalog.knows(&feed.collection, incarnation) {
                return match self
                    .proof
                    .as_ref()
                    .filter(|(_, before)| std::ptr::eq(&**before, catalog))
                {
                    Some((Proof::Probe, _)) => Err(Error::Unsettled),
                    _ => Ok(Err(Stop::Prove(Proof::Probe))),
                };
            } else if !state.adds_up() {
                return Err(Error::Damaged);
            }
            let index = extent.feeds.partition_point(|(name, _)| *name < feed.collection);
            extent.feeds[index].1 = state;
            extent.head = extent.head.max(state.head);
            extent.horizon = extent.horizon.max(state.horizon.limit());
            extent.is_loading |= state.horizon.loading;
        }
        if lane.short.iter().any(|name| covers(name) && catalog.contains_key(name)) {
            return Err(Error::Damaged);
        }
        extent.head = extent.head.max(extent.horizon);
        Ok(Ok(extent))
    }
}

fn spell(names: &BTreeSet<CollectionName>) -> String {
    names.iter().join(",")
}
