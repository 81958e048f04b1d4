// Reads a feed across as many requests and retries as it takes.

import { abortable, onAbort } from "./abort.js";
import { ACCOUNT, type Entry, parseEntry } from "./entry.js";
import { ConnectionFailedError, ProtocolError } from "./errors.js";
import type { Exchange } from "./exchange.js";
import { LINE_BYTES, PAGE_ITEMS } from "./limits.js";
import type { Backoff } from "./retry.js";
import type { Transport } from "./transport.js";
import { concatenate, fastView } from "./utf8.js";

const NEWLINE = 10;

/** What is read: one collection, or the account. */
export interface Selection {
  /** A collection's name, or `ACCOUNT`. */
  readonly feed: string;
  /** The `collections` parameter of an account. */
  readonly collections: string | undefined;
}

export function select(feed: string, collections: readonly string[] | undefined): Selection {
  const isName = (name: unknown): boolean => typeof name === "string" && /^[a-z0-9][a-z0-9_-]*$/.test(name);
  if (feed !== ACCOUNT && !isName(feed))
    throw new TypeError(`the feed must be the name of a collection, or "${ACCOUNT}"`);
  if (collections === undefined) return { feed, collections };
  if (feed !== ACCOUNT) throw new TypeError(`collections can only narrow the feed "${ACCOUNT}"`);
  if (!Array.isArray(collections) || collections.length === 0 || !collections.every(isName)) {
    throw new TypeError("collections must be an array with the names of one or more collections");
  }
  return { feed, collections: [...new Set(collections)].sort().join(",") };
}

/** Pages are compressed, and do not count against the quota of streams. A stream delivers new changes at once. */
export type Mode = "pages" | "stream";

/** Where a read starts. An empty cursor without `since` is the beginning of the feed. */
export interface Start {
  readonly cursor: string;
  readonly since?: string | undefined;
}

/** Splits a response into lines. An unfinished last line is never returned. */
class LineSplitter {
  readonly #feed: string;
  #unfinished: Uint8Array[] = [];
  #unfinishedBytes = 0;

  constructor(feed: string) {
    this.#feed = feed;
  }

