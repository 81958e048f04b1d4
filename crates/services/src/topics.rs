//! Checks the log's topics regularly, because an operator can change them while nodes are running.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use parking_lot::RwLock;
use prometheus::{IntGaugeVec, register_int_gauge_vec};
use scrollgate_control::{Control, Error};
use scrollgate_log::{FaultKind, Log, Topic, TopicFault};
use scrollgate_protocol::CollectionName;
use scrollgate_runtime::TaskGroup;

/// The bounds on the time between two checks.
const MIN_INTERVAL: Duration = Duration::from_secs(2);
const MAX_INTERVAL: Duration = Duration::from_mins(1);

static FAULTS: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "1 for each mistake with a topic. The label `fix` says what to do.";
    register_int_gauge_vec!("scrollgate_topic_faults", help, &["topic", "fault", "fix"])
        .expect("the name is unique")
});

/// Keeps the result of the latest check of the topics, and reports it in the log and the metrics.
pub struct TopicMonitor {
    log: Arc<dyn Log>,
    control: Arc<Control>,
    faults: RwLock<Vec<TopicFault>>,
}

impl TopicMonitor {
    /// Starts a task that checks the topics every `interval`, but at least once a minute.
    pub fn start(
        log: &Arc<dyn Log>,
        control: &Arc<Control>,
        interval: Duration,
        tasks: &TaskGroup,
    ) -> Arc<Self> {
        let monitor = Arc::new(Self {
            log: Arc::clone(log),
            control: Arc::clone(control),
            faults: RwLock::default(),
        });
        // This series is always 0. It lets a dashboard tell a healthy node from one that does not check.
        FAULTS.with_label_values(&["", "", ""]);
        let this = Arc::clone(&monitor);
        tasks.spawn("topic monitor", async move {
            loop {
                tokio::time::sleep(interval.clamp(MIN_INTERVAL, MAX_INTERVAL)).await;
                this.check().await;
            }
        });
        monitor
    }

    /// Returns the faults that the latest successful check found.
    pub fn faults(&self) -> Vec<TopicFault> {
        self.faults.read().clone()
    }

    /// Fails if the latest check found that the topic does not exist.
    pub(crate) fn check_exists(&self, topic: &Topic) -> scrollgate_log::Result<()> {
        let faults = self.faults.read();
        let missing =
            faults.iter().find(|fault| fault.topic == *topic && fault.kind == FaultKind::Missing);
        missing.map_or(Ok(()), |fault| Err(Box::new(fault.clone()).into()))
    }

    /// Fails if the topic of one of these collections could lose a change, or has nowhere to put it.
    pub(crate) fn check_writable<'a>(
        &self,
        collections: impl Iterator<Item = &'a CollectionName> + Clone,
    ) -> scrollgate_log::Result<()> {
        for fault in &*self.faults.read() {
            if let (
                Topic::Feed(name),
                FaultKind::WrongSetting { .. } | FaultKind::TooFewPartitions { .. },
            ) = (&fault.topic, &fault.kind)
                && collections.clone().any(|collection| collection == name)
            {
                return Err(Box::new(fault.clone()).into());
            }
        }
        Ok(())
    }

    /// Checks the topics now. If the log cannot be reached, the previous result stays in effect.
    pub async fn check(&self) {
        let found = match self.find_faults().await {
            Ok(found) => found,
            Err(error) => return tracing::warn!(%error, "could not check the topics"),
        };
        let labels =
            |fault: &TopicFault| [fault.name.clone(), fault.kind.code().into(), fault.fix()];
        let mut faults = self.faults.write();
        for fixed in faults.iter().filter(|fault| !found.contains(fault)) {
            tracing::info!(
                topic = fixed.name,
                fault = fixed.kind.code(),
                "a topic has been corrected"
            );
            // This fails only if the series is already gone.
            let _ = FAULTS.remove_label_values(&labels(fixed));
        }
        for new in found.iter().filter(|fault| !faults.contains(fault)) {
            FAULTS.with_label_values(&labels(new)).set(1);
            match new.kind {
                FaultKind::ExtraPartitions { .. } => tracing::warn!("{new}"),
                _ => tracing::error!("{new}"),
            }
        }
        *faults = found;
    }

    async fn find_faults(&self) -> Result<Vec<TopicFault>, Error> {
        let collections: Vec<_> = self.control.catalog().keys().cloned().collect();
        let mut faults = self.log.check_topics(&collections).await?;

        let feeds = collections.into_iter().map(Topic::Feed);
        let partitions: Vec<_> =
            feeds.flat_map(|topic| topic.partitions(self.log.lanes())).collect();
        let lows = self.log.low_watermarks(&partitions).await?;
        let shortened = partitions.into_iter().zip(lows).filter(|(_, low)| matches!(low, Ok(1..)));
        let mut topics: Vec<_> = shortened.map(|(partition, _)| partition.topic).collect();
        topics.dedup();
        // This fails if the control topic is missing, which is already among the faults.
        if self.control.has_lost_records().await.unwrap_or(false) {
            topics.push(Topic::Control);
        }
        faults.extend(topics.into_iter().map(|topic| TopicFault {
            name: self.log.topic_name(&topic),
            topic,
            kind: FaultKind::RecordsDeleted,
        }));
        Ok(faults)
    }
}
