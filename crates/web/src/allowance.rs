//! Sharing something scarce among tenants.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use scrollgate_protocol::Tenant;
use tokio::sync::Notify;

pub struct Allowance {
    for_each: usize,
    for_all: usize,
    used: Mutex<Used>,
    freed: Notify,
}

#[derive(Default)]
struct Used {
    by_each: HashMap<Tenant, usize>,
    by_all: usize,
}

/// Given back when dropped.
pub struct Portion {
    allowance: Arc<Allowance>,
    tenant: Tenant,
    amount: usize,
}

impl Allowance {
    pub fn new(for_each: usize, for_all: usize) -> Arc<Self> {
        Arc::new(Self { for_each, for_all, used: Mutex::default(), freed: Notify::new() })
    }

    pub fn take(self: &Arc<Self>, tenant: &Tenant, amount: usize) -> Option<Portion> {
        let mut used = self.used.lock();
        let by_tenant = used.by_each.get(tenant).unwrap_or(&0) + amount;
        if by_tenant > self.for_each || used.by_all + amount > self.for_all {
            return None;
        }
        used.by_each.insert(tenant.clone(), by_tenant);
        used.by_all += amount;
        Some(Portion { allowance: Arc::clone(self), tenant: tenant.clone(), amount })
    }

    pub async fn wait_for(self: &Arc<Self>, tenant: &Tenant, amount: usize) -> Portion {
        loop {
            let freed = self.freed.notified();
            match self.take(tenant, amount) {
                Some(portion) => return portion,
                None => freed.await,
            }
        }
    }
}

impl Portion {
    /// Corrects an estimate, even past the limits.
    pub fn resize(&mut self, amount: usize) {
        let mut used = self.allowance.used.lock();
        used.by_all = used.by_all + amount - self.amount;
        match used.by_each.get(&self.tenant).unwrap_or(&0) + amount - self.amount {
            0 => used.by_each.remove(&self.tenant),
            by_tenant => used.by_each.insert(self.tenant.clone(), by_tenant),
        };
        self.amount = amount;
    }
}

impl Drop for Portion {
    fn drop(&mut self) {
        self.resize(0);
        self.allowance.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_limits_hold_and_portions_come_back() {
        let allowance = Allowance::new(3, 5);
        let [a, b] = ["a", "b"].map(|name| name.parse::<Tenant>().unwrap());
        let mut first = allowance.take(&a, 3).unwrap();
        assert!(allowance.take(&a, 1).is_none() && allowance.take(&b, 3).is_none());
        first.resize(2);
        let second = allowance.take(&b, 3).unwrap();
        drop((first, second));
        let used = allowance.used.lock();
        assert_eq!((used.by_all, used.by_each.len()), (0, 0));
    }
}
