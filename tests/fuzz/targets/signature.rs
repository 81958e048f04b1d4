//! Without the secret, no webhook is taken.
#![no_main]

use axum::http::{HeaderMap, HeaderValue};
use scrollgate_protocol::Timestamp;
use scrollgate_sources::Scheme;

const HEADERS: [&str; 6] = [
    "webhook-id",
    "webhook-timestamp",
    "webhook-signature",
    "stripe-signature",
    "x-hub-signature-256",
    "x-shopify-hmac-sha256",
];

// The input has a line for each header.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut headers = HeaderMap::new();
    let values = input.split(|&byte| byte == b'\n').flat_map(HeaderValue::from_bytes);
    HEADERS.into_iter().zip(values).for_each(|(name, value)| _ = headers.append(name, value));
    for scheme in [Scheme::StandardWebhooks, Scheme::Stripe, Scheme::Github, Scheme::Shopify] {
        let verdict = scheme.verify(&["whsec_c2VjcmV0".into()], &headers, input, Timestamp(0));
        assert!(verdict.is_err());
    }
});
