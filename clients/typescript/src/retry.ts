// Which failures are retried, how long to wait, and when to give up.

import { sleep } from "./abort.js";
import { ApiError, ConnectionFailedError } from "./errors.js";
import { FIRST_DELAY, MAX_DELAY, MAX_RETRY_AFTER } from "./limits.js";
import type { ConnectionOptions } from "./options.js";

export const isTemporary = (error: unknown): error is Error =>
  error instanceof ConnectionFailedError ||
  (error instanceof ApiError && (error.status === 408 || error.status === 429 || error.status >= 500));

/**
 * Returns the wait that `Retry-After` asks for, in milliseconds. A date is compared with the response's `Date` header
 * if that can be read, because this machine's clock may differ from the server's.
 */
export function retryAfter(headers: Headers): number | undefined {
  const value = headers.get("retry-after") ?? "";
  const now = Date.parse(headers.get("date") ?? "") || Date.now();
  const wait = /^\d+$/.test(value)
    ? Number(value) * 1000
    : Date.parse(value.endsWith("GMT") ? value : `${value} GMT`) - now;
  return Number.isNaN(wait) ? undefined : Math.min(Math.max(wait, 0), MAX_RETRY_AFTER);
}

/** Returns how long to wait after `error`, which follows `earlierFailures` others in a row. */
export function retryDelay(error: unknown, earlierFailures: number): number {
  // The jitter keeps the clients of a failed gateway from all reconnecting at the same moment.
  const backoff = Math.min(FIRST_DELAY * 2 ** earlierFailures, MAX_DELAY) * (0.5 + Math.random() / 2);
  // A timer can fire up to a millisecond early.
  return Math.ceil(Math.max(backoff, error instanceof ApiError ? (error.retryAfter ?? 0) : 0)) + 1;
}

/** Tracks a series of consecutive failures. */
export class Backoff {
  readonly #retryFor: number;
  readonly #onRetry: ConnectionOptions["onRetry"];
  #failures = 0;
  #firstFailureAt = 0;

  constructor(retryFor: number, onRetry: ConnectionOptions["onRetry"]) {
    this.#retryFor = retryFor;
    this.#onRetry = onRetry;
  }

  /** Ends the series, after a success. */
  reset(): void {
    this.#failures = 0;
  }

  /** Sleeps until the next attempt. Throws `error` if it is permanent, or if the wait would end after `retryFor`. */
  async wait(error: unknown, signal: AbortSignal, beforeSleep?: () => void): Promise<void> {
    signal.throwIfAborted();
    if (!isTemporary(error)) throw error;
    if (this.#failures === 0) this.#firstFailureAt = performance.now();
    const delay = retryDelay(error, this.#failures++);
    if (performance.now() - this.#firstFailureAt + delay > this.#retryFor) throw error;
    this.#onRetry?.(error, delay);
    beforeSleep?.();
    await sleep(delay, signal);
  }
}
