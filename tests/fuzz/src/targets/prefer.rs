//! Fuzzes the parser of the `Prefer` header. It must report a preference only if the header
//! contains that preference's name, and must limit `wait` to 60 s.

use axum::http::{HeaderMap, HeaderValue};
use scrollgate_web::Prefer;

/// Each line of the input is the value of one `Prefer` header.
pub fn check(input: &[u8]) {
    let mut headers = HeaderMap::new();
    for value in input.split(|&byte| byte == b'\n').flat_map(HeaderValue::from_bytes) {
        headers.append("prefer", value);
    }
    let prefer = Prefer::from_headers(&headers);
    let text = String::from_utf8_lossy(input).to_lowercase();
    assert!(!prefer.stream || text.contains("stream"));
    assert!(!prefer.respond_async || text.contains("respond-async"));
    assert!(prefer.wait.is_none_or(|wait| text.contains("wait") && wait.as_secs() <= 60));
}
