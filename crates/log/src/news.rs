//! Telling one listener what has changed. Repeats merge, so a slow listener costs no queue.

use std::hash::Hash;

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub struct News<T> {
    /// `None` until somebody listens.
    unread: Mutex<Option<HashSet<T>>>,
    arrived: Notify,
}

impl<T> Default for News<T> {
    fn default() -> Self {
        Self { unread: Mutex::new(None), arrived: Notify::new() }
    }
}

impl<T: Eq + Hash> News<T> {
    pub fn tell(&self, items: impl IntoIterator<Item = T>) {
        if let Some(unread) = &mut *self.unread.lock() {
            unread.extend(items);
            self.arrived.notify_one();
        }
    }

    /// What was told before this call is not kept.
    pub fn listen(&self) {
        self.unread.lock().get_or_insert_default();
    }

    pub async fn next(&self) -> HashSet<T> {
        self.arrived.notified().await;
        self.unread.lock().as_mut().map(std::mem::take).unwrap_or_default()
    }
}
