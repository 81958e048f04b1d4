//! Verifies the JWTs that the provider issues to its tenants, and converts their claims into
//! grants.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jsonwebtoken::{
    Algorithm::{self, ES256, ES384, EdDSA, PS256, PS384, PS512, RS256, RS384, RS512},
    Header, TokenData, Validation,
    dangerous::insecure_decode,
    errors::ErrorKind,
};
use moka::future::Cache;
use scrollgate_control::Grant;
use scrollgate_protocol::Timestamp;
use scrollgate_runtime::TaskGroup;
use scrollgate_web::{Code, Problem};
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::{
    claims::ClaimName,
    jwks::Jwks,
    remote::{self, HttpUrl},
};

/// Only public-key algorithms are accepted. With a shared secret (HMAC), anyone who can read the
/// JWKS could sign tokens.
const ACCEPTED_ALGORITHMS: [Algorithm; 9] =
    [RS256, RS384, RS512, PS256, PS384, PS512, ES256, ES384, EdDSA];

/// The `[auth.jwt]` table of the configuration file.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct JwtSettings {
    jwks_url: HttpUrl,
    issuer: String,
    audience: String,
    /// The claim that must contain `audience`, if that is not `aud`.
    audience_claim: Option<ClaimName>,
    tenant_claim: ClaimName,
    /// The claim that lists the readable collections.
    collections_claim: Option<ClaimName>,
    /// Whether a token without `collections_claim` reads nothing, instead of every collection.
    #[serde(default)]
    collections_required: bool,
    /// The claim that names the projection. A token without it reads the original objects.
    projection_claim: Option<ClaimName>,
}

/// [`JwtSettings`] that have been checked against each other.
#[derive(Clone, Deserialize)]
#[serde(try_from = "JwtSettings")]
pub struct ValidJwtSettings(JwtSettings);

impl TryFrom<JwtSettings> for ValidJwtSettings {
    type Error = &'static str;

    fn try_from(settings: JwtSettings) -> Result<Self, Self::Error> {
        if settings.collections_required && settings.collections_claim.is_none() {
            return Err(
                "collections_required needs collections_claim, or no token could read anything",
            );
        }
        Ok(Self(settings))
    }
}

/// Verifies JWTs against the provider's signing keys.
pub struct JwtVerifier {
    settings: JwtSettings,
    jwks: Arc<Jwks>,
    /// The grants of verified tokens, by the token's SHA-256 hash. They are cached because
    /// verifying a signature costs more than serving a page.
    verified: Cache<[u8; 32], Arc<Grant>>,
}

/// Creates a 401 problem. `reason` completes a sentence that starts with "the token".
fn invalid_token(reason: impl std::fmt::Display) -> Problem {
    Code::Unauthorized.because(format_args!("the token {reason}; ask the provider for a new one"))
}

impl JwtVerifier {
    /// Creates the verifier, and starts the task that refreshes the signing keys.
    pub fn start(
        ValidJwtSettings(settings): ValidJwtSettings,
        tasks: &TaskGroup,
    ) -> reqwest::Result<Self> {
        let jwks = Arc::new(Jwks::new(settings.jwks_url.clone())?);
        tasks.spawn("JWKS", Arc::clone(&jwks).refresh_periodically());
        let verified = Cache::builder()
            .max_capacity(remote::MAX_CACHED_CREDENTIALS)
            .time_to_idle(Duration::from_mins(5))
            .build();
        Ok(Self { settings, jwks, verified })
    }

    /// Returns the token's grant or the reason for refusing it, or `None` if the token is not a
    /// JWT.
    pub async fn check(&self, token: &str) -> Option<Result<Arc<Grant>, Problem>> {
        let hash = Sha256::digest(token).into();
        if let Some(grant) = self.verified.get(&hash).await.filter(|grant| grant.is_valid()) {
            return Some(Ok(grant));
        }
        let unverified = insecure_decode(token).ok()?;
        let grant = self.verify(token, unverified).await.map(Arc::new);
        if let Ok(grant) = &grant {
            self.verified.insert(hash, Arc::clone(grant)).await;
        }
        Some(grant)
    }

