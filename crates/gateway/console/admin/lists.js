// The pages that are one long list: tenants, consumers, rejects and events.

import { field, form, input, select, valueOf } from "../common/actions.js";
import { address, badge, card, code, faint, number, pageHeading, table, text, time } from "../common/components.js";
import { consumersTable, copyLegend } from "../common/consumers.js";
import { element } from "../common/dom.js";
import { pagedList } from "../common/lists.js";
import { asOption } from "../common/scope.js";
import { tenantLink } from "./operator.js";

/** @import { Child } from "../common/dom.js" */
/** @import { Page } from "../common/page.js" */

/** @type {[string, string][]} */
const DELAYS = [
  ["", "Any amount"],
  ["1m", "A minute"],
  ["1h", "An hour"],
  ["1d", "A day"],
];
/** @type {[string, string][]} */
const COPY_STATES = [["", "Any"], ...["verified", "wrong", "unknown"].map(asOption)];

/**
 * Returns a form that opens the page `route`, with the form's values as its parameters.
 * @param {string} route @param {string} submit @param {Child[]} fields
 */
function navigationForm(route, submit, ...fields) {
  const action = (/** @type {FormData} */ values) => {
    location.hash = address(route, Object.fromEntries([...values.keys()].map((name) => [name, valueOf(values, name)])));
  };
  return element("div.inline", form({ fields, submit, action, style: "plain" }));
}

/** @param {Page} page */
const tenantFilter = ({ parameters }) =>
  field("Tenant", input("tenant", { value: parameters.get("tenant") ?? "", placeholder: "All tenants" }));

/** @param {Page} page */
export function tenantsPage(page) {
  const render = (/** @type {{tenant: string, feeds: {collection: string, count: number}[]}[]} */ tenants) =>
    table(
      tenants,
      {
        Tenant: ({ tenant }) => tenantLink(tenant),
        Feeds: ({ feeds }) => feeds.map((feed) => feed.collection).join(", "),
        Objects: ({ feeds }) => number(feeds.reduce((sum, feed) => sum + feed.count, 0)),
      },
      { key: ({ tenant }) => tenant, ifEmpty: "No tenant has had a change yet." },
    );
  return [
    pageHeading({
      title: "Tenants",
      description: "A tenant is listed once it has had a change. You can open any other by its name.",
    }),
    card(
      null,
      navigationForm("tenant", "Open", field("Tenant", input("tenant", { required: true }))),
      pagedList(page, { name: "tenants" }, render),
    ),
  ];
}

/** @param {Page} page */
export function consumersPage(page) {
  const behind = field("Behind by at least", select("behind", DELAYS, page.parameters.get("behind")));
  const copy = field("Copy", select("copy", COPY_STATES, page.parameters.get("copy")));
  return [
    pageHeading({ title: "Consumers", description: "How far behind each reader is, and whether its copy is right." }),
    card(
      null,
      navigationForm("consumers", "Filter", tenantFilter(page), behind, copy),
      pagedList(page, { name: "consumers", filters: ["tenant", "behind", "copy"] }, (consumers) =>
        consumersTable(consumers, { tenantLink, ifEmpty: "No consumer matches." }),
      ),
    ),
    copyLegend(),
  ];
}

/** @param {Page} page */
export function rejectsPage(page) {
  const render = (/** @type {Record<string, string>[]} */ rejects) =>
    table(
      rejects,
      {
        "Time (UTC)": (reject) => time(reject.time),
        Tenant: ({ tenant, collection }) => tenantLink(tenant, collection),
        Collection: ({ collection }) => collection,
        Id: ({ object_id }) => code(object_id),
        Version: ({ version }) => code(version),
        Code: (reject) => badge(reject.code === "schema_warning" ? "late" : "wrong", reject.code),
        Reason: ({ detail }) => faint(text(detail)),
      },
      { key: (reject) => JSON.stringify(reject), ifEmpty: "Nothing was rejected in the last 30 days." },
    );
  return [
    pageHeading({ title: "Rejects", description: "The rejected changes and schema warnings of the last 30 days." }),
    card(
      null,
      navigationForm("rejects", "Filter", tenantFilter(page)),
      pagedList(page, { name: "rejects", filters: ["tenant"] }, render),
    ),
  ];
}

/** @param {Page} page */
export function eventsPage(page) {
  const render = (/** @type {Record<string, string>[]} */ events) =>
    table(
      events,
      {
        "Time (UTC)": (event) => time(event.time),
        Actor: ({ actor }) => text(actor),
        Action: ({ action }) => badge("neutral", action),
        Tenant: ({ tenant }) => tenantLink(tenant),
        Target: ({ target }) => code(target),
      },
      { key: (event) => JSON.stringify(event), ifEmpty: "There are no events." },
    );
  return [
    pageHeading({ title: "Events", description: "Who changed what, and who read tenants' data." }),
    card(
      null,
      navigationForm("events", "Filter", tenantFilter(page)),
      pagedList(page, { name: "events", filters: ["tenant"] }, render),
    ),
  ];
}
