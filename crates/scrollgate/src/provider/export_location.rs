//! Where an export file is kept: on the local disk, or in an object store.

use std::{
    fmt,
    fs::File,
    io::{Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use percent_encoding::percent_decode_str;
use scrollgate_bucket::{Bucket, Location};
use scrollgate_protocol::limits::MIB;
use tempfile::NamedTempFile;

use super::progress::byte_progress_bar;

const DOWNLOAD_PART_BYTES: usize = 16 * MIB;

/// Its text form contains no credentials.
pub enum ExportLocation {
    Local(PathBuf),
    Remote { directory: Location, bucket: Bucket, name: String },
}

impl ExportLocation {
    /// Interprets a command's argument. A URL that ends with a slash gets `default_name`.
    pub fn parse(argument: &Path, default_name: Option<String>) -> Result<Self> {
        let Some(url) = argument.to_str().filter(|text| text.contains("://")) else {
            return Ok(Self::Local(argument.into()));
        };
        // Validate the whole URL first, so that no secret can end up in the name.
        url.parse::<Location>().map_err(|reason| anyhow!(reason))?;
        let (directory, name) = url.rsplit_once('/').context("the URL has no path")?;
        ensure!(!directory.ends_with(":/"), "the URL must have a path after the bucket's name");
        let name = percent_decode_str(name).decode_utf8()?;
        let name = if name.is_empty() { default_name } else { Some(name.into()) };
        let name = name.context("the URL must end with the name of a file")?;
        let directory: Location =
            format!("{directory}/").parse::<Location>().map_err(|reason| anyhow!(reason))?;
        Ok(Self::Remote { bucket: Bucket::open(&directory)?, directory, name })
    }

    /// Creates the temporary file to pass to [`Self::save`]. Only its owner can read it.
    pub fn create_temporary(&self) -> Result<NamedTempFile> {
        Ok(match self {
            Self::Local(path) => {
                NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?
            }
            Self::Remote { .. } => NamedTempFile::new()?,
        })
    }

    /// Makes the file appear here, whole or not at all.
    pub async fn save(&self, file: NamedTempFile) -> Result<()> {
        match self {
            Self::Local(path) => {
                file.as_file().sync_all()?;
                file.persist(path)?;
            }
            Self::Remote { bucket, name, .. } => bucket.upload(name, file.path()).await?,
        }
        Ok(())
    }

    /// Returns a local path of the file. That of a download is valid until the second value is dropped.
    pub async fn fetch(&self) -> Result<(PathBuf, Option<NamedTempFile>)> {
        let (bucket, name) = match self {
            Self::Local(path) => return Ok((path.clone(), None)),
            Self::Remote { bucket, name, .. } => (bucket, name),
        };
        let size = bucket.size(name).await?;
        let mut file = NamedTempFile::new()?;
        let progress = byte_progress_bar(Some(size));
        for start in (0..size).step_by(DOWNLOAD_PART_BYTES) {
            let end = size.min(start + DOWNLOAD_PART_BYTES as u64);
            file.write_all(&bucket.get_range(name, start..end).await?)?;
            progress.set_position(end);
        }
        Ok((file.path().into(), Some(file)))
    }

    /// Returns the last `bytes` of the file, or all of a shorter one.
    pub async fn read_end(&self, bytes: u64) -> Result<Vec<u8>> {
        let mut end = Vec::new();
        match self {
            Self::Local(path) => {
                let mut file = File::open(path)?;
                file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(bytes)))?;
                file.take(bytes).read_to_end(&mut end)?;
            }
            Self::Remote { bucket, name, .. } => {
                let size = bucket.size(name).await?;
                if size > 0 {
                    end = bucket.get_range(name, size.saturating_sub(bytes)..size).await?.into();
                }
            }
        }
        Ok(end)
    }
}

impl fmt::Display for ExportLocation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Local(path) => write!(formatter, "{}", path.display()),
            Self::Remote { directory, name, .. } => write!(formatter, "{directory}{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_name_in_a_url_is_decoded() {
        let directory = tempfile::tempdir().unwrap();
        let url = format!("file://{}/last%20night", directory.path().display());
        let location = ExportLocation::parse(url.as_ref(), None).unwrap();
        location.save(location.create_temporary().unwrap()).await.unwrap();
        assert!(directory.path().join("last night").exists());
    }
}
