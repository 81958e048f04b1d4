//! Receiving a body within its limits.

use std::{io::Read, sync::Arc, time::Duration};

use axum::http::{
    HeaderMap,
    header::{CONTENT_ENCODING, EXPECT},
};
use scrollgate_protocol::limits::{BODY_BYTES, MIB};
use scrollgate_web::{Chunks, Code, Problem};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

/// How many bodies over [`SMALL_BYTES`] are in memory at once. Others wait their turn.
pub const LARGE_BODIES: usize = 4;
const SMALL_BYTES: usize = MIB;
const DISCARD_FOR: Duration = Duration::from_secs(5);

pub struct Upload {
    /// What has not been read.
    rest: Option<Chunks>,
    /// The client waits for leave to send, which reading would give.
    held_back: bool,
}

/// A whole body, as it was sent.
pub struct Received {
    bytes: Vec<u8>,
    encoding: Encoding,
    turn: Option<OwnedSemaphorePermit>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Encoding {
    Identity,
    Gzip,
    Zstd,
}

fn too_large() -> Problem {
    Code::TooLarge.because(
        "the body is over the limit of 32 MiB; send it in parts, as `scrollgate push` does",
    )
}

impl Upload {
    pub fn new(headers: &HeaderMap, body: Chunks) -> Self {
        Self { rest: Some(body), held_back: headers.contains_key(EXPECT) }
    }

    pub async fn receive(
        mut self,
        headers: &HeaderMap,
        large: &Arc<Semaphore>,
    ) -> Result<Received, Problem> {
        let mut received =
            Received { bytes: Vec::new(), encoding: Encoding::of(headers)?, turn: None };
        while let Some(rest) = &mut self.rest {
            if received.bytes.len() as u64 + rest.announced() > BODY_BYTES as u64 {
                return Err(too_large());
            }
            self.held_back = false;
            match rest.next().await? {
                Some(chunk) => received.bytes.extend_from_slice(&chunk),
                None => self.rest = None,
            }
            let may_be_large = received.bytes.len() > SMALL_BYTES
                || (self.rest.is_none() && received.encoding != Encoding::Identity);
            if may_be_large && received.turn.is_none() {
                received.turn = Arc::clone(large).acquire_owned().await.ok();
            }
        }
        Ok(received)
    }
}

/// A client that is still sending when the connection closes sees a reset, and not the refusal.
impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut rest) = self.rest.take().filter(|_| !self.held_back) {
            tokio::spawn(timeout(DISCARD_FOR, async move {
                while let Ok(Some(_)) = rest.next().await {}
            }));
        }
    }
}

impl Encoding {
    fn of(headers: &HeaderMap) -> Result<Self, Problem> {
        let name = headers.get(CONTENT_ENCODING).map(|name| name.as_bytes().to_ascii_lowercase());
        match name.as_deref() {
            None | Some(b"identity") => Ok(Self::Identity),
            Some(b"gzip" | b"x-gzip") => Ok(Self::Gzip),
            Some(b"zstd") => Ok(Self::Zstd),
            Some(_) => {
                Err(Code::InvalidRequest
                    .because("Content-Encoding must be gzip or zstd, or left out"))
            }
        }
    }
}

impl Received {
    /// Whether reading it takes so little time that handing it to another thread would cost more.
    pub fn is_tiny(&self) -> bool {
        self.encoding == Encoding::Identity && self.bytes.len() <= MIB / 64
    }

    /// The text, and the turn to keep for as long as its changes are in memory.
    pub fn decode(self) -> Result<(Vec<u8>, Option<OwnedSemaphorePermit>), Problem> {
        let broken = |error| {
            Code::InvalidRequest
                .because(format_args!("the body does not fit its Content-Encoding: {error}"))
        };
        let decoder: Box<dyn Read> = match self.encoding {
            Encoding::Identity => return Ok((self.bytes, self.turn)),
            Encoding::Gzip => Box::new(flate2::read::MultiGzDecoder::new(&self.bytes[..])),
            Encoding::Zstd => Box::new(zstd::Decoder::new(&self.bytes[..]).map_err(broken)?),
        };
        let mut text = Vec::new();
        decoder.take(BODY_BYTES as u64 + 1).read_to_end(&mut text).map_err(broken)?;
        if text.len() > BODY_BYTES {
            return Err(too_large());
        }
        let turn = self.turn.filter(|_| text.len() > SMALL_BYTES);
        Ok((text, turn))
    }
}
