// The list of the tenant's collections, and the page for one of them.

import { codeBlock } from "../common/actions.js";
import { ApiError } from "../common/api.js";
import { lookupCard, tailCard } from "../common/changes.js";
import {
  address,
  card,
  code,
  count,
  empty,
  figure,
  link,
  number,
  pageHeading,
  properties,
} from "../common/components.js";
import { isLate } from "../common/consumers.js";
import { element } from "../common/dom.js";
import { feedState, feedsTable } from "../common/feeds.js";
import { jsonBlock } from "../common/json.js";
import { loadFeeds } from "./session.js";

/** @import { Consumer } from "../common/consumers.js" */
/** @import { Feed } from "../common/feeds.js" */
/** @import { Page } from "../common/page.js" */

const SCHEMA_INTERVAL_MS = 30_000;

/** @param {{consumers: Consumer[]}} response */
function consumerFigures({ consumers }) {
  const late = consumers.filter(isLate).length;
  const copies = (/** @type {Consumer["copy"]} */ state) => consumers.filter(({ copy }) => copy === state).length;
  return [
    late ? figure("Consumers", `${number(late)} behind`, "late") : figure("Consumers", number(consumers.length)),
    copies("wrong")
      ? figure("Your copies", `${number(copies("wrong"))} wrong`, "wrong")
      : copies("verified")
        ? figure("Your copies", `${number(copies("verified"))} verified`, "good")
        : figure("Your copies", "None reported"),
  ];
}

/** @param {Feed[]} feeds */
function feedFigures(feeds) {
  const objects = number(feeds.reduce((sum, feed) => sum + (feed.count ?? 0), 0));
  const isComplete = feeds.every((feed) => feed.count !== undefined);
  return [figure("Collections", number(feeds.length)), figure("Objects", isComplete ? objects : `At least ${objects}`)];
}

/** @param {Page} page */
export function collectionsPage(page) {
  const feeds = page.poll(() => loadFeeds(page.api));
  const consumers = page.poll(() => page.api.get("consumers?limit=10000").catch(ifNotFound(null)));
  return [
    pageHeading({
      title: "Collections",
      description: "Each collection has a feed of all changes to your data, from which you can keep an exact copy.",
      actions: [element("a.button.primary", { href: address("connect") }, "Connect")],
    }),
    element(
      "div.figures",
      feeds.optionalPanel(feedFigures),
      consumers.optionalPanel((list) => list && consumerFigures(list)),
    ),
    card(
      null,
      feeds.panel((all) => feedsTable(all, (collection) => link(collection, "collection", { collection }))),
    ),
  ];
}

/** Returns an error handler that turns a 404 into `fallback`. @template T @param {T} fallback */
const ifNotFound = (fallback) => (/** @type {unknown} */ error) => {
  if (error instanceof ApiError && error.status === 404) return fallback;
  throw error;
};

/** @param {Feed | undefined} feed */
const feedSummary = (feed) =>
  feed
    ? properties({
        State: feedState(feed),
        Size: feed.count !== undefined && count(feed.count, "object"),
        Checksum: code(feed.checksum),
      })
    : empty("There is no such collection.");

/** @param {Page} page @param {string} collection */
function schemaCard(page, collection) {
  const load = () => page.api.request("GET", `feed/${encodeURIComponent(collection)}/schema`).catch(ifNotFound(null));
  const schema = page.poll(load, { interval: SCHEMA_INTERVAL_MS });
  return card(
    { title: "Schema" },
    schema.panel((found) =>
      found ? codeBlock("JSON Schema", found.text, jsonBlock(found.text)) : empty("This collection has no schema."),
    ),
  );
}

/** @param {Page} page */
export function collectionPage(page) {
  const collection = page.parameters.get("collection") ?? "";
  const summary = (/** @type {Feed[]} */ feeds) => feedSummary(feeds.find((feed) => feed.collection === collection));
  return [
    pageHeading({
      title: collection,
      actions: [element("a.button.primary", { href: address("connect", { collection }) }, "Connect")],
    }),
    card(
      null,
      page.live(() => loadFeeds(page.api), summary),
    ),
    tailCard(page, page.api, collection),
    element("div.columns", lookupCard(page.api, collection), schemaCard(page, collection)),
  ];
}
