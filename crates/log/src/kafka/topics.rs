//! Making topics, and checking that existing ones cannot lose data.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rdkafka::{
    Offset as KafkaOffset,
    admin::{
        AdminClient, AdminOptions, AlterConfig, ConfigResource, ConfigSource, NewTopic,
        ResourceSpecifier, TopicReplication,
    },
    error::RDKafkaErrorCode,
};
use scrollgate_protocol::limits::MIB;

use super::{
    blocking,
    client::{Context, Detached, RECORD_BYTES, Settings, Watermarks, failed_to, not_allowed},
};
use crate::{Error, Offset, Partition, Result, Topic, topic::Cleanup};

const ADMIN_TIMEOUT: Duration = Duration::from_secs(10);
/// A reader that is away for longer can miss transaction markers. Kafka's default is one day.
const MARKER_RETENTION: Duration = Duration::from_hours(28 * 24);
/// Brokers learn of a new topic or setting a moment after the controller has answered.
const LOOKS: usize = 50;
const LOOK_PAUSE: Duration = Duration::from_millis(100);

const COMPACTION_LAG: &str = "min.compaction.lag.ms";
const REPLICAS: &str = "replication.factor";
const MESSAGE_BYTES: &str = "max.message.bytes";

type Config = BTreeMap<&'static str, String>;

#[derive(Clone, Copy)]
pub enum History {
    AtLeast(Duration),
    Exactly(Duration),
}

impl History {
    fn millis(self) -> i64 {
        let (Self::AtLeast(history) | Self::Exactly(history)) = self;
        history.as_millis().try_into().unwrap_or(i64::MAX)
    }

    fn allows(self, lag: i64) -> bool {
        lag == self.millis() || matches!(self, Self::AtLeast(_) if lag > self.millis())
    }
}

pub struct Topics {
    settings: Arc<Settings>,
    watermarks: Arc<Watermarks>,
    admin: Detached<AdminClient<Context>>,
}

impl Topics {
    pub fn new(settings: &Arc<Settings>, watermarks: &Arc<Watermarks>) -> Result<Self> {
        let admin = settings.create(&settings.client())?;
        Ok(Self { settings: Arc::clone(settings), watermarks: Arc::clone(watermarks), admin })
    }

    pub async fn ensure(&self, topic: &Topic, history: Option<History>) -> Result<()> {
        let name = self.settings.name(topic);
        let (mut created, mut altered) = (false, false);
        let mut fault = "is missing, or this user may not describe its settings".to_owned();
        for _ in 0..LOOKS {
            if let Some((partitions, config)) = self.look(&name).await? {
                self.check(topic, partitions, &config)?;
                let corrections = corrections(&config, history);
                fault = format!("needs {corrections:?}, and this user could not set that");
                if corrections.is_empty() {
                    return Ok(());
                } else if !std::mem::replace(&mut altered, true) {
                    self.alter(&name, &config, &corrections).await?;
                    continue;
                }
            } else if !std::mem::replace(&mut created, true) {
                self.create(topic, history).await?;
                continue;
            }
            tokio::time::sleep(LOOK_PAUSE).await;
        }
        Err(Error::unavailable("set up a topic", format!("{name} {fault}")))
    }

    pub async fn trim(&self, partition: &Partition, offset: Offset) -> Result<()> {
        let list =
            self.settings.list([(partition.clone(), KafkaOffset::Offset(offset.cast_signed()))])?;
        let trimmed = self.admin.delete_records(&list, &options());
        let trimmed = trimmed.await.map_err(failed_to("trim the inbox"))?;
        trimmed.elements().iter().try_for_each(|e| e.error()).map_err(failed_to("trim the inbox"))
    }

    /// The topic's number of partitions and its settings, if it exists.
    async fn look(&self, name: &str) -> Result<Option<(usize, ConfigResource)>> {
        let (watermarks, owned) = (Arc::clone(&self.watermarks), name.to_owned());
        let Some(partitions) = blocking(move || watermarks.partition_count(&owned)).await? else {
            return Ok(None);
        };
        let resources = [ResourceSpecifier::Topic(name)];
        let described = self.admin.describe_configs(&resources, &options());
        let described = described.await.map_err(failed_to("read a topic's settings"))?;
        // A failure for one topic comes as an empty list of settings.
        let config = described.into_iter().flatten().find(|config| !config.entries.is_empty());
        Ok(config.map(|config| (partitions, config)))
    }

    fn check(&self, topic: &Topic, partitions: usize, config: &ConfigResource) -> Result<()> {
        let name = self.settings.name(topic);
        let wanted = topic.partitions(self.settings.lanes).len();
        if partitions != wanted {
            let remedy = match topic {
                Topic::Inbox => {
                    format!("lanes are fixed for good, so start with --lanes {partitions}")
                }
                _ => format!("make it again with {wanted}, or use another --topic-prefix"),
            };
            let problem = format!("the topic {name} has {partitions} partitions, not {wanted}");
            return Err(Error::Misconfigured(format!("{problem}; {remedy}")));
        }
        for (setting, wanted) in vital_settings(topic) {
            if let Some(found) = value(config, setting).filter(|found| *found != wanted) {
                return Err(Error::Misconfigured(format!(
                    "the topic {name} has {setting}={found}, which would lose data; \
                     set {setting}={wanted} on it"
                )));
            }
        }
        Ok(())
    }

