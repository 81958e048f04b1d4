//! The server's settings, with their defaults and validation.

mod flags;
mod kafka_auth;
mod operators;
mod pairs;
mod values;

use std::{collections::BTreeMap, env, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use scrollgate_bucket::Location;
use scrollgate_control::CollectionSettings;
use scrollgate_gateway::{AuthSettings, PortalSettings, PublicUrl};
use scrollgate_log::{Lane, kafka};
use scrollgate_protocol::{CollectionName, Period};
use scrollgate_sources::{Source, SourceName};
use secrecy::SecretString;
use serde::Deserialize;
use url::Url;

use crate::telemetry::LogFormat;
pub use flags::{Flags, warn_of_unknown_variables};
pub use operators::{COMMAND_LINE_ACTOR, CONFIGURATION_ACTOR, OperatorSettings, add_operators};
use pairs::Pairs;
pub use values::{Interval, List, Network, Origin, Role};

/// The name of the environment variable that holds the admin tokens.
pub const ADMIN_TOKEN: &str = "SCROLLGATE_ADMIN_TOKEN";
/// The name of the environment variable that holds the tokens that are valid only for `/ingest`.
pub const INGEST_TOKEN: &str = "SCROLLGATE_INGEST_TOKEN";
pub const DEFAULT_PUBLIC_ADDRESS: &str = "127.0.0.1:8080";
pub const DEFAULT_PRIVATE_ADDRESS: &str = "127.0.0.1:8081";

const MAX_LANES: Lane = 1024;
/// The longest `snapshot_retention`. A node also discards its own cache at this age.
const MAX_SNAPSHOT_RETENTION: Duration = Duration::from_hours(14 * 24);
/// The maximum length of `topic_prefix`. Kafka allows 249 bytes in a topic's name, and scrollgate
/// appends up to 69: `.feed.` and a collection's name.
const MAX_PREFIX_BYTES: usize = 128;

// The defaults come from `Config::default`, and are repeated in each flag's help text. If clap
// supplied them, they would override the values in the configuration file.
/// The settings of `scrollgate serve`, as returned by [`Flags::resolve`].
#[derive(Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// What this process does, separated by commas. `ingest` accepts changes and applies them to
    /// the feeds. `gateway` serves the feeds and the admin API [default: ingest,gateway]
    #[arg(long, env = "SCROLLGATE_ROLES")]
    pub roles: List<Role>,

    /// The address of the public listener, where tenants read their feeds
    /// [default: 127.0.0.1:8080]
    #[arg(long, env = "SCROLLGATE_LISTEN", value_name = "HOST:PORT")]
    pub listen: String,

    /// The URL at which tenants reach the public listener, with any path prefix. Links to the portal
    /// start with it [default: http:// and the listener's address]
    #[arg(long, env = "SCROLLGATE_PUBLIC_URL", value_name = "URL")]
    #[serde(alias = "public-url")]
    pub public_url: Option<PublicUrl>,

    /// The address of the private listener, which serves /ingest, /admin, metrics and health
    /// checks. Do not expose it to tenants [default: 127.0.0.1:8081]
    #[arg(long, env = "SCROLLGATE_PRIVATE_LISTEN", value_name = "HOST:PORT")]
    #[serde(alias = "private-listen")]
    pub private_listen: String,

    /// The directory for local caches. Without --kafka, it also holds the only copy of the data
    /// [default: scrollgate-data]
    #[arg(long, env = "SCROLLGATE_DATA_DIR", value_name = "DIR")]
    #[serde(alias = "data-dir")]
    pub data_dir: PathBuf,

    /// Kafka's bootstrap servers. If omitted, data is stored in an embedded log in the data
    /// directory, which only one process can use
    #[arg(long, env = "SCROLLGATE_KAFKA", value_name = "HOST:PORT,...")]
    pub kafka: Option<List<String>>,

    /// librdkafka properties, such as those for TLS and SASL. A value of the form file:PATH is read
    /// from that file
    #[arg(
        long,
        env = "SCROLLGATE_KAFKA_PROPERTIES",
        value_name = "NAME=VALUE;...",
        hide_env_values = true
    )]
    pub kafka_properties: Pairs,

    /// Settings for the topics that scrollgate creates, such as replication.factor=3
    #[arg(long, env = "SCROLLGATE_TOPIC_SETTINGS", value_name = "NAME=VALUE;...")]
    pub topic_settings: Pairs,

    /// The prefix of every topic name, consumer group and transactional id [default: scrollgate]
    #[arg(long, env = "SCROLLGATE_TOPIC_PREFIX", value_name = "PREFIX")]
    #[serde(alias = "topic-prefix")]
    pub topic_prefix: String,

    /// The number of lanes. Tenants are divided among the lanes, which are written in parallel. Only
    /// an export and an import can change it [default: 12]
    #[arg(long, env = "SCROLLGATE_LANES")]
    pub lanes: Lane,

    /// The URL of each gateway shard's private listener. A shard is a group of gateways that holds
    /// a subset of the lanes. If omitted, every gateway holds every lane
    #[arg(long, env = "SCROLLGATE_SHARDS", value_name = "URL,...")]
    pub shards: List<Url>,

    /// The shard that this gateway belongs to, as an index into --shards that starts at 0
    #[arg(long, env = "SCROLLGATE_SHARD", value_name = "N")]
    pub shard: Option<u32>,

    /// Where to keep snapshots, from which a node with an empty disk starts faster: s3://BUCKET/PATH,
    /// gs://BUCKET/PATH, az://CONTAINER/PATH or file:///DIRECTORY
    // This is text, because clap would print an invalid value, and with it any password.
    #[arg(long, env = "SCROLLGATE_SNAPSHOTS", value_name = "URL", hide_env_values = true)]
    pub snapshots: Option<String>,

    /// How often a snapshot of each lane is saved [default: 6h]
    #[arg(long, env = "SCROLLGATE_SNAPSHOT_INTERVAL", value_name = "DURATION")]
    pub snapshot_interval: Interval,

    /// The age at which a snapshot is removed, even if there is no newer one [default: 3d]
    #[arg(long, env = "SCROLLGATE_SNAPSHOT_RETENTION", value_name = "DURATION")]
    pub snapshot_retention: Interval,

    /// Answer tenants and writers with 503, and run no source, until `scrollgate import` is complete. Set
    /// it on every node of a new deployment. It has no effect afterwards
    #[arg(
        long,
        env = "SCROLLGATE_AWAIT_IMPORT",
        value_name = "BOOL",
        num_args = 0..=1,
        default_missing_value = "true"
    )]
    #[serde(alias = "await-import")]
    pub await_import: Option<bool>,

    /// The age of the last full export at which the alert ScrollgateBackupTooOld fires. If omitted, it
    /// never does
    #[arg(long, env = "SCROLLGATE_BACKUP_MAX_AGE", value_name = "DURATION")]
    pub backup_max_age: Option<Period>,

    /// How often to look for expired history and deletes, and remove them [default: 1m]
    #[arg(long, env = "SCROLLGATE_RETENTION_INTERVAL", value_name = "DURATION")]
    pub retention_interval: Interval,

    /// How long events are kept, such as 90d or forever. Give every gateway the same value
    /// [default: 365d]
    #[arg(long, env = "SCROLLGATE_EVENT_RETENTION", value_name = "DURATION")]
    pub event_retention: Option<Period>,

    /// For how long a consumer stays in /admin/consumers after its last read. 0s turns the tracking of
    /// consumers off [default: 30d]
    #[arg(long, env = "SCROLLGATE_CONSUMER_RETENTION", value_name = "DURATION")]
    pub consumer_retention: scrollgate_protocol::Period,

    /// How long to wait for a stopped worker to return, before other workers make new standby copies of
    /// its lanes [default: 5m]
    #[arg(long, env = "SCROLLGATE_STANDBY_DELAY", value_name = "DURATION")]
    pub standby_delay: Interval,

    /// The rate limit for each tenant on this gateway. 0 disables the limit [default: 500]
    #[arg(long, env = "SCROLLGATE_TENANT_REQUESTS_PER_SECOND", value_name = "N")]
    pub tenant_requests_per_second: u32,

    /// How many streams and long polls each tenant may have open on this gateway. 0 disables the
    /// limit [default: 100]
    #[arg(long, env = "SCROLLGATE_TENANT_STREAMS", value_name = "N")]
    pub tenant_streams: u32,

    /// The maximum number of open connections on each listener [default: 20000]
    #[arg(long, env = "SCROLLGATE_MAX_CONNECTIONS", value_name = "N")]
    pub max_connections: u32,

    /// How long to wait for a client that is neither sending its request nor reading the response
    /// [default: 30s]
    #[arg(long, env = "SCROLLGATE_CLIENT_TIMEOUT", value_name = "DURATION")]
    pub client_timeout: Interval,

    /// The origins of the web pages that may read feeds, such as https://app.example.com, or * for
    /// any origin
    #[arg(long, env = "SCROLLGATE_CORS_ORIGINS", value_name = "ORIGIN,...")]
    pub cors_origins: List<Origin>,

    /// Networks that hints (webhooks to tenants) may be sent to, in addition to public addresses
    #[arg(long, env = "SCROLLGATE_HINTS_ALLOW_NETWORKS", value_name = "CIDR,...")]
    pub hints_allow_networks: List<Network>,

    /// The format of the log lines on standard error [default: text]
    #[arg(long, env = "SCROLLGATE_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: LogFormat,

    /// A TOML file that can contain any of these settings, as well as collections, authentication
    /// settings and sources. Flags and environment variables override it
    #[arg(long, env = "SCROLLGATE_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,

    /// The file's `[collections.NAME]` tables. Each is created or updated at start-up.
    #[arg(skip)]
    pub collections: BTreeMap<CollectionName, CollectionSettings>,
    /// The file's `[auth]` table, which sets how to check credentials that the provider issues.
    #[arg(skip)]
    pub auth: AuthSettings,
    /// The file's `[operators.NAME]` tables. Only `serve` reads their tokens.
    #[arg(skip)]
    pub operators: BTreeMap<String, OperatorSettings>,
    /// The file's `[portal]` table.
    #[arg(skip)]
    pub portal: PortalSettings,
    /// The file's `[sources.NAME]` tables. [`Config::parse_sources`] interprets them.
    #[arg(skip)]
    pub sources: BTreeMap<SourceName, toml::Table>,
    /// The tokens from the variable [`ADMIN_TOKEN`].
    #[arg(skip)]
    #[serde(skip)]
    pub admin_tokens: Vec<SecretString>,
    /// The tokens from the variable [`INGEST_TOKEN`].
    #[arg(skip)]
    #[serde(skip)]
    pub ingest_tokens: Vec<SecretString>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            roles: List(vec![Role::Ingest, Role::Gateway]),
            listen: DEFAULT_PUBLIC_ADDRESS.into(),
            public_url: None,
            private_listen: DEFAULT_PRIVATE_ADDRESS.into(),
            data_dir: "scrollgate-data".into(),
            kafka: None,
            kafka_properties: Pairs::default(),
            topic_settings: Pairs::default(),
            log_format: LogFormat::Text,
            topic_prefix: "scrollgate".into(),
            lanes: 12,
            shards: List::default(),
            shard: None,
            snapshots: None,
            snapshot_interval: Interval(Duration::from_hours(6)),
            snapshot_retention: Interval(Duration::from_hours(3 * 24)),
            retention_interval: Interval(Duration::from_mins(1)),
            await_import: None,
            backup_max_age: None,
            event_retention: None,
            consumer_retention: scrollgate_protocol::Period::hours(30 * 24),
            standby_delay: Interval(Duration::from_mins(5)),
            tenant_requests_per_second: 500,
            tenant_streams: 100,
            max_connections: 20_000,
            client_timeout: Interval(Duration::from_secs(30)),
            cors_origins: List::default(),
            hints_allow_networks: List::default(),
            config: None,
            collections: BTreeMap::new(),
            auth: AuthSettings::default(),
            operators: BTreeMap::new(),
            portal: PortalSettings::default(),
            sources: BTreeMap::new(),
            admin_tokens: Vec::new(),
            ingest_tokens: Vec::new(),
        }
    }
}

