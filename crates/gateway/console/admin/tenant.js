// The page for one tenant: its feeds, a live tail and lookup for one of them, its consumers, keys and hint endpoints.

import { button, openForm } from "../common/actions.js";
import { query } from "../common/api.js";
import { lookupCard, tailCard } from "../common/changes.js";
import { card, link, pageHeading, text } from "../common/components.js";
import { consumersTable } from "../common/consumers.js";
import { element } from "../common/dom.js";
import { feedsTable } from "../common/feeds.js";
import { HintList } from "../common/hints.js";
import { parseJson } from "../common/json.js";
import { KeyList } from "../common/keys.js";
import { chosenScope, scopeFields } from "../common/scope.js";
import { Secrets } from "../common/secrets.js";
import { tenantAsOwner } from "./operator.js";

/** @import { Feed } from "../common/feeds.js" */
/** @import { Owner } from "../common/keys.js" */
/** @import { Page } from "../common/page.js" */
/** @import { Operator } from "./operator.js" */

/** @param {Owner} owner @param {Secrets} links Where the new link is shown. */
function portalButton({ api, canChange, loadChoices }, links) {
  const create = async (/** @type {FormData} */ values) => {
    const { url, expires_at } = await api.post("portal", chosenScope(values));
    const open = element("a.button.small", { href: url, target: "_blank", rel: "noreferrer" }, "Open the portal");
    links.add(expires_at, `This link opens the tenant's portal until ${expires_at.slice(11, 16)} UTC.`, url, open);
  };
  const open = () => {
    const warning = element(
      "p",
      "For one hour, anyone with the link can read this tenant's feeds and create keys for them.",
    );
    openForm("Create a portal link", {
      fields: [warning, ...scopeFields(loadChoices())],
      submit: "Create",
      action: create,
    });
  };
  return canChange && button("Create a portal link", open);
}

/**
 * Returns the list of feeds, and the tail and the lookup for the chosen one. The default is the first that has objects.
 * @param {Page} page @param {Owner} owner @param {string} tenant
 */
function feedCards(page, { api }, tenant) {
  const tools = element("div.stack");
  const showTools = (/** @type {string | null | undefined} */ collection) => {
    if (collection && !tools.hasChildNodes())
      tools.append(tailCard(page, api, collection), lookupCard(api, collection));
  };
  const load = async () => {
    /** @type {{feeds: Feed[]}} */
    const { feeds } = await api.get("feed");
    showTools((feeds.find(({ count }) => count) ?? feeds[0])?.collection);
    return feeds;
  };
  showTools(page.parameters.get("collection"));
  const linkTo = (/** @type {string} */ collection) => link(collection, "tenant", { tenant, collection });
  return [
    card(
      { title: "Feeds" },
      page.live(load, (feeds) => feedsTable(feeds, linkTo)),
    ),
    tools,
  ];
}

/** @param {Page} page @param {string} tenant */
const consumersCard = (page, tenant) =>
  card(
    { title: "Consumers" },
    page.live(
      () => page.api.request("GET", `consumers${query({ tenant, limit: "20" })}`),
      ({ text, nextCursor }) => [
        consumersTable(parseJson(text).consumers, { ifEmpty: "Nothing has read this tenant's feeds yet." }),
        nextCursor && element("div.pager", link("All consumers →", "consumers", { tenant })),
      ],
    ),
  );

/** @param {Page} page @param {Operator} operator */
export function tenantPage(page, operator) {
  const tenant = page.parameters.get("tenant") ?? "";
  const owner = tenantAsOwner(page.api, operator, tenant);
  const portalLinks = new Secrets(`portal links of ${owner.id}`);
  const keys = new KeyList(page, owner);
  const hints = new HintList(page, owner);
  return [
    pageHeading({
      title: text(tenant),
      actions: [
        link("Rejects →", "rejects", { tenant }),
        link("Events →", "events", { tenant }),
        portalButton(owner, portalLinks),
      ],
    }),
    portalLinks.element,
    ...feedCards(page, owner, tenant),
    consumersCard(page, tenant),
    card({ title: "Keys", actions: [keys.createButton()] }, ...keys.content()),
    card({ title: "Hint endpoints", actions: [hints.addButton()] }, ...hints.content()),
  ];
}
