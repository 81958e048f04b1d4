// The live tail of a feed, and the lookup of one object.

import { button, codeBlock, field, form, input, openDialog, valueOf } from "./actions.js";
import { ApiError, query } from "./api.js";
import { badge, card, code, empty, notice, properties, table, time } from "./components.js";
import { element, update } from "./dom.js";
import { jsonBlock, jsonPreview, rawMembers } from "./json.js";

/** @import { Api } from "./api.js" */
/** @import { Page } from "./page.js" */
/** @typedef {ReturnType<typeof parseChange>} Change */

/** How many of the newest changes the tail shows. */
const TAIL_CHANGES = 20;

/**
 * Parses a line of a feed. `object`, `meta` and `sequence` keep their original text.
 * @param {string} line
 */
function parseChange(line) {
  /** @type {{cursor: string, operation: string, object_id: string, time: string, version?: string, origin?: string, erase?: true}} */
  const fields = JSON.parse(line);
  const raw = rawMembers(line);
  return { ...fields, sequence: raw.get("sequence"), object: raw.get("object"), meta: raw.get("meta") };
}

const splitLines = (/** @type {string} */ text) => text.split("\n").filter(Boolean);
const isChange = (/** @type {Change} */ { operation }) => operation !== "checkpoint";

/** @param {Change} change */
const operationBadge = ({ operation, erase }) =>
  badge(operation === "delete" ? "late" : "good", erase ? "erase" : operation);

/** @param {Change} change */
const changeDetails = (change) => [
  properties({
    Id: code(change.object_id),
    Operation: operationBadge(change),
    Version: code(change.version) || "none",
    Sequence: change.sequence,
    "Time (UTC)": time(change.time),
    Origin: change.origin,
  }),
  change.object && codeBlock("Object", change.object, jsonBlock(change.object)),
  change.meta && codeBlock("Meta", change.meta, jsonBlock(change.meta)),
];

/** The newest changes of a feed, and the cursor after them. A failed request leaves both as they are. */
class Tail {
  /** Newest first. @type {Change[]} */
  changes = [];
  cursor = "now";
  isBehind = false;
  isPaused = false;
  /** Whether the tail had to start again, and so may have missed changes. */
  hasGap = false;

  /** @param {Api} api @param {string} path */
  constructor(api, path) {
    this.api = api;
    this.path = path;
  }

  /** Reads the next page. @returns {Promise<this>} */
  async advance() {
    if (this.isPaused) return this;
    const { cursor } = this;
    try {
      const { text, nextCursor } = await this.api.request("GET", this.path + query({ cursor, limit: "10000" }));
      if (this.cursor !== cursor) return this;
      // One more line than is shown, because the last one may be a checkpoint.
      const lines = splitLines(text)
        .slice(-TAIL_CHANGES - 1)
        .map(parseChange);
      for (const change of lines.filter(isChange)) this.#add(change);
      this.cursor = lines.at(-1)?.cursor ?? nextCursor ?? cursor;
      this.isBehind = nextCursor !== null;
      return this;
    } catch (error) {
      const isCursorRefused = error instanceof ApiError && [400, 410].includes(error.status);
      if (!isCursorRefused || cursor === "now") throw error;
      this.skipToEnd();
      this.hasGap = true;
      return this.advance();
    }
  }

  /** An erasure also takes its object's earlier changes off the screen. @param {Change} change */
  #add(change) {
    const kept = this.changes.filter(({ object_id }) => !change.erase || object_id !== change.object_id);
    this.changes = [change, ...kept].slice(0, TAIL_CHANGES);
  }

  skipToEnd() {
    this.cursor = "now";
    this.changes = [];
  }
}

/** @param {Tail} tail @param {boolean} isStale */
function tailState(tail, isStale) {
  if (isStale) return badge("late", "reconnecting");
  if (tail.isPaused) return badge("neutral", "paused");
  return tail.isBehind ? badge("late", "catching up") : badge("good", "live");
}

/** @param {Change} change */
function detailsButton(change) {
  const open = () =>
    openDialog("Change", (close) => [...changeDetails(change), element("div.actions", button("Close", close))]);
  return button("Details", open, { style: "small", description: `Details of change ${change.sequence}` });
}

/** @param {Change[]} changes */
const changesTable = (changes) =>
  table(
    changes,
    {
      Sequence: ({ sequence }) => sequence,
      "Time (UTC)": (change) => time(change.time),
      Operation: operationBadge,
      Id: ({ object_id }) => code(object_id),
      Object: ({ object }) => object && jsonPreview(object),
      Meta: changes.some(({ meta }) => meta) && (({ meta }) => meta && jsonPreview(meta)),
      Actions: detailsButton,
    },
    { key: ({ cursor }) => cursor, ifEmpty: "Waiting for the next change." },
  );

/**
 * Shows a feed's changes as they arrive. After any interruption it continues from its cursor.
 * @param {Page} page @param {Api} api The client for the tenant's routes. @param {string} collection
 */
export function tailCard(page, api, collection) {
  const tail = new Tail(api, `feed/${encodeURIComponent(collection)}`);
  const control = (/** @type {string} */ label, /** @type {() => unknown} */ change) => {
    const apply = () => {
      change();
      page.refresh();
    };
    return button(label, apply, { style: "small" });
  };
  const render = (/** @type {Tail} */ { changes, isBehind, isPaused, hasGap }, /** @type {boolean} */ isStale) => [
    element(
      "div.toolbar",
      tailState(tail, isStale),
      control(isPaused ? "Resume" : "Pause", () => (tail.isPaused = !isPaused)),
      isBehind && control("Skip to the end", () => tail.skipToEnd()),
      hasGap && control("Dismiss the notice", () => (tail.hasGap = false)),
    ),
    hasGap &&
      notice(
        "late",
        "Changes may be missing.",
        "The cursor expired, so the tail started again at the end of the feed.",
      ),
    element("div.tail", changesTable(changes)),
  ];
  const heading = {
    title: `Live tail of ${collection}`,
    description: `The latest ${TAIL_CHANGES} changes since this page was opened.`,
  };
  return card(
    heading,
    page.live(() => tail.advance(), render, { interval: 1000 }),
  );
}

/** @param {Api} api The client for the tenant's routes. @param {string} collection */
export function lookupCard(api, collection) {
  const result = element("div.stack.result", { role: "status" });
  const lookUp = async (/** @type {FormData} */ values) => {
    update(result);
    const path = `feed/${encodeURIComponent(collection)}/objects${query({ id: valueOf(values, "id") })}`;
    const change = splitLines((await api.request("GET", path)).text)
      .map(parseChange)
      .find(isChange);
    update(result, ...(change ? changeDetails(change) : [empty("This feed has no object with that id.")]));
  };
  const fields = [field("Object id", input("id", { required: true }))];
  const search = form({ fields, submit: "Look up", style: "plain", action: lookUp });
  return card({ title: `Find an object in ${collection}` }, element("div.inline", search), result);
}
