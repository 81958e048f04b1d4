//! The embedded log's implementation of [`Reader`].

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use super::{SharedLog, tables};
use crate::{Entry, Error, Offset, Partition, PollResult, Reader, ReaderWaker, Result, format};

/// Reads records directly from the store, and waits on a condition variable for new ones.
pub struct EmbeddedReader {
    shared: Arc<SharedLog>,
    assigned: BTreeMap<Partition, EmbeddedReadState>,
    /// Set by the reader's waker.
    is_woken: Arc<AtomicBool>,
}

/// The reader's progress in one assigned partition.
struct EmbeddedReadState {
    /// The partition's [`tables::partition_key`].
    key: Vec<u8>,
    /// The offset to read next.
    next: Offset,
}

impl EmbeddedReader {
    pub fn new(shared: Arc<SharedLog>) -> Self {
        Self { shared, assigned: BTreeMap::new(), is_woken: Arc::default() }
    }

    /// Waits up to `timeout` until an assigned partition's end differs from the reader's offset,
    /// and returns all such partitions. Each either has new records or is out of range.
    fn wait_for_changes(&self, timeout: Duration) -> Vec<(Partition, tables::Extent)> {
        let deadline = Instant::now() + timeout;
        let mut extents = self.shared.extents.lock();
        loop {
            let changed = self.assigned.iter().filter_map(|(partition, state)| {
                let extent = extents.get(&state.key).copied().unwrap_or_default();
                (extent.end != state.next).then(|| (partition.clone(), extent))
            });
            let changed: Vec<_> = changed.collect();
            if !changed.is_empty()
                || self.is_woken.swap(false, Ordering::Relaxed)
                || self.shared.extents_changed.wait_until(&mut extents, deadline).timed_out()
            {
                return changed;
            }
        }
    }
}

impl Reader for EmbeddedReader {
    fn assign(&mut self, partition: &Partition, offset: Offset) -> Result<()> {
        let state = EmbeddedReadState { key: tables::partition_key(partition), next: offset };
        self.assigned.insert(partition.clone(), state);
        Ok(())
    }

    fn unassign(&mut self, partition: &Partition) -> Result<()> {
        self.assigned.remove(partition);
        Ok(())
    }

    fn poll(&mut self, timeout: Duration, max_bytes: usize) -> Result<PollResult> {
        let changed = self.wait_for_changes(timeout);
        // Divide the byte limit equally, so that a busy partition cannot starve the others.
        let bytes_per_partition = max_bytes / changed.len().max(1);
        let mut polled = PollResult::default();
        for (partition, extent) in changed {
            // A partition that is out of range is not inserted again, which unassigns it.
            let Some(mut state) = self.assigned.remove(&partition) else { continue };
            if state.next != 0 && !(extent.start..=extent.end).contains(&state.next) {
                polled.out_of_range.push(partition);
                continue;
            }
            state.next = self.shared.store.read(|rows| {
                let mut bytes = 0;
                let mut next = state.next;
                for record in tables::records(rows, &state.key, state.next)? {
                    let (offset, _, record) = record?;
                    // The snapshot may contain a commit that is not in `extent` yet. Leave its
                    // records for the next poll.
                    if offset >= extent.end || bytes > bytes_per_partition {
                        return Ok(next);
                    }
                    format::check_version(&record)?;
                    bytes += record.size();
                    next = offset + 1;
                    polled.entries.push(Entry { partition: partition.clone(), offset, record });
                }
                Ok::<_, Error>(extent.end)
            })?;
            self.assigned.insert(partition, state);
        }
        Ok(polled)
    }

    fn next_offset(&self, partition: &Partition) -> Offset {
        self.assigned.get(partition).map_or(0, |state| state.next)
    }

    fn waker(&mut self) -> ReaderWaker {
        let (shared, is_woken) = (Arc::clone(&self.shared), Arc::clone(&self.is_woken));
        Arc::new(move || {
            // The lock keeps the flag from being set between the reader's check and its wait.
            let extents = shared.extents.lock();
            is_woken.store(true, Ordering::Relaxed);
            drop(extents);
            shared.extents_changed.notify_all();
        })
    }
}
