//! Creation and trimming of topics, and validation that an existing topic's settings cannot lose
//! data.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rdkafka::{Offset as KafkaOffset, admin::AdminOptions, error::RDKafkaErrorCode};

use super::{
    admin_requests::{self, ADMIN_TIMEOUT, Admin, AdminError, CurrentConfig},
    blocking,
    client::{DropInBackground, failed_to, not_allowed},
    settings::Settings,
    topic_config::{
        self, REPLICATION_FACTOR, RequiredHistory, TopicConfig, corrections, initial_settings,
    },
    watermarks::OffsetClient,
};
use crate::{Error, FaultKind, Lane, Offset, Partition, Result, Topic, TopicFault};

/// How often [`TopicAdmin::set_up`] describes a topic before it fails. Brokers learn of a new topic
/// or setting shortly after the controller has acknowledged it, so the first attempts may not see
/// it.
const MAX_DESCRIBE_ATTEMPTS: usize = 50;
const DESCRIBE_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Manages the log's topics through Kafka's admin API.
pub struct TopicAdmin {
    settings: Arc<Settings>,
    watermarks: Arc<OffsetClient>,
    admin: Arc<DropInBackground<Admin>>,
    /// The omitted settings that a warning has been logged for.
    warned_of: Mutex<BTreeSet<&'static str>>,
    /// The topics that this process uses, although a deployment can run without them.
    optional: Mutex<BTreeSet<Topic>>,
}

impl TopicAdmin {
    pub fn new(settings: &Arc<Settings>, watermarks: &Arc<OffsetClient>) -> Result<Self> {
        Ok(Self {
            settings: Arc::clone(settings),
            watermarks: Arc::clone(watermarks),
            admin: Arc::new(settings.create_client(&settings.base_config())?),
            warned_of: Mutex::default(),
            optional: Mutex::default(),
        })
    }

    /// Sets up the topics that every deployment has. `stored_lanes` is the number of lanes that the
    /// log has been written with, if it shows one.
    ///
    /// A new deployment is refused for any fault. An existing one is refused only if its lanes could
    /// not commit. It starts despite other faults, because otherwise a wrong setting would turn the
    /// next restart into an outage. [`Self::check`] reports those.
    pub async fn ensure_fixed(&self, stored_lanes: Option<Lane>) -> Result<()> {
        let lanes = self.settings.lanes;
        let wrong_lanes = |problem: String, right: Lane| {
            Error::Misconfigured(format!(
                "{problem}; the number of lanes cannot change, so start with --lanes {right}"
            ))
        };
        if let Some(stored) = stored_lanes.filter(|&stored| stored != lanes) {
            return Err(wrong_lanes(
                format!("this deployment has {stored} lanes, not {lanes}"),
                stored,
            ));
        }
        // The inbox is first, so a start with the wrong number of lanes fails before it has created
        // any topic.
        for topic in Topic::FIXED {
            for fault in self.set_up(&topic, None).await? {
                let is_fatal = match fault.kind {
                    FaultKind::TooFewPartitions { found, .. }
                    | FaultKind::ExtraPartitions { found, .. }
                        if stored_lanes.is_none() && topic == Topic::Inbox =>
                    {
                        let problem =
                            format!("the topic {} has {found} partitions, not {lanes}", fault.name);
                        return Err(wrong_lanes(problem, found));
                    }
                    FaultKind::ExtraPartitions { .. } => false,
                    FaultKind::TooFewPartitions { .. } if topic != Topic::State => true,
                    _ => stored_lanes.is_none(),
                };
                if is_fatal {
                    return Err(Box::new(fault).into());
                }
            }
        }
        Ok(())
    }

    /// Sets up a feed topic or the events topic, and fails if it could lose records or lacks partitions.
    pub async fn ensure(&self, topic: &Topic, history: Option<RequiredHistory>) -> Result<()> {
        let mut faults = self.set_up(topic, history).await?.into_iter();
        match faults.find(|fault| !matches!(fault.kind, FaultKind::ExtraPartitions { .. })) {
            Some(fault) => Err(Box::new(fault).into()),
            None => Ok(()),
        }
    }

    /// Implements [`Log::ensure_topic`](crate::Log::ensure_topic).
    pub async fn ensure_optional(&self, topic: &Topic) -> Result<()> {
        let result = self.ensure(topic, None).await;
        // This comes second, so that a check does not report a topic that is about to be created.
        self.optional.lock().insert(topic.clone());
        result
    }

    /// Returns the faults of the topics that were passed to [`Self::ensure_optional`]. A failure is
    /// ignored, so that it cannot hide the faults of other topics.
    pub async fn check_optional(&self) -> Vec<TopicFault> {
        let topics = self.optional.lock().clone();
        self.check(topics.into_iter()).await.unwrap_or_default()
    }

