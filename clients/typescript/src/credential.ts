// The credential of a client or producer, and its renewal.

/** A key or token, or a function that returns one. The function is called before the first request, and after a 401. */
export type Credential = string | (() => string | Promise<string>);

/** Checks a credential here, because the error that `fetch` throws for a bad header would quote it. */
function authorization(credential: unknown): string {
  if (typeof credential !== "string" || credential.trim() === "")
    throw new TypeError("the credential is missing or not a string");
  if (!/^[ -~]+$/.test(credential.trim()))
    throw new TypeError("the credential has a character that is not printable ASCII");
  return `Bearer ${credential.trim()}`;
}

/** Holds the value of the `Authorization` header, in private fields that `console.log` does not show. */
export class Authorization {
  readonly #renew: Exclude<Credential, string> | undefined;
  #current: Promise<string> | undefined;

  constructor(credential: Credential) {
    if (typeof credential === "function") this.#renew = credential;
    else this.#current = Promise.resolve(authorization(credential));
  }

  /** Returns the header's value. Concurrent requests share one call of the function. */
  get(): Promise<string> {
    if (!this.#current) {
      const renew = this.#renew;
      const renewed = (async () => authorization(await renew?.()))();
      renewed.catch(() => this.discard(renewed));
      this.#current = renewed;
    }
    return this.#current;
  }

  /** Forgets a result of `get`, unless it has been replaced already. Returns whether `get` can give another. */
  discard(refused: Promise<string>): boolean {
    if (this.#renew && this.#current === refused) this.#current = undefined;
    return this.#renew !== undefined;
  }
}