    async fn create(&self, topic: &Topic, history: Option<History>) -> Result<()> {
        let name = self.settings.name(topic);
        let partitions = topic.partitions(self.settings.lanes).len() as i32;
        let ours = new_settings(topic, history);
        let mut config: BTreeMap<&str, &str> =
            ours.iter().map(|(name, it)| (*name, &**it)).collect();
        config.extend(self.settings.topic_settings.iter().map(|(name, it)| (&**name, &**it)));
        config.retain(|_, value| !value.is_empty());
        // -1 is the brokers' default.
        let replicas = config.remove(REPLICAS).map_or(Ok(-1), str::parse);
        let replicas =
            replicas.map_err(|_| Error::Misconfigured(format!("{REPLICAS} is no number")))?;
        let new = NewTopic::new(&name, partitions, TopicReplication::Fixed(replicas));
        let new = config.iter().fold(new, |new, (setting, value)| new.set(setting, value));
        let created = self.admin.create_topics([&new], &options());
        match created.await.map_err(failed_to("create a topic"))?.pop() {
            Some(Err((_, RDKafkaErrorCode::TopicAuthorizationFailed))) => {
                Err(not_allowed("create", &name))
            }
            Some(Err((_, code))) if code != RDKafkaErrorCode::TopicAlreadyExists => {
                Err(Error::unavailable("create a topic", format!("{name}: {code}")))
            }
            _ => Ok(()),
        }
    }

    async fn alter(&self, name: &str, config: &ConfigResource, corrections: &Config) -> Result<()> {
        tracing::info!(topic = name, ?corrections, "changing a topic's settings");
        // Kafka resets every setting that the request leaves out.
        let kept = config.entries.iter().filter(|entry| entry.source == ConfigSource::DynamicTopic);
        let kept = kept.filter_map(|entry| Some((entry.name.as_str(), entry.value.as_ref()?)));
        let all = kept.chain(corrections.iter().map(|(setting, value)| (*setting, value)));
        let alter = AlterConfig::new(ResourceSpecifier::Topic(name));
        let alter = all.fold(alter, |alter, (setting, value)| alter.set(setting, value));
        let altered = self.admin.alter_configs([&alter], &options());
        altered.await.map(drop).map_err(failed_to("change a topic's settings"))
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(ADMIN_TIMEOUT)).operation_timeout(Some(ADMIN_TIMEOUT))
}

fn value<'a>(config: &'a ConfigResource, setting: &str) -> Option<&'a str> {
    config.get(setting)?.value.as_deref()
}

/// Any other value of these loses data.
fn vital_settings(topic: &Topic) -> Config {
    let settings: &[_] = match topic.cleanup() {
        Cleanup::WhenSuperseded => &[("cleanup.policy", "compact")],
        Cleanup::After(_) => &[("cleanup.policy", "delete")],
        Cleanup::WhenTrimmed => {
            &[("cleanup.policy", "delete"), ("retention.ms", "-1"), ("retention.bytes", "-1")]
        }
    };
    settings.iter().map(|(setting, value)| (*setting, value.to_string())).collect()
}

fn new_settings(topic: &Topic, history: Option<History>) -> Config {
    let mut config = vital_settings(topic);
    config.insert(MESSAGE_BYTES, RECORD_BYTES.to_string());
    config.extend(history.map(|history| (COMPACTION_LAG, history.millis().to_string())));
    config.extend(match topic.cleanup() {
        Cleanup::WhenTrimmed => None,
        Cleanup::After(retention) => Some(("retention.ms", retention.as_millis().to_string())),
        Cleanup::WhenSuperseded => {
            Some(("delete.retention.ms", MARKER_RETENTION.as_millis().to_string()))
        }
    });
    // Kafka frees and compacts only closed segments, which are 1 GiB by default.
    match topic {
        Topic::Feed(_) => None,
        Topic::Inbox => config.insert("segment.bytes", (128 * MIB).to_string()),
        _ => config.insert("segment.bytes", (16 * MIB).to_string()),
    };
    config
}

/// What scrollgate changes on an existing topic by itself.
fn corrections(config: &ConfigResource, history: Option<History>) -> Config {
    let number = |setting| value(config, setting)?.parse::<i64>().ok();
    let mut corrections = Config::new();
    if number(MESSAGE_BYTES).is_some_and(|bytes| bytes < RECORD_BYTES as i64) {
        corrections.insert(MESSAGE_BYTES, RECORD_BYTES.to_string());
    }
    if let Some(history) = history
        && number(COMPACTION_LAG).is_some_and(|lag| !history.allows(lag))
    {
        corrections.insert(COMPACTION_LAG, history.millis().to_string());
    }
    corrections
}
