// What the portal's pages share: the description of the token, and the tenant as the owner of keys and endpoints.

/** @import { Api } from "../common/api.js" */
/** @import { Feed } from "../common/feeds.js" */
/** @import { Owner } from "../common/keys.js" */
/** @import { Branding } from "./brand.js" */
/** @typedef {{tenant: string, expires_at: string, public_url: string, branding: Branding}} Session */

/** @param {Api} api @returns {Promise<Feed[]>} */
export const loadFeeds = async (api) => (await api.get("feed")).feeds;

/**
 * The portal offers no choice of projection, because whatever it creates gets the token's.
 * @param {Api} api @returns {Owner}
 */
export const tenantAsOwner = (api) => ({
  id: "the tenant",
  api,
  canChange: true,
  loadChoices: async () => ({
    collections: (await loadFeeds(api)).map(({ collection }) => collection),
    projections: [],
  }),
});
