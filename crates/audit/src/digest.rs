//! An object's digest, by a stock RFC 8785 crate. It shares no code with the writer's.

use serde_json::Value;
use sha2::{Digest, Sha256};

pub fn of(id: &str, object: &str) -> serde_json::Result<u128> {
    let object: Value = serde_json::from_str(&quote_inexact_integers(object)?)?;
    let hash = Sha256::digest(serde_json_canonicalizer::to_vec(&(id, object))?);
    Ok(hash[..16].iter().fold(0, |digest, &byte| digest << 8 | u128::from(byte)))
}

fn quote_inexact_integers(json: &str) -> serde_json::Result<String> {
    let (mut out, mut rest) = (String::with_capacity(json.len()), json);
    while let Some(start) = rest.find(|c: char| c == '"' || c == '-' || c.is_ascii_digit()) {
        out += &rest[..start];
        rest = &rest[start..];
        let length = if rest.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
            strings.next().transpose()?;
            strings.byte_offset()
        } else {
            rest.find(|c: char| !c.is_ascii_digit() && !"+-.eE".contains(c)).unwrap_or(rest.len())
        };
        let token = &rest[..length];
        out.extend(if is_inexact_integer(token) { ["\"", token, "\""] } else { ["", token, ""] });
        rest = &rest[length..];
    }
    Ok(out + rest)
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
            assert_eq!(vector["digest"], format!("{:032x}", of(id, object).unwrap()), "{object}");
        }
    }
}
