// The lines of a feed, as callers see them.

import type { Tally } from "./checksum.js";
import type { JsonObject } from "./json.js";

interface ChangeFields {
  /** Continue from this cursor to get the lines after this one. */
  readonly cursor: string;
  readonly collection: string;
  readonly objectId: string;
  /** The change's number in its collection's feed, counted from 1. */
  readonly sequence: number;
  /** When the change was written to the log, in RFC 3339 format. */
  readonly time: string;
  /** The version as the provider wrote it. */
  readonly version: string | undefined;
  /** The provider's reason for the change. */
  readonly meta: JsonObject | undefined;
  /** `backfill` or `repair`, if the change was written in that mode. */
  readonly origin: string | undefined;
  /** Whether an earlier change erased the object. Remove every copy of its earlier versions. */
  readonly previouslyErased: boolean;
}

/** An object was created or updated. */
export interface Upsert<T = JsonObject> extends ChangeFields {
  readonly operation: "upsert";
  /** The object's whole new state. An integer that is not safe is a `bigint`. */
  readonly object: T;
  /** The object's JSON, with the provider's order of keys and spelling of numbers. */
  readonly text: string;
}

/** An object was deleted. */
export interface Delete extends ChangeFields {
  readonly operation: "delete";
  /** Whether this delete erases the object. Remove every copy of its earlier versions. */
  readonly erase: boolean;
}

/** The count and checksum that a correct copy has at a cursor. For an account, they are the sums of `feeds`. */
export interface Checkpoint extends Tally {
  readonly operation: "checkpoint";
  readonly cursor: string;
  /** The tally of each collection. A collection that is not listed is empty. */
  readonly feeds: ReadonlyMap<string, Tally>;
  /** Whether the library has compared the checkpoint with the objects before it. */
  readonly verified: boolean;
}

export type Line<T = JsonObject> = Upsert<T> | Delete | Checkpoint;