    /// Implements [`Log::check_topics`](crate::Log::check_topics).
    pub async fn check(&self, topics: impl Iterator<Item = Topic>) -> Result<Vec<TopicFault>> {
        let mut faults = Vec::new();
        for topic in topics {
            let name = self.settings.topic_name(&topic);
            if let Some((partitions, config)) = self.describe(&name).await? {
                faults.extend(self.faults(&topic, partitions, &config));
                continue;
            }
            // The lanes cannot commit while one of these two topics is missing.
            let is_disposable = matches!(topic, Topic::Receipts | Topic::Rejects);
            // The first release has no events topic, and the admin routes cannot do without one.
            if is_disposable || topic == Topic::Events {
                match self.create(&topic, None).await {
                    Ok(()) => continue,
                    Err(error) => tracing::warn!("{error}"),
                }
            }
            faults.push(TopicFault { topic, name, kind: FaultKind::Missing });
        }
        Ok(faults)
    }

    /// Implements [`Log::tombstone_lifetime`](crate::Log::tombstone_lifetime).
    pub async fn tombstone_lifetime(&self, topic: &Topic) -> Result<Duration> {
        // A service that does not report the setting is assumed to have Kafka's default.
        const DEFAULT: Duration = Duration::from_hours(24);
        let described = self.describe(&self.settings.topic_name(topic)).await?;
        let millis =
            described.and_then(|(_, config)| config.get("delete.retention.ms")?.parse().ok());
        Ok(millis.map_or(DEFAULT, Duration::from_millis))
    }

    fn faults(&self, topic: &Topic, partitions: usize, config: &CurrentConfig) -> Vec<TopicFault> {
        let kinds = topic_config::faults(topic, self.settings.lanes, partitions as Lane, config);
        let name = self.settings.topic_name(topic);
        kinds
            .into_iter()
            .map(|kind| TopicFault { topic: topic.clone(), name: name.clone(), kind })
            .collect()
    }

    /// Creates the topic if it is missing, corrects the settings that scrollgate manages, and returns
    /// the faults that remain. `history` is given only for feed topics and the events topic.
    ///
    /// The topic is created at most once and altered at most once. The result is always read back,
    /// because some services acknowledge a setting and then ignore it.
    async fn set_up(
        &self,
        topic: &Topic,
        history: Option<RequiredHistory>,
    ) -> Result<Vec<TopicFault>> {
        let name = self.settings.topic_name(topic);
        let mut created = false;
        let mut altered = false;
        let mut problem = "is missing".to_owned();
        for _ in 0..MAX_DESCRIBE_ATTEMPTS {
            if let Some((partitions, config)) = self.describe(&name).await? {
                let corrections = self.corrections(topic, &config, history);
                problem = format!("needs {corrections:?}, but Kafka has not applied that");
                if corrections.is_empty() {
                    return Ok(self.faults(topic, partitions, &config));
                } else if !altered {
                    altered = true;
                    self.alter(&name, corrections).await?;
                    continue;
                }
            } else if !created {
                created = true;
                self.create(topic, history).await?;
                continue;
            }
            tokio::time::sleep(DESCRIBE_RETRY_DELAY).await;
        }
        Err(Error::unavailable("set up a topic", format!("{name} {problem}")))
    }

    /// Returns the settings to change on an existing topic, except for those that the operator has
    /// omitted. It warns once for each omitted setting whose current value is too low.
    fn corrections(
        &self,
        topic: &Topic,
        config: &CurrentConfig,
        history: Option<RequiredHistory>,
    ) -> TopicConfig {
        let name = self.settings.topic_name(topic);
        let mut corrections = corrections(topic, config, history);
        corrections.retain(|&setting, needed| {
            let is_omitted = self.settings.topic_settings.get(setting).is_some_and(String::is_empty);
            let found = &config[setting];
            if is_omitted
                && let Some(effect) = topic_config::effect_of_omitting(setting, found, needed)
                && self.warned_of.lock().insert(setting)
            {
                tracing::warn!(
                    "topic_settings omits {setting}, so {name} has {found} and not {needed}; {effect}"
                );
            }
            !is_omitted
        });
        corrections
    }

    /// Deletes the partition's records below `offset`.
    pub async fn trim(&self, partition: &Partition, offset: Offset) -> Result<()> {
        let list = self
            .settings
            .partition_list([(partition.clone(), KafkaOffset::Offset(offset.cast_signed()))])?;
        let trimmed = self.admin.delete_records(&list, &admin_options());
        let trimmed = trimmed.await.map_err(failed_to("trim the inbox"))?;
        trimmed
            .elements()
            .iter()
            .try_for_each(|element| element.error())
            .map_err(failed_to("trim the inbox"))
    }

