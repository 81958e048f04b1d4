//! The directory in which the nodes keep their snapshots.

use std::{fs, io, path::PathBuf, process::Command};

use rand::{RngExt, rngs::StdRng};
use tempfile::TempDir;

/// The nodes add and remove files at any time, so a file that has just been listed may be gone.
pub struct SnapshotStore(TempDir);

impl SnapshotStore {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn configure(&self, serve: &mut Command) {
        serve.env("SCROLLGATE_SNAPSHOTS", format!("file://{}", self.0.path().display()));
        serve.env("SCROLLGATE_SNAPSHOT_INTERVAL", "10s").env("SCROLLGATE_SNAPSHOT_RETENTION", "2m");
    }

    /// Returns the manifest of each complete snapshot.
    pub fn manifests(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.0.path()).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|found| found == "manifest")).collect()
    }

    /// Damages the manifest or the first part of most snapshots, so that a node sometimes falls back
    /// to an older snapshot, and sometimes to the log.
    pub fn damage(&self, random: &mut StdRng) {
        for manifest in self.manifests() {
            let part = manifest.with_extension("").join("000000");
            let damaged = match random.random_range(0..5) {
                0 => edit(manifest, |bytes| flip_a_bit(bytes, random)),
                1 => edit(part, |bytes| flip_a_bit(bytes, random)),
                2 => edit(part, |bytes| bytes.truncate(bytes.len() / 2)),
                3 => fs::remove_file(part),
                _ => Ok(()),
            };
            ignore_missing_file(damaged);
        }
    }

    /// Makes every snapshot so far count as unfinished, so that no node loads it.
    pub fn remove_manifests(&self) {
        self.manifests().into_iter().map(fs::remove_file).for_each(ignore_missing_file);
    }
}

fn edit(file: PathBuf, change: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
    let mut bytes = fs::read(&file)?;
    change(&mut bytes);
    fs::write(file, bytes)
}

fn flip_a_bit(bytes: &mut [u8], random: &mut StdRng) {
    if !bytes.is_empty() {
        let index = random.random_range(0..bytes.len());
        bytes[index] ^= 1_u8 << random.random_range(0..8_u32);
    }
}

fn ignore_missing_file(result: io::Result<()>) {
    if let Err(error) = result {
        assert_eq!(error.kind(), io::ErrorKind::NotFound, "{error}");
    }
}
