//! The OpenAPI schemas of a page in `format=json`. These types are only documentation: the page is
//! written by [`Page`](super::page::Page), from lines that are stored ready to send.
#![expect(dead_code, reason = "these types exist only to generate the schema")]

use serde::Serialize;
use utoipa::ToSchema;

/// One page of a feed or an account.
#[derive(ToSchema)]
pub struct FeedPage {
    changes: Vec<FeedChange>,
    /// The cursor for the next request.
    cursor: String,
    /// Whether the page ends before the end of the feed.
    has_more: bool,
    /// It is `null` while `has_more` is true.
    #[schema(required)]
    checkpoint: Option<FeedCheckpoint>,
}

/// An upsert or a delete of one object.
#[derive(ToSchema)]
struct FeedChange {
    /// The cursor with which to continue after this change.
    cursor: String,
    #[schema(inline)]
    operation: ChangeOperation,
    /// The object's collection. Only the account's changes have it.
    #[schema(nullable = false)]
    collection: Option<String>,
    object_id: String,
    /// The change's number in its collection's feed, counted from 1.
    sequence: u64,
    /// When the change was written to the log.
    #[schema(format = DateTime)]
    time: String,
    /// On an upsert, the object as the provider sent it.
    #[schema(value_type = Option<Object>, nullable = false)]
    object: Option<()>,
    /// The version that the provider sent with the change.
    #[schema(nullable = false)]
    version: Option<String>,
    /// The reason that the provider gave for the change.
    #[schema(value_type = Option<Object>, nullable = false)]
    meta: Option<()>,
    /// `backfill` or `repair`, if the change was written in that mode.
    #[schema(nullable = false)]
    origin: Option<String>,
    /// Present, and `true`, if this delete erases the object's history.
    #[schema(nullable = false)]
    erase: Option<bool>,
    /// Present, and `true`, if an earlier change erased the object's history.
    #[schema(nullable = false)]
    previously_erased: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ChangeOperation {
    Upsert,
    Delete,
}

/// What a correct copy holds at the end of the feed. A single feed's checkpoint has `count` and
/// `checksum`, and the account's has `feeds`.
#[derive(ToSchema)]
struct FeedCheckpoint {
    cursor: String,
    /// Always `checkpoint`.
    operation: String,
    /// The number of live objects.
    #[schema(nullable = false)]
    count: Option<u64>,
    /// The sum of the live objects' digests, as 32 hex digits.
    #[schema(nullable = false)]
    checksum: Option<String>,
    #[schema(nullable = false)]
    feeds: Option<Vec<CollectionCheckpoint>>,
}

/// The count and checksum of one of the account's collections.
#[derive(ToSchema)]
struct CollectionCheckpoint {
    collection: String,
    count: u64,
    checksum: String,
}
