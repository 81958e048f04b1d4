use crate::format::NewerFormat;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("could not {action}: {cause}")]
    Unavailable { action: &'static str, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error("the topic {0} does not exist")]
    MissingTopic(String),
    #[error("the topic {0} is shorter than it was, so it has been recreated or truncated")]
    Shrunk(String),
    /// Says what is wrong, and the remedy.
    #[error("{0}")]
    Misconfigured(String),
    #[error("Kafka sent a record that fails its CRC; check the brokers' disks")]
    Corrupt,
    #[error(transparent)]
    NewerFormat(#[from] NewerFormat),
    #[error(transparent)]
    Store(#[from] scrollgate_store::Error),
}

/// What lies at the bottom of an error. An HTTP client's outer errors say less, and repeat the URL.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    format!("{:.200}", causes.last().unwrap_or(error).to_string())
}

impl Error {
    /// Whether trying again can help. Anything else needs an operator.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable { .. } | Self::MissingTopic(_) | Self::Shrunk(_))
    }

    pub fn unavailable(
        action: &'static str,
        cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Self::Unavailable { action, cause: cause.into() }
    }
}
