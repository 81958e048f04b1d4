//! The [`Lines`] stream, which reads a feed across as many requests and retries as it takes.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{Stream, StreamExt, stream};

use crate::{Error, Feed, Line, backoff::Backoff, response::Response};

/// How a feed is requested, and when reading ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Request one page after another, and end after the first checkpoint.
    Pages,
    /// Request a response that stays open, and continue until an error is not retried.
    Stream,
}

/// Where a request starts reading.
pub enum Position {
    /// After this cursor.
    After(String),
    /// At the first change at or after this time.
    Since(String),
}

/// A stream of a feed's lines, in order. The stream ends after it has yielded an error.
pub struct Lines(stream::Peekable<stream::BoxStream<'static, Result<Line, Error>>>);

impl Lines {
    pub(crate) fn new(feed: &Feed, position: Position, mode: Mode) -> Self {
        let reader = Reader { feed: feed.clone(), mode, position, response: None };
        let lines = stream::unfold(Some(reader), async |reader| {
            let mut reader = reader?;
            let line = reader.next().await;
            let has_more = line
                .as_ref()
                .is_ok_and(|line| reader.mode == Mode::Stream || !line.is_checkpoint());
            Some((line, has_more.then_some(reader)))
        });
        Self(lines.boxed().peekable())
    }

    /// Returns the next line, or `None` after the stream has ended.
    ///
    /// This method is cancel safe: if the future is dropped before it completes, no line is lost.
    pub async fn next(&mut self) -> Option<Result<Line, Error>> {
        self.0.next().await
    }

    /// Waits until the next line or error has arrived, without consuming it. Use this to send the
    /// requests of several streams at once. It is cancel safe too.
    pub async fn prefetch(&mut self) {
        Pin::new(&mut self.0).peek().await;
    }
}

impl Stream for Lines {
    type Item = Result<Line, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

/// The state behind [`Lines`].
struct Reader {
    feed: Feed,
    mode: Mode,
    /// Where the next request starts. It moves past each line that is returned.
    position: Position,
    /// The response that is being read, or `None` if a new request is needed.
    response: Option<Response>,
}

impl Reader {
    /// Returns the next line, and retries after temporary failures.
    async fn next(&mut self) -> Result<Line, Error> {
        let mut backoff = Backoff::new(self.feed.retry_for);
        loop {
            match self.try_next().await {
                Ok(line) => {
                    self.position = Position::After(line.cursor.clone());
                    return Ok(line);
                }
                Err(error) => backoff.wait(error).await?,
            }
        }
    }

    /// Makes one attempt to read the next line, and sends a new request if necessary.
    async fn try_next(&mut self) -> Result<Line, Error> {
        let unexpected_end =
            || Error::Unreachable("the server ended its response unexpectedly".into());
        // The response is put back only if it yields a line, so a retry uses a new request.
        if let Some(mut response) = self.response.take() {
            match response.next_line().await? {
                Some(text) => {
                    self.response = Some(response);
                    return Line::parse(text);
                }
                None if self.mode == Mode::Stream => return Err(unexpected_end()),
                // The page is finished, so request the next one.
                None => {}
            }
        }
        let start = match &self.position {
            Position::After(cursor) => ("cursor", cursor),
            Position::Since(time) => ("since", time),
        };
        let request = self.feed.http.get(self.feed.url.clone()).query(&[start]);
        let request = match self.mode {
            Mode::Stream => request.header("prefer", "stream"),
            Mode::Pages => request,
        };
        let mut response = Response::fetch(&self.feed, request).await?;
        let first = response.next_line().await?.ok_or_else(unexpected_end)?;
        self.response = Some(response);
        Line::parse(first)
    }
}
