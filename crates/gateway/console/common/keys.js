// Lists, creates and revokes keys. The same parts serve a tenant's keys in both apps, and partner keys.

import { button, field, input, openForm, select, valueOf } from "./actions.js";
import { badge, code, faint, table, text, time } from "./components.js";
import { element } from "./dom.js";
import { chosenScope, describeScope, scopeFields } from "./scope.js";
import { Secrets } from "./secrets.js";

/** @import { Api } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @import { Page } from "./page.js" */
/** @import { Choices, Scope } from "./scope.js" */
/** @typedef {Scope & {id: string, label: string | null, created_at: string, expires_at: string | null, tenants?: string[]}} Key */

/**
 * What a list of keys or hint endpoints needs from its app.
 * @typedef {object} Owner
 * @property {string} id Distinguishes the owner from every other.
 * @property {Api} api The client under which `keys` and `hints` are the owner's.
 * @property {boolean} canChange
 * @property {() => Promise<Choices>} loadChoices
 */

const DAY_MS = 86_400_000;
/** @type {[days: string, label: string][]} */
const LIFETIMES = [
  ["", "Never"],
  ["1", "In a day"],
  ["30", "In 30 days"],
  ["90", "In 90 days"],
  ["365", "In a year"],
];

/**
 * Asks for a new key's settings, and creates it.
 * @param {Owner} owner
 * @param {(key: Key & {key: string}) => void} onCreated
 * @param {{fields: () => Child[], read: (values: FormData) => object}} [extra] Further settings.
 */
export function openKeyForm({ api, loadChoices }, onCreated, extra) {
  const fields = [
    field("Label", input("label", { maxlength: "256" }), "Optional. It helps you to recognise the key later."),
    ...(extra?.fields() ?? []),
    ...scopeFields(loadChoices()),
    field("Expires", select("days", LIFETIMES)),
  ];
  const create = async (/** @type {FormData} */ values) => {
    const days = Number(valueOf(values, "days"));
    const settings = {
      label: valueOf(values, "label") || undefined,
      expires_at: days ? new Date(Date.now() + days * DAY_MS).toISOString() : undefined,
      ...chosenScope(values),
      ...extra?.read(values),
    };
    onCreated(await api.post("keys", settings));
  };
  openForm("Create a key", { fields, submit: "Create", action: create });
}

export class KeyList {
  /** @param {Page} page @param {Owner} owner */
  constructor(page, owner) {
    this.page = page;
    this.owner = owner;
    this.secrets = new Secrets(`keys of ${owner.id}`);
  }

  /** @param {Parameters<typeof openKeyForm>[2]} [extra] */
  createButton(extra) {
    const onCreated = (/** @type {Key & {key: string}} */ { id, label, key }) => {
      this.secrets.add(id, element("span", "The key ", text(label ?? id), " has been created."), key);
      this.page.refresh();
    };
    const open = () => openKeyForm(this.owner, onCreated, extra);
    return this.owner.canChange && button("Create a key", open, { style: "primary" });
  }

  /** Returns the new keys' secrets, and a table of a tenant's keys. */
  content() {
    const load = () => this.owner.api.get("keys?limit=10000");
    return [this.secrets.element, this.page.live(load, ({ keys }) => this.table(keys, "There are no keys yet."))];
  }

  /** @param {Key[]} keys @param {string} ifEmpty @param {(key: Key) => Child[]} [tenants] The cell for a partner key's tenants. */
  table(keys, ifEmpty, tenants) {
    const hasExpired = (/** @type {Key} */ { expires_at }) => expires_at && Date.parse(expires_at) <= Date.now();
    return table(
      keys,
      {
        Label: ({ label }) => (label ? text(label) : faint("no label")),
        Id: ({ id }) => code(id),
        Tenants: tenants ?? false,
        Reads: describeScope,
        "Created (UTC)": ({ created_at }) => time(created_at),
        "Expires (UTC)": (key) => [time(key.expires_at), " ", hasExpired(key) && badge("wrong", "expired")],
        Actions: this.owner.canChange && ((key) => this.#revokeButton(key)),
      },
      { key: ({ id }) => id, ifEmpty },
    );
  }

  /** @param {Key} key */
  #revokeButton({ id, label }) {
    const revoke = async () => {
      await this.owner.api.delete("keys", id);
      this.secrets.remove(id);
      this.page.refresh();
    };
    const warning = element(
      "p",
      element("strong", text(label ?? id)),
      " stops working at once. Its streams end, and the hint endpoints that were added with it are removed.",
    );
    const open = () =>
      openForm("Revoke this key?", { fields: [warning], submit: "Revoke the key", style: "danger", action: revoke });
    return button("Revoke", open, { style: "small", description: `Revoke the key ${id}` });
  }
}
