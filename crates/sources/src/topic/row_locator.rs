//! Finds the tenant whose feed holds a Debezium row.
//!
//! A message does not reliably name the row's previous tenant, so a part records the tenant of each
//! row that it writes. For a row that something else wrote, it looks in the view, which has every
//! lane on a worker with such a source.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use scrollgate_log::{ReadBarrier, format::Incarnation};
use scrollgate_protocol::{CollectionName, Feed, Tenant};
use scrollgate_view::{self as view, FeedId, Snapshot};

use super::{debezium::Operation, errors::LookupFailed};
use crate::{
    context::{SourceContext, SourceTransaction},
    status::NeedsOperator,
};

/// How many of a feed's objects [`RowLocator::sample_ids`] looks at.
const SAMPLE_SIZE: usize = 100;

/// Returns the key of the state entry that holds the tenant of a Debezium row. The key and its value,
/// a JSON string, are a stored format.
fn row_tenant_key(id: &str) -> String {
    format!("owner/{id}")
}

/// What a feed has for an id.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Live,
    Deleted,
    Absent,
}

/// What a message says about its row.
#[derive(Clone, Copy)]
pub struct RowEvidence<'a> {
    pub operation: Operation,
    /// Whether something other than this part may have published the row already.
    pub may_be_published: bool,
    /// The tenant that the message names for the previous row.
    pub previous_tenant: Option<&'a Tenant>,
    /// The tenant of the new row.
    pub tenant: Option<&'a Tenant>,
}

/// Locates rows in one collection, as they will be after the transaction that is being built.
pub struct RowLocator<'a> {
    context: &'a SourceContext,
    pub collection: &'a CollectionName,
    pub incarnation: Incarnation,
    /// Whether an object with a row's id in another tenant's feed may be an unrelated one.
    pub has_shared_ids: bool,
    /// The state entries that this transaction changes, by id. `None` deletes the entry.
    changed_row_tenants: HashMap<String, Option<Tenant>>,
    /// The objects that this transaction changes, which the view does not show yet.
    uncommitted: HashMap<(Tenant, String), Presence>,
    /// The tenants that have a feed in the collection. `None` until the first search.
    tenants: Option<Vec<Tenant>>,
    has_caught_up: bool,
}

impl<'a> RowLocator<'a> {
    pub fn new(
        context: &'a SourceContext,
        collection: &'a CollectionName,
        has_shared_ids: bool,
    ) -> Result<Self> {
        let catalog = context.resources.services.control.catalog();
        let existing = catalog.get(collection);
        let existing =
            existing.with_context(|| format!("the collection {collection} has been removed"))?;
        Ok(Self {
            context,
            collection,
            incarnation: existing.incarnation,
            has_shared_ids,
            changed_row_tenants: HashMap::new(),
            uncommitted: HashMap::new(),
            tenants: None,
            has_caught_up: false,
        })
    }

    pub fn is_collection(&self, name: &CollectionName, incarnation: Incarnation) -> bool {
        name == self.collection && incarnation == self.incarnation
    }

    /// Returns the tenant that this part last wrote the row to.
    pub fn recorded_tenant(&self, id: &str) -> Result<Option<Tenant>> {
        match self.changed_row_tenants.get(id) {
            Some(uncommitted) => Ok(uncommitted.clone()),
            None => self.context.get_state(&row_tenant_key(id)).context(LookupFailed),
        }
    }

    /// Returns whether the tenant's feed has a live object with this id.
    pub fn holds(&self, tenant: &Tenant, id: &str) -> Result<bool> {
        Ok(self.read(|snapshot| self.presence(snapshot, tenant, id))? == Presence::Live)
    }

    /// Returns the tenant whose feed holds the row. Fails with [`NeedsOperator`] if the feeds have
    /// objects with its id, and nothing shows which of them is the row.
    pub fn find(&mut self, id: &str, evidence: RowEvidence) -> Result<Option<Tenant>> {
        let RowEvidence { operation, may_be_published, previous_tenant, tenant } = evidence;
        // A repair may have moved the row since its tenant was recorded.
        if let Some(recorded) = self.recorded_tenant(id)?
            && (previous_tenant.or(tenant) == Some(&recorded) || self.holds(&recorded, id)?)
        {
            return Ok(Some(recorded));
        }
        if may_be_published {
            self.catch_up()?;
        }
        if let Some(previous) = previous_tenant {
            match self.read(|snapshot| self.presence(snapshot, previous, id))? {
                Presence::Live => return Ok(Some(previous.clone())),
                // Debezium has sent the message again.
                Presence::Deleted => return Ok(None),
                Presence::Absent => {}
            }
        }
        if let Some(tenant) = tenant
            && self.holds(tenant, id)?
        {
            return Ok(Some(tenant.clone()));
        }
        // If an update has a previous row at all, that row is complete. A delete's may be made up.
        let may_have_moved = previous_tenant.is_none() && !self.has_shared_ids;
        if may_be_published && (operation.removes_row() || may_have_moved) {
            return self.search(id);
        }
        Ok(None)
    }

