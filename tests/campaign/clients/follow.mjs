// Follows an account with the TypeScript library, and writes the copy to a file at each checkpoint.
//
//   SCROLLGATE_KEY=KEY follow.mjs URL FILE
//
// The replica is in memory, so it bootstraps again after a kill.

import { renameSync, writeFileSync } from "node:fs";
import { Client } from "../../../clients/typescript/dist/esm/index.js";

const [url, path] = process.argv.slice(2);
const replica = new Client(url, process.env.SCROLLGATE_KEY).replica("_all");
for await (const _ of replica.follow()) {
  const tables = [...replica.collections].map(([name, objects]) => [name, Object.fromEntries(objects)]);
  writeFileSync(`${path}.new`, JSON.stringify(Object.fromEntries(tables)));
  renameSync(`${path}.new`, path);
}
