//! The SQL of a view in PostgreSQL.
//!
//! The view parses each object once, into a map from each member's name to its JSON text. It parses as
//! `json`, because `jsonb` fails on a number that does not fit in `numeric`.

use anyhow::{Result, ensure};
use postgres::error::SqlState;

use super::{catalog::View, nul, plan::Column, profile::Type, quote_identifier};
use crate::tables::Tables;

/// Matches a number with so many digits in its exponent or fraction that it might overflow `numeric`.
const HUGE_NUMBER: &str = "'[eE][-+]?[0-9]{4}|[.][0-9]{255}'";
/// The escape of the replacement character, which stands for U+0000. PostgreSQL's text cannot hold that.
const NUL_REPLACEMENT: &str = r"\ufffd";

/// Writes a literal that means the same with any `standard_conforming_strings`.
fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}

fn key(column: &Column) -> String {
    literal(&nul::encode_string(&column.member))
}

fn sql_type(column_type: Type) -> &'static str {
    match column_type {
        Type::Boolean => "boolean",
        Type::Integer => "bigint",
        Type::Number => "numeric",
        Type::Unknown | Type::Text => "text",
        Type::Json => "jsonb",
    }
}

/// Returns the condition under which the value `json` can be cast to this type.
fn fits(column_type: Type, json: &str) -> String {
    match column_type {
        Type::Boolean => format!("{json} IN ('true', 'false')"),
        // Unlike `AND`, `CASE` guarantees that the pattern is checked before the cast.
        Type::Integer => format!(
            "CASE WHEN {json} ~ '^-?[0-9]{{1,19}}$' THEN {json}::numeric BETWEEN {} AND {} ELSE false END",
            i64::MIN,
            i64::MAX
        ),
        Type::Number => format!("{json} ~ '^-?[0-9]' AND {json} !~ {HUGE_NUMBER}"),
        Type::Unknown | Type::Text => "true".into(),
        Type::Json => format!(
            "({json} !~ {HUGE_NUMBER} OR regexp_replace({json}, '\"[^\"]*\"', '', 'g') !~ {HUGE_NUMBER})"
        ),
    }
}

/// Returns SQL for the value `json` in a column of this type.
fn value(column_type: Type, json: &str) -> String {
    let decoded = nul::decode_sql(json, NUL_REPLACEMENT, literal);
    let text = match column_type {
        Type::Boolean | Type::Integer | Type::Number => json.into(),
        Type::Json => decoded,
        Type::Unknown | Type::Text => {
            format!(
                "CASE WHEN {json} LIKE '\"%' THEN {decoded}::json #>> '{{}}' ELSE {decoded} END"
            )
        }
    };
    format!(
        "CAST(CASE WHEN {} THEN {text} END AS {})",
        fits(column_type, json),
        sql_type(column_type)
    )
}

/// Returns SQL for a JSON object of the members that no column shows exactly.
fn extra(columns: &[Column]) -> String {
    let is_shown = columns.iter().map(|column| {
        format!("WHEN key = {} THEN {}\n", key(column), fits(column.column_type, "value"))
    });
    // `to_json` writes a backslash as `\\`, which the encoding does not allow.
    let name = format!("replace(to_json(key)::text, {}, {})", literal(r"\\"), literal(r"\u005c"));
    let object = format!("'{{' || string_agg({name} || ':' || value, ',') || '}}'");
    format!(
        "(SELECT {} FROM jsonb_each_text(parsed.members)
          WHERE CASE WHEN strpos(value, {}) > 0 THEN false\n{} END IS NOT TRUE)",
        nul::decode_sql(&object, r"\u0000", literal),
        literal(nul::ENCODED_NUL),
        String::from_iter(is_shown),
    )
}

fn select(columns: &[Column], table: &str, has_tenant: bool) -> String {
    let values = columns.iter().map(|column| {
        let json = format!("(parsed.members ->> {})", key(column));
        format!(",\n{} AS {}", value(column.column_type, &json), quote_identifier(&column.name))
    });
    format!(
        "SELECT {tenant}t.id AS _id, {extra} AS _extra{values}
         FROM {table} AS t CROSS JOIN LATERAL (
            SELECT jsonb_object_agg(key, value::text) AS members FROM json_each({encoded}::json)
            WHERE value::text <> 'null'
         ) AS parsed",
        tenant = if has_tenant { "t.tenant, " } else { "" },
        extra = extra(columns),
        values = String::from_iter(values),
        encoded = nul::encode_sql("t.object", literal),
    )
}

