//! Opens the URL of an object store, and reads and writes the files below it.
//!
//! A [`Location`] is a validated URL, and a [`Bucket`] is a connection to one. The `object_store` crate
//! implements the protocols, and takes its credentials from each provider's usual environment variables.
//! This crate does not know what the files contain.
//!
//! # Invariants
//!
//! - Opening a bucket does no I/O on it, so a store that is down cannot keep a process from starting.
//! - No operation panics. Each has a timeout, except for an upload to a directory.
//! - A file appears whole or not at all. In a directory, a power failure can still damage a file from
//!   [`Bucket::put`], which does not sync it.
//! - No error contains a credential.

mod http;
mod large_files;
mod location;
mod redact;

use std::{
    fs, io, os::unix::fs::DirBuilderExt, panic::AssertUnwindSafe, path::PathBuf, sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use object_store::{
    ObjectStore, ObjectStoreExt, RetryConfig, aws::AmazonS3Builder, azure::MicrosoftAzureBuilder,
    gcp::GoogleCloudStorageBuilder, local::LocalFileSystem, path::Path,
};

use http::Connector;
pub use location::Location;
use location::Provider;

/// The time limit of a listing, including its retries. It is short, because a start waits for one.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);
/// The time limit for reading or writing one file, including retries.
const TRANSFER_TIMEOUT: Duration = Duration::from_mins(1);
/// The time limit for deleting a directory. The files that were deleted before a timeout stay deleted.
const DELETE_TIMEOUT: Duration = Duration::from_mins(5);
const MAX_RETRIES: usize = 4;

/// A failed operation.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("the file {0} does not exist")]
    NotFound(String),
    #[error("the file {0} is larger than expected")]
    TooLarge(String),
    /// The cause is kept only as text, from which credentials have been removed.
    #[error("the object store failed: {0}")]
    Failed(String),
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::Failed(redact::describe(&error))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The names of the entries directly below a bucket's URL.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Listing {
    pub files: Vec<String>,
    pub directories: Vec<String>,
}

/// The files below one URL. Names are relative to it, and separated by `/`. Clones share connections.
#[derive(Clone)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    /// The directory of a `file://` URL.
    directory: Option<PathBuf>,
}

impl Bucket {
    /// Fails if the provider's environment variables are incomplete or malformed.
    pub fn open(location: &Location) -> Result<Self> {
        let retry = RetryConfig { max_retries: MAX_RETRIES, ..RetryConfig::default() };
        let url = location.to_string();
        // The three builders have the same methods, but no common trait.
        macro_rules! connect {
            ($builder:ty) => {{
                let builder = <$builder>::from_env().with_url(url).with_retry(retry);
                Arc::new(builder.with_http_connector(Connector).build()?)
            }};
        }
        let mut directory = None;
        let store: Arc<dyn ObjectStore> = match &location.provider {
            Provider::S3 => connect!(AmazonS3Builder),
            Provider::Google => connect!(GoogleCloudStorageBuilder),
            Provider::Azure => connect!(MicrosoftAzureBuilder),
            Provider::Directory(path) => {
                directory = Some(path.clone());
                Arc::new(LocalFileSystem::new())
            }
        };
        Ok(Self { store, prefix: location.prefix.clone(), directory })
    }

    fn path(&self, name: &str) -> Path {
        name.split('/').fold(self.prefix.clone(), Path::join)
    }

    pub async fn list(&self) -> Result<Listing> {
        guarded(LIST_TIMEOUT, async {
            let found = self.store.list_with_delimiter(Some(&self.prefix)).await?;
            let name = |path: &Path| path.filename().map(String::from);
            Ok(Listing {
                files: found.objects.iter().filter_map(|file| name(&file.location)).collect(),
                directories: found.common_prefixes.iter().filter_map(name).collect(),
            })
        })
        .await
    }

    /// Reads a whole file, unless it is larger than `max_bytes`.
    pub async fn get(&self, name: &str, max_bytes: u64) -> Result<Bytes> {
        guarded(TRANSFER_TIMEOUT, async {
            match self.store.get(&self.path(name)).await {
                Ok(file) if file.meta.size > max_bytes => Err(Error::TooLarge(name.into())),
                Ok(file) => Ok(file.bytes().await?),
                Err(object_store::Error::NotFound { .. }) => Err(Error::NotFound(name.into())),
                Err(error) => Err(error.into()),
            }
        })
        .await
    }

