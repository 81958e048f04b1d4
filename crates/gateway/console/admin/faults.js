// The overview's cards for topic faults, damaged feeds and sources. Each is shown only while it has something to list.

import { badge, card, code, faint, number, table, text, time } from "../common/components.js";
import { tenantLink } from "./operator.js";

/** @param {{topic: string, fault: string, detail: string}[]} faults */
export const topicsCard = (faults) =>
  card(
    { title: "Topics" },
    table(faults, {
      Topic: ({ topic }) => code(topic),
      Fault: ({ fault }) => badge(fault === "extra_partitions" ? "late" : "wrong", fault),
      "What to do": ({ detail }) => detail,
    }),
  );

/** @param {{count: number, checksum: string} | null} tally */
const tallyCell = (tally) => code(tally && `${tally.count} · ${tally.checksum}`);

/** @param {any[]} damage The entries of `/admin/damage`. */
export const damageCard = (damage) =>
  card(
    { title: "Damage", description: "To end a quarantine, empty the feed and send it again." },
    table(damage, {
      Tenant: ({ tenant, collection, lane }) => tenantLink(tenant, collection) || `all of lane ${lane}`,
      Collection: ({ collection }) => collection,
      State: ({ state }) => badge(state === "ended" ? "good" : "wrong", state),
      "Found (UTC)": ({ found_at, cause }) => (found_at ? time(found_at) : cause),
      "The writer's checkpoint": ({ recorded }) => tallyCell(recorded),
      "The objects add up to": ({ found }) => tallyCell(found),
    }),
  );

const mebibytes = (/** @type {number} */ bytes) => `${number(bytes / 2 ** 20)} MiB`;

/** @param {any} source An entry of `/admin/sources` for a PostgreSQL source. */
function databaseActivity({ postgres: { snapshot, waiting_for, blocking_pids } }) {
  const activities = [
    snapshot &&
      `snapshot: ${number(snapshot.rows)} of about ${number(snapshot.estimated_rows)} rows (${snapshot.reason})`,
    waiting_for && `waiting for ${waiting_for.replace("_", " ")}`,
    blocking_pids.length && `blocked by the sessions ${blocking_pids.join(", ")}`,
  ];
  return faint(activities.filter(Boolean).join("; "));
}

/** @param {any[]} sources The entries of `/admin/sources`. */
export function sourcesCard(sources) {
  const holds = sources.flatMap(({ name, holds = [] }) =>
    holds.map((/** @type {object} */ hold) => ({ ...hold, name })),
  );
  const databases = sources.filter((source) => source.postgres);
  return card(
    { title: "Sources" },
    table(sources, {
      "Source / part": ({ name, part }) => `${name} / ${part}`,
      State: ({ state }) => badge(state === "running" ? "good" : state === "stopped" ? "wrong" : "late", state),
      Lag: ({ lag }) => number(lag),
      Drift: ({ drift }) => number(drift),
      "Last error (UTC)": ({ last_error, last_error_at }) =>
        last_error && faint(time(last_error_at), " ", text(last_error)),
    }),
    holds.length > 0 &&
      table(holds, {
        "Held feed": ({ tenant, collection }) => [text(tenant), ` / ${collection}`],
        Cause: ({ cause }) => badge("wrong", cause.replace("_", " ")),
        "Since (UTC)": ({ since }) => time(since),
        Detail: ({ detail }) => faint(text(detail)),
        "If the deletes are real": ({ name, id }) => code(`scrollgate confirm-deletes ${name} ${id}`),
      }),
    databases.length > 0 &&
      table(databases, {
        "PostgreSQL source": ({ name }) => name,
        Slot: ({ postgres }) => code(postgres.slot),
        Behind: ({ postgres }) => `${number(postgres.lag_seconds)} s, ${mebibytes(postgres.lag_bytes)}`,
        "Retained WAL": ({ postgres }) => mebibytes(postgres.retained_wal_bytes),
        Activity: databaseActivity,
      }),
  );
}
