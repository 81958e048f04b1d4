//! An object's digest, by a stock RFC 8785 crate. It shares no code with the writer's.

use std::collections::BTreeMap;

use serde_json::{Result, Value, value::RawValue};
use sha2::{Digest, Sha256};

pub fn of(id: &str, object: &str) -> Result<u128> {
    let hash = Sha256::digest(serde_json_canonicalizer::to_vec(&(id, read(object)?))?);
    Ok(hash[..16].iter().fold(0, |digest, &byte| digest << 8 | u128::from(byte)))
}

/// Level by level, because `Value`'s own parser rounds integers, and gives some keys a meaning.
fn read(json: &str) -> Result<Value> {
    if json.starts_with('{') {
        let members: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
        members.into_iter().map(|(key, value)| Ok((key, read(value.get())?))).collect()
    } else if json.starts_with('[') {
        serde_json::from_str::<Vec<&RawValue>>(json)?.iter().map(|item| read(item.get())).collect()
    } else if is_inexact_integer(json) {
        Ok(json.into())
    } else {
        serde_json::from_str(json)
    }
}

/// Rust prints a double with the same shortest digits as RFC 8785, and never with an exponent.
fn is_inexact_integer(token: &str) -> bool {
    token.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit())
        && token.parse::<f64>().is_ok_and(|double| double.to_string() != token)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_the_digests_of_the_vectors() {
        let vectors = include_str!("../../protocol/tests/checksum-vectors.json");
        let vectors: Value = serde_json::from_str(vectors).unwrap();
        for vector in vectors["digests"].as_array().unwrap() {
            let [id, object] =
                ["object_id", "object_text"].map(|name| vector[name].as_str().unwrap());
            assert_eq!(
                vector["digest"],
                format!("{:032x}", of(id, object.trim()).unwrap()),
                "{object}"
            );
        }
    }
}
