// What is particular to reading in JavaScript. The conformance suite has the scenarios that all clients share.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { getEventListeners, once } from "node:events";
import { Readable } from "node:stream";
import { test } from "node:test";
import { inspect, promisify } from "node:util";
import { Client, ConnectionFailedError, Producer, ProtocolError, stringifyJson, UnauthorizedError } from "scrollgate";
import { answer, EMPTY_CHECKPOINT, mock, newTenant, startFeed, waitUntil } from "./fixtures.mjs";

test("changing an object that was read affects neither the copy nor its checksum", async () => {
  const { client, write } = await newTenant();
  await write('{"id":"a","tags":[1],"n":820982911946154508}');
  const replica = client.replica("users");
  const { objects } = replica;
  await replica.sync();
  Object.assign(objects.get("a") ?? {}, { tags: "changed" });
  assert.deepEqual([...objects], [["a", { id: "a", tags: [1], n: 820982911946154508n }]]);
  assert.match(inspect(objects), /820982911946154508n/);

  await write('{"id":"a"}', '{"id":"__proto__"}');
  assert.equal((await replica.sync()).count, 2);
  await replica.rebuild();
  assert.deepEqual([...objects.values()], [{ id: "a" }, { id: "__proto__" }]);
});

test("calls of sync may overlap with each other and with follow", async () => {
  const { client, write } = await newTenant();
  const replica = client.replica("users");
  const writeAndSync = async (/** @type {number} */ id) => {
    await write(`{"id":${id}}`);
    await replica.sync();
    assert.ok(replica.objects.has(String(id)));
  };
  await Promise.all([1, 2, 3, 4].map(writeAndSync));
  const counts = [];
  for await (const { count } of replica.follow()) {
    if (counts.push(count) === 3) break;
    await writeAndSync(count + 1);
  }
  assert.deepEqual(counts, [4, 5, 6]);
});

test("a follow that is retrying lets sync go first, and continues afterwards", async (t) => {
  const upsert = '{"cursor":"1","operation":"upsert","object_id":"a","object":{}}\n';
  for (const outage of ["before the first line", "between checkpoints", "after sync was called"]) {
    let isDown = true;
    /** @type {import("node:http").ServerResponse | undefined} */
    let stream;
    const { url } = await mock(t, (response, { headers, body }, index) => {
      if (body) return response.writeHead(204).end();
      if (headers.prefer !== "stream" || !isDown) return startFeed(response).end(EMPTY_CHECKPOINT);
      if (index > 0 || outage === "before the first line") return answer(response, 429, {});
      return (stream = startFeed(response)).write(upsert);
    });
    let retries = 0;
    const client = new Client(url, "key", { onRetry: () => retries++ });
    t.after(() => client.close());
    const replica = client.replica("users");
    const followed = replica.follow().next();
    await waitUntil(() => stream ?? retries);
    if (outage === "between checkpoints") stream?.end();
    if (outage !== "after sync was called") await waitUntil(() => retries);
    const synced = replica.sync({ signal: AbortSignal.timeout(20_000) });
    stream?.end();
    assert.equal((await synced).cursor, "C", outage);
    isDown = false;
    assert.equal((await followed).value?.cursor, "C");
    assert.equal(replica.objects.size, 0);
  }
});

test("sync gives up after its own retries while a follow goes on waiting", async (t) => {
  // This wait is longer than the default limit of `sync`, and `follow` has no limit.
  const { url, requests } = await mock(t, (response) => response.writeHead(503, { "retry-after": "3000" }).end());
  const client = new Client(url, "key");
  t.after(() => client.close());
  const replica = client.replica("users");
  const followed = replica.follow().next();
  await waitUntil(() => requests.length === 1);
  await assert.rejects(replica.sync({ signal: AbortSignal.timeout(20_000) }), { name: "UnavailableError" });
  await client.close();
  assert.ok((await followed).done);
  assert.deepEqual(
    requests.map(({ headers }) => headers.prefer),
    ["stream", undefined],
  );
});

