// Decides which of a producer's callers are told about changes that were rejected, or whose outcome is unknown.

import type { Change } from "./change.js";
import { OutcomeUnknownError, RejectedError, type Rejection } from "./errors.js";

/** What went wrong with one request. */
export interface Failure {
  readonly rejected: readonly Rejection[];
  readonly unknown: readonly Change[];
  readonly cause?: unknown;
  /** The size of those changes. */
  readonly bytes: number;
}

/**
 * A failure is raised to every caller that is waiting when it happens, because the changes could be any one's. If none
 * is waiting, it is kept for the next.
 */
export class Failures {
  readonly #ofWaitingCallers = new Set<Set<Failure>>();
  #unraised = new Set<Failure>();
  #unraisedBytes = 0;

  get unraisedBytes(): number {
    return this.#unraisedBytes;
  }

  add(failure: Failure): void {
    if (this.#ofWaitingCallers.size === 0) this.#keep(failure);
    for (const failures of this.#ofWaitingCallers) failures.add(failure);
  }

  /** Waits for `sending`, and then raises the failures as one error. If `sending` itself fails, they are kept. */
  async raiseAfter(sending: Promise<void>): Promise<void> {
    const failures = this.#unraised;
    [this.#unraised, this.#unraisedBytes] = [new Set(), 0];
    this.#ofWaitingCallers.add(failures);
    try {
      await sending;
    } catch (error) {
      for (const failure of failures) this.#keep(failure);
      throw error;
    } finally {
      this.#ofWaitingCallers.delete(failures);
    }
    if (failures.size === 0) return;

    const rejected = [...failures].flatMap((failure) => failure.rejected);
    const uncertain = [...failures].filter((failure) => failure.unknown.length > 0);
    if (uncertain.length === 0) throw new RejectedError(rejected);
    const unknown = uncertain.flatMap((failure) => failure.unknown);
    throw new OutcomeUnknownError(unknown, rejected, uncertain[0].cause);
  }

  #keep(failure: Failure): void {
    if (!this.#unraised.has(failure)) this.#unraisedBytes += failure.bytes;
    this.#unraised.add(failure);
  }
}
