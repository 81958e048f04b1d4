// The entry point for providers: queues changes, and sends them in batches.

import { onAbort } from "./abort.js";
import {
  type Change,
  type DeleteOptions,
  deserialize,
  type Id,
  type SerializedChange,
  serializeDelete,
  serializeUpsert,
  type UpsertOptions,
} from "./change.js";
import type { Credential } from "./credential.js";
import { QueueFullError, ScrollgateError } from "./errors.js";
import { type Failure, Failures } from "./failures.js";
import { FlushTimer } from "./flush-timer.js";
import { type Answer, compress, ingest, isTooLarge, mayHaveBeenWritten, type Outcomes } from "./ingest.js";
import { BATCH_BYTES, BATCH_CHANGES, QUEUE_BYTES } from "./limits.js";
import {
  type CallOptions,
  checkNumber,
  checkOptions,
  CONNECTION_OPTIONS,
  type ConnectionOptions,
  signalOf,
} from "./options.js";
import { Transport } from "./transport.js";
import { countUnsent } from "./unsent.js";

export interface ProducerOptions extends ConnectionOptions {
  /** The most changes in one request. The default is 1,000. */
  batchSize?: number | undefined;
  /** How long after its first change a batch is sent in the background. The default is 1 s, and `null` means never. */
  flushAfter?: number | null | undefined;
}

const bytesOf = (changes: readonly SerializedChange[]): number => changes.reduce((sum, { bytes }) => sum + bytes, 0);

/**
 * Returns a promise that calls `start` only once it is awaited. A call that is not awaited therefore takes no error
 * with it, and causes no unhandled rejection.
 */
function whenAwaited(start: () => Promise<void>): Promise<void> {
  let started: Promise<void> | undefined;
  const promise = (): Promise<void> => (started ??= start());
  return {
    // oxlint-disable-next-line unicorn/no-thenable
    then: (onFulfilled, onRejected) => promise().then(onFulfilled, onRejected),
    catch: (onRejected) => promise().catch(onRejected),
    finally: (onFinally) => promise().finally(onFinally),
    [Symbol.toStringTag]: "Promise",
  };
}

/**
 * Sends a provider's changes, in order, one compressed batch at a time. A batch is sent when it is full, by `flush`
 * and `close`, and in the background `flushAfter` after its first change.
 */
export class Producer {
  readonly #transport: Transport;
  readonly #batchSize: number;
  readonly #outcomes: Outcomes = { applied: 0, unchanged: 0, stale: 0, accepted: 0 };
  readonly #failures = new Failures();
  readonly #timer: FlushTimer;
  readonly #onRetry: ConnectionOptions["onRetry"];
  #isClosed = false;

  /** The batch that is being filled. */
  #open: SerializedChange[] = [];
  #openBytes = 0;
  /** The batches that wait to be sent. The first may be in flight. */
  readonly #queue: SerializedChange[][] = [];
  /** The size of the open batch and the queue together. */
  #heldBytes = 0;

  /** The end of a chain with one step for each of the first `#scheduledBatches` in the queue. */
  #sending = Promise.resolve();
  #scheduledBatches = 0;
  /** Whether only the timer has asked for the scheduled batches. No caller then waits for them. */
  #isInBackground = false;
  #controller = new AbortController();
  /** Callers that wait for the same batch share one result. */
  #waiting: { sending: Promise<void>; result: Promise<void> } | undefined;

  /** `url` is that of the private listener. No request is sent yet. */
  constructor(url: string | URL, token: Credential, options: ProducerOptions = {}) {
    checkOptions(options, ["batchSize", "flushAfter", ...CONNECTION_OPTIONS]);
    checkNumber("batchSize", options.batchSize, 1);
    checkNumber("flushAfter", options.flushAfter ?? undefined, 0);
    this.#transport = Transport.create(url, token, options);
    this.#batchSize = options.batchSize ?? BATCH_CHANGES;
    this.#timer = new FlushTimer(options.flushAfter, () => this.#sendInBackground());
    this.#onRetry = options.onRetry;
  }

