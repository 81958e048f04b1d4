//! Fuzzes the parser of `/ingest` bodies. A body must either be rejected with at least one error,
//! or yield changes that each render as a single line with the same id, and whose digests can be
//! recomputed from the objects' text.

use scrollgate_protocol::{
    Digest,
    body::{self, Defaults},
    line::{self, Rendered},
};

pub fn check(body: &[u8]) {
    for bare_objects in [false, true] {
        let tenant = "acme".parse().ok();
        let collection = "users".parse().ok();
        let defaults = Defaults { tenant, collection, revision: 0, bare_objects };
        let changes = body::read(body, &defaults, |_| Some("id"));
        let changes = changes.inspect_err(|errors| assert!(!errors.is_empty()));
        for change in changes.unwrap_or_default() {
            let line = line::render(&change, 1, "2026-03-01T09:30:00.000Z", None);
            assert!(!line.contains(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}']), "{line}");
            assert_eq!(Rendered::read(line.as_bytes()).unwrap().object_id, *change.id);
            if let Some(object) = change.object {
                assert_eq!(Digest::of_text(&change.id, &object.text), Ok(object.digest));
            }
        }
    }
}
