// The admin routes. URLs are relative, so the console works behind a path prefix.

import { showProblem } from "./dom.js";

export class Api {
  /** @param {string} token @param {AbortSignal} signal Ends all calls when the page is left. */
  constructor(token, signal) {
    this.token = token;
    this.signal = signal;
  }

  /** @param {string} path @param {RequestInit} options */
  async send(path, { headers, ...options } = {}) {
    const response = await fetch(`admin/${path}`, { ...options, signal: this.signal, headers: { ...headers, Authorization: `Bearer ${this.token}` } });
    if (response.ok) return response;
    const problem = await response.json().catch(() => ({}));
    throw new Error(problem.detail ?? `The gateway answered ${response.status}.`);
  }

  /** @param {string} path @param {RequestInit} options @returns {Promise<any>} */
  async json(path, options = {}) {
    return (await this.send(path, options)).json();
  }

  /**
   * One page of a list, and the next one's cursor.
   * @param {string} name @param {URLSearchParams} parameters
   * @returns {Promise<[any[], string | null]>}
   */
  async page(name, parameters) {
    const response = await this.send(`${name}?limit=100&${parameters}`);
    const next = new URLSearchParams(response.headers.get("link")?.match(/<(.*)>/)?.[1]);
    return [(await response.json())[name], next.get("cursor")];
  }

  /** @param {string} path @param {(lines: string[]) => void} onLines */
  async stream(path, onLines) {
    const { body } = await this.send(path, { headers: { Prefer: "stream" } });
    const reader = /** @type {ReadableStream} */ (body).pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
      const lines = (rest + chunk.value).split("\n");
      rest = lines.pop() ?? "";
      onLines(lines);
    }
  }

  /** Runs `job` now, and a second after each of its ends. @param {() => Promise<void>} job */
  async repeat(job) {
    for (let failed = false; !this.signal.aborted; await new Promise((wake) => setTimeout(wake, 1000))) {
      try {
        await job();
        if (failed) showProblem(null);
        failed = false;
      } catch (error) {
        failed = true;
        showProblem(error);
      }
    }
  }
}
