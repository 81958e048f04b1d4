// The pages for the tenant's consumers, keys and hint endpoints.

import { card, pageHeading } from "../common/components.js";
import { consumersTable, copyLegend } from "../common/consumers.js";
import { HintList } from "../common/hints.js";
import { KeyList } from "../common/keys.js";
import { tenantAsOwner } from "./session.js";

/** @import { Key } from "../common/keys.js" */
/** @import { Page } from "../common/page.js" */

/** @param {Page} page */
export function consumersPage(page) {
  const list = page.poll(() => Promise.all([page.api.get("consumers?limit=10000"), page.api.get("keys?limit=10000")]));
  const table = list.panel(([{ consumers }, { keys }]) =>
    consumersTable(consumers, {
      labels: new Map(keys.map((/** @type {Key} */ { id, label }) => [id, label])),
      ifEmpty: "A program appears here once it has read a feed with one of your keys.",
    }),
  );
  return [
    pageHeading({
      title: "Consumers",
      description: "How far behind each of your programs is, and whether its copy is right.",
    }),
    card(null, table),
    copyLegend(),
  ];
}

/** @param {Page} page */
export function keysPage(page) {
  const keys = new KeyList(page, tenantAsOwner(page.api));
  const description =
    "A key reads your feeds. Give each program its own, so that you can monitor and revoke it separately.";
  return [pageHeading({ title: "Keys", description, actions: [keys.createButton()] }), card(null, ...keys.content())];
}

/** @param {Page} page */
export function hintsPage(page) {
  const hints = new HintList(page, tenantAsOwner(page.api));
  const description =
    "A hint is a signed webhook without data. It tells you that a feed has changed, so that you need not poll.";
  return [
    pageHeading({ title: "Hint endpoints", description, actions: [hints.addButton()] }),
    card(null, ...hints.content()),
  ];
}