    /// Verifies a token that is not cached, and fetches the JWKS again if no known key has signed
    /// it.
    async fn verify(&self, token: &str, unverified: TokenData<Value>) -> Result<Grant, Problem> {
        let TokenData { header, claims } = unverified;
        if !ACCEPTED_ALGORITHMS.contains(&header.alg) || header.crit.is_some() {
            return Err(invalid_token("uses an algorithm or an extension that is not accepted"));
        }
        if claims["iss"] != self.settings.issuer {
            return Err(invalid_token("is from another issuer"));
        }
        if let Some(result) = self.verify_with_known_keys(token, &header) {
            return result;
        }
        let keys_are_current = self.jwks.refresh_for_unknown_key().await;
        match self.verify_with_known_keys(token, &header) {
            Some(result) => result,
            None if keys_are_current => {
                Err(invalid_token("is not signed by one of the provider's keys"))
            }
            // The token may be valid, and signed by a new key that could not be fetched.
            None => Err(Problem::retry_later("the provider's signing keys cannot be fetched")),
        }
    }

    /// Verifies the token's signature and claims. Returns `None` if no known key has signed it.
    fn verify_with_known_keys(
        &self,
        token: &str,
        header: &Header,
    ) -> Option<Result<Grant, Problem>> {
        let mut validation = Validation::new(header.alg);
        if self.settings.audience_claim.is_some() {
            validation.validate_aud = false;
        } else {
            validation.set_audience(&[&self.settings.audience]);
            validation.set_required_spec_claims(&["exp", "aud"]);
        }
        validation.validate_nbf = true;
        self.jwks.candidate_keys(header.kid.as_deref()).iter().find_map(|signing_key| {
            let error = match jsonwebtoken::decode(token, &signing_key.key, &validation) {
                Ok(verified) => {
                    return Some(self.grant_from_claims(&verified.claims, &signing_key.withdrawn));
                }
                Err(error) => error.into_kind(),
            };
            Some(Err(match error {
                ErrorKind::ExpiredSignature => invalid_token("has expired"),
                ErrorKind::ImmatureSignature => invalid_token("is not valid yet"),
                ErrorKind::InvalidAudience => invalid_token("is for another audience"),
                ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name) => {
                    unusable_claim(name)
                }
                // This key did not sign the token, so try the next one.
                _ => return None,
            }))
        })
    }

    /// Builds the grant for a verified token. Cancelling `withdrawn` revokes the grant.
    fn grant_from_claims(
        &self,
        claims: &Value,
        withdrawn: &CancellationToken,
    ) -> Result<Grant, Problem> {
        let JwtSettings { audience, audience_claim, tenant_claim, collections_claim, .. } =
            &self.settings;
        if let Some(name) = audience_claim
            && !name.contains(claims, audience).map_err(|_| unusable_claim(name))?
        {
            return Err(invalid_token("is for another audience"));
        }
        let tenant = tenant_claim.tenant(claims).ok_or_else(|| unusable_claim(tenant_claim))?;
        let collections = match collections_claim {
            Some(name) => name.collections(claims).map_err(|_| unusable_claim(name))?,
            None => None,
        };
        let projection = match &self.settings.projection_claim {
            Some(name) => name.projection(claims).map_err(|_| unusable_claim(name))?,
            None => None,
        };
        let expires_at = claims["exp"].as_f64().ok_or_else(|| unusable_claim("exp"))?;
        // The claim is either a number of seconds since 1970, or an RFC 3339 time.
        let history_from = match claims["history_from"].as_f64() {
            Some(seconds) => Some(Timestamp((seconds * 1000.0) as u64)),
            None => Option::deserialize(&claims["history_from"])
                .map_err(|_| unusable_claim("history_from"))?,
        };
        let grant = Grant {
            history_from,
            tenant,
            collections: collections
                .or_else(|| self.settings.collections_required.then(BTreeSet::new)),
            expires_at: Some(Timestamp((expires_at * 1000.0) as u64)),
            projection,
            private: scrollgate_control::PrivateAccess::IfNamed,
            holder: remote::parse_holder(&claims["sub"]),
            revoked: withdrawn.clone(),
        };
        // `jsonwebtoken` allows a minute of leeway for both `nbf` and `exp`. Leeway is wanted only
        // for `nbf`, so check the expiry again without it.
        if grant.is_valid() { Ok(grant) } else { Err(invalid_token("has expired")) }
    }
}

fn unusable_claim(claim: impl std::fmt::Display) -> Problem {
    invalid_token(format_args!("has no usable `{claim}` claim"))
}
