//! Saves the lanes whose snapshots are due, one at a time.
//!
//! Any node that has a lane settled may save it. Nodes coordinate only through the store, where an upload
//! that has begun keeps the others from starting one. If two start together, both snapshots are valid.
//!
//! A consistent copy needs one read transaction of the view's store, which cannot reuse space meanwhile.
//! So the lane is first compressed into a local file, the *spool*, and the transaction ends before the
//! upload begins.

use std::{
    convert::Infallible,
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::Arc,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use rand::seq::IteratorRandom;
use scrollgate_protocol::{Timestamp, limits::MIB};
use scrollgate_runtime::{BoxError, TaskGroup};
use scrollgate_view::{CopyPosition, View};

use crate::{
    Snapshots,
    format::{Manifest, Name, Part, Position, Series},
    metrics::{METRICS, count_failure},
};

const CONCURRENT_UPLOADS: usize = 4;
/// The spool leaves this much of its disk free, because a full disk would stop the view.
const RESERVED_DISK_BYTES: u64 = 256 * MIB as u64;

pub struct Saver {
    pub snapshots: Arc<Snapshots>,
    pub view: Arc<View>,
    pub spool_directory: PathBuf,
}

impl Saver {
    pub fn run(self, tasks: &TaskGroup) -> Result<(), Infallible> {
        while !tasks.is_stopping() {
            tasks.sleep(self.snapshots.schedule.next_check());
            while let Some(name) = tasks.block_on(self.next_due()).flatten() {
                match tasks.block_on(self.save(&name, tasks)) {
                    Some(Ok(bytes)) => {
                        self.snapshots.newest.lock().insert(name.series.lane, name.time);
                        METRICS.saved.inc();
                        tracing::info!(snapshot = %name, bytes, "saved a snapshot");
                    }
                    Some(Err(error)) if !tasks.is_stopping() => {
                        count_failure("save");
                        tracing::warn!(snapshot = %name, "could not save a snapshot; will retry: {error}");
                        // If this fails too, a cleaner removes the upload later.
                        tasks.block_on(self.snapshots.remove(&name));
                        break;
                    }
                    _ => break,
                }
            }
        }
        Ok(())
    }

    /// Returns the name for the next snapshot of a lane that needs one. The lane is chosen at random, so
    /// that nodes share the work, and one lane that always fails does not block the others.
    async fn next_due(&self) -> Option<Name> {
        // The cleaner logs it if the store cannot be listed.
        let inventory = self.snapshots.inventory().await.ok()?;
        let due = (0..self.view.lanes()).filter_map(|lane| {
            let series = Series::new(lane, self.view.copy_kind());
            let time = Timestamp::now().less(self.view.copyable_as_of(lane)?.elapsed());
            let name = Name { series, time, nonce: rand::random() };
            // A copy of a lane that lags by a whole interval would be due again at once.
            let is_recent = inventory.age(&name) < self.snapshots.schedule.interval;
            (is_recent && inventory.is_due(series, self.snapshots.rejected_up_to(lane)))
                .then_some(name)
        });
        due.choose(&mut rand::rng())
    }

    /// Saves one snapshot, and returns its size. This blocks, so it runs on the saver's own thread.
    async fn save(&self, name: &Name, tasks: &TaskGroup) -> Result<u64, BoxError> {
        let bucket = &self.snapshots.bucket;
        bucket.put(&name.start_marker(), Default::default()).await?;
        let (spool, manifest) = self.spool(name, tasks)?;

        let mut size = 0;
        let files = manifest.parts.iter().map(|part| {
            let mut file = vec![0; part.file_bytes as usize];
            spool.read_exact_at(&mut file, size)?;
            size += u64::from(part.file_bytes);
            Ok::<_, io::Error>(file)
        });
        stream::iter(files.enumerate())
            .map(|(index, file)| async move {
                Ok::<_, BoxError>(bucket.put(&name.part(index), file?.into()).await?)
            })
            .buffer_unordered(CONCURRENT_UPLOADS)
            .try_collect::<()>()
            .await?;
        bucket.put(&name.manifest(), manifest.encode()?.into()).await?;
        Ok(size)
    }

    /// Writes the lane's parts to a file that has no name, and so cannot outlive the process.
    fn spool(&self, name: &Name, tasks: &TaskGroup) -> Result<(File, Manifest), BoxError> {
        let mut spool = tempfile::tempfile_in(&self.spool_directory)?;
        let mut parts = Vec::new();
        let position = self.view.copy_lane(name.series.lane, |chunk| {
            if tasks.is_stopping() {
                return Err(io::Error::other("the node is stopping"));
            }
            let disk = rustix::fs::fstatvfs(&spool)?;
            if disk.f_bavail.saturating_mul(disk.f_frsize) < RESERVED_DISK_BYTES {
                return Err(io::Error::other("the data directory has less than 256 MiB free"));
            }
            let (part, file) = Part::pack(chunk)?;
            parts.push(part);
            spool.write_all(&file)
        })?;
        let CopyPosition { offset, sequence, gaps } = position;
        let position = Position { offset, sequence, gaps };
        let kind = self.view.copy_kind().into();
        Ok((spool, Manifest { name: name.to_string(), kind, position, parts }))
    }
}
