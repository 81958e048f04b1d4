//! Ending a transaction of the lane's last writer that Kafka has left [hanging](scrollgate_log::hanging).
//!
//! A writer begins no transaction before its last can be read, so at most one hangs. If what can be
//! read shows that it committed, the rest must commit. Otherwise it is aborted.

use std::{
    cmp::Ordering,
    time::{Duration, Instant},
};

use scrollgate_log::{
    Background, Lane, Log, Partition, Record, Topic, Transactor,
    format::{FeedRecord, Malformed, Position, Receipt},
    hanging::{Ending, Frontier, blocked_but_writable},
};
use scrollgate_protocol::limits::MIB;

use super::{Halt, LONGEST_WAIT, wait};
use crate::{Services, metrics::METRICS};

/// Those that only the lane's writer has transactions in.
fn own_partitions(services: &Services, lane: Lane) -> Vec<Partition> {
    let collections = services.control.collections();
    let feeds = collections.keys().chain(collections.vacant()).cloned().map(Topic::Feed);
    feeds.chain([Topic::Receipts, Topic::Positions]).map(|topic| topic.partition(lane)).collect()
}

/// Where the lane's readers stand before an open transaction.
pub async fn obstacles(services: &Services, lane: Lane) -> Result<Vec<Frontier>, Halt> {
    let frontiers = Frontier::of(&*services.log, &own_partitions(services, lane)).await?;
    Ok(frontiers.into_iter().flatten().filter(|frontier| frontier.is_blocked).collect())
}

/// Fences the lane's earlier writers, and leaves no transaction of theirs open.
pub fn fence(
    services: &Services,
    lane: Lane,
    background: &Background,
) -> Result<Box<dyn Transactor>, Halt> {
    let log = &*services.log;
    let blocked = |partitions: &[Partition]| {
        wait(background, async { Ok(blocked_but_writable(log, partitions).await?) })
    };
    let mut transactor = log.take_over(lane)?;
    wait(background, async { Ok(services.control.catch_up().await?) })?;

    let own = own_partitions(services, lane);
    let hanging = blocked(&own)?;
    if !hanging.is_empty() {
        let frontiers = wait(background, proved_frontiers(log, &own))?;
        let ending = Judge { log, background }.judge(&frontiers)?;
        transactor.end_hanging(&hanging, ending)?;
        transactor = log.take_over(lane)?;
        if let Some(partition) = blocked(&own)?.pop() {
            return Err(Halt::Blocked(partition));
        }
        tracing::warn!(lane, ?ending, "ended a transaction that Kafka had left hanging");
        METRICS.hanging_transactions.inc();
    }
    // Nothing tells how these ended, and a reject is better listed twice than never.
    let rejects = blocked(&[Topic::Rejects.partition(lane)])?;
    if !rejects.is_empty() {
        transactor.end_hanging(&rejects, Ending::Commit)?;
        transactor = log.take_over(lane)?;
    }
    Ok(transactor)
}

/// A watermark alone could come from a deposed leader. And a reader never reaches the end of a
/// partition whose records have all expired.
async fn proved_frontiers(log: &dyn Log, partitions: &[Partition]) -> Result<Vec<Frontier>, Halt> {
    for frontier in Frontier::of(log, partitions).await? {
        log.probe(&frontier?.partition).await?;
    }
    Ok(Frontier::of(log, partitions).await?.into_iter().collect::<Result<_, _>>()?)
}

struct Judge<'a> {
    log: &'a dyn Log,
    background: &'a Background,
}

impl Judge<'_> {
    /// A part can be read if the last position disagrees with a partition on the other side.
    fn judge(&self, frontiers: &[Frontier]) -> Result<Ending, Halt> {
        let positions = frontiers.iter().find(|it| it.partition.topic == Topic::Positions);
        let positions = positions.ok_or(Halt::LogChanged)?;
        let position = self.last(positions, Position::from_record)?.unwrap_or_default();
        let torn = if positions.is_blocked { Ordering::Greater } else { Ordering::Less };
        for other in frontiers.iter().filter(|it| it.is_blocked != positions.is_blocked) {
            let is_torn = match &other.partition.topic {
                Topic::Feed(collection) => {
                    let read = self.last(other, FeedRecord::from_record)?.map(|it| it.stamp.number);
                    read.cmp(&position.marks.get(collection).map(|mark| mark.number)) == torn
                }
                // Not every batch has a receipt, so one that is behind proves nothing.
                _ if !positions.is_blocked => false,
                _ => {
                    let read = self.last(other, Receipt::from_record)?.map(|it| it.inbox_offset);
                    read > position.inbox.map(|mark| mark.offset)
                }
            };
            if is_torn {
                return Ok(Ending::Commit);
            }
        }
        Ok(Ending::Abort)
    }

    /// The last record before the frontier. Markers and aborted records lie between, so this looks
    /// further and further back.
    fn last<T>(
        &self,
        Frontier { partition, offset: end, .. }: &Frontier,
        decode: fn(&Record) -> Result<T, Malformed>,
    ) -> Result<Option<T>, Halt> {
        let (started, mut from, mut last) = (Instant::now(), *end, None);
        while last.is_none() && from > 0 {
            from = from.saturating_sub(16 * (end - from + 1));
            // A used reader cannot tell a second arrival at `end` from its first.
            let mut reader = self.log.reader()?;
            reader.assign(partition, from)?;
            while reader.read_to(partition) < *end {
                if self.background.is_stopping() || started.elapsed() > LONGEST_WAIT {
                    return Err(Halt::Behind);
                }
                let polled = reader.poll(Duration::from_millis(20), MIB)?;
                let entries = polled.entries.iter().filter(|it| it.partition == *partition);
                last = entries.rev().find_map(|entry| entry.read(decode)).or(last);
                if polled.out_of_range.contains(partition) {
                    from = 0;
                    reader.assign(partition, from)?;
                }
            }
        }
        Ok(last)
    }
}
