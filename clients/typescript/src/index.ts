/// <reference lib="es2022" preserve="true" />
/// <reference lib="esnext.disposable" preserve="true" />

export type { Change, DeleteOptions, Id, UpsertOptions } from "./change.js";
export { digest, type Tally } from "./checksum.js";
export {
  Client,
  type ClientOptions,
  type FeedInfo,
  type FollowOptions,
  type ReplicaOptions,
  type TenantInfo,
} from "./client.js";
export type { Credential } from "./credential.js";
export * from "./errors.js";
export { type Hint, type HintHeaders, verifyHint } from "./hint.js";
export { type Json, type JsonObject, parseJson, stringifyJson } from "./json.js";
export type { Checkpoint, Delete, Line, Upsert } from "./line.js";
export type { CallOptions, ConnectionOptions } from "./options.js";
export type { Outcomes } from "./ingest.js";
export { Producer, type ProducerOptions } from "./producer.js";
export { Replica } from "./replica.js";
export type { Row, Store, Transaction } from "./store.js";
