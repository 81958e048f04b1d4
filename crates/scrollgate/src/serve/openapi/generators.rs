//! Rewrites the parts of the OpenAPI document that client generators get wrong. Doing that here, for
//! all routes at once, keeps the routes' own annotations plain.

use serde_json::{Value, json};

pub fn adapt(document: &mut Value) {
    let original = document.clone();
    for schema in members(&mut document["components"]["schemas"]) {
        if schema.get("allOf").is_some() {
            *schema = flatten(schema, &original);
        }
    }
    for operation in members(&mut document["paths"]).flat_map(members) {
        members(&mut operation["responses"]).for_each(describe_lines_as_text);
        let parameters = operation.get_mut("parameters").and_then(Value::as_array_mut);
        for parameter in parameters.into_iter().flatten() {
            forbid_null(parameter);
            default_to_json(parameter);
        }
    }
}

fn members(object: &mut Value) -> impl Iterator<Item = &mut Value> {
    object.as_object_mut().into_iter().flat_map(|object| object.values_mut())
}

/// Merges the `allOf` that `#[serde(flatten)]` results in into one object.
///
/// Generators drop the fields of a part that is optional. And a part that forbids unknown fields would
/// forbid those of the other parts.
fn flatten(schema: &Value, document: &Value) -> Value {
    let mut merged = json!({ "type": "object", "properties": {}, "required": [] });
    add_fields(&mut merged, schema, true, document);
    if let Some(description) = schema.get("description") {
        merged["description"] = description.clone();
    }
    merged
}

fn add_fields(merged: &mut Value, part: &Value, is_required: bool, document: &Value) {
    let list = |keyword: &str| part[keyword].as_array().into_iter().flatten();
    let target = part["$ref"].as_str().and_then(|path| document.pointer(path.strip_prefix('#')?));
    for inner in list("allOf").chain(target) {
        add_fields(merged, inner, is_required, document);
    }
    for alternative in list("oneOf") {
        add_fields(merged, alternative, false, document);
    }
    for (name, field) in part["properties"].as_object().into_iter().flatten() {
        merged["properties"][name] = field.clone();
    }
    if is_required && let Some(required) = merged["required"].as_array_mut() {
        required.extend(list("required").cloned());
    }
}

/// Adds `text/plain` to a response that is only NDJSON. A generator that does not know NDJSON would
/// omit the response, and its client would parse the lines as an error.
fn describe_lines_as_text(response: &mut Value) {
    if let Some(content) = response.get_mut("content").and_then(Value::as_object_mut)
        && content.keys().eq(["application/x-ndjson"])
    {
        let description = "The same lines, for clients that do not know `application/x-ndjson`.";
        let schema = json!({ "type": "string", "description": description });
        content.insert("text/plain".into(), json!({ "schema": schema }));
    }
}

/// Removes `null` from the type of an optional parameter, because a request has no way to send it.
fn forbid_null(parameter: &mut Value) {
    if let Some(types) = parameter.pointer_mut("/schema/type")
        && types[1] == "null"
    {
        *types = types[0].take();
    }
}

/// Makes a generated client send `format=json` unless it is told otherwise. It parses every response of
/// an operation as the first content type that it knows, so it would fail on the lines of a feed.
fn default_to_json(parameter: &mut Value) {
    if parameter["name"] == "format" && parameter["schema"]["enum"] == json!(["json"]) {
        parameter["schema"]["default"] = "json".into();
    }
}
