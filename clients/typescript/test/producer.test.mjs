// What is particular to producing in JavaScript. The conformance suite has the scenarios that all clients share.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { once } from "node:events";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import {
  ConnectionFailedError,
  InvalidChangeError,
  OutcomeUnknownError,
  Producer,
  QueueFullError,
  RejectedError,
} from "scrollgate";
import { answer, mock, newTenant, setting, waitUntil } from "./fixtures.mjs";

/** @param {import("scrollgate").ProducerOptions} [options] */
const realProducer = (options) => new Producer(setting("TEST_PRIVATE_URL"), setting("TEST_INGEST_TOKEN"), options);

/** @param {import("./fixtures.mjs").MockRequest} request */
const idsOf = ({ body }) => body.trim().split("\n").map((line) => Number(JSON.parse(line).object_id));

/** @type {import("./fixtures.mjs").Handler} */
const applyAll = (response, request) => answer(response, 200, { applied: idsOf(request).length });

test("values arrive exactly, as they were at the time of the call", async () => {
  const { name, client } = await newTenant();
  const producer = realProducer();
  const object = {
    id: 2n ** 64n - 1n,
    at: new Date(0),
    absent: undefined,
    large: 2 ** 60,
    ["__proto__"]: { tags: ["é"] },
  };
  await producer.upsert(name, "users", object, { version: 2n ** 63n + 1n, meta: { n: 2n ** 60n } });
  object.at.setTime(1);
  await producer.delete(name, "users", 7, { version: new Date(0) });
  await producer.close();
  assert.throws(() => producer.delete(name, "users", 8), /closed/);

  const lines = client.follow("users");
  const { value: upsert } = await lines.next();
  await lines.return();
  assert.ok(upsert?.operation === "upsert");
  assert.deepEqual(
    [upsert.objectId, upsert.version, upsert.meta],
    ["18446744073709551615", "9223372036854775809", { n: 2n ** 60n }],
  );
  assert.deepEqual(upsert.object, {
    id: 2n ** 64n - 1n,
    at: "1970-01-01T00:00:00.000Z",
    large: 2 ** 60,
    ["__proto__"]: { tags: ["é"] },
  });
  assert.equal(producer.outcomes.applied + producer.outcomes.accepted, 2);
});

test("a change that would lose data, or is over a limit, throws at once and is not queued", async (t) => {
  const { url, requests } = await mock(t, () => {});
  const producer = new Producer(url, "token");
  const cycle = { self: {} };
  cycle.self = cycle;
  const values = [
    NaN,
    Infinity,
    [undefined],
    Array(1),
    new Date(NaN),
    new Map(),
    new Set(),
    () => {},
    "\ud800",
    cycle,
    "é".repeat(1 << 19),
  ];
  for (const value of values)
    assert.throws(() => producer.upsert("acme", "users", { id: 1, value }), InvalidChangeError);
  for (const object of [[], new Date(), { id: 2 ** 53 }])
    assert.throws(() => producer.upsert("acme", "users", object), InvalidChangeError);
  for (const options of [
    { version: 2 ** 53 },
    { version: NaN },
    { version: Object.assign(new Date(), { toJSON: () => null }) },
    { objectId: 2 ** 53 },
    { meta: { text: "x".repeat(5000) } },
  ]) {
    assert.throws(() => producer.upsert("acme", "users", { id: 1 }, options), InvalidChangeError);
  }
  assert.throws(() => producer.delete("acme", "users", 2 ** 53), InvalidChangeError);
  assert.throws(() => producer.upsert("acme", "users", { a: [{ b: NaN }] }), /NaN, at \/a\/0\/b/);
  for (const options of /** @type {any[]} */ ([7, new Date(), { verison: 7 }]))
    assert.throws(() => producer.delete("acme", "users", 1, options), TypeError);
  await producer.close();
  assert.equal(requests.length, 0);
});

