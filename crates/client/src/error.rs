use std::{fmt, time::Duration};

use serde::Deserialize;

/// Why reading ended. What may pass has been retried by then.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The cursor has expired (410). Read again from the beginning, into an empty copy.
    #[error("{0}")]
    Expired(Problem),
    /// The gateway has answered with any other error.
    #[error("{0}")]
    Refused(Problem),
    /// No answer came, or it broke off.
    #[error("the feed cannot be reached: {0}")]
    Unreachable(String),
    /// What came is not a feed.
    #[error("the answer is not a feed's: {0}; the URL must end in /feed/COLLECTION")]
    Malformed(String),
    /// The URL or the key cannot be used.
    #[error("{0}")]
    Invalid(&'static str),
}

/// An error in the gateway's words. One of a proxy's has only a status.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Problem {
    /// The HTTP status.
    pub status: u16,
    /// Stable, such as `invalid_cursor`.
    pub code: String,
    /// The cause, and the next step.
    pub detail: String,
    #[serde(skip)]
    pub(crate) retry_after: Duration,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code.as_str() {
            "" => write!(f, "the server answered with status {}", self.status),
            code => write!(f, "{} ({} {code})", self.detail, self.status),
        }
    }
}

impl Error {
    /// The least wait before trying again, if that can help.
    pub(crate) fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Unreachable(_) => Some(Duration::ZERO),
            Self::Refused(problem @ Problem { status: 408 | 429 | 500.., .. }) => {
                Some(problem.retry_after)
            }
            _ => None,
        }
    }

    pub(crate) fn broken(cause: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(cause), |cause| cause.source());
        Self::Unreachable(causes.last().unwrap_or(cause).to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}
