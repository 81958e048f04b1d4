//! Projections, which are named subsets of a collection's objects and of their members.
//!
//! The lane writers store a projection's objects in *projected feeds*. Those share the collection's
//! topic, under an incarnation that is new for each definition. So a projected feed has its own record
//! keys, checksum and epoch, and a replaced definition is cleaned up like a removed collection.

mod document;
mod fingerprint;
mod projector;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use scrollgate_log::format::{Incarnation, projected_incarnation};
use scrollgate_protocol::{CollectionName, limits::KIB};
use serde::{Deserialize, Serialize};

use crate::{Collection, CollectionScope, PrivateAccess};
pub use projector::Projector;

/// The maximum number of projections of one collection. Each one can add a record for every change.
const MAX_PROJECTIONS: usize = 16;
/// The maximum number of different names that a collection's projections can have had.
const MAX_NAMES: usize = 1_000;
/// The maximum size of a definition as JSON.
const MAX_DEFINITION_BYTES: usize = 16 * KIB;

/// The name of a projection, which follows the same rules as that of a collection.
pub type ProjectionName = CollectionName;

/// Selects objects and their members. Every path is a JSON Pointer into the original object, in which
/// `*` stands for every element of an array.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Projection {
    /// Keeps only these members. An object that leads to them is left out if it has none of them,
    /// unless it is an element of an array. By default all members are kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub include: Option<Vec<String>>,
    /// Removes these members, even if `include` has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<String>,
    /// Moves each member that is kept to a new path, and replaces whatever is there. The two paths must
    /// be equal up to their last `*`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rename: BTreeMap<String, String>,
    /// Keeps an object only if the value at each path is in that path's list.
    #[serde(default, rename = "where", skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = Object)]
    pub r#where: BTreeMap<String, Vec<serde_json::Value>>,
    /// Whether the lines keep the `meta` of their changes. The default is `false`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub meta: bool,
}

impl Projection {
    /// Validates the definition. The error says what is wrong.
    pub fn check(&self) -> Result<(), String> {
        let json = serde_json::to_vec(self).expect("a definition has only string keys");
        if json.len() > MAX_DEFINITION_BYTES {
            return Err("the definition is larger than the limit of 16 KiB".into());
        }
        Projector::new(self).map(drop)
    }
}

/// One definition of a projection, as it is stored with its collection.
#[derive(Debug, Serialize, Deserialize)]
pub struct StoredProjection {
    /// The incarnation of this definition's projected feeds.
    pub incarnation: Incarnation,
    /// A random number. It tells two definitions apart that have the same incarnation, because the
    /// control topic was restored between them.
    pub token: u32,
    pub definition: Projection,
    #[serde(skip)]
    projector: OnceLock<Projector>,
}

impl PartialEq for StoredProjection {
    fn eq(&self, other: &Self) -> bool {
        (self.incarnation, self.token, &self.definition)
            == (other.incarnation, other.token, &other.definition)
    }
}

impl Eq for StoredProjection {}

impl StoredProjection {
    /// Returns the parsed definition. An invalid one, which only another program can have stored, keeps
    /// no object.
    pub fn projector(&self) -> &Projector {
        self.projector.get_or_init(|| {
            Projector::new(&self.definition).unwrap_or_else(|_| Projector::matching_nothing())
        })
    }
}

/// What a credential or a hint endpoint may see of the collections.
#[derive(Debug, Clone, Copy)]
pub struct Visibility<'a> {
    /// The collections that it names.
    pub collections: &'a CollectionScope,
    pub projection: Option<&'a ProjectionName>,
    pub private: PrivateAccess,
}

impl Visibility<'_> {
    /// Returns whether a collection within the scope stays visible while it is private.
    pub fn sees_private(self) -> bool {
        match self.private {
            PrivateAccess::Never => false,
            PrivateAccess::IfNamed => self.collections.is_some(),
            PrivateAccess::Always => true,
        }
    }

    /// Returns the incarnation of the feeds that are read for `collection`, or `None` if the collection
    /// is hidden: it is outside the scope, it is private, or it lacks the projection.
    pub fn incarnation_of(self, collection: &Collection) -> Option<Incarnation> {
        let is_allowed =
            self.collections.as_ref().is_none_or(|names| names.contains(&collection.name))
                && (self.sees_private() || !collection.private);
        let incarnation = match self.projection {
            Some(name) => collection.projections.get(name)?.incarnation,
            None => collection.incarnation,
        };
        is_allowed.then_some(incarnation)
    }
}

