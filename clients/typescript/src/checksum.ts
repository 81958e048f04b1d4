// Digests of objects, and their sums.

import { Canonicalizer } from "./canonical.js";
import { sha256 } from "./sha256.js";
import { encoder } from "./utf8.js";

/** The number of live objects in a collection, and their checksum. */
export interface Tally {
  readonly count: number;
  /** 32 hexadecimal digits. */
  readonly checksum: string;
}

/** A SHA-256 hash as a binary string. Its first 16 bytes are an object's digest. */
export type Digest = string;

const DIGEST_BYTES = 16;
const canonicalizer = new Canonicalizer();

/** Returns the digest of the object whose JSON is in `bytes` from `start` to `end`. */
export const digestOfBytes = (id: string, bytes: Uint8Array, start = 0, end = bytes.length): Digest =>
  sha256(canonicalizer.pair(id, bytes, start, end));

/** Returns the digest of a stored row. A row that is no longer JSON gets a digest that fails the next checkpoint. */
export function digestOfRow(id: string, text: string): Digest {
  if (typeof text !== "string") throw new TypeError("a store must return each object as its JSON text");
  const bytes = encoder.encode(text);
  try {
    return digestOfBytes(id, bytes);
  } catch {
    return sha256(bytes);
  }
}

/** Returns an object's digest as 32 hexadecimal digits. A checksum is the sum of such digests, modulo 2^128. */
export function digest(objectId: string, text: string): string {
  if (typeof objectId !== "string" || typeof text !== "string")
    throw new TypeError("digest takes an id and JSON text, as strings");
  JSON.parse(text); // The canonicalizer checks only the structure.
  const sum = new RunningTally();
  sum.add(digestOfBytes(objectId, encoder.encode(text)));
  return sum.value().checksum;
}

/** A tally that is updated with each change. */
export class RunningTally {
  #count = 0;
  /** The checksum, big-endian. Adding bytes is several times faster than making a `bigint` of each digest. */
  readonly #sum = new Uint8Array(DIGEST_BYTES);

  add(added: Digest): void {
    this.#update(added, 1);
  }

  remove(removed: Digest): void {
    this.#update(removed, -1);
  }

  value(): Tally {
    return {
      count: this.#count,
      checksum: Array.from(this.#sum, (byte) => byte.toString(16).padStart(2, "0")).join(""),
    };
  }

  #update(operand: Digest, sign: 1 | -1): void {
    const sum = this.#sum;
    this.#count += sign;
    for (let i = DIGEST_BYTES - 1, carry = 0; i >= 0; i--, carry >>= 8) {
      carry += sum[i] + sign * operand.charCodeAt(i);
      sum[i] = carry;
    }
  }
}

/** A copy's own tally of one collection, and the tally that a checkpoint gives. */
export interface Comparison {
  collection: string;
  actual: Tally;
  expected: Tally;
}

export const differs = ({ actual, expected }: Comparison): boolean =>
  actual.count !== expected.count || actual.checksum !== expected.checksum;

/** The running tally of each collection in a copy. */
export class Tallies {
  readonly #byCollection = new Map<string, RunningTally>();

  of(collection: string): RunningTally {
    let tally = this.#byCollection.get(collection);
    if (!tally) this.#byCollection.set(collection, (tally = new RunningTally()));
    return tally;
  }

  /** Forgets the collections that a checkpoint does not list, and returns their names. */
  dropUnlisted(listed: ReadonlyMap<string, Tally>): string[] {
    const unlisted = [...this.#byCollection.keys()].filter((collection) => !listed.has(collection));
    for (const collection of unlisted) this.#byCollection.delete(collection);
    return unlisted;
  }

  compare(listed: ReadonlyMap<string, Tally>): Comparison[] {
    return Array.from(listed, ([collection, expected]) => ({
      collection,
      actual: this.of(collection).value(),
      expected,
    }));
  }
}

/** Returns the sum of the tallies. */
export function total(tallies: Iterable<Tally>): Tally {
  let count = 0;
  let sum = 0n;
  for (const tally of tallies) {
    count += tally.count;
    sum += BigInt(`0x${tally.checksum}`);
  }
  return { count, checksum: BigInt.asUintN(128, sum).toString(16).padStart(32, "0") };
}
