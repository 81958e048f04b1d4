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
import { Failures } from "./failures.js";
import { type Answer, compress, ingest, mayHaveBeenWritten, type Outcomes } from "./ingest.js";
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
 * Sends a provider's changes, in order, one compressed batch at a time. A batch is sent when it is full, and by `flush`
 * and `close`. There is no timer.
 */
export class Producer {
  readonly #transport: Transport;
  readonly #batchSize: number;
  readonly #outcomes: Outcomes = { applied: 0, unchanged: 0, stale: 0, accepted: 0 };
  readonly #failures = new Failures();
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
  #controller = new AbortController();
  /** Callers that wait for the same batch share one result. */
  #waiting: { sending: Promise<void>; result: Promise<void> } | undefined;

  /** `url` is that of the private listener. No request is sent yet. */
  constructor(url: string | URL, token: Credential, options: ProducerOptions = {}) {
    checkOptions(options, ["batchSize", ...CONNECTION_OPTIONS]);
    checkNumber("batchSize", options.batchSize, 1);
    this.#transport = Transport.create(url, token, options);
    this.#batchSize = options.batchSize ?? BATCH_CHANGES;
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
    return whenAwaited(() => this.#settle());
  }

  /** Queues the open batch, and schedules every batch that is not scheduled yet. */
  #sealBatch(): void {
    if (this.#open.length > 0) this.#queue.push(this.#open);
    [this.#open, this.#openBytes] = [[], 0];
    for (; this.#scheduledBatches < this.#queue.length; this.#scheduledBatches++) {
      this.#sending = this.#sending.then(() => this.#sendFirstBatch());
    }
    // After an error the batches stay queued, so the next flush meets the error again if its cause remains.
    this.#sending.catch(() => undefined);
  }

  /** Waits for the batches that are scheduled now, and raises the failures. */
  #settle(): Promise<void> {
    const sending = this.#sending;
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
      while (this.#queue[0].length > 0) {
        const remaining = await this.#send(this.#queue[0], this.#controller.signal);
        this.#heldBytes -= bytesOf(this.#queue[0]) - bytesOf(remaining);
        countUnsent(remaining.length - this.#queue[0].length);
        this.#queue[0] = remaining;
      }
      this.#queue.shift();
      this.#scheduledBatches--;
    } catch (error) {
      [this.#sending, this.#scheduledBatches] = [Promise.resolve(), 0];
      throw error;
    } finally {
      if (this.#scheduledBatches === 0) this.#controller = new AbortController();
    }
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
          this.#failures.add({ rejected: [], unknown: batch.map(deserialize), cause, bytes: bytesOf(batch) });
          return [];
        }
        await backoff.wait(cause, signal);
      }
    }
  }

  /** Records the server's answer. Returns the changes that have to be sent again. */
  #record(batch: SerializedChange[], { outcomes, refused }: Answer): SerializedChange[] {
    const others = batch.filter((_, index) => !refused.has(index));
    if (refused.size > 0) {
      const rejected = Array.from(refused, ([index, refusal]) => ({ change: deserialize(batch[index]), ...refusal }));
      this.#failures.add({ rejected, unknown: [], bytes: bytesOf(batch) - bytesOf(others) });
    }
    if (!outcomes) return others;
    for (const name of Object.keys(outcomes) as (keyof Outcomes)[]) this.#outcomes[name] += outcomes[name];
    return [];
  }
}
