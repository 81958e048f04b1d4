//! The server's configuration. Flags win over variables, and variables over the file.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, Command};
use scrollgate_control::Settings;
use scrollgate_log::Lane;
use scrollgate_protocol::CollectionName;
use secrecy::SecretString;
use serde::{Deserialize, Deserializer};

pub const ADMIN_TOKEN: &str = "SCROLLGATE_ADMIN_TOKEN";
pub const INGEST_TOKEN: &str = "SCROLLGATE_INGEST_TOKEN";
pub const PUBLIC_ADDRESS: &str = "127.0.0.1:8080";
pub const PRIVATE_ADDRESS: &str = "127.0.0.1:8081";

const MAX_LANES: Lane = 1024;
/// Kafka allows 249 bytes, and the longest name after the prefix takes 69.
const PREFIX_BYTES: usize = 128;

/// Variables without a flag of `serve`.
const OTHER_VARIABLES: [&str; 5] =
    [ADMIN_TOKEN, INGEST_TOKEN, "SCROLLGATE_LOG", "SCROLLGATE_URL", "SCROLLGATE_KEY"];
/// An operator who sets one of these relies on it, so it must not be ignored.
const UNSUPPORTED_VARIABLES: [&str; 7] = [
    "SCROLLGATE_CORS_ORIGINS",
    "SCROLLGATE_HINTS_ALLOW_NETWORKS",
    "SCROLLGATE_RETENTION_INTERVAL",
    "SCROLLGATE_SHARD",
    "SCROLLGATE_SHARDS",
    "SCROLLGATE_TENANT_REQUESTS_PER_SECOND",
    "SCROLLGATE_TENANT_STREAMS",
];

/// Both the flags and the file.
#[derive(Default, Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Flags {
    /// What this process does [default: ingest,gateway]
    #[arg(long, env = "SCROLLGATE_ROLES")]
    #[serde(deserialize_with = "comma_separated")]
    roles: Option<String>,

    /// The address for tenants [default: 127.0.0.1:8080]
    #[arg(long, env = "SCROLLGATE_LISTEN", value_name = "HOST:PORT")]
    listen: Option<String>,

    /// The address for /ingest, /admin, metrics and probes [default: 127.0.0.1:8081]
    #[arg(long, env = "SCROLLGATE_PRIVATE_LISTEN", value_name = "HOST:PORT")]
    #[serde(alias = "private-listen")]
    private_listen: Option<String>,

    /// Holds caches, and without --kafka the log itself [default: scrollgate-data]
    #[arg(long, env = "SCROLLGATE_DATA_DIR", value_name = "DIR")]
    #[serde(alias = "data-dir")]
    data_dir: Option<PathBuf>,

    /// Kafka's bootstrap servers. Without them the log is embedded, for one process
    #[arg(long, env = "SCROLLGATE_KAFKA", value_name = "HOST:PORT,...")]
    #[serde(deserialize_with = "comma_separated")]
    kafka: Option<String>,

    /// Starts the name of every topic, group and transactional id [default: scrollgate]
    #[arg(long, env = "SCROLLGATE_TOPIC_PREFIX", value_name = "PREFIX")]
    #[serde(alias = "topic-prefix")]
    topic_prefix: Option<String>,

    /// How many writers work in parallel. It is fixed at the first start [default: 12]
    #[arg(long, env = "SCROLLGATE_LANES")]
    lanes: Option<Lane>,

    /// A TOML file with any of these settings, and with collections
    #[arg(long, env = "SCROLLGATE_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,

    #[arg(skip)]
    collections: BTreeMap<CollectionName, Settings>,
}

fn comma_separated<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string, or a list of strings")]
    enum Spelling {
        Text(String),
        List(Vec<String>),
    }
    Ok(Some(match Spelling::deserialize(from)? {
        Spelling::Text(text) => text,
        Spelling::List(list) => list.join(","),
    }))
}

pub struct Config {
    pub ingest: bool,
    pub gateway: bool,
    pub listen: String,
    pub private_listen: String,
    pub data_dir: PathBuf,
    pub kafka: Option<String>,
    pub topic_prefix: String,
    pub lanes: Lane,
    pub collections: BTreeMap<CollectionName, Settings>,
    pub admin_tokens: Vec<SecretString>,
    pub ingest_tokens: Vec<SecretString>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            ingest: true,
            gateway: true,
            listen: PUBLIC_ADDRESS.into(),
            private_listen: PRIVATE_ADDRESS.into(),
            data_dir: "scrollgate-data".into(),
            kafka: None,
            topic_prefix: "scrollgate".into(),
            lanes: 12,
            collections: BTreeMap::new(),
            admin_tokens: Vec::new(),
            ingest_tokens: Vec::new(),
        }
    }
}

