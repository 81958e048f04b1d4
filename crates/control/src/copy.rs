//! A node's copy of the control topic, and whether that copy can be trusted.

use std::{
    sync::{Arc, LazyLock},
    time::Instant,
};

use parking_lot::RwLock;
use prometheus::{IntGauge, register_int_gauge};
use scrollgate_log::{
    Entry, NotCaughtUp, Partition, RecordSink,
    format::{Deployment, from_json_record},
};
use scrollgate_runtime::CoalescingQueue;

use crate::{
    EndpointId,
    moves::LAST_BACKUP,
    state::{ControlState, Recovery},
    write_limit::{WriteLimit, WriteLimits},
};

pub static FORMAT_LEVEL: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!("scrollgate_format_level", "The deployment's format level.")
        .expect("the name is unique")
});

/// Whether a copy has every record that was ever written to the control topic.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Completeness {
    /// The topic is being read from its start, and has not been checked yet.
    #[default]
    Unchecked,
    /// The copy stays complete even if Kafka later deletes records that it has already read.
    Complete,
    Incomplete,
}

#[derive(Default)]
pub struct ControlCopy {
    pub state: ControlState,
    pub completeness: Completeness,
    /// How often the topic has been read from its start again. A check that began before the last
    /// restart says nothing about the current state.
    pub restarts: u64,
    /// The last complete state from before a restart. It is kept until the copy is complete again,
    /// because it may be the only place where the lost records still exist.
    pub last_complete: Option<ControlState>,
    /// Whether the last check found a commit record of format level 2. That shows the level even if the
    /// control topic has lost its record of it.
    pub has_level_2_commit: bool,
    pub write_limits: WriteLimits,
}

impl ControlCopy {
    /// Returns the state, unless records are missing from it. An answer from such a state could treat
    /// a valid key as unknown, or a revoked one as valid.
    pub fn trusted(&self) -> Result<&ControlState, NotCaughtUp> {
        match self.completeness {
            Completeness::Complete => Ok(&self.state),
            Completeness::Unchecked => Err(NotCaughtUp("this node is reading the control topic")),
            Completeness::Incomplete => Err(NotCaughtUp(
                "records are missing from the control topic, so this node cannot know which \
                 collections and keys exist until an operator runs `scrollgate recover control`",
            )),
        }
    }
}

/// Applies the records that the tailer thread reads to the copy.
pub struct ControlSink {
    pub copy: Arc<RwLock<ControlCopy>>,
    pub new_endpoints: Arc<CoalescingQueue<EndpointId>>,
}

impl RecordSink for ControlSink {
    fn apply(&mut self, entries: Vec<Entry>) -> scrollgate_log::Result<()> {
        for entry in entries {
            if entry.record.key == WriteLimit::KEY {
                let mut copy = self.copy.write();
                // Until the copy is complete, the node is reading old limits.
                if copy.completeness == Completeness::Complete
                    && let Some(limit) = entry.decode_or_skip(from_json_record)
                {
                    copy.write_limits.insert(limit, Instant::now());
                }
                continue;
            }
            let endpoint_id = EndpointId::from_record_key(&entry.record.key);
            let state = &mut self.copy.write().state;
            if entry.record.value.is_none() {
                // Only an endpoint's tombstone ends anything. A key has already been revoked or
                // superseded by the time that its tombstone is written.
                state.partners.apply_tombstone(&entry.record.key);
                if let Some(endpoint_id) = &endpoint_id {
                    state.remove_endpoint(endpoint_id);
                }
            } else if entry.record.key == Deployment::KEY {
                state.deployment =
                    entry.decode_or_skip(Deployment::from_record).or(state.deployment);
                FORMAT_LEVEL.set(state.level().into());
            } else if entry.record.key == Recovery::KEY {
                if let Some(recovery) = entry.decode_or_skip(from_json_record) {
                    state.apply_recovery(recovery);
                }
            } else if let Some(record) = entry.decode_or_skip(from_json_record) {
                let was_importing = state.collections.is_importing();
                state.apply_conditional(entry.offset, record);
                LAST_BACKUP.set(state.last_backup.map_or(0, |time| (time.0 / 1000).cast_signed()));
                if was_importing && !state.collections.is_importing() {
                    // A tenant could not act on the hints that it got during the import.
                    let endpoints = state.endpoints.values().flatten();
                    self.new_endpoints.push(endpoints.map(|it| (it.endpoint_id(), ())));
                }
                let recipients = endpoint_id.into_iter().chain(state.take_new_recipients());
                self.new_endpoints.push(recipients.map(|id| (id, ())));
            }
        }
        Ok(())
    }

    /// Starts an empty copy, because the topic has been restored or recreated. Every grant is revoked:
    /// its key may be gone, and a key that is read again gets a new grant.
    fn restart(&mut self, _: &Partition) {
        let mut copy = self.copy.write();
        let old = std::mem::take(&mut copy.state);
        for key in old.keys_by_hash.values() {
            key.grant.revoked.cancel();
        }
        old.partners.revoke_grants();
        old.portal.revoke_grants();
        if std::mem::take(&mut copy.completeness) == Completeness::Complete {
            copy.last_complete = Some(old);
        }
        copy.restarts += 1;
        copy.has_level_2_commit = false;
    }
}
