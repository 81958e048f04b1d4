//! The parser agrees with stock crates on what is JSON, what it means, and its canonical form.
#![no_main]

use scrollgate_protocol::json::{Error, Value};

/// Such a run of digits may be an integer that the checksum hashes as a string.
fn may_be_rounded(text: &str) -> bool {
    text.split(|it: char| !it.is_ascii_digit()).any(|digits| digits.len() > 15)
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    // serde_json gives keys that begin so a meaning of its own.
    if text.contains("$serde_json") {
        return;
    }
    match (Value::parse(text), serde_json::from_str::<serde_json::Value>(text)) {
        (Ok(ours), Ok(stock)) => {
            assert_eq!(ours.compact().parse::<serde_json::Value>().unwrap(), stock);
            assert_eq!(Value::parse(ours.compact()).unwrap().canonical(), ours.canonical());
            if !may_be_rounded(text) {
                assert_eq!(ours.canonical(), serde_json_canonicalizer::to_string(&stock).unwrap());
            }
        }
        (Err(Error::RepeatedKey(_) | Error::TooDeep), _) | (Err(_), Err(_)) => {}
        (ours, stock) => panic!("{ours:?}, but serde_json has {stock:?}"),
    }
});
