//! Bodies as providers send them, and the lines that they become.

use scrollgate_protocol::{
    Change, Origin, SpelledVersion,
    body::{self, BadChange, Defaults},
    limits, line,
};

fn read_as(bare_objects: bool, body: &[u8]) -> Result<Vec<Change>, Vec<BadChange>> {
    let defaults = Defaults {
        tenant: "acme".parse().ok(),
        collection: "customers".parse().ok(),
        revision: 3,
        bare_objects,
    };
    body::read(body, &defaults, |collection| match &**collection {
        "customers" => Some("id"),
        "products" => Some("sku"),
        _ => None,
    })
}

fn read(body: impl AsRef<[u8]>) -> Result<Vec<Change>, Vec<BadChange>> {
    read_as(false, body.as_ref())
}

fn one(body: &str) -> Change {
    read(body).unwrap().remove(0)
}

fn refusal(body: impl AsRef<[u8]>) -> BadChange {
    read(body).unwrap_err().remove(0)
}

const A: &str = r#"{"object":{"id":"a","n":1.50}}"#;
const B: &str = r#"{"operation":"delete","object_id":"b"}"#;

#[test]
fn every_way_of_saving_a_file_gives_the_same_changes() {
    let clean = read(format!("{A}\n{B}\n")).unwrap();
    assert_eq!(clean.len(), 2);
    for body in [
        format!("{A}\n{B}"),
        format!("{A}{B}"),
        format!("\u{feff}{A}\r\n\r\n{B}\r\n"),
        format!("\u{feff}{A}\n\u{feff}{B}\n"),
        format!("\n\n  {A}\r{B}  \n\n"),
        format!("\u{feff}[\r\n  {A},\r\n  {B}\r\n]\r\n"),
        format!("{{\n\t\"object\": {{\n\t\t\"id\" : \"a\",\n\t\t\"n\": 1.50\n\t}}\n}}\n{B}"),
    ] {
        assert_eq!(read(&body).unwrap(), clean, "{body:?}");
    }
}

#[test]
fn other_encodings_are_named() {
    let units = || A.encode_utf16();
    let with_mark = [0xFEFF].into_iter().chain(units()).flat_map(u16::to_le_bytes).collect();
    let little = units().flat_map(u16::to_le_bytes).collect();
    let big = units().flat_map(u16::to_be_bytes).collect();
    for body in [with_mark, little, big, b"{\"object\":{\"id\":\"caf\xe9\"}}".to_vec()] {
        let detail = refusal(&body).detail;
        assert!(detail.contains("UTF-16") && detail.contains("as UTF-8"), "{detail}");
    }
}

