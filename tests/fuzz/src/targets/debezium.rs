//! Fuzzes the parser of Debezium messages. The row of every upsert that it returns must be a valid
//! JSON object.

use scrollgate_sources::debezium::{Message, read};
use serde_json::value::RawValue;

/// The input's first line is the record's key, and the rest is its value.
pub fn check(input: &[u8]) {
    let mut fields = input.splitn(2, |&byte| byte == b'\n');
    let key = fields.next().unwrap_or_default();
    let value = fields.next().unwrap_or_default();
    if let Ok(Message::Upsert { object, .. }) = read(key, value, "/account_id") {
        assert!(serde_json::from_str::<&RawValue>(&object).unwrap().get().starts_with('{'));
    }
}
