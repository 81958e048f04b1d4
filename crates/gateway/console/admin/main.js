// The console's entry point: signing in and out, and the list of pages.

import { button, field, form, input, valueOf } from "../common/actions.js";
import { Api, ApiError } from "../common/api.js";
import { badge, notice, pageHeading, text } from "../common/components.js";
import { element } from "../common/dom.js";
import { showMessage, startApp } from "../common/shell.js";
import { consumersPage, eventsPage, rejectsPage, tenantsPage } from "./lists.js";
import { overviewPage } from "./overview.js";
import { partnersPage } from "./partners.js";
import { tenantPage } from "./tenant.js";

/** @import { Route } from "../common/shell.js" */
/** @import { Operator } from "./operator.js" */

/** @type {Record<string, Route<Operator>>} */
const ROUTES = {
  overview: { title: "Overview", icon: "activity", render: overviewPage },
  tenants: { title: "Tenants", icon: "layers", render: tenantsPage },
  tenant: { title: "Tenant", parent: "tenants", render: tenantPage },
  consumers: { title: "Consumers", icon: "shield", render: consumersPage },
  partners: { title: "Partners", icon: "people", render: partnersPage },
  rejects: { title: "Rejects", icon: "warning", render: rejectsPage },
  events: { title: "Events", icon: "clock", render: eventsPage },
};

const logo = () => element("img", { src: new URL("icon.svg", import.meta.url).href, alt: "" });

/** @param {FormData} values */
async function signIn(values) {
  const token = valueOf(values, "token").trim();
  try {
    await new Api({ token }).get("admin/whoami");
  } catch (error) {
    const isRefused = error instanceof ApiError && error.status === 401;
    throw isRefused ? new Error("This token is not valid. Enter an admin token, or your own operator's token.") : error;
  }
  sessionStorage.setItem("token", token);
  showConsole(token);
}

/** @param {string} [reason] Why the user has to sign in again. */
function showSignIn(reason) {
  sessionStorage.removeItem("token");
  const token = input("token", { type: "password", placeholder: "Admin token", required: true });
  document.title = "Sign in · scrollgate";
  showMessage(
    element("div.brand", logo(), "scrollgate"),
    pageHeading({ title: "Sign in to the console" }),
    reason && element("div", { role: "alert" }, notice("late", "You have been signed out.", reason)),
    form({
      fields: [field("Token", token, "It is kept only until this tab is closed.")],
      submit: "Sign in",
      action: signIn,
    }),
  );
  token.focus();
}

/** @param {string} token */
function showConsole(token) {
  const onUnauthorized = () => {
    if (sessionStorage.getItem("token") === token) showSignIn("The server no longer accepts your token.");
  };
  startApp(
    new Api({ token, prefix: "admin/", onUnauthorized }),
    "whoami",
    (/** @type {Operator} */ { name, role }) => ({
      name: "scrollgate",
      logo: logo(),
      account: [
        element("strong", text(name), " ", role !== "admin" && badge("neutral", "read-only")),
        button("Sign out", () => showSignIn(), { style: "small" }),
      ],
      routes: ROUTES,
    }),
  );
}

const storedToken = sessionStorage.getItem("token");
if (storedToken) showConsole(storedToken);
else showSignIn();
