//! Fuzzes the verification of webhook signatures. The input is not signed with the secret, so every
//! scheme must reject it.

use axum::http::{HeaderMap, HeaderValue};
use scrollgate_protocol::Timestamp;
use scrollgate_sources::SignatureScheme;

const HEADERS: [&str; 6] = [
    "webhook-id",
    "webhook-timestamp",
    "webhook-signature",
    "stripe-signature",
    "x-hub-signature-256",
    "x-shopify-hmac-sha256",
];

/// The input's lines are the values of `HEADERS`, in order. The whole input is also the body.
pub fn check(input: &[u8]) {
    let mut headers = HeaderMap::new();
    let values = input.split(|&byte| byte == b'\n').flat_map(HeaderValue::from_bytes);
    for (name, value) in HEADERS.into_iter().zip(values) {
        headers.append(name, value);
    }
    for scheme in [
        SignatureScheme::StandardWebhooks,
        SignatureScheme::Stripe,
        SignatureScheme::Github,
        SignatureScheme::Shopify,
    ] {
        let result = scheme.verify(&["whsec_c2VjcmV0".into()], &headers, input, Timestamp(0));
        assert!(result.is_err());
    }
}