  /** The number of changes with each outcome so far. */
  get outcomes(): Outcomes {
    return { ...this.#outcomes };
  }

  /** The changes that have not left the producer, in order. Save them if you give up after an error. */
  get pending(): Change[] {
    return [...this.#queue, this.#open].flat().map(deserialize);
  }

  /**
   * Queues an object's whole new state. The object is serialised at once, and an invalid one throws at once.
   *
   * Awaiting the result waits for the full batches, and raises their errors. Otherwise `flush` and `close` raise them.
   */
  upsert(tenant: Id, collection: string, object: object, options: UpsertOptions = {}): Promise<void> {
    return this.#add(serializeUpsert(tenant, collection, object, options));
  }

  /** Queues a delete. The result is the same as that of `upsert`. */
  delete(tenant: Id, collection: string, objectId: Id, options: DeleteOptions = {}): Promise<void> {
    return this.#add(serializeDelete(tenant, collection, objectId, options));
  }

  /** Sends all queued changes, and waits until they are durable. The signal stops the sending for every caller. */
  async flush(options: CallOptions = {}): Promise<void> {
    const signal = signalOf(options);
    signal?.throwIfAborted();
    this.#sealBatch();
    const removeListener = onAbort(signal, (reason) => {
      if (this.#scheduledBatches > 0) this.#controller.abort(reason);
    });
    try {
      await this.#settle();
    } finally {
      removeListener();
    }
  }

  /** Flushes, and refuses further changes. If changes are still queued after an error, call it again. */
  close(options: CallOptions = {}): Promise<void> {
    this.#isClosed = true;
    // If this flush fails, the caller may save `pending`, and the timer must not send those changes too.
    this.#timer.turnOff();
    return this.flush(options);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #add(change: SerializedChange): Promise<void> {
    if (this.#isClosed) throw new ScrollgateError("the producer is closed");
    if (this.#heldBytes + this.#failures.unraisedBytes + change.bytes > QUEUE_BYTES) {
      throw new QueueFullError("the producer holds too many changes; await its calls, or flush()");
    }
    if (this.#open.length >= this.#batchSize || this.#openBytes + change.bytes > BATCH_BYTES) this.#sealBatch();
    this.#open.push(change);
    this.#openBytes += change.bytes;
    this.#heldBytes += change.bytes;
    countUnsent(1);
    if (this.#open.length === 1) this.#timer.start();
    return whenAwaited(() => this.#settle());
  }

  /** Queues the open batch, and schedules all batches on behalf of a caller. */
  #sealBatch(): void {
    this.#timer.cancel();
    this.#isInBackground = false;
    this.#queueOpenBatch();
    this.#schedule();
  }

  #sendInBackground(): void {
    // The chain sets the timer again when it ends.
    if (this.#scheduledBatches > 0) return;
    this.#isInBackground = true;
    // The open batch goes on filling during an outage, which would otherwise leave a small batch for each attempt.
    if (this.#queue.length === 0) this.#queueOpenBatch();
    this.#schedule();
  }

  #queueOpenBatch(): void {
    if (this.#open.length > 0) this.#queue.push(this.#open);
    [this.#open, this.#openBytes] = [[], 0];
  }

  /** Schedules every queued batch that is not scheduled yet. */
  #schedule(): void {
    for (; this.#scheduledBatches < this.#queue.length; this.#scheduledBatches++) {
      this.#sending = this.#sending.then(() => this.#sendFirstBatch());
    }
    // After an error the batches stay queued, so the next flush meets the error again if its cause remains.
    this.#sending.catch(() => undefined);
  }

  /** Waits for the batches that are scheduled now, and raises the failures. */
  #settle(): Promise<void> {
    const sending = this.#isInBackground ? Promise.resolve() : this.#sending;
    if (this.#waiting?.sending === sending) return this.#waiting.result;
    const result = this.#failures.raiseAfter(sending).finally(() => {
      if (this.#waiting?.result === result) this.#waiting = undefined;
    });
    this.#waiting = { sending, result };
    return result;
  }

  /** One step of the chain. An error ends the chain, and leaves its batches in the queue. */
  async #sendFirstBatch(): Promise<void> {
    try {
      await this.#emptyFirstBatch();
      this.#queue.shift();
      if (--this.#scheduledBatches === 0) this.#timer.resume(this.#open.length > 0);
    } catch (error) {
      [this.#sending, this.#scheduledBatches] = [Promise.resolve(), 0];
      this.#retryLater(error);
      throw error;
    } finally {
      if (this.#scheduledBatches === 0) this.#controller = new AbortController();
    }
  }

  /** Sends the first batch's changes, in smaller requests if it is refused for its size. */
  async #emptyFirstBatch(): Promise<void> {
    for (let requestSize = Infinity; this.#queue[0].length > 0; ) {
      const sent = this.#queue[0].slice(0, requestSize);
      try {
        const remaining = await this.#send(sent, this.#controller.signal);
        this.#heldBytes -= bytesOf(sent) - bytesOf(remaining);
        countUnsent(remaining.length - sent.length);
        this.#queue[0] = remaining.concat(this.#queue[0].slice(sent.length));
      } catch (error) {
        if (!isTooLarge(error) || sent.length === 1) throw error;
        requestSize = Math.floor(sent.length / 2);
      }
    }
  }

  /** Leaves the queued batches to the timer, after `error` has ended the chain. */
  #retryLater(error: unknown): void {
    if (this.#controller.signal.aborted) return this.#timer.start();
    const delay = this.#timer.retry(error);
    if (delay === undefined || !this.#isInBackground) return;
    this.#onRetry?.(error instanceof Error ? error : new Error(String(error)), delay);
  }

  /** Sends a batch, with retries where they are safe. Returns the changes that have to be sent again. */
  async #send(batch: SerializedChange[], signal: AbortSignal): Promise<SerializedChange[]> {
    const body = await compress(batch);
    const backoff = this.#transport.backoff();
    for (;;) {
      signal.throwIfAborted();
      try {
        return this.#record(batch, await ingest(this.#transport, batch, body, signal));
      } catch (cause) {
        if ((signal.aborted || mayHaveBeenWritten(cause)) && !batch.every((change) => change.isRepeatable)) {
          this.#fail({ rejected: [], unknown: batch.map(deserialize), cause, bytes: bytesOf(batch) });
          return [];
        }
        // The timer does the waiting in the background, because it has no limit and does not keep Node running.
        if (this.#isInBackground) throw cause;
        await backoff.wait(cause, signal);
      }
    }
  }

  #fail(failure: Failure): void {
    this.#failures.add(failure);
    if (!this.#isInBackground) return;
    // The next call raises the failure, but there may never be one.
    const counts = `${failure.rejected.length} rejected, ${failure.unknown.length} with an unknown outcome`;
    console.warn(`scrollgate: changes failed in the background (${counts}); the producer's next call raises the error`);
  }

  /** Records the server's answer. Returns the changes that have to be sent again. */
  #record(batch: SerializedChange[], { outcomes, refused }: Answer): SerializedChange[] {
    const others = batch.filter((_, index) => !refused.has(index));
    if (refused.size > 0) {
      const rejected = Array.from(refused, ([index, refusal]) => ({ change: deserialize(batch[index]), ...refusal }));
      this.#fail({ rejected, unknown: [], bytes: bytesOf(batch) - bytesOf(others) });
    }
    if (!outcomes) return others;
    for (const name of Object.keys(outcomes) as (keyof Outcomes)[]) this.#outcomes[name] += outcomes[name];
    return [];
  }
}