#[test]
fn members_override_the_query_and_null_is_left_out() {
    let change = one(
        r#"{"tenant":42,"collection":"products","revision":9,"object":{"sku":820982911946154508}}"#,
    );
    assert_eq!(
        (&*change.feed.tenant, &*change.id, change.revision),
        ("42", "820982911946154508", 9)
    );
    let nulls = r#"{"tenant":null,"collection":null,"operation":null,"object_id":null,"version":null,
        "revision":null,"meta":null,"object":{"id":"a","n":1.50}}"#;
    assert_eq!(one(nulls), one(A));
    assert_eq!(one(r#"{"operation":"delete","object":{"id":"b"}}"#), one(B));
    assert_eq!(read_as(true, br#"{"id":"a","n":1.50}"#).unwrap(), [one(A)]);
}

#[test]
fn times_are_compared_as_instants() {
    let time = |text| SpelledVersion::time(text).unwrap().value;
    assert_eq!(time("2026-03-01T10:30:00+01:00"), time("2026-03-01T09:30:00.000Z"));
    assert!(time("2026-03-01T09:30:00.000000001Z") > time("2026-03-01T09:30:00Z"));
    assert!(time("1969-12-31T23:59:59.5Z") < time("9999-12-31T23:59:59Z"));
}

#[test]
fn each_fault_is_named() {
    for (body, cause) in [
        (r#"{"id":"a"}"#, "format=objects"),
        (r#"{"object":{"id":"a"},"object":{"id":"a"}}"#, r#""object" is repeated"#),
        (r#"{"object":{"id":"a","x":[{"k":1,"\u006b":2}]}}"#, r#""k" is repeated"#),
        (r#"{"object":{"id":"a","s":"\ud800"}}"#, "lone surrogate"),
        (r#"{"object":{"id":"a","\udc00":1}}"#, "lone surrogate"),
        (r#"{"object":{"id":"a","s":"C:\Users"}}"#, "invalid escape"),
        (r#"{"object":{"id":"a","n":1e309}}"#, "range of a double"),
        (r#"{"object":{"id":"a","n":NaN}}"#, "expected a JSON value"),
        (r#"{"object":{"id":1.0}}"#, "string or an integer"),
        (r#"{"object":{"id":""}}"#, "1 to 512 bytes"),
        (r#"{"object":{"x":{"id":"a"}}}"#, "id is missing"),
        (r#"{"object":[]}"#, "must be a JSON object"),
        (r#"{"object_id":"a"}"#, "needs an `object`"),
        (r#"{"operation":"upsert","object_id":"a"}"#, "needs an `object`"),
        (r#"{"operation":"patch","object":{"id":"a"}}"#, "`operation`"),
        (r#"{"collection":"nope","object":{"id":"a"}}"#, r#"no collection "nope""#),
        (r#"{"version":-1,"object":{"id":"a"}}"#, "`version`"),
        (r#"{"version":18446744073709551616,"object":{"id":"a"}}"#, "`version`"),
        (r#"{"version":"2026-03-01","object":{"id":"a"}}"#, "`version`"),
        (r#"{"revision":4294967296,"object":{"id":"a"}}"#, "`revision`"),
        (r#"{"meta":"why","object":{"id":"a"}}"#, "`meta`"),
        (r#"[{"object":{"id":"a"}}] {}"#, "nothing more"),
        (r#"[{"object":{"id":"a"}}"#, "text ends"),
    ] {
        let refusal = refusal(body);
        assert!(refusal.detail.contains(cause) && !refusal.over_limit, "{body}: {refusal:?}");
    }
}

#[test]
fn errors_give_index_and_line_and_reading_goes_on() {
    let body =
        format!("{A}\n\n{{\"object\":{{\"id\":\"cut\"\n{B}\nnonsense\n{{}}\n{{\"object\":\n");
    let places: Vec<_> = read(body).unwrap_err().iter().map(|bad| (bad.index, bad.line)).collect();
    assert_eq!(places, [(1, 3), (3, 5), (4, 6), (5, 7)]);
    assert_eq!(read("{}\n".repeat(500)).unwrap_err().len(), 100);
}

#[test]
fn limits_hold_at_their_edge() {
    let padded = |bytes: usize| format!(r#"{{"id":"a","p":"{}"}}"#, "x".repeat(bytes - 17));
    let object = |bytes| format!(r#"{{"object":{}}}"#, padded(bytes));
    let meta = |bytes| format!(r#"{{"object":{{"id":"a"}},"meta":{}}}"#, padded(bytes));
    let nested = |depth: usize| {
        let (open, close) = ("[".repeat(depth - 1), "]".repeat(depth - 1));
        format!(r#"{{"object":{{"id":"a","n":{open}{close}}}}}"#)
    };
    for (at, past, limit) in [
        (object(limits::MIB), object(limits::MIB + 1), "1 MiB"),
        (meta(4096), meta(4097), "4 KiB"),
        (nested(100), nested(101), "100"),
        (nested(100), nested(1_000_000), "100"),
    ] {
        assert!(read(at).is_ok(), "{limit}");
        let refusal = refusal(past);
        assert!(refusal.over_limit && refusal.detail.contains(limit), "{refusal:?}");
    }
}

#[test]
fn a_line_keeps_the_providers_spelling_and_escapes_line_separators() {
    let change = one(concat!(
        "{\"version\":\"2026-03-01T10:30:00+01:00\",\"meta\":{ \"why\": \"\u{2029}\" },",
        "\"object\":{ \"z\": 1E3, \"id\": \"a\u{2028}\", \"s\": \"\\u0041\u{85} é\" }}"
    ));
    assert_eq!(
        line::render(&change, 41, "2026-03-01T09:30:00.120Z", Some(Origin::Repair)),
        concat!(
            r#"{"operation":"upsert","object_id":"a\u2028","sequence":41,"#,
            r#""time":"2026-03-01T09:30:00.120Z","version":"2026-03-01T10:30:00+01:00","#,
            r#""origin":"repair","meta":{"why":"\u2029"},"#,
            r#""object":{"z":1E3,"id":"a\u2028","s":"\u0041\u0085 é"}}"#
        )
    );
}
