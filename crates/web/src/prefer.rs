//! The `Prefer` header (RFC 7240). Preferences that are not understood are ignored, as it asks.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderName};
use scrollgate_protocol::limits;

pub const PREFERENCE_APPLIED: HeaderName = HeaderName::from_static("preference-applied");

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Prefer {
    pub stream: bool,
    pub respond_async: bool,
    pub wait: Option<Duration>,
}

impl Prefer {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut prefer = Self::default();
        let values = headers.get_all("prefer").into_iter().filter_map(|value| value.to_str().ok());
        for preference in values.flat_map(|value| value.split(',')) {
            let preference = preference.split(';').next().unwrap_or_default();
            let (name, value) = preference.split_once('=').unwrap_or((preference, ""));
            match name.trim().to_ascii_lowercase().as_str() {
                "stream" => prefer.stream = true,
                "respond-async" => prefer.respond_async = true,
                "wait" => {
                    let seconds = value.trim().trim_matches('"').parse().ok();
                    let wait = seconds.map(|s| Duration::from_secs(s).min(limits::LONG_POLL));
                    prefer.wait = prefer.wait.or(wait);
                }
                _ => {}
            }
        }
        prefer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn preferences_are_read_from_every_header_and_capped() {
        let mut headers = HeaderMap::new();
        headers.append("prefer", "return=minimal, Wait = \"999\"; x=y".parse().unwrap());
        headers.append("prefer", "STREAM,wait=1".parse().unwrap());
        let wait = Some(Duration::from_secs(60));
        assert_eq!(Prefer::of(&headers), Prefer { stream: true, respond_async: false, wait });
    }
}
