// Decides when a producer sends changes that nobody has flushed.

import { FLUSH_AFTER, MAX_DELAY, MAX_TIMER } from "./limits.js";
import { isTemporary, retryDelay } from "./retry.js";

/** Calls `send` when a batch is due, or when a failed one should be tried again. It does not keep Node running. */
export class FlushTimer {
  readonly #send: () => void;
  #flushAfter: number | null;
  #timeout: ReturnType<typeof setTimeout> | undefined;
  /** When the open batch is due, by `performance.now()`. */
  #due = 0;
  #failures = 0;

  constructor(flushAfter: number | null | undefined, send: () => void) {
    this.#flushAfter = flushAfter === undefined ? FLUSH_AFTER : flushAfter;
    this.#send = send;
  }

  /** Starts the time of a batch. A wait for a retry is not shortened. */
  start(): void {
    if (this.#flushAfter === null) return;
    this.#due = performance.now() + this.#flushAfter;
    if (this.#timeout === undefined) this.#set(this.#flushAfter);
  }

  /** Ends a series of failures, and goes back to waiting for the open batch, if there is one. */
  resume(hasOpenBatch: boolean): void {
    this.#failures = 0;
    if (hasOpenBatch) this.#set(Math.max(this.#due - performance.now(), 0));
  }

  /** Schedules another attempt after `error`. Returns its delay, or `undefined` if the timer is off. */
  retry(error: unknown): number | undefined {
    if (this.#flushAfter === null) return undefined;
    const delay = isTemporary(error) ? retryDelay(error, this.#failures++) : MAX_DELAY;
    this.#set(delay);
    return delay;
  }

  cancel(): void {
    clearTimeout(this.#timeout);
    this.#timeout = undefined;
  }

  turnOff(): void {
    this.cancel();
    this.#flushAfter = null;
  }

  #set(delay: number): void {
    this.cancel();
    if (this.#flushAfter === null) return;
    const fire = (): void => {
      this.#timeout = undefined;
      this.#send();
    };
    this.#timeout = setTimeout(fire, Math.min(delay, MAX_TIMER));
    (this.#timeout as { unref?(): void }).unref?.();
  }
}
