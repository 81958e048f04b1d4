// What a client has to finish when it is closed.

import { onAbort } from "./abort.js";
import { ScrollgateError } from "./errors.js";

/** The reason with which `close` aborts the calls in progress. */
class Closed extends ScrollgateError {
  constructor() {
    super("the client is closed");
  }
}

type Cleanup = () => void | Promise<void>;

/**
 * The calls in progress and the unsent reports of one client. The scope of an iterator, or of a client from
 * `forTenant`, has a parent, which closes it too. Only unfinished work is registered, so a client or replica that is
 * dropped can be collected.
 */
export class Scope {
  readonly #parent: Scope | undefined;
  readonly #cleanups = new Set<Cleanup>();
  #isClosed = false;

  constructor(parent?: Scope) {
    this.#parent = parent;
  }

  get isClosed(): boolean {
    return this.#isClosed || (this.#parent?.isClosed ?? false);
  }

  add(cleanup: Cleanup): void {
    this.#cleanups.add(cleanup);
    this.#parent?.add(cleanup);
  }

  remove(cleanup: Cleanup): void {
    this.#cleanups.delete(cleanup);
    this.#parent?.remove(cleanup);
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    await Promise.all(Array.from(this.#cleanups, async (cleanup) => cleanup()));
  }

  /** Runs `call` with a signal that aborts when the caller's does, or when the scope is closed. */
  async run<T>(callerSignal: AbortSignal | undefined, call: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const [signal, finish] = this.#start(callerSignal);
    try {
      return await call(signal);
    } finally {
      finish();
    }
  }

  /** Does the same as `run` for an iterator. Closing the scope ends the iteration without an error. */
  iterate<T>(
    callerSignal: AbortSignal | undefined,
    call: (signal: AbortSignal) => AsyncIterable<T>,
  ): AsyncGenerator<T, void, undefined> {
    const scope = new Scope(this);
    const generator = scope.#generate(callerSignal, call);
    // A generator's own `return` waits for a pending `next`, which never ends during an outage.
    const finish = generator.return.bind(generator);
    generator.return = (value) => {
      void scope.close();
      return finish(value);
    };
    return generator;
  }

  async *#generate<T>(
    callerSignal: AbortSignal | undefined,
    call: (signal: AbortSignal) => AsyncIterable<T>,
  ): AsyncGenerator<T, void, undefined> {
    const [signal, finish] = this.#start(callerSignal);
    try {
      for await (const item of call(signal)) {
        yield item;
        signal.throwIfAborted();
      }
    } catch (error) {
      if (!(error instanceof Closed)) throw error;
    } finally {
      finish();
    }
  }

  #start(callerSignal: AbortSignal | undefined): [AbortSignal, () => void] {
    if (this.isClosed) throw new Closed();
    callerSignal?.throwIfAborted();
    const controller = new AbortController();
    const removeListener = onAbort(callerSignal, (reason) => controller.abort(reason));
    const cancel = (): void => controller.abort(new Closed());
    this.add(cancel);
    const finish = (): void => {
      removeListener();
      this.remove(cancel);
    };
    return [controller.signal, finish];
  }
}
