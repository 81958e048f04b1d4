//! An encoding of JSON text that has no `\u0000`, for use inside a view.
//!
//! PostgreSQL's JSON functions fail on that escape, and SQLite's end a string at it. So a view first
//! turns U+0000 into U+0001 followed by `0`, and U+0001 into U+0001 followed by `1`. JSON has only one
//! spelling for each of the two characters, so plain replacements find them all. Escaped backslashes
//! and quotes become `\u` escapes first, so that every backslash that is left starts an escape, and
//! every quote delimits a string.

/// The replacements that encode a JSON text, in order.
const ENCODING: [(&str, &str); 4] =
    [(r"\\", r"\u005c"), (r#"\""#, r"\u0022"), (r"\u0001", r"\u00011"), (r"\u0000", r"\u00010")];

/// How U+0000 appears in an encoded JSON text.
pub const ENCODED_NUL: &str = r"\u00010";

/// Writes a string as a literal of one database's SQL.
pub type Literal = fn(&str) -> String;

/// Encodes a JSON text.
pub fn encode(json: &str) -> String {
    ENCODING.iter().fold(json.into(), |text, (from, to)| text.replace(from, to))
}

/// Returns what a string becomes if it is read from an encoded JSON text.
pub fn encode_string(text: &str) -> String {
    text.replace('\u{1}', "\u{1}1").replace('\0', "\u{1}0")
}

/// Returns SQL that encodes the JSON text `json`.
pub fn encode_sql(json: &str, literal: Literal) -> String {
    replace_sql(json, ENCODING, literal)
}

/// Returns SQL that decodes the JSON text `json`, and writes the escape `nul` for U+0000.
pub fn decode_sql(json: &str, nul: &str, literal: Literal) -> String {
    let reversed = ENCODING.into_iter().rev();
    let decoding = reversed.map(|(from, to)| (to, if to == ENCODED_NUL { nul } else { from }));
    replace_sql(json, decoding, literal)
}

fn replace_sql<'a>(
    text: &str,
    replacements: impl IntoIterator<Item = (&'a str, &'a str)>,
    literal: Literal,
) -> String {
    let replace = |sql, (from, to)| format!("replace({sql}, {}, {})", literal(from), literal(to));
    replacements.into_iter().fold(text.into(), replace)
}
