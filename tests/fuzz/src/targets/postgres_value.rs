//! Fuzzes the conversion of PostgreSQL's text format, in which the replication stream and snapshots
//! deliver values. No text may cause a panic, a `json` value must keep its meaning, and strings that
//! are quoted as the server quotes them must come back unchanged.

use scrollgate_sources::JsonFormat;
use serde_json::{Map, Value, json};

fn array_of(element: JsonFormat) -> JsonFormat {
    JsonFormat::Array { element: element.into(), delimiter: ',' }
}

/// Returns a composite type whose fields are named `0`, `1` and so on.
fn composite_of(fields: impl IntoIterator<Item = JsonFormat>) -> JsonFormat {
    let fields = fields.into_iter().enumerate();
    JsonFormat::Composite(fields.map(|(index, format)| (index.to_string(), format)).collect())
}

fn convert(format: &JsonFormat, text: &str) -> Value {
    format.to_json(Some(text)).unwrap().parse().unwrap()
}

fn quote_with_backslashes(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', r#"\""#))
}

fn needs_quotes(text: &str, special: &str) -> bool {
    text.is_empty() || text.contains(|it: char| special.contains(it) || it.is_ascii_whitespace())
}

/// Does what the server's `array_out` does.
fn print_array(elements: &[Option<&str>]) -> String {
    let printed = elements.iter().map(|element| match *element {
        None => "NULL".to_owned(),
        Some(text) if needs_quotes(text, "\"\\{},") || text.eq_ignore_ascii_case("NULL") => {
            quote_with_backslashes(text)
        }
        Some(text) => text.to_owned(),
    });
    format!("{{{}}}", Vec::from_iter(printed).join(","))
}

/// Does what the server's `record_out` does.
fn print_record(fields: &[Option<&str>]) -> String {
    let printed = fields.iter().map(|field| match *field {
        Some(text) if needs_quotes(text, "\"\\(),") => {
            format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\"\""))
        }
        other => other.unwrap_or_default().to_owned(),
    });
    format!("({})", Vec::from_iter(printed).join(","))
}

fn check_quoted_strings(strings: &[Option<&str>]) {
    assert_eq!(convert(&array_of(JsonFormat::String), &print_array(strings)), json!(strings));

    let composite = composite_of(strings.iter().map(|_| JsonFormat::String));
    let fields = strings.iter().enumerate().map(|(index, text)| (index.to_string(), json!(text)));
    let expected = Value::Object(fields.collect());
    let nested = print_array(&[Some(print_record(strings).as_str()), None]);
    assert_eq!(convert(&array_of(composite), &nested), json!([expected, null]));

    let (mut pairs, mut expected) = (Vec::new(), Map::new());
    for (index, text) in strings.iter().enumerate() {
        let key = format!("{index} {}", text.unwrap_or_default());
        let value = text.map_or("NULL".to_owned(), quote_with_backslashes);
        pairs.push(format!("{}=>{value}", quote_with_backslashes(&key)));
        expected.insert(key, json!(text));
    }
    assert_eq!(convert(&JsonFormat::Hstore, &pairs.join(", ")), Value::Object(expected));
}

/// Turns every number into a double, so that `1e2` equals `100`.
fn with_doubles(value: Value) -> Value {
    match value {
        Value::Number(number) => json!(number.as_f64()),
        Value::Array(elements) => elements.into_iter().map(with_doubles).collect(),
        Value::Object(members) => {
            Value::Object(members.into_iter().map(|(key, it)| (key, with_doubles(it))).collect())
        }
        other => other,
    }
}

/// The input is the text of one value. Its lines are also a list of strings, in which `\N` is NULL.
pub fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    for format in [
        JsonFormat::Number,
        JsonFormat::TimestampWithZone,
        JsonFormat::Hstore,
        JsonFormat::Vector(JsonFormat::Number.into()),
        array_of(JsonFormat::Number),
        array_of(JsonFormat::Json),
        array_of(composite_of([JsonFormat::Number, array_of(JsonFormat::String)])),
    ] {
        // The server never sends most of these texts, so any result is acceptable.
        _ = format.to_json(Some(text));
    }
    // serde_json treats keys with this prefix as internal markers, and not as ordinary keys.
    if let (Ok(converted), Ok(original)) = (JsonFormat::Json.to_json(Some(text)), text.parse())
        && !text.contains("$serde_json")
    {
        assert_eq!(with_doubles(converted.parse().unwrap()), with_doubles(original));
    }
    let strings = text.split('\n').map(|line| Some(line).filter(|line| *line != r"\N"));
    check_quoted_strings(&Vec::from_iter(strings));
}