/// Fails unless the database can represent every character that a JSON escape can name.
pub fn check_encoding(tables: &mut Tables) -> Result<()> {
    let sql = "SELECT current_setting('server_encoding')";
    let encoding = tables.query_value(sql, &[])?.unwrap_or_default();
    ensure!(
        encoding == "UTF8",
        "--columns needs a database with the encoding UTF8, not {encoding}"
    );
    Ok(())
}

/// Creates the view, or replaces `old` and keeps its grants and options. The caller must have started a
/// transaction.
///
/// A column's type can change only by dropping the view. If the user's objects depend on it, this puts
/// the old types back into `view`, and returns a warning for each.
pub fn replace_view(
    tables: &mut Tables,
    view: &mut View,
    old: Option<&View>,
    table: &str,
) -> Result<Vec<String>> {
    let name = tables.database.quote(&view.name);
    let sql =
        "SELECT ' WITH (' || array_to_string(reloptions, ', ') || ')' FROM pg_catalog.pg_class
               WHERE oid = to_regclass($1)";
    let options = tables.query_value(sql, &[&name])?.unwrap_or_default();
    // Waiting for a long query of the view would hold up the mirror, and every later query too.
    let lock_timeout = tables.query_value("SELECT current_setting('lock_timeout')", &[])?;
    tables.execute("SET LOCAL lock_timeout = '1s'")?;

    let pairs = view.columns.iter_mut().zip(old.iter().flat_map(|old| &old.columns));
    let retyped = pairs.filter(|(new, old)| sql_type(new.column_type) != sql_type(old.column_type));
    let retyped = Vec::from_iter(retyped);
    let mut grants = Vec::new();
    let mut warnings = Vec::new();
    if !retyped.is_empty() {
        match drop_view(tables, &name)? {
            Some(dropped_grants) => grants = dropped_grants,
            None => warnings.extend(retyped.into_iter().map(|(new, old)| keep_type(new, old))),
        }
    }
    if old != Some(view) {
        let select = select(&view.columns, table, tables.tenant.is_some());
        tables.execute(&format!("CREATE OR REPLACE VIEW {name}{options} AS {select}"))?;
    }
    grants.iter().try_for_each(|grant| tables.execute(grant))?;
    let sql = "SELECT set_config('lock_timeout', $1, true)";
    tables.database.execute(sql, &[&lock_timeout.unwrap_or_default()])?;
    Ok(warnings)
}

/// Gives a column its old type again, and returns the warning for that.
fn keep_type(new: &mut Column, old: &Column) -> String {
    let wanted = std::mem::replace(&mut new.column_type, old.column_type);
    format!(
        "the column {:?} cannot become {} while other objects depend on the view; drop them, run the \
         mirror again, and recreate them",
        new.name,
        sql_type(wanted)
    )
}

/// Drops a view, and returns the statements that restore its grants. Returns `None` instead if other
/// objects depend on the view.
fn drop_view(tables: &mut Tables, name: &str) -> Result<Option<Vec<String>>> {
    let sql = "
        SELECT format('GRANT %s %s ON %s TO %s %s', privilege_type, target, $1,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
            CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END), ''
        FROM (
            SELECT '' AS target, relacl AS acl FROM pg_catalog.pg_class WHERE oid = to_regclass($1)
            UNION ALL
            SELECT format('(%I)', attname), attacl FROM pg_catalog.pg_attribute
            WHERE attrelid = to_regclass($1)
        ) AS lists, aclexplode(acl)";
    let mut grants = Vec::new();
    tables.database.query(sql, &[name], &mut |grant, _| {
        grants.push(grant.to_owned());
        Ok(())
    })?;
    let Err(error) = tables.savepoint(|tables| tables.execute(&format!("DROP VIEW {name}"))) else {
        return Ok(Some(grants));
    };
    let state = error.downcast_ref().and_then(postgres::Error::code);
    if state == Some(&SqlState::DEPENDENT_OBJECTS_STILL_EXIST) { Ok(None) } else { Err(error) }
}

pub fn is_generated_view(tables: &mut Tables, name: &str) -> Result<bool> {
    let sql = "SELECT attname::text FROM pg_catalog.pg_attribute
               JOIN pg_catalog.pg_class c ON c.oid = attrelid
               WHERE c.oid = to_regclass($1) AND relkind = 'v' AND attname = '_extra'";
    let name = tables.database.quote(name);
    Ok(tables.query_value(sql, &[&name])?.is_some())
}

pub fn rename_view(tables: &mut Tables, name: &str, new_name: &str) -> Result<()> {
    let name = tables.database.quote(name);
    tables.execute(&format!("ALTER VIEW {name} RENAME TO {}", quote_identifier(new_name)))
}
