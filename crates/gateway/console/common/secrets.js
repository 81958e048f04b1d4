// Shows the secrets that the server returns only once. A secret stays until the user dismisses it, whatever else the
// user does, and is kept only in memory.

import { button, copyButton } from "./actions.js";
import { element } from "./dom.js";

/** @import { Child } from "./dom.js" */

/** The secrets that are shown, by the list or tenant that they belong to. @type {Map<string, HTMLElement>} */
const containers = new Map();

/** Drops all secrets, when the user's access ends. */
export const forgetSecrets = () => containers.clear();

export class Secrets {
  /** @param {string} scope A page shows the secrets that earlier pages have added with the same scope. */
  constructor(scope) {
    this.element = containers.get(scope) ?? element("div.secrets", { role: "status" });
    containers.set(scope, this.element);
  }

  /** @param {string} id @param {Child} title @param {string} secret @param {Child[]} actions */
  add(id, title, secret, ...actions) {
    const shown = element(
      "div.secret",
      { "data-id": id },
      element("p", element("strong", title), " Copy it now. It is not shown again."),
      element("code", secret),
      element(
        "div.actions",
        ...actions,
        copyButton(secret, "the secret"),
        button("Dismiss", () => shown.remove(), { style: "small" }),
      ),
    );
    this.element.append(shown);
    shown.scrollIntoView({ block: "nearest" });
  }

  /** @param {string} id */
  remove(id) {
    this.element.querySelector(`[data-id="${CSS.escape(id)}"]`)?.remove();
  }
}
