//! The log's topics and partitions, and the mapping from tenants to lanes.

use std::{fmt, time::Duration};

use scrollgate_protocol::{CollectionName, Tenant};

/// The index of a lane, or a number of lanes.
///
/// A lane is a fixed subset of the tenants, and has one writer at a time. Lane *n* uses partition
/// *n* of every topic except the control, events and workers topics.
pub type Lane = u32;

/// How long the events topic keeps a record, unless the operator has chosen otherwise.
pub const DEFAULT_EVENT_RETENTION: Duration = Duration::from_hours(365 * 24);
/// How long the rejects topic keeps a record.
pub const REJECTS_RETENTION: Duration = Duration::from_hours(30 * 24);
/// How long the receipts and workers topics keep a record. This is far longer than a request waits for one.
const RECEIPTS_RETENTION: Duration = Duration::from_mins(10);

/// Returns the tenant's lane, which is the partition that Kafka's Java client would choose for a
/// record with the tenant as its key.
pub fn lane_of(tenant: &Tenant, lanes: Lane) -> Lane {
    (murmur2::murmur2(tenant.as_bytes(), murmur2::KAFKA_SEED) & 0x7fff_ffff) % lanes
}

/// Returns the lane whose owner runs a part of a source. Consecutive parts go to consecutive lanes.
///
/// The part's state entries are stored in that lane's partition of the state topic, so this
/// calculation is part of the stored format.
pub fn lane_of_part(source: &CollectionName, part: u32, lanes: Lane) -> Lane {
    let name: Tenant = source.parse().expect("a valid collection name is also a valid tenant name");
    (lane_of(&name, lanes) + part % lanes) % lanes
}

/// A topic of the log. [`crate::format`] describes the records in each topic.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    /// Accepted changes and commands that are waiting for their lane's writer to decide them.
    Inbox,
    /// The outcomes of batches, for the requests that are waiting for them.
    Receipts,
    /// Reports of rejected changes and skipped source records.
    Rejects,
    /// Commit records, one of which ends each transaction of a lane.
    Positions,
    /// Collections, keys and hint endpoints. This topic has a single partition.
    Control,
    /// The delivery state of hint endpoints, and the progress and status of sources. A new owner
    /// continues from these records.
    State,
    /// What operators and the portal's users have done. This topic has a single partition.
    Events,
    /// The position of each consumer, and whether its copy is correct. Only gateways use this topic, and
    /// no feed depends on it.
    Consumers,
    /// The workers' heartbeats, and their division of the lanes. This topic has a single partition, and
    /// no feed depends on it.
    Workers,
    /// The applied changes and the horizons of all tenants' feeds in one collection.
    Feed(CollectionName),
    /// Another system's topic, which a source reads. The name is used without the deployment's
    /// prefix, and scrollgate never writes to the topic.
    External(String),
}

/// When a topic's records are removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cleanup {
    /// Only on an explicit request, such as [`crate::Log::trim_inbox`].
    WhenTrimmed,
    /// When they are older than this retention period.
    After(Duration),
    /// By compaction, once a later record has the same key.
    WhenSuperseded,
}

impl Topic {
    /// The topics that every deployment has, whatever its collections. They are created in this
    /// order.
    pub(crate) const FIXED: [Self; 6] =
        [Self::Inbox, Self::Receipts, Self::Rejects, Self::Positions, Self::Control, Self::State];

    pub fn partition(&self, lane: Lane) -> Partition {
        Partition { topic: self.clone(), lane }
    }

    /// Returns all of the topic's partitions in a log that has `lanes` lanes.
    pub fn partitions(&self, lanes: Lane) -> Vec<Partition> {
        let is_single = matches!(self, Self::Control | Self::Events | Self::Workers);
        let count = if is_single { 1 } else { lanes };
        (0..count).map(|lane| self.partition(lane)).collect()
    }

    pub(crate) fn cleanup(&self) -> Cleanup {
        match self {
            Self::Inbox | Self::External(_) => Cleanup::WhenTrimmed,
            Self::Receipts | Self::Workers => Cleanup::After(RECEIPTS_RETENTION),
            Self::Rejects => Cleanup::After(REJECTS_RETENTION),
            Self::Events => Cleanup::After(DEFAULT_EVENT_RETENTION),
            Self::Positions | Self::Control | Self::State | Self::Consumers | Self::Feed(_) => {
                Cleanup::WhenSuperseded
            }
        }
    }
}

/// Formats the topic's name without the deployment's prefix.
impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inbox => f.write_str("inbox"),
            Self::Receipts => f.write_str("receipts"),
            Self::Rejects => f.write_str("rejects"),
            Self::Positions => f.write_str("positions"),
            Self::Control => f.write_str("control"),
            Self::State => f.write_str("state"),
            Self::Events => f.write_str("events"),
            Self::Consumers => f.write_str("consumers"),
            Self::Workers => f.write_str("workers"),
            Self::Feed(collection) => write!(f, "feed.{collection}"),
            Self::External(name) => f.write_str(name),
        }
    }
}

/// One partition of a topic.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Partition {
    pub topic: Topic,
    /// The partition's index. In the control topic and external topics it is unrelated to lanes.
    pub lane: Lane,
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.topic, self.lane)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lane_of_matches_the_java_clients_partitioner() {
        // What `org.apache.kafka.common.utils.Utils.murmur2` returns for each name.
        for (tenant, hash) in
            [("21", -973_932_308_i32), ("foobar", -790_332_482), ("abc", 479_470_107)]
        {
            let expected = (hash & 0x7fff_ffff).cast_unsigned() % 1000;
            assert_eq!(lane_of(&tenant.parse().unwrap(), 1000), expected);
        }
    }
}
