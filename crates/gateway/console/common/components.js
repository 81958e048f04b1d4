// The components that only display something.

import { query } from "./api.js";
import { element, svgElement } from "./dom.js";

/** @import { Child } from "./dom.js" */
/** @typedef {"good" | "late" | "wrong" | "neutral"} Tone */

/** The outline of each icon, on a grid of 24 by 24. */
const ICONS = {
  activity: "M3 12h4l3-8 4 16 3-8h4",
  bell: "M6 17v-6a6 6 0 0 1 12 0v6l2 1H4zM10 21h4",
  clock: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18zM12 7v5l3 2",
  code: "M8 7l-5 5 5 5M16 7l5 5-5 5M13.5 5l-3 14",
  key: "M8 11a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9zM11.3 12.2L20 3.5M16.5 7l3 3",
  layers: "M12 3l9 5-9 5-9-5zM3 12.5l9 5 9-5M3 16.5l9 5 9-5",
  people: "M9 4a3.5 3.5 0 1 0 0 7 3.5 3.5 0 0 0 0-7zM3 20a6 6 0 0 1 12 0M16 4.5a3.5 3.5 0 0 1 0 6M18 15a6 6 0 0 1 3 5",
  shield: "M12 3l8 3v6c0 4-3 7.5-8 9-5-1.5-8-5-8-9V6zM8.5 12l2.5 2.5 4.5-5",
  warning: "M12 4l9.5 16h-19zM12 10v4M12 17v.1",
};

/** @typedef {keyof typeof ICONS} IconName */

/** @param {IconName} name */
export const icon = (name) =>
  svgElement(
    "svg",
    { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" },
    svgElement("path", { d: ICONS[name] }),
  );

/**
 * Shows text that a user has chosen. Its spaces are kept, and its direction does not affect its surroundings.
 * @param {string | null | undefined} value
 */
export const text = (value) => element("bdi", value);

/** @param {string | null | undefined} value */
export const code = (value) => (value ? element("code", value) : "");

/** @param {Child[]} children */
export const faint = (...children) => element("span.faint", ...children);

/** @param {Tone} tone @param {string} label */
export const badge = (tone, label) => element(`span.badge.${tone}`, label);

/** @param {number | string} value A string holds an integer that is too large for a number. */
export const number = (value) => (typeof value === "string" ? BigInt(value) : Math.round(value)).toLocaleString("en");

/** @param {number} value @param {string} singular @param {string} plural */
export const count = (value, singular, plural = `${singular}s`) =>
  `${number(value)} ${value === 1 ? singular : plural}`;

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  if (seconds < 2 * 3600) return `${number(seconds / 60)} min`;
  return seconds < 48 * 3600 ? `${number(seconds / 3600)} h` : `${number(seconds / 86400)} days`;
}

/** @param {string | null | undefined} instant An RFC 3339 time in UTC. */
export const time = (instant) =>
  instant ? element("time", { datetime: instant }, instant.slice(0, 19).replace("T", " ")) : faint("never");

/**
 * Returns the fragment that opens a page.
 * @param {string} page @param {Record<string, string | null | undefined>} parameters
 */
export const address = (page, parameters = {}) => `#${page}${query(parameters)}`;

/** @param {Child} label @param {string} page @param {Record<string, string | null | undefined>} [parameters] */
export const link = (label, page, parameters) => element("a", { href: address(page, parameters) }, label);

/** @typedef {{title: Child, description?: Child, actions?: Child[]}} Heading */

/** @param {"h1" | "h2"} level @param {Heading} heading */
const headingRow = (level, { title, description, actions = [] }) =>
  element(
    "div.heading",
    element("div", element(level, { tabindex: "-1" }, title), description && element("p", description)),
    actions.some(Boolean) && element("div.actions", ...actions),
  );

/** @param {Heading} heading */
export const pageHeading = (heading) => headingRow("h1", heading);

/** @param {Heading | null} heading @param {Child[]} children */
export const card = (heading, ...children) =>
  element("section.card", heading && headingRow("h2", heading), ...children);

/** @param {Tone} tone @param {string} title @param {Child[]} details */
export const notice = (tone, title, ...details) =>
  element(`div.notice.${tone}`, icon("warning"), element("p", element("strong", title), " ", ...details));

/** @param {string} label @param {string} value @param {Tone} tone */
export const figure = (label, value, tone = "neutral") =>
  element("div.card.figure", element("div.faint", label), element(`strong.${tone}`, value));

/** @param {Child[]} children */
export const empty = (...children) => element("p.empty", ...children);

/**
 * Shows names and their values. An entry without a value is left out.
 * @param {Record<string, Child>} entries
 */
export const properties = (entries) =>
  element(
    "dl",
    ...Object.entries(entries).map(
      ([name, value]) => value && element("div", element("dt", name), element("dd", value)),
    ),
  );

/**
 * Shows a row for each item. Where the table is too narrow, the style sheet turns each row into a labelled list.
 * @template T
 * @param {T[]} items
 * @param {Record<string, false | ((item: T) => Child | Child[])>} columns The cell for each heading. A column that is
 *   `false` is left out, and the one named `Actions` has no visible heading.
 * @param {{key?: (item: T) => string, ifEmpty?: string, layout?: "stackable" | "compact"}} options `key` identifies a
 *   row when others come and go. A `compact` table fits on any screen.
 */
export function table(items, columns, { key, ifEmpty, layout = "stackable" } = {}) {
  if (!items.length) return empty(ifEmpty);
  const shown = Object.entries(columns).flatMap(([label, cell]) => (cell ? [{ label, cell }] : []));
  const headings = shown.map(({ label }) =>
    element("th", { scope: "col", "data-label": label }, element("span", label)),
  );
  const rows = items.map((item) => {
    const cells = shown.map(({ label, cell }) =>
      element("td", { "data-label": label }, element("div", ...[cell(item)].flat())),
    );
    return element("tr", { "data-key": key?.(item) }, ...cells);
  });
  return element(
    `div.table.${layout}`,
    element("table", element("thead", element("tr", ...headings)), element("tbody", ...rows)),
  );
}
