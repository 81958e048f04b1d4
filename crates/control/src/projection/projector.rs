//! Applies a projection to an object: `where`, then `include`, then `exclude`, and then `rename`.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use scrollgate_protocol::{Digest, Object, json, limits};

use super::{
    Projection,
    document::{Node, selects_element},
    fingerprint::fingerprint,
};

/// The maximum length of one pointer.
const MAX_POINTER_BYTES: usize = 512;

/// The unescaped tokens of a JSON Pointer.
type Path = Vec<String>;

/// A parsed [`Projection`]. Two projectors are equal if their definitions differ only in order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Projector {
    conditions: BTreeMap<Path, BTreeSet<ComparableValue>>,
    include: Option<BTreeSet<Path>>,
    exclude: BTreeSet<Path>,
    /// The renames as sources and targets, which are relative to the map's key. That key is the part of
    /// both paths up to their last `*`.
    renames: BTreeMap<Path, BTreeMap<Path, Path>>,
    keeps_meta: bool,
}

/// A JSON value in a form that does not depend on how it was written.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ComparableValue {
    /// This is needed because the canonical form of a large integer is a string.
    is_string: bool,
    canonical: String,
}

impl ComparableValue {
    fn of(text: &str) -> Result<Self, json::Error> {
        let canonical = json::Value::parse(text)?.canonical().into();
        Ok(Self { is_string: text.starts_with('"'), canonical })
    }
}

fn parse_pointer(setting: &str, pointer: &str) -> Result<Path, String> {
    if pointer.len() > MAX_POINTER_BYTES || pointer.matches('/').count() > limits::NESTING {
        return Err(format!(
            "a path in `{setting}` is longer than the limit of {MAX_POINTER_BYTES} bytes or {} levels",
            limits::NESTING
        ));
    }
    let has_valid_escapes = pointer.split('~').skip(1).all(|rest| rest.starts_with(['0', '1']));
    let tokens = pointer.strip_prefix('/').filter(|_| has_valid_escapes).ok_or_else(|| {
        format!(
            "{pointer:?} in `{setting}` is not a JSON Pointer to a member; write it like \
             \"/address/city\", with ~0 for ~ and ~1 for / in a name"
        )
    })?;
    Ok(tokens.split('/').map(|token| token.replace("~1", "/").replace("~0", "~")).collect())
}

/// Splits a path of `rename` after its last `*`.
fn split_rename_path(pointer: &str) -> Result<(Path, Path), String> {
    let mut scope = parse_pointer("rename", pointer)?;
    let rest = scope.split_off(scope.iter().rposition(|token| token == "*").map_or(0, |at| at + 1));
    if rest.is_empty() {
        return Err(format!("{pointer:?} in `rename` must end with a member's name, and not `*`"));
    }
    Ok((scope, rest))
}

