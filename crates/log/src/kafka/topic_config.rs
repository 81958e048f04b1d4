//! The settings that each topic should have, and how an existing topic differs from them.

use std::{collections::BTreeMap, time::Duration};

use scrollgate_protocol::limits::MIB;

use super::{admin_requests::CurrentConfig, client::MAX_RECORD_BYTES};
use crate::{FaultKind, Lane, Topic, topic::Cleanup};

/// The `delete.retention.ms` of compacted topics. A reader that is offline for longer can miss
/// tombstones and transaction markers. Kafka's default is one day.
const MARKER_RETENTION: Duration = Duration::from_hours(28 * 24);
const COMPACTION_LAG: &str = "min.compaction.lag.ms";
const RETENTION: &str = "retention.ms";
pub const REPLICATION_FACTOR: &str = "replication.factor";
const MAX_MESSAGE_BYTES: &str = "max.message.bytes";

/// Topic settings, by name.
pub type TopicConfig = BTreeMap<&'static str, String>;

/// How long a feed topic or the events topic must keep every record. See [`history_setting`].
#[derive(Clone, Copy)]
pub enum RequiredHistory {
    AtLeast(Duration),
    Exactly(Duration),
}

impl RequiredHistory {
    /// Returns the history in milliseconds, limited to the largest value that Kafka accepts.
    fn millis(self) -> i64 {
        let (Self::AtLeast(history) | Self::Exactly(history)) = self;
        history.as_millis().try_into().unwrap_or(i64::MAX)
    }

    /// Returns whether a setting of `millis` meets the requirement. A retention of -1 is unlimited.
    fn allows(self, millis: i64) -> bool {
        let millis = if millis < 0 { i64::MAX } else { millis };
        millis == self.millis() || matches!(self, Self::AtLeast(_) if millis > self.millis())
    }
}

/// Returns the setting that holds a topic's [`RequiredHistory`].
fn history_setting(topic: &Topic) -> &'static str {
    if *topic == Topic::Events { RETENTION } else { COMPACTION_LAG }
}

fn setting_value<'a>(config: &'a CurrentConfig, setting: &str) -> Option<&'a str> {
    config.get(setting).map(String::as_str)
}

/// Returns the settings for which any other value would lose data.
fn required_settings(topic: &Topic) -> TopicConfig {
    let settings: &[_] = match topic.cleanup() {
        Cleanup::WhenSuperseded => &[("cleanup.policy", "compact")],
        Cleanup::After(_) => &[("cleanup.policy", "delete")],
        Cleanup::WhenTrimmed => {
            &[("cleanup.policy", "delete"), ("retention.ms", "-1"), ("retention.bytes", "-1")]
        }
    };
    settings.iter().map(|(setting, value)| (*setting, value.to_string())).collect()
}

/// Returns the settings for a new topic, before the operator's overrides are applied.
pub fn initial_settings(topic: &Topic, history: Option<RequiredHistory>) -> TopicConfig {
    let mut config = required_settings(topic);
    config.insert(MAX_MESSAGE_BYTES, MAX_RECORD_BYTES.to_string());
    match topic.cleanup() {
        Cleanup::WhenTrimmed => {}
        Cleanup::After(retention) => {
            config.insert(RETENTION, retention.as_millis().to_string());
        }
        Cleanup::WhenSuperseded => {
            config.insert("delete.retention.ms", MARKER_RETENTION.as_millis().to_string());
        }
    }
    if let Some(history) = history {
        config.insert(history_setting(topic), history.millis().to_string());
    }
    if *topic == Topic::Events {
        // A size limit in the brokers' defaults would delete events early.
        config.insert("retention.bytes", "-1".into());
    }
    // Kafka deletes and compacts only closed segments, which are 1 GiB by default. Smaller segments
    // let it free space sooner. Confluent Cloud refuses less than 50 MiB.
    let segment_bytes = match topic {
        Topic::Feed(_) => None,
        Topic::Inbox => Some(128 * MIB),
        _ => Some(50 * MIB),
    };
    if let Some(bytes) = segment_bytes {
        config.insert("segment.bytes", bytes.to_string());
    }
    config
}

/// Returns the settings that scrollgate must change on an existing topic: a record size limit that
/// is too low, and a compaction lag or a retention that does not match `history`.
pub fn corrections(
    topic: &Topic,
    config: &CurrentConfig,
    history: Option<RequiredHistory>,
) -> TopicConfig {
    let number = |setting| setting_value(config, setting)?.parse::<i64>().ok();
    let mut corrections = TopicConfig::new();
    if number(MAX_MESSAGE_BYTES).is_some_and(|bytes| bytes < MAX_RECORD_BYTES as i64) {
        corrections.insert(MAX_MESSAGE_BYTES, MAX_RECORD_BYTES.to_string());
    }
    if let Some(history) = history
        && number(history_setting(topic)).is_some_and(|millis| !history.allows(millis))
    {
        corrections.insert(history_setting(topic), history.millis().to_string());
    }
    corrections
}

/// Describes what happens if a topic keeps `found` instead of the value from [`corrections`], or
/// returns `None` if that does no harm.
pub fn effect_of_omitting(setting: &str, found: &str, needed: &str) -> Option<&'static str> {
    if found.parse::<i64>().ok() >= needed.parse().ok() {
        None
    } else if setting == COMPACTION_LAG {
        Some("a node that rebuilds its cache may lack superseded versions that are within history")
    } else if setting == RETENTION {
        Some("Kafka will delete events sooner than --event-retention says")
    } else {
        Some("Kafka will refuse large writes")
    }
}

/// Returns what is wrong with an existing topic, most serious first.
pub fn faults(
    topic: &Topic,
    lanes: Lane,
    partitions: Lane,
    config: &CurrentConfig,
) -> Vec<FaultKind> {
    let mut faults = Vec::new();
    let needed = topic.partitions(lanes).len() as Lane;
    if partitions < needed {
        faults.push(FaultKind::TooFewPartitions { found: partitions, needed });
    }
    for (setting, needed) in required_settings(topic) {
        if let Some(found) = setting_value(config, setting).filter(|found| *found != needed) {
            faults.push(FaultKind::WrongSetting { setting, found: found.into(), needed });
        }
    }
    if partitions > needed {
        faults.push(FaultKind::ExtraPartitions { found: partitions, needed });
    }
    faults
}
