//! Receives and decompresses a request body, within the limits on its size and on memory.

use std::{io::Read, sync::Arc};

use axum::http::{
    HeaderMap,
    header::{CONTENT_ENCODING, EXPECT},
};
use scrollgate_protocol::limits::BODY_BYTES;
use scrollgate_web::{BodyReader, Code, Problem};
use tokio::task::spawn_blocking;

use super::memory::{MemoryPermit, MemoryPools};

/// A request body that has not been received completely. Dropping it discards the rest.
pub struct Upload {
    /// `None` once the body has been read to its end.
    unread: Option<BodyReader>,
    /// The client sent an `Expect` header, and is waiting for `100 Continue` before it sends the body.
    /// The first read sends that response.
    awaiting_continue: bool,
}

/// A complete, decompressed body, with the permit for its memory.
pub struct ReceivedBody {
    pub text: Vec<u8>,
    _permit: MemoryPermit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ContentEncoding {
    Identity,
    Gzip,
    Zstd,
}

fn too_large() -> Problem {
    Code::TooLarge.because(
        "the body is over the limit of 32 MiB; split it into several requests, as `scrollgate push` does",
    )
}

impl Upload {
    pub fn new(headers: &HeaderMap, body: BodyReader) -> Self {
        Self { unread: Some(body), awaiting_continue: headers.contains_key(EXPECT) }
    }

    /// Reads the whole body, reserving memory as it arrives, and decompresses it.
    pub async fn receive(
        mut self,
        headers: &HeaderMap,
        pools: &MemoryPools,
    ) -> Result<ReceivedBody, Problem> {
        let encoding = ContentEncoding::from_headers(headers)?;
        let mut text = Vec::new();
        let mut permit = MemoryPermit::default();
        // Before the first read, `min_remaining` is positive only if there is a `Content-Length`.
        let has_length = self.unread.as_ref().is_some_and(|unread| unread.min_remaining() > 0);
        let is_size_exact = has_length && encoding == ContentEncoding::Identity;
        while let Some(unread) = &mut self.unread {
            let min_size = unread.min_remaining().saturating_add(text.len() as u64);
            if min_size > BODY_BYTES as u64 {
                return Err(too_large());
            }
            let min_size = min_size as usize;
            let bytes = if is_size_exact { min_size } else { pools.size_class(min_size) };
            pools.reserve(&mut permit, bytes).await?;
            text.reserve(unread.min_remaining() as usize);
            self.awaiting_continue = false;
            match unread.next().await? {
                Some(chunk) => text.extend_from_slice(&chunk),
                None => self.unread = None,
            }
        }
        match encoding {
            ContentEncoding::Identity => Ok(ReceivedBody { text, _permit: permit }),
            _ => encoding.decompress(text.into(), permit, pools).await,
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(unread) = self.unread.take().filter(|_| !self.awaiting_continue) {
            unread.discard();
        }
    }
}

impl ContentEncoding {
    fn from_headers(headers: &HeaderMap) -> Result<Self, Problem> {
        let name = headers.get(CONTENT_ENCODING).map(|name| name.as_bytes().to_ascii_lowercase());
        match name.as_deref() {
            None | Some(b"identity") => Ok(Self::Identity),
            Some(b"gzip" | b"x-gzip") => Ok(Self::Gzip),
            Some(b"zstd") => Ok(Self::Zstd),
            Some(_) => {
                Err(Code::InvalidRequest
                    .because("Content-Encoding must be gzip or zstd, or omitted"))
            }
        }
    }

    /// Decompresses `body` on the blocking pool.
    ///
    /// The decompressed size is unknown, so this tries the smallest possible size class first, and
    /// starts again in the next class if the output does not fit. A small body therefore never waits
    /// behind large ones.
    async fn decompress(
        self,
        body: Arc<[u8]>,
        mut permit: MemoryPermit,
        pools: &MemoryPools,
    ) -> Result<ReceivedBody, Problem> {
        let mut min_size = body.len();
        while min_size <= BODY_BYTES {
            let limit = pools.size_class(min_size);
            let body = Arc::clone(&body);
            pools.reserve(&mut permit, limit).await?;
            // The permit moves into the closure, so that the memory stays reserved if the request is
            // cancelled meanwhile. Decoding one byte more than the limit shows whether the output fits.
            let decode = move || Ok::<_, Problem>((self.decode(&body, limit + 1)?, permit));
            let text;
            (text, permit) = spawn_blocking(decode).await.map_err(Problem::retry_later)??;
            if text.len() <= limit {
                return Ok(ReceivedBody { text, _permit: permit });
            }
            min_size = text.len();
        }
        Err(too_large())
    }

    /// Returns up to the first `max_bytes` of the decoded body.
    fn decode(self, bytes: &[u8], max_bytes: usize) -> Result<Vec<u8>, Problem> {
        let invalid = |error| {
            Code::InvalidRequest
                .because(format_args!("the body is not valid for its Content-Encoding: {error}"))
        };
        let decoder: Box<dyn Read> = match self {
            Self::Identity => Box::new(bytes),
            Self::Gzip => Box::new(flate2::read::MultiGzDecoder::new(bytes)),
            Self::Zstd => Box::new(zstd::Decoder::new(bytes).map_err(invalid)?),
        };
        let mut text = Vec::new();
        decoder.take(max_bytes as u64).read_to_end(&mut text).map_err(invalid)?;
        Ok(text)
    }
}
