//! Keys: the credentials that scrollgate issues to tenants.

use std::sync::Arc;

use data_encoding::HEXLOWER;
use scrollgate_protocol::{Tenant, Timestamp};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{CollectionScope, Grant, PrivateAccess, ProjectionName, new_id};

/// The start of every key's secret. It lets secret scanners recognise a leaked key.
const SECRET_PREFIX: &str = "sgk_";
const MAX_LABEL_BYTES: usize = 256;

/// A key, as it is stored in the control topic and in exports. It does not contain the secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    pub id: String,
    pub tenant: Tenant,
    /// The SHA-256 of the secret, in hexadecimal. The secret has 192 random bits, so a slow password
    /// hash would add no protection.
    pub hash: String,
    pub created_at: Timestamp,
    #[serde(rename = "terms")]
    pub options: KeyOptions,
}

/// The properties that the provider chooses for a key. [`Grant`] describes the restrictions.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyOptions {
    /// Free text that helps people to identify the key.
    pub label: Option<String>,
    pub collections: CollectionScope,
    pub expires_at: Option<Timestamp>,
    pub history_from: Option<Timestamp>,
    /// It needs format level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub projection: Option<ProjectionName>,
    /// Whether `collections` was chosen by a portal token that names none itself. Such a token loses
    /// sight of a collection that becomes private, and so must its key. It needs format level 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub omits_private: bool,
}

impl KeyOptions {
    /// Returns the lowest format level at which every node enforces these options.
    pub fn format_level(&self) -> u8 {
        if self.projection.is_some() || self.omits_private { 2 } else { 1 }
    }
}

impl Key {
    /// Generates a key and its secret. The error is a message that says which option is invalid.
    pub(crate) fn generate(
        tenant: Tenant,
        options: KeyOptions,
    ) -> Result<(Self, SecretString), String> {
        if options.label.as_ref().is_some_and(|label| label.len() > MAX_LABEL_BYTES) {
            return Err(format!("label is longer than the limit of {MAX_LABEL_BYTES} bytes"));
        }
        let (id, created_at) = new_id("key");
        let secret = format!("{SECRET_PREFIX}{}", HEXLOWER.encode(&rand::random::<[u8; 24]>()));
        Ok((Self { id, tenant, hash: hash_secret(&secret), created_at, options }, secret.into()))
    }

    /// Returns whether a credential has the form of a key's secret. Other credentials, such as JWTs,
    /// are issued by the provider.
    pub fn has_key_prefix(credential: &str) -> bool {
        credential.starts_with(SECRET_PREFIX)
    }
}

pub(crate) fn hash_secret(secret: &str) -> String {
    HEXLOWER.encode(&Sha256::digest(secret))
}

/// A key that has been loaded into the local copy. All requests that use the key share its grant,
/// through which they are notified if the key is revoked.
#[derive(Debug)]
pub struct ActiveKey {
    pub key: Key,
    pub grant: Arc<Grant>,
}

impl From<Key> for ActiveKey {
    fn from(key: Key) -> Self {
        let KeyOptions { collections, expires_at, history_from, projection, omits_private, .. } =
            key.options.clone();
        let grant = Grant {
            collections,
            expires_at,
            history_from,
            projection,
            private: if omits_private { PrivateAccess::Never } else { PrivateAccess::IfNamed },
            ..Grant::unlimited(key.tenant.clone())
        };
        Self { key, grant: grant.into() }
    }
}
