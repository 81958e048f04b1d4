// Verifies hints, which are signed according to the Standard Webhooks specification.

import { InvalidHintError } from "./errors.js";
import { isObject } from "./json.js";
import { HINT_TOLERANCE } from "./limits.js";
import { checkNumber, checkOptions } from "./options.js";
import { bytesOf, hmacSha256 } from "./sha256.js";
import { concatenate, decode, encoder } from "./utf8.js";

/** A notice that some of a tenant's feeds have changed. */
export interface Hint {
  id: string;
  timestamp: Date;
  /** The collections to read. The signature does not cover them. */
  collections: string[];
  /** The tenant, if the endpoint is a partner's. The signature covers it only if the endpoint has a JSON body. */
  tenant: string | undefined;
}

/** The headers of a request from `fetch`, or from Node's `http`. */
export type HintHeaders = { get(name: string): string | null } | Record<string, string | string[] | undefined>;

function header(headers: HintHeaders, name: string): string {
  if (typeof headers.get === "function") return headers.get(name) ?? "";
  const values = Object.entries(headers).flatMap(([key, value]) => (key.toLowerCase() === name ? (value ?? []) : []));
  return values.join(", ");
}

function bodyBytes(body: unknown): Uint8Array {
  if (body === undefined || body === null || typeof body === "string") return encoder.encode(body ?? "");
  if (ArrayBuffer.isView(body)) return new Uint8Array(body.buffer, body.byteOffset, body.byteLength);
  if (body instanceof ArrayBuffer) return new Uint8Array(body);
  throw new TypeError("pass the hint's body as it was received, as a string or bytes, and not parsed");
}

function signingKey(secret: unknown): Uint8Array {
  const base64 = typeof secret === "string" ? secret.trim().replace(/^whsec_/, "") : "";
  if (!/^[A-Za-z0-9+/]{2,}={0,2}$/.test(base64))
    throw new TypeError("a hint's secret must be whsec_ followed by base64");
  return bytesOf(atob(base64));
}

/** Takes the same time wherever the strings differ. */
function constantTimeEqual(expected: string, given: string): boolean {
  let difference = expected.length ^ given.length;
  for (let i = 0; i < expected.length; i++) difference |= expected.charCodeAt(i) ^ given.charCodeAt(i);
  return difference === 0;
}

/** Prefers the body's tenant to the header's, because only the body is signed. */
function tenantOf(body: Uint8Array, headers: HintHeaders): string | undefined {
  try {
    const fields: unknown = body.length > 0 ? JSON.parse(decode(body)) : {};
    if (isObject(fields) && typeof fields.tenant === "string") return fields.tenant;
    return decodeURIComponent(header(headers, "scrollgate-tenant")) || undefined;
  } catch {
    throw new InvalidHintError("the hint's body or its Scrollgate-Tenant header is malformed");
  }
}

/**
 * Checks a hint's signature and timestamp, and returns its contents. Throws `InvalidHintError` if either is wrong.
 *
 * While you move to a new secret, pass both. `tolerance` is how far the timestamp may be from the clock, in
 * milliseconds. The default is five minutes.
 */
export function verifyHint(
  body: string | Uint8Array | ArrayBuffer | null | undefined,
  headers: HintHeaders,
  secret: string | readonly string[],
  options: { tolerance?: number | undefined } = {},
): Hint {
  checkOptions(options, ["tolerance"]);
  checkNumber("tolerance", options.tolerance, 0);
  const keys = [secret].flat().map(signingKey);
  const bytes = bodyBytes(body);
  const [id, seconds, signatures] = ["webhook-id", "webhook-timestamp", "webhook-signature"].map((name) => {
    const value = header(headers, name);
    if (!value) throw new InvalidHintError(`the header ${name} is missing`);
    return value;
  });

  const signed = concatenate([encoder.encode(`${id}.${seconds}.`), bytes]);
  const expected = keys.map((key) => `v1,${btoa(hmacSha256(key, signed))}`);
  const isSigned = signatures
    .split(/,? +/)
    .some((given) => expected.some((signature) => constantTimeEqual(signature, given)));
  if (!isSigned) throw new InvalidHintError("the hint's signature does not match the secret");

  const timestamp = new Date(/^\d+$/.test(seconds) ? Number(seconds) * 1000 : NaN);
  const isRecent = Math.abs(Date.now() - timestamp.getTime()) <= (options.tolerance ?? HINT_TOLERANCE);
  if (!isRecent) throw new InvalidHintError("the hint's timestamp is too far from this machine's clock");

  const collections = header(headers, "scrollgate-collections").match(/[^\s,]+/g) ?? [];
  return { id, timestamp, collections: [...collections], tenant: tenantOf(bytes, headers) };
}
