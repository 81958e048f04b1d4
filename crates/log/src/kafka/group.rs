//! Division of the lanes among processes, through a Kafka consumer group.
//!
//! The members subscribe to a topic that has one partition for each lane, and treat their assigned
//! partitions as their lanes. They read no records through the group.

use std::{collections::BTreeSet, time::Duration};

use rdkafka::{
    ClientContext, TopicPartitionList,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance},
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use scrollgate_runtime::TaskGroup;
use tokio::sync::watch;

use super::{
    client::{DropInBackground, LoggingContext, failed_to, not_allowed},
    settings::Settings,
};
use crate::{Assignment, ConsumerGroup, Error, Lane, Result, Topic};

/// The consumer's context, which publishes the assigned lanes after each rebalance.
struct GroupContext {
    assignment: watch::Sender<Option<BTreeSet<Lane>>>,
    /// Partitions from this number on are extra ones, and stand for no lane.
    lanes: Lane,
    context: LoggingContext,
}

impl ClientContext for GroupContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.context.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.context.error(error, reason);
    }
}

impl ConsumerContext for GroupContext {
    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let lanes = |list: &TopicPartitionList| -> Vec<Lane> {
            list.elements().iter().map(|element| element.partition().cast_unsigned()).collect()
        };
        self.assignment.send_modify(|assignment| {
            let assignment = assignment.get_or_insert_default();
            match rebalance {
                Rebalance::Assign(added) => {
                    assignment.extend(lanes(added).into_iter().filter(|&lane| lane < self.lanes));
                    // Only the assignment is needed. If pausing fails, some records are fetched and
                    // discarded, which is harmless.
                    let _ = consumer.pause(added);
                }
                Rebalance::Revoke(revoked) => {
                    assignment.retain(|lane| !lanes(revoked).contains(lane))
                }
                Rebalance::Error(_) => assignment.clear(),
            }
        });
    }
}

/// Returns the group's name without the prefix, and the topic that its members subscribe to.
pub fn name_and_topic(group: ConsumerGroup) -> (String, Topic) {
    match group {
        ConsumerGroup::Writers => ("ingest".into(), Topic::Inbox),
        ConsumerGroup::HintSenders { shard, shard_count } => {
            (format!("hints.{shard}-of-{shard_count}"), Topic::State)
        }
    }
}

/// Joins the group, and starts a thread that polls the consumer until `tasks` stops.
pub fn join(settings: &Settings, group: ConsumerGroup, tasks: &TaskGroup) -> Result<Assignment> {
    let (sender, assignment) = watch::channel(None);
    let (group_name, topic) = name_and_topic(group);
    let mut config = settings.consumer_config(&group_name);
    config
        // The newer group protocol takes its session timeout from the broker, where the default is
        // 45 s. A dead process's lanes would take that long to move.
        .set("group.protocol", "classic")
        .set("partition.assignment.strategy", "cooperative-sticky")
        .set("session.timeout.ms", "6000")
        .set("heartbeat.interval.ms", "500")
        // A member that freezes during a rebalance delays the rebalance for this long.
        .set("max.poll.interval.ms", "6000");
    let context = GroupContext {
        assignment: sender,
        lanes: settings.lanes,
        context: LoggingContext::default(),
    };
    let consumer: DropInBackground<BaseConsumer<GroupContext>> =
        settings.create_client_with_context(&config, context)?;
    consumer
        .subscribe(&[&settings.topic_name(&topic)])
        .map_err(failed_to("join the consumer group"))?;
    tasks.spawn_thread("consumer group", move |tasks| {
        let mut last_refusal = None;
        while !tasks.is_stopping() {
            match consumer.poll(Duration::from_millis(100)) {
                Some(Err(error @ KafkaError::MessageConsumptionFatal(_))) => {
                    return Err(Error::unavailable("poll the consumer group", error));
                }
                Some(Err(KafkaError::MessageConsumption(Code::GroupAuthorizationFailed))) => {
                    return Err(not_allowed("read", "its consumer groups"));
                }
                Some(Err(KafkaError::MessageConsumption(code @ Code::InvalidSessionTimeout))) => {
                    return Err(Error::Misconfigured(format!(
                        "Kafka refuses the consumer group: {code}; set the Kafka property \
                         session.timeout.ms to a value from the brokers' \
                         group.min.session.timeout.ms to their group.max.session.timeout.ms"
                    )));
                }
                // librdkafka keeps trying, and succeeds once other members have left.
                Some(Err(KafkaError::MessageConsumption(
                    code @ (Code::GroupMaxSizeReached | Code::InconsistentGroupProtocol),
                ))) if last_refusal != Some(code) => {
                    last_refusal = Some(code);
                    tracing::warn!(group = group_name, "Kafka refuses this group member: {code}");
                }
                _ => {}
            }
        }
        // Closing the consumer leaves the group, so its lanes are reassigned immediately.
        consumer.close();
        Ok(())
    });
    Ok(assignment)
}
