// Turns a feed's entries into the lines that `Client.follow` yields, and verifies the checkpoints among them.

import { type Digest, differs, Tallies } from "./checksum.js";
import { type DeleteEntry, fieldsOf, type UpsertEntry } from "./entry.js";
import { ChecksumMismatchError, ProtocolError } from "./errors.js";
import { type JsonObject, parseJson } from "./json.js";
import type { Checkpoint, Delete, Line, Upsert } from "./line.js";
import type { FeedReader } from "./reader.js";

/** Keeps the digest of each live object, which is enough to verify a feed that is read from its beginning. */
class Verifier {
  readonly #digests = new Map<string, Map<string, Digest>>();
  readonly #tallies = new Tallies();

  apply(change: UpsertEntry | DeleteEntry): void {
    const tally = this.#tallies.of(change.collection);
    let digests = this.#digests.get(change.collection);
    if (!digests) this.#digests.set(change.collection, (digests = new Map()));
    const previous = digests.get(change.id);
    if (previous !== undefined) tally.remove(previous);
    if (change.operation === "upsert") {
      digests.set(change.id, change.digest);
      tally.add(change.digest);
    } else {
      digests.delete(change.id);
    }
  }

  verify(checkpoint: Checkpoint): Checkpoint {
    for (const collection of this.#tallies.dropUnlisted(checkpoint.feeds)) this.#digests.delete(collection);
    const wrong = this.#tallies.compare(checkpoint.feeds).find(differs);
    if (wrong) throw new ChecksumMismatchError(wrong.collection, checkpoint.cursor, wrong.expected, wrong.actual);
    return { ...checkpoint, verified: true };
  }
}

function toLine<T>(entry: UpsertEntry | DeleteEntry): Upsert<T> | Delete {
  const fields = fieldsOf(entry);
  const common = {
    cursor: entry.cursor,
    collection: entry.collection,
    objectId: entry.id,
    sequence: fields.sequence as number,
    time: fields.time as string,
    version: fields.version as string | undefined,
    meta: fields.meta as JsonObject | undefined,
    origin: fields.origin as string | undefined,
    previouslyErased: fields.previously_erased === true,
  };
  return entry.operation === "upsert"
    ? { operation: "upsert", ...common, object: parseJson(entry.text) as T, text: entry.text }
    : { operation: "delete", ...common, erase: fields.erase === true };
}

export async function* followLines<T>(reader: FeedReader, verify: boolean): AsyncGenerator<Line<T>, void, undefined> {
  const verifier = verify ? new Verifier() : undefined;
  try {
    for (;;) {
      for (const entry of await reader.take()) {
        if (entry.operation === "checkpoint") {
          yield verifier?.verify(entry) ?? entry;
        } else if (entry.operation !== "unknown") {
          verifier?.apply(entry);
          yield toLine<T>(entry);
        }
      }
    }
  } catch (cause) {
    throw cause instanceof SyntaxError ? new ProtocolError("a line of the response is not JSON", { cause }) : cause;
  } finally {
    reader.close();
  }
}
