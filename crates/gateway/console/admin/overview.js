// The overview page. Each route has a panel of its own, because some fail while the log is unreachable, and the lanes
// must still be shown then.

import { badge, card, code, faint, figure, number, pageHeading, table } from "../common/components.js";
import { element } from "../common/dom.js";
import { damageCard, sourcesCard, topicsCard } from "./faults.js";
import { healthFigures, lanesTable, warnings } from "./health.js";
import { Throughput } from "./throughput.js";

/** @import { Page } from "../common/page.js" */
/** @import { Health } from "./health.js" */

/** @param {{collections: any[]}} response */
const collectionsTable = ({ collections }) =>
  table(
    collections,
    {
      Name: (collection) => [
        `${collection.name} `,
        collection.loading && badge("late", "loading"),
        collection.private && badge("neutral", "private"),
      ],
      "Id field": ({ id_field }) => code(id_field),
      History: ({ history }) => history,
      "Deletes kept": ({ tombstone_retention }) => tombstone_retention,
      Schema: ({ schema_mode }) => schema_mode ?? faint("none"),
      Projections: ({ projections = {} }) => Object.keys(projections).join(", ") || faint("none"),
    },
    { key: ({ name }) => name, ifEmpty: "None yet. Create one with `scrollgate collection put`." },
  );

/** @param {{level: number, latest: number}} format */
const formatFigure = ({ level, latest }) =>
  level < latest ? figure("Format level", `${level} of ${latest}`, "late") : figure("Format level", `${level}`);

/** @param {Page} page */
export function overviewPage(page) {
  const { api } = page;
  const throughput = new Throughput();
  const loadHealth = async () => {
    /** @type {Health} */
    const health = await api.get("lanes");
    throughput.record(health);
    return health;
  };
  const summary = (/** @type {Health} */ health) => [
    ...healthFigures(health),
    figure("Written a second", throughput.written === undefined ? "…" : number(throughput.written)),
  ];
  const details = (/** @type {Health} */ health) =>
    element(
      "div.columns",
      throughput.card(),
      card(
        { title: "Lanes", description: "A late lane catches up by itself. Damage needs an operator." },
        lanesTable(health),
      ),
    );
  const health = page.poll(loadHealth, { interval: 1000 });

  /** @param {string} path @param {string} field @param {(entries: any[]) => HTMLElement} render */
  const cardUnlessEmpty = (path, field, render) =>
    page.poll(() => api.get(path)).optionalPanel((response) => response[field].length > 0 && render(response[field]));
  return [
    pageHeading({ title: "Overview" }),
    health.optionalPanel(warnings),
    element(
      "div.figures",
      health.optionalPanel(summary),
      page.poll(() => api.get("upgrade")).optionalPanel(formatFigure),
    ),
    cardUnlessEmpty("topics", "faults", topicsCard),
    cardUnlessEmpty("damage", "damage", damageCard),
    cardUnlessEmpty("sources", "sources", sourcesCard),
    health.panel(details),
    card(
      { title: "Collections" },
      page.live(() => api.get("collections"), collectionsTable),
    ),
  ];
}
