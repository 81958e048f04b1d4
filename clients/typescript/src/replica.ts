// A copy of a feed that moves from one verified checkpoint to the next.

import { abortable, Mutex } from "./abort.js";
import { differs, type Tallies } from "./checksum.js";
import { ACCOUNT } from "./entry.js";
import { ChecksumMismatchError, CursorExpiredError } from "./errors.js";
import type { JsonObject } from "./json.js";
import { EXPIRED_REBUILDS } from "./limits.js";
import type { Checkpoint } from "./line.js";
import { MemoryStore, ObjectMap } from "./memory-store.js";
import { type CallOptions, signalOf } from "./options.js";
import { FeedReader, type Mode, type Selection } from "./reader.js";
import { Reporter } from "./reporter.js";
import type { Scope } from "./scope.js";
import type { Store, Transaction } from "./store.js";
import type { Transport } from "./transport.js";
import { Update } from "./update.js";

/** The state of one call of `sync`, `rebuild` or `follow`. */
interface Call {
  readonly mode: Mode;
  readonly signal: AbortSignal;
  reader?: FeedReader;
  /** Ends the wait for a line in the call's current transaction. */
  interruption?: AbortController;
}

/** The reason with which a `follow` is made to leave its transaction. */
class Interrupted extends Error {}

/**
 * A copy of a feed or an account. It changes only from one verified checkpoint to the next, in one transaction of its
 * store. Create it with `Client.replica`. Calls may overlap, and then take turns.
 */
export class Replica<T = JsonObject> {
  readonly #transport: Transport;
  readonly #selection: Selection;
  readonly #scope: Scope;
  readonly #store: Store;
  readonly #name: string;
  readonly #reporter: Reporter;
  readonly #mutex = new Mutex();
  /** The call that holds the mutex. */
  #holder: Call | undefined;
  /** The number of unfinished calls of `sync` and `rebuild`. */
  #pagedCalls = 0;
  /** What `collections` returns. It is changed in place, so a caller may keep it. */
  readonly #collections = new Map<string, ObjectMap<T>>();
  /** The last checkpoint that this replica committed. */
  #checkpoint: Checkpoint | undefined;
  /** The tallies at that checkpoint. They are absent during an update, and after one that failed halfway. */
  #tallies: Tallies | undefined;

  /** @internal */
  constructor(
    transport: Transport,
    selection: Selection,
    scope: Scope,
    tenant: string | undefined,
    store: Store | undefined,
  ) {
    const { feed, collections } = selection;
    this.#transport = transport;
    this.#selection = selection;
    this.#scope = scope;
    this.#store = store ?? new MemoryStore();
    this.#name = feed + (collections ? `?collections=${collections}` : "") + (tenant ? `@${tenant}` : "");
    this.#reporter = new Reporter(transport, selection, scope);
    if (feed !== ACCOUNT) this.#listCollections([feed]);
  }

  /** The cursor of the last verified checkpoint. It is empty before the first. */
  get cursor(): string {
    return this.#checkpoint?.cursor ?? "";
  }

