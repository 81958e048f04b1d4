//! Checks the bearer tokens with which the provider calls the private listener.

use std::sync::Arc;

use axum::http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{Code, Problem};

/// What a token allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenRole {
    /// Only `/ingest`.
    Ingest,
    /// Only the admin routes that read, except the export.
    Support,
    /// Everything.
    Admin,
}

/// Whom a token belongs to. It is in the extensions of a request whose token has been checked.
#[derive(Debug, Clone)]
pub struct Operator {
    /// The actor of the operator's events.
    pub name: Arc<str>,
    pub role: TokenRole,
}

/// The SHA-256 hashes of the accepted tokens, each with its operator. Hashes have a fixed length and
/// are compared in constant time, so the response time reveals nothing about a token.
pub struct Tokens(Vec<([u8; 32], Operator)>);

impl Tokens {
    /// The names of the operators who have the shared admin token and the shared ingest token.
    pub const ADMIN_NAME: &str = "admin";
    pub const INGEST_NAME: &str = "ingest";

    /// Accepts the shared tokens. A token that is in both lists is an admin token.
    pub fn new(admin: &[SecretString], ingest: &[SecretString]) -> Self {
        let mut tokens = Self(Vec::new());
        for token in admin {
            tokens.add(token, Operator { name: Self::ADMIN_NAME.into(), role: TokenRole::Admin });
        }
        for token in ingest {
            tokens.add(token, Operator { name: Self::INGEST_NAME.into(), role: TokenRole::Ingest });
        }
        tokens
    }

    /// Returns whether the operator stands for one of the shared tokens.
    pub fn is_shared(operator: &Operator) -> bool {
        [Self::ADMIN_NAME, Self::INGEST_NAME].contains(&&*operator.name)
    }

    pub fn add(&mut self, token: &SecretString, operator: Operator) {
        self.0.push((Sha256::digest(token.expose_secret()).into(), operator));
    }

    /// Returns the first operator who was given this token.
    pub fn owner(&self, token: &str) -> Option<&Operator> {
        let offered = Sha256::digest(token);
        self.0.iter().find(|(hash, _)| hash.ct_eq(&offered).into()).map(|(_, operator)| operator)
    }

    /// Returns the request's operator if its role is `needed` or `admin`. Otherwise fails with 403 for
    /// `support`, and with 401 for any other token.
    pub fn require(&self, needed: TokenRole, headers: &HeaderMap) -> Result<&Operator, Problem> {
        match headers.get(AUTHORIZATION).and_then(bearer).and_then(|token| self.owner(token)) {
            Some(operator) if [needed, TokenRole::Admin].contains(&operator.role) => Ok(operator),
            Some(Operator { role: TokenRole::Support, .. }) => Err(Code::Forbidden.because(
                "the role `support` may only read, and may not export; this needs the role `admin`",
            )),
            _ if needed == TokenRole::Ingest => Err(Code::Unauthorized
                .because("send the ingest token as `Authorization: Bearer <token>`")),
            _ => Err(Code::Unauthorized.because(
                "this needs the admin token or an operator's, as `Authorization: Bearer <token>`",
            )),
        }
    }
}

/// Returns the token from an `Authorization` header, or `None` if the scheme is not `Bearer`.
pub fn bearer(authorization: &HeaderValue) -> Option<&str> {
    let (scheme, token) = authorization.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