test("an upsert is read wherever its object stands, from single bytes", async (t) => {
  const object = '{"plan":"pro","id":"cus_123"}';
  const body = [
    `{"cursor":"1","operation":"upsert","object_id":"cus_123","object":{"é":"😀"}}`,
    `{"cursor":"2","operation":"upsert","object_id":"cus_123","meta":{"a":1,"object":{"n":9007199254740993}},"object":${object}}`,
    `{"cursor":"3","operation":"upsert","object_id":"cus_123","object":${object},"later":{"object":{}}}`,
    `{"cursor":"4","operation":"later"}`,
    `{ "object": ${object}, "cursor": "5", "operation": "upsert", "object_id": "cus\\u005f123" }`,
    `{"cursor":"5","operation":"checkpoint","count":1,"checksum":"6a0c43182dec6c88a0e7246727cf6e6c"}\n`,
  ].join("\n");
  const bytes = new ReadableStream({
    start: (stream) => Buffer.from(body).forEach((byte) => stream.enqueue(Uint8Array.of(byte))),
  });
  const fetch = async () => new Response(bytes, { headers: { "content-type": "application/x-ndjson" } });
  const seen = [];
  for await (const line of new Client((await mock(t, () => {})).url, "key", { fetch }).follow("users")) {
    if (line.operation === "upsert") seen.push([line.text, line.meta]);
    if (line.operation === "checkpoint" && line.verified) break;
  }
  const meta = { a: 1, object: { n: 9007199254740993n } };
  assert.deepEqual(seen, [
    ['{"é":"😀"}', undefined],
    [object, meta],
    [object, undefined],
    [object, undefined],
  ]);
});

test("the page that was requested ahead is not used after a cut between lines", async (t) => {
  const deletes = ["1", "2", "3", "4"].map((cursor) => `{"cursor":"${cursor}","operation":"delete","object_id":"a"}\n`);
  const { url, requests } = await mock(t, (response, request) => {
    const cursor = /cursor=(\d)/.exec(request.url)?.[1];
    if (!cursor) startFeed(response.setHeader("link", '<?cursor=2>; rel="next"')).end(deletes[0]);
    if (cursor === "1") startFeed(response.setHeader("link", '<?cursor=4>; rel="next"')).end(deletes.slice(1).join(""));
    if (cursor === "2") startFeed(response).end(EMPTY_CHECKPOINT.replace('"C"', '"SKIPPED"'));
    if (cursor === "4") startFeed(response).end(EMPTY_CHECKPOINT);
  });
  assert.equal((await new Client(url, "key").replica("users").sync()).cursor, "C");
  assert.equal(requests.filter((request) => request.url.includes("cursor=4")).length, 1);
});

test("a line that is not JSON, or that has no end, is a ProtocolError", async (t) => {
  const upsert = '{"cursor":"1","operation":"upsert","object_id":"a","object":';
  const bodies = [
    "<html>\n",
    "null\n",
    `${upsert}{"a":"}}\n`,
    `${upsert}{"a":nope}}\n`,
    `${upsert}7}\n`,
    "x".repeat(9 << 20),
  ];
  const { url } = await mock(t, (response, _, index) => startFeed(response).end(bodies[index]));
  for (const body of bodies)
    await assert.rejects(new Client(url, "key").follow("users").next(), ProtocolError, body.slice(0, 80));
});

test("leaving a loop, aborting and closing each end the connection", async (t) => {
  let open = 0;
  const { url } = await mock(t, (response, request) => {
    if (request.body) return response.writeHead(204).end();
    open++;
    return startFeed(response.on("close", () => open--)).write(EMPTY_CHECKPOINT);
  });
  /** @type {((client: Client, options: { signal: AbortSignal }) => AsyncGenerator<unknown, void>)[]} */
  const iterators = [
    (client, options) => client.follow("users", options),
    (client, options) => client.replica("users").follow(options),
  ];
  for (const iterate of iterators) {
    for (const ending of ["leave", "leave while waiting", "abort", "close"]) {
      const [client, controller] = [new Client(url, "key"), new AbortController()];
      const iterator = iterate(client.forTenant("acme"), { signal: controller.signal });
      await iterator.next();
      assert.equal(open, 1);
      const next = ending === "leave" ? iterator.return() : iterator.next();
      if (ending === "leave while waiting") await iterator.return();
      if (ending === "abort") controller.abort(new RangeError("mine"));
      if (ending === "close") await client.close();
      if (ending === "abort") await assert.rejects(next, RangeError);
      else assert.ok((await next).done);
      assert.equal(getEventListeners(controller.signal, "abort").length, 0);
      await waitUntil(() => open === 0);
    }
  }
});

test("a signal ends the wait for a retry, a credential, a store or another call", async (t) => {
  const { url, requests } = await mock(t, (response) => response.writeHead(503, { "retry-after": "3000" }).end());
  const never = () => new Promise(() => {});
  const waiting = new Client(url, "key", { retryFor: Infinity }).replica("users");
  const first = new AbortController();
  const firstCall = waiting.sync({ signal: first.signal });
  await waitUntil(() => requests.length === 1);
  const stuck = [
    new Client(url, never).replica("users"),
    new Client(url, "key").replica("users", { store: { begin: never } }),
  ];
  for (const replica of [waiting, ...stuck]) {
    await assert.rejects(replica.sync({ signal: AbortSignal.timeout(20) }), { name: "TimeoutError" });
  }
  first.abort();
  await assert.rejects(firstCall, { name: "AbortError" });
  assert.equal(requests.length, 1);
});

