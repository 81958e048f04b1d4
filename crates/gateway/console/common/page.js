// How every page loads its data, keeps it fresh, and says when it is stale.
//
// All data is polled with short requests. A browser opens only six connections to a server for all of its tabs, so a
// stream or a long poll in each tab would soon leave none for anything else.

import { notice, time } from "./components.js";
import { element, update } from "./dom.js";
import { Resource } from "./resource.js";

/** @import { Api } from "./api.js" */
/** @import { Render } from "./resource.js" */

const DEFAULT_INTERVAL_MS = 3000;

export class Page {
  #controller = new AbortController();
  /** @type {Resource<any>[]} */
  #resources = [];
  /** The functions that end the pollers' pauses. @type {Set<() => void>} */
  #wakers = new Set();
  #refreshes = 0;
  /** Says why the page's data is stale, for as long as it is. */
  banner = element("div.banner", { role: "alert" });

  /** @param {Api} api @param {URLSearchParams} parameters The parameters in the URL's fragment. */
  constructor(api, parameters = new URLSearchParams()) {
    const { signal } = this.#controller;
    this.api = api.with({ signal });
    this.parameters = parameters;
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh(), { signal });
  }

  /**
   * Repeats `load` until the page is closed.
   * @template T @param {() => Promise<T>} load
   */
  poll(load, { interval = DEFAULT_INTERVAL_MS } = {}) {
    const resource = new Resource(load);
    this.#resources.push(resource);
    resource.subscribe(() => this.#updateBanner());
    void this.#repeat(interval, () => resource.reload());
    return resource;
  }

  /**
   * Polls `load`, and returns one panel that shows the result.
   * @template T @param {() => Promise<T>} load @param {Render<T>} render @param {{interval?: number}} [options]
   */
  live(load, render, options) {
    return this.poll(load, options).panel(render);
  }

  /** Loads all data again, without waiting for the intervals. */
  refresh() {
    this.#refreshes += 1;
    for (const wake of this.#wakers) wake();
  }

  /** Stops all polling. */
  close() {
    this.#controller.abort();
    this.refresh();
  }

  /** @param {number} interval @param {() => Promise<void>} job */
  async #repeat(interval, job) {
    while (!this.#controller.signal.aborted) {
      const refreshes = this.#refreshes;
      await job();
      // A request that began before a refresh may have missed the change that the refresh was for.
      if (refreshes === this.#refreshes) await this.#pause(interval);
    }
  }

  /**
   * Waits for `interval` or for a refresh. A hidden tab waits until it is visible again.
   * @param {number} interval @returns {Promise<void>}
   */
  #pause(interval) {
    return new Promise((resolve) => {
      const timer = setTimeout(() => document.hidden || wake(), interval);
      const wake = () => {
        clearTimeout(timer);
        this.#wakers.delete(wake);
        resolve();
      };
      this.#wakers.add(wake);
    });
  }

  #updateBanner() {
    const failing = this.#resources.filter(
      ({ problem, loaded, hasPlaceholder }) => problem && (loaded || !hasPlaceholder),
    );
    const problems = [...new Set(failing.map(({ problem }) => problem))].join(" ");
    const [oldest] = failing.flatMap(({ loaded }) => loaded?.time ?? []).sort();
    const title = `Some data on this page is ${oldest ? "stale" : "missing"}.`;
    const age = oldest && element("span", " Last updated ", time(oldest), " UTC.");
    update(this.banner, problems && notice("late", title, problems, age, " Retrying automatically."));
  }
}
