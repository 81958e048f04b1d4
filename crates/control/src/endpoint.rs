//! Hint endpoints: the URLs that are notified when a tenant's feeds change.

use scrollgate_log::format::{Incarnation, original_incarnation};
use scrollgate_protocol::{CollectionName, Tenant, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{Catalog, Collection, CollectionScope, PrivateAccess, ProjectionName, Visibility};

/// A hint endpoint, as it is stored in the control topic and in exports.
///
/// The type does not implement `Debug`, because the secret and the URL must never be logged.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub id: String,
    pub tenant: Tenant,
    pub created_at: Timestamp,
    /// The secret with which hints are signed. Signing needs the secret itself, so unlike a key's
    /// secret it cannot be stored as a hash.
    pub secret: String,
    #[serde(rename = "terms")]
    pub options: EndpointOptions,
}

/// The properties of an endpoint that come from the request which created it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndpointOptions {
    pub url: String,
    /// The collections whose changes cause a hint.
    pub collections: CollectionScope,
    pub body: HintBody,
    /// The id of the key that created the endpoint, if a key did. The endpoint is live only while
    /// that key is neither revoked nor expired.
    pub key: Option<String>,
    /// If set, only changes to this projection's feeds cause a hint. It needs format level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub projection: Option<ProjectionName>,
    /// Whether `collections` was chosen by a credential that names none itself. Such a credential loses
    /// sight of a collection that becomes private, and so must its endpoint.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub omits_private: bool,
}

impl EndpointOptions {
    /// Returns the lowest format level at which every node enforces these options.
    pub fn format_level(&self) -> u8 {
        if self.projection.is_some() { 2 } else { 1 }
    }

    /// Returns the incarnation of the collection's feeds whose changes cause a hint, or `None` if the
    /// endpoint does not cover the collection.
    pub fn incarnation_of(&self, collection: &Collection) -> Option<Incarnation> {
        self.incarnation_through(self.projection.as_ref(), collection)
    }

    fn incarnation_through(
        &self,
        projection: Option<&ProjectionName>,
        collection: &Collection,
    ) -> Option<Incarnation> {
        let private =
            if self.omits_private { PrivateAccess::Never } else { PrivateAccess::IfNamed };
        Visibility { collections: &self.collections, projection, private }
            .incarnation_of(collection)
    }

    /// Returns whether a change to this incarnation's feeds causes a hint. That includes the feeds which
    /// the endpoint covered until their collection or projection was removed.
    pub fn watches(&self, catalog: &Catalog, name: &CollectionName, changed: Incarnation) -> bool {
        let original = original_incarnation(changed);
        let Some(collection) = catalog.settings(name, original) else {
            return catalog.is_removed(name, original)
                && (self.projection.is_none() && changed == original)
                && self.collections.as_ref().is_none_or(|names| names.contains(name));
        };
        let removed_projection = || {
            self.incarnation_through(None, collection)?;
            collection.retired_projections.get(self.projection.as_ref()?).copied()
        };
        self.incarnation_of(collection).or_else(removed_projection) == Some(changed)
    }
}

/// The body that is sent with each hint.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum HintBody {
    /// No body.
    #[default]
    Empty,
    /// The body `{}`, for signature verification libraries that require a JSON body.
    Json,
}

/// Identifies an endpoint.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct EndpointId {
    pub tenant: Tenant,
    pub id: String,
}

impl EndpointId {
    /// Returns the key of the endpoint's record. The tenant comes last, because it may contain `/`.
    pub fn to_record_key(&self) -> String {
        format!("endpoint/{}/{}", self.id, self.tenant)
    }

    /// Parses a record's key. Returns `None` if it is not the key of an endpoint.
    pub fn from_record_key(key: &[u8]) -> Option<Self> {
        let (id, tenant) = str::from_utf8(key).ok()?.strip_prefix("endpoint/")?.split_once('/')?;
        Some(Self { tenant: tenant.parse().ok()?, id: id.into() })
    }
}

impl Endpoint {
    pub fn endpoint_id(&self) -> EndpointId {
        EndpointId { tenant: self.tenant.clone(), id: self.id.clone() }
    }

    /// Returns whether a change in `collection` can cause a hint to this endpoint.
    pub fn covers(&self, collection: &Collection) -> bool {
        self.options.incarnation_of(collection).is_some()
    }
}
