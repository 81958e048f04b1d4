//! The feeds that a scan selects, and their combined state in one snapshot.

use std::collections::BTreeSet;

use itertools::Itertools;
use scrollgate_control::{
    Catalog, Collection, CollectionScope, Grant, PrivateAccess, ProjectionName, Visibility,
};
use scrollgate_log::format::{Incarnation, original_incarnation};
use scrollgate_protocol::{ACCOUNT, CollectionName, Epoch, Feed, FeedTag, Tenant};

use crate::{Error, FeedId, FeedState, Snapshot};

/// The feeds of one tenant that a scan reads.
#[derive(Debug, Clone)]
pub enum Selection {
    /// The feed of one collection.
    One(CollectionName),
    /// The feeds of all collections that are in both scopes, merged by lane sequence.
    Account {
        /// The collections that the request asked for.
        named: CollectionScope,
        /// The collections that the credential may read.
        allowed: CollectionScope,
    },
}

/// The restrictions of a reader's credential. A scan applies them at every step, so an open stream ends
/// when its collection becomes private or loses its projection.
#[derive(Debug, Clone)]
pub struct Audience {
    pub collections: CollectionScope,
    pub projection: Option<ProjectionName>,
    pub private: PrivateAccess,
}

impl Audience {
    /// Sees the original feeds of all collections.
    pub const PROVIDER: Self =
        Self { collections: None, projection: None, private: PrivateAccess::Always };

    pub fn of(Grant { collections, projection, private, .. }: &Grant) -> Self {
        Self { collections: collections.clone(), projection: projection.clone(), private: *private }
    }

    fn visibility(&self) -> Visibility<'_> {
        let Self { collections, projection, private } = self;
        Visibility { collections, projection: projection.as_ref(), private: *private }
    }

    fn incarnation_of(&self, collection: &Collection) -> Option<Incarnation> {
        self.visibility().incarnation_of(collection)
    }

    /// Returns the incarnation that the reader reads of a collection's incarnation `original`. If that has
    /// been removed, returns the one that the reader read until then.
    fn last_read(
        &self,
        catalog: &Catalog,
        name: &CollectionName,
        original: Incarnation,
    ) -> Option<Incarnation> {
        match catalog.settings(name, original) {
            Some(collection) => self.incarnation_of(collection),
            None => self.projection.is_none().then_some(original),
        }
    }

    /// Returns a text that changes whenever the reader's account gains or loses objects without a line,
    /// because one of the `selected` collections has changed its `private` setting or its projection. It
    /// is empty for a reader without a projection until that first happens.
    ///
    /// `selected` must include removed collections, or the removal of a hidden one would change the text.
    fn account_revision<'a>(&self, selected: impl Iterator<Item = &'a Collection>) -> String {
        let is_subject_to_private = !self.visibility().sees_private();
        let revision_of = |collection: &Collection| match (&self.projection, is_subject_to_private)
        {
            (None, false) => None,
            (None, true) => Some(collection.privacy_changes).filter(|&changes| changes > 0),
            (Some(name), false) => collection.retired_projections.get(name).copied(),
            (Some(name), true) => collection.public_projection_changes.get(name).copied(),
        };
        let revisions = selected.filter_map(|collection| {
            Some(format!(" {}:{}", collection.name, revision_of(collection)?))
        });
        let projection = self.projection.iter().map(|name| format!(" {name}"));
        projection.chain(revisions.sorted()).collect()
    }
}

/// One tenant's feed of one collection, checked to be settled and undamaged.
pub struct OpenFeed {
    pub state: FeedState,
    /// Whether this feed, its whole collection or its projection is still being filled.
    pub is_loading: bool,
}

impl OpenFeed {
    /// Looks up a feed of `collection`, or of one of its projections. Fails if its lane is not settled, or
    /// if the feed is damaged. A projected feed is also damaged or loading while its original is.
    pub fn new(snapshot: Snapshot, id: &FeedId, collection: &Collection) -> Result<Self, Error> {
        let state = snapshot.feed(id)?;
        let mut is_loading = collection.loading || state.horizon.loading;
        if let Some(projection) = collection.projection_at(id.incarnation) {
            let original = FeedId { feed: id.feed.clone(), incarnation: collection.incarnation };
            let lane = snapshot.lane(snapshot.lane_of(&id.feed.tenant))?;
            is_loading |= snapshot.feed(&original)?.horizon.loading
                || !lane.covers(&collection.name, projection);
        }
        Ok(Self { state, is_loading })
    }
}