test("the deepest and the largest object are accepted, and a rounded id under another name is not", async () => {
  const { name } = await newTenant();
  const producer = realProducer();
  await producer.upsert(name, "users", JSON.parse(`{"id":1,"a":${"[".repeat(99)}${"]".repeat(99)}}`));
  await producer.upsert(name, "users", { id: 2, a: "x".repeat(2 ** 20 - '{"id":2,"a":""}'.length) });
  await producer.flush();
  await producer.upsert(name, "orders", { number: 2 ** 60 });
  await assert.rejects(producer.close(), RejectedError);
});

test("calls that are not awaited are sent in order, and close raises their rejections", async () => {
  const { name, client } = await newTenant();
  const producer = realProducer({ batchSize: 7 });
  void producer.upsert(name, "users", { "no id": true });
  for (let n = 0; n < 50; n++) void producer.upsert(name, "users", { id: "a", n });
  void producer.upsert(name, "missing", { id: "b" });
  const error = await producer.close().catch((thrown) => thrown);
  assert.ok(error instanceof RejectedError);
  assert.deepEqual(
    error.rejected.map(({ change }) => change.object),
    [{ "no id": true }, { id: "b" }],
  );
  const replica = client.replica("users");
  await waitUntil(() => replica.sync().then(() => replica.objects.get("a")?.n === 49));
  await producer.close();
});

test("every caller that is waiting hears of a rejection, and a flush does not wait for later changes", async (t) => {
  const rejected = [{ index: 1, code: "version_conflict", detail: "" }];
  const { url } = await mock(t, (response, _, index) => {
    if (index === 0) answer(response, 409, { code: "rejected", applied: 1, rejected });
    if (index === 1) answer(response, 200, { applied: 1 });
  });
  const producer = new Producer(url, "token", { flushAfter: null });
  void producer.delete("acme", "users", 1);
  void producer.delete("acme", "users", 2);
  const flushes = [producer.flush(), producer.flush()];
  void producer.delete("acme", "users", 3);
  flushes.push(producer.flush());
  void producer.delete("acme", "users", 4);
  const controller = new AbortController();
  const last = producer.flush({ signal: controller.signal });
  await Promise.all(flushes.map((flush) => assert.rejects(flush, RejectedError)));
  controller.abort();
  await assert.rejects(last);
});

test("aborting keeps a batch with versions, and makes the outcome of one without them unknown", async (t) => {
  for (const version of [1, undefined]) {
    const { url, requests } = await mock(
      t,
      (response, _, index) => index > 0 && answer(response, 202, { accepted: 1 }),
    );
    const [producer, controller] = [new Producer(url, "token"), new AbortController()];
    await producer.delete("acme", "users", 1, { version });
    const flush = producer.flush({ signal: controller.signal });
    await waitUntil(() => requests.length === 1);
    controller.abort();
    await assert.rejects(flush, version ? { name: "AbortError" } : OutcomeUnknownError);
    await producer.close();
    assert.deepEqual([requests.length, producer.outcomes.accepted], version ? [2, 1] : [1, 0]);
  }
});

test("a batch without versions stays queued while no connection can be made", async (t) => {
  const { url, server, requests } = await mock(t, (response) => answer(response, 200, { applied: 1 }));
  await once(server.close(), "close");
  const producer = new Producer(url, "token", { retryFor: 200 });
  await producer.delete("acme", "users", 1);
  await assert.rejects(producer.close(), ConnectionFailedError);
  assert.deepEqual(producer.pending, [{ operation: "delete", tenant: "acme", collection: "users", objectId: "1" }]);
  await once(server.listen(Number(new URL(url).port), "127.0.0.1"), "listening");
  await producer.close();
  assert.deepEqual([requests.length, producer.outcomes.applied], [1, 1]);
});

