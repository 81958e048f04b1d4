//! A file beside a cache that says whether the cache can be trusted.
//!
//! Writes that skip fsync survive the death of the process, but not that of the host. So an open
//! cache is marked with the host's boot, and a flushed one as sealed.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

const SEALED: &str = "sealed";
/// Half the time for which Kafka keeps the tombstones and markers that a cache must not miss.
const LONGEST_ABSENCE: Duration = Duration::from_hours(14 * 24);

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

    pub fn is_sealed(directory: &Path) -> bool {
        fs::read_to_string(directory.join("marker")).is_ok_and(|it| it.trim().ends_with(SEALED))
    }

    pub fn vouches_for_contents(&self) -> bool {
        let found = fs::read_to_string(&self.path).unwrap_or_default();
        let is_whole =
            found == self.text(SEALED) || self.boot.as_ref().is_some_and(|b| found == self.text(b));
        let age =
            |name| self.path.with_file_name(name).metadata().ok()?.modified().ok()?.elapsed().ok();
        is_whole && ["marker", "data.mdb"].map(age).iter().any(|age| *age < Some(LONGEST_ABSENCE))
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
