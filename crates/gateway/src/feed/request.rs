//! Parses the query parameters and headers of a request for a feed.

use std::time::Duration;

use axum::http::{HeaderMap, header::ACCEPT};
use scrollgate_protocol::{Cursor, Timestamp, line::Framing};
use scrollgate_web::{Code, Prefer, Problem, page_size};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// The query parameters of `GET /feed/{collection}`.
#[derive(Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct FeedParameters {
    /// Continue after the line that had this cursor. Without a cursor, the feed is read from its
    /// beginning. The value `now` starts at the end of the feed.
    pub cursor: Option<String>,
    /// Start at the first retained change whose `time` is at or after this RFC 3339 time, or at the
    /// end of the feed if there is none. It cannot be combined with `cursor`.
    #[param(format = DateTime)]
    pub since: Option<String>,
    /// The maximum number of changes in a page. The default is 1,000, and a value above 10,000 is
    /// treated as 10,000.
    #[param(minimum = 1)]
    pub limit: Option<u64>,
    /// With `json`, a page or a long poll is returned as one JSON document with the fields
    /// `changes`, `cursor`, `has_more` and `checkpoint`. Streams do not support this. A generated
    /// client sends `json` by default, because it parses only one content type. A request without
    /// the parameter gets NDJSON.
    #[param(inline)]
    pub format: Option<PageFormat>,
    /// Only for `_all`: a comma-separated list of the collections to read. The default is every
    /// collection that the credential may read.
    pub collections: Option<String>,
    /// A credential for a browser's `EventSource`, which cannot send an `Authorization` header. The
    /// request must have `Accept: text/event-stream`, and the credential must have an expiry time.
    #[serde(skip_serializing)]
    pub access_token: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Format)]
pub enum PageFormat {
    Json,
}

/// The request headers of `GET /feed/{collection}`.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "the type exists only for the OpenAPI document")]
pub struct FeedHeaders {
    /// `wait=N` requests a long poll: if there are no new changes, the server waits up to N seconds
    /// (at most 60) for one. `stream` keeps the response open, and sends changes as they are
    /// committed.
    #[param(rename = "Prefer")]
    prefer: Option<String>,
    /// The cursor after which to continue a stream of server-sent events. It takes precedence over
    /// `cursor` and `since`, and is ignored without `Accept: text/event-stream`.
    #[param(rename = "Last-Event-ID")]
    last_event_id: Option<String>,
}

/// Where in the feed a read starts.
#[derive(Clone, Copy)]
pub enum ReadStart {
    Beginning,
    After(Cursor),
    /// At the current end of the feed.
    Now,
    /// At the first change whose time is at or after this one.
    Since(Timestamp),
}

/// How long the response stays open.
#[derive(Clone, Copy)]
pub enum ReadMode {
    /// Respond immediately with one page.
    Page,
    /// Respond with one page as soon as it has a change, or after this time.
    LongPoll(Duration),
    /// Keep sending changes until the connection ends.
    Stream,
}

/// A validated request for a feed.
pub struct FeedRequest {
    pub start: ReadStart,
    pub mode: ReadMode,
    pub framing: Framing,
    pub page_size: usize,
    /// The original parameters. Apart from `cursor` and `since`, they are repeated in the link to the next page.
    pub parameters: FeedParameters,
}

impl FeedRequest {
    /// Validates the request. A caller that has authenticated it with `access_token` must remove
    /// that parameter first.
    pub fn new(parameters: FeedParameters, headers: &HeaderMap) -> Result<Self, Problem> {
        let FeedParameters { cursor, since, limit, access_token, format, .. } = &parameters;
        if access_token.is_some() {
            return Err(Code::InvalidRequest
                .because("send either access_token or an `Authorization` header, not both"));
        }
        let prefer = Prefer::from_headers(headers);
        let wants_events = accepts_events(headers);
        let wants_stream = wants_events || prefer.stream;
        if format.is_some() && wants_stream {
            return Err(
                Code::InvalidRequest.because("format=json is for pages, and not for streams")
            );
        }
        if since.is_some() && cursor.as_ref().is_some_and(|cursor| !cursor.is_empty()) {
            return Err(Code::InvalidRequest.because(
                "`since` cannot be combined with `cursor`; send `since` only with the first request",
            ));
        }
        let since = since.as_deref().map(parse_since).transpose()?;
        // `EventSource` reconnects to its original URL, so the header is newer than the parameters.
        let last_event = headers.get("last-event-id").filter(|id| wants_events && !id.is_empty());
        let last_event = last_event.map(|id| String::from_utf8_lossy(id.as_bytes()));
        let start = match last_event.as_deref().or(cursor.as_deref()) {
            None | Some("") => since.map_or(ReadStart::Beginning, ReadStart::Since),
            Some("now") => ReadStart::Now,
            Some(cursor) => ReadStart::After(
                cursor.parse().map_err(|error| Code::InvalidCursor.because(error))?,
            ),
        };
        let mode = if wants_stream {
            ReadMode::Stream
        } else {
            prefer.wait.map_or(ReadMode::Page, ReadMode::LongPoll)
        };
        let framing = if wants_events { Framing::ServerSentEvents } else { Framing::Ndjson };
        Ok(Self { start, mode, framing, page_size: page_size(*limit)?, parameters })
    }
}

/// Parses `since`. The times of changes are whole milliseconds, so a finer time is rounded up.
fn parse_since(text: &str) -> Result<Timestamp, Problem> {
    // An offset's `+` that was not percent-encoded arrives as a space.
    let text = match text.rsplit_once(' ') {
        Some((local, offset)) if offset.len() == "00:00".len() => format!("{local}+{offset}"),
        _ => text.into(),
    };
    let Timestamp(millis) = text
        .parse()
        .map_err(|error| Code::InvalidRequest.because(format_args!("since: {error}")))?;
    let fraction = text.split_once('.').map_or("", |(_, fraction)| fraction);
    let mut finer_digits = fraction.bytes().take_while(u8::is_ascii_digit).skip(3);
    Ok(Timestamp(millis + u64::from(finer_digits.any(|digit| digit != b'0'))))
}

/// Returns whether the `Accept` header lists `text/event-stream`.
pub fn accepts_events(headers: &HeaderMap) -> bool {
    let values = headers.get_all(ACCEPT).into_iter().filter_map(|value| value.to_str().ok());
    let mut types = values.flat_map(|value| value.split([',', ';']));
    types.any(|name| name.trim().eq_ignore_ascii_case(Framing::ServerSentEvents.content_type()))
}
