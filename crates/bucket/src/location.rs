//! The URL of a place in an object store.

use std::{fmt, path::PathBuf, str::FromStr};

use object_store::path::Path;
use url::Url;

const EXPECTED: &str =
    "expected s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///DIRECTORY";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Provider {
    S3,
    Google,
    Azure,
    Directory(PathBuf),
}

/// A valid URL. It contains no credentials, so it may be logged.
#[derive(Debug, Clone)]
pub struct Location {
    url: Url,
    pub(crate) provider: Provider,
    /// The path within the bucket, or from the root of the file system.
    pub(crate) prefix: Path,
}

impl FromStr for Location {
    /// The error does not repeat the text, which may contain a secret.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = Url::parse(text).or(Err(EXPECTED))?;
        let has_user = !url.username().is_empty() || url.password().is_some();
        if has_user || url.query().is_some() || url.fragment().is_some() {
            return Err("the URL must not have a user, a password, a query or a fragment; \
                        set credentials and options in environment variables");
        }
        let provider = match (url.scheme(), url.has_host() && url.port().is_none()) {
            ("s3", true) => Provider::S3,
            ("gs", true) => Provider::Google,
            ("az", true) => Provider::Azure,
            ("file", false) => Provider::Directory(url.to_file_path().or(Err(EXPECTED))?),
            _ => return Err(EXPECTED),
        };
        let prefix = Path::from_url_path(url.path()).or(Err(EXPECTED))?;
        Ok(Self { url, provider, prefix })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.url.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_four_schemes_are_accepted_and_none_with_credentials() {
        for (url, provider, prefix) in [
            ("s3://bucket", Provider::S3, ""),
            ("gs://bucket/a/b/", Provider::Google, "a/b"),
            ("az://container/a", Provider::Azure, "a"),
            ("file:///var/a%20b", Provider::Directory("/var/a b".into()), "var/a b"),
        ] {
            let location: Location = url.parse().unwrap();
            assert_eq!((location.provider, location.prefix.as_ref()), (provider, prefix));
        }
        for url in [
            "/var/snapshots",
            "file://relative/path",
            "https://example.com/bucket",
            "s3:///path",
            "s3://host:9000/bucket",
            "s3://bucket/a//b",
            "s3://key:secret@bucket",
            "az://container?sig=secret",
        ] {
            assert!(url.parse::<Location>().is_err(), "{url}");
        }
    }
}
