//! The operator's own librdkafka properties.

use std::collections::BTreeMap;

use rdkafka::{ClientConfig, error::KafkaError};
use secrecy::{ExposeSecret, SecretString};

use crate::{Error, Result};

/// The promises rest on these, under either of their names.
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

#[derive(Debug, Clone, Default)]
pub struct Properties(BTreeMap<String, SecretString>);

impl Properties {
    pub fn new(all: BTreeMap<String, SecretString>) -> Result<Self> {
        match all.keys().find(|name| RESERVED.contains(&name.trim_start_matches("topic."))) {
            Some(name) => Err(Error::Misconfigured(format!(
                "scrollgate must set the Kafka property {name} itself; leave it out"
            ))),
            None => Ok(Self(all)),
        }
    }

    pub(super) fn over(&self, config: &ClientConfig) -> ClientConfig {
        let mut config = config.clone();
        self.0.iter().for_each(|(name, value)| _ = config.set(name, value.expose_secret()));
        config
    }
}

/// The error's own text would repeat the value, which can be a password.
pub fn refusal(error: KafkaError) -> Error {
    Error::Misconfigured(match error {
        KafkaError::ClientConfig(_, cause, name, _) => {
            format!("the Kafka property {name}: {cause}")
        }
        KafkaError::ClientCreation(cause) => format!("cannot make a Kafka client: {cause}"),
        other => return Error::unavailable("make a Kafka client", other),
    })
}
