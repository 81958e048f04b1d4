// What a key, a hint endpoint or a portal link may read: the fields that choose it, and its description in a table.

import { checkbox, field, select, valueOf } from "./actions.js";
import { messageOf } from "./api.js";
import { badge, notice } from "./components.js";
import { element, update } from "./dom.js";

/** @typedef {{collections: string[], projections: string[]}} Choices */
/** @typedef {{collections?: string[] | null, projection?: string | null}} Scope */

/**
 * Returns the fields, which offer the individual collections and projections once `choices` has arrived.
 * @param {Promise<Choices>} choices
 */
export function scopeFields(choices) {
  const names = element("div.choices", element("p.loading", "Loading…"));
  const projection = element("div");
  choices.then(
    ({ collections, projections }) => {
      update(names, ...collections.map((name) => checkbox(name, { name: "collections", value: name })));
      if (!projections.length) return;
      const control = select("projection", [["", "None: the whole objects"], ...projections.map(asOption)]);
      update(projection, field("Projection", control, "Collections that do not define the projection are hidden."));
    },
    (error) => update(projection, notice("late", "The choices cannot be loaded.", messageOf(error))),
  );
  const all = checkbox("All collections", { name: "all", checked: true });
  return [element("fieldset", element("legend", "Collections"), all, names), projection];
}

/** @param {string} name @returns {[string, string]} */
export const asOption = (name) => [name, name];

/** @param {FormData} values @returns {Scope} */
export function chosenScope(values) {
  const collections = values.has("all") ? undefined : values.getAll("collections").map(String);
  if (collections?.length === 0) throw new Error("Choose at least one collection.");
  return { collections, projection: valueOf(values, "projection") || undefined };
}

/** @param {Scope} scope */
export const describeScope = ({ collections, projection }) => [
  collections?.join(", ") ?? "all collections",
  projection && " ",
  projection && badge("neutral", `projection ${projection}`),
];
