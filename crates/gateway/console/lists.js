// The pages that list tenants and rejects.

import { badge, card, form, link, make, number, table, time } from "./dom.js";

/** @param {string} page @param {URLSearchParams} parameters @param {string | null} cursor */
const more = (page, parameters, cursor) => (cursor ? link("Next page →", page, { ...Object.fromEntries(parameters), cursor }) : "");

/** @param {import("./api.js").Api} api @param {URLSearchParams} parameters */
export async function tenants(api, parameters) {
  /** @type {[{tenant: string, feeds: {collection: string, count: number}[]}[], string | null]} */
  const [all, next] = await api.page("tenants", parameters);
  const rows = all.map(({ tenant, feeds }) => [
    link(tenant, "tenant", { tenant }),
    feeds.map((feed) => feed.collection).join(", "),
    number(feeds.reduce((sum, feed) => sum + feed.count, 0)),
  ]);
  const open = form({ placeholder: "Any tenant's name", required: true }, "Open", async (tenant) => (location.hash = `tenant?${new URLSearchParams({ tenant })}`));
  return [card("Tenants", open, table(["Tenant", "Feeds", "Objects"], rows, "No tenant has had a change yet."), more("tenants", parameters, next))];
}

/** @param {import("./api.js").Api} api @param {URLSearchParams} parameters */
export async function rejects(api, parameters) {
  const [all, next] = await api.page("rejects", parameters);
  const rows = all.map(({ tenant, ...it }) => [
    time(it.time),
    tenant ? link(tenant, "tenant", { tenant }) : "",
    it.collection ?? "",
    make("code", it.object_id ?? ""),
    it.version ?? "",
    badge("wrong", it.code),
    make("span.faint", it.detail),
  ]);
  const field = { placeholder: "Tenant", value: parameters.get("tenant") ?? "" };
  const filter = form(field, "Filter", async (tenant) => (location.hash = `rejects?${new URLSearchParams(tenant ? { tenant } : {})}`));
  const headings = ["Time (UTC)", "Tenant", "Collection", "Id", "Version", "Code", "Reason"];
  return [card("Rejects", filter, table(headings, rows, "Nothing was rejected in the last 30 days."), more("rejects", parameters, next))];
}
