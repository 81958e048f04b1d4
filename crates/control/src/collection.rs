//! Collections, the catalog that lists them, and the rules for changing their settings.

use std::{collections::BTreeMap, ops::Deref, sync::Arc};

use scrollgate_log::format::{Incarnation, is_projected, original_incarnation};
use scrollgate_protocol::{CollectionName, Period};
use scrollgate_schema::Schema;
use serde::{Deserialize, Serialize};

use crate::{
    Error, ImportPhase, ImportStatus, Lineage, Projection, ProjectionName, SchemaMode,
    StoredProjection,
};

const MAX_ID_FIELD_BYTES: usize = 256;

/// An immutable snapshot of the catalog. While a snapshot is in use, any change to the collections
/// allocates a new one, so `Arc::ptr_eq` shows whether there has been a change.
pub type SharedCatalog = Arc<Catalog>;

/// The live collections, and the incarnations that have been removed. A catalog dereferences to the
/// map of live collections by name.
#[derive(Debug, Clone, Default)]
pub struct Catalog {
    live: BTreeMap<CollectionName, Arc<Collection>>,
    /// The highest removed incarnation of each name. All lower incarnations count as removed too.
    removed: BTreeMap<CollectionName, Incarnation>,
    /// The last settings of each removed incarnation that was ever private or had a projection. They
    /// keep its removal from affecting the credentials that could not see it.
    pub(crate) last_settings: BTreeMap<(CollectionName, Incarnation), Arc<Collection>>,
    /// These are here because every read depends on them, as it does on the collections.
    pub lineage: Arc<Lineage>,
    pub import: ImportStatus,
}

impl Deref for Catalog {
    type Target = BTreeMap<CollectionName, Arc<Collection>>;

    fn deref(&self) -> &Self::Target {
        &self.live
    }
}

impl Catalog {
    /// Returns whether an import has begun and is not complete, so that the feeds may lack changes.
    pub fn is_importing(&self) -> bool {
        matches!(self.import.phase, ImportPhase::Loading | ImportPhase::Waiting)
    }

    /// Returns whether the incarnation is that of a removed collection, or of a projection that has
    /// been removed or redefined.
    pub fn is_removed(&self, name: &str, incarnation: Incarnation) -> bool {
        let original = original_incarnation(incarnation);
        let is_retired = |collection: &Arc<Collection>| {
            incarnation <= collection.last_projected_incarnation()
                && collection.projection_at(incarnation).is_none()
        };
        self.removed.get(name).is_some_and(|&removed| original <= removed)
            || (is_projected(incarnation) && self.live(name, original).is_some_and(is_retired))
    }

    /// Returns the settings of a live incarnation, or the last ones of a removed incarnation. A removed
    /// one has none if it was never private and never had a projection.
    pub fn settings(&self, name: &CollectionName, incarnation: Incarnation) -> Option<&Collection> {
        let removed = || self.last_settings.get(&(name.clone(), incarnation));
        self.live(name, incarnation).or_else(removed).map(Arc::as_ref)
    }

    /// Iterates over the results of [`Self::settings`], in no particular order.
    pub fn all_settings(&self) -> impl Iterator<Item = &Collection> {
        self.live.values().chain(self.last_settings.values()).map(Arc::as_ref)
    }

    /// Returns the newest incarnation of a name, live or removed, or 0 if it has had none.
    pub fn last_incarnation(&self, name: &str) -> Incarnation {
        let live = self.live.get(name).map(|collection| collection.incarnation);
        live.or(self.removed.get(name).copied()).unwrap_or(0)
    }

    /// Does the same as [`Self::live`], but also accepts the incarnation of a current projection.
    pub fn live_or_projected(
        &self,
        name: &str,
        incarnation: Incarnation,
    ) -> Option<&Arc<Collection>> {
        self.live.get(name).filter(|collection| {
            collection.incarnation == incarnation || collection.projection_at(incarnation).is_some()
        })
    }

    /// Returns whether this incarnation is either live or removed. If the log refers to an
    /// incarnation that is neither, this node's copy of the control topic is lagging.
    pub fn knows(&self, name: &str, incarnation: Incarnation) -> bool {
        self.live_or_projected(name, incarnation).is_some() || self.is_removed(name, incarnation)
    }

    /// Returns the live collection with this name, provided that it has this incarnation.
    pub fn live(&self, name: &str, incarnation: Incarnation) -> Option<&Arc<Collection>> {
        self.live.get(name).filter(|collection| collection.incarnation == incarnation)
    }

    /// Returns the names of the collections that were removed and have not been created again.
    pub fn removed_names(&self) -> impl Iterator<Item = &CollectionName> {
        self.removed.keys().filter(|name| !self.live.contains_key(*name))
    }

