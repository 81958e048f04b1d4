// Signing in, and choosing the page that the URL's fragment names.

import { Api } from "./api.js";
import { card, find, form, make, showProblem } from "./dom.js";
import { rejects, tenants } from "./lists.js";
import { overview } from "./overview.js";
import { tenant } from "./tenant.js";

/** @type {Record<string, (api: Api, parameters: URLSearchParams) => Promise<Node[]>>} */
const pages = { overview, tenants, tenant, rejects };
let leaving = new AbortController();

function signIn() {
  const field = { type: "password", placeholder: "Admin token", required: true, autofocus: true };
  const tokenForm = form(field, "Sign in", async (token) => {
    await new Api(token.trim(), leaving.signal).send("lanes");
    sessionStorage.setItem("token", token.trim());
    await show();
  });
  return make("div.sign-in", card("Sign in", "", make("p.faint", "The token is kept only until this tab is closed."), tokenForm));
}

async function show() {
  leaving.abort();
  leaving = new AbortController();
  showProblem(null);
  const token = sessionStorage.getItem("token");
  find("nav").hidden = !token;
  find("main").replaceChildren(token ? "" : signIn());
  if (!token) return;
  const [wanted, query] = location.hash.slice(1).split("?");
  const name = Object.hasOwn(pages, wanted) ? wanted : "overview";
  document.querySelectorAll("nav a").forEach((a) => (a.ariaCurrent = String(a.getAttribute("href")?.startsWith(`#${name}`))));
  await pages[name](new Api(token, leaving.signal), new URLSearchParams(query)).then((nodes) => find("main").replaceChildren(...nodes), showProblem);
}

find("nav button").onclick = () => {
  sessionStorage.removeItem("token");
  return show();
};
window.onhashchange = show;
await show();
