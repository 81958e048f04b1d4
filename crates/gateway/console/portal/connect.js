// The page that takes a tenant from nothing to a running consumer.

import { button, codeBlock, field, select } from "../common/actions.js";
import { card, empty, faint, link, pageHeading } from "../common/components.js";
import { element } from "../common/dom.js";
import { openKeyForm } from "../common/keys.js";
import { asOption } from "../common/scope.js";
import { Secrets } from "../common/secrets.js";
import { loadFeeds, tenantAsOwner } from "./session.js";
import { snippets } from "./snippets.js";

/** @import { Page } from "../common/page.js" */
/** @import { Session } from "./session.js" */

/** @param {Page} page @param {Session} session */
function snippetsPanel(page, { public_url }) {
  let chosen = page.parameters.get("collection");
  const feeds = page.poll(() => loadFeeds(page.api));
  const panel = feeds.panel((all) => {
    const names = all.map(({ collection }) => collection);
    const collection = names.find((name) => name === chosen) ?? names[0];
    if (!collection) return empty("There are no collections to read yet.");
    const blocks = Object.entries(snippets(public_url, collection)).map(([name, { description, source }]) =>
      element("div.snippet", codeBlock(name, source), element("small", faint(description))),
    );
    return [
      element("div.inline", field("Collection", select("collection", names.map(asOption), collection))),
      ...blocks,
    ];
  });
  panel.onchange = ({ target }) => {
    chosen = /** @type {HTMLSelectElement} */ (target).value;
    feeds.redraw();
  };
  return panel;
}

/** @param {Page} page @param {Session} session */
export function connectPage(page, session) {
  const secrets = new Secrets("connect");
  const createKey = () =>
    openKeyForm(tenantAsOwner(page.api), ({ id, key }) =>
      secrets.add(id, "This command contains your new key.", `export SCROLLGATE_KEY=${key}`),
    );
  return [
    pageHeading({ title: "Connect", description: "Start reading your data in three steps." }),
    card(
      {
        title: "1. Get a key",
        description: "The snippets read a key from the environment variable SCROLLGATE_KEY.",
        actions: [button("Create a key", createKey, { style: "primary" })],
      },
      secrets.element,
    ),
    card({ title: "2. Read a feed" }, snippetsPanel(page, session)),
    card({
      title: "3. Check your copy",
      description: "Within seconds, you can see how far your program has read, and whether its copy is right.",
      actions: [link("Consumers →", "consumers")],
    }),
  ];
}
