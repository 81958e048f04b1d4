// JSON in which integers are exact at any size.

import { NESTING } from "./limits.js";

/** A JSON value. An integer is a `bigint` if a `number` could not hold it safely. */
export type Json = null | boolean | number | bigint | string | Json[] | JsonObject;
export interface JsonObject {
  [key: string]: Json;
}

/** Matches wherever an unsafe integer can start, and in a few strings. */
const POSSIBLY_UNSAFE = /(?:^|[\s:,[])-?\d{16}/;
/** Strings are matched whole, to skip the digits in them. */
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
const LONE_SURROGATE = /\p{Surrogate}/u;

export const isObject = (value: unknown): value is JsonObject =>
  typeof value === "object" && value !== null && !Array.isArray(value);

/** Returns the name of a value's built-in type, such as `Date` or `Map`. It is `Object` for an ordinary object. */
export const kindOf = (value: unknown): string => Object.prototype.toString.call(value).slice("[object ".length, -1);

/** Does the same as `JSON.parse`, but returns a `bigint` for each integer that is not safe. */
export function parseJson(text: string): Json {
  const rounded = JSON.parse(text) as Json;
  if (!POSSIBLY_UNSAFE.test(text)) return rounded;
  // Node 20 does not show a reviver the digits of a number. So parse again, with the unsafe integers in quotes.
  const quoteIfUnsafe = (token: string): string =>
    /^-?\d{16,}$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${token}"` : token;
  return restoreIntegers(rounded, JSON.parse(text.replace(STRING_OR_NUMBER, quoteIfUnsafe)) as Json);
}

/** Replaces each number in `rounded` that is a string in `quoted` with that string's integer. */
function restoreIntegers(rounded: Json, quoted: Json): Json {
  if (typeof rounded === "number" && typeof quoted === "string") return BigInt(quoted);
  if (typeof rounded === "object" && rounded !== null) {
    const members = rounded as JsonObject;
    for (const key of Object.keys(members)) members[key] = restoreIntegers(members[key], (quoted as JsonObject)[key]);
  }
  return rounded;
}

/**
 * Does the same as `JSON.stringify`, but writes a `bigint` as an integer. Throws a `TypeError` for a value that
 * `JSON.stringify` would silently replace, such as `NaN` or a `Map`. Members that are `undefined` are left out.
 */
export function stringifyJson(value: unknown): string {
  return stringify(value, []);
}

/** `path` has the keys that lead to `value`. */
function stringify(value: unknown, path: (string | number)[]): string {
  if (hasToJson(value)) {
    if (value instanceof Date && Number.isNaN(value.getTime())) throw unwritable("an invalid Date", path);
    value = value.toJSON();
  }
  switch (typeof value) {
    case "string":
      if (LONE_SURROGATE.test(value)) throw unwritable("a string with half of a surrogate pair", path);
      return JSON.stringify(value);
    case "number":
      if (!Number.isFinite(value)) throw unwritable(String(value), path);
      // The exponent marks the number as a double. Without it, readers would take the padding zeros for exact digits,
      // and the server would accept a rounded id.
      return Math.abs(value) > Number.MAX_SAFE_INTEGER ? value.toExponential() : String(value);
    case "bigint":
    case "boolean":
      return String(value);
    case "object":
      return value === null ? "null" : stringifyContainer(value, path);
    default:
      throw unwritable(value === undefined ? "undefined" : `a ${typeof value}`, path);
  }
}

function stringifyContainer(container: object, path: (string | number)[]): string {
  if (path.length >= NESTING) throw unwritable(`a cycle, or more than ${NESTING} levels`, path.slice(0, 3));
  const child = (value: unknown, key: string | number): string => {
    path.push(key);
    const text = stringify(value, path);
    path.pop();
    return text;
  };
  if (Array.isArray(container)) return `[${Array.from(container, child).join(",")}]`;
  const kind = kindOf(container);
  if (kind !== "Object") throw unwritable(`an instance of ${kind}`, path);
  const members = Object.entries(container).filter(([, value]) => value !== undefined);
  return `{${members.map(([key, value]) => `${stringify(key, path)}:${child(value, key)}`).join(",")}}`;
}

const hasToJson = (value: unknown): value is { toJSON(): unknown } =>
  typeof value === "object" && value !== null && "toJSON" in value && typeof value.toJSON === "function";

const unwritable = (what: string, path: (string | number)[]): TypeError =>
  new TypeError(`JSON cannot hold ${what}${path.length > 0 ? `, at /${path.join("/")}` : ""}`);