/// The selected feeds in one snapshot, summarised as if they were a single feed.
pub(super) struct SelectedFeeds {
    /// The state of each selected feed, sorted by collection.
    pub feeds: Vec<(CollectionName, FeedState)>,
    /// The epoch that a valid cursor has.
    pub epoch: Epoch,
    /// The lane sequence at which the feeds end. It is never below `horizon`.
    pub head: u64,
    /// A cursor has expired if both its lane sequence and its floor are below this value.
    pub horizon: u64,
    /// Whether any of the feeds or their collections is loading.
    pub is_loading: bool,
}

/// The result of looking up a selection.
pub(super) enum Lookup {
    Found(SelectedFeeds),
    /// The request names a collection that is not in the catalog, or is hidden from the reader.
    NoCollection,
    /// The view has a feed of a collection or incarnation that the catalog does not know yet.
    CatalogBehind,
}

impl Selection {
    /// Returns whether the collection `name` is selected.
    pub fn covers(&self, name: &CollectionName) -> bool {
        let is_in =
            |scope: &CollectionScope| scope.as_ref().is_none_or(|names| names.contains(name));
        match self {
            Self::One(selected) => selected == name,
            Self::Account { named, allowed } => is_in(named) && is_in(allowed),
        }
    }

    /// Returns the tag that the cursors of this selection carry.
    pub fn tag(&self, tenant: &Tenant) -> FeedTag {
        FeedTag::named(tenant, if let Self::One(name) = self { name } else { ACCOUNT })
    }

    /// Looks up the selected feeds. Fails if the lane is not settled, or if any of them is damaged.
    pub(super) fn look_up(
        &self,
        snapshot: Snapshot,
        tenant: &Tenant,
        catalog: &Catalog,
        audience: &Audience,
    ) -> Result<Lookup, Error> {
        match self {
            Self::One(name) => {
                let Some(collection) = catalog.get(name) else { return Ok(Lookup::NoCollection) };
                let Some(incarnation) = audience.incarnation_of(collection) else {
                    return Ok(Lookup::NoCollection);
                };
                let feed = Feed { tenant: tenant.clone(), collection: name.clone() };
                let OpenFeed { state, is_loading } =
                    OpenFeed::new(snapshot, &FeedId { feed, incarnation }, collection)?;
                Ok(Lookup::Found(SelectedFeeds {
                    feeds: vec![(name.clone(), state)],
                    epoch: state.epoch,
                    head: state.head,
                    horizon: state.horizon.min_cursor(),
                    is_loading,
                }))
            }
            Self::Account { named, allowed } => {
                self.look_up_account(snapshot, tenant, catalog, audience, named, allowed)
            }
        }
    }

