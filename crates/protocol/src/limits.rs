//! Every limit that a provider or a tenant can meet.

use std::time::Duration;

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

pub const TENANT_BYTES: usize = 128;
pub const COLLECTION_NAME_BYTES: usize = 63;
pub const OBJECT_ID_BYTES: usize = 512;

/// An object's size, without insignificant whitespace.
pub const OBJECT_BYTES: usize = MIB;
pub const META_BYTES: usize = 4 * KIB;
/// The object itself is the first level.
pub const NESTING: usize = 100;
/// Longer than any RFC 3339 time with nanoseconds.
pub const VERSION_BYTES: usize = 64;

/// A body of changes, after decompression.
pub const BODY_BYTES: usize = 32 * MIB;
/// Tiny changes take many times their size in memory, so their number has a limit of its own.
pub const BODY_CHANGES: usize = 1_000_000;
pub const REPORTED_ERRORS: usize = 100;
pub const ADMIN_BODY_BYTES: usize = 64 * KIB;

/// Every transaction of a lane names all of its collections.
pub const COLLECTIONS: usize = 1_000;

/// With more under a prefix, `digests` gives sums for longer prefixes.
pub const LISTED_DIGESTS: usize = 256;
pub const LOOKED_UP_IDS: usize = 100;

pub const HINT_ENDPOINTS: usize = 20;
pub const HINT_URL_BYTES: usize = 2 * KIB;

pub const DEFAULT_PAGE_ITEMS: usize = 1_000;
pub const PAGE_ITEMS: usize = 10_000;
pub const PAGE_BYTES: usize = 4 * MIB;

pub const LONG_POLL: Duration = Duration::from_secs(60);
pub const HEARTBEAT: Duration = Duration::from_secs(15);
/// How long a write waits for its outcome before it is answered with 202.
pub const OUTCOME_WAIT: Duration = Duration::from_secs(10);
/// How long a request waits for proof that the local copy of the log is current.
pub const FRESHNESS_WAIT: Duration = Duration::from_secs(5);
/// A lane that has not been known to be current for this long is not served at all.
pub const CUT_OFF: Duration = Duration::from_secs(30);
