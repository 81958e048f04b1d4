// Turns the response of `/admin/lanes` into warnings, summary figures and the table of lanes. Whatever the gateway
// could not find out is shown as unknown, and never as zero or as healthy.

import { badge, count, duration, faint, figure, notice, number, table } from "../common/components.js";

/**
 * @typedef {object} Lane
 * @property {number} lane
 * @property {number} shard
 * @property {boolean} missing
 * @property {number | null} sequence
 * @property {number | null} lag_seconds
 * @property {number | null} backlog
 * @property {boolean} settled
 * @property {number} damaged
 * @property {{worker: string, writing: boolean, warm: boolean}[] | null} copies
 * @property {{age_seconds: number | null, overdue: boolean} | null} snapshots
 */
/**
 * @typedef {object} Health
 * @property {Lane[]} lanes
 * @property {number | null} workers
 * @property {string} node
 * @property {number} served_changes
 * @property {number} streams
 * @property {boolean} awaits_import
 * @property {number | null} backup_age_seconds
 * @property {boolean} backup_overdue
 */

/** A lane whose lag exceeds this is late. */
const LATE_SECONDS = 10;
/** A lane with more batches than this in its inbox is overloaded. The alert has the same threshold. */
const LARGE_BACKLOG = 100;

export const sum = (/** @type {number[]} */ values) => values.reduce((a, b) => a + b, 0);
const isLate = (/** @type {Lane} */ lane) => !lane.settled || (lane.lag_seconds ?? Infinity) > LATE_SECONDS;

/**
 * The marker that ends a source's transaction counts as a batch until the lane's next write. A running worker decides
 * a single real batch at once, so a backlog of 1 is then shown as none.
 * @param {Lane} lane @param {Health} health
 */
const backlogOf = ({ backlog }, { workers }) => (backlog === 1 && workers ? 0 : backlog);

/** @param {Health} health */
export function warnings({ lanes, workers, awaits_import }) {
  const missing = lanes.filter((lane) => lane.missing);
  const shardWarnings = [...new Set(missing.map((lane) => lane.shard))].map((shard) => {
    const numbers = missing.filter((lane) => lane.shard === shard).map(({ lane }) => lane);
    const effect = `The tenants of these lanes cannot read their feeds, and their state is unknown: ${numbers.join(", ")}.`;
    return notice("wrong", `Shard ${shard} is not answering.`, effect);
  });
  return [
    awaits_import &&
      notice("late", "Waiting for an import.", "Tenants and writers get 503 until it is complete."),
    workers === 0 &&
      notice(
        "wrong",
        "No ingest worker is running.",
        "Accepted changes wait in the backlog, and reach no feed until a worker starts.",
      ),
    workers === null &&
      notice("late", "Kafka does not say which workers are running.", "Check that this gateway can reach the brokers."),
    ...shardWarnings,
  ];
}

/** @param {Health} health */
function integrityFigure({ lanes }) {
  const damaged = sum(lanes.map((lane) => lane.damaged));
  if (damaged) return figure("Integrity", `${number(damaged)} damaged`, "wrong");
  return lanes.every((lane) => lane.settled)
    ? figure("Integrity", "No damage", "good")
    : figure("Integrity", "Unknown", "late");
}

/** @param {Health} health */
function lagFigure({ lanes, workers }) {
  const missing = lanes.filter((lane) => lane.missing).length;
  const late = lanes.filter(isLate).length;
  if (missing) return figure("Lag", `${count(missing, "lane")} missing`, "wrong");
  if (workers === 0) return figure("Lag", "Not writing", "wrong");
  return late ? figure("Lag", `${count(late, "lane")} late`, "late") : figure("Lag", "Caught up", "good");
}

/** @param {Health} health */
function backlogFigure(health) {
  const known = health.lanes.flatMap((lane) => backlogOf(lane, health) ?? []);
  const batches = count(sum(known), "batch", "batches");
  if (known.length < health.lanes.length)
    return figure("Backlog", sum(known) ? `At least ${batches}` : "Unknown", "late");
  const isGrowing = known.some((backlog) => backlog > (health.workers ? LARGE_BACKLOG : 0));
  return figure("Backlog", batches, isGrowing ? "late" : "neutral");
}

/**
 * A deployment that neither has a backup nor expects one gets no figure.
 * @param {Health} health
 */
function backupFigures({ backup_age_seconds: age, backup_overdue: overdue }) {
  if (age === null) return overdue ? [figure("Last backup", "None", "late")] : [];
  return [figure("Last backup", `${duration(age)} ago`, overdue ? "late" : "neutral")];
}

/** @param {Health} health */
export const healthFigures = (health) => [
  integrityFigure(health),
  lagFigure(health),
  health.workers === null
    ? figure("Workers", "Unknown", "late")
    : figure("Workers", number(health.workers), health.workers ? "neutral" : "wrong"),
  backlogFigure(health),
  ...backupFigures(health),
];

/** @param {Lane} lane */
function lagCell(lane) {
  if (lane.missing) return badge("wrong", `shard ${lane.shard} missing`);
  const lag = lane.settled && lane.lag_seconds !== null ? `${lane.lag_seconds.toFixed(1)} s` : "catching up";
  return isLate(lane) ? badge("late", lag) : lag;
}

/** @param {Lane} lane */
function integrityCell({ damaged, settled }) {
  if (damaged) return badge("wrong", `${damaged} damaged`);
  return settled ? badge("good", "verified") : faint("unknown");
}

/** @param {Lane} lane */
function standbyCell({ copies }) {
  if (!copies) return faint("unknown");
  const standbys = copies.filter((copy) => !copy.writing);
  const warm = standbys.some((copy) => copy.warm);
  const cell = warm ? badge("good", "warm") : badge("late", standbys.length ? "loading" : "none");
  cell.title = copies.map(({ worker, writing }) => `${writing ? "Writer" : "Standby"}: ${worker}`).join("\n");
  return cell;
}

/** @param {Lane} lane */
function snapshotCell({ snapshots }) {
  if (!snapshots) return faint("unknown");
  const { age_seconds: age, overdue } = snapshots;
  if (age === null) return overdue ? badge("late", "none") : faint("none");
  const text = age < 3600 ? `${Math.floor(age / 60)} min old` : `${Math.floor(age / 3600)} h old`;
  return overdue ? badge("late", text) : text;
}

const numberIfKnown = (/** @type {number | null} */ value) => (value === null ? faint("unknown") : number(value));

/** @param {Health} health */
export const lanesTable = (health) =>
  table(
    health.lanes,
    {
      Lane: ({ lane }) => `${lane}`,
      Changes: ({ sequence, settled }) => numberIfKnown(sequence ?? (settled ? 0 : null)),
      Backlog: (lane) => numberIfKnown(backlogOf(lane, health)),
      Lag: lagCell,
      Integrity: integrityCell,
      ...(health.lanes.some((lane) => lane.copies) && { Standby: standbyCell }),
      ...(health.lanes.some((lane) => lane.snapshots) && { Snapshot: snapshotCell }),
    },
    { layout: "compact" },
  );