impl Projector {
    /// Parses a definition. The error says what is wrong with it.
    pub fn new(definition: &Projection) -> Result<Self, String> {
        let parse_all = |setting, pointers: &Vec<String>| -> Result<BTreeSet<Path>, String> {
            pointers.iter().map(|pointer| parse_pointer(setting, pointer)).collect()
        };
        let mut projector = Self {
            include: definition
                .include
                .as_ref()
                .map(|all| parse_all("include", all))
                .transpose()?,
            exclude: parse_all("exclude", &definition.exclude)?,
            keeps_meta: definition.meta,
            ..Self::default()
        };
        for (pointer, values) in &definition.r#where {
            let values = values.iter().map(|value| ComparableValue::of(&value.to_string()));
            let values = values.collect::<Result<_, _>>().map_err(|error| {
                format!("a value for {pointer:?} in `where` is invalid: {error}")
            })?;
            projector.conditions.insert(parse_pointer("where", pointer)?, values);
        }
        for (from, to) in &definition.rename {
            let ((scope, source), (target_scope, target)) =
                (split_rename_path(from)?, split_rename_path(to)?);
            if scope != target_scope {
                return Err(format!(
                    "{from:?} and {to:?} in `rename` must be equal up to their last `*`, because a \
                     member cannot move into or out of an array's element"
                ));
            }
            let renames = projector.renames.entry(scope).or_default();
            if renames.values().any(|other| *other == target) {
                return Err(format!("`rename` moves two members to {to:?}"));
            }
            renames.insert(source, target);
        }
        Ok(projector)
    }

    pub(super) fn matching_nothing() -> Self {
        Self { conditions: [(Path::new(), BTreeSet::new())].into(), ..Self::default() }
    }

    /// Returns whether the top-level member `name` is kept, under its own name or another one.
    pub(super) fn keeps(&self, name: &str) -> bool {
        let path = vec![name.to_owned()];
        !self.exclude.contains(&path) && self.include.as_ref().is_none_or(|all| all.contains(&path))
    }

    /// Projects an object, given as the compact JSON of [`Object::text`]. Returns `None` if it does not
    /// match `where`, and fails if `rename` makes it larger or deeper than an object may be.
    pub fn apply(&self, id: &str, object: &str) -> Result<Option<Object>, json::Error> {
        let mut root = Node::Text(object);
        if !self.conditions.iter().all(|(path, allowed)| matches(&mut root, path, allowed)) {
            return Ok(None);
        }
        if let Some(paths) = &self.include {
            keep_only(&mut root, &Vec::from_iter(paths.iter().map(Vec::as_slice)));
        }
        for path in &self.exclude {
            root.visit(path, &mut |node| *node = Node::Removed);
        }
        // A path sorts after its ancestors, so this renames inside an array before the array moves.
        for (scope, renames) in self.renames.iter().rev() {
            root.visit(scope, &mut |node| rename(node, renames));
        }
        let mut text = String::with_capacity(object.len());
        root.write_to(&mut text);
        let text = json::escape_line_separators(&text).into_owned();
        let digest = Digest::of_text(id, &text)?;
        let fingerprint = fingerprint(digest, &text)?;
        Ok(Some(Object { text, digest, fingerprint }))
    }
}

/// Returns whether `path` exists, and each of its values is allowed.
fn matches(root: &mut Node, path: &[String], allowed: &BTreeSet<ComparableValue>) -> bool {
    let mut all_allowed = true;
    let exists = root.visit(path, &mut |node| {
        let mut text = String::new();
        node.write_to(&mut text);
        all_allowed &= ComparableValue::of(&text).is_ok_and(|value| allowed.contains(&value));
    });
    exists && all_allowed
}

/// Removes everything in `node` that is not at or below one of `paths`. Returns whether the node is
/// worth keeping as a member, which an object without any of the paths is not.
fn keep_only(node: &mut Node, paths: &[&[String]]) -> bool {
    if paths.is_empty() || paths.iter().any(|path| path.is_empty()) {
        return !paths.is_empty();
    }
    let below = |selects: &dyn Fn(&str) -> bool| -> Vec<&[String]> {
        paths.iter().filter(|path| selects(&path[0])).map(|path| &path[1..]).collect()
    };
    match node.split() {
        Node::Object(members) => {
            for member in members.iter_mut() {
                let paths = below(&|token| member.is_named(token));
                if !keep_only(&mut member.value, &paths) {
                    member.value = Node::Removed;
                }
            }
            members.iter().any(|member| !member.value.is_removed())
        }
        Node::Array(elements) => {
            for (index, element) in elements.iter_mut().enumerate() {
                let paths = below(&|token| selects_element(token, index));
                // A selected object stays even if it is empty, so that the others keep their indexes.
                let is_selected_object =
                    !paths.is_empty() && matches!(element.split(), Node::Object(_));
                if !keep_only(element, &paths) && !is_selected_object {
                    *element = Node::Removed;
                }
            }
            paths.iter().any(|path| path[0] == "*")
                || elements.iter().any(|element| !element.is_removed())
        }
        Node::Text(_) | Node::Removed => false,
    }
}

/// Moves members within `scope`. All of them are taken out first, so that two can swap their names.
fn rename(scope: &mut Node, renames: &BTreeMap<Path, Path>) {
    if !matches!(scope.split(), Node::Object(_)) {
        return;
    }
    let mut moved = BTreeMap::new();
    // Take a member before its ancestors, and put it after them.
    for (source, target) in renames.iter().rev() {
        scope.visit(source, &mut |node| {
            moved.insert(target, mem::replace(node, Node::Removed));
        });
    }
    for (target, value) in moved.into_iter().filter(|(_, value)| !value.is_removed()) {
        scope.put(target, value);
    }
}
