//! Portal tokens: short-lived credentials with which a tenant manages its own keys.
//!
//! A provider may create a token for every page view, so tokens are not stored. A token consists of its
//! [`Claims`] and their HMAC. Only the signing keys are in the control topic.
//!
//! A token states how often its tenant had been erased when it was issued. Any later erasure ends it.

use std::{collections::BTreeMap, time::Duration};

use data_encoding::{BASE64URL_NOPAD, HEXLOWER};
use foldhash::HashMap;
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::Mutex;
use scrollgate_log::NotCaughtUp;
use scrollgate_protocol::{Tenant, Timestamp};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use tokio_util::sync::CancellationToken;

use crate::{
    CollectionScope, Control, Error, Grant, ProjectionName, new_id,
    partner::{PartnerRecord, Partners},
    state::{ControlRecord, ControlState},
};

/// It extends the prefix of keys, so that secret scanners find a token too, and so that no release
/// sends one to the provider's forward endpoint.
const TOKEN_PREFIX: &str = "sgk_portal_";
const DEFAULT_LIFETIME: Duration = Duration::from_hours(1);
const MAX_LIFETIME_DAYS: u64 = 7;
const MAX_LIFETIME: Duration = Duration::from_hours(MAX_LIFETIME_DAYS * 24);
/// How long after its creation a signing key's tokens may be valid. This limits what an old copy of the
/// control topic is good for.
const SIGNING_KEY_LIFETIME: Duration = Duration::from_hours(30 * 24);

/// What the provider chooses for a portal token.
pub struct PortalOptions {
    pub collections: CollectionScope,
    pub projection: Option<ProjectionName>,
    pub expires_at: Option<Timestamp>,
}

/// A portal token that has just been created.
pub struct PortalToken {
    /// See [`PortalSession::id`].
    pub id: String,
    pub secret: SecretString,
    pub expires_at: Timestamp,
}

/// A valid portal token.
pub struct PortalSession {
    /// Identifies the token in events. It is not a secret.
    pub id: String,
    pub grant: Grant,
}

impl PortalSession {
    /// Returns whether a credential has the form of a portal token.
    pub fn has_token_prefix(credential: &str) -> bool {
        credential.starts_with(TOKEN_PREFIX)
    }
}

/// A key that signs portal tokens. This is a stored format of level 2.
///
/// The type does not implement `Debug`, because the secret must never be logged.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SigningKey {
    pub id: String,
    created_at: Timestamp,
    secret: String,
}

impl SigningKey {
    fn generate() -> Self {
        let (id, created_at) = new_id("sign");
        Self { id, created_at, secret: HEXLOWER.encode(&rand::random::<[u8; 32]>()) }
    }

    fn is_valid_until(&self, time: Timestamp) -> bool {
        time.since(self.created_at) <= SIGNING_KEY_LIFETIME
    }

    fn mac(&self, encoded_claims: &str) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(self.secret.as_bytes());
        mac.expect("HMAC accepts a key of any length").chain_update(encoded_claims)
    }

    fn sign(&self, claims: &Claims) -> String {
        let json = serde_json::to_vec(claims).expect("the claims have only string keys");
        let encoded = BASE64URL_NOPAD.encode(&json);
        let signature = BASE64URL_NOPAD.encode(&self.mac(&encoded).finalize().into_bytes());
        format!("{TOKEN_PREFIX}{encoded}.{signature}")
    }
}

/// The contents of a token. Unknown fields are refused, because one could be a later release's
/// restriction.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Claims {
    id: String,
    signing_key: String,
    tenant: Tenant,
    /// The number of the tenant's last erasure, or 0.
    erasure: u64,
    expires_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    collections: CollectionScope,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    projection: Option<ProjectionName>,
}

/// A token that has been decoded, but whose signature has not been checked.
struct UnverifiedToken<'a> {
    encoded_claims: &'a str,
    claims: Claims,
    signature: Vec<u8>,
}

impl<'a> UnverifiedToken<'a> {
    fn parse(token: &'a str) -> Option<Self> {
        let decode = |text: &str| BASE64URL_NOPAD.decode(text.as_bytes()).ok();
        let (encoded_claims, signature) = token.strip_prefix(TOKEN_PREFIX)?.split_once('.')?;
        let claims = serde_json::from_slice(&decode(encoded_claims)?).ok()?;
        Some(Self { encoded_claims, claims, signature: decode(signature)? })
    }

    fn verify(&self, state: &ControlState) -> Option<PortalSession> {
        let Claims { id, signing_key, tenant, erasure, expires_at, collections, projection } =
            &self.claims;
        let key = state.portal.signing_keys.get(signing_key)?;
        key.mac(self.encoded_claims).verify_slice(&self.signature).ok()?;
        if !key.is_valid_until(*expires_at) || *erasure != state.partners.last_erasure(tenant) {
            return None;
        }
        let grant = Grant {
            collections: collections.clone(),
            projection: projection.clone(),
            expires_at: Some(*expires_at),
            revoked: state.portal.revocation_of(tenant, *expires_at),
            ..Grant::unlimited(tenant.clone())
        };
        Some(PortalSession { id: id.clone(), grant })
    }
}