    /// Returns the highest removed incarnation of each name that has one.
    pub fn removals(&self) -> impl Iterator<Item = (&CollectionName, Incarnation)> {
        self.removed.iter().map(|(name, &incarnation)| (name, incarnation))
    }

    /// Adds or updates a collection, unless its incarnation has been removed. All earlier
    /// incarnations are marked as removed, because their removal records may arrive later.
    pub fn put(&mut self, mut collection: Collection) {
        if let Some(old) = self.live.get(&collection.name)
            && old.schema == collection.schema
        {
            // The old value may already be compiled.
            collection.schema.clone_from(&old.schema);
        }
        if !self.is_removed(&collection.name, collection.incarnation) {
            self.remove(&collection.name, collection.incarnation - 1);
            self.live.insert(collection.name.clone(), collection.into());
        }
    }

    /// Marks this incarnation and all earlier ones as removed. Incarnations start at 1, so 0 has no
    /// effect.
    pub fn remove(&mut self, name: &CollectionName, incarnation: Incarnation) {
        if incarnation > 0 && !self.is_removed(name, incarnation) {
            self.removed.insert(name.clone(), incarnation);
            self.live.remove(name);
        }
    }
}

/// A collection and its settings, as they are stored in the control topic and in exports.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collection {
    pub name: CollectionName,
    /// Starts at 1, and increases each time that a collection is created again under this name.
    pub incarnation: Incarnation,
    /// The field of an object that contains its id.
    pub id_field: String,
    /// How long superseded changes are kept.
    pub history: Period,
    /// How long deletes are kept before they are purged.
    pub tombstone_retention: Period,
    /// Whether the provider is still filling the collection. Tenants cannot read it meanwhile.
    pub loading: bool,
    /// The source that keeps the collection equal to a database table. It needs format level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<SourceClaim>,
    /// Whether only a credential that names the collection can see it. It needs format level 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub private: bool,
    /// How often `private` has been changed. Each change expires the account cursors that it affects.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub privacy_changes: u32,
    /// The current projections. They need format level 2.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub projections: BTreeMap<ProjectionName, Arc<StoredProjection>>,
    /// For each projection that has been removed or redefined, the last incarnation that was given up.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub retired_projections: BTreeMap<ProjectionName, Incarnation>,
    /// For each projection, how often it has been removed, redefined, hidden or shown for the credentials
    /// that name no collections. What happens while the collection is private does not count.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub public_projection_changes: BTreeMap<ProjectionName, u32>,
    /// The JSON Schema of the collection's objects. It needs format level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<Schema>,
    #[serde(default, skip_serializing_if = "SchemaMode::is_default")]
    pub schema_mode: SchemaMode,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

/// Records that a source has taken a collection over, and put it in the loading state for its snapshot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceClaim {
    /// The source's name.
    pub source: CollectionName,
    /// A random number, by which the source notices that another one had the collection in between.
    pub token: u32,
}

/// The settings to give a collection. A setting that is omitted keeps its current value.
#[derive(Debug, Clone, Default, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Settings)]
pub struct CollectionSettings {
    /// The field of an object that contains its id. The default for a new collection is `id`.
    pub id_field: Option<String>,
    /// How long superseded changes are kept, for example `90s`, `30d` or `forever`. The default for
    /// a new collection is `1h`.
    #[schema(value_type = Option<String>)]
    pub history: Option<Period>,
    /// How long deletes are kept before they are purged. It must be at least twice `history`. The
    /// default for a new collection is `forever`.
    #[schema(value_type = Option<String>)]
    pub tombstone_retention: Option<Period>,
    /// While this is true, tenants get 503 for all of the collection's feeds.
    pub loading: Option<bool>,
    /// A JSON Schema 2020-12 for the collection's objects, of up to 1 MiB. `null` removes the schema.
    #[serde(default, deserialize_with = "crate::schema::deserialize_present")]
    #[schema(value_type = Option<Object>)]
    pub schema: Option<Option<Schema>>,
    /// Whether an object that does not match the schema is refused (`enforce`, the default), or is
    /// applied and listed (`warn`).
    pub schema_mode: Option<SchemaMode>,
    /// While this is true, only a credential that names the collection in its `collections` can see it.
    /// The default for a new collection is `false`.
    pub private: Option<bool>,
    /// Projections to define, by name. `null` removes one, and those that are not named stay as they are.
    #[schema(value_type = Option<BTreeMap<String, Projection>>)]
    pub projections: Option<BTreeMap<ProjectionName, Option<Projection>>>,
    /// Makes the change fail instead of creating the collection.
    #[serde(skip)]
    pub must_exist: bool,
    /// Claims the collection for this source, and sets `loading`, unless the source already has it.
    #[serde(skip)]
    pub source: Option<CollectionName>,
}