    /// Creates or replaces a file.
    pub async fn put(&self, name: &str, contents: Bytes) -> Result<()> {
        guarded(TRANSFER_TIMEOUT, async {
            self.create_directory().await?;
            self.store.put(&self.path(name), contents.into()).await?;
            Ok(())
        })
        .await
    }

    /// Creates the directory of a `file://` URL. The library would let every user of the host read it.
    async fn create_directory(&self) -> io::Result<()> {
        let Some(directory) = self.directory.clone() else { return Ok(()) };
        blocking(|| fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)).await
    }

    /// Deletes a file, if it exists.
    pub async fn delete(&self, name: &str) -> Result<()> {
        let delete = async { ignore_missing(self.store.delete(&self.path(name)).await) };
        guarded(TRANSFER_TIMEOUT, delete).await
    }

    /// Deletes everything below `name`, including files whose writer crashed.
    pub async fn delete_directory(&self, name: &str) -> Result<()> {
        guarded(DELETE_TIMEOUT, async {
            // In a directory, the library leaves unfinished files out of its listings.
            if let Some(path) = self.directory.as_ref().map(|directory| directory.join(name)) {
                return match blocking(|| fs::remove_dir_all(path)).await {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                    result => Ok(result?),
                };
            }
            let files = self.store.list(Some(&self.path(name))).map_ok(|file| file.location);
            let mut deletions = self.store.delete_stream(files.boxed());
            while let Some(result) = deletions.next().await {
                ignore_missing(result.map(drop))?;
            }
            Ok(())
        })
        .await
    }
}

/// Accepts that another process has already deleted a file.
fn ignore_missing(result: object_store::Result<()>) -> Result<()> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(()),
        result => Ok(result?),
    }
}

async fn blocking(work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
    tokio::task::spawn_blocking(work).await?
}

/// Limits the duration of `operation`, and turns a panic into an error. The library can panic on a
/// credential that is not valid in an HTTP header.
async fn guarded<T>(limit: Duration, operation: impl Future<Output = Result<T>>) -> Result<T> {
    match tokio::time::timeout(limit, AssertUnwindSafe(operation).catch_unwind()).await {
        Ok(Ok(result)) => result,
        Ok(Err(_)) => Err(Error::Failed(
            "a request could not be built; check the credentials for line breaks".into(),
        )),
        Err(_) => Err(Error::Failed(format!("it did not finish within {} s", limit.as_secs()))),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[tokio::test]
    async fn a_directory_is_private_and_its_unfinished_files_can_be_deleted() {
        let parent = tempfile::tempdir().unwrap();
        let root = parent.path().join("new directory");
        let location = format!("file://{}", root.display()).parse().unwrap();
        let bucket = Bucket::open(&location).unwrap();
        assert_eq!(bucket.list().await.unwrap(), Listing::default());

        bucket.put("a/b", "abc".into()).await.unwrap();
        assert_eq!(root.metadata().unwrap().permissions().mode() & 0o777, 0o700);
        assert_eq!(bucket.get("a/b", 3).await.unwrap(), "abc");
        assert!(matches!(bucket.get("a/b", 2).await, Err(Error::TooLarge(_))));
        assert!(matches!(bucket.get("a/c", 3).await, Err(Error::NotFound(_))));

        // The library writes to such a name first, and then renames the file.
        fs::write(root.join("a/c#1"), "unfinished").unwrap();
        assert_eq!(bucket.list().await.unwrap().directories, ["a"]);
        for _ in 0..2 {
            bucket.delete_directory("a").await.unwrap();
            assert_eq!(fs::read_dir(&root).unwrap().count(), 0);
        }
    }

    #[tokio::test]
    async fn an_upload_to_an_existing_directory_is_private() {
        let root = tempfile::tempdir().unwrap();
        let local = root.path().join("local");
        fs::write(&local, "abc").unwrap();
        let location = format!("file://{}", root.path().display()).parse().unwrap();
        let bucket = Bucket::open(&location).unwrap();
        bucket.upload("copy", &local).await.unwrap();
        assert_eq!(bucket.get("copy", 3).await.unwrap(), "abc");
        let mode = root.path().join("copy").metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);
    }
}