/// The portal's part of a node's copy of the control topic.
#[derive(Default)]
pub struct PortalState {
    /// Nodes can create keys at the same time, and all of those keys are valid.
    signing_keys: BTreeMap<String, SigningKey>,
    /// For each tenant whose tokens this node has accepted: what revokes their grants, and when the
    /// last of them expires.
    in_use: Mutex<HashMap<Tenant, (CancellationToken, Timestamp)>>,
}

impl PortalState {
    pub fn add_signing_key(&mut self, key: SigningKey) {
        self.signing_keys.insert(key.id.clone(), key);
    }

    pub fn to_records(&self) -> impl Iterator<Item = ControlRecord> {
        self.signing_keys.values().cloned().map(ControlRecord::PortalSigningKey)
    }

    /// If `record` is an erasure that `partners` has not applied yet, revokes the grants that its tenant's
    /// tokens have been given. That ends their streams.
    pub fn apply_erasure(&mut self, record: &PartnerRecord, partners: &Partners) {
        if let PartnerRecord::Erasure { tenant, number } = record
            && *number > partners.last_erasure(tenant)
            && let Some((revoked, _)) = self.in_use.get_mut().remove(tenant)
        {
            revoked.cancel();
        }
    }

    pub fn revoke_grants(&self) {
        for (revoked, _) in self.in_use.lock().values() {
            revoked.cancel();
        }
    }

    fn revocation_of(&self, tenant: &Tenant, expires_at: Timestamp) -> CancellationToken {
        let mut in_use = self.in_use.lock();
        // Drop the expired entries before the map would grow. Reserving room afterwards keeps this rare.
        if in_use.len() == in_use.capacity() {
            let now = Timestamp::now();
            in_use.retain(|_, (_, last_expiry)| *last_expiry > now);
            let remaining = in_use.len();
            in_use.reserve(remaining);
        }
        let (revoked, last_expiry) = in_use.entry(tenant.clone()).or_default();
        *last_expiry = expires_at.max(*last_expiry);
        revoked.clone()
    }
}

impl Control {
    /// Creates a portal token. Nothing is stored, except for a new signing key once a month.
    pub async fn issue_portal_token(
        &self,
        tenant: Tenant,
        PortalOptions { collections, projection, expires_at }: PortalOptions,
    ) -> Result<PortalToken, Error> {
        self.require_level(2).await?;
        let now = Timestamp::now();
        let expires_at =
            expires_at.unwrap_or(Timestamp(now.0 + DEFAULT_LIFETIME.as_millis() as u64));
        if expires_at <= now || expires_at.since(now) > MAX_LIFETIME {
            return Err(Error::Invalid(format!(
                "expires_at must be in the future, and at most {MAX_LIFETIME_DAYS} days away, \
                 because a portal token cannot be revoked"
            )));
        }
        self.catch_up().await?;
        let key = self.signing_key_until(expires_at).await?;
        let claims = Claims {
            id: format!("{:016x}", rand::random::<u64>()),
            signing_key: key.id.clone(),
            erasure: self.copy.read().state.partners.last_erasure(&tenant),
            tenant,
            expires_at,
            collections,
            projection,
        };
        Ok(PortalToken { secret: key.sign(&claims).into(), id: claims.id, expires_at })
    }

    /// Returns a stored signing key that stays valid until `time`, and creates one if there is none.
    async fn signing_key_until(&self, time: Timestamp) -> Result<SigningKey, Error> {
        let newest = self.copy.read().state.portal.signing_keys.values().next_back().cloned();
        if let Some(key) = newest.filter(|key| key.is_valid_until(time)) {
            return Ok(key);
        }
        let key = SigningKey::generate();
        self.append(ControlRecord::PortalSigningKey(key.clone()).to_record()).await?;
        Ok(key)
    }

    /// Returns a portal token's session, or `None` if the token is forged or has ended.
    pub async fn authenticate_portal(
        &self,
        token: &str,
    ) -> Result<Option<PortalSession>, NotCaughtUp> {
        let Some(token) = UnverifiedToken::parse(token) else { return Ok(None) };
        let session = self.find(|state| token.verify(state)).await?;
        Ok(session.filter(|session| session.grant.is_valid()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signing_key() -> SigningKey {
        SigningKey { id: "sign_1".into(), created_at: Timestamp(1000), secret: "ab".into() }
    }

    fn token_until(expires_at: Timestamp) -> String {
        signing_key().sign(&Claims {
            id: "1".into(),
            signing_key: "sign_1".into(),
            tenant: "acme".parse().unwrap(),
            erasure: 0,
            expires_at,
            collections: None,
            projection: None,
        })
    }

    #[test]
    fn stored_format_of_a_portal_signing_key() {
        let record = ControlRecord::PortalSigningKey(signing_key()).to_record();
        assert_eq!((&record.key[..], &record.header[..]), (&b"portal/sign_1"[..], &[2][..]));
        insta::assert_snapshot!(
            String::from_utf8_lossy(&record.value.unwrap()),
            @r#"{"kind":"portal_signing_key","id":"sign_1","created_at":"1970-01-01T00:00:01.000Z","secret":"ab"}"#
        );
    }

    #[test]
    fn a_portal_token_cannot_outlive_its_signing_key() {
        let mut state = ControlState::default();
        state.portal.add_signing_key(signing_key());
        let is_accepted = |days: u64| {
            let token = token_until(Timestamp(days * 86_400_000));
            UnverifiedToken::parse(&token).unwrap().verify(&state).is_some()
        };
        assert_eq!([30, 31].map(is_accepted), [true, false]);
    }
}
