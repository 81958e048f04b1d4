// The chart of the changes that are written and served each second.

import { card, count, faint, number } from "../common/components.js";
import { element, svgElement } from "../common/dom.js";
import { sum } from "./health.js";

/** @import { Health } from "./health.js" */

const WINDOW_MS = 60_000;

export class Throughput {
  /** The rates of the last minute, oldest first. @type {{at: number, written: number, served: number}[]} */
  #points = [];
  /** @type {Health & {at: number} | undefined} */
  #previous;

  /** The latest number of changes written in a second. It is known from the second sample on. */
  get written() {
    return this.#points.at(-1)?.written;
  }

  /** @param {Health} health */
  record(health) {
    const at = performance.now();
    const before = this.#previous;
    this.#previous = { ...health, at };
    if (!before) return;
    const seconds = (at - before.at) / 1000;
    // A lane whose sequence is unknown in either sample has no positive increase, and so is left out.
    const increases = health.lanes.map(
      ({ lane, sequence }) => (sequence ?? 0) - (before.lanes[lane]?.sequence ?? Infinity),
    );
    const written = sum(increases.filter((increase) => increase > 0));
    // Behind a load balancer, two samples can come from different gateways, whose counters cannot be compared.
    const served = health.node === before.node ? health.served_changes - before.served_changes : 0;
    const point = { at, written: written / seconds, served: served / seconds };
    this.#points = [...this.#points, point].filter((kept) => at - kept.at <= WINDOW_MS);
  }

  card() {
    const top = Math.max(2, ...this.#points.flatMap(({ written, served }) => [written, served]));
    const end = this.#previous?.at ?? 0;
    const line = (/** @type {"written" | "served"} */ series) => {
      const points = this.#points.map(
        (point) => `${100 - (100 * (end - point.at)) / WINDOW_MS},${100 - (100 * point[series]) / top}`,
      );
      return svgElement("polyline", { class: series, points: points.join(" ") });
    };
    const attributes = { class: "chart", viewBox: "0 -2 100 104", preserveAspectRatio: "none", "aria-hidden": "true" };
    return card(
      {
        title: "Changes a second",
        description: `${count(this.#previous?.streams ?? 0, "stream")} open on this gateway.`,
        actions: [element("span.written", "● written"), element("span.served", "● served here")],
      },
      element(
        "div",
        element("small", faint(number(top))),
        svgElement("svg", attributes, line("served"), line("written")),
        element("small.axis", faint("a minute ago"), faint("now")),
      ),
    );
  }
}
