//! Receiving a body within its limits.

use std::{io::Read, time::Duration};

use axum::http::{
    HeaderMap,
    header::{CONTENT_ENCODING, EXPECT},
};
use scrollgate_protocol::limits::BODY_BYTES;
use scrollgate_web::{Chunks, Code, Problem};
use tokio::time::timeout;

use super::memory::{Pools, Turn};

const DISCARD_FOR: Duration = Duration::from_secs(5);

pub struct Upload {
    /// What has not been read.
    rest: Option<Chunks>,
    /// The client waits for leave to send, which reading would give.
    held_back: bool,
}

/// A whole body, decompressed.
pub struct Received {
    pub text: Vec<u8>,
    _turn: Turn,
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
        pools: &Pools,
    ) -> Result<Received, Problem> {
        let encoding = Encoding::of(headers)?;
        let (mut text, mut turn, mut room) = (Vec::new(), None, 0);
        let mut make_room = async |bytes: usize| {
            if bytes > room {
                room = pools.class_of(bytes).unwrap_or(BODY_BYTES);
                turn = pools.take(room).await?;
            }
            Ok::<_, Problem>(())
        };
        while let Some(rest) = &mut self.rest {
            let known = rest.announced().saturating_add(text.len() as u64);
            if known > BODY_BYTES as u64 {
                return Err(too_large());
            }
            make_room(known as usize).await?;
            text.reserve(rest.announced() as usize);
            self.held_back = false;
            match rest.next().await? {
                Some(chunk) => text.extend_from_slice(&chunk),
                None => self.rest = None,
            }
        }
        if encoding == Encoding::Identity {
            return Ok(Received { text, _turn: turn });
        }
        make_room(BODY_BYTES).await?;
        let decode = move || Ok(Received { text: encoding.decode(&text)?, _turn: turn });
        tokio::task::spawn_blocking(decode).await.map_err(Problem::retry_later)?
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

    fn decode(self, bytes: &[u8]) -> Result<Vec<u8>, Problem> {
        let broken = |error| {
            Code::InvalidRequest
                .because(format_args!("the body does not fit its Content-Encoding: {error}"))
        };
        let decoder: Box<dyn Read> = match self {
            Self::Identity => Box::new(bytes),
            Self::Gzip => Box::new(flate2::read::MultiGzDecoder::new(bytes)),
            Self::Zstd => Box::new(zstd::Decoder::new(bytes).map_err(broken)?),
        };
        let mut text = Vec::new();
        decoder.take(BODY_BYTES as u64 + 1).read_to_end(&mut text).map_err(broken)?;
        if text.len() > BODY_BYTES { Err(too_large()) } else { Ok(text) }
    }
}
