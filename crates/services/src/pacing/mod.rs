//! Slows bulk writes down while a gateway cannot keep up with them.
//!
//! A checkpoint needs everything that its lane has committed, and one thread applies all of a gateway's
//! lanes. So a gateway that is more than 5 s behind a backfill can serve nobody, and the only remedy
//! that keeps checkpoints fresh is to write more slowly.
//!
//! - [`lag`] measures how far a gateway is behind.
//! - [`controller`] turns that into a rate, which the gateway publishes as a [`WriteLimit`].
//! - [`BulkPacer`] makes the bulk writes of a node observe the limits.
//!
//! A gateway cannot stop writes. Small writes never wait, a limit expires with its gateway, and no
//! limit counts as lower than [`MIN_BYTES_PER_SECOND`].

mod controller;
mod lag;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus::{Counter, register_counter};
use scrollgate_control::{Control, WriteLimit};
use scrollgate_log::Lane;
use scrollgate_protocol::{Tenant, limits::KIB};
use scrollgate_view::RECORD_COST_BYTES;
use tokio::time::{sleep, timeout};

use crate::EncodedBatch;
pub use lag::limit_writes_while_lagging;

/// The rate that each node may write in bulk whatever a gateway asks for.
const MIN_BYTES_PER_SECOND: f64 = (256 * KIB) as f64;
/// A write that costs more than this is a bulk write.
const SMALL_WRITE_BYTES: usize = 64 * KIB;
/// A tenant's small writes count as bulk writes too once they have cost this much within a second.
const SMALL_BYTES_PER_TENANT: usize = 128 * KIB;
/// The longest that a write waits for its turn.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// How often a waiting write looks at its limit, which can change or expire at any time.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// Unused allowance is kept for this long, so that waking late does not lower the rate.
const MAX_CREDIT: Duration = Duration::from_millis(100);

static WAITED_SECONDS: LazyLock<Counter> = LazyLock::new(|| {
    register_counter!(
        "scrollgate_bulk_write_wait_seconds_total",
        "Time for which bulk writes have waited because a gateway was lagging."
    )
    .expect("the name is unique")
});

/// Delays this node's bulk writes according to the gateways' limits.
pub struct BulkPacer {
    control: Arc<Control>,
    /// The account of each limit, by gateway. Writes wait for an account's lock in order of arrival.
    accounts: Mutex<BTreeMap<u64, Arc<tokio::sync::Mutex<Account>>>>,
    small_writes: Mutex<SmallWrites>,
}

impl BulkPacer {
    pub(crate) fn new(control: Arc<Control>) -> Self {
        LazyLock::force(&WAITED_SECONDS);
        let small_writes = SmallWrites::new(Instant::now()).into();
        Self { control, accounts: Mutex::default(), small_writes }
    }

    /// Returns what it costs a gateway to apply `changes` changes that have `bytes` bytes together.
    pub fn cost(changes: usize, bytes: usize) -> usize {
        bytes + changes * RECORD_COST_BYTES
    }

    /// Calls [`Self::admit`] for batches that are written at the same time.
    pub async fn admit_batches(&self, batches: &[&EncodedBatch]) -> bool {
        let costs = batches
            .iter()
            .map(|batch| (batch.record.lane, Self::cost(batch.indexes.len(), batch.record.size())));
        self.admit(&Vec::from_iter(costs), batches.first().map(|batch| &batch.first_tenant)).await
    }

    /// Waits until a write with these [costs](Self::cost) in these lanes is within every limit.
    /// Returns `false` if it is not after 10 s.
    pub async fn admit(&self, costs: &[(Lane, usize)], tenant: Option<&Tenant>) -> bool {
        let limits = self.control.write_limits();
        if limits.is_empty() {
            return true;
        }
        let started_at = Instant::now();
        let total = costs.iter().map(|(_, cost)| cost).sum();
        if self.small_writes.lock().try_add(tenant, total, started_at) {
            return true;
        }
        self.accounts.lock().retain(|id, _| limits.iter().any(|limit| limit.gateway == *id));
        let pay_all = async {
            for limit in &limits {
                let covered = costs.iter().filter(|(lane, _)| limit.lanes.contains(lane));
                if let cost @ 1.. = covered.map(|(_, cost)| cost).sum::<usize>() {
                    self.pay(limit.gateway, cost).await;
                }
            }
        };
        let is_admitted = timeout(MAX_WAIT, pay_all).await.is_ok();
        WAITED_SECONDS.inc_by(started_at.elapsed().as_secs_f64());
        is_admitted
    }

