//! A preference is understood only where it is named, and no wait is over the cap.
#![no_main]

use axum::http::{HeaderMap, HeaderValue};
use scrollgate_web::Prefer;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut headers = HeaderMap::new();
    for value in input.split(|&byte| byte == b'\n').flat_map(HeaderValue::from_bytes) {
        headers.append("prefer", value);
    }
    let (prefer, text) = (Prefer::of(&headers), String::from_utf8_lossy(input).to_lowercase());
    assert!(!prefer.stream || text.contains("stream"));
    assert!(!prefer.respond_async || text.contains("respond-async"));
    assert!(prefer.wait.is_none_or(|wait| text.contains("wait") && wait.as_secs() <= 60));
});
