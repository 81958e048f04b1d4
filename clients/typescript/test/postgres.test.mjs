// The README's PostgreSQL store, on a real server.

import assert from "node:assert/strict";
import { test } from "node:test";
import { ChecksumMismatchError, Client } from "scrollgate";
import { newTenant, setting } from "./fixtures.mjs";
import { connect } from "./postgres.mjs";

// Two at once, as when two processes start together on an empty database.
const [{ pool, store }, second] = await Promise.all([1, 2].map(() => connect(setting("TEST_DATABASE"))));

async function setUp() {
  const { name, url, key, write } = await newTenant();
  const replica = `users@${name}`;
  const rows = async () =>
    (await pool.query("SELECT id, object FROM scrollgate_objects WHERE replica = $1 ORDER BY id", [replica])).rows;
  return { client: new Client(url, key, { tenant: name }), replica, rows, write };
}

test("two replicas share a store, whose text is exact", async () => {
  const { client, rows, write } = await setUp();
  const odd = '{"id":"NULL","z":"\\u0000 \\\\ \\"","a":[10.50,820982911946154508]}';
  await write(odd, ...Array.from({ length: 2500 }, (_, id) => `{"id":${id}}`));
  const replicas = [store, second.store].map((shared) => client.replica("users", { store: shared }));
  for (const count of [2501, 2502, 2503]) {
    const checkpoints = await Promise.all(replicas.map((replica) => replica.sync()));
    assert.deepEqual(
      checkpoints.map((checkpoint) => checkpoint.count),
      [count, count],
    );
    await write(`{"id":${count}}`);
  }
  assert.deepEqual((await rows()).at(-1), { id: "NULL", object: odd });
  assert.throws(() => replicas[0].objects, /query that instead/);
});

test("a row that another program has changed fails the checkpoint, until the feed or a rebuild replaces it", async () => {
  const { client, replica: name, rows, write } = await setUp();
  const damage = () => pool.query("UPDATE scrollgate_objects SET object = 'not JSON' WHERE replica = $1", [name]);
  await write('{"id":"a"}');
  const running = client.replica("users", { store });
  await running.sync();
  await damage();
  await write('{"id":"a","n":1}');
  await running.sync();

  await damage();
  const restarted = client.replica("users", { store });
  await assert.rejects(restarted.sync(), ChecksumMismatchError);
  await restarted.rebuild();
  assert.deepEqual(await rows(), [{ id: "a", object: '{"id":"a","n":1}' }]);
});

test("a rebuild that loses its connection leaves the old rows, which stay readable throughout", async () => {
  const { client, rows, write } = await setUp();
  await write('{"id":"a"}');
  await client.replica("users", { store }).sync();
  await write('{"id":"b"}');

  /** @type {unknown[]} */
  let duringRebuild = [];
  /** @type {import("scrollgate").Store} */
  const interrupted = {
    async begin(name) {
      const transaction = await store.begin(name);
      const commit = transaction.commit.bind(transaction);
      transaction.commit = async (cursor) => {
        duringRebuild = await rows();
        await pool.query(`SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
          WHERE datname = current_database() AND state = 'idle in transaction'`);
        await commit(cursor);
      };
      return transaction;
    },
  };
  await assert.rejects(client.replica("users", { store: interrupted }).rebuild(), /connection/i);
  const before = [{ id: "a", object: '{"id":"a"}' }];
  assert.deepEqual([duringRebuild, await rows()], [before, before]);
  assert.equal((await client.replica("users", { store }).sync()).count, 2);
});
