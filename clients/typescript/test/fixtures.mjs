// What the tests share: the real server that tests/system/typescript starts, and mock servers on loopback.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { gunzipSync } from "node:zlib";
import { Client } from "scrollgate";

/** @param {string} name */
export const setting = (name) => process.env[name] ?? assert.fail(`${name} is not set; use tests/run typescript`);

/**
 * Sends a request to the real server's private listener.
 * @param {string} method
 * @param {string} path
 * @param {string} [body]
 * @returns {Promise<any>}
 */
export async function admin(method, path, body) {
  const headers = { authorization: `Bearer ${setting("TEST_ADMIN_TOKEN")}` };
  const response = await fetch(`${setting("TEST_PRIVATE_URL")}/admin${path}`, { method, headers, body });
  const text = await response.text();
  assert.ok(response.ok, text);
  return text && JSON.parse(text);
}

/** Creates a tenant on the real server. */
export async function newTenant() {
  const name = randomUUID();
  const url = setting("TEST_PUBLIC_URL");
  /** @type {{ key: string }} */
  const { key } = await admin("POST", `/tenants/${name}/keys`, "{}");
  return {
    name,
    url,
    key,
    client: new Client(url, key),
    /** @param {string[]} objects Their JSON text. */
    write: (...objects) => admin("POST", `/ingest?tenant=${name}&collection=users&format=objects`, objects.join("\n")),
  };
}

/**
 * @typedef {{ url: string, headers: import("node:http").IncomingHttpHeaders, body: string }} MockRequest
 * @typedef {(response: import("node:http").ServerResponse, request: MockRequest, index: number) => unknown} Handler
 */

/**
 * Starts a server that lasts as long as the test, and records its requests.
 * @param {import("node:test").TestContext} test
 * @param {Handler} handler
 */
export async function mock(test, handler) {
  /** @type {MockRequest[]} */
  const requests = [];
  const server = createServer(async (incoming, response) => {
    const { url = "", headers } = incoming;
    const bytes = await buffer(incoming);
    const request = { url, headers, body: String(headers["content-encoding"] === "gzip" ? gunzipSync(bytes) : bytes) };
    handler(response, request, requests.push(request) - 1);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  test.after(() => server.close().closeAllConnections());
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  return { url: `http://127.0.0.1:${port}`, requests, server };
}

/**
 * @param {import("node:http").ServerResponse} response
 * @param {number} status
 * @param {object} body
 */
export const answer = (response, status, body) =>
  response.writeHead(status, { "content-type": "application/json" }).end(JSON.stringify(body));

/** @param {import("node:http").ServerResponse} response */
export const startFeed = (response) => response.writeHead(200, { "content-type": "application/x-ndjson" });

export const EMPTY_CHECKPOINT = `{"cursor":"C","operation":"checkpoint","count":0,"checksum":"${"0".repeat(32)}"}\n`;

/** @param {() => unknown} condition */
export async function waitUntil(condition) {
  for (const deadline = Date.now() + 60_000; !(await condition()); await sleep(10)) {
    assert.ok(Date.now() < deadline, `gave up waiting for ${condition}`);
  }
}
