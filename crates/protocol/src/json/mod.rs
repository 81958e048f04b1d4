//! A strict JSON reader that yields a value's compact text and its canonical form in one pass.
//!
//! General JSON libraries cannot serve here: they respell numbers, accept repeated keys, and
//! round the large integers that the checksum must see whole.

mod number;
mod parser;
mod value;

use std::borrow::Cow;

pub use parser::Parser;
pub use value::{Scalar, Value};

use crate::limits;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("expected {expected}, but found {found:?}")]
    Unexpected { expected: &'static str, found: char },
    #[error("expected {0}, but the text ends")]
    Truncated(&'static str),
    #[error("found a NUL byte, as UTF-16 text has; save the text as UTF-8")]
    Nul,
    #[error("a string has an invalid escape")]
    InvalidEscape,
    #[error(r"a string has a lone surrogate (half of a \uD800-\uDFFF pair)")]
    LoneSurrogate,
    #[error("the key {0:?} is repeated")]
    RepeatedKey(String),
    #[error("the number {0} is outside the range of a double")]
    NumberOutOfRange(String),
    #[error("the nesting is deeper than the limit of {}", limits::NESTING)]
    TooDeep,
    #[error("the object is larger than the limit of 1 MiB")]
    TooLarge,
}

/// Spells a string as RFC 8785 does.
pub fn quote(text: &str) -> String {
    serde_json::to_string(text).expect("a string always serialises")
}

/// Escapes the characters that JSON allows raw, but that common line readers split on.
pub fn escape_line_separators(json: &str) -> Cow<'_, str> {
    // Their last bytes are rare in other characters, and are found much faster.
    if memchr::memchr3(0x85, 0xa8, 0xa9, json.as_bytes()).is_none() {
        return json.into();
    }
    json.replace('\u{85}', r"\u0085")
        .replace('\u{2028}', r"\u2028")
        .replace('\u{2029}', r"\u2029")
        .into()
}

/// Shortens the user's text for a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(64) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}
