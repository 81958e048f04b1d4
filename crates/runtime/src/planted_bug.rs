//! Bugs that a test can switch on, to show that the fault campaign finds them.
//!
//! They need the feature `planted-bugs`, which only the binary's dev-dependencies enable. In any other
//! build, [`PlantedBug::is_active`] is the constant `false`.

use std::{env, sync::LazyLock};

/// The value of `SCROLLGATE_PLANTED_BUG`, which is the name of a variant.
static ACTIVE: LazyLock<Option<String>> = LazyLock::new(|| env::var("SCROLLGATE_PLANTED_BUG").ok());

#[derive(Debug, Clone, Copy)]
pub enum PlantedBug {
    /// Each process has its own transactional ids, so a takeover does not fence the previous writer.
    NoFencing,
    /// A change is applied although a higher version is stored.
    NoVersionGuard,
    /// A node answers without catching up with the log, and its view is slow.
    NoReadBarrier,
}

impl PlantedBug {
    #[inline]
    pub fn is_active(self) -> bool {
        cfg!(feature = "planted-bugs")
            && ACTIVE.as_ref().is_some_and(|name| *name == format!("{self:?}"))
    }
}