  /** The objects of a single feed in memory, by id. Each lookup returns a new object, which the caller may change. */
  get objects(): ReadonlyMap<string, T> {
    if (this.#selection.feed === ACCOUNT)
      throw new TypeError("an account has several collections; use replica.collections");
    return this.collections.get(this.#selection.feed)!;
  }

  /** The objects of each collection that the last checkpoint listed, by the collection's name. */
  get collections(): ReadonlyMap<string, ReadonlyMap<string, T>> {
    if (this.#store instanceof MemoryStore) return this.#collections;
    throw new TypeError("this replica keeps its objects in the store that it was given; query that instead");
  }

  /** Reads to the feed's current checkpoint, verifies it, commits, and returns it. */
  sync(options: CallOptions = {}): Promise<Checkpoint> {
    return this.#readPages(false, options);
  }

  /** Reads the feed from its beginning, and replaces all rows once the new ones are verified. */
  rebuild(options: CallOptions = {}): Promise<Checkpoint> {
    return this.#readPages(true, options);
  }

  /** Keeps the copy current, and yields each checkpoint after committing it. A heartbeat repeats the last one. */
  follow(options: CallOptions = {}): AsyncGenerator<Checkpoint, void, undefined> {
    return this.#scope.iterate(signalOf(options), (signal) => this.#readStream({ mode: "stream", signal }));
  }

  /** Makes `collections` have exactly these names. */
  #listCollections(names: string[]): void {
    if (!(this.#store instanceof MemoryStore)) return;
    const listed = new Set(names);
    for (const name of this.#collections.keys()) if (!listed.has(name)) this.#collections.delete(name);
    for (const name of listed) {
      if (!this.#collections.has(name)) this.#collections.set(name, new ObjectMap(this.#store, name));
    }
  }

  #readPages(rebuild: boolean, options: CallOptions): Promise<Checkpoint> {
    return this.#scope.run(signalOf(options), async (signal) => {
      const call: Call = { mode: "pages", signal };
      this.#pagedCalls++;
      try {
        this.#interruptRetryingFollow();
        return await this.#advance(call, rebuild);
      } finally {
        this.#pagedCalls--;
        call.reader?.close();
      }
    });
  }

  async *#readStream(call: Call): AsyncGenerator<Checkpoint, void, undefined> {
    try {
      for (;;) {
        try {
          yield await this.#advance(call, false);
        } catch (error) {
          if (!(error instanceof Interrupted)) throw error;
        }
        // Wait outside of a transaction. If the cursor has expired, the next one gets the same answer, and rebuilds.
        await call.reader?.ready().catch((error: unknown) => {
          if (!(error instanceof CursorExpiredError)) throw error;
        });
      }
    } finally {
      call.reader?.close();
    }
  }

  /** A `follow` may retry for ever, so it must not keep a `sync` or `rebuild`, which has a limit, from its turn. */
  #interruptRetryingFollow(): void {
    const holder = this.#holder;
    if (this.#pagedCalls > 0 && holder?.mode === "stream" && holder.reader?.isRetrying) {
      holder.interruption?.abort(new Interrupted());
    }
  }

  /** Moves the copy to the next checkpoint, in one transaction. */
  #advance(call: Call, rebuild: boolean): Promise<Checkpoint> {
    return this.#mutex.run(call.signal, async () => {
      const transaction = await this.#begin(call.signal);
      call.interruption = new AbortController();
      this.#holder = call;
      try {
        let [update, checkpoint] = await this.#download(call, transaction, rebuild);
        let comparisons = await update.finish(checkpoint);
        if (comparisons.some(differs)) {
          // If another program changed a row and the feed then replaced it, only the running tally is wrong.
          update = await Update.scanning(transaction, call.signal);
          comparisons = await update.finish(checkpoint);
        }
        const wrong = comparisons.find(differs);
        if (wrong) {
          this.#reporter.report(checkpoint.cursor, comparisons);
          throw new ChecksumMismatchError(wrong.collection, checkpoint.cursor, wrong.expected, wrong.actual);
        }
        await transaction.commit(checkpoint.cursor);
        this.#checkpoint = { ...checkpoint, verified: true };
        this.#tallies = update.tallies;
        this.#listCollections([...checkpoint.feeds.keys()]);
        this.#reporter.report(checkpoint.cursor, comparisons);
        return this.#checkpoint;
      } catch (error) {
        await rollBack(transaction);
        throw error;
      } finally {
        this.#holder = undefined;
      }
    });
  }

  /** Starts a transaction. The store may wait for a long time, so one that starts after an abort is rolled back. */
  async #begin(signal: AbortSignal): Promise<Transaction> {
    const begun = Promise.resolve(this.#store.begin(this.#name));
    try {
      return await abortable(begun, signal);
    } catch (error) {
      begun.then(rollBack, () => undefined);
      throw error;
    }
  }

  /** Applies the changes up to the next checkpoint. If the cursor expires, it starts again with no rows. */
  async #download(call: Call, transaction: Transaction, rebuild: boolean): Promise<[Update, Checkpoint]> {
    let cursor = rebuild ? "" : transaction.cursor;
    const interruption = call.interruption?.signal;
    for (let rebuilds = 0; ; rebuilds++, cursor = "") {
      // An open stream is of no use if another call or another process has moved the store's cursor.
      if (!cursor || call.reader?.cursor !== cursor) {
        call.reader?.close();
        call.reader = new FeedReader(this.#transport, this.#selection, call.mode, { cursor }, call.signal);
        call.reader.onRetry = () => this.#interruptRetryingFollow();
      }
      try {
        // The rows are not touched before the server has answered, so an outage costs no scan.
        await call.reader.ready(interruption);
        const update = cursor ? await this.#resume(transaction, call.signal) : await Update.replacing(transaction);
        return [update, await applyUntilCheckpoint(call.reader, update, interruption)];
      } catch (error) {
        if (!(error instanceof CursorExpiredError) || rebuilds === EXPIRED_REBUILDS) throw error;
      }
    }
  }

  /** Starts an update from the stored rows. They are scanned unless this replica has committed them itself. */
  async #resume(transaction: Transaction, signal: AbortSignal): Promise<Update> {
    const tallies = transaction.cursor === this.cursor ? this.#tallies : undefined;
    this.#tallies = undefined;
    return tallies ? new Update(transaction, tallies) : Update.scanning(transaction, signal);
  }
}

async function applyUntilCheckpoint(reader: FeedReader, update: Update, interruption?: AbortSignal): Promise<Checkpoint> {
  for (;;) {
    for (const entry of await reader.take(interruption)) {
      if (entry.operation === "checkpoint") return entry;
      if (entry.operation !== "unknown") update.add(entry);
      if (update.isFull) await update.write();
    }
  }
}

async function rollBack(transaction: Transaction): Promise<void> {
  try {
    await transaction.rollback();
  } catch {
    // The caller needs the error that led to the rollback, and this one usually has the same cause.
  }
}
