//! A tenant's copy of one feed. It checks each line against the protocol's promises.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{Call, Node};

/// By a stock RFC 8785 crate, so the object must hold no integer that a double would round.
pub fn digest(id: &str, object: &Value) -> u128 {
    let hash = Sha256::digest(serde_json_canonicalizer::to_vec(&json!([id, object])).unwrap());
    u128::from_be_bytes(hash[..16].try_into().unwrap())
}

pub fn checksum(objects: &BTreeMap<String, Value>) -> String {
    let digests = objects.iter().map(|(id, object)| digest(id, object));
    format!("{:032x}", digests.fold(0, u128::wrapping_add))
}

#[derive(Debug, Clone, Default)]
pub struct Replica {
    pub cursor: String,
    pub objects: BTreeMap<String, Value>,
    /// That of the last change.
    pub sequence: u64,
    pub changes_read: u64,
}

impl Replica {
    /// A new one, read to its first checkpoint.
    #[track_caller]
    pub fn of(gateway: &Node, key: &str, collection: &str) -> Self {
        let mut replica = Self::default();
        replica.sync(gateway, key, collection);
        replica
    }

    #[track_caller]
    pub fn sync(&mut self, gateway: &Node, key: &str, collection: &str) {
        loop {
            let page = gateway.feed(key, &format!("/{collection}?cursor={}", self.cursor));
            if self.apply(&page.expect(200).lines()) {
                return;
            }
        }
    }

    /// Says whether the last line is a checkpoint.
    #[track_caller]
    pub fn apply(&mut self, lines: &[Value]) -> bool {
        for line in lines {
            let cursor = line["cursor"].as_str().unwrap();
            let is_legal = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase();
            assert!(cursor.len() <= 64 && cursor.bytes().all(is_legal), "{line}");
            if line["operation"] == "checkpoint" {
                assert!(*cursor >= *self.cursor, "{line} is below {}", self.cursor);
                assert_eq!(line["count"], self.objects.len(), "{line}");
                assert_eq!(line["checksum"], checksum(&self.objects), "{line}");
            } else {
                assert!(*cursor > *self.cursor, "{line} is not above {}", self.cursor);
                self.change(line);
            }
            self.cursor = cursor.into();
        }
        lines.last().is_some_and(|line| line["operation"] == "checkpoint")
    }

    #[track_caller]
    fn change(&mut self, line: &Value) {
        let (id, sequence) = (line["object_id"].as_str().unwrap(), line["sequence"].as_u64());
        assert!(sequence > Some(self.sequence), "{line} is not above sequence {}", self.sequence);
        (self.sequence, self.changes_read) = (sequence.unwrap(), self.changes_read + 1);
        match line["operation"].as_str() {
            Some("upsert") => self.objects.insert(id.into(), line["object"].clone()),
            Some("delete") => self.objects.remove(id),
            _ => panic!("{line} has an unknown operation"),
        };
    }
}
