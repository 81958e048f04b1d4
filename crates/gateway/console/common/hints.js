// Lists, adds and removes a tenant's hint endpoints.

import { button, checkbox, field, input, openForm, valueOf } from "./actions.js";
import { badge, code, table, text, time } from "./components.js";
import { element } from "./dom.js";
import { chosenScope, describeScope, scopeFields } from "./scope.js";
import { Secrets } from "./secrets.js";

/** @import { Owner } from "./keys.js" */
/** @import { Page } from "./page.js" */
/** @import { Scope } from "./scope.js" */
/** @typedef {{time: string, status?: number, error?: string}} Outcome */
/** @typedef {Scope & {id: string, url: string, state: keyof typeof STATE_TONES, last_outcome: Outcome | null}} Endpoint */

const STATE_TONES = /** @type {const} */ ({ active: "good", failing: "late", disabled: "wrong" });

export class HintList {
  /** @param {Page} page @param {Owner} owner */
  constructor(page, owner) {
    this.page = page;
    this.owner = owner;
    this.secrets = new Secrets(`hints of ${owner.id}`);
  }

  addButton() {
    const add = async (/** @type {FormData} */ values) => {
      const settings = {
        url: valueOf(values, "url"),
        secret: valueOf(values, "secret") || undefined,
        body: values.get("body") ?? undefined,
        ...chosenScope(values),
      };
      const { id, url, secret } = await this.owner.api.post("hints", settings);
      if (!settings.secret)
        this.secrets.add(id, element("span", "This secret signs the hints to ", text(url), "."), secret);
      this.page.refresh();
    };
    const open = () => {
      const fields = [
        field("URL", input("url", { type: "url", required: true, placeholder: "https://example.org/hint" })),
        field(
          "Signing secret",
          input("secret", { placeholder: "whsec_…" }),
          "Optional. By default a new one is created.",
        ),
        ...scopeFields(this.owner.loadChoices()),
        checkbox("Send {} as the body, for libraries that expect JSON", { name: "body", value: "json" }),
      ];
      openForm("Add a hint endpoint", { fields, submit: "Add", action: add });
    };
    return this.owner.canChange && button("Add an endpoint", open, { style: "primary" });
  }

  /** Returns the new endpoints' secrets, and a table of the endpoints. */
  content() {
    const render = (/** @type {{hints: Endpoint[]}} */ { hints }) =>
      table(
        hints,
        {
          URL: ({ url }) => code(url),
          "Sent for": describeScope,
          State: ({ state }) => badge(STATE_TONES[state], state),
          "Last attempt (UTC)": ({ last_outcome }) => time(last_outcome?.time),
          Outcome: ({ last_outcome: last }) => (last?.status ? `HTTP ${last.status}` : text(last?.error)),
          Actions: this.owner.canChange && ((endpoint) => this.#removeButton(endpoint)),
        },
        { key: ({ id }) => id, ifEmpty: "There are no endpoints yet." },
      );
    return [this.secrets.element, this.page.live(() => this.owner.api.get("hints"), render)];
  }

  /** @param {Endpoint} endpoint */
  #removeButton({ id, url }) {
    const remove = async () => {
      await this.owner.api.delete("hints", id);
      this.secrets.remove(id);
      this.page.refresh();
    };
    const warning = element("p", code(url), " will get no more hints.");
    const open = () =>
      openForm("Remove this endpoint?", {
        fields: [warning],
        submit: "Remove the endpoint",
        style: "danger",
        action: remove,
      });
    return button("Remove", open, { style: "small", description: `Remove the endpoint ${url}` });
  }
}
