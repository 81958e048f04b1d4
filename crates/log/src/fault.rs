//! Mistakes with a deployment's topics, which an operator has to correct.

use crate::{Lane, Topic};

/// Something that is wrong with one topic. Its text names the topic, the problem and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the topic {name} {}; {}", kind.problem(), self.fix())]
pub struct TopicFault {
    pub topic: Topic,
    /// The topic's full name, with the deployment's prefix.
    pub name: String,
    pub kind: FaultKind,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FaultKind {
    Missing,
    TooFewPartitions {
        found: Lane,
        needed: Lane,
    },
    /// The extra partitions are ignored, so this is only a warning.
    ExtraPartitions {
        found: Lane,
        needed: Lane,
    },
    /// With this setting, Kafka would delete records that are still needed.
    WrongSetting {
        setting: &'static str,
        found: String,
        needed: String,
    },
    /// A compacted topic has lost records to a retention limit or to an operator's command.
    RecordsDeleted,
}

impl FaultKind {
    /// Returns the stable name that metrics and the admin API use.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::TooFewPartitions { .. } => "too_few_partitions",
            Self::ExtraPartitions { .. } => "extra_partitions",
            Self::WrongSetting { .. } => "wrong_setting",
            Self::RecordsDeleted => "records_deleted",
        }
    }

    fn problem(&self) -> String {
        match self {
            Self::Missing => "does not exist".into(),
            Self::TooFewPartitions { found, needed } | Self::ExtraPartitions { found, needed } => {
                format!("has {found} partitions, not {needed}")
            }
            Self::WrongSetting { setting, found, .. } => {
                format!("has {setting}={found}, which would lose data")
            }
            Self::RecordsDeleted => "has lost records".into(),
        }
    }
}

impl TopicFault {
    /// Returns what the operator should do.
    pub fn fix(&self) -> String {
        match (&self.kind, &self.topic) {
            (FaultKind::Missing, Topic::Events | Topic::Consumers | Topic::Workers) => {
                "create it as docs/kafka.md describes, or allow scrollgate to create topics".into()
            }
            (FaultKind::Missing, _) => "restart one node, which creates it again".into(),
            (FaultKind::TooFewPartitions { needed, .. }, _) => {
                format!("raise its number of partitions to {needed}")
            }
            (FaultKind::ExtraPartitions { .. }, _) => {
                "the extra partitions are ignored, so leave --lanes as it is".into()
            }
            (FaultKind::WrongSetting { setting, needed, .. }, _) => {
                format!("set {setting}={needed} on it")
            }
            (FaultKind::RecordsDeleted, Topic::Control) => {
                "run `scrollgate recover control` against a gateway that was running before the loss".into()
            }
            (FaultKind::RecordsDeleted, _) => {
                "mark the collection as loading, delete the topic, and send all of its objects again".into()
            }
        }
    }

    /// Returns whether the fault means that this lane's partition of the topic does not exist.
    pub fn lacks_partition(&self, lane: Lane) -> bool {
        matches!(self.kind, FaultKind::TooFewPartitions { found, .. } if found <= lane)
    }
}
