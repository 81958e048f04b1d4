//! Compresses a response before any of it is sent.
//!
//! An encoder takes up to 1.5 MiB, and [`CompressionLayer`] on its own would keep one for as long as
//! the client takes to read. Here, each async worker has at most one encoder at a time.

use std::sync::Arc;

use axum::{
    body::{Body, HttpBody, to_bytes},
    http::header::CONTENT_ENCODING,
    response::Response,
};
use scrollgate_protocol::limits::PAGE_BYTES;
use scrollgate_runtime::TenantPermit;
use scrollgate_web::Problem;
use tower_http::{
    CompressionLevel,
    compression::{CompressionBody, CompressionLayer, Predicate},
};

use super::chunks::with_guard;

/// A larger response is sent uncompressed, because compressing it would hold up an async worker and
/// need a second buffer of that size. Every page is smaller.
const MAX_COMPRESSED_BYTES: u64 = 2 * PAGE_BYTES as u64;

/// A smaller response, such as that of an empty poll, would not shrink. Creating its encoder would cost
/// more than the rest of the request.
const MIN_COMPRESSED_BYTES: u64 = 200;

/// A response extension that shares the body's permit with [`finish`].
#[derive(Clone)]
pub(super) struct BodyPermit(pub Arc<TenantPermit>);

/// Selects the responses whose whole body is in memory, and is neither too small nor too large. That
/// excludes streams, whose lines an encoder would delay.
#[derive(Clone)]
pub struct IsBuffered;

impl Predicate for IsBuffered {
    fn should_compress<B: HttpBody>(&self, response: &Response<B>) -> bool {
        let size = response.body().size_hint().exact();
        size.is_some_and(|bytes| (MIN_COMPRESSED_BYTES..=MAX_COMPRESSED_BYTES).contains(&bytes))
    }
}

/// Returns the layer that chooses the encoding. Its responses must pass through [`finish`].
pub fn layer() -> CompressionLayer<IsBuffered> {
    CompressionLayer::new().quality(CompressionLevel::Fastest).compress_when(IsBuffered)
}

/// Runs a response's encoder to its end, and moves the body's permit to the compressed bytes.
pub async fn finish(response: Response<CompressionBody<Body>>) -> Result<Response, Problem> {
    let mut response = response.map(Body::new);
    let permit = response.extensions_mut().remove::<BodyPermit>();
    if !response.headers().contains_key(CONTENT_ENCODING) {
        return Ok(response);
    }
    let (parts, body) = response.into_parts();
    let compressed = Box::pin(to_bytes(body, usize::MAX)).await.map_err(Problem::retry_later)?;
    // The original body has been dropped, so the extension holds the only reference to the permit.
    let mut permit = permit.and_then(|BodyPermit(permit)| Arc::into_inner(permit));
    if let Some(permit) = &mut permit {
        permit.resize(compressed.len());
    }
    Ok(Response::from_parts(parts, with_guard(compressed, permit).into()))
}
