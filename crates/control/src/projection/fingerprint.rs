//! The hash by which the writer decides whether a projected object has changed.
//!
//! The order of the members must not count, or a provider that does not keep that order would reveal its
//! changes to hidden members. The digest ignores the order, but also the digits that a double cannot
//! hold. So the fingerprint adds the text and the place of each number that may have such digits.

use scrollgate_protocol::{
    Digest,
    json::{self, Parser},
};

use super::document::string_length;

/// Two different numbers of up to this many characters never round to the same double.
const EXACT_NUMBER_BYTES: usize = 15;

/// Returns the fingerprint of the compact JSON `object`, whose digest is `digest`.
pub fn fingerprint(digest: Digest, object: &str) -> Result<Digest, json::Error> {
    if !has_inexact_number(object.as_bytes()) {
        return Ok(digest);
    }
    let numbers = hash_inexact_numbers(&mut Parser::new(object), object.as_bytes())?;
    Ok(Digest::of(&[&digest.0.to_be_bytes(), &numbers.to_be_bytes()]))
}

/// Reads the next value of `json`. Returns a hash of its inexact numbers and their paths, or 0 if it has
/// none. The hash of an object is a sum, which does not depend on the order of the members.
fn hash_inexact_numbers(parser: &mut Parser, json: &[u8]) -> Result<u128, json::Error> {
    let mut sum = 0_u128;
    let mut add_child = |parser: &mut Parser, label: &[u8]| {
        let child = hash_inexact_numbers(parser, json)?;
        if child != 0 {
            sum = sum.wrapping_add(Digest::of(&[&child.to_be_bytes(), label]).0);
        }
        Ok(())
    };
    if parser.eat("[") {
        let mut index = 0_u32;
        parser.elements(|parser| {
            index += 1;
            add_child(parser, &index.to_be_bytes())
        })?;
    } else if parser.peek() == Some(b'{') {
        parser.members(|parser, name| add_child(parser, name.as_bytes()))?;
    } else {
        let rest = &json[parser.offset()..];
        let length = match rest {
            [b'"', ..] => string_length(rest),
            _ => rest.iter().take_while(|byte| !b",]}".contains(byte)).count(),
        };
        parser.seek(parser.offset() + length);
        if has_inexact_number(&rest[..length]) {
            sum = Digest::of(&[&rest[..length]]).0;
        }
    }
    Ok(sum)
}

/// Returns whether the JSON has a number that could differ from another one with the same digest.
fn has_inexact_number(json: &[u8]) -> bool {
    let (mut at, mut length) = (0, 0);
    while at < json.len() {
        match json[at] {
            b'"' => at += string_length(&json[at..]) - 1,
            b'0'..=b'9' | b'.' if length < EXACT_NUMBER_BYTES => length += 1,
            b'0'..=b'9' | b'.' => return true,
            b'e' | b'E' if length > 0 => return true,
            _ => length = 0,
        }
        at += 1;
    }
    false
}
