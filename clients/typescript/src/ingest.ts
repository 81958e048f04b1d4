// One request to `/ingest`, and what its result says about the batch.

import { deserialize, type SerializedChange } from "./change.js";
import { ApiError, ConnectionFailedError, InvalidRequestError, ProtocolError } from "./errors.js";
import { neverConnected } from "./exchange.js";
import { isObject, type Json, type JsonObject } from "./json.js";
import type { Transport } from "./transport.js";

/** The number of changes with each outcome. */
export interface Outcomes {
  applied: number;
  unchanged: number;
  stale: number;
  /** Stored durably, but not decided by the time of the response. */
  accepted: number;
}

/** Why the server did not take a change. */
export interface Refusal {
  code: string;
  detail: string;
}

export interface Answer {
  /** Absent if the request was refused as a whole, in which case the other changes must be sent again. */
  outcomes?: Outcomes;
  /** By the change's index in the batch. */
  refused: Map<number, Refusal>;
}

/** Returns whether some changes of a request that failed with `error` may have been written, or may still be. */
export function mayHaveBeenWritten(error: unknown): boolean {
  if (error instanceof ApiError) return error.status >= 500;
  if (error instanceof ProtocolError) return true;
  return error instanceof ConnectionFailedError && !neverConnected(error);
}

/** Returns whether a request was refused for its size, as by a proxy whose limit is below that of a batch. */
export const isTooLarge = (error: unknown): boolean => error instanceof ApiError && error.status === 413;

export function compress(batch: readonly SerializedChange[]): Promise<Blob> {
  const plain = new Blob([batch.map(({ line }) => line).join("")]);
  return new Response(plain.stream().pipeThrough(new CompressionStream("gzip"))).blob();
}

/** Sends a batch once, as the compressed `body`. Throws unless the answer says what became of its changes. */
export async function ingest(
  transport: Transport,
  batch: readonly SerializedChange[],
  body: Blob,
  signal: AbortSignal,
): Promise<Answer> {
  const headers = { "content-type": "application/x-ndjson", "content-encoding": "gzip" };
  const exchange = await transport.send({ path: "ingest", headers, body }, signal);
  const isSuccess = exchange.status === 200 || exchange.status === 202;
  // With these statuses a cut body is a lost response, so it must not be ignored as `problem` would.
  const document = await (isSuccess || exchange.status === 409 ? exchange.json() : exchange.problem());
  if (isSuccess || document.code === "rejected") return answerOf(document, batch.length);

  const error = exchange.errorFrom(document);
  const refused = blamedChanges(error, document, batch);
  if (refused.size > 0) return { refused };
  if (!isTooLarge(error) || batch.length > 1) throw error;
  return { refused: new Map([[0, { code: "too_large", detail: error.message }]]) };
}

/** Returns the changes because of which a request was refused as a whole. */
function blamedChanges(error: ApiError, problem: JsonObject, batch: readonly SerializedChange[]): Map<number, Refusal> {
  const { code, detail } = error;
  if (error instanceof InvalidRequestError) return refusals(problem.errors, code, batch.length);
  if (code !== "upgrade_required") return new Map();
  // Of all changes, only an erasure needs a higher format level.
  return new Map(batch.flatMap((change, index) => (deserialize(change).erase ? [[index, { code, detail }]] : [])));
}

function answerOf(document: JsonObject, size: number): Answer {
  const refused = refusals(document.rejected, "rejected", size);
  const [applied, unchanged, stale, accepted] = ["applied", "unchanged", "stale", "accepted"].map((name) =>
    Number(document[name] ?? 0),
  );
  if (applied + unchanged + stale + accepted + refused.size !== size)
    throw new ProtocolError("the response does not account for every change; check the URL");
  return { outcomes: { applied, unchanged, stale, accepted }, refused };
}

function refusals(list: Json | undefined, defaultCode: string, size: number): Map<number, Refusal> {
  const refused = new Map<number, Refusal>();
  for (const { index, code, detail } of Array.isArray(list) ? list.filter(isObject) : []) {
    if (typeof index === "number" && Number.isInteger(index) && index >= 0 && index < size) {
      refused.set(index, {
        code: typeof code === "string" ? code : defaultCode,
        detail: typeof detail === "string" ? detail : "",
      });
    }
  }
  return refused;
}
