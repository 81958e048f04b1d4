//! Telling one listener what has changed. Repeats merge, so a slow listener costs no queue.

use std::hash::Hash;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// An item keeps the first value that came with it.
pub struct News<T, V = ()> {
    /// `None` until somebody listens.
    unread: Mutex<Option<HashMap<T, V>>>,
    arrived: Notify,
}

impl<T, V> Default for News<T, V> {
    fn default() -> Self {
        Self { unread: Mutex::new(None), arrived: Notify::new() }
    }
}

impl<T: Eq + Hash, V> News<T, V> {
    pub fn tell(&self, items: impl IntoIterator<Item = (T, V)>) {
        if let Some(unread) = &mut *self.unread.lock() {
            for (item, value) in items {
                unread.entry(item).or_insert(value);
                self.arrived.notify_one();
            }
        }
    }

    /// What was told before this call is not kept.
    pub fn listen(&self) {
        self.unread.lock().get_or_insert_default();
    }

    pub async fn next(&self) -> HashMap<T, V> {
        self.arrived.notified().await;
        self.unread.lock().as_mut().map(std::mem::take).unwrap_or_default()
    }
}
