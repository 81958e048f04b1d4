//! The SQL of a view in SQLite.
//!
//! The user's own SQLite library runs the view, so the SQL has to work in every version from 3.38 on.

use anyhow::{Context, Result};

use super::{catalog::View, nul, plan::Column, profile::Type, quote_identifier};
use crate::tables::Tables;

/// The path of a member that no encoded object has.
const NO_MEMBER: &str = r#"'$."\u00012"'"#;
/// Older versions allow only 127 arguments in a call.
const PATHS_PER_CALL: usize = 100;

fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Returns the path of each spelling of the column's member, as SQL.
fn paths(column: &Column) -> impl Iterator<Item = String> {
    column.spellings.iter().map(|spelling| literal(&format!("$.{}", nul::encode(spelling))))
}

/// Returns SQL for the JSON text of a member. The operator is written as a function, because a version
/// that cannot parse `->` would refuse to open the whole database.
fn member_json(path: &str) -> String {
    format!("\"->\"(document, {path})")
}

/// Returns the condition under which a column of this type can show the value `json`.
fn fits(column_type: Type, json: &str) -> String {
    match column_type {
        Type::Boolean => format!("{json} IN ('true', 'false')"),
        Type::Integer => format!("CAST(CAST({json} AS INTEGER) AS TEXT) = {json}"),
        Type::Number => format!("{json} GLOB '[-0-9]*'"),
        Type::Unknown | Type::Text | Type::Json => format!("{json} <> 'null'"),
    }
}

/// Returns SQL for the value `json` in a column of this type.
fn value(column_type: Type, json: &str) -> String {
    let when_fits = |value: &str| format!("CASE WHEN {} THEN {value} END", fits(column_type, json));
    let decoded = nul::decode_sql(json, r"\u0000", literal);
    match column_type {
        Type::Boolean => format!("CAST({} AS INTEGER)", when_fits(&format!("{json} = 'true'"))),
        Type::Integer => format!("CAST({} AS INTEGER)", when_fits(json)),
        Type::Number => when_fits(&exact_number(json)),
        Type::Json => format!("CAST({} AS TEXT)", when_fits(&decoded)),
        Type::Unknown | Type::Text => {
            let string = format!(
                "replace(replace(json_extract({json}, '$'), char(1, 48), char(0)), char(1, 49), char(1))"
            );
            let text = format!("CASE WHEN {json} GLOB '\"*' THEN {string} ELSE {decoded} END");
            format!("CAST({} AS TEXT)", when_fits(&text))
        }
    }
}

/// Returns SQL for a number as an INTEGER or a REAL if that keeps all of its digits, and otherwise as
/// text. A REAL keeps any 15 digits unless it underflows, and more if it prints them again.
fn exact_number(json: &str) -> String {
    let real = format!("CAST({json} AS REAL)");
    format!(
        "CASE WHEN {is_integer} THEN CAST({json} AS INTEGER)
         WHEN length(rtrim({json}, '0')) <= 15 AND (abs({real}) > 1e-300 OR {json} NOT GLOB '*[eE]*')
            OR {json} IN (printf('%!.15g', {real}), printf('%!.16g', {real}), printf('%!.17g', {real}))
         THEN {real} ELSE {json} END",
        is_integer = fits(Type::Integer, json)
    )
}

/// Returns SQL for the object without the members that their columns show.
fn extra(columns: &[Column]) -> String {
    let shown_path = |column: &Column| {
        let cases = paths(column).map(|path| {
            let json = member_json(&path);
            format!("WHEN {json} = 'null' OR {} THEN {path} ", fits(column.column_type, &json))
        });
        format!("CASE {} ELSE {NO_MEMBER} END", String::from_iter(cases))
    };
    let rest = columns.chunks(PATHS_PER_CALL).fold("document".to_owned(), |rest, columns| {
        format!(
            "json_remove({rest}, {})",
            Vec::from_iter(columns.iter().map(shown_path)).join(",\n")
        )
    });
    format!("nullif({}, '{{}}')", nul::decode_sql(&rest, r"\u0000", literal))
}

fn select(columns: &[Column], table: &str, has_tenant: bool) -> String {
    let mut members = String::new();
    let mut values = String::new();
    for (index, column) in columns.iter().enumerate() {
        let spellings = String::from_iter(paths(column).map(|path| member_json(&path) + ", "));
        members += &format!(",\ncoalesce({spellings}NULL) AS m{index}");
        let value = value(column.column_type, &format!("member.m{index}"));
        values += &format!(",\n{value} AS {}", quote_identifier(&column.name));
    }
    let tenant = if has_tenant { "tenant, " } else { "" };
    format!(
        "SELECT {tenant}id AS _id, {extra} AS _extra{values}
         FROM (SELECT *{members} FROM (
            SELECT {tenant}id, CASE WHEN instr(object, '\\') THEN {encoded} ELSE object END AS document
            FROM {table}
         )) AS member",
        extra = extra(columns),
        encoded = nul::encode_sql("object", literal),
    )
}

/// Creates or replaces the view. SQLite resolves names in each query, so views on top of it stay valid.
pub fn replace_view(tables: &mut Tables, view: &View, table: &str) -> Result<()> {
    let name = tables.database.quote(&view.name);
    let select = select(&view.columns, table, tables.tenant.is_some());
    tables.execute(&format!("DROP VIEW IF EXISTS {name}"))?;
    tables.execute(&format!("CREATE VIEW {name} AS {select}"))
}

/// Returns the `SELECT` of the view with this name, if a mirror has created it.
fn generated_select(tables: &mut Tables, name: &str) -> Result<Option<String>> {
    let start = format!("CREATE VIEW {} AS ", tables.database.quote(name));
    let sql = "SELECT substr(sql, length($1) + 1) FROM sqlite_schema
               WHERE instr(sql, $1) = 1 AND instr(sql, 'AS _extra')";
    tables.query_value(sql, &[&start])
}

pub fn is_generated_view(tables: &mut Tables, name: &str) -> Result<bool> {
    Ok(generated_select(tables, name)?.is_some())
}

pub fn rename_view(tables: &mut Tables, name: &str, new_name: &str) -> Result<()> {
    let select = generated_select(tables, name)?.context("the view no longer exists")?;
    tables.execute(&format!("CREATE VIEW {} AS {select}", tables.database.quote(new_name)))?;
    tables.execute(&format!("DROP VIEW {}", tables.database.quote(name)))
}
