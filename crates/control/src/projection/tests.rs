//! Tests of what a projection leaves of an object, and of how definitions are stored.

use scrollgate_protocol::{Object, json};

use super::*;
use crate::{Catalog, CollectionSettings, ShorteningPolicy};

fn apply(definition: &str, object: &str) -> Result<Option<Object>, json::Error> {
    Projector::new(&serde_json::from_str(definition).unwrap()).unwrap().apply("1", object)
}

/// Each row is a definition, an object, and the result or `-` for an object that is left out.
const EXAMPLES: &str = r#"
    {}                                   {"b":1.50,"a":12345678901234567890123}   {"b":1.50,"a":12345678901234567890123}
    {"exclude":["/a","/b/c","/x/y"]}     {"a":1,"b":{"c":2,"d":"}\",:"}}          {"b":{"d":"}\",:"}}
    {"exclude":["/email"]}               {"e\u006dail":1,"b":[]}                  {"b":[]}
    {"exclude":["/a~1b","/c~01"]}        {"a/b":1,"c~1":2,"c/":3}                 {"c/":3}
    {"exclude":["/a/*/b"]}               {"a":[{"b":1,"c":2},3,{"b":4}]}          {"a":[{"c":2},3,{}]}
    {"exclude":["/a/*/*/b"]}             {"a":[[{"b":1}],[]]}                     {"a":[[{}],[]]}
    {"exclude":["/a/0","/a/1","/a/02"]}  {"a":[1,2,3]}                            {"a":[3]}
    {"exclude":["/a/*"]}                 {"a":[1,2]}                              {"a":[]}
    {"include":["/a/b","/c"]}            {"c":{},"a":{"b":null,"x":1},"x":2}      {"c":{},"a":{"b":null}}
    {"include":["/a/b","/c/d"]}          {"a":"text","c":{"x":1}}                 {}
    {"include":["/a/*/b"]}               {"a":[{"b":1,"x":2},"x",{"x":3}]}        {"a":[{"b":1},{}]}
    {"include":["/a/*/b","/a/1/c"]}      {"a":[{"b":1,"c":2},{"b":3,"c":4}]}      {"a":[{"b":1},{"b":3,"c":4}]}
    {"include":["/a"],"exclude":["/a/b"]} {"a":{"b":1,"c":2},"x":3}               {"a":{"c":2}}
    {"rename":{"/a":"/b","/b":"/a"}}     {"a":1,"b":2}                            {"a":2,"b":1}
    {"rename":{"/a":"/b"}}               {"b":2,"a":1}                            {"b":1}
    {"rename":{"/a/b":"/c/d","/a":"/e"}} {"a":{"b":1,"x":2}}                      {"c":{"d":1},"e":{"x":2}}
    {"rename":{"/a/*/b":"/a/*/c","/a":"/d"}} {"a":[{"b":1},2]}                    {"d":[{"c":1},2]}
    {"rename":{"/a":"/b"},"exclude":["/a"]} {"a":1}                               {}
    {"rename":{"/a":"/b"},"exclude":["/b"]} {"b":2,"c":3,"a":1}                   {"c":3,"b":1}
    {"where":{"/a":[1,"x"]},"exclude":["/a"]} {"a":1.0}                           {}
    {"where":{"/a":[1]}}                 {"a":"1"}                                -
    {"where":{"/a":[1],"/b":[2]}}        {"a":1,"b":3}                            -
    {"where":{"/a":[null]}}              {}                                       -
    {"where":{"/a":[9007199254740993]}}  {"a":9007199254740992}                   -
    {"where":{"/a":[9007199254740993]}}  {"a":"9007199254740993"}                 -
    {"where":{"/a/*":[1,2]}}             {"a":[2,1]}                              {"a":[2,1]}
    {"where":{"/a/*":[1,2]}}             {"a":[1,3]}                              -
    {"where":{"/a/*":[1,2]}}             {"a":[]}                                 -
"#;

#[test]
fn projected_objects_match_the_examples() {
    for row in EXAMPLES.trim().lines() {
        let [definition, object, expected] = Vec::from_iter(row.split_whitespace())[..] else {
            panic!("{row}")
        };
        let projected = apply(definition, object).unwrap();
        assert_eq!(projected.as_ref().map_or("-", |object| &object.text), expected, "{row}");
    }
}

