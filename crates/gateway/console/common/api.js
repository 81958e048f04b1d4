// The HTTP client of both apps.

import { parseJson } from "./json.js";

/** The listener's root. It is derived from this file's URL, so it includes any path prefix that a proxy adds. */
const ROOT = new URL("../../", import.meta.url);
/** It exceeds the time for which a gateway waits for another shard, so that the gateway's explanation arrives. */
const TIMEOUT_MS = 15_000;

/** A request that has failed. `status` is 0 if there was no response. */
export class ApiError extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {Response} response @param {string} body */
function describeFailure({ status, headers }, body) {
  if (!headers.get("content-type")?.includes("problem+json")) {
    return `The server cannot be reached: a proxy answered with status ${status}.`;
  }
  const { detail } = JSON.parse(body);
  return `${detail.charAt(0).toUpperCase()}${detail.slice(1)}.`;
}

/**
 * Returns a query string with its `?`, without the parameters that are empty.
 * @param {Record<string, string | null | undefined>} parameters
 */
export function query(parameters) {
  const search = new URLSearchParams();
  for (const [name, value] of Object.entries(parameters)) if (value) search.set(name, value);
  return search.size ? `?${search}` : "";
}

/**
 * @typedef {object} ApiOptions
 * @property {string} token
 * @property {string} [prefix] The start of every path, such as `admin/`.
 * @property {Record<string, string>} [headers]
 * @property {AbortSignal} [signal] Aborts reads. A change always runs to its end, so that its result is not lost.
 * @property {() => void} [onUnauthorized] Called when the server refuses the token.
 */

export class Api {
  #options;

  /** @param {ApiOptions} options */
  constructor(options) {
    this.#options = options;
  }

  /** @param {Partial<ApiOptions>} changes */
  with(changes) {
    return new Api({ ...this.#options, ...changes });
  }

  /**
   * Sends a request, and reads the whole response. Throws an `ApiError` unless it has succeeded.
   * @param {string} method @param {string} path @param {object} [body]
   */
  async request(method, path, body) {
    const { token, prefix = "", headers, signal } = this.#options;
    // `fetch` would refuse such a token with an error that looks like a network failure.
    if (/[^ -~]/.test(token)) throw this.#refusal(401, "The token is not valid.");
    const isRead = method === "GET";
    const timeout = AbortSignal.timeout(TIMEOUT_MS);
    let response, text;
    try {
      response = await fetch(new URL(prefix + path, ROOT), {
        method,
        headers: { ...headers, Authorization: `Bearer ${token}`, ...(body && { "Content-Type": "application/json" }) },
        body: JSON.stringify(body),
        cache: "no-store",
        signal: isRead && signal ? AbortSignal.any([signal, timeout]) : timeout,
      });
      text = await response.text();
    } catch {
      const cause = timeout.aborted ? "The server is not answering." : "The server cannot be reached.";
      throw new ApiError(0, isRead ? cause : `${cause} The change may have been made, so check before you repeat it.`);
    }
    if (!response.ok) throw this.#refusal(response.status, describeFailure(response, text));
    const next = new URLSearchParams(response.headers.get("link")?.match(/<(.*)>/)?.[1]);
    return { text, nextCursor: next.get("cursor") };
  }

  /** @param {number} status @param {string} message */
  #refusal(status, message) {
    if (status === 401) this.#options.onUnauthorized?.();
    return new ApiError(status, message);
  }

  /** @param {string} path */
  async get(path) {
    return parseJson((await this.request("GET", path)).text);
  }

  /** @param {string} path @param {object} body */
  async post(path, body) {
    return parseJson((await this.request("POST", path, body)).text);
  }

  /** @param {string} list The path of the list. @param {string} id */
  async delete(list, id) {
    await this.request("DELETE", `${list}/${encodeURIComponent(id)}`);
  }
}
