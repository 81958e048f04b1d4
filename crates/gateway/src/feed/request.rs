//! What a request for a feed asks for.

use std::time::Duration;

use axum::http::{HeaderMap, header::ACCEPT};
use scrollgate_protocol::{Cursor, line::Framing};
use scrollgate_web::{Code, Prefer, Problem, page_size};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Parameters {
    /// Go on after this line. Without one the feed is read from its beginning; `now` is its end.
    pub cursor: Option<String>,
    /// The most changes in a page: 1,000 by default, capped at 10,000.
    #[param(minimum = 1)]
    pub limit: Option<u64>,
    /// For a browser's `EventSource` alone, in place of `Authorization`: a credential that expires.
    #[serde(skip_serializing)]
    pub access_token: Option<String>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes the headers")]
pub struct Headers {
    /// `wait=N` holds an empty page for up to N seconds, capped at 60. `stream` keeps sending.
    #[param(rename = "Prefer")]
    prefer: Option<String>,
    /// With `Accept: text/event-stream`, it wins over `cursor`.
    #[param(rename = "Last-Event-ID")]
    last_event_id: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Start {
    Beginning,
    After(Cursor),
    Now,
}

#[derive(Clone, Copy)]
pub enum Mode {
    Page,
    LongPoll(Duration),
    Stream,
}

pub struct Request {
    pub start: Start,
    pub mode: Mode,
    pub framing: Framing,
    pub page_size: usize,
    /// As it was given, for the next page's link.
    pub limit: Option<u64>,
}

impl Request {
    pub fn new(
        Parameters { cursor, limit, access_token }: Parameters,
        headers: &HeaderMap,
    ) -> Result<Self, Problem> {
        if access_token.is_some() {
            return Err(Code::InvalidRequest.because("access_token cannot go with `Authorization`"));
        }
        let (prefer, events) = (Prefer::of(headers), accepts_events(headers));
        let last_event = headers.get("last-event-id").filter(|id| events && !id.is_empty());
        let last_event = last_event.map(|id| String::from_utf8_lossy(id.as_bytes()));
        Ok(Self {
            start: match last_event.as_deref().or(cursor.as_deref()) {
                None | Some("") => Start::Beginning,
                Some("now") => Start::Now,
                Some(cursor) => Start::After(cursor.parse()?),
            },
            mode: if events || prefer.stream {
                Mode::Stream
            } else {
                prefer.wait.map_or(Mode::Page, Mode::LongPoll)
            },
            framing: if events { Framing::ServerSentEvents } else { Framing::Ndjson },
            page_size: page_size(limit)?,
            limit,
        })
    }
}

pub fn accepts_events(headers: &HeaderMap) -> bool {
    let values = headers.get_all(ACCEPT).into_iter().filter_map(|value| value.to_str().ok());
    let mut types = values.flat_map(|value| value.split([',', ';']));
    types.any(|name| name.trim().eq_ignore_ascii_case(Framing::ServerSentEvents.content_type()))
}
