//! The limits on bulk writes that lagging gateways ask the workers to observe.
//!
//! A limit travels through the control topic, because every node already reads that topic and no
//! transaction can block it. A limit is not part of the deployment's state: it expires unless its
//! gateway keeps repeating it, and all limits share one key, so that compaction keeps only one record.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use scrollgate_log::{Lane, Record, format::versioned_json_record};
use serde::{Deserialize, Serialize};

use crate::{Control, Error};

/// One gateway's limit. Its JSON is a stored format, which needs format level 2.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteLimit {
    /// A random number that identifies the gateway's process.
    pub gateway: u64,
    /// The lanes that the gateway serves.
    pub lanes: Vec<Lane>,
    /// How much each worker may write in bulk to those lanes together.
    pub bytes_per_second: u64,
}

impl WriteLimit {
    pub(crate) const KEY: &'static str = "write-limit";
    /// How long a limit applies after a node has read it.
    pub const LIFETIME: Duration = Duration::from_secs(3);
    /// The rate with which a gateway withdraws its limit.
    pub const NONE: u64 = u64::MAX;

    fn to_record(&self) -> Record {
        versioned_json_record(2, Self::KEY, self)
    }
}

/// The latest limit of each gateway, with the time at which it expires.
#[derive(Default)]
pub struct WriteLimits(BTreeMap<u64, (Arc<WriteLimit>, Instant)>);

impl WriteLimits {
    pub fn insert(&mut self, limit: WriteLimit, now: Instant) {
        self.0.retain(|gateway, (_, expires_at)| now < *expires_at && *gateway != limit.gateway);
        if limit.bytes_per_second != WriteLimit::NONE {
            self.0.insert(limit.gateway, (limit.into(), now + WriteLimit::LIFETIME));
        }
    }

    fn in_force(&self, now: Instant) -> Vec<Arc<WriteLimit>> {
        let unexpired = self.0.values().filter(|(_, expires_at)| now < *expires_at);
        unexpired.map(|(limit, _)| Arc::clone(limit)).collect()
    }
}

impl Control {
    /// Returns the limits that have not expired.
    pub fn write_limits(&self) -> Vec<Arc<WriteLimit>> {
        self.copy.read().write_limits.in_force(Instant::now())
    }

    /// Sends a limit to every node. The caller must have checked that the log is at format level 2.
    pub async fn publish_write_limit(&self, limit: &WriteLimit) -> Result<(), Error> {
        self.check_complete()?;
        self.append_unchecked(limit.to_record()).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(gateway: u64, bytes_per_second: u64) -> WriteLimit {
        WriteLimit { gateway, lanes: vec![0, 2], bytes_per_second }
    }

    #[test]
    fn the_write_limits_format_stays_as_it_is() {
        let Record { key, value, header } = limit(7, 1000).to_record();
        insta::assert_snapshot!(
            format!("{key:?} {header:?} {}", str::from_utf8(&value.unwrap()).unwrap()),
            @r#"b"write-limit" b"\x02" {"gateway":7,"lanes":[0,2],"bytes_per_second":1000}"#
        );
    }

    #[test]
    fn a_write_limit_ends_when_it_is_withdrawn_or_not_repeated() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut limits = WriteLimits::default();
        limits.insert(limit(1, 10), start);
        limits.insert(limit(2, 20), start);
        limits.insert(limit(2, 30), after(2));
        assert_eq!(limits.in_force(after(2)), [limit(1, 10).into(), limit(2, 30).into()]);
        assert_eq!(limits.in_force(after(4)), [limit(2, 30).into()]);
        assert_eq!(limits.in_force(after(5)), []);
        limits.insert(limit(2, WriteLimit::NONE), after(4));
        assert_eq!(limits.in_force(after(4)), []);
    }
}