test("a process exits without closing anything, and sends its last report first", async (t) => {
  const { url, requests } = await mock(t, (response, request, index) =>
    request.body
      ? response.writeHead(204).end()
      : startFeed(response).end(EMPTY_CHECKPOINT.replace('"C"', `"C${index}"`)),
  );
  const script = `import { Client } from "scrollgate";
    const replica = new Client("${url}/prefix/", "key").replica("users");
    for (let i = 0; i < 5; i++) await replica.sync();
    console.log(JSON.stringify([replica.cursor, process.getActiveResourcesInfo()]));`;
  const cwd = new URL("..", import.meta.url);
  const { stdout } = await promisify(execFile)(process.execPath, ["--input-type=module", "--eval", script], { cwd });
  const [cursor, resources] = JSON.parse(stdout);
  assert.ok(!resources.includes("Timeout"), stdout);
  const reports = requests.filter((request) => request.url === "/prefix/feed/users/report");
  assert.deepEqual(
    reports.map(({ body }) => JSON.parse(body).cursor),
    ["C0", cursor],
  );
});

test("concurrent calls share one renewal of the credential", async (t) => {
  const { url } = await mock(t, (response, { headers }) =>
    answer(response, headers.authorization === "Bearer key-2" ? 200 : 401, {
      feeds: [{ collection: "users", loading: true }],
    }),
  );
  let calls = 0;
  const client = new Client(url, async () => `key-${++calls}`);
  const lists = await Promise.all([client.feeds(), client.forTenant("a").feeds(), client.feeds()]);
  assert.deepEqual([calls, lists[0]], [2, [{ collection: "users", loading: true, damaged: false }]]);
});

test("no object and no error shows a credential", async (t) => {
  const secret = "sgk_very_secret";
  const { url, server } = await mock(t, (response) => answer(response, 401, { code: "unauthorized" }));
  const client = new Client(url, secret, { retryFor: 0 });
  /** @type {unknown[]} */
  const shown = [client, client.replica("users"), client.follow("users"), new Producer(url, secret)];
  /** @type {(type: Function) => (error: unknown) => boolean} */
  const keep = (type) => (error) => shown.push(error) > 0 && error instanceof type;
  await assert.rejects(client.feeds(), keep(UnauthorizedError));
  await once(server.close(), "close");
  await assert.rejects(client.feeds(), keep(ConnectionFailedError));
  for (const [first, second] of [
    [secret, url],
    [url, `${secret}\nx`],
    [url.replace("//", `//me:${secret}@`), "key"],
  ]) {
    assert.throws(() => new Client(first, second), keep(TypeError));
  }
  assert.doesNotMatch(inspect(shown, { depth: null, showHidden: true }), /very_secret/);
});

test("destroying a stream of lines ends the retries during an outage", async (t) => {
  const { url, requests } = await mock(t, (response) => response.writeHead(503, { "retry-after": "3000" }).end());
  const stream = Readable.from(new Client(url, "key").follow("users")).resume();
  await waitUntil(() => requests.length === 1);
  stream.on("error", () => {}).destroy();
  await waitUntil(() => stream.closed);
});

test("the maps of a replica stay current, and are not serialised as empty objects", async () => {
  const { client, write } = await newTenant();
  const { collections } = client.replica("users");
  assert.throws(() => stringifyJson(collections.get("users")), /an instance of Map/);

  const account = client.replica("_all");
  const kept = account.collections;
  await write('{"id":"a"}');
  await account.sync();
  assert.deepEqual(new Map(kept.get("users")), new Map([["a", { id: "a" }]]));
});

test("since may be a Date", async () => {
  const { client, write } = await newTenant();
  await write('{"id":"early"}');
  const since = new Date(Date.now() + 1);
  await waitUntil(() => Date.now() > since.getTime());
  await write('{"id":"late"}');
  const ids = [];
  for await (const line of client.follow("users", { since })) {
    if (line.operation === "checkpoint") break;
    ids.push(line.objectId);
  }
  assert.deepEqual(ids, ["late"]);
  assert.throws(() => client.follow("users", { since: new Date(NaN) }), TypeError);
});

test("a signal in the place of the options, or under a wrong name, is refused", async () => {
  const { client } = await newTenant();
  const replica = client.replica("users");
  const { signal } = new AbortController();
  for (const options of /** @type {any[]} */ ([signal, { abortSignal: signal }])) {
    assert.throws(() => client.follow("users", options), TypeError);
    assert.throws(() => client.feeds(options), TypeError);
    assert.throws(() => replica.sync(options), TypeError);
    assert.throws(() => replica.follow(options), TypeError);
  }
});
