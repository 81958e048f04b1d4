//! Reads the names and types of an object's top-level members from its JSON Schema.

use std::{cell::Cell, collections::BTreeMap};

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::profile::Type;

// References can form cycles, and can repeat a subschema exponentially often.
const MAX_DEPTH: usize = 64;
const MAX_VISITS: usize = 1_000_000;

/// The members that a schema names. The type is `None` if the schema allows several unrelated ones.
pub type Declared = BTreeMap<String, Option<Type>>;

/// Returns the members of `schema`. Whatever cannot be interpreted is left to the data.
pub fn declared_members(schema: &str) -> Declared {
    let root = serde_json::from_str(schema).unwrap_or_default();
    let mut members = Declared::new();
    Reader { root: &root, visits: Cell::new(0) }.collect(&root, true, 0, &mut members);
    members
}

struct Reader<'a> {
    root: &'a Value,
    visits: Cell<usize>,
}

fn elements(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

/// Returns the type that includes all of `types`, if there is one.
fn union(types: impl IntoIterator<Item = Option<Type>>) -> Option<Type> {
    types.into_iter().reduce(|all, next| all?.union(next?))?
}

fn named_type(name: &Value) -> Option<Type> {
    Some(match name.as_str()? {
        "null" => Type::Unknown,
        "boolean" => Type::Boolean,
        "integer" => Type::Integer,
        "number" => Type::Number,
        "string" => Type::Text,
        _ => Type::Json,
    })
}

impl<'a> Reader<'a> {
    fn may_visit(&self, depth: usize) -> bool {
        self.visits.set(self.visits.get() + 1);
        depth < MAX_DEPTH && self.visits.get() < MAX_VISITS
    }

    /// Returns the subschemas that every value of `schema` also matches.
    fn conjuncts(&self, schema: &'a Value) -> impl Iterator<Item = &'a Value> {
        let pointer = schema["$ref"].as_str().and_then(|target| target.strip_prefix('#'));
        let target =
            pointer.and_then(|it| self.root.pointer(&percent_decode_str(it).decode_utf8_lossy()));
        target.into_iter().chain(elements(&schema["allOf"]))
    }

    /// Adds the members that `schema` names. Their types count only if it `applies_to_all` objects.
    fn collect(
        &self,
        schema: &'a Value,
        applies_to_all: bool,
        depth: usize,
        members: &mut Declared,
    ) {
        if !self.may_visit(depth) {
            return;
        }
        let properties = schema["properties"].as_object().into_iter().flatten();
        for (name, member) in properties.filter(|(_, member)| **member != false) {
            let known = members.entry(name.clone()).or_default();
            if known.is_none() && applies_to_all {
                *known = self.type_of(member, 0).filter(|found| *found != Type::Unknown);
            }
        }
        for part in self.conjuncts(schema) {
            self.collect(part, applies_to_all, depth + 1, members);
        }
        for branch in elements(&schema["anyOf"]).iter().chain(elements(&schema["oneOf"])) {
            self.collect(branch, false, depth + 1, members);
        }
    }

    fn type_of(&self, schema: &'a Value, depth: usize) -> Option<Type> {
        if !self.may_visit(depth) {
            return None;
        }
        let of_value = |value: &Value| Some(Type::of(&value.to_string()));
        let of_subschema = |subschema| self.type_of(subschema, depth + 1);
        named_type(&schema["type"])
            .or_else(|| union(elements(&schema["type"]).iter().map(named_type)))
            .or_else(|| schema.get("const").and_then(of_value))
            .or_else(|| union(elements(&schema["enum"]).iter().map(of_value)))
            .or_else(|| self.conjuncts(schema).find_map(of_subschema))
            .or_else(|| union(elements(&schema["anyOf"]).iter().map(of_subschema)))
            .or_else(|| union(elements(&schema["oneOf"]).iter().map(of_subschema)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn column_types_are_found_through_references_and_alternatives() {
        let schema = json!({
            "$ref": "#/$defs/the%20base",
            "allOf": [{ "properties": { "plan": { "enum": ["free", null] } } }],
            "oneOf": [{ "properties": { "card": { "type": "integer" } } }],
            "$defs": {
                "money": { "anyOf": [{ "type": "integer" }, { "type": ["number", "null"] }] },
                "the base": { "properties": {
                    "any": true,
                    "cycle": { "$ref": "#/$defs/the%20base/properties/cycle" },
                    "forbidden": false,
                    "live": { "const": true },
                    "mixed": { "type": ["number", "string"] },
                    "total": { "$ref": "#/$defs/money" },
                } },
            },
        });
        let expected = [
            ("any", None),
            ("card", None),
            ("cycle", None),
            ("live", Some(Type::Boolean)),
            ("mixed", None),
            ("plan", Some(Type::Text)),
            ("total", Some(Type::Number)),
        ];
        let expected = expected.map(|(name, found)| (name.to_owned(), found));
        assert_eq!(declared_members(&schema.to_string()), expected.into());
    }
}