    /// Looks for the id in every feed of the collection.
    fn search(&mut self, id: &str) -> Result<Option<Tenant>> {
        self.load_tenants()?;
        let mut holders = Vec::new();
        let mut was_deleted = false;
        self.read(|snapshot| {
            for tenant in self.tenants.iter().flatten() {
                match self.presence(snapshot, tenant, id)? {
                    Presence::Live => holders.push(tenant.clone()),
                    Presence::Deleted => was_deleted = true,
                    Presence::Absent => {}
                }
            }
            Ok(())
        })?;
        let cause = match &holders[..] {
            [] => return Ok(None),
            [holder] if !self.has_shared_ids => return Ok(Some(holder.clone())),
            // The row is the deleted object, and the others are unrelated.
            _ if self.has_shared_ids && was_deleted => return Ok(None),
            [holder] => format!(
                "the object with that id in the feed of {holder} may be another writer's; delete \
                 it through /ingest if it is this row, or set shared_ids = false if ids are unique \
                 in the collection"
            ),
            [first, second, ..] => format!(
                "several feeds have an object with that id, including those of {first} and \
                 {second}; delete the right one through /ingest, and set shared_ids = true"
            ),
        };
        bail!(NeedsOperator(format!(
            "neither the message nor this source's state names the tenant of the row {id}, and \
             {cause}"
        )))
    }

    /// Returns whether the collection has no live objects.
    pub fn is_empty(&mut self) -> Result<bool> {
        if self.uncommitted.values().any(|presence| *presence == Presence::Live) {
            return Ok(false);
        }
        self.load_tenants()?;
        self.read(|snapshot| {
            for tenant in self.tenants.iter().flatten() {
                if snapshot.feed_unchecked(&self.feed_id(tenant))?.tally.count > 0 {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    /// Returns the ids of some of the live objects in the tenant's feed.
    pub fn sample_ids(&self, tenant: &Tenant) -> Result<Vec<String>> {
        self.read(|snapshot| {
            let feed = snapshot.feed_unchecked(&self.feed_id(tenant))?;
            let mut ids = Vec::new();
            for object in snapshot.objects(&feed, 0..=u128::MAX)?.take(SAMPLE_SIZE) {
                let (_, latest, id) = object?;
                if latest.state.content.is_some() && !latest.is_behind_horizon(&feed.horizon) {
                    ids.push(id.into());
                }
            }
            Ok(ids)
        })
    }

    /// Notes that the transaction upserts or deletes an object.
    pub fn note_change(&mut self, tenant: &Tenant, id: &str, is_upsert: bool) {
        let presence = if is_upsert { Presence::Live } else { Presence::Deleted };
        self.uncommitted.insert((tenant.clone(), id.into()), presence);
    }

    /// Sets or removes the row's recorded tenant.
    pub fn record_tenant(&mut self, id: String, tenant: Option<Tenant>) {
        self.changed_row_tenants.insert(id, tenant);
    }

    /// Adds the state entries of the rows whose tenant has changed to the transaction.
    pub fn finish(self, transaction: &mut SourceTransaction) {
        for (id, tenant) in self.changed_row_tenants {
            match tenant {
                Some(tenant) => transaction.put_state(row_tenant_key(&id), tenant),
                None => transaction.delete_state(row_tenant_key(&id)),
            }
        }
    }

    /// Waits until the view has every change that was acknowledged before this transaction's records
    /// were read. The part's own changes need no wait, because each commit waits for them.
    pub fn catch_up(&mut self) -> Result<()> {
        if !self.has_caught_up {
            let view = &self.context.resources.services.view;
            let lanes = (0..view.lanes()).map(|lane| view.catch_up(lane, ReadBarrier::Watermark));
            let caught_up = self.context.block_on(futures_util::future::try_join_all(lanes));
            caught_up.context(LookupFailed)?.context(LookupFailed)?;
            self.has_caught_up = true;
        }
        Ok(())
    }

    fn load_tenants(&mut self) -> Result<()> {
        if self.tenants.is_none() {
            self.catch_up()?;
            self.tenants = Some(self.read(|snapshot| {
                let mut tenants = Vec::new();
                for feed in snapshot.feeds(b"")? {
                    let (FeedId { feed, incarnation }, _) = feed?;
                    if self.is_collection(&feed.collection, incarnation) {
                        tenants.push(feed.tenant);
                    }
                }
                Ok(tenants)
            })?);
        }
        Ok(())
    }

    fn presence(
        &self,
        snapshot: Snapshot,
        tenant: &Tenant,
        id: &str,
    ) -> Result<Presence, view::Error> {
        if let Some(presence) = self.uncommitted.get(&(tenant.clone(), id.into())) {
            return Ok(*presence);
        }
        // The feed is not checked for damage, because an error would stop all other tenants' rows.
        Ok(match snapshot.latest(&snapshot.feed_unchecked(&self.feed_id(tenant))?, id)? {
            Some(latest) if latest.state.content.is_some() => Presence::Live,
            Some(_) => Presence::Deleted,
            None => Presence::Absent,
        })
    }

    fn feed_id(&self, tenant: &Tenant) -> FeedId {
        let feed = Feed { tenant: tenant.clone(), collection: self.collection.clone() };
        FeedId { feed, incarnation: self.incarnation }
    }

    fn read<T>(&self, read: impl FnOnce(Snapshot) -> Result<T, view::Error>) -> Result<T> {
        self.context.resources.services.view.read(read).context(LookupFailed)
    }
}
