// A list that the server returns in pages. Its filters and its cursor are in the URL's fragment.

import { query } from "./api.js";
import { link } from "./components.js";
import { element } from "./dom.js";
import { parseJson } from "./json.js";

/** @import { Child } from "./dom.js" */
/** @import { Page } from "./page.js" */

const PAGE_SIZE = "100";

/**
 * @param {Page} page
 * @param {{name: string, route?: string, filters?: string[]}} list `name` is both the path and the response's field.
 *   `route` is the page that shows the list, and `filters` are those of its parameters that the server takes.
 * @param {(items: any[]) => Child | Child[]} render
 */
export function pagedList(page, { name, route = name, filters = [] }, render) {
  const chosen = Object.fromEntries(filters.map((filter) => [filter, page.parameters.get(filter)]));
  const cursor = page.parameters.get("cursor");
  return page.live(
    () => page.api.request("GET", name + query({ ...chosen, cursor, limit: PAGE_SIZE })),
    ({ text, nextCursor }) => [
      ...[render(parseJson(text)[name])].flat(),
      (cursor || nextCursor) &&
        element(
          "div.pager",
          cursor && link("← First page", route, chosen),
          nextCursor && link("Next page →", route, { ...chosen, cursor: nextCursor }),
        ),
    ],
  );
}
