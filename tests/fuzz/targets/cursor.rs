//! A cursor has one spelling, and its bytes sort as its place does.
#![no_main]

use scrollgate_protocol::Cursor;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(cursor) = text.parse::<Cursor>() else { return };
    assert_eq!(cursor.to_string(), text);
    if let Some(after) = cursor.after.checked_sub(1) {
        assert!(*Cursor { after, ..cursor }.to_string() < *text);
    }
});
