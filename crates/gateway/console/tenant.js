// One tenant: its feeds, a live tail, lookup by id, keys and hint endpoints.

import { badge, button, card, form, link, make, number, table, time } from "./dom.js";

/** @typedef {import("./api.js").Api} Api */

const TAIL_LINES = 12;
const SHOWN_CHARACTERS = 300;

/** @param {string[]} lines @param {number} length @param {string} ifEmpty */
function changes(lines, length, ifEmpty) {
  const rows = lines.map((text) => {
    const line = JSON.parse(text);
    // Cut from the line, because parsing would round large integers.
    const content = text.match(/,(?:"object":|(?="meta":))(.*)\}$/s)?.[1] ?? "";
    const operation = badge(line.operation === "delete" ? "late" : "good", line.operation);
    return [`${line.sequence}`, time(line.time), operation, make("code", line.object_id), make("code", content.length > length ? `${content.slice(0, length)}…` : content)];
  });
  return table(["Sequence", "Time (UTC)", "Operation", "Id", "Object"], rows, ifEmpty);
}

const isChange = (/** @type {string} */ text) => text && JSON.parse(text).operation !== "checkpoint";

/** @param {Api} api @param {string} path @param {string} collection */
function tail(api, path, collection) {
  const [shown, state] = [make("div"), make("span")];
  let cursor = "now";
  /** @type {string[]} */
  let latest = [];
  api.repeat(() =>
    api.stream(`${path}?cursor=${cursor}`, (lines) => {
      cursor = JSON.parse(lines.at(-1) ?? "{}").cursor ?? cursor;
      latest = [...lines.filter(isChange).reverse(), ...latest].slice(0, TAIL_LINES);
      state.replaceChildren(badge("good", "live"));
      shown.replaceChildren(changes(latest, SHOWN_CHARACTERS, "Waiting for the next change."));
    }).catch((error) => {
      cursor = "now";
      throw error;
    }).finally(() => state.replaceChildren(badge("late", "reconnecting"))),
  );
  return card(`Tail of ${collection}`, state, shown);
}

/** @param {Api} api @param {string} path @param {string} collection */
function lookup(api, path, collection) {
  const found = make("div");
  const search = form({ placeholder: "Object id", required: true }, "Look up", async (id) => {
    const lines = (await (await api.send(`${path}/objects?${new URLSearchParams({ id })}`)).text()).split("\n");
    found.replaceChildren(changes(lines.filter(isChange), Infinity, "This feed has no change for that id."));
  });
  return card(`Find in ${collection}`, search, found);
}

/** @param {Api} api @param {string} path */
async function keys(api, path) {
  const [list, secret] = [make("div"), make("div")];
  const revoke = async (/** @type {string} */ id) => {
    if (!confirm(`Revoke ${id}? Its streams end, and its hint endpoints are removed.`)) return;
    await api.send(`${path}/${id}`, { method: "DELETE" });
    secret.replaceChildren();
    await refresh();
  };
  const refresh = async () => {
    /** @type {any[]} */
    const all = (await api.json(`${path}?limit=10000`)).keys;
    const rows = all.map((key) => [make("code", key.id), key.label ?? "", key.collections?.join(", ") ?? "all", time(key.expires_at), button("Revoke", () => revoke(key.id))]);
    list.replaceChildren(table(["Id", "Label", "Reads", "Expires", ""], rows, "This tenant has no keys."));
  };
  const create = form({ placeholder: "Label" }, "Make a key", async (label) => {
    const { key } = await api.json(path, { method: "POST", body: JSON.stringify({ label: label || null }) });
    secret.replaceChildren(make("p.secret", "Copy it now. It is not shown again. ", make("code", key)));
    await refresh();
  });
  await refresh();
  return card("Keys", create, secret, list);
}

/** @param {Api} api @param {string} path */
async function hints(api, path) {
  /** @type {any[]} */
  const all = (await api.json(path)).hints;
  const rows = all.map(({ url, state, last_outcome: last }) => [
    make("code", url),
    badge(state === "active" ? "good" : state === "failing" ? "late" : "wrong", state),
    time(last?.time),
    `${last?.status ?? last?.error ?? ""}`,
  ]);
  return card("Hint endpoints", "", table(["URL", "State", "Last attempt (UTC)", "Outcome"], rows, "This tenant has no endpoints."));
}

/** @param {Api} api @param {URLSearchParams} parameters */
export async function tenant(api, parameters) {
  const name = parameters.get("tenant") ?? "";
  const path = `tenants/${encodeURIComponent(name)}`;
  const feeds = make("div");
  api.repeat(async () => {
    /** @type {any[]} */
    const all = (await api.json(`${path}/feed`)).feeds;
    const rows = all.map(({ collection, count, checksum, loading, damaged }) => [
      link(collection, "tenant", { tenant: name, collection }),
      damaged ? badge("wrong", "damaged") : make("span", number(count), " ", loading ? badge("late", "loading") : ""),
      make("code", checksum ?? ""),
    ]);
    const fresh = table(["Collection", "Objects", "Checksum"], rows, "There are no collections.");
    // Replacing what has not changed would take the focus and the selection away.
    if (!fresh.isEqualNode(feeds.firstChild)) feeds.replaceChildren(fresh);
  });
  const collection = parameters.get("collection") ?? (await api.json("collections?limit=1")).collections[0]?.name;
  const feed = `${path}/feed/${encodeURIComponent(collection)}`;
  return [
    make("h1", name),
    card("Feeds", link("Rejects →", "rejects", { tenant: name }), feeds),
    ...(collection ? [tail(api, feed, collection), lookup(api, feed, collection)] : []),
    make("div.columns", ...(await Promise.all([keys(api, `${path}/keys`), hints(api, `${path}/hints`)]))),
  ];
}
