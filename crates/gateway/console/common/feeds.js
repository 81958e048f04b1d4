// The table of a tenant's feeds.

import { badge, code, number, table } from "./components.js";

/** @import { Child } from "./dom.js" */
/** @typedef {{collection: string, count?: number, checksum?: string, loading?: true, damaged?: true}} Feed */

/** @param {Feed} feed */
export function feedState({ loading, damaged }) {
  if (damaged) return badge("wrong", "damaged");
  return loading ? badge("late", "loading") : badge("good", "ready");
}

/** @param {Feed[]} feeds @param {(collection: string) => Child} linkTo */
export const feedsTable = (feeds, linkTo) =>
  table(
    feeds,
    {
      Collection: ({ collection }) => linkTo(collection),
      State: feedState,
      Objects: ({ count }) => count !== undefined && number(count),
      Checksum: ({ checksum }) => code(checksum),
    },
    { key: ({ collection }) => collection, ifEmpty: "There are no collections." },
  );
