//! The `[operators.NAME]` tables, which give people and services tokens of their own.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use scrollgate_web::{Operator, TokenRole, Tokens};
use secrecy::ExposeSecret;
use serde::Deserialize;

use super::tokens_from_env;

/// The actor of the changes that a configuration file makes at start-up.
pub const CONFIGURATION_ACTOR: &str = "configuration";
/// The actor of a command that changes the log directly.
pub const COMMAND_LINE_ACTOR: &str = "command-line";

const RESERVED_NAMES: [&str; 5] =
    [Tokens::ADMIN_NAME, Tokens::INGEST_NAME, CONFIGURATION_ACTOR, COMMAND_LINE_ACTOR, "portal"];
const MAX_NAME_BYTES: usize = 64;

/// One operator's table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OperatorSettings {
    /// The environment variable that holds the operator's tokens, separated by commas.
    pub token_env: String,
    role: OperatorRole,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum OperatorRole {
    Support,
    Admin,
}

/// Adds the tokens of every operator to `tokens`. It is an error if an operator has no token, or has
/// one that somebody else has too.
pub fn add_operators(
    tokens: &mut Tokens,
    operators: &BTreeMap<String, OperatorSettings>,
) -> Result<()> {
    for (name, settings) in operators {
        add_operator(tokens, name, settings).with_context(|| format!("operators.{name}"))?;
    }
    Ok(())
}

fn add_operator(tokens: &mut Tokens, name: &str, settings: &OperatorSettings) -> Result<()> {
    let is_valid = |byte: u8| byte.is_ascii_alphanumeric() || b"._@-".contains(&byte);
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_valid),
        "a name must be 1 to {MAX_NAME_BYTES} letters, digits and the characters . _ @ -"
    );
    ensure!(!RESERVED_NAMES.contains(&name), "events use this name for another actor; rename it");
    let variable = &settings.token_env;
    let own_tokens = tokens_from_env(variable)?;
    ensure!(!own_tokens.is_empty(), "the variable {variable} is not set, or is empty");
    let role = match settings.role {
        OperatorRole::Support => TokenRole::Support,
        OperatorRole::Admin => TokenRole::Admin,
    };
    for token in &own_tokens {
        if let Some(owner) =
            tokens.owner(token.expose_secret()).filter(|owner| *owner.name != *name)
        {
            bail!(
                "{variable} has a token that also belongs to `{}`; give each operator its own",
                owner.name
            );
        }
        tokens.add(token, Operator { name: name.into(), role });
    }
    Ok(())
}
