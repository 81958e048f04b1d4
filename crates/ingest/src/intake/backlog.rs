//! Limits how much undecided work is in each lane's inbox.
//!
//! A lane's inbox is a single queue, so without a limit one tenant's bulk load would delay the small
//! writes of every other tenant in the lane. A batch therefore holds a permit from before it is
//! appended until it has been decided. The permit comes from the tenant's own small allowance if the
//! batch fits there, and otherwise from a bulk allowance that the lane's tenants share.
//!
//! Each worker counts only its own batches, so the limit on a lane's backlog is the sum of the
//! workers' allowances.

use std::{sync::Arc, time::Duration};

use scrollgate_log::{Lane, Offset};
use scrollgate_protocol::limits::{KIB, MIB};
use scrollgate_runtime::{TenantPermit, TenantSemaphore};
use scrollgate_services::EncodedBatch;
use scrollgate_view::View;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The writer's fixed cost for each change, expressed as bytes and added to the size of the batch.
const CHANGE_OVERHEAD_BYTES: usize = 512;
/// Each lane's bulk allowance. It is enough to keep the writer busy, and small enough for the writer
/// to decide in a fraction of a second.
const BULK_BYTES_PER_LANE: usize = 4 * MIB;
/// Each tenant's own allowance. Batches that fit in it do not wait for the bulk allowance.
const BYTES_PER_TENANT: usize = 256 * KIB;
/// The limit on all tenants' own allowances together.
const BYTES_FOR_ALL_TENANTS: usize = 16 * MIB;
/// How long a request waits for permits. A writer that releases none for this long is more than just
/// busy.
pub const PERMIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Reserves backlog capacity for one batch. Dropping it releases the capacity.
#[expect(dead_code, reason = "the fields exist only to be dropped")]
pub enum BacklogPermit {
    Tenant(TenantPermit),
    Bulk(OwnedSemaphorePermit),
}

/// Issues this process's [`BacklogPermit`]s.
pub struct BacklogLimiter {
    view: Arc<View>,
    per_tenant: Arc<TenantSemaphore>,
    /// The bulk allowances, indexed by lane.
    bulk: Vec<Arc<Semaphore>>,
}

impl BacklogLimiter {
    pub fn new(view: &Arc<View>) -> Self {
        Self {
            view: Arc::clone(view),
            per_tenant: TenantSemaphore::new(BYTES_PER_TENANT, BYTES_FOR_ALL_TENANTS),
            bulk: (0..view.lanes()).map(|_| Semaphore::new(BULK_BYTES_PER_LANE).into()).collect(),
        }
    }

    /// Returns a permit immediately if the batch fits in the allowance of its first tenant. Otherwise
    /// waits for the lane's bulk allowance, which is granted in order of arrival.
    pub async fn acquire(&self, lane: Lane, batch: &EncodedBatch) -> BacklogPermit {
        let weight = batch.record.size() + batch.indexes.len() * CHANGE_OVERHEAD_BYTES;
        if let Some(permit) = self.per_tenant.try_acquire(&batch.first_tenant, weight) {
            return BacklogPermit::Tenant(permit);
        }
        // A batch that is larger than the whole allowance takes all of it.
        let bulk = Arc::clone(&self.bulk[lane as usize]);
        let permit = bulk.acquire_many_owned(weight.min(BULK_BYTES_PER_LANE) as u32).await;
        BacklogPermit::Bulk(permit.expect("the semaphore is never closed"))
    }

    /// Holds `permit` until the view shows that the inbox record at `offset` has been decided.
    pub fn release_when_decided(&self, lane: Lane, offset: Offset, permit: BacklogPermit) {
        // A gateway's view does not have the lanes of other shards, so release the permit at once.
        // Requests through a gateway normally wait for their outcomes, which paces them anyway.
        if !self.view.reads_commits_of(lane) {
            return;
        }
        let view = Arc::clone(&self.view);
        tokio::spawn(async move {
            view.wait_until_decided(lane, offset).await;
            drop(permit);
        });
    }
}
