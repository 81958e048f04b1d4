use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{Stream, StreamExt, stream};

use crate::{
    Error, Feed, Line,
    response::{Backoff, Response},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Pages,
    Stream,
}

/// A feed's lines, in order. Nothing follows an error.
pub struct Lines(Pin<Box<dyn Stream<Item = Result<Line, Error>> + Send>>);

impl Lines {
    pub(crate) fn new(feed: &Feed, cursor: &str, mode: Mode) -> Self {
        let reader = Reader { feed: feed.clone(), mode, cursor: cursor.into(), response: None };
        let lines = stream::unfold(Some(reader), async |reader| {
            let mut reader = reader?;
            let line = reader.next().await;
            let goes_on = line
                .as_ref()
                .is_ok_and(|line| reader.mode == Mode::Stream || !line.is_checkpoint());
            Some((line, goes_on.then_some(reader)))
        });
        Self(Box::pin(lines.fuse()))
    }

    /// The next line. Cancelling it loses none.
    pub async fn next(&mut self) -> Option<Result<Line, Error>> {
        self.0.next().await
    }
}

impl Stream for Lines {
    type Item = Result<Line, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

struct Reader {
    feed: Feed,
    mode: Mode,
    cursor: String,
    response: Option<Response>,
}

impl Reader {
    async fn next(&mut self) -> Result<Line, Error> {
        let mut backoff = Backoff::default();
        loop {
            match self.try_next().await {
                Ok(line) => {
                    self.cursor.clone_from(&line.cursor);
                    return Ok(line);
                }
                Err(error) => backoff.wait(&self.feed, error).await?,
            }
        }
    }

    async fn try_next(&mut self) -> Result<Line, Error> {
        let ended = || Error::Unreachable("the server ended its answer".into());
        if let Some(mut response) = self.response.take() {
            match response.line().await? {
                Some(text) => {
                    self.response = Some(response);
                    return Line::parse(text);
                }
                None if self.mode == Mode::Stream => return Err(ended()),
                None => {}
            }
        }
        let request = self.feed.http.get(self.feed.url.clone()).query(&[("cursor", &self.cursor)]);
        let request = match self.mode {
            Mode::Stream => request.header("prefer", "stream"),
            Mode::Pages => request,
        };
        let mut response = Response::to(&self.feed, request).await?;
        let first = response.line().await?.ok_or_else(ended)?;
        self.response = Some(response);
        Line::parse(first)
    }
}
