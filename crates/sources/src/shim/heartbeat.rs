//! Makes every feed due for a sweep when the shim starts from state that may lack webhooks.
//!
//! A restore loses the webhooks that were accepted after the backup, and the service does not send them
//! again. An object that they moved or deleted would stay in its old tenant's feed until the next sweep.
//! So a running shim stores a [`Heartbeat`]. After an import it names another log, and after a restore from
//! a copy of the log it is old. It is also old after an outage, during which webhooks may have been lost too.

use std::time::Duration;

use anyhow::Result;
use scrollgate_log::{Topic, format};
use scrollgate_protocol::Timestamp;

use super::state::{HEARTBEAT_KEY, Heartbeat, SWEEP_PREFIX, SweepState};
use crate::{
    context::{SourceContext, SourceTransaction, state_record_key},
    lane_of_part,
};

const INTERVAL: Duration = Duration::from_secs(15);
/// A heartbeat up to this age is taken for an ordinary restart or takeover, which needs no sweep.
const MAX_AGE: Duration = Duration::from_mins(1);
/// The number of feeds that one transaction makes due.
const MAX_FEEDS_PER_COMMIT: usize = 1_000;

pub struct HeartbeatWriter {
    written_at: Timestamp,
}

impl HeartbeatWriter {
    /// Makes all feeds due for a sweep, unless the stored heartbeat is recent and from this log. Returns
    /// `None` if the part needs a takeover, after which this must be called again.
    pub fn start(context: &mut SourceContext) -> Result<Option<Self>> {
        let never_written = Self { written_at: Timestamp(0) };
        let Some(stored) = context.get_state::<Heartbeat>(HEARTBEAT_KEY)? else {
            return Ok(Some(never_written));
        };
        if is_current(&stored, context.resources.services.log.id(), Timestamp::now()) {
            return Ok(Some(Self { written_at: stored.at }));
        }
        let mut states = context.list_state::<SweepState>(SWEEP_PREFIX, usize::MAX)?;
        states.retain(|(_, state)| state.swept_at.is_some());
        for batch in states.chunks(MAX_FEEDS_PER_COMMIT) {
            let mut transaction = SourceTransaction::default();
            for (key, state) in batch {
                transaction.put_state(key.clone(), SweepState { swept_at: None, ..state.clone() });
            }
            context.commit(transaction)?;
            if context.needs_takeover() {
                return Ok(None);
            }
        }
        if !states.is_empty() {
            tracing::info!(
                source = &*context.name,
                "sweeping all feeds, because a restore or an outage may have lost webhooks"
            );
        }
        Ok(Some(never_written))
    }

    /// Stores a heartbeat if one is due. A failure is ignored, because it can only cause a needless sweep.
    pub fn write_if_due(&mut self, context: &SourceContext) {
        let at = Timestamp::now();
        if at.distance(self.written_at) < INTERVAL {
            return;
        }
        let (name, part, log) = (&context.name, context.part, &context.resources.services.log);
        let partition = Topic::State.partition(lane_of_part(name, part, log.lanes()));
        let key = state_record_key(name, part, HEARTBEAT_KEY);
        let record = format::json_record(key, &Heartbeat { log: log.id().into(), at });
        _ = context.block_on(log.append(&partition, record));
        self.written_at = Timestamp::now();
    }
}

/// A time in the future is from a wrong clock, and so does not show that the heartbeat is recent.
fn is_current(heartbeat: &Heartbeat, log_id: &str, now: Timestamp) -> bool {
    heartbeat.log == log_id && now.distance(heartbeat.at) <= MAX_AGE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recent_heartbeat_from_the_same_log_spares_the_sweep() {
        let heartbeat = Heartbeat { log: "old".into(), at: Timestamp(1_000_000) };
        let is_current_at = |seconds: u64| is_current(&heartbeat, "old", Timestamp(seconds * 1000));
        assert_eq!([900, 999, 1_060, 1_061].map(is_current_at), [false, true, true, false]);
        assert!(!is_current(&heartbeat, "new", heartbeat.at));
    }
}
