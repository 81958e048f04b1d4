// The portal's entry point: it takes the token from the link, and lists the pages.
//
// The token moves from the URL's fragment into the state of the history entry. So it is not in the address bar, and it
// survives a reload. `sessionStorage` would not do: a browser may deny it to another site's frame, and two frames in
// one tab would share it.

import { Api } from "../common/api.js";
import { faint, pageHeading, text, time } from "../common/components.js";
import { element } from "../common/dom.js";
import { showMessage, startApp } from "../common/shell.js";
import { applyBrand, brandLogo, brandName } from "./brand.js";
import { collectionPage, collectionsPage } from "./collections.js";
import { connectPage } from "./connect.js";
import { consumersPage, hintsPage, keysPage } from "./lists.js";

/** @import { Route } from "../common/shell.js" */
/** @import { Branding } from "./brand.js" */
/** @import { Session } from "./session.js" */
/** @typedef {{token?: string, theme?: string | null, branding?: Branding}} Visit */

/** @type {Record<string, Route<Session>>} */
const ROUTES = {
  collections: { title: "Collections", icon: "layers", render: collectionsPage },
  collection: { title: "Collection", parent: "collections", render: collectionPage },
  consumers: { title: "Consumers", icon: "shield", render: consumersPage },
  keys: { title: "Keys", icon: "key", render: keysPage },
  hints: { title: "Hint endpoints", icon: "bell", render: hintsPage },
  connect: { title: "Connect", icon: "code", render: connectPage },
};

/** @type {Visit | undefined} */
let current;

/** @param {Visit} visit @param {string} title @param {string} cause */
function showNoAccess({ branding = {} }, title, cause) {
  document.title = `${title} · ${brandName(branding)}`;
  showMessage(
    element("div.brand", brandLogo(branding), text(brandName(branding))),
    element("div", { role: "alert" }, pageHeading({ title, description: cause })),
    element("p", "Go back to the app that sent you here, and open this page from there."),
  );
}

/** @param {Visit} visit */
function start(visit) {
  document.documentElement.dataset.theme = visit.theme ?? "";
  applyBrand(visit.branding ?? {});
  if (!visit.token) return showNoAccess(visit, "This link is incomplete", "It does not contain an access token.");
  const onUnauthorized = () => {
    if (visit === current)
      showNoAccess(
        visit,
        "This link has expired",
        "A link works only for a short time, and only if it is copied whole.",
      );
  };
  startApp(new Api({ token: visit.token, onUnauthorized }), "portal/session", (/** @type {Session} */ session) => {
    // The branding is kept for the message about an expired link, when the server no longer provides it.
    visit.branding = session.branding;
    history.replaceState(visit, "");
    applyBrand(session.branding);
    return {
      name: brandName(session.branding),
      logo: brandLogo(session.branding),
      account: [
        element("strong", text(session.tenant)),
        element("small", faint("Link valid until ", time(session.expires_at), " UTC")),
      ],
      routes: ROUTES,
    };
  });
}

/** Stores the visit in the current history entry, and starts again if that entry has another token. */
function followLocation() {
  const link = new URLSearchParams(location.hash.slice(1));
  const token = link.get("token");
  if (token) history.replaceState({ token, theme: link.get("theme") }, "", location.pathname + location.search);
  else if (!history.state) history.replaceState(current ?? {}, "");
  /** @type {Visit} */
  const visit = history.state;
  if (current && visit.token === current.token && visit.theme === current.theme) return;
  current = visit;
  start(visit);
}

// Going back to an entry with the same address and another token changes only the state.
addEventListener("popstate", followLocation);
addEventListener("hashchange", followLocation);
followLocation();
