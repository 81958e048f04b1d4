// The page that lists, creates and revokes partner keys.

import { field, valueOf } from "../common/actions.js";
import { card, number, pageHeading } from "../common/components.js";
import { element } from "../common/dom.js";
import { KeyList } from "../common/keys.js";
import { pagedList } from "../common/lists.js";
import { partnersAsOwner, tenantLink } from "./operator.js";

/** @import { Key } from "../common/keys.js" */
/** @import { Page } from "../common/page.js" */
/** @import { Operator } from "./operator.js" */

/** How many of a key's tenants are shown. */
const SHOWN_TENANTS = 10;

/** @param {Key} key */
function tenantLinks({ tenants = [] }) {
  const links = tenants.slice(0, SHOWN_TENANTS).flatMap((tenant, index) => [index > 0 && ", ", tenantLink(tenant)]);
  const hidden = tenants.length - SHOWN_TENANTS;
  return [...links, hidden > 0 && ` and ${number(hidden)} more`];
}

const tenantsSetting = {
  fields: () => [
    field("Tenants", element("textarea", { name: "tenants", rows: "4", required: true }), "One name on each line."),
  ],
  read: (/** @type {FormData} */ values) => ({ tenants: valueOf(values, "tenants").split(/\r?\n/).filter(Boolean) }),
};

/** @param {Page} page @param {Operator} operator */
export function partnersPage(page, operator) {
  const list = new KeyList(page, partnersAsOwner(page.api, operator));
  return [
    pageHeading({
      title: "Partners",
      description: "A partner key reads the feeds of several tenants.",
      actions: [list.createButton(tenantsSetting)],
    }),
    card(
      null,
      list.secrets.element,
      pagedList(page, { name: "keys", route: "partners" }, (keys) =>
        list.table(keys, "There are no partner keys.", tenantLinks),
      ),
    ),
  ];
}