    /// Waits until the gateway's account has been charged with `cost`, or its limit has expired.
    async fn pay(&self, gateway: u64, cost: usize) {
        let new_account = || Arc::new(Account::new(Instant::now()).into());
        let account = Arc::clone(self.accounts.lock().entry(gateway).or_insert_with(new_account));
        let mut account = account.lock().await;
        while let Some(limit) =
            self.control.write_limits().into_iter().find(|limit| limit.gateway == gateway)
            && !account.try_charge(cost, &limit, Instant::now())
        {
            sleep(CHECK_INTERVAL).await;
        }
    }
}

/// A token bucket that can go into debt, so that a write of any size gets its turn.
struct Account {
    debt_bytes: f64,
    updated_at: Instant,
}

impl Account {
    fn new(now: Instant) -> Self {
        Self { debt_bytes: 0.0, updated_at: now }
    }

    /// Adds `cost` to the debt if all earlier debt has been paid off. Returns whether it did.
    fn try_charge(&mut self, cost: usize, limit: &WriteLimit, now: Instant) -> bool {
        let rate = MIN_BYTES_PER_SECOND.max(limit.bytes_per_second as f64);
        let paid = rate * (now - std::mem::replace(&mut self.updated_at, now)).as_secs_f64();
        self.debt_bytes = (self.debt_bytes - paid).max(-rate * MAX_CREDIT.as_secs_f64());
        let is_paid_off = self.debt_bytes <= 0.0;
        if is_paid_off {
            self.debt_bytes += cost as f64;
        }
        is_paid_off
    }
}

/// What each tenant's small writes have cost in the current second.
struct SmallWrites {
    second_started_at: Instant,
    costs: HashMap<Tenant, usize>,
}

impl SmallWrites {
    fn new(now: Instant) -> Self {
        Self { second_started_at: now, costs: HashMap::new() }
    }

    /// Returns whether the write need not wait, and if so counts it against its tenant.
    fn try_add(&mut self, tenant: Option<&Tenant>, cost: usize, now: Instant) -> bool {
        if cost > SMALL_WRITE_BYTES {
            return false;
        }
        let Some(tenant) = tenant else { return true };
        if now - self.second_started_at >= Duration::from_secs(1) {
            *self = Self::new(now);
        }
        let used = self.costs.entry(tenant.clone()).or_default();
        let fits = *used + cost <= SMALL_BYTES_PER_TENANT;
        if fits {
            *used += cost;
        }
        fits
    }
}

#[cfg(test)]
mod tests {
    use scrollgate_protocol::limits::MIB;

    use super::*;

    /// Returns how many writes of 1 MiB an account admits in just under a minute.
    fn writes_in_a_minute(bytes_per_second: usize) -> usize {
        let start = Instant::now();
        let limit =
            WriteLimit { gateway: 1, lanes: vec![0], bytes_per_second: bytes_per_second as u64 };
        let mut account = Account::new(start);
        (0..2_995)
            .filter(|&tick| account.try_charge(MIB, &limit, start + CHECK_INTERVAL * tick))
            .count()
    }

    #[test]
    fn bulk_writes_follow_the_limit_but_never_stop() {
        assert_eq!(writes_in_a_minute(2 * MIB), 120);
        assert_eq!(writes_in_a_minute(0), 15);
    }

    #[test]
    fn a_tenant_that_floods_with_small_writes_uses_up_only_its_own_allowance() {
        let start = Instant::now();
        let [busy, quiet] = ["busy", "quiet"].map(|name| name.parse::<Tenant>().unwrap());
        let mut small = SmallWrites::new(start);
        assert_eq!((0..500).filter(|_| small.try_add(Some(&busy), KIB, start)).count(), 128);
        assert!(small.try_add(Some(&quiet), 64 * KIB, start));
        assert!(!small.try_add(Some(&quiet), 65 * KIB, start));
        assert!(small.try_add(Some(&busy), KIB, start + Duration::from_secs(1)));
    }
}
