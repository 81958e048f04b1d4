//! The permissions of a credential, in the same form for every kind of credential.

use std::collections::BTreeSet;

use scrollgate_log::format::Incarnation;
use scrollgate_protocol::{CollectionName, Tenant, Timestamp};
use tokio_util::sync::CancellationToken;

use crate::{Collection, ProjectionName, Visibility};

/// A set of collections. `None` means all collections, including those that are created later.
pub type CollectionScope = Option<BTreeSet<CollectionName>>;

/// Which private collections a credential sees.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PrivateAccess {
    /// None, even if it names them.
    Never,
    /// Those that it names.
    IfNamed,
    /// All of them, as only the provider does.
    Always,
}

/// What a credential may read, and until when.
#[derive(Debug, Clone)]
pub struct Grant {
    pub tenant: Tenant,
    pub collections: CollectionScope,
    pub expires_at: Option<Timestamp>,
    /// A change from before this time is served only while it is the latest for its id.
    pub history_from: Option<Timestamp>,
    /// If set, the credential reads this projection, of only the collections that define it.
    pub projection: Option<ProjectionName>,
    pub private: PrivateAccess,
    /// What the provider calls the holder of a JWT or a forward credential. It affects no permission.
    pub holder: Option<String>,
    /// Cancelled when the credential is revoked.
    pub revoked: CancellationToken,
}

impl Grant {
    /// Creates a grant for all of the tenant's collections that are not private. It never expires.
    pub fn unlimited(tenant: Tenant) -> Self {
        Self {
            tenant,
            collections: None,
            expires_at: None,
            history_from: None,
            projection: None,
            private: PrivateAccess::IfNamed,
            holder: None,
            revoked: CancellationToken::new(),
        }
    }

    /// Returns whether the credential may see the collection, given its scope, its projection and the
    /// collection's `private` setting.
    pub fn sees(&self, collection: &Collection) -> bool {
        self.incarnation_of(collection).is_some()
    }

    /// Returns the incarnation of the feeds that the credential reads for the collection, or `None` if it
    /// may not see the collection.
    pub fn incarnation_of(&self, collection: &Collection) -> Option<Incarnation> {
        self.visibility().incarnation_of(collection)
    }

    pub fn visibility(&self) -> Visibility<'_> {
        let Self { collections, projection, private, .. } = self;
        Visibility { collections, projection: projection.as_ref(), private: *private }
    }

    /// Returns whether the name is within `collections`. That is necessary for [`Self::sees`], but not
    /// sufficient.
    pub fn may_read(&self, collection: &str) -> bool {
        self.collections.as_ref().is_none_or(|allowed| allowed.contains(collection))
    }

    /// Returns whether the grant allows every collection in `scope`.
    pub fn covers(&self, scope: &CollectionScope) -> bool {
        let Some(allowed) = &self.collections else { return true };
        scope.as_ref().is_some_and(|scope| scope.is_subset(allowed))
    }

    /// Returns whether the grant is neither revoked nor expired.
    pub fn is_valid(&self) -> bool {
        !self.revoked.is_cancelled()
            && self.expires_at.is_none_or(|expiry| Timestamp::now() < expiry)
    }

    /// Waits until the grant expires or is revoked.
    pub async fn invalidated(&self) {
        match self.expires_at {
            Some(expiry) => {
                let remaining = expiry.since(Timestamp::now());
                let _ = tokio::time::timeout(remaining, self.revoked.cancelled()).await;
            }
            None => self.revoked.cancelled().await,
        }
    }
}
