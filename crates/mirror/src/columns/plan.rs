//! Chooses the name and the type of each member's column.
//!
//! A column is never removed, moved or renamed, so that the user's queries keep their meaning.

use std::collections::BTreeSet;

use scrollgate_protocol::{Digest, json::quote};
use serde::{Deserialize, Serialize};

use super::{
    profile::{MAX_COLUMNS, Profile, Type, add_spelling, is_usable_name},
    schema::Declared,
};
use crate::database::Dialect;

/// PostgreSQL truncates longer names.
pub const MAX_NAME_BYTES: usize = 63;

/// The column of one member. It is stored as JSON.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub member: String,
    pub name: String,
    #[serde(rename = "type")]
    pub column_type: Type,
    /// The member's name as JSON texts. SQLite before 3.45 finds a member only by its exact escapes.
    pub spellings: BTreeSet<String>,
}

/// Adds columns for new members, and updates the types of all.
pub fn update_columns(
    columns: &mut Vec<Column>,
    declared: &Declared,
    profile: &Profile,
    dialect: Dialect,
    has_tenant: bool,
) {
    // The data gives the order of the columns, but the schema's members get theirs first if the limit
    // does not allow one for every member.
    let members = Vec::from_iter(profile.members.keys().chain(declared.keys()));
    let mut chosen = BTreeSet::from_iter(columns.iter().map(|column| column.member.clone()));
    for member in declared.keys().chain(profile.members.keys()) {
        if chosen.len() < MAX_COLUMNS && is_usable_name(member) {
            chosen.insert(member.clone());
        }
    }
    for member in members.into_iter().filter(|member| chosen.contains(*member)) {
        if columns.iter().all(|column| column.member != *member) {
            columns.push(Column {
                member: member.clone(),
                name: free_name(member, columns, dialect, has_tenant),
                column_type: Type::Unknown,
                spellings: [quote(member)].into(),
            });
        }
    }
    for column in columns {
        let seen = profile.members.get(&column.member);
        for spelling in seen.iter().flat_map(|seen| &seen.spellings) {
            add_spelling(&mut column.spellings, spelling);
        }
        let seen_type = seen.map_or(Type::Unknown, |seen| seen.value_type);
        let from_data = column.column_type.widen(seen_type);
        column.column_type = match declared.get(&column.member).copied().flatten() {
            // A schema's integers can have any size, and can be written as `1.0`.
            Some(Type::Integer) if [column.column_type, seen_type].contains(&Type::Number) => {
                Type::Number
            }
            Some(from_schema) => from_schema,
            None => from_data,
        };
    }
}

/// Returns the member's own name if that is valid and free, and otherwise one with a hash of it.
fn free_name(member: &str, columns: &[Column], dialect: Dialect, has_tenant: bool) -> String {
    let mut taken = Vec::from_iter(columns.iter().map(|column| &*column.name));
    taken.extend(["_id", "_extra"].into_iter().chain(has_tenant.then_some("tenant")));
    let is_taken = |name: &str| match dialect {
        Dialect::Postgres => taken.contains(&name),
        // SQLite ignores case, and renames a view's column that is called `true` or `false`.
        Dialect::Sqlite => {
            taken.iter().chain(&["true", "false"]).any(|other| other.eq_ignore_ascii_case(name))
        }
    };
    let printable = member.replace(char::is_control, "_");
    if printable == member && member.len() <= MAX_NAME_BYTES && !is_taken(member) {
        return printable;
    }
    let prefix = &printable[..printable.floor_char_boundary(MAX_NAME_BYTES - 9)];
    let hash = (Digest::of_id(member).0 >> 96) as u32;
    let mut names = (0..=u32::MAX).map(|step| format!("{prefix}_{:08x}", hash.wrapping_add(step)));
    names.find(|name| !is_taken(name)).expect("there are fewer columns than hashes")
}

/// Describes the members that are not where the user would look for them.
pub fn warnings(columns: &[Column], profile: &Profile) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut with_column = 0;
    for Column { member, name, column_type, .. } in columns {
        if member != name {
            warnings.push(format!("the member {member:?} is in the column {name:?}"));
        }
        let Some(seen) = profile.members.get(member) else { continue };
        with_column += 1;
        let shows_anything = matches!(column_type, Type::Unknown | Type::Text | Type::Json);
        if !shows_anything && column_type.widen(seen.value_type) != *column_type {
            warnings.push(format!(
                "some values of {member:?} do not have the type of its column, and are only in _extra"
            ));
        }
    }
    if profile.is_incomplete || with_column < profile.members.len() {
        warnings.push("some members have no column, and are only in _extra".into());
    }
    warnings
}