impl Collection {
    /// Returns the current definition of the projection `name`.
    pub fn projection(&self, name: &str) -> Option<&Projection> {
        self.projections.get(name).map(|stored| &stored.definition)
    }

    /// Returns the current projection whose feeds have this incarnation.
    pub fn projection_at(&self, incarnation: Incarnation) -> Option<&Arc<StoredProjection>> {
        self.projections.values().find(|stored| stored.incarnation == incarnation)
    }

    /// Returns the highest incarnation that one of the collection's projections has ever had, or 0.
    pub(crate) fn last_projected_incarnation(&self) -> Incarnation {
        let current = self.projections.values().map(|stored| stored.incarnation);
        current.chain(self.retired_projections.values().copied()).max().unwrap_or(0)
    }

    /// Updates `public_projection_changes` for the step from the settings `old` to these. A new projection
    /// does not count, because its objects arrive as lines.
    pub(crate) fn count_public_projection_changes(&mut self, old: &Self) {
        for name in old.projections.keys() {
            let reader = Visibility {
                collections: &None,
                projection: Some(name),
                private: PrivateAccess::Never,
            };
            if reader.incarnation_of(old) != reader.incarnation_of(self) {
                *self.public_projection_changes.entry(name.clone()).or_default() += 1;
            }
        }
    }

    /// Returns the settings to remember after the collection's removal, or `None` if they never hid it
    /// from anyone or gave it a projection. The schema and the definitions are left out.
    pub(crate) fn last_settings(&self) -> Option<Self> {
        let without_definition = |stored: &StoredProjection| StoredProjection {
            incarnation: stored.incarnation,
            token: stored.token,
            definition: Projection::default(),
            projector: OnceLock::new(),
        };
        let projections = self.projections.iter();
        let projections =
            projections.map(|(name, stored)| (name.clone(), without_definition(stored).into()));
        let was_restricted =
            self.private || self.privacy_changes > 0 || self.last_projected_incarnation() > 0;
        was_restricted.then(|| Self {
            projections: projections.collect(),
            schema: None,
            ..self.clone()
        })
    }

    /// Defines each projection in `changes`, or removes it if it has no definition. Then validates all
    /// projections against the collection's other settings.
    pub(crate) fn change_projections(
        &mut self,
        changes: BTreeMap<ProjectionName, Option<Projection>>,
    ) -> Result<(), String> {
        for (name, definition) in changes {
            let wanted = definition.as_ref().map(Projector::new).transpose()?;
            if wanted.as_ref() == self.projections.get(&name).map(|stored| stored.projector()) {
                continue;
            }
            if let Some(old) = self.projections.remove(&name) {
                self.retired_projections.insert(name.clone(), old.incarnation);
            }
            let Some(definition) = definition else { continue };
            let incarnation =
                projected_incarnation(self.incarnation, self.last_projected_incarnation())
                    .filter(|_| {
                        self.retired_projections.len() < MAX_NAMES
                            || self.retired_projections.contains_key(&name)
                    })
                    .ok_or("this collection has had too many projections; use a new collection")?;
            let stored = StoredProjection {
                incarnation,
                token: rand::random(),
                definition,
                projector: OnceLock::new(),
            };
            self.projections.insert(name, stored.into());
        }
        if self.projections.len() > MAX_PROJECTIONS {
            return Err(format!("a collection can have at most {MAX_PROJECTIONS} projections"));
        }
        let id_field = &self.id_field;
        match self.projections.iter().find(|(_, stored)| !stored.projector().keeps(id_field)) {
            Some((name, _)) => Err(format!(
                "the projection {name} cannot hide the id field {id_field:?}, because every line has \
                 the id as its `object_id`; add the field to `include`, and keep it out of `exclude`"
            )),
            None => Ok(()),
        }
    }
}
