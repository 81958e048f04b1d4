//! The data directory, which belongs to one process at a time.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rand::distr::{Alphanumeric, SampleString};
use scrollgate_web::Tokens;
use tempfile::NamedTempFile;

use crate::config::{self, ADMIN_TOKEN, Config, INGEST_TOKEN, Role};

pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

pub fn embedded_log_in(data_dir: &Path) -> PathBuf {
    data_dir.join("log")
}

pub fn new_token() -> String {
    Alphanumeric.sample_string(&mut rand::rng(), 40)
}

impl DataDir {
    pub fn claim(path: &Path) -> Result<Self> {
        let cannot = || format!("cannot use {} as the data directory", path.display());
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(cannot)?;
        let lock = File::create(path.join("lock")).with_context(cannot)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: std::path::absolute(path)?, _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!(
                "another scrollgate is using the data directory {}; stop it, or choose another with --data-dir",
                path.display()
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(cannot),
        }
    }

    pub fn embedded_log(&self) -> PathBuf {
        embedded_log_in(&self.path)
    }

    fn cache(&self, name: &str) -> PathBuf {
        self.path.join(name).with_extension("cache")
    }

    /// Nothing is left of an earlier one.
    pub fn new_cache(&self, name: &str) -> Result<PathBuf> {
        let path = self.cache(name);
        path.exists().then(|| fs::remove_dir_all(&path)).transpose()?;
        Ok(path)
    }

    /// It is discarded first if it is corrupt. Finding that out can crash, so another process does.
    pub async fn kept_cache(&self, name: &str) -> Result<PathBuf> {
        let path = self.cache(name);
        if path.exists() {
            let mut check = tokio::process::Command::new(std::env::current_exe()?);
            if !check
                .arg("check-cache")
                .arg(&path)
                .kill_on_drop(true)
                .output()
                .await?
                .status
                .success()
            {
                tracing::warn!("{} is corrupt; discarding it, to rebuild it", path.display());
                fs::remove_dir_all(&path)?;
            }
        }
        Ok(path)
    }

    /// The configured tokens. If there are none, those kept here, which the first start makes.
    pub fn tokens(&self, config: &Config) -> Result<Tokens> {
        if !config.admin_tokens.is_empty() || !config.ingest_tokens.is_empty() {
            if config.has(Role::Gateway) && config.admin_tokens.is_empty() {
                tracing::warn!("{ADMIN_TOKEN} is not set, so the admin routes refuse everyone");
            }
            return Ok(Tokens::new(&config.admin_tokens, &config.ingest_tokens));
        }
        let path = self.path.join("tokens.env");
        let tokens = self.kept_tokens(&path).with_context(|| path.display().to_string())?;
        tracing::info!("no tokens are set, so those in {} are used", path.display());
        Ok(tokens)
    }

    fn kept_tokens(&self, path: &Path) -> Result<Tokens> {
        if !path.exists() {
            // Readable by its owner alone, and whole or not there.
            let mut file = NamedTempFile::new_in(&self.path)?;
            for variable in [ADMIN_TOKEN, INGEST_TOKEN] {
                writeln!(file, "export {variable}={}", new_token())?;
            }
            file.as_file().sync_all()?;
            file.persist(path)?;
        }
        let text = fs::read_to_string(path)?;
        let [admin, ingest] = [ADMIN_TOKEN, INGEST_TOKEN].map(|variable| {
            let start = format!("export {variable}=");
            let list = text.lines().find_map(|line| line.strip_prefix(&start));
            config::split_tokens(list.with_context(|| format!("no line starts with `{start}`"))?)
        });
        Ok(Tokens::new(&admin?, &ingest?))
    }
}
