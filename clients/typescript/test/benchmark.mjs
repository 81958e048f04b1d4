// Times a verified bootstrap against only parsing the same lines. `cargo bench -- typescript` runs it.
//
// Usage: SCROLLGATE_KEY=… benchmark.mjs URL COLLECTION. It prints the seconds of each measurement as a JSON object. Each
// runs in a process of its own, so that none pays for another's garbage or gains from its compiled code.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { Client } from "scrollgate";

const [url, collection, selected] = process.argv.slice(2);
const key = process.env.SCROLLGATE_KEY ?? "";

/** Yields the body of each page. */
async function* download() {
  for (let query = /** @type {string | undefined} */ ("?limit=10000"); query;) {
    const page = await fetch(`${url}/feed/${collection}${query}`, { headers: { authorization: `Bearer ${key}` } });
    assert.equal(page.status, 200);
    yield new Uint8Array(await page.arrayBuffer());
    query = /<(.*)>/.exec(page.headers.get("link") ?? "")?.[1];
  }
}

async function downloadAll() {
  const pages = [];
  for await (const page of download()) pages.push(page);
  return pages;
}

/** @param {Iterable<Uint8Array> | AsyncIterable<Uint8Array>} pages */
async function parse(pages) {
  for await (const page of pages) {
    for (const line of new TextDecoder().decode(page).split("\n")) if (line) JSON.parse(line);
  }
}

/** @param {import("scrollgate").ClientOptions} options */
async function bootstrap(options) {
  const replica = new Client(url, key, options).replica(collection);
  assert.equal((await replica.sync()).count, replica.objects.size);
}

/**
 * Returns a `fetch` that answers with the pages, in the chunks of 64 KiB in which a socket delivers them.
 * @param {Uint8Array[]} pages
 */
const replay = (pages) => async () => {
  const page = pages.shift() ?? new Uint8Array();
  const body = new ReadableStream({
    start(stream) {
      for (let start = 0; start < page.length; start += 65536) stream.enqueue(page.subarray(start, start + 65536));
      stream.close();
    },
  });
  return new Response(body, { headers: { "content-type": "application/x-ndjson" } });
};

/**
 * Each entry prepares a measurement, and returns the job to time.
 * @type {Record<string, () => Promise<() => Promise<void>>>}
 */
const measurements = {
  parse: () => downloadAll().then((pages) => () => parse(pages)),
  replayed: () => downloadAll().then((pages) => () => bootstrap({ fetch: replay(pages) })),
  download: async () => () => parse(download()),
  bootstrap: async () => () => bootstrap({}),
};

if (selected) {
  const job = await measurements[selected]();
  const [started, cpuBefore] = [performance.now(), process.cpuUsage()];
  await job();
  const { user, system } = process.cpuUsage(cpuBefore);
  console.log(JSON.stringify({ wall: (performance.now() - started) / 1e3, cpu: (user + system) / 1e6 }));
} else {
  const measure = (/** @type {string} */ name) =>
    JSON.parse(String(execFileSync(process.execPath, [...process.argv.slice(1), name])));
  console.log(JSON.stringify(Object.fromEntries(Object.keys(measurements).map((name) => [name, measure(name)]))));
}
