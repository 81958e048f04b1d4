// Waiting in ways that an `AbortSignal` ends, and that leave no timer or listener behind.

/** Calls `listener` when the signal aborts, or now if it has. Returns a function that removes the listener. */
export function onAbort(signal: AbortSignal | undefined, listener: (reason: unknown) => void): () => void {
  const call = (): void => listener(signal?.reason);
  if (signal?.aborted) call();
  else signal?.addEventListener("abort", call, { once: true });
  return () => signal?.removeEventListener("abort", call);
}

/** Waits for `promise`, but fails with the signal's reason as soon as the signal aborts. */
export function abortable<T>(promise: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  return new Promise((resolve, reject) => {
    const removeListener = onAbort(signal, reject);
    void promise.then(resolve, reject).finally(removeListener);
  });
}

export async function sleep(milliseconds: number, signal: AbortSignal): Promise<void> {
  let timer: ReturnType<typeof setTimeout> | undefined;
  try {
    await abortable(new Promise((resolve) => (timer = setTimeout(resolve, milliseconds))), signal);
  } finally {
    clearTimeout(timer);
  }
}

/** Runs jobs one at a time, in the order of the calls. */
export class Mutex {
  #last: Promise<unknown> = Promise.resolve();

  /** The signal cancels only the wait. A job that has started must watch the signal itself. */
  run<T>(signal: AbortSignal, job: () => Promise<T>): Promise<T> {
    const previous = this.#last;
    const result = abortable(previous, signal).then(job);
    this.#last = Promise.allSettled([previous, result]).then(() => undefined);
    return result;
  }
}
