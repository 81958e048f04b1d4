// The errors of the library. Each names itself, because a minifier renames classes.

import type { Change } from "./change.js";
import type { Tally } from "./checksum.js";

/** The base class of the library's errors. None of them contains a credential. */
export class ScrollgateError extends Error {
  override name = "ScrollgateError";
}

/** The server, or a proxy in front of it, answered with an error status. */
export class ApiError extends ScrollgateError {
  override name = "ApiError";

  constructor(
    readonly status: number,
    /** The stable name of the error, such as `invalid_cursor`. It is empty if a proxy answered. */
    readonly code: string,
    /** The cause, and what to do next. */
    readonly detail: string,
    /** The `Retry-After` header, in milliseconds. */
    readonly retryAfter?: number | undefined,
  ) {
    super(`${detail} (${`${status} ${code}`.trim()})`);
  }
}

/** 400 or 413, such as for another feed's cursor. */
export class InvalidRequestError extends ApiError {
  override name = "InvalidRequestError";
}

/** 401: the credential is unknown, expired or revoked. */
export class UnauthorizedError extends ApiError {
  override name = "UnauthorizedError";
}

/** 404: the collection or tenant does not exist, or the key may not read it. */
export class NotFoundError extends ApiError {
  override name = "NotFoundError";
}

/** 410: the feed cannot be continued from the cursor. Read it again from the beginning, into an empty copy. */
export class CursorExpiredError extends ApiError {
  override name = "CursorExpiredError";
}

/** 429. */
export class RateLimitedError extends ApiError {
  override name = "RateLimitedError";
}

/** 5xx. */
export class UnavailableError extends ApiError {
  override name = "UnavailableError";
}

/** 503: the provider is still filling the feed. */
export class FeedLoadingError extends UnavailableError {
  override name = "FeedLoadingError";
}

/** The connection failed, or the response was cut or silent. */
export class ConnectionFailedError extends ScrollgateError {
  override name = "ConnectionFailedError";
}

/** The response is not scrollgate's. */
export class ProtocolError extends ScrollgateError {
  override name = "ProtocolError";
}

/** The copy differs from a checkpoint. */
export class ChecksumMismatchError extends ScrollgateError {
  override name = "ChecksumMismatchError";

  constructor(
    readonly collection: string,
    /** The checkpoint's cursor. */
    readonly cursor: string,
    readonly expected: Tally,
    readonly actual: Tally,
  ) {
    super(
      `the copy of ${collection} is wrong: it has ${actual.count} objects with checksum ${actual.checksum}, and the feed ` +
        `has ${expected.count} with checksum ${expected.checksum}; read the feed again, as replica.rebuild() does`,
    );
  }
}

/** A hint's signature or timestamp is wrong. */
export class InvalidHintError extends ScrollgateError {
  override name = "InvalidHintError";
}

/** A change cannot be written as JSON, or is over a limit. It was not queued. */
export class InvalidChangeError extends ScrollgateError {
  override name = "InvalidChangeError";
}

/** The producer holds too many changes. The new one was not queued. */
export class QueueFullError extends ScrollgateError {
  override name = "QueueFullError";
}

/** A change that the server did not take, and the reason. */
export interface Rejection {
  change: Change;
  code: string;
  detail: string;
}

/** Some changes were rejected. The others are committed. */
export class RejectedError extends ScrollgateError {
  override name = "RejectedError";

  constructor(readonly rejected: readonly Rejection[]) {
    super(
      `${rejected.length} of the changes were rejected; the first because: ${rejected[0]?.detail} (${rejected[0]?.code})`,
    );
  }
}

/** A batch may or may not have been written, and a retry could overwrite a newer change. */
export class OutcomeUnknownError extends ScrollgateError {
  override name = "OutcomeUnknownError";

  constructor(
    readonly changes: readonly Change[],
    /** Other changes that were rejected, and that no `RejectedError` has listed. */
    readonly rejected: readonly Rejection[],
    cause: unknown,
  ) {
    super(
      `${changes.length} changes may or may not have been written; give every change a version to have them retried`,
      { cause },
    );
  }
}
