//! The librdkafka properties that the operator supplies, such as those for TLS and SASL.

use std::{collections::BTreeMap, sync::Arc};

use rdkafka::{ClientConfig, error::KafkaError};
use secrecy::{ExposeSecret, SecretString};

use super::oauth::{TokenRefresher, TokenSource};
use crate::{Error, Result};

/// The properties that the operator may not set, because scrollgate's guarantees depend on them. A
/// property that has an alias is listed under both names.
const RESERVED: [&str; 18] = [
    "acks",
    "allow.auto.create.topics",
    "auto.offset.reset",
    "bootstrap.servers",
    "check.crcs",
    "delivery.timeout.ms",
    "enable.auto.commit",
    "enable.idempotence",
    "enable.partition.eof",
    "group.id",
    "group.protocol",
    "isolation.level",
    "message.timeout.ms",
    "metadata.broker.list",
    "request.required.acks",
    "retry.backoff.max.ms",
    "retry.backoff.ms",
    "transactional.id",
];

/// Pairs of properties in which librdkafka requires the second to be at least as large as the first.
const ORDERED: [[&str; 2]; 3] = [
    [SESSION_TIMEOUT, "max.poll.interval.ms"],
    ["reconnect.backoff.ms", "reconnect.backoff.max.ms"],
    ["message.max.bytes", "fetch.max.bytes"],
];

const SESSION_TIMEOUT: &str = "session.timeout.ms";
const SOCKET_TIMEOUT: &str = "socket.timeout.ms";
/// librdkafka accepts a session timeout of up to an hour, but converts it to microseconds in a 32-bit
/// integer, which overflows above this value.
const MAX_SESSION_TIMEOUT_MS: u32 = i32::MAX as u32 / 1000;

/// Validated librdkafka properties. All values are treated as secrets, because some are passwords.
#[derive(Debug, Clone, Default)]
pub struct Properties {
    values: BTreeMap<String, SecretString>,
    tokens: Option<Arc<TokenRefresher>>,
}

impl Properties {
    /// Fails if a property is one that scrollgate must set itself, with or without the `topic.`
    /// prefix.
    pub fn new(properties: BTreeMap<String, SecretString>) -> Result<Self> {
        match properties.keys().find(|name| RESERVED.contains(&name.trim_start_matches("topic."))) {
            Some(name) => Err(Error::Misconfigured(format!(
                "scrollgate must set the Kafka property {name} itself; leave it out"
            ))),
            None => Ok(Self { values: properties, tokens: None }),
        }
    }

    /// Makes every client authenticate with tokens from `source`. The properties must select the
    /// SASL mechanism OAUTHBEARER.
    pub fn with_token_source(self, source: Box<dyn TokenSource>) -> Self {
        Self { tokens: Some(Arc::new(TokenRefresher::new(source))), ..self }
    }

    /// Returns how long a worker may be silent before the others take its lanes.
    pub fn session_timeout(&self) -> std::time::Duration {
        let configured = self.values.get(SESSION_TIMEOUT);
        let millis = configured.and_then(|value| value.expose_secret().trim().parse().ok());
        std::time::Duration::from_millis(millis.unwrap_or(6000).min(MAX_SESSION_TIMEOUT_MS).into())
    }

    pub(super) fn tokens(&self) -> Option<&Arc<TokenRefresher>> {
        self.tokens.as_ref()
    }

    /// Returns a copy of `config` in which these properties override the existing values.
    pub(super) fn apply_to(&self, config: &ClientConfig) -> ClientConfig {
        let mut config = config.clone();
        for (name, value) in &self.values {
            config.set(name, value.expose_secret());
        }
        self.resolve_conflicts(&mut config);
        config
    }

    /// Adjusts the properties that depend on each other, so that librdkafka does not refuse a value
    /// from the operator because of one that scrollgate chose.
    fn resolve_conflicts(&self, config: &mut ClientConfig) {
        let number =
            |config: &ClientConfig, name: &str| config.get(name)?.trim().parse::<u32>().ok();
        if number(config, SESSION_TIMEOUT) > Some(MAX_SESSION_TIMEOUT_MS) {
            config.set(SESSION_TIMEOUT, MAX_SESSION_TIMEOUT_MS.to_string());
        }
        for [lower, upper] in ORDERED {
            if let Some((minimum, value)) = number(config, lower).zip(number(config, upper))
                && !self.values.contains_key(upper)
            {
                config.set(upper, value.max(minimum).to_string());
            }
        }
        // Without the property, a transactional producer uses the longest value that is allowed.
        if config.get("transactional.id").is_some()
            && number(config, SOCKET_TIMEOUT) > number(config, "transaction.timeout.ms")
        {
            config.remove(SOCKET_TIMEOUT);
        }
    }
}

/// Converts an error from creating a client. For an invalid property, rdkafka's own message is not
/// used, because it includes the value, which can be a password.
pub fn client_creation_error(error: KafkaError) -> Error {
    Error::Misconfigured(match error {
        KafkaError::ClientConfig(_, cause, name, _) => {
            format!("the Kafka property {name}: {cause}")
        }
        KafkaError::ClientCreation(cause) => format!("cannot create a Kafka client: {cause}"),
        other => return Error::unavailable("create a Kafka client", other),
    })
}
