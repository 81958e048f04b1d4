// The frame around both apps' pages: the brand, the navigation, and the page that the URL's fragment names.

import { button } from "./actions.js";
import { address, icon } from "./components.js";
import { element } from "./dom.js";
import { Page } from "./page.js";
import { forgetSecrets } from "./secrets.js";

/** @import { Api } from "./api.js" */
/** @import { IconName } from "./components.js" */
/** @import { Child } from "./dom.js" */

/**
 * A page of an app. It has either an `icon` for the navigation, or the name of the `parent` page that leads to it.
 * @template Session
 * @typedef {{title: string, icon?: IconName, parent?: string, render: (page: Page, session: Session) => Child[]}} Route
 */

/**
 * @template Session
 * @typedef {object} App
 * @property {string} name
 * @property {Child} logo
 * @property {Child[]} account Who is signed in.
 * @property {Record<string, Route<Session>>} routes The first one is the default.
 */

/** Ends the polling and the navigation of whatever is shown. */
let stopCurrent = () => {};

/** @param {() => void} stop @param {HTMLElement[]} content */
function replaceScreen(stop, ...content) {
  stopCurrent();
  stopCurrent = stop;
  forgetSecrets();
  document.body.replaceChildren(...content);
}

/**
 * Shows a single card instead of the app.
 * @param {Child[]} content
 */
export function showMessage(...content) {
  replaceScreen(() => {}, element("main.alone", element("section.card", ...content)));
}

/**
 * Loads the description of the token from `path`, for as long as that takes, and then shows the app.
 * @template Session
 * @param {Api} api @param {string} path @param {(session: Session) => App<Session>} describeApp
 */
export function startApp(api, path, describeApp) {
  const page = new Page(api);
  const connect = async () => {
    const session = await page.api.get(path);
    showApp(api, session, describeApp(session));
  };
  replaceScreen(
    () => page.close(),
    element(
      "main.alone",
      page.live(connect, () => [], { interval: 1000 }),
    ),
  );
}

/** @template Session @param {Api} api @param {Session} session @param {App<Session>} app */
function showApp(api, session, { name, logo, account, routes }) {
  const main = element("main");
  const links = Object.entries(routes).flatMap(([id, route]) =>
    route.icon ? [element("a", { href: address(id) }, icon(route.icon), route.title)] : [],
  );
  const focusHeading = () => main.querySelector("h1")?.focus({ preventScroll: true });
  /** @type {Page | undefined} */
  let page;

  const showPage = () => {
    const [, requested, search] = location.hash.match(/^#(\w*)\??(.*)/s) ?? [];
    const id = Object.hasOwn(routes, requested) ? requested : Object.keys(routes)[0];
    const { title, parent = id, render } = routes[id];
    page?.close();
    page = new Page(api, new URLSearchParams(search));
    document.querySelector("dialog")?.close();
    document.title = `${title} · ${name}`;
    for (const link of links) link.ariaCurrent = link.getAttribute("href") === address(parent) ? "page" : null;
    main.replaceChildren(page.banner, element("div.stack", ...render(page, session)));
  };
  const navigate = () => {
    showPage();
    scrollTo(0, 0);
    focusHeading();
  };
  const stop = () => {
    page?.close();
    removeEventListener("hashchange", navigate);
  };

  const header = element(
    "header",
    element("div.skip", button("Skip to the content", focusHeading)),
    element("div.brand", logo, element("bdi", name)),
    element("nav", { "aria-label": "Pages" }, ...links),
    element("div.account", ...account),
  );
  replaceScreen(stop, element("div.app", header, main));
  addEventListener("hashchange", navigate);
  showPage();
}
