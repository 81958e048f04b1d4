// The driver of the conformance suite. tests/system/conformance/README.md describes its protocol.

import { createInterface } from "node:readline";
import {
  Client,
  digest,
  OutcomeUnknownError,
  parseJson,
  Producer,
  RejectedError,
  stringifyJson,
  verifyHint,
} from "scrollgate";

/** @type {Client} */
let client;
/** @type {AsyncGenerator<import("scrollgate").Line, void> | undefined} */
let lines;
/** @type {import("scrollgate").Replica} */
let replica;
/** @type {AsyncGenerator<import("scrollgate").Checkpoint, void> | undefined} */
let checkpoints;
/** @type {Producer} */
let producer;

/** @param {number | undefined} seconds */
const milliseconds = (seconds) => (seconds === undefined ? undefined : seconds * 1000);

/** @type {Record<string, (command: any) => unknown>} */
const commands = {
  client({ url, key, keys, tenant, retry_for, idle_timeout }) {
    const nextKey = () => (keys.length > 1 ? keys.shift() : keys[0]);
    const options = { tenant, retryFor: milliseconds(retry_for), idleTimeout: milliseconds(idle_timeout) };
    client = new Client(url, keys ? nextKey : key, options);
  },
  async follow({ feed, collections, cursor, since }) {
    await lines?.return();
    lines = client.follow(feed, { collections, cursor, since });
  },
  async read() {
    const taken = [];
    for (let line; (line = (await lines?.next())?.value);) {
      const { operation, cursor } = line;
      if (line.operation === "checkpoint") return [...taken, { operation, cursor }];
      const object = line.operation === "upsert" ? stringifyJson(line.object) : undefined;
      taken.push({ operation, cursor, collection: line.collection, object_id: line.objectId, object });
    }
    throw new Error("the iterator has ended");
  },
  tenants: async () => (await client.tenants()).map(({ tenant }) => tenant),
  async replica({ feed, collections, store: url }) {
    await checkpoints?.return();
    checkpoints = undefined;
    const store = url && (await (await import("./postgres.mjs")).connect(url)).store;
    replica = client.replica(feed, { collections, store });
  },
  sync: () => replica.sync().then(() => replica.cursor),
  rebuild: () => replica.rebuild().then(() => replica.cursor),
  watch: () => (checkpoints ??= replica.follow()).next().then(() => replica.cursor),
  objects() {
    const collections = Array.from(replica.collections, ([name, objects]) => [
      name,
      Object.fromEntries(Array.from(objects, ([id, object]) => [id, stringifyJson(object)])),
    ]);
    return Object.fromEntries(collections);
  },
  async close() {
    await Promise.all([lines?.return(), checkpoints?.return()]);
    await client.close();
  },
  digest: ({ object_id, object }) => digest(object_id, object),
  verify_hint({ body, headers, secrets }) {
    const { collections, tenant = null } = verifyHint(body, headers, secrets);
    return { collections, tenant };
  },
  producer({ url, token, retry_for, batch_size }) {
    producer = new Producer(url, token, { retryFor: milliseconds(retry_for), batchSize: batch_size, flushAfter: null });
  },
  async upsert({ tenant, collection, objects, version }) {
    for (const text of objects)
      await producer.upsert(tenant, collection, /** @type {object} */ (parseJson(text)), { version });
  },
  delete: ({ tenant, collection, object_id, version }) => producer.delete(tenant, collection, object_id, { version }),
  flush: () => producer.flush().then(() => producer.outcomes),
  close_producer: () => producer.close().then(() => producer.outcomes),
};

/** @param {Error} error */
function describe(error) {
  return {
    type: error.name,
    message: error.message,
    rejected:
      error instanceof RejectedError
        ? error.rejected.map(({ code, change }) => ({ code, tenant: change.tenant }))
        : undefined,
    changes: error instanceof OutcomeUnknownError ? error.changes.length : undefined,
  };
}

for await (const text of createInterface({ input: process.stdin })) {
  const command = /** @type {{ command: string }} */ (parseJson(text));
  try {
    console.log(JSON.stringify({ ok: (await commands[command.command](command)) ?? null }));
  } catch (error) {
    console.log(JSON.stringify({ error: describe(/** @type {Error} */ (error)) }));
  }
}
