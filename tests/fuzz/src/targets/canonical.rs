//! Compares the protocol's JSON parser with `serde_json` and `serde_json_canonicalizer`. They must
//! agree on whether a text is valid, on its value and on its canonical form, except that the
//! protocol's parser also rejects repeated keys and excessive nesting.

use scrollgate_protocol::json::{Error, Value};

/// Returns whether `text` has more than 15 consecutive digits. They may be an integer that a double
/// cannot represent exactly, which the checksum hashes as a string but the reference crate rounds.
fn may_be_rounded(text: &str) -> bool {
    text.split(|character: char| !character.is_ascii_digit()).any(|digits| digits.len() > 15)
}

pub fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    // serde_json treats keys with this prefix as internal markers, and not as ordinary keys.
    if text.contains("$serde_json") {
        return;
    }
    match (Value::parse(text), serde_json::from_str::<serde_json::Value>(text)) {
        (Ok(ours), Ok(reference)) => {
            assert_eq!(ours.compact().parse::<serde_json::Value>().unwrap(), reference);
            assert_eq!(Value::parse(ours.compact()).unwrap().canonical(), ours.canonical());
            if !may_be_rounded(text) {
                let expected = serde_json_canonicalizer::to_string(&reference).unwrap();
                assert_eq!(ours.canonical(), expected);
            }
        }
        (Err(Error::RepeatedKey(_) | Error::TooDeep), _) | (Err(_), Err(_)) => {}
        (ours, reference) => panic!("{ours:?}, but serde_json has {reference:?}"),
    }
}
