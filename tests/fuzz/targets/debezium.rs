//! A message is refused, or its row is a JSON object.
#![no_main]

use scrollgate_sources::debezium::{Message, read};
use serde_json::value::RawValue;

// The input is a key, and on the next line a value.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.splitn(2, |&byte| byte == b'\n');
    let [key, value] = [(); 2].map(|()| parts.next().unwrap_or_default());
    if let Ok(Message::Upsert { object, .. }) = read(key, value, "/account_id") {
        assert!(serde_json::from_str::<&RawValue>(&object).unwrap().get().starts_with('{'));
    }
});
