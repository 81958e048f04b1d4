//! Fuzzes the cursor parser. A cursor must have exactly one text encoding, and a cursor for an
//! earlier position in the feed must sort before it as text.

use scrollgate_protocol::Cursor;

pub fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let Ok(cursor) = text.parse::<Cursor>() else { return };
    assert_eq!(cursor.to_string(), text);
    if let Some(after) = cursor.after.checked_sub(1) {
        assert!(*Cursor { after, ..cursor }.to_string() < *text);
    }
}
