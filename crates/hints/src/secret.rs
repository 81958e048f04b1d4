//! Signing secrets, in the format of Standard Webhooks: `whsec_`, followed by the key in base64.

use std::ops::RangeInclusive;

use data_encoding::{BASE64, DecodeError};

const PREFIX: &str = "whsec_";
/// The sizes of key that the specification allows.
const KEY_BYTES: RangeInclusive<usize> = 24..=64;

/// Generates the secret for a new endpoint.
pub fn new_secret() -> String {
    encode(&rand::random::<[u8; 24]>())
}

/// Validates a secret that a tenant has chosen. The error never quotes the secret.
pub fn check_secret(secret: &str) -> Result<(), &'static str> {
    // Verification libraries disagree about anything but canonical base64, so require that.
    match signing_key(secret) {
        Ok(key) if KEY_BYTES.contains(&key.len()) && secret == encode(&key) => Ok(()),
        _ => Err("secret must be `whsec_` followed by 24 to 64 random bytes in padded base64; \
                  make one with `echo whsec_$(openssl rand -base64 32)`, or omit it"),
    }
}

/// Returns the key with which hints are signed.
pub fn signing_key(secret: &str) -> Result<Vec<u8>, DecodeError> {
    BASE64.decode(secret.trim_start_matches(PREFIX).as_bytes())
}

fn encode(key: &[u8]) -> String {
    format!("{PREFIX}{}", BASE64.encode(key))
}