    fn look_up_account(
        &self,
        snapshot: Snapshot,
        tenant: &Tenant,
        catalog: &Catalog,
        audience: &Audience,
        named: &CollectionScope,
        allowed: &CollectionScope,
    ) -> Result<Lookup, Error> {
        // The incarnation that the reader sees of a collection.
        let visible = |name: &CollectionName| audience.incarnation_of(catalog.get(name)?);
        if named.iter().flatten().any(|name| visible(name).is_none()) {
            return Ok(Lookup::NoCollection);
        }
        let lane = snapshot.lane(snapshot.lane_of(tenant))?;
        let is_selected = |name: &CollectionName| self.covers(name);
        let in_scope = || catalog.values().filter(|collection| is_selected(&collection.name));
        // The collections that the reader sees, sorted by name, with the incarnation that it reads.
        let mut collections = Vec::with_capacity(catalog.len());
        collections.extend(
            in_scope().filter_map(|found| Some((&**found, audience.incarnation_of(found)?))),
        );
        // A projection that the catalog lacks could have lines before those that would be sent.
        let mut covered = lane.projections.iter().filter(|entry| is_selected(&entry.collection));
        if audience.projection.is_some()
            && covered.any(|entry| !catalog.knows(&entry.collection, entry.incarnation))
        {
            return Ok(Lookup::CatalogBehind);
        }
        let is_filling = |collection: &Collection| {
            let projection = audience.projection.as_ref().map(|name| &collection.projections[name]);
            projection.is_some_and(|projection| !lane.covers(&collection.name, projection))
        };
        let revision =
            audience.account_revision(catalog.all_settings().filter(|it| is_selected(&it.name)));
        // A lost partition has the same effect as emptying its feeds: older cursors expire.
        let is_hidden = |name: &CollectionName| {
            audience.last_read(catalog, name, catalog.last_incarnation(name)).is_none()
        };
        let losses = lane.lost_at.iter().chain(catalog.lineage.losses(tenant));
        let generation = lane.generation.map(|own| catalog.lineage.account_generation(tenant, own));
        let losses = losses.filter(|(name, _)| is_selected(name) && !is_hidden(name));
        let mut selected = SelectedFeeds {
            // A collection in which the tenant has no records keeps this empty state.
            feeds: (collections.iter())
                .map(|(collection, _)| (collection.name.clone(), FeedState::default()))
                .collect(),
            epoch: account_epoch(named, allowed, &revision, generation),
            head: 0,
            horizon: losses.map(|(_, lost_at)| *lost_at).max().unwrap_or(0),
            is_loading: (collections.iter())
                .any(|(collection, _)| collection.loading || is_filling(collection)),
        };
        // The stored feeds are sorted by name too, so one pass pairs them with `collections`.
        let mut index = 0;
        let refusal = snapshot.find_in_feeds_of(tenant, |name, incarnation, state| {
            while collections.get(index).is_some_and(|(found, _)| *found.name < *name) {
                index += 1;
            }
            let original = original_incarnation(incarnation);
            let paired = (collections.get(index))
                .filter(|(found, _)| *found.name == *name && found.incarnation == original);
            let Some(&(_, wanted)) = paired else {
                // The feed's collection is not selected, or is removed, unknown or hidden.
                let name = name.parse().or(Err(scrollgate_store::Error::Corrupt))?;
                if !is_selected(&name) {
                    return Ok(None);
                }
                // No line of a removed collection is served, not even its deletes. So a cursor from
                // before the feed's end has expired.
                if catalog.is_removed(&name, original)
                    && audience.last_read(catalog, &name, original) == Some(incarnation)
                {
                    selected.horizon = selected.horizon.max(state.head);
                }
                return Ok((!catalog.knows(&name, original)).then_some(Lookup::CatalogBehind));
            };
            // A projected feed is also damaged or loading while its original is.
            if incarnation == wanted || incarnation == original {
                if !state.checksum_matches() {
                    return Err(Error::Damaged);
                }
                selected.is_loading |= state.horizon.loading;
            }
            if incarnation == wanted {
                selected.feeds[index].1 = *state;
                selected.head = selected.head.max(state.head);
                selected.horizon = selected.horizon.max(state.horizon.min_cursor());
            }
            Ok(None)
        })?;
        if let Some(refusal) = refusal {
            return Ok(refusal);
        }
        let mut truncated = lane.truncated.iter();
        if let Some((_, &loss)) =
            truncated.find(|(name, _)| is_selected(name) && visible(name).is_some())
        {
            return Err(Error::Truncated(loss));
        }
        selected.head = selected.head.max(selected.horizon);
        Ok(Lookup::Found(selected))
    }
}

/// Returns the epoch of an account's cursors. It depends on both scopes, so that a cursor cannot be
/// used with another selection. Changing how the scopes are formatted expires all account cursors.
fn account_epoch(
    named: &CollectionScope,
    allowed: &CollectionScope,
    revision: &str,
    lane_generation: Option<u64>,
) -> Epoch {
    let join_names = |names: &BTreeSet<CollectionName>| names.iter().join(",");
    let scopes =
        [named, allowed].map(|scope| scope.as_ref().map_or("*".into(), join_names)).join(" ")
            + revision;
    // The scopes take the place of the log's id, and an account has no incarnation.
    lane_generation.map_or(Epoch::START, |generation| Epoch::of(&scopes, 0, generation))
}