    /// Returns the topic's partition count and settings, or `None` if the topic does not exist.
    async fn describe(&self, name: &str) -> Result<Option<(usize, CurrentConfig)>> {
        let watermarks = Arc::clone(&self.watermarks);
        let owned_name = name.to_owned();
        let Some(partitions) = blocking(move || watermarks.partition_count(&owned_name)).await?
        else {
            return Ok(None);
        };
        match self.request(name, admin_requests::describe_config).await? {
            Ok(config) => Ok(Some((partitions, config))),
            // The broker that was asked has not learned of a new topic yet.
            Err(error) if error.code == RDKafkaErrorCode::UnknownTopicOrPartition => Ok(None),
            Err(error) => Err(Error::unavailable("read a topic's settings", explain(name, &error))),
        }
    }

    /// Creates the topic with scrollgate's settings and the operator's overrides. It is not an
    /// error if another process has just created it.
    async fn create(&self, topic: &Topic, history: Option<RequiredHistory>) -> Result<()> {
        let name = self.settings.topic_name(topic);
        let partitions = topic.partitions(self.settings.lanes).len() as i32;
        let defaults = initial_settings(topic, history);
        let mut config: BTreeMap<String, String> =
            defaults.into_iter().map(|(name, value)| (name.into(), value)).collect();
        config.extend(self.settings.topic_settings.clone());
        config.retain(|_, value| !value.is_empty());
        // The replication factor is a parameter of the request, and not a topic setting. A value of
        // -1 selects the brokers' default.
        let replicas = config.remove(REPLICATION_FACTOR).map_or(Ok(-1), |count| count.parse());
        let replicas = replicas
            .map_err(|_| Error::Misconfigured(format!("{REPLICATION_FACTOR} must be a number")))?;
        let created = self.request(&name, move |admin, name| {
            admin_requests::create_topic(admin, name, partitions, replicas, &config)
        });
        let Err(error) = created.await? else { return Ok(()) };
        match error.code {
            RDKafkaErrorCode::TopicAlreadyExists => Ok(()),
            RDKafkaErrorCode::TopicAuthorizationFailed => Err(not_allowed("create", &name)),
            // A lane's writer may be creating a feed topic. It retries only a transient error, and any
            // other would stop the process.
            _ if is_about_settings(&error) && !matches!(topic, Topic::Feed(_)) => {
                Err(Error::Misconfigured(format!(
                    "Kafka refuses to create the topic {}",
                    explain(&name, &error)
                )))
            }
            _ => Err(Error::unavailable("create a topic", explain(&name, &error))),
        }
    }

    /// Applies `corrections` to a topic, and leaves its other settings as they are.
    async fn alter(&self, name: &str, corrections: TopicConfig) -> Result<()> {
        tracing::info!(topic = name, ?corrections, "changing a topic's settings");
        let subject = format!("{name} needs {corrections:?}");
        let altered = self.request(name, move |admin, name| {
            admin_requests::alter_config(admin, name, &corrections)
        });
        altered.await?.map_err(|error| {
            Error::unavailable("change a topic's settings", explain(&subject, &error))
        })
    }

    /// Runs one of the [`admin_requests`] for the topic `name`, on tokio's pool of blocking threads.
    pub async fn request<T: Send + 'static>(
        &self,
        name: &str,
        request: impl FnOnce(&Admin, &str) -> T + Send + 'static,
    ) -> Result<T> {
        let (admin, name) = (Arc::clone(&self.admin), name.to_owned());
        blocking(move || Ok(request(&admin, &name))).await
    }
}

/// Returns whether the request was refused for its content, so that sending it again cannot help.
fn is_about_settings(error: &AdminError) -> bool {
    use RDKafkaErrorCode::{InvalidArgument, InvalidConfig, InvalidRequest, PolicyViolation};
    matches!(error.code, InvalidArgument | InvalidConfig | InvalidRequest | PolicyViolation)
}

/// Formats a failed request about `subject`, with the broker's reason and, if there is one, the fix.
fn explain(subject: &str, error: &AdminError) -> String {
    let fix = if error.code == RDKafkaErrorCode::TopicAuthorizationFailed {
        "; grant the ACLs in docs/kafka.md"
    } else if is_about_settings(error) {
        "; to change or omit a setting, use topic_settings, as in docs/managed-kafka.md"
    } else {
        ""
    };
    format!("{subject}: {error}{fix}")
}

fn admin_options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(ADMIN_TIMEOUT)).operation_timeout(Some(ADMIN_TIMEOUT))
}