#[test]
fn the_hashes_ignore_the_order_of_members_but_no_digit() {
    // X and Y round to the same double.
    let hashes = |object: &str| {
        let object = object.replace('X', "0.10000000000000000001");
        let object = object.replace('Y', "0.10000000000000000002");
        let projected = apply("{}", &object).unwrap().unwrap();
        (projected.digest, projected.fingerprint)
    };
    for (left, right) in [
        (r#"{"a":1,"b":true}"#, r#"{"b":true,"a":1}"#),
        (r#"{"a":X,"b":[{"c":Y,"d":"]"},[]]}"#, r#"{"b":[{"d":"]","c":Y},[]],"\u0061":X}"#),
        (r#"{"a":820982911946154508,"b":1e2}"#, r#"{"b":1e2,"a":820982911946154508}"#),
    ] {
        assert_eq!(hashes(left), hashes(right), "{left}");
    }
    for (left, right) in [
        (r#"{"a":X}"#, r#"{"a":Y}"#),
        (r#"{"a":X,"b":Y}"#, r#"{"a":Y,"b":X}"#),
        (r#"{"a":[X,Y]}"#, r#"{"a":[Y,X]}"#),
        (r#"{"a":9007199254740993}"#, r#"{"a":"9007199254740993"}"#),
    ] {
        assert_ne!(hashes(left), hashes(right), "{left}");
    }
}

/// Applies JSON settings to the collection `users`.
fn put(catalog: &mut Catalog, settings: &str) -> Result<Collection, String> {
    let settings: CollectionSettings = serde_json::from_str(settings).unwrap();
    let result = settings.apply(&"users".parse().unwrap(), catalog, ShorteningPolicy::Refuse);
    result.inspect(|new| catalog.put(new.clone())).map_err(|error| error.to_string())
}

fn define(catalog: &mut Catalog, definition: &str) -> Result<Collection, String> {
    put(catalog, &format!(r#"{{"projections":{{"p":{definition}}}}}"#))
}

#[test]
fn an_invalid_projection_is_refused_with_the_reason() {
    let catalog = &mut Catalog::default();
    for (definition, reason) in [
        (r#"{"exclude":["email"]}"#, "not a JSON Pointer"),
        (r#"{"exclude":["/a~2"]}"#, "not a JSON Pointer"),
        (r#"{"where":{"":[1]}}"#, "not a JSON Pointer"),
        (r#"{"rename":{"/a/*/b":"/b"}}"#, "equal up to their last"),
        (r#"{"rename":{"/a/*":"/b/*"}}"#, "must end with a member's name"),
        (r#"{"rename":{"/a":"/c","/b":"/c"}}"#, "moves two members"),
        (r#"{"exclude":["/id"]}"#, "cannot hide the id field"),
        (r#"{"include":["/name"]}"#, "cannot hide the id field"),
    ] {
        assert!(define(catalog, definition).unwrap_err().contains(reason), "{definition}");
    }
    define(catalog, r#"{"exclude":["/email"],"rename":{"/id":"/number"}}"#).unwrap();
    assert!(put(catalog, r#"{"id_field":"email"}"#).unwrap_err().contains("cannot hide"));
}

#[test]
fn each_definition_of_a_projection_gets_an_incarnation_of_its_own() {
    let catalog = &mut Catalog::default();
    let incarnation = |catalog: &mut Catalog, definition| {
        define(catalog, definition).unwrap().projections["p"].incarnation
    };
    let first = incarnation(catalog, r#"{"exclude":["/a","/b"]}"#);
    assert_eq!(incarnation(catalog, r#"{"exclude":["/b","/a"],"meta":false}"#), first);
    assert!(!catalog.is_removed("users", first) && !catalog.knows("users", first + 1));
    define(catalog, "null").unwrap();
    let second = incarnation(catalog, r#"{"exclude":["/a","/b"]}"#);
    assert!(catalog.is_removed("users", first) && !catalog.is_removed("users", second));
    catalog.remove(&"users".parse().unwrap(), 1);
    let third = incarnation(catalog, "{}");
    assert!(catalog.is_removed("users", second) && !catalog.is_removed("users", third));
}

#[test]
fn stored_format_of_a_private_collection_with_a_projection() {
    let catalog = &mut Catalog::default();
    define(catalog, "{}").unwrap();
    put(catalog, r#"{"private":true}"#).unwrap();
    let definition = r#"{"include":["/id"],"exclude":["/a"],"rename":{"/b":"/c"},"where":{"/d":[1]},"meta":true}"#;
    let collection = define(catalog, definition).unwrap();
    let json = serde_json::to_string(&collection).unwrap();
    assert_eq!(serde_json::from_str::<Collection>(&json).unwrap(), collection);
    insta::assert_snapshot!(
        json.replace(&format!(r#""token":{}"#, collection.projections["p"].token), r#""token":7"#),
        @r#"{"name":"users","incarnation":1,"id_field":"id","history":"1h","tombstone_retention":"forever","loading":false,"private":true,"privacy_changes":1,"projections":{"p":{"incarnation":2147549186,"token":7,"definition":{"include":["/id"],"exclude":["/a"],"rename":{"/b":"/c"},"where":{"/d":[1]},"meta":true}}},"retired_projections":{"p":2147549185},"public_projection_changes":{"p":1}}"#
    );
}
