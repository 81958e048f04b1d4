// The limits and default times of the library. Times are in milliseconds.

const KIB = 1024;
const MIB = 1024 * KIB;

// The server's limits for a change.
export const OBJECT_BYTES = MIB;
export const META_BYTES = 4 * KIB;
export const OBJECT_ID_BYTES = 512;
export const TENANT_BYTES = 128;
export const NESTING = 100;

/** The longest line of a feed. It exceeds the size of the largest object after escaping. */
export const LINE_BYTES = 8 * MIB;
/** The largest response that is read as one JSON document. */
export const DOCUMENT_BYTES = 16 * MIB;
/** The most items that the server puts in a page. */
export const PAGE_ITEMS = 10_000;

/** A replica writes to its store once it has collected this many rows, or rows with this many characters. */
export const WRITE_ROWS = 1000;
export const WRITE_CHARACTERS = 4 * MIB;
/** A replica gives up after this many rebuilds in a row have expired. */
export const EXPIRED_REBUILDS = 3;

/** Up to this size, a checkpoint includes either all or none of a request's changes for a tenant. */
export const BATCH_CHANGES = 1000;
export const BATCH_BYTES = MIB;
export const FLUSH_AFTER = 1000;
/** The most that a producer holds. Only a caller that does not await its calls can reach this. */
export const QUEUE_BYTES = 256 * MIB;

export const RETRY_FOR = 30_000;
export const FIRST_DELAY = 100;
export const MAX_DELAY = 15_000;
export const MAX_RETRY_AFTER = 24 * 3_600_000;
/** Three heartbeats of a stream. */
export const IDLE_TIMEOUT = 45_000;
/** `setTimeout` fires at once if it is given a longer time. */
export const MAX_TIMER = 2 ** 31 - 1;

export const REPORT_INTERVAL = 10_000;
export const REPORT_TIMEOUT = 2000;
export const HINT_TOLERANCE = 5 * 60_000;
