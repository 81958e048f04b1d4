//! A strict JSON parser that produces two forms of a value in one pass.
//!
//! - The *compact* form is the input without insignificant whitespace. Readers receive this form.
//! - The *canonical* form follows RFC 8785, except for large integers. Digests are computed from it.
//!
//! General-purpose JSON libraries are unsuitable here. They reformat numbers, accept repeated keys,
//! and round large integers, whose exact digits the checksum has to cover.

mod number;
mod parser;
mod value;

use std::borrow::Cow;

pub use parser::Parser;
pub use value::{Scalar, Value};

use crate::limits;

/// Why a text is not valid JSON, or exceeds a limit.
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

/// Encodes `text` as a quoted JSON string, with the escapes that RFC 8785 prescribes.
pub fn quote(text: &str) -> String {
    serde_json::to_string(text).expect("a string always serialises")
}

/// Returns the text that [`quote`] puts between the quotation marks.
pub(crate) fn escape(text: &str) -> Cow<'_, str> {
    if plain_prefix(text.as_bytes()) == text.len() {
        return text.into();
    }
    let quoted = quote(text);
    quoted[1..quoted.len() - 1].to_owned().into()
}

/// Returns the number of bytes before the first quotation mark, backslash or control character.
#[inline]
fn plain_prefix(text: &[u8]) -> usize {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    // Sets the top bit of the first byte that is below `limit`, and of no earlier byte.
    let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word & (ONES * 0x80);
    let equal = |word: u64, byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
    let (words, rest) = text.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let found = below(word, 0x20) | equal(word, b'"') | equal(word, b'\\');
        if found != 0 {
            return index * 8 + found.trailing_zeros() as usize / 8;
        }
    }
    let is_special = |byte: &u8| matches!(byte, b'"' | b'\\' | ..0x20);
    words.len() * 8 + rest.iter().position(is_special).unwrap_or(rest.len())
}

/// Escapes U+0085, U+2028 and U+2029. JSON allows them unescaped, but common line readers treat
/// them as line breaks.
pub fn escape_line_separators(json: &str) -> Cow<'_, str> {
    // Fast path: search for the last UTF-8 byte of each of the three characters. Those bytes are
    // rare in other text, and a byte search is much faster than three string searches.
    if memchr::memchr3(0x85, 0xa8, 0xa9, json.as_bytes()).is_none() {
        return json.into();
    }
    json.replace('\u{85}', r"\u0085")
        .replace('\u{2028}', r"\u2028")
        .replace('\u{2029}', r"\u2029")
        .into()
}

/// Reverses [`escape_line_separators`]. An object that was within the size limit when it was written
/// may exceed the limit as it is served, and must pass through this function to be written again.
pub fn unescape_line_separators(json: &str) -> Cow<'_, str> {
    if !json.contains(r"\u0085") && !json.contains(r"\u202") {
        return json.into();
    }
    let unescape = |part: &str| {
        part.replace(r"\u0085", "\u{85}")
            .replace(r"\u2028", "\u{2028}")
            .replace(r"\u2029", "\u{2029}")
    };
    // Split at escaped backslashes, so that the literal text `\\u2028` is not taken for an escape.
    json.split(r"\\").map(unescape).collect::<Vec<_>>().join(r"\\").into()
}

/// Truncates user input to 64 characters, for quoting in an error message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(64) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_classified_at_every_position() {
        for filler in [b' ', b'!', b']', 0x80, 0xa2, 0xff] {
            for (byte, position) in (0..=255).flat_map(|byte| (0..19).map(move |at| (byte, at))) {
                let mut text = [filler; 19];
                text[position] = byte;
                let is_special = byte < 0x20 || b"\"\\".contains(&byte);
                assert_eq!(plain_prefix(&text), if is_special { position } else { 19 });
            }
        }
    }

    #[test]
    fn whitespace_is_removed_only_between_tokens() {
        let value = Value::parse(" { \"a \\\" b\\\\\" :\t[ 1 ,\r\n\" é \" ] } ").unwrap();
        assert_eq!(value.compact(), r#"{"a \" b\\":[1," é "]}"#);
    }
}
