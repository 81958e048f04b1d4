// The table of consumers: how far behind each one is, and whether its copy is right.

import { badge, card, code, count, duration, faint, properties, table, text, time } from "./components.js";
import { element } from "./dom.js";

/** @import { Child } from "./dom.js" */
/**
 * @typedef {object} Consumer
 * @property {string} tenant
 * @property {string} key_id
 * @property {string} collection
 * @property {string} last_read
 * @property {number} changes_behind
 * @property {number} seconds_behind
 * @property {keyof typeof COPY_TONES} copy
 */

const COPY_TONES = /** @type {const} */ ({ verified: "good", wrong: "wrong", unknown: "neutral" });
/** A consumer that polls is normally a little behind, so only a longer delay is highlighted. */
const LATE_SECONDS = 300;

export const isLate = (/** @type {Consumer} */ consumer) => consumer.seconds_behind >= LATE_SECONDS;

/** @param {Consumer} consumer */
function behindCell(consumer) {
  if (!consumer.changes_behind) return faint("up to date");
  const delay = `${count(consumer.changes_behind, "change")}, ${duration(consumer.seconds_behind)}`;
  return isLate(consumer) ? badge("late", delay) : delay;
}

/**
 * @param {Consumer[]} consumers
 * @param {{ifEmpty: string, tenantLink?: (tenant: string, collection: string) => Child, labels?: Map<string, string | null>}} options
 *   `tenantLink` adds a column for the tenant. `labels` has the label of each key.
 */
export const consumersTable = (consumers, { ifEmpty, tenantLink, labels }) =>
  table(
    consumers,
    {
      Tenant: tenantLink ? ({ tenant, collection }) => tenantLink(tenant, collection) : false,
      Key: ({ key_id }) => [labels?.get(key_id) && element("div", text(labels.get(key_id))), code(key_id)],
      Collection: ({ collection }) => collection,
      "Last read (UTC)": ({ last_read }) => time(last_read),
      Behind: behindCell,
      Copy: ({ copy }) => badge(COPY_TONES[copy], copy),
    },
    { key: ({ tenant, key_id, collection }) => JSON.stringify([tenant, key_id, collection]), ifEmpty },
  );

export const copyLegend = () =>
  card(
    {
      title: "How copies are checked",
      description: "A consumer reports the count and checksum of its copy. Being behind never makes a copy wrong.",
    },
    properties({
      Verified: "The copy had exactly the feed's objects at its last report.",
      Wrong: element(
        "span",
        "The copy differed. Rebuild it, or repair a mirror with ",
        code("scrollgate verify --repair"),
        ".",
      ),
      Unknown: "The consumer does not report. The mirror, the relay and the client libraries do.",
    }),
  );
