// Checks and serialises the changes that a producer sends.

import { InvalidChangeError } from "./errors.js";
import { type JsonObject, parseJson, stringifyJson } from "./json.js";
import { META_BYTES, OBJECT_BYTES, OBJECT_ID_BYTES, TENANT_BYTES } from "./limits.js";
import { checkOptions } from "./options.js";
import { utf8Length } from "./utf8.js";

/** A tenant's name or an object's id. An integer stands for the string of its digits, and a `number` must be safe. */
export type Id = string | number | bigint;

interface ChangeOptions {
  /** Orders the changes to one object, and makes a retry safe. It is an integer below 2^64, or a time. */
  version?: number | bigint | Date | string | undefined;
  /** Orders changes that have the same version. */
  revision?: number | undefined;
  /** The reason for the change, which readers receive with it. */
  meta?: object | undefined;
}

export interface UpsertOptions extends ChangeOptions {
  /** The default is the member that the collection's `id_field` names. */
  objectId?: Id | undefined;
}

export interface DeleteOptions extends ChangeOptions {
  /** Also removes the object's history. */
  erase?: boolean | undefined;
}

/** A change as it was sent. Errors list these. */
export interface Change {
  operation: "upsert" | "delete";
  tenant: string;
  collection: string;
  objectId?: string;
  object?: JsonObject;
  version?: number | bigint | string;
  revision?: number;
  meta?: JsonObject;
  erase?: boolean;
}

/** One line of a request to `/ingest`. */
export interface SerializedChange {
  /** The JSON, with its newline. */
  readonly line: string;
  readonly bytes: number;
  /** Whether sending the change again, after any later change, has no effect. */
  readonly isRepeatable: boolean;
}

export function serializeUpsert(
  tenant: Id,
  collection: string,
  object: object,
  options: UpsertOptions,
): SerializedChange {
  checkOptions(options, ["version", "revision", "meta", "objectId"]);
  const text = objectText("the object", object, OBJECT_BYTES);
  const { id } = object as { id?: unknown };
  const objectId = options.objectId ?? undefined;
  if (objectId === undefined && typeof id === "number") checkExact("the object's id", id);
  return serialize(tenant, collection, options, {
    operation: '"upsert"',
    object_id: objectId === undefined ? undefined : idText("objectId", objectId, OBJECT_ID_BYTES),
    object: text,
  });
}

export function serializeDelete(
  tenant: Id,
  collection: string,
  objectId: Id,
  options: DeleteOptions,
): SerializedChange {
  checkOptions(options, ["version", "revision", "meta", "erase"]);
  return serialize(tenant, collection, options, {
    operation: '"delete"',
    object_id: idText("the object's id", objectId, OBJECT_ID_BYTES),
    erase: options.erase ? json("erase", options.erase) : undefined,
  });
}

export function deserialize({ line }: SerializedChange): Change {
  const { object_id: objectId, ...fields } = parseJson(line) as JsonObject;
  return (objectId === undefined ? fields : { ...fields, objectId }) as unknown as Change;
}

/** `fields` has the JSON text of the members that depend on the operation. */
function serialize(
  tenant: Id,
  collection: string,
  { version, revision, meta }: ChangeOptions,
  fields: Record<string, string | undefined>,
): SerializedChange {
  if (typeof collection !== "string") throw new InvalidChangeError("the collection must be a string");
  if (typeof version === "number") checkExact("the version", version);
  // Callers without a type checker often pass null for an absent value.
  const texts = {
    tenant: idText("the tenant", tenant, TENANT_BYTES),
    collection: json("the collection", collection),
    version: version == null ? undefined : json("the version", version),
    revision: revision == null ? undefined : json("the revision", revision),
    meta: meta == null ? undefined : objectText("meta", meta, META_BYTES),
    ...fields,
  };
  // The invalid dates of some libraries become null, and the server would take the change for one without a version.
  if (texts.version === "null") throw new InvalidChangeError("the version is not a valid time");
  const members = Object.entries(texts).filter(([, text]) => text !== undefined);
  const line = `{${members.map(([name, text]) => `"${name}":${text}`).join(",")}}\n`;
  return { line, bytes: utf8Length(line), isRepeatable: texts.version !== undefined };
}

function json(what: string, value: unknown): string {
  try {
    return stringifyJson(value);
  } catch (cause) {
    throw new InvalidChangeError(`${what} is invalid: ${cause instanceof Error ? cause.message : String(cause)}`, {
      cause,
    });
  }
}

function checkExact(what: string, value: number): void {
  if (!Number.isSafeInteger(value)) {
    throw new InvalidChangeError(
      `${what} is ${value}, which is not a safe integer and may have been rounded; pass a bigint`,
    );
  }
}

function checkSize(what: string, text: string, limit: number): void {
  // UTF-8 has at most three bytes for each code unit, so short texts need not be measured.
  if (3 * text.length > limit && utf8Length(text) > limit)
    throw new InvalidChangeError(`${what} is over the limit of ${limit} bytes`);
}

function idText(what: string, id: Id, limit: number): string {
  if (typeof id === "number") checkExact(what, id);
  else if (typeof id !== "string" && typeof id !== "bigint")
    throw new InvalidChangeError(`${what} must be a string or an integer`);
  checkSize(what, String(id), limit);
  return json(what, String(id));
}

function objectText(what: string, object: object, limit: number): string {
  const text = json(what, object);
  if (!text.startsWith("{")) throw new InvalidChangeError(`${what} must be a JSON object`);
  checkSize(what, text, limit);
  return text;
}
