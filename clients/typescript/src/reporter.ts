// Tells the provider where a replica is, and whether its copy is right. No failure here ever affects reading.

import { type Comparison, differs } from "./checksum.js";
import { ACCOUNT } from "./entry.js";
import { REPORT_INTERVAL, REPORT_TIMEOUT } from "./limits.js";
import { nodeProcess } from "./node.js";
import type { Selection } from "./reader.js";
import type { Scope } from "./scope.js";
import type { Transport } from "./transport.js";

/** The reporters' `flush` functions, while they have a report waiting. They share one listener for the exit. */
const waiting = new Set<() => Promise<void>>();

function flushAll(): void {
  for (const flush of waiting) void flush();
}

function setWaiting(flush: () => Promise<void>, isWaiting: boolean): void {
  const wasEmpty = waiting.size === 0;
  if (isWaiting) waiting.add(flush);
  else waiting.delete(flush);
  if (waiting.size === 0) nodeProcess?.off?.("beforeExit", flushAll);
  else if (wasEmpty) nodeProcess?.on?.("beforeExit", flushAll);
}

export class Reporter {
  readonly #transport: Transport;
  readonly #selection: Selection;
  readonly #scope: Scope;
  /** The body of the newest report, until it is sent. */
  #unsent: string | undefined;
  #wasWrong: boolean | undefined;
  #sentAt = 0;
  #timer: ReturnType<typeof setTimeout> | undefined;
  /** Reports are sent one after another, so that an old verdict cannot arrive after a new one. */
  #sending: Promise<void> | undefined;

  constructor(transport: Transport, selection: Selection, scope: Scope) {
    this.#transport = transport;
    this.#selection = selection;
    this.#scope = scope;
  }

  /** Sends a report now if its verdict is new or the interval has passed, and otherwise when it has. */
  report(cursor: string, comparisons: Comparison[]): void {
    const feeds = comparisons.map(({ collection, actual, expected }) => ({ collection, ...actual, expected }));
    const isAccount = this.#selection.feed === ACCOUNT;
    this.#unsent = JSON.stringify(isAccount ? { cursor, feeds } : { cursor, ...feeds[0], collection: undefined });
    this.#scope.add(this.#flush);

    const isWrong = comparisons.some(differs);
    const delay = isWrong === this.#wasWrong ? this.#sentAt + REPORT_INTERVAL - performance.now() : 0;
    this.#wasWrong = isWrong;
    if (delay <= 0) {
      void this.#flush();
    } else if (this.#timer === undefined) {
      this.#timer = setTimeout(() => void this.#flush(), delay);
      // The timer must not keep Node running. The report is sent just before the exit instead.
      (this.#timer as { unref?(): void }).unref?.();
      setWaiting(this.#flush, true);
    }
  }

  readonly #flush = async (): Promise<void> => {
    while (this.#sending) await this.#sending;
    clearTimeout(this.#timer);
    this.#timer = undefined;
    setWaiting(this.#flush, false);
    if (this.#unsent === undefined) return;

    this.#sentAt = performance.now();
    this.#sending = this.#send(this.#unsent);
    this.#unsent = undefined;
    await this.#sending;
    this.#sending = undefined;
    if (this.#unsent === undefined) this.#scope.remove(this.#flush);
  };

  async #send(body: string): Promise<void> {
    const { feed, collections } = this.#selection;
    const request = {
      path: `feed/${feed}/report`,
      query: { collections },
      headers: { "content-type": "application/json" },
      body,
    };
    try {
      (await this.#transport.send(request, AbortSignal.timeout(REPORT_TIMEOUT))).close();
    } catch {
      // The next report replaces this one.
    }
  }
}
