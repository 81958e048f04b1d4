//! Where settings come from. Flags win over variables, and variables over the file.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::{ADMIN_TOKEN, Config, INGEST_TOKEN, tokens_in};

/// Variables without a flag of `serve`.
const OTHER_VARIABLES: [&str; 5] =
    [ADMIN_TOKEN, INGEST_TOKEN, "SCROLLGATE_LOG", "SCROLLGATE_URL", "SCROLLGATE_KEY"];

/// The flags and variables that were given, to be laid over the file.
pub struct Flags(ArgMatches);

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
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
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Flags {
    pub fn resolve(self) -> Result<Config> {
        let mut config = match self.0.get_one::<PathBuf>("config") {
            Some(path) => read_file(path).with_context(|| path.display().to_string())?,
            None => Config::default(),
        };
        let in_file = [config.kafka_properties.clone(), config.topic_settings.clone()];
        config.update_from_arg_matches(&self.0)?;
        // Each pair is a setting of its own, so a flag leaves the file's other pairs in force.
        for (given, mut all) in
            [&mut config.kafka_properties, &mut config.topic_settings].into_iter().zip(in_file)
        {
            all.0.append(&mut given.0);
            *given = all;
        }
        config.admin_tokens = tokens_in(ADMIN_TOKEN)?;
        config.ingest_tokens = tokens_in(INGEST_TOKEN)?;
        config.check()?;
        Ok(config)
    }
}

fn read_file(path: &Path) -> Result<Config> {
    let text = fs::read_to_string(path)?;
    // The error's own text quotes the line, which could hold a secret.
    toml::from_str(&text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        anyhow!("line {}: {}", 1 + memchr::memchr_iter(b'\n', before).count(), error.message())
    })
}

/// They are no error, because Kubernetes makes such variables for a Service.
pub fn warn_of_unknown_variables() {
    let serve = Flags::augment_args(Command::new("serve"));
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with("SCROLLGATE_")) {
        let has_flag = serve.get_arguments().any(|flag| flag.get_env() == Some(name.as_ref()));
        if !has_flag && !OTHER_VARIABLES.contains(&&*name) {
            tracing::warn!("ignoring the unknown variable {name}");
        }
    }
}
