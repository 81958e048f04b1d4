//! A file beside a cache that says whether the cache can be trusted.
//!
//! Writes that skip fsync survive the death of the process, but not that of the host. So an open
//! cache is marked with the host's boot, and a flushed one as sealed.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

const SEALED: &str = "sealed";

pub(crate) struct Marker {
    path: PathBuf,
    identity: String,
    /// Unknown outside Linux, where only a sealed cache is trusted.
    boot: Option<String>,
}

impl Marker {
    pub fn new(directory: &Path, identity: &str) -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        Self { path: directory.join("marker"), identity: identity.into(), boot }
    }

    pub fn vouches_for_contents(&self) -> bool {
        let found = fs::read_to_string(&self.path).unwrap_or_default();
        found == self.text(SEALED) || self.boot.as_ref().is_some_and(|b| found == self.text(b))
    }

    pub fn mark_open(&self) -> io::Result<()> {
        self.write(self.boot.as_deref().unwrap_or("open"))
    }

    pub fn mark_sealed(&self) -> io::Result<()> {
        match self.write(SEALED) {
            // A cache's directory may be deleted at any time.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            written => written,
        }
    }

    fn text(&self, state: &str) -> String {
        format!("{}\n{}\n", self.identity, state.trim())
    }

    fn write(&self, state: &str) -> io::Result<()> {
        let mut file = File::create(&self.path)?;
        file.write_all(self.text(state).as_bytes())?;
        file.sync_all()
    }
}