test("the queue has a limit", async (t) => {
  const { url } = await mock(t, (response) => answer(response, 401, {}));
  const producer = new Producer(url, "token");
  const object = { id: 1, text: "€".repeat(349_000) };
  for (let i = 0; i < 256; i++) void producer.upsert("acme", "users", object);
  assert.throws(() => producer.upsert("acme", "users", object), QueueFullError);
  await assert.rejects(producer.close(), { name: "UnauthorizedError" });
});

test("an erasure that needs an upgrade is rejected, and does not hold up the other changes", async (t) => {
  const { url, requests } = await mock(t, (response, { body }) =>
    body.includes("erase")
      ? answer(response, 409, { code: "upgrade_required", detail: "run scrollgate upgrade" })
      : answer(response, 200, { applied: 1 }),
  );
  const producer = new Producer(url, "token");
  await producer.delete("acme", "users", 1);
  await producer.delete("acme", "users", 2, { erase: true });
  const error = await producer.close().catch((thrown) => thrown);
  assert.ok(error instanceof RejectedError);
  assert.deepEqual(
    error.rejected.map(({ change, code }) => [change.objectId, code]),
    [["2", "upgrade_required"]],
  );
  assert.deepEqual([requests.length, producer.outcomes.applied, producer.pending], [2, 1, []]);
});

test("a batch without versions is not sent again after a success that does not account for it", async (t) => {
  for (const body of ["OK", '{"applied":0}']) {
    const { url, requests } = await mock(t, (response) => response.end(body));
    const producer = new Producer(url, "token");
    await producer.delete("acme", "users", 1);
    await assert.rejects(producer.flush(), OutcomeUnknownError);
    await producer.close();
    assert.equal(requests.length, 1);
  }
});

test("a process that exits with unsent changes says so", async (t) => {
  const { url } = await mock(t, (response) => answer(response, 200, { applied: 1 }));
  const stderrAfter = async (/** @type {string} */ ending) => {
    const script = `import { Producer } from "scrollgate";
      const producer = new Producer("${url}", "token", { flushAfter: 600_000 });
      await producer.delete("acme", "users", 1);
      ${ending}`;
    const cwd = new URL("..", import.meta.url);
    return (await promisify(execFile)(process.execPath, ["--input-type=module", "--eval", script], { cwd })).stderr;
  };
  assert.match(await stderrAfter(""), /unsent changes \(1\)/);
  assert.equal(await stderrAfter("await producer.close();"), "");
});

test("by default, changes arrive without a flush", async () => {
  const { name, client } = await newTenant();
  const [producer, replica] = [realProducer(), client.replica("users")];
  for (const id of ["a", "b"]) {
    await producer.upsert(name, "users", { id });
    await waitUntil(() => replica.sync().then(() => replica.objects.has(id)));
  }
  await producer.close();
  for (const flushAfter of /** @type {any[]} */ ([-1, NaN, "1"]))
    assert.throws(() => realProducer({ flushAfter }), TypeError);
});

test("the timer retries beyond retryFor, in order, while callers go on queueing", async (t) => {
  let [isDown, retries] = [true, 0];
  const { url, requests } = await mock(t, (...call) => (isDown ? answer(call[0], 429, {}) : applyAll(...call)));
  const producer = new Producer(url, "token", { flushAfter: 0, retryFor: 0, onRetry: () => retries++ });
  for (const id of [1, 2, 3]) {
    await producer.delete("acme", "users", id);
    await waitUntil(() => retries >= id);
  }
  isDown = false;
  await waitUntil(() => producer.outcomes.applied === 3);
  assert.deepEqual(requests.slice(-2).map(idsOf), [[1], [2, 3]]);
});

test("a flush takes over the timer's request, and retries it", async (t) => {
  /** @type {import("node:http").ServerResponse[]} */
  const held = [];
  const { url, requests } = await mock(t, (...call) => (call[2] === 0 ? held.push(call[0]) : applyAll(...call)));
  const producer = new Producer(url, "token", { flushAfter: 0 });
  await producer.delete("acme", "users", 1);
  await waitUntil(() => held.length);
  await producer.delete("acme", "users", 2);
  const flush = producer.flush();
  answer(held[0], 429, {});
  await flush;
  assert.deepEqual(requests.map(idsOf), [[1], [1], [2]]);
});

