// Parses a line of a feed as far as verifying and storing it requires. The object stays text.

import { type Digest, digestOfBytes, type Tally, total } from "./checksum.js";
import { ProtocolError } from "./errors.js";
import { isObject, type Json, type JsonObject, parseJson } from "./json.js";
import type { Checkpoint } from "./line.js";
import { decode, encoder } from "./utf8.js";

interface ChangeEntry {
  readonly cursor: string;
  readonly collection: string;
  readonly id: string;
  /** The line up to its object, or the whole line. See `fieldsOf`. */
  readonly head: string;
}

export interface UpsertEntry extends ChangeEntry {
  readonly operation: "upsert";
  readonly text: string;
  readonly digest: Digest;
}

export interface DeleteEntry extends ChangeEntry {
  readonly operation: "delete";
}

export type Entry = UpsertEntry | DeleteEntry | Checkpoint | { readonly operation: "unknown"; readonly cursor: string };

/** The name under which the whole account is read. */
export const ACCOUNT = "_all";

const OBJECT_KEY = ',"object":';
/** The start of an upsert as the server writes it, if its id is ASCII without escapes. */
const USUAL_START =
  /^\{"cursor":"(\w+)","operation":"upsert",(?:"collection":"([\w-]+)",)?"object_id":"([ !#-[\]-~]*)"/;
const STRING_OR_PUNCTUATION = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]/g;

/** Parses the line that `bytes` holds from `start` to `end`. `feed` is a collection's name, or `ACCOUNT`. */
export function parseEntry(feed: string, bytes: Uint8Array, start: number, end: number): Entry {
  try {
    const line = decode(bytes, start, end);
    return parseUsualUpsert(feed, line, bytes, start, end) ?? parseAnyLine(feed, line);
  } catch (cause) {
    throw new ProtocolError("a line of the response is not a line of a feed", { cause });
  }
}

/** Returns all fields of a change's line. Only `object` may be missing. */
export const fieldsOf = ({ head }: ChangeEntry): JsonObject =>
  parseJson(head.endsWith(OBJECT_KEY) ? `${head}null}` : head) as JsonObject;

/** A shortcut for nearly every line of a bootstrap, which avoids `JSON.parse`. Returns `undefined` for other lines. */
function parseUsualUpsert(
  feed: string,
  line: string,
  bytes: Uint8Array,
  start: number,
  end: number,
): UpsertEntry | undefined {
  const match = USUAL_START.exec(line);
  if (!match) return undefined;
  const collection = match[2] ?? feed;
  const idEnd = match[0].length - 1;
  const headLength = line.indexOf(OBJECT_KEY, idEnd) + OBJECT_KEY.length;
  if (collection === ACCOUNT || line[headLength] !== "{" || !line.endsWith("}")) return undefined;
  // A substring would keep the whole line in memory for as long as the id is a key.
  const id = decode(bytes, start + idEnd - match[3].length, start + idEnd);
  try {
    const digest = digestOfBytes(id, bytes, start + headLength, end - 1);
    const [head, text] = [line.slice(0, headLength), line.slice(headLength, -1)];
    return { operation: "upsert", cursor: match[1], collection, id, head, text, digest };
  } catch {
    // The bytes were not one value. Either `meta` has a member `object` or is not ASCII, or fields follow the object.
    return undefined;
  }
}

function parseAnyLine(feed: string, line: string): Entry {
  const fields = JSON.parse(line) as JsonObject;
  const cursor = string(fields, "cursor");
  const operation = string(fields, "operation");
  if (operation === "checkpoint") {
    const listed = feed === ACCOUNT ? (fields.feeds as JsonObject[]) : [{ ...fields, collection: feed }];
    const feeds = new Map(listed.map((item) => [string(item, "collection"), parseTally(item)]));
    return { operation, cursor, ...total(feeds.values()), feeds, verified: false };
  }
  if (operation !== "upsert" && operation !== "delete") return { operation: "unknown", cursor };

  const collection = feed === ACCOUNT ? string(fields, "collection") : feed;
  const id = string(fields, "object_id");
  if (operation === "delete") return { operation, cursor, collection, id, head: line };
  if (!isObject(fields.object)) throw new TypeError("an upsert has no object");
  const text = objectText(line);
  return { operation, cursor, collection, id, head: line, text, digest: digestOfBytes(id, encoder.encode(text)) };
}

function string(fields: JsonObject, name: string): string {
  const value: Json | undefined = fields[name];
  if (typeof value !== "string") throw new TypeError(`${name} is not a string`);
  return value;
}

function parseTally(fields: JsonObject): Tally {
  if (typeof fields.count !== "number") throw new TypeError("count is not a number");
  return { count: fields.count, checksum: string(fields, "checksum") };
}

/** Returns the text of the member `object` of a line that is valid JSON. */
function objectText(line: string): string {
  let depth = 0;
  let previous = "";
  let start: number | undefined;
  for (const { 0: token, index } of line.matchAll(STRING_OR_PUNCTUATION)) {
    if (token === "{" || token === "[") depth++;
    else if (token === "}" || token === "]") depth--;
    if (depth === 1 && start !== undefined) return line.slice(start, index + 1).trim();
    if (depth === 1 && token === ":" && previous === '"object"') start = index + 1;
    previous = token;
  }
  throw new TypeError("an upsert has no object");
}
