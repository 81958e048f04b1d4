// Digests, JSON and hashes, compared with the protocol's vectors and with other implementations.

import assert from "node:assert/strict";
import { createHash, createHmac, randomBytes, randomInt } from "node:crypto";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import canonicalize from "canonicalize";
import { digest, parseJson, stringifyJson } from "scrollgate";
import { hmacSha256, portableSha256 } from "../dist/esm/sha256.js";

/** @param {string} path */
const readFromRepository = (path) => readFileSync(new URL(`../../../${path}`, import.meta.url), "utf8");
/** @param {string | undefined} canonical */
const hashOf = (canonical = "") => createHash("sha256").update(canonical).digest("hex").slice(0, 32);

test("the protocol's vectors hold, also after parsing and writing each object", () => {
  const { digests } = JSON.parse(readFromRepository("crates/protocol/tests/checksum-vectors.json"));
  assert.ok(digests.length > 10);
  for (const { name, object_id: id, object_text: text, digest: expected } of digests) {
    assert.equal(digest(id, text), expected, name);
    assert.equal(digest(id, stringifyJson(parseJson(text))), expected, name);
  }
});

test("numbers are hashed as the table in the protocol says", () => {
  const rows = [...readFromRepository("docs/protocol.md").matchAll(/^\| `([-\d][^`]*)` \| `[^`]+` \| `([^`]+)` \|/gm)];
  assert.ok(rows.length > 10);
  for (const [, token, hashedAs] of rows)
    assert.equal(digest("a", `{"n":${token}}`), hashOf(`["a",{"n":${hashedAs}}]`), token);
});

test("random objects have the digest that another RFC 8785 library gives", () => {
  const seed = Number(process.env.SEED ?? randomInt(1, 2 ** 31 - 1));
  let state = seed;
  /** @param {number} limit */
  const below = (limit) => (state = (state * 48271) % (2 ** 31 - 1)) % limit;
  /** @param {string[]} choices */
  const pick = (choices) => choices[below(choices.length)];
  /** @type {(limit: number, make: () => string) => string[]} */
  const some = (limit, make) => Array.from({ length: below(limit) }, make);

  const pieces = ["a", "b", "ab", " ", "!", "#", "1", "10", "é", "€", "\ufb33", "\ufeff", "😀", "__proto__", ",", "}"];
  const escapes = ["\\n", '\\"', "\\\\", "\\/", "\\u0000", "\\u0061", "\\u2028", "\\ud83d\\ude00"];
  const string = () => `"${some(4, () => pick(below(4) ? pieces : escapes)).join("")}"`;
  const digits = () => some(9, () => pick(["0", "0", "1", "5", "9"])).join("");
  const whole = () => pick(["", "-"]) + pick(["0", `7${digits()}`]);
  const number = () =>
    whole() + pick(["", `.${digits()}${digits()}${below(10)}`]) + pick(["", "", "", "e20", "E-7", "e+2"]);
  const space = () => pick(["", "", "", " ", "\n"]);
  /** @type {(depth: number) => string} */
  const object = (depth) => {
    const keys = new Map(some(depth === 0 && below(10) === 0 ? 200 : 6, string).map((key) => [JSON.parse(key), key]));
    return `{${[...keys.values()].map((key) => `${space()}${key}${space()}:${value(depth + 1)}`).join(",")}}`;
  };
  /** @type {(depth: number) => string} */
  const value = (depth) => {
    const array = () => `[${some(4, () => value(depth + 1)).join(",")}]`;
    const makers = [string, number, number, () => pick(["true", "false", "null"]), array, () => object(depth)];
    return space() + makers[below(depth > 3 ? 4 : 6)]() + space();
  };

  for (let round = 0; round < 3000; round++) {
    const [id, text] = [JSON.parse(string()), object(0)];
    assert.equal(digest(id, text), hashOf(canonicalize([id, JSON.parse(text)])), `SEED=${seed}: ${text}`);
  }
});

test("the deepest, widest and fastest-growing objects have the right digest", () => {
  const wide = Array.from({ length: 50_000 }, (_, index) => `"k${50_000 - index}":0`);
  const deep = `${'{"z":1,"a":'.repeat(99)}{}${"}".repeat(99)}`;
  for (const text of [deep, `{"z":[${Array(200_000).fill("1e20")}],"a":0}`, `{${wide}}`]) {
    assert.equal(digest("a", text), hashOf(canonicalize(["a", JSON.parse(text)])));
  }
});

test("only unsafe integers are parsed as bigint, and each number keeps its type when it is written", () => {
  const text =
    '{"__proto__":9007199254740992,"2":[-9007199254740993,9007199254740991],"s":": 12345678901234567890","f":1e20}';
  const expected = {
    ["__proto__"]: 9007199254740992n,
    2: [-9007199254740993n, 9007199254740991],
    s: ": 12345678901234567890",
    f: 1e20,
  };
  assert.deepEqual(parseJson(text), expected);
  assert.deepEqual(parseJson(stringifyJson(expected)), expected);
});

test("the browsers' SHA-256 and the HMAC agree with Node's at every padding length", () => {
  for (let length = 0; length < 200; length++) {
    const data = randomBytes(length);
    assert.equal(portableSha256(data), createHash("sha256").update(data).digest("binary"));
    assert.equal(hmacSha256(data, data), createHmac("sha256", data).update(data).digest("binary"));
  }
});
