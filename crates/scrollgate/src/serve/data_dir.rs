//! The data directory, which holds the embedded log, the caches and the generated tokens.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rand::distr::{Alphanumeric, SampleString};
use scrollgate_store::DiskFull;
use scrollgate_web::Tokens;
use tempfile::NamedTempFile;

use crate::config::{self, ADMIN_TOKEN, Config, INGEST_TOKEN, Role};

/// A data directory that this process has locked. Dropping it releases the lock.
pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

/// Returns the path of the embedded log in `data_dir`, without locking the directory.
pub fn embedded_log_in(data_dir: &Path) -> PathBuf {
    data_dir.join("log")
}

/// Generates a random bearer token.
pub fn new_token() -> String {
    Alphanumeric.sample_string(&mut rand::rng(), 40)
}

/// Replaces the error of a write in `directory` with [`DiskFull`] if that was its cause.
fn or_disk_full(error: impl Into<anyhow::Error>, directory: &Path) -> anyhow::Error {
    let error = error.into();
    DiskFull::from_error(directory, &*error).map_or(error, Into::into)
}

impl DataDir {
    /// Creates the directory if necessary, and locks it. Fails if another process holds the lock.
    pub fn lock(path: &Path) -> Result<Self> {
        let error_context = || format!("cannot use {} as the data directory", path.display());
        let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
        let lock = created.and_then(|()| File::create(path.join("lock")));
        let lock = lock.map_err(|error| or_disk_full(error, path)).with_context(error_context)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: std::path::absolute(path)?, _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!(
                "another scrollgate is using the data directory {}; stop it, or choose another with --data-dir",
                path.display()
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(error_context),
        }
    }

    pub fn embedded_log(&self) -> PathBuf {
        embedded_log_in(&self.path)
    }

    /// Returns the path of the file that holds a worker's id.
    pub fn worker_id_file(&self) -> PathBuf {
        self.path.join("worker-id")
    }

    fn cache_path(&self, name: &str) -> PathBuf {
        self.path.join(name).with_extension("cache")
    }

    /// Returns the path for the cache `name`, after deleting anything that an earlier run left
    /// there. If that fails, the cache's user decides whether it can work with the directory.
    pub fn empty_cache(&self, name: &str) -> Result<PathBuf> {
        let path = self.cache_path(name);
        if path.exists()
            && let Err(error) = fs::remove_dir_all(&path)
        {
            tracing::warn!("cannot delete {}: {error}", path.display());
        }
        Ok(path)
    }

    /// Returns the path for the cache `name`, which keeps its contents from an earlier run unless
    /// they are corrupt.
    ///
    /// Reading a corrupt cache can crash LMDB, so the check runs in a child process.
    pub async fn reusable_cache(&self, name: &str) -> Result<PathBuf> {
        let path = self.cache_path(name);
        if path.exists() {
            let mut check = tokio::process::Command::new(std::env::current_exe()?);
            check.arg("check-cache").arg(&path).kill_on_drop(true);
            if !check.output().await?.status.success() {
                // The check includes a write, so it also fails on a full disk.
                let cause = match DiskFull::probe(&path) {
                    Some(disk_full) => format!("could not be checked ({disk_full})"),
                    None => "is corrupt".into(),
                };
                tracing::warn!(
                    "{} {cause}; discarding it and rebuilding it from the log",
                    path.display()
                );
                fs::remove_dir_all(&path)?;
            }
        }
        Ok(path)
    }

    /// Returns the shared tokens and those of the named operators.
    pub fn load_tokens(&self, config: &Config) -> Result<Tokens> {
        let mut tokens = self.load_shared_tokens(config)?;
        config::add_operators(&mut tokens, &config.operators)?;
        Ok(tokens)
    }

    /// Returns the admin and ingest tokens from the environment. If neither variable has any, returns the
    /// tokens in `tokens.env`, which the first such start generates.
    fn load_shared_tokens(&self, config: &Config) -> Result<Tokens> {
        if !config.admin_tokens.is_empty() || !config.ingest_tokens.is_empty() {
            if config.has_role(Role::Gateway)
                && config.admin_tokens.is_empty()
                && config.operators.is_empty()
            {
                tracing::warn!(
                    "{ADMIN_TOKEN} is not set, so the admin routes refuse every request"
                );
            }
            return Ok(Tokens::new(&config.admin_tokens, &config.ingest_tokens));
        }
        let path = self.path.join("tokens.env");
        let tokens = self
            .read_or_generate_tokens(&path)
            .map_err(|error| or_disk_full(error, &self.path))
            .with_context(|| path.display().to_string())?;
        tracing::info!(
            "no tokens are set in the environment, so the tokens in {} are used",
            path.display()
        );
        Ok(tokens)
    }

    fn read_or_generate_tokens(&self, path: &Path) -> Result<Tokens> {
        if !path.exists() {
            // A temporary file is readable only by its owner. Renaming it into place means that a
            // crash cannot leave an incomplete file.
            let mut file = NamedTempFile::new_in(&self.path)?;
            for variable in [ADMIN_TOKEN, INGEST_TOKEN] {
                writeln!(file, "export {variable}={}", new_token())?;
            }
            file.as_file().sync_all()?;
            file.persist(path)?;
        }
        let text = fs::read_to_string(path)?;
        let [admin, ingest] = [ADMIN_TOKEN, INGEST_TOKEN].map(|variable| {
            let prefix = format!("export {variable}=");
            let list = text.lines().find_map(|line| line.strip_prefix(&prefix));
            config::split_tokens(list.with_context(|| format!("no line starts with `{prefix}`"))?)
        });
        Ok(Tokens::new(&admin?, &ingest?))
    }
}
