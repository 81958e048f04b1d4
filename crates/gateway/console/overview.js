// Lanes, throughput and collections.

import { badge, card, link, make, number, table, time } from "./dom.js";

/** @typedef {{lane: number, sequence: number | null, lag_seconds: number | null, settled: boolean, damaged: number}} Lane */
/** @typedef {{lanes: Lane[], node: string, served_changes: number, streams: number, at: number}} Reading */
/** @typedef {{written: number, served: number}} Rates */

const POINTS = 60;
const LATE_SECONDS = 10;

const sum = (/** @type {number[]} */ values) => values.reduce((a, b) => a + b, 0);
const isLate = (/** @type {Lane} */ lane) => !lane.settled || (lane.lag_seconds ?? Infinity) > LATE_SECONDS;

/** @param {Reading} before @param {Reading} now @returns {Rates} */
function rates(before, now) {
  const seconds = (now.at - before.at) / 1000;
  const written = sum(now.lanes.map(({ lane, sequence }) => (sequence ?? 0) - (before.lanes[lane].sequence ?? Infinity)).filter((it) => it > 0));
  // Behind a load balancer, two readings can be of different gateways.
  const served = now.node === before.node ? now.served_changes - before.served_changes : 0;
  return { written: written / seconds, served: served / seconds };
}

/** @param {Rates[]} history */
function plot(history) {
  const top = Math.max(2, ...history.flatMap(Object.values));
  const draw = (/** @type {string} */ tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const svg = draw("svg");
  svg.setAttribute("viewBox", `0 -2 ${POINTS - 1} 104`);
  svg.setAttribute("preserveAspectRatio", "none");
  for (const [series, tone] of /** @type {const} */ ([["served", "served"], ["written", "good"]])) {
    const line = svg.appendChild(draw("polyline"));
    line.classList.add(tone);
    line.setAttribute("points", history.map((it, index) => `${POINTS - history.length + index},${100 - (100 * it[series]) / top}`).join(" "));
  }
  const legend = make("span", make("span.good", "● written"), "\u2003", make("span.served", "● served here"));
  return card("Changes a second", legend, make("small.faint", number(top)), svg, make("div.heading.faint", make("small", "a minute ago"), make("small", "now")));
}

/** @param {Lane} lane */
function laneRow(lane) {
  const lag = lane.settled ? `${lane.lag_seconds?.toFixed(1)} s` : "catching up";
  const integrity = lane.damaged ? badge("wrong", `${lane.damaged} damaged`) : lane.settled ? badge("good", "verified") : make("span.faint", "not known yet");
  return [`${lane.lane}`, number(lane.sequence ?? 0), isLate(lane) ? badge("late", lag) : lag, integrity];
}

/** @param {Reading} reading @param {Rates | undefined} latest */
function figures({ lanes, streams }, latest) {
  const figure = (/** @type {string} */ label, /** @type {string} */ value, tone = "") => make("section", make("span.faint", label), make(`span.figure${tone}`, value));
  const [late, damaged] = [lanes.filter(isLate).length, sum(lanes.map((lane) => lane.damaged))];
  return [
    figure("Integrity", damaged ? `${damaged} damaged` : "No damage", damaged ? ".wrong" : ".good"),
    figure("Lag", late ? `${late} lanes late` : "Caught up", late ? ".late" : ".good"),
    figure("Written a second", latest ? number(latest.written) : "…"),
    figure("Open streams here", number(streams)),
  ];
}

/** @param {any[]} damage */
function evidence(damage) {
  const sum = (/** @type {{count: number, checksum: string} | null} */ it) => make("code", it ? `${it.count} · ${it.checksum}` : "");
  const rows = damage.map(({ tenant, ...it }) => [
    tenant ? link(tenant, "tenant", { tenant, collection: it.collection }) : `all of lane ${it.lane}`,
    it.collection,
    badge(it.state === "ended" ? "good" : "wrong", it.state),
    it.found_at ? time(it.found_at) : "",
    sum(it.recorded),
    sum(it.found),
  ]);
  const headings = ["Tenant", "Collection", "State", "Found (UTC)", "The writer's checkpoint", "The objects add up to"];
  return card("Damage", make("small.faint", "To end a quarantine, empty the feed and send it again."), table(headings, rows, ""));
}

/** @param {any[]} sources */
function sourceCard(sources) {
  const rows = sources.map((it) => [
    `${it.name} / ${it.part}`,
    badge(it.state === "running" ? "good" : it.state === "stopped" ? "wrong" : "late", it.state),
    number(it.lag),
    number(it.drift),
    it.last_error ? make("span.faint", time(it.last_error_at), " ", it.last_error) : "",
  ]);
  return card("Sources", "", table(["Source / part", "State", "Lag", "Drift", "Last error (UTC)"], rows, ""));
}

/**
 * A card that shows only while its list has entries.
 * @param {import("./api.js").Api} api @param {string} name @param {(entries: any[]) => HTMLElement} draw
 */
function whileAny(api, name, draw) {
  const place = Object.assign(make("div"), { hidden: true });
  api.repeat(async () => {
    const entries = (await api.json(name))[name];
    const fresh = draw(entries);
    place.hidden = !entries.length;
    if (!fresh.isEqualNode(place.firstChild)) place.replaceChildren(fresh);
  });
  return place;
}

/** @param {import("./api.js").Api} api */
export async function overview(api) {
  const [summary, chart, lanes, collections] = [make("div.figures"), make("div"), make("div"), make("div")];
  /** @type {Rates[]} */
  let history = [];
  /** @type {Reading | undefined} */
  let before;
  api.repeat(async () => {
    /** @type {Reading} */
    const now = { ...(await api.json("lanes")), at: performance.now() };
    if (before) history = [...history, rates(before, now)].slice(-POINTS);
    before = now;
    summary.replaceChildren(...figures(now, history.at(-1)));
    chart.replaceChildren(plot(history));
    lanes.replaceChildren(table(["Lane", "Changes", "Lag", "Integrity"], now.lanes.map(laneRow), ""));
  });
  // Apart from the lanes, which must show even while the log is out of reach.
  api.repeat(async () => {
    /** @type {Record<string, string>[]} */
    const all = (await api.json("collections")).collections;
    const rows = all.map((it) => [make("span", it.name, " ", it.loading ? badge("late", "loading") : ""), make("code", it.id_field), it.history, it.tombstone_retention]);
    collections.replaceChildren(table(["Name", "Id field", "History", "Deletes kept"], rows, "None yet. Make one with `scrollgate collection put`."));
  });
  const aside = make("small.faint", "Lag heals by waiting. Damage does not.");
  return [summary, whileAny(api, "damage", evidence), whileAny(api, "sources", sourceCard), make("div.columns", make("div.stack", chart, card("Collections", "", collections)), card("Lanes", aside, lanes))];
}
