// Hints that the Standard Webhooks library has signed. The conformance suite verifies the real server's.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { InvalidHintError, verifyHint } from "scrollgate";
import { Webhook } from "standardwebhooks";

const [oldSecret, newSecret] = [24, 64].map((size) => `whsec_${randomBytes(size).toString("base64")}`);

/** @type {(secret: string, body: string, age?: number) => Record<string, string>} */
function signed(secret, body, age = 0) {
  const seconds = Math.floor(Date.now() / 1000) - age;
  return {
    "Webhook-Id": "msg_1",
    "Webhook-Timestamp": String(seconds),
    "Webhook-Signature": `v2,other ${new Webhook(secret).sign("msg_1", new Date(seconds * 1000), body)}`,
    "Scrollgate-Collections": "a,b",
    "Scrollgate-Tenant": "M%C3%BCller",
  };
}

test("a hint is accepted with either secret, and in each form of body and headers", () => {
  for (const secret of [oldSecret, newSecret]) {
    for (const body of ["", undefined, Buffer.alloc(0), new ArrayBuffer(0)]) {
      for (const headers of [signed(secret, ""), new Headers(signed(secret, ""))]) {
        const { id, collections, tenant } = verifyHint(body, headers, [oldSecret, newSecret]);
        assert.deepEqual([id, collections, tenant], ["msg_1", ["a", "b"], "Müller"]);
      }
    }
  }
});

test("the signed tenant takes precedence over the header", () => {
  const body = '{"tenant":"acme"}';
  assert.equal(verifyHint(Buffer.from(body), signed(newSecret, body), newSecret).tenant, "acme");
});

test("a wrong secret, body, id or time is refused", () => {
  const wrong = [
    signed(oldSecret, ""),
    signed(newSecret, "{}"),
    { ...signed(newSecret, ""), "Webhook-Id": "msg_2" },
    {},
  ];
  for (const headers of [...wrong, signed(newSecret, "", 600), signed(newSecret, "", -600)]) {
    assert.throws(() => verifyHint("", headers, newSecret), InvalidHintError);
  }
  verifyHint("", signed(newSecret, "", 600), newSecret, { tolerance: 900_000 });
  for (const secret of ["", "whsec_"]) assert.throws(() => verifyHint("", signed(newSecret, ""), secret), TypeError);
  assert.throws(() => verifyHint("", signed(newSecret, ""), []), InvalidHintError);
});