impl Flags {
    pub fn resolve(self) -> Result<Config> {
        check_variables()?;
        let read = |path: &Path| read_file(path).with_context(|| path.display().to_string());
        let file = self.config.as_deref().map(read).transpose()?.unwrap_or_default();
        let roles = self.roles.or(file.roles).unwrap_or_else(|| "ingest,gateway".into());
        let roles: Vec<_> = roles.split(',').map(str::trim).collect();
        if let Some(role) = roles.iter().find(|role| !["ingest", "gateway"].contains(role)) {
            bail!("roles: {role:?} is neither ingest nor gateway");
        }
        let default = Config::default();
        let config = Config {
            ingest: roles.contains(&"ingest"),
            gateway: roles.contains(&"gateway"),
            listen: self.listen.or(file.listen).unwrap_or(default.listen),
            private_listen: self
                .private_listen
                .or(file.private_listen)
                .unwrap_or(default.private_listen),
            data_dir: self.data_dir.or(file.data_dir).unwrap_or(default.data_dir),
            kafka: self.kafka.or(file.kafka),
            topic_prefix: self.topic_prefix.or(file.topic_prefix).unwrap_or(default.topic_prefix),
            lanes: self.lanes.or(file.lanes).unwrap_or(default.lanes),
            collections: file.collections,
            admin_tokens: tokens_in(ADMIN_TOKEN)?,
            ingest_tokens: tokens_in(INGEST_TOKEN)?,
        };
        config.check()?;
        Ok(config)
    }
}

impl Config {
    fn check(&self) -> Result<()> {
        ensure!((1..=MAX_LANES).contains(&self.lanes), "lanes must be from 1 to {MAX_LANES}");
        // Falling back on the embedded log would put the data where nobody expects it.
        let is_blank = |brokers: &String| brokers.trim().is_empty();
        ensure!(
            !self.kafka.as_ref().is_some_and(is_blank),
            "kafka is empty; name a broker, or leave it out"
        );
        let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        ensure!(
            (1..=PREFIX_BYTES).contains(&self.topic_prefix.len())
                && self.topic_prefix.bytes().all(is_legal),
            "topic_prefix must be 1 to {PREFIX_BYTES} letters, digits, dots, dashes and underscores"
        );
        for (name, settings) in &self.collections {
            settings.check().map_err(|problem| anyhow!("collections.{name}: {problem}"))?;
        }
        Ok(())
    }
}

fn read_file(path: &Path) -> Result<Flags> {
    let text = fs::read_to_string(path)?;
    // The error's own text quotes the line, which could hold a secret.
    toml::from_str(&text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        anyhow!("line {}: {}", 1 + memchr::memchr_iter(b'\n', before).count(), error.message())
    })
}

/// Only warns of unknown names, because Kubernetes makes such variables for a Service.
fn check_variables() -> Result<()> {
    let serve = Flags::augment_args(Command::new("serve"));
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with("SCROLLGATE_")) {
        ensure!(
            !UNSUPPORTED_VARIABLES.contains(&&*name),
            "{name} is not supported by this version; unset it"
        );
        let has_flag = serve.get_arguments().any(|flag| flag.get_env() == Some(name.as_ref()));
        if !has_flag && !OTHER_VARIABLES.contains(&&*name) {
            tracing::warn!("ignoring the unknown variable {name}");
        }
    }
    Ok(())
}

pub fn tokens_in(variable: &str) -> Result<Vec<SecretString>> {
    let list = env::var_os(variable).unwrap_or_default();
    split_tokens(&list.to_string_lossy()).context(variable.to_owned())
}

pub fn split_tokens(list: &str) -> Result<Vec<SecretString>> {
    let tokens: Vec<_> = list.split(',').map(str::trim).filter(|token| !token.is_empty()).collect();
    let fits_header = |token: &&str| token.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    ensure!(tokens.iter().all(fits_header), "a token must be printable ASCII");
    Ok(tokens.into_iter().map(Into::into).collect())
}
