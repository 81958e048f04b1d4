import { createHash } from "node:crypto";
import canonicalize from "canonicalize";

/** An integer that a double would change is kept, and hashed, as its digits. @param {string} token */
const keepDigits = (token) =>
  /^-?\d{16,}$/.test(token) && Number(token).toLocaleString("en", { useGrouping: false }) !== token ? `"${token}"` : token;

const rows = new Map();
const headers = { Authorization: `Bearer ${process.env.SCROLLGATE_KEY}`, Prefer: "wait=30" };
for (let cursor = ""; ; ) {
  const page = await fetch(`${process.argv[2]}?cursor=${cursor}`, { headers });
  if (!page.ok) throw new Error(await page.text());
  for (const text of (await page.text()).trimEnd().split("\n")) {
    const line = JSON.parse(text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g, keepDigits));
    if (line.operation === "upsert") rows.set(line.object_id, line.object);
    if (line.operation === "delete") rows.delete(line.object_id);
    if (line.operation === "checkpoint") {
      const hashes = [...rows].map((row) => createHash("sha256").update(`${canonicalize(row)}`).digest("hex"));
      const checksum = hashes.reduce((sum, hash) => sum + BigInt(`0x${hash.slice(0, 32)}`), 0n) % 2n ** 128n;
      if (rows.size !== line.count || checksum !== BigInt(`0x${line.checksum}`)) throw new Error("the copy is wrong");
      console.log(`verified ${rows.size} objects`);
    }
    cursor = line.cursor;
  }
}