/// What to do if new settings would shorten `history` or `tombstone_retention`, which destroys data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ShorteningPolicy {
    /// Fail with [`Error::NeedsConfirmation`].
    Refuse,
    /// Apply the shorter duration, because the caller has confirmed it.
    Confirmed,
    /// Keep the longer duration, and also keep an existing collection's `loading`, and keep a private
    /// one private. This is for settings from the configuration file: a node that starts with an outdated
    /// file must not undo later changes.
    Skip,
}

/// Checks that `tombstone_retention` is at least twice `history`. A bootstrap has to finish within
/// the difference between the two.
fn check_durations(history: &Period, retention: &Period) -> Result<(), String> {
    if retention.duration() < history.duration().saturating_mul(2) {
        let found = format!("it would be {retention}, with a history of {history}");
        return Err(format!("tombstone_retention must be at least twice history, but {found}"));
    }
    Ok(())
}

impl CollectionSettings {
    /// Returns whether the settings hide something from readers, which needs format level 2.
    pub fn restricts_readers(&self) -> bool {
        self.private == Some(true) || self.definitions().next().is_some()
    }

    fn definitions(&self) -> impl Iterator<Item = (&ProjectionName, &Projection)> {
        let changes = self.projections.iter().flatten();
        changes.filter_map(|(name, definition)| Some((name, definition.as_ref()?)))
    }

    /// Validates the settings as far as that is possible without knowing the current ones.
    pub fn check(&self) -> Result<(), String> {
        if self
            .id_field
            .as_ref()
            .is_some_and(|field| !(1..=MAX_ID_FIELD_BYTES).contains(&field.len()))
        {
            return Err(format!("id_field must be 1 to {MAX_ID_FIELD_BYTES} bytes"));
        }
        for (name, definition) in self.definitions() {
            definition.check().map_err(|error| format!("the projection {name}: {error}"))?;
        }
        if let (Some(history), Some(retention)) = (&self.history, &self.tombstone_retention) {
            check_durations(history, retention)?;
        }
        self.new_schema().map(Schema::compile).transpose()?;
        Ok(())
    }

    /// Returns the collection that results from applying these settings to the live collection
    /// `name`, or to the defaults if there is none. Nothing is stored.
    pub fn apply(
        self,
        name: &CollectionName,
        catalog: &Catalog,
        shortening: ShorteningPolicy,
    ) -> Result<Collection, Error> {
        self.check().map_err(Error::Invalid)?;
        let old = catalog.get(name).map(Arc::as_ref);
        if self.must_exist && old.is_none() {
            return Err(Error::Invalid(format!("the collection {name} has just been removed")));
        }
        let mut new = old.cloned().unwrap_or_else(|| Collection {
            name: name.clone(),
            incarnation: catalog.removed.get(name).unwrap_or(&0) + 1,
            id_field: "id".into(),
            history: Period::hours(1),
            tombstone_retention: Period::forever(),
            loading: false,
            claim: None,
            private: false,
            privacy_changes: 0,
            projections: BTreeMap::new(),
            retired_projections: BTreeMap::new(),
            public_projection_changes: BTreeMap::new(),
            schema: None,
            schema_mode: SchemaMode::default(),
        });
        self.apply_schema(&mut new);
        new.id_field = self.id_field.unwrap_or(new.id_field);
        new.change_projections(self.projections.unwrap_or_default()).map_err(Error::Invalid)?;
        if self.private == Some(!new.private)
            && !(new.private && shortening == ShorteningPolicy::Skip)
        {
            new.private = !new.private;
            new.privacy_changes += u32::from(old.is_some());
        }
        if let Some(old) = old {
            new.count_public_projection_changes(old);
        }
        if old.is_none() || shortening != ShorteningPolicy::Skip {
            new.loading = self.loading.unwrap_or(new.loading);
        }
        let current_source = new.claim.as_ref().map(|claim| &claim.source);
        if let Some(source) = self.source.filter(|source| current_source != Some(source)) {
            new.claim = Some(SourceClaim { source, token: rand::random() });
            new.loading = true;
        }
        for (setting, wanted, current) in [
            ("history", self.history, &mut new.history),
            ("tombstone_retention", self.tombstone_retention, &mut new.tombstone_retention),
        ] {
            let Some(wanted) = wanted else { continue };
            let is_shorter = old.is_some() && wanted.duration() < current.duration();
            match shortening {
                ShorteningPolicy::Refuse if is_shorter => {
                    return Err(Error::NeedsConfirmation {
                        setting,
                        current: current.clone(),
                        wanted,
                    });
                }
                ShorteningPolicy::Skip if is_shorter => {}
                _ => *current = wanted,
            }
        }
        check_durations(&new.history, &new.tombstone_retention).map_err(Error::Invalid)?;
        Ok(new)
    }
}
