// One HTTP request and its response, with a timeout on every wait for the network.

import { onAbort } from "./abort.js";
import {
  ApiError,
  ConnectionFailedError,
  CursorExpiredError,
  FeedLoadingError,
  InvalidRequestError,
  NotFoundError,
  ProtocolError,
  RateLimitedError,
  UnauthorizedError,
  UnavailableError,
} from "./errors.js";
import { isObject, type JsonObject } from "./json.js";
import { DOCUMENT_BYTES, MAX_TIMER } from "./limits.js";
import { retryAfter } from "./retry.js";
import { concatenate, decode } from "./utf8.js";

/** The members that Node adds to a network error. */
interface NetworkError extends Error {
  code?: string;
  syscall?: string;
  /** The failure of each address, if the host has several. */
  errors?: unknown[];
}

/** Returns the innermost cause of an error from `fetch`, which is the most specific. */
function rootCause(error: unknown): Partial<NetworkError> {
  const { cause, errors } = (error ?? {}) as Partial<NetworkError>;
  const inner = cause ?? errors?.[0];
  return inner ? rootCause(inner) : (error ?? {});
}

/** Returns whether the failure came before any of the request was sent. Browsers do not tell. */
export function neverConnected(error: ConnectionFailedError): boolean {
  const { syscall, code = "", message } = rootCause(error);
  const isRefusedLocally = message === "bad port" || /CONNECT_TIMEOUT|CERT|WRONG_VERSION_NUMBER/.test(code);
  return syscall === "connect" || syscall === "getaddrinfo" || isRefusedLocally;
}

function errorClass(status: number, code: string): typeof ApiError {
  // The code decides here, because a proxy's 410 must not make a replica discard its rows.
  if (code === "cursor_expired") return CursorExpiredError;
  if (code === "feed_loading") return FeedLoadingError;
  if (status === 400 || status === 413) return InvalidRequestError;
  if (status === 401) return UnauthorizedError;
  if (status === 404) return NotFoundError;
  if (status === 429) return RateLimitedError;
  return status >= 500 ? UnavailableError : ApiError;
}

/** A request in progress. Call `close` unless `json` or `problem` has read the body. */
export class Exchange {
  status = 0;
  headers = new Headers();
  readonly #origin: string;
  readonly #idleTimeout: number;
  readonly #controller = new AbortController();
  readonly #removeListener: (() => void) | undefined;
  #body: ReadableStreamDefaultReader<Uint8Array> | undefined;

  constructor(origin: string, idleTimeout: number, signal: AbortSignal) {
    this.#origin = origin;
    this.#idleTimeout = idleTimeout;
    this.#removeListener = onAbort(signal, (reason) => this.#abort(reason));
  }

  /** Sends the request, and waits for the response's headers. */
  async start(send: (signal: AbortSignal) => Promise<Response>): Promise<void> {
    const response = await this.#wait(() => send(this.#controller.signal));
    this.status = response.status;
    this.headers = response.headers;
    this.#body = response.body?.getReader();
  }

  /** Returns the query of the next page. The server's link has no path, but a proxy may add other links. */
  nextPage(): URLSearchParams | undefined {
    const query = /<\?([^>]*)>/.exec(this.headers.get("link") ?? "")?.[1];
    return query === undefined ? undefined : new URLSearchParams(query);
  }

  /** Returns the next part of the body, or `undefined` at its end. */
  async read(): Promise<Uint8Array | undefined> {
    return (await this.#wait(async () => this.#body?.read()))?.value;
  }

  /** Reads the body, which must be a JSON object. */
  async json(): Promise<JsonObject> {
    const parts: Uint8Array[] = [];
    try {
      for (let size = 0, part; size <= DOCUMENT_BYTES && (part = await this.read()); size += part.length)
        parts.push(part);
    } finally {
      this.close();
    }
    try {
      const document: unknown = JSON.parse(decode(concatenate(parts)));
      if (isObject(document)) return document;
    } catch {
      // A proxy can end a response early without any sign of it in the framing.
      if (this.headers.get("content-type")?.includes("json")) throw new ConnectionFailedError("the response was cut");
    }
    throw new ProtocolError(`the response from ${this.#origin} is not scrollgate's; check the URL`);
  }

  /** Reads the body of an error response. The status is usually enough to act on, so a bad body counts as empty. */
  async problem(): Promise<JsonObject> {
    try {
      return await this.json();
    } catch (error) {
      // Only the body tells an expired cursor from a proxy's 410, so the request has to be repeated.
      if (this.status === 410 && error instanceof ConnectionFailedError) throw error;
      return {};
    }
  }

  /** Returns the error for the response's status and `body`. */
  errorFrom(body: JsonObject): ApiError {
    const code = typeof body.code === "string" ? body.code : "";
    // A browser reports a redirect as status 0.
    const fallback =
      this.status < 400 ? "answered with a redirect or another unexpected status" : "answered with an error";
    const detail = typeof body.detail === "string" ? body.detail : `${this.#origin} ${fallback}`;
    return new (errorClass(this.status, code))(this.status, code, detail, retryAfter(this.headers));
  }

  /** Throws the response's error unless its status is 200. */
  async expectSuccess(): Promise<void> {
    if (this.status !== 200) throw this.errorFrom(await this.problem());
  }

  /** Closes the connection if the body has not been read to its end. */
  close(): void {
    this.#abort();
  }

  #abort(reason?: unknown): void {
    this.#removeListener?.();
    this.#controller.abort(reason);
    // Node's `fetch` can lose its link to the signal once the request has been garbage collected.
    this.#body?.cancel().catch(() => undefined);
  }

  /** The timer runs only during the wait, so a slow caller is never mistaken for a silent server. */
  async #wait<T>(operation: () => Promise<T>): Promise<T> {
    const { signal } = this.#controller;
    signal.throwIfAborted();
    const timeOut = (): void =>
      this.#abort(new ConnectionFailedError(`${this.#origin} sent nothing for ${this.#idleTimeout} ms`));
    const timer = setTimeout(timeOut, Math.min(this.#idleTimeout, MAX_TIMER));
    try {
      const result = await operation();
      signal.throwIfAborted();
      return result;
    } catch (cause) {
      this.#abort(
        new ConnectionFailedError(`the connection to ${this.#origin} failed: ${rootCause(cause).message}`, { cause }),
      );
      // This is the first reason, if the failure came from an earlier abort.
      throw signal.reason;
    } finally {
      clearTimeout(timer);
    }
  }
}
