// Sends authenticated requests to one listener.

import { abortable } from "./abort.js";
import { Authorization, type Credential } from "./credential.js";
import { Exchange } from "./exchange.js";
import { IDLE_TIMEOUT, RETRY_FOR } from "./limits.js";
import { checkNumber, type ConnectionOptions } from "./options.js";
import { Backoff } from "./retry.js";

export interface Request {
  /** The path after the base URL, without a leading slash. */
  path: string;
  query?: Record<string, string | undefined>;
  headers?: Record<string, string>;
  /** A request with a body is a POST. */
  body?: string | Blob;
}

/** Returns the URL with one trailing slash. No message quotes it, because it may be a credential in the wrong place. */
function baseUrl(url: string | URL): URL {
  let base: URL;
  try {
    // A web page may give a path on its own origin.
    base = String(url).startsWith("/") ? new URL(url, globalThis.location.href) : new URL(url);
  } catch {
    throw new TypeError("the URL must start with https:// or http://");
  }
  if (!/^https?:$/.test(base.protocol)) throw new TypeError("the URL must start with https:// or http://");
  if (base.username || base.password || base.search)
    throw new TypeError("the URL must not have a user, a password or a query");
  base.pathname = base.pathname.replace(/\/*$/, "/");
  return base;
}

export class Transport {
  readonly #base: URL;
  readonly #authorization: Authorization;
  readonly #options: ConnectionOptions;
  readonly #headers: Record<string, string>;

  private constructor(
    base: URL,
    authorization: Authorization,
    options: ConnectionOptions,
    headers: Record<string, string>,
  ) {
    this.#base = base;
    this.#authorization = authorization;
    this.#options = options;
    this.#headers = headers;
  }

  static create(url: string | URL, credential: Credential, options: ConnectionOptions): Transport {
    checkNumber("retryFor", options.retryFor, 0);
    checkNumber("idleTimeout", options.idleTimeout, 1);
    return new Transport(baseUrl(url), new Authorization(credential), { ...options }, {});
  }

  /** Returns a transport that shares this one's credential, and reads one tenant of a partner key. */
  forTenant(tenant: string): Transport {
    return new Transport(this.#base, this.#authorization, this.#options, {
      "scrollgate-tenant": encodeURIComponent(tenant),
    });
  }

  backoff(defaultRetryFor = RETRY_FOR): Backoff {
    return new Backoff(this.#options.retryFor ?? defaultRetryFor, this.#options.onRetry);
  }

  /** Sends a request, and returns the response whatever its status. After a 401, it tries one renewed credential. */
  async send({ path, query = {}, headers, body }: Request, signal: AbortSignal): Promise<Exchange> {
    const url = new URL(path, this.#base);
    for (const [name, value] of Object.entries(query)) if (value) url.searchParams.set(name, value);
    const { fetch = globalThis.fetch, idleTimeout = IDLE_TIMEOUT } = this.#options;

    for (let isRenewed = false; ; isRenewed = true) {
      const authorization = this.#authorization.get();
      const init: RequestInit = {
        method: body === undefined ? "GET" : "POST",
        headers: { ...this.#headers, ...headers, authorization: await abortable(authorization, signal) },
        body,
        redirect: "manual",
      };
      const exchange = new Exchange(url.origin, idleTimeout, signal);
      await exchange.start((exchangeSignal) => fetch(url.href, { ...init, signal: exchangeSignal }));
      if (exchange.status !== 401 || !this.#authorization.discard(authorization) || isRenewed) return exchange;
      exchange.close();
    }
  }
}