  /** Returns the lines that `chunk` completes. */
  push(chunk: Uint8Array): Entry[] {
    const entries: Entry[] = [];
    let start = 0;
    for (let end; (end = chunk.indexOf(NEWLINE, start)) !== -1; start = end + 1) {
      if (this.#unfinishedBytes > 0) {
        const line = fastView(concatenate([...this.#unfinished, chunk.subarray(0, end)]));
        entries.push(parseEntry(this.#feed, line, 0, line.length));
        [this.#unfinished, this.#unfinishedBytes] = [[], 0];
      } else if (end > start) {
        entries.push(parseEntry(this.#feed, chunk, start, end));
      }
    }
    if (start < chunk.length) this.#unfinished.push(chunk.subarray(start));
    this.#unfinishedBytes += chunk.length - start;
    if (this.#unfinishedBytes > LINE_BYTES)
      throw new ProtocolError("a line of the response is longer than any line of a feed");
    return entries;
  }
}

/** A request for a feed, from when it is sent until it is cancelled. */
interface FeedRequest {
  /** The cursor that it continues from. */
  readonly cursor: string;
  readonly exchange: Promise<Exchange>;
  readonly splitter: LineSplitter;
  cancel(): void;
}

/** Each new request continues after the last complete line, so no change is skipped or repeated. */
export class FeedReader {
  /** Called whenever the reader starts to wait for a retry. */
  onRetry: (() => void) | undefined;
  readonly #transport: Transport;
  readonly #selection: Selection;
  readonly #mode: Mode;
  readonly #signal: AbortSignal;
  readonly #backoff: Backoff;
  /** The position after the last line that was received. */
  #position: Start;
  /** The cursor of the last line that `take` returned. */
  #cursor: string;
  #received: Entry[] = [];
  /** The wait for the next line, which goes on if a caller of `ready` stops waiting. */
  #receiving: Promise<void> | undefined;
  #isRetrying = false;
  #current: FeedRequest | undefined;
  /** The request for the next page, which the server prepares while the current one is being read. */
  #next: FeedRequest | undefined;

  constructor(transport: Transport, selection: Selection, mode: Mode, start: Start, signal: AbortSignal) {
    this.#transport = transport;
    this.#selection = selection;
    this.#mode = mode;
    this.#signal = signal;
    this.#backoff = mode === "stream" ? transport.backoff(Infinity) : transport.backoff();
    this.#position = start;
    this.#cursor = start.cursor;
  }

  get cursor(): string {
    return this.#cursor;
  }

  /** Whether a request has failed, and the reader is still trying to get the next line. */
  get isRetrying(): boolean {
    return this.#isRetrying;
  }

  /** Waits until `take` has a line to return. `interruption` ends the wait, but not the reader's retries. */
  async ready(interruption?: AbortSignal): Promise<void> {
    this.#signal.throwIfAborted();
    if (this.#received.length === 0) await abortable((this.#receiving ??= this.#receiveLines()), interruption);
  }

  /** Returns one or more lines, of which only the last can be a checkpoint. A promise for each line would be slow. */
  async take(interruption?: AbortSignal): Promise<Entry[]> {
    await this.ready(interruption);
    const checkpoint = this.#received.findIndex((entry) => entry.operation === "checkpoint");
    const entries = this.#received.splice(0, checkpoint === -1 ? this.#received.length : checkpoint + 1);
    this.#cursor = entries[entries.length - 1].cursor;
    return entries;
  }

  /** Closes the connections. A later `take` would open a new one. */
  close(): void {
    this.#current?.cancel();
    this.#next?.cancel();
    this.#current = this.#next = undefined;
  }

  async #receiveLines(): Promise<void> {
    try {
      while (this.#received.length === 0) {
        try {
          await this.#receive();
        } catch (error) {
          this.close();
          await this.#backoff.wait(error, this.#signal, () => {
            this.#isRetrying = true;
            this.onRetry?.();
          });
        }
      }
    } finally {
      [this.#receiving, this.#isRetrying] = [undefined, false];
    }
  }

  /** Reads one chunk, after sending a request if none is open. */
  async #receive(): Promise<void> {
    const current = (this.#current ??= this.#start(this.#position));
    const exchange = await current.exchange;
    const linkedCursor = this.#next ? undefined : exchange.nextPage()?.get("cursor");
    if (linkedCursor) this.#next = this.#start({ cursor: linkedCursor });

    const chunk = await exchange.read();
    if (!chunk) return this.#finishResponse(current);
    this.#received = current.splitter.push(fastView(chunk));
    const last = this.#received.at(-1);
    if (last) {
      this.#position = { cursor: last.cursor };
      this.#backoff.reset();
    }
  }

  #finishResponse(ended: FeedRequest): void {
    const { cursor } = this.#position;
    if (this.#mode === "stream" || cursor === ended.cursor) throw new ConnectionFailedError("the response ended early");
    // If the page was cut between two lines, its link would skip the rest of it.
    if (this.#next?.cursor !== cursor) return this.close();
    ended.cancel();
    [this.#current, this.#next] = [this.#next, undefined];
  }

  #start(start: Start): FeedRequest {
    const controller = new AbortController();
    const removeListener = onAbort(this.#signal, (reason) => controller.abort(reason));
    const exchange = this.#request(start, controller.signal);
    exchange.catch(() => undefined); // Nobody awaits a request that is cancelled.
    const cancel = (): void => {
      removeListener();
      controller.abort();
    };
    return { cursor: start.cursor, exchange, splitter: new LineSplitter(this.#selection.feed), cancel };
  }

  async #request(start: Start, signal: AbortSignal): Promise<Exchange> {
    const { feed, collections } = this.#selection;
    const path = `feed/${feed}`;
    const query = { collections, ...start };
    const request =
      this.#mode === "stream"
        ? { path, query, headers: { prefer: "stream" } }
        : { path, query: { ...query, limit: String(PAGE_ITEMS) } };
    const exchange = await this.#transport.send(request, signal);
    await exchange.expectSuccess();
    const type = exchange.headers.get("content-type") ?? "";
    if (type.startsWith("application/x-ndjson")) return exchange;
    throw new ProtocolError(`the response is not a feed: its content type is "${type}"; check the URL`);
  }
}
