//! Bounding the memory that requests take, however many come at once. Those past a bound wait
//! for a while.

use std::{sync::Arc, time::Duration};

use scrollgate_protocol::limits::{BODY_CHANGES, KIB, MIB};
use scrollgate_web::{Code, Problem};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

/// A change takes about so much beyond its text, on its way from the body to the inbox.
const CHANGE_BYTES: usize = 640;
/// Clients give up on a server that takes nothing from them for much longer.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Given back when dropped. What is small needs none.
pub type Turn = Option<OwnedSemaphorePermit>;

/// Memory for one stage. Large takers have a pool of their own, so that they hold up only each other.
pub struct Pools {
    /// Up to this, a taker costs about what its connection does anyway.
    small: usize,
    medium: usize,
    size: usize,
    pools: [Arc<Semaphore>; 2],
}

impl Pools {
    fn new(small: usize, medium: usize, size: usize) -> Self {
        Self { small, medium, size, pools: [size; 2].map(|it| Semaphore::new(it).into()) }
    }

    pub fn for_bodies() -> Self {
        Self::new(64 * KIB, MIB, 128 * MIB)
    }

    pub fn for_changes() -> Self {
        Self::new(512 * KIB, 16 * MIB, 128 * MIB)
    }

    /// The most that a taker may need who is treated as one that needs `bytes`.
    pub fn class_of(&self, bytes: usize) -> Option<usize> {
        [self.small, self.medium].into_iter().find(|&most| bytes <= most)
    }

    /// One that needs more than a whole pool has it alone.
    pub async fn take(&self, bytes: usize) -> Result<Turn, Problem> {
        if bytes <= self.small {
            return Ok(None);
        }
        let pool = Arc::clone(&self.pools[usize::from(bytes > self.medium)]);
        let turn = timeout(LONGEST_WAIT, pool.acquire_many_owned(bytes.min(self.size) as u32));
        turn.await.map(Result::ok).map_err(|_| {
            Code::RateLimited.because("too many large requests are under way; nothing was written")
        })
    }
}

/// About the most memory that the changes in a text take. Each begins with a brace.
pub fn needed_for(text: &[u8]) -> usize {
    3 * text.len() + memchr::memchr_iter(b'{', text).count().min(BODY_CHANGES) * CHANGE_BYTES
}