test("a failure in the background is printed, and raised by the next call", async (t) => {
  const rejection = { code: "rejected", rejected: [{ index: 0, code: "version_conflict", detail: "" }] };
  const warn = t.mock.method(console, "warn", () => {});
  for (const status of [409, 500]) {
    warn.mock.resetCalls();
    const { url, requests } = await mock(t, (...call) =>
      call[2] === 0 ? answer(call[0], status, status === 409 ? rejection : {}) : applyAll(...call),
    );
    const producer = new Producer(url, "token", { flushAfter: 0 });
    await producer.delete("acme", "users", 1);
    await waitUntil(() => warn.mock.callCount() === 1);
    await assert.rejects(producer.delete("acme", "users", 2), status === 409 ? RejectedError : OutcomeUnknownError);
    await producer.close();
    assert.deepEqual(requests.map(idsOf), [[1], [2]]);
  }
});

test("the timer sends nothing when it is off, after close, or before Retry-After", async (t) => {
  const [off, closed, limited] = await Promise.all(
    ["0", "0", "3000"].map((wait) => mock(t, (response) => response.writeHead(429, { "retry-after": wait }).end())),
  );
  await new Producer(off.url, "token", { flushAfter: null }).delete("acme", "users", 1);
  const closing = new Producer(closed.url, "token", { flushAfter: 0, retryFor: 0 });
  void closing.delete("acme", "users", 1);
  await assert.rejects(closing.close(), { name: "RateLimitedError" });
  const waiting = new Producer(limited.url, "token", { flushAfter: 0 });
  void waiting.delete("acme", "users", 1);
  await assert.rejects(waiting.flush(), { name: "RateLimitedError" });
  await waiting.delete("acme", "users", 2);
  await sleep(1500);
  assert.deepEqual([off.requests.length, closed.requests.length, limited.requests.length], [0, 1, 1]);
});

test("a proxy's 413 splits the batch, and rejects only a change that is too large by itself", async (t) => {
  /** @type {number[]} */
  const written = [];
  const { url } = await mock(t, (response, request, index) => {
    const ids = idsOf(request);
    if (ids.length > 2 || ids.includes(4)) return response.writeHead(413).end("<html>Too large</html>");
    written.push(...ids);
    return applyAll(response, request, index);
  });
  const producer = new Producer(url, "token", { flushAfter: null });
  for (let id = 1; id <= 9; id++) await producer.delete("acme", "users", id);
  const error = await producer.flush().catch((thrown) => thrown);
  assert.ok(error instanceof RejectedError);
  assert.deepEqual(
    error.rejected.map(({ change, code }) => [change.objectId, code]),
    [["4", "too_large"]],
  );
  await producer.delete("acme", "users", 10);
  await producer.close();
  assert.deepEqual([written, producer.outcomes.applied, producer.pending], [[1, 2, 3, 5, 6, 7, 8, 9, 10], 9, []]);
});

test("an error in a part of a split batch affects no other part", async (t) => {
  const statuses = [413, 500, 403];
  const { url, requests } = await mock(t, (...call) =>
    call[2] < statuses.length ? answer(call[0], statuses[call[2]], {}) : applyAll(...call),
  );
  const producer = new Producer(url, "token", { flushAfter: null });
  for (const id of [1, 2, 3, 4]) await producer.delete("acme", "users", id);
  await assert.rejects(producer.flush(), { status: 403 });
  const error = await producer.close().catch((thrown) => thrown);
  assert.ok(error instanceof OutcomeUnknownError);
  assert.deepEqual(error.changes.map((change) => change.objectId), ["1", "2"]);
  assert.deepEqual(requests.map(idsOf), [[1, 2, 3, 4], [1, 2], [3, 4], [3, 4]]);
});
