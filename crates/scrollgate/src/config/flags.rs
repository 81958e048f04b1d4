//! Merges the sources of settings. A flag overrides an environment variable, which overrides the
//! configuration file.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::{ADMIN_TOKEN, Config, INGEST_TOKEN, tokens_from_env};

/// The known `SCROLLGATE_*` variables that do not correspond to a flag of `serve`.
const OTHER_VARIABLES: [&str; 6] = [
    ADMIN_TOKEN,
    INGEST_TOKEN,
    "SCROLLGATE_LOG",
    "SCROLLGATE_URL",
    "SCROLLGATE_KEY",
    "SCROLLGATE_RELAY_SECRET",
];

/// The flags and environment variables that were given for [`Config`].
///
/// They are kept as clap's matches, because they can only be applied after the configuration file
/// has been read, and the file's path is one of them.
pub struct Flags(ArgMatches);

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        // The "for update" form makes every flag optional.
        Config::augment_args_for_update(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Flags {
    /// Reads the configuration file if one is named, applies the flags and variables on top of it,
    /// and validates the result.
    pub fn resolve(self) -> Result<Config> {
        let mut config = match self.0.get_one::<PathBuf>("config") {
            Some(path) => read_file(path).with_context(|| path.display().to_string())?,
            None => Config::default(),
        };
        let file_properties = config.kafka_properties.clone();
        let file_topic_settings = config.topic_settings.clone();
        config.update_from_arg_matches(&self.0)?;
        // Each pair is a separate setting, so a flag overrides only the pairs that it names.
        config.kafka_properties = file_properties.overridden_by(config.kafka_properties);
        config.topic_settings = file_topic_settings.overridden_by(config.topic_settings);
        config.admin_tokens = tokens_from_env(ADMIN_TOKEN)?;
        config.ingest_tokens = tokens_from_env(INGEST_TOKEN)?;
        config.validate()?;
        Ok(config)
    }
}

fn read_file(path: &Path) -> Result<Config> {
    let text = fs::read_to_string(path)?;
    // Report only the line number and the message. The error's `Display` output would quote the
    // line, which could contain a secret.
    toml::from_str(&text).map_err(|error| {
        let before_error = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        anyhow!(
            "line {}: {}",
            1 + memchr::memchr_iter(b'\n', before_error).count(),
            error.message()
        )
    })
}

/// Logs a warning for each unknown `SCROLLGATE_*` variable. Such a variable is not an error,
/// because Kubernetes sets some itself when a Service is named `scrollgate`.
pub fn warn_of_unknown_variables(config: &Config) {
    let serve = Flags::augment_args(Command::new("serve"));
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with("SCROLLGATE_")) {
        let has_flag = serve.get_arguments().any(|flag| flag.get_env() == Some(name.as_ref()));
        let has_token = config.operators.values().any(|operator| operator.token_env == name);
        if !has_flag && !has_token && !OTHER_VARIABLES.contains(&&*name) {
            tracing::warn!("ignoring the unknown variable {name}");
        }
    }
}
