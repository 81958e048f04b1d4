// What the console's pages share: who is signed in, and how to act for a tenant.

import { link, text } from "../common/components.js";

/** @import { Api } from "../common/api.js" */
/** @import { Owner } from "../common/keys.js" */
/** @import { Choices } from "../common/scope.js" */
/** @typedef {{name: string, role: "admin" | "support"}} Operator */

/** @param {string | null} tenant @param {string} [collection] */
export const tenantLink = (tenant, collection) => tenant && link(text(tenant), "tenant", { tenant, collection });

/** @param {Api} api @returns {Promise<Choices>} */
async function loadChoices(api) {
  /** @type {{collections: {name: string, projections?: object}[]}} */
  const { collections } = await api.get("collections");
  const projections = new Set(collections.flatMap(({ projections = {} }) => Object.keys(projections)));
  return { collections: collections.map(({ name }) => name), projections: [...projections].sort() };
}

/** @param {Api} api @param {Operator} operator @returns {Owner} */
export const partnersAsOwner = (api, { role }) => ({
  id: "partners",
  api,
  canChange: role === "admin",
  loadChoices: () => loadChoices(api),
});

/**
 * The tenant's name goes in a header, because browsers and proxies rewrite a path that contains `.`, `..` or `%2F`.
 * @param {Api} api @param {Operator} operator @param {string} tenant @returns {Owner}
 */
export const tenantAsOwner = (api, operator, tenant) => ({
  ...partnersAsOwner(api, operator),
  id: `tenant ${tenant}`,
  api: api.with({ prefix: "admin/tenant/", headers: { "Scrollgate-Tenant": encodeURIComponent(tenant) } }),
});
