//! Measures how long a read would have to wait for a gateway's view, and publishes the limit that follows.
//!
//! This runs in a task of its own, so it keeps working while the view's thread waits for the disk.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::LazyLock,
    time::{Duration, Instant},
};

use prometheus::{IntGauge, register_int_gauge};
use scrollgate_control::WriteLimit;
use scrollgate_log::{Lane, Offset, Topic};
use scrollgate_protocol::limits::KIB;
use scrollgate_view::LaneStatus;

use super::controller::RateController;
use crate::Services;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// Lag is measured only for [`BUSY_PERIOD`] after the view has read this much between two samples. Less
/// cannot be the cause of lag, and an idle gateway should not burden Kafka.
const BUSY_BYTES: u64 = 16 * KIB as u64;
const BUSY_PERIOD: Duration = Duration::from_secs(2);
/// A lane no longer counts when it has not been up to date for this long. Slower writes have then not
/// helped, and a gateway that is stuck must not hold them back for ever.
const GIVE_UP_AFTER: Duration = Duration::from_mins(2);
/// A limit that has hardly changed is repeated this often, well within [`WriteLimit::LIFETIME`].
const REPEAT_INTERVAL: Duration = Duration::from_secs(1);

static IS_LIMITING: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!(
        "scrollgate_view_limiting_writes",
        "1 while this gateway asks the workers to slow bulk writes down, otherwise 0."
    )
    .expect("the name is unique")
});

/// Publishes a limit whenever the view lags in one of `lanes`, which this gateway serves. Never returns.
pub async fn limit_writes_while_lagging(services: Services, lanes: Vec<Lane>) {
    let Services { log, control, view, .. } = &services;
    let mut limit = WriteLimit { gateway: rand::random(), lanes, bytes_per_second: 0 };
    let mut published_at = None::<Instant>;
    let mut meter = LagMeter::default();
    let mut controller = RateController::default();
    let (mut read_bytes, mut busy_until) = (view.read_bytes(), Instant::now());
    LazyLock::force(&IS_LIMITING);
    loop {
        tokio::time::sleep(SAMPLE_INTERVAL).await;
        // The first release cannot read a limit.
        if control.level() < 2 {
            continue;
        }
        if view.read_bytes() - read_bytes >= BUSY_BYTES {
            busy_until = Instant::now() + BUSY_PERIOD;
        }
        read_bytes = view.read_bytes();
        if Instant::now() < busy_until || !meter.samples.is_empty() {
            let lanes = Vec::from_iter(meter.served.keys().copied());
            let partitions =
                Vec::from_iter(lanes.iter().map(|&lane| Topic::Positions.partition(lane)));
            // A high watermark would count an open transaction as lag, which slower writes cannot cure.
            if !lanes.is_empty()
                && let Ok(ends) = log.last_stable_offsets(&partitions).await
            {
                let ends = lanes.into_iter().zip(ends);
                let ends = ends.filter_map(|(lane, end)| Some((lane, end.ok()?))).collect();
                // The time is taken after the response, so that a slow broker does not count as lag.
                meter.samples.push_back(Sample { time: Instant::now(), ends });
            }
        }
        for &lane in &limit.lanes {
            meter.observe(lane, &view.status(lane).borrow());
        }
        let now = Instant::now();
        let rate = controller.update(now, view.read_bytes(), meter.lag(now));
        IS_LIMITING.set(rate.is_some().into());
        let is_due = match (rate, published_at) {
            (Some(rate), Some(time)) => {
                now - time >= REPEAT_INTERVAL
                    || rate.abs_diff(limit.bytes_per_second) > limit.bytes_per_second / 5
            }
            (None, None) => false,
            // The end of a limit is published too, so that writes need not wait for it to expire.
            (Some(_), None) | (None, Some(_)) => true,
        };
        if is_due {
            limit.bytes_per_second = rate.unwrap_or(WriteLimit::NONE);
            published_at = rate.map(|_| now);
            if let Err(error) = control.publish_write_limit(&limit).await {
                tracing::debug!(%error, "could not publish a limit on bulk writes; will retry");
            }
        }
    }
}

/// Where the commit records of each lane ended at one time.
struct Sample {
    time: Instant,
    ends: Vec<(Lane, Offset)>,
}

/// How far the view has got in a lane.
struct Progress {
    applied_to: Offset,
    confirmed_at: Instant,
}

#[derive(Default)]
struct LagMeter {
    /// The lanes that have recently been served. A gateway that is building its view has none, so a cold
    /// start does not slow writes down.
    served: BTreeMap<Lane, Progress>,
    /// The samples that the view has not reached, oldest first. [`GIVE_UP_AFTER`] bounds their age.
    samples: VecDeque<Sample>,
}

impl LagMeter {
    fn observe(&mut self, lane: Lane, status: &LaneStatus) {
        let applied_to = status.applied_to;
        if let Some(confirmed_at) = status.confirmed_at.filter(|_| status.settled) {
            self.served.insert(lane, Progress { applied_to, confirmed_at });
        } else if let Some(progress) = self.served.get_mut(&lane) {
            progress.applied_to = applied_to;
        }
    }

    /// Returns the age of the oldest sample that the view has not reached.
    fn lag(&mut self, now: Instant) -> Duration {
        self.served.retain(|_, progress| now - progress.confirmed_at < GIVE_UP_AFTER);
        while let Some(Sample { time, ends }) = self.samples.front() {
            // A later confirmation counts too, because a partition that has shrunk never reaches its old end.
            let is_behind = |(lane, end): &(Lane, Offset)| {
                let progress = self.served.get(lane);
                progress.is_some_and(|found| found.applied_to < *end && found.confirmed_at < *time)
            };
            if ends.iter().any(is_behind) {
                return now - *time;
            }
            self.samples.pop_front();
        }
        Duration::ZERO
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(applied_to: Offset, confirmed_at: Option<Instant>) -> LaneStatus {
        let mut status = LaneStatus::default();
        status.applied_to = applied_to;
        (status.settled, status.confirmed_at) = (confirmed_at.is_some(), confirmed_at);
        status
    }

    #[test]
    fn only_a_lane_that_was_recently_served_can_lag() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut meter = LagMeter::default();
        meter.observe(0, &status(5, Some(start)));
        // Lane 1 is in a cold start throughout.
        meter.observe(1, &status(0, None));
        meter.samples.push_back(Sample { time: after(1), ends: vec![(0, 10), (1, 10)] });
        meter.samples.push_back(Sample { time: after(2), ends: vec![(0, 20), (1, 20)] });
        assert_eq!(meter.lag(after(4)).as_secs(), 3);
        // Lane 0 makes progress although it is no longer served, and then gets stuck.
        meter.observe(0, &status(10, None));
        assert_eq!(meter.lag(after(119)).as_secs(), 117);
        assert_eq!(meter.lag(after(120)), Duration::ZERO);
    }

    #[test]
    fn a_lane_whose_partition_has_shrunk_stops_lagging_when_it_is_confirmed() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut meter = LagMeter::default();
        meter.samples.push_back(Sample { time: after(1), ends: vec![(0, 100)] });
        meter.observe(0, &status(3, Some(after(2))));
        assert_eq!(meter.lag(after(3)), Duration::ZERO);
    }
}
