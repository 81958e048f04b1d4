use std::{collections::BTreeSet, ops::Deref};

use data_encoding::HEXLOWER;
use scrollgate_protocol::{CollectionName, Tenant, Timestamp};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

/// Lets secret scanners recognise a key.
const SECRET_PREFIX: &str = "sgk_";
const LABEL_BYTES: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    /// Starts with the time, so that ids sort by age.
    pub id: String,
    pub tenant: Tenant,
    /// The secret's SHA-256. The secret is random, so a slow hash would add nothing.
    pub hash: String,
    pub created_at: Timestamp,
    pub terms: KeyTerms,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyTerms {
    pub label: Option<String>,
    /// `None` is every collection, also those made later.
    pub collections: Option<BTreeSet<CollectionName>>,
    pub expires_at: Option<Timestamp>,
}

impl Key {
    pub(crate) fn mint(tenant: Tenant, terms: KeyTerms) -> Result<(Self, SecretString), String> {
        if terms.label.as_ref().is_some_and(|label| label.len() > LABEL_BYTES) {
            return Err(format!("label is longer than the limit of {LABEL_BYTES} bytes"));
        }
        let created_at = Timestamp::now();
        let id = format!("key_{:012x}{:012x}", created_at.0, rand::random::<u64>() >> 16);
        let secret = format!("{SECRET_PREFIX}{}", HEXLOWER.encode(&rand::random::<[u8; 24]>()));
        Ok((Self { id, tenant, hash: sha256(&secret), created_at, terms }, secret.into()))
    }

    pub fn may_read(&self, collection: &str) -> bool {
        self.terms.collections.as_ref().is_none_or(|allowed| allowed.contains(collection))
    }
}

/// `None` for what cannot be a key, so that it costs no question to the log.
pub(crate) fn hash(secret: &str) -> Option<String> {
    secret.starts_with(SECRET_PREFIX).then(|| sha256(secret))
}

fn sha256(secret: &str) -> String {
    HEXLOWER.encode(&Sha256::digest(secret))
}

/// A key that will tell of its revocation.
#[derive(Debug)]
pub struct LiveKey {
    pub(crate) key: Key,
    pub(crate) revoked: CancellationToken,
}

impl LiveKey {
    pub fn is_valid(&self) -> bool {
        !self.revoked.is_cancelled() && self.terms.expires_at.is_none_or(|at| Timestamp::now() < at)
    }

    /// Waits until the key expires or is revoked.
    pub async fn ended(&self) {
        match self.terms.expires_at {
            Some(at) => {
                let lifetime = at.since(Timestamp::now());
                let _ = tokio::time::timeout(lifetime, self.revoked.cancelled()).await;
            }
            None => self.revoked.cancelled().await,
        }
    }
}

impl Deref for LiveKey {
    type Target = Key;

    fn deref(&self) -> &Key {
        &self.key
    }
}