impl Config {
    pub fn has_role(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    /// Returns the retention of events, if the operator has chosen one.
    pub fn event_retention(&self) -> Option<Duration> {
        self.event_retention.as_ref().map(Period::duration)
    }

    /// Returns where snapshots are kept, or `None` if they are turned off.
    pub fn snapshot_location(&self) -> Result<Option<Location>> {
        let parse = |url: &str| url.parse().map_err(|problem| anyhow!("snapshots: {problem}"));
        self.snapshots.as_deref().map(parse).transpose()
    }

    /// Returns the settings for connecting to Kafka, or `None` if the embedded log is used.
    pub fn kafka_settings(&self) -> Result<Option<kafka::Settings>> {
        let Some(brokers) = &self.kafka else { return Ok(None) };
        let brokers = brokers.join(",");
        Ok(Some(kafka::Settings {
            prefix: self.topic_prefix.clone(),
            lanes: self.lanes,
            properties: kafka_auth::properties(&self.kafka_properties, &brokers)?,
            brokers,
            topic_settings: self.topic_settings.0.clone(),
        }))
    }

    /// Parses and validates the settings of every source.
    pub fn parse_sources(&self) -> Result<BTreeMap<SourceName, Source>> {
        let mut sources = BTreeMap::new();
        for (name, table) in &self.sources {
            let source = self.parse_source(table.clone());
            sources.insert(name.clone(), source.with_context(|| format!("sources.{name}"))?);
        }
        for (name, source) in &sources {
            for collection in source.claimed_collections() {
                let mut others = sources.iter().filter(|(other, _)| *other != name);
                if let Some((other, _)) =
                    others.find(|(_, other)| other.collections().contains(&collection))
                {
                    bail!(
                        "sources.{name}: the source {other} also writes to the collection {collection}, \
                         but a PostgreSQL source must have its collections to itself"
                    );
                }
            }
        }
        Ok(sources)
    }

    /// Parses one source's table. A source that reads a topic uses this deployment's Kafka brokers
    /// and properties, unless its own `kafka` and `kafka_properties` keys replace them.
    fn parse_source(&self, mut table: toml::Table) -> Result<Source> {
        let reads_topic = table.contains_key("topic");
        let mut take_kafka_key = |key| if reads_topic { table.remove(key) } else { None };
        let brokers: Option<List<String>> =
            take_kafka_key("kafka").map(toml::Value::try_into).transpose().context("kafka")?;
        let properties: Option<Pairs> = take_kafka_key("kafka_properties")
            .map(toml::Value::try_into)
            .transpose()
            .context("kafka_properties")?;
        let mut kafka = match brokers {
            // Do not inherit this deployment's properties. They can contain its password, which
            // must not be sent to another cluster.
            Some(brokers) => Some(kafka::Settings {
                brokers: brokers.join(","),
                prefix: self.topic_prefix.clone(),
                ..Default::default()
            }),
            None => self.kafka_settings()?,
        };
        if let Some((kafka, properties)) = kafka.as_mut().zip(properties) {
            kafka.properties = kafka_auth::properties(&properties, &kafka.brokers)?;
        }
        Source::parse(table, kafka)
    }

    fn validate(&self) -> Result<()> {
        ensure!(!self.roles.is_empty(), "roles is empty; set it to ingest, gateway or both");
        ensure!(self.max_connections > 0, "max_connections must be 1 or more");
        ensure!((1..=MAX_LANES).contains(&self.lanes), "lanes must be from 1 to {MAX_LANES}");
        // An empty list does not select the embedded log, because the operator who set it expects
        // the data to be in Kafka.
        ensure!(
            self.kafka.as_ref().is_none_or(|brokers| !brokers.is_empty()),
            "kafka is empty; list at least one broker, or omit it to use the embedded log"
        );
        ensure!(
            self.kafka_properties.is_well_formed() && self.topic_settings.is_well_formed(),
            "kafka_properties and topic_settings must be NAME=VALUE pairs, separated by semicolons"
        );
        ensure!(
            self.event_retention.as_ref().is_none_or(|period| period.duration().as_secs() > 0),
            "event_retention must be at least 1s"
        );
        self.snapshot_location()?;
        ensure!(
            (2 * self.snapshot_interval.0..=MAX_SNAPSHOT_RETENTION)
                .contains(&self.snapshot_retention.0),
            "snapshot_retention must be at least twice snapshot_interval, and at most 14d"
        );
        let is_http = |url: &Url| ["http", "https"].contains(&url.scheme());
        ensure!(self.shards.iter().all(is_http), "shards must start with http:// or https://");
        let shard_count = self.shards.len();
        ensure!(
            shard_count <= self.lanes as usize,
            "shards lists more shards than there are lanes"
        );
        ensure!(
            shard_count < 2 || self.kafka.is_some(),
            "more than one shard requires kafka, because only one process can use the embedded log"
        );
        ensure!(
            self.shard.map_or(shard_count == 0, |index| (index as usize) < shard_count)
                || !self.has_role(Role::Gateway),
            "shard and shards go together; set shard to this gateway's index in shards, from 0"
        );
        let is_valid_in_topic_name =
            |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        ensure!(
            (1..=MAX_PREFIX_BYTES).contains(&self.topic_prefix.len())
                && self.topic_prefix.bytes().all(is_valid_in_topic_name),
            "topic_prefix must be 1 to {MAX_PREFIX_BYTES} letters, digits, dots, dashes and underscores"
        );
        for (name, settings) in &self.collections {
            settings.check().map_err(|problem| anyhow!("collections.{name}: {problem}"))?;
        }
        self.parse_sources()?;
        Ok(())
    }
}

/// Returns the tokens in the environment variable `variable`, or none if it is not set.
pub fn tokens_from_env(variable: &str) -> Result<Vec<SecretString>> {
    let list = env::var_os(variable).unwrap_or_default();
    split_tokens(&list.to_string_lossy()).context(variable.to_owned())
}

/// Splits a comma-separated list of tokens, and skips empty entries.
pub fn split_tokens(list: &str) -> Result<Vec<SecretString>> {
    let tokens: Vec<_> = list.split(',').map(str::trim).filter(|token| !token.is_empty()).collect();
    let is_valid_in_header = |token: &&str| token.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    ensure!(tokens.iter().all(is_valid_in_header), "a token must be printable ASCII");
    Ok(tokens.into_iter().map(Into::into).collect())
}
