//! Writes and reads files that are too large for memory, in parts that each have their own timeout.

use std::{fs, io, ops::Range, path::Path};

use bytes::Bytes;
use object_store::{MultipartUpload, ObjectStoreExt, local::LocalFileSystem};
use tempfile::NamedTempFile;
use tokio::{fs::File, io::AsyncReadExt};

use crate::{Bucket, Error, Result, TRANSFER_TIMEOUT, blocking, guarded};

const MIN_PART_BYTES: u64 = 16 << 20;
/// S3 allows no more parts than this.
const MAX_PARTS: u64 = 10_000;

impl Bucket {
    /// Creates or replaces a file with the contents of a local one. In a directory, the new file is
    /// synced to disk, and only its owner can read it.
    pub async fn upload(&self, name: &str, local: &Path) -> Result<()> {
        if self.directory.is_some() {
            self.create_directory().await?;
            let from = local.to_owned();
            let to = LocalFileSystem::new().path_to_filesystem(&self.path(name))?;
            return Ok(blocking(move || copy_privately(&from, &to)).await?);
        }
        let mut file = File::open(local).await?;
        let start = async { Ok(self.store.put_multipart(&self.path(name)).await?) };
        let mut upload = guarded(TRANSFER_TIMEOUT, start).await?;
        let result = send_parts(&mut file, &mut *upload).await;
        if result.is_err() {
            // The store would otherwise keep the parts. The first error is the one to report.
            let _ = guarded(TRANSFER_TIMEOUT, async { Ok(upload.abort().await?) }).await;
        }
        result
    }

    /// Returns a file's size in bytes.
    pub async fn size(&self, name: &str) -> Result<u64> {
        guarded(TRANSFER_TIMEOUT, async {
            match self.store.head(&self.path(name)).await {
                Ok(file) => Ok(file.size),
                Err(object_store::Error::NotFound { .. }) => Err(Error::NotFound(name.into())),
                Err(error) => Err(error.into()),
            }
        })
        .await
    }

    /// Reads a part of a file. The range must not be empty.
    pub async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        let read = async { Ok(self.store.get_range(&self.path(name), range).await?) };
        guarded(TRANSFER_TIMEOUT, read).await
    }
}

/// Copies a file without the library, which would let every user of the host read the copy.
fn copy_privately(from: &Path, to: &Path) -> io::Result<()> {
    let directory = to.with_file_name("");
    let mut copy = NamedTempFile::new_in(&directory)?;
    io::copy(&mut fs::File::open(from)?, copy.as_file_mut())?;
    copy.as_file().sync_all()?;
    copy.persist(to)?;
    fs::File::open(directory)?.sync_all()
}

async fn send_parts(file: &mut File, upload: &mut dyn MultipartUpload) -> Result<()> {
    let part_bytes = file.metadata().await?.len().div_ceil(MAX_PARTS).max(MIN_PART_BYTES);
    loop {
        let mut part = Vec::new();
        if (&mut *file).take(part_bytes).read_to_end(&mut part).await? == 0 {
            let complete = async { Ok(upload.complete().await.map(drop)?) };
            return guarded(TRANSFER_TIMEOUT, complete).await;
        }
        guarded(TRANSFER_TIMEOUT, async { Ok(upload.put_part(part.into()).await?) }).await?;
    }
}
