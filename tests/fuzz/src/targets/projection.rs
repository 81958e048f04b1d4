//! Fuzzes the parser of projections, and the splitting of objects by which they are applied. The result
//! must be a JSON object with exactly the strings, numbers, booleans and nulls that `include` and
//! `exclude` leave visible. A `rename` may overwrite some of those, but must never reveal another.

use scrollgate_control::{Projection, Projector};
use scrollgate_protocol::{Object, json};
use serde_json::Value;

#[derive(Clone, Copy)]
enum Step<'a> {
    Member(&'a str),
    Element(usize),
}

/// Returns the path and the text of every value that is neither an object nor an array.
fn leaves<'a>(value: &'a Value, path: &[Step<'a>]) -> Vec<(Vec<Step<'a>>, String)> {
    let below = |step: Step<'a>, child: &'a Value| leaves(child, &[path, &[step]].concat());
    match value {
        Value::Object(members) => {
            members.iter().flat_map(|(name, child)| below(Step::Member(name), child)).collect()
        }
        Value::Array(elements) => {
            let elements = elements.iter().enumerate();
            elements.flat_map(|(index, child)| below(Step::Element(index), child)).collect()
        }
        leaf => vec![(path.to_vec(), leaf.to_string())],
    }
}

/// Returns whether the pointer names the value at `path`, or one that contains it.
fn covers(pointer: &str, path: &[Step]) -> bool {
    pointer.split('/').skip(1).enumerate().all(|(depth, token)| match path.get(depth) {
        Some(Step::Member(name)) => token == name.replace('~', "~0").replace('/', "~1"),
        Some(Step::Element(index)) => token == "*" || token == index.to_string(),
        None => false,
    })
}

/// The input's first line is the definition, and the rest is the object.
pub fn check(input: &[u8]) {
    let Some((definition, text)) = str::from_utf8(input).ok().and_then(|it| it.split_once('\n'))
    else {
        return;
    };
    let Ok(definition) = serde_json::from_str::<Projection>(definition) else { return };
    let Ok(projector) = Projector::new(&definition) else { return };
    let (Ok(parsed), Ok(original)) = (json::Value::parse(text), text.parse::<Value>()) else {
        return;
    };
    // serde_json treats keys with this prefix as internal markers, and not as ordinary keys.
    if !original.is_object() || text.contains("$serde_json") {
        return;
    }
    let projected = match projector.apply("id", &Object::new("id", &parsed).text) {
        Ok(Some(projected)) => projected,
        Ok(None) => return assert!(!definition.r#where.is_empty(), "an object was left out"),
        Err(error) => return assert!(!definition.rename.is_empty(), "{error}"),
    };
    let projected: Value = projected.text.parse().unwrap();
    assert!(projected.is_object());

    let mut visible = leaves(&original, &[]);
    visible.retain(|(path, _)| {
        let is_in = |pointers: &Vec<String>| pointers.iter().any(|pointer| covers(pointer, path));
        definition.include.as_ref().is_none_or(is_in) && !is_in(&definition.exclude)
    });
    for (_, leaf) in leaves(&projected, &[]) {
        let index = visible.iter().position(|(_, other)| *other == leaf);
        visible.swap_remove(index.unwrap_or_else(|| panic!("{leaf} should be hidden")));
    }
    assert!(visible.is_empty() || !definition.rename.is_empty(), "a visible value is missing");
}
