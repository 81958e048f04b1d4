// Loads the PostgreSQL store that the README shows.

import { readFileSync } from "node:fs";
import { transformSync } from "esbuild";
import pg from "pg";

const source = readFileSync(new URL("../examples/postgres-store.ts", import.meta.url), "utf8");
const { code } = transformSync(source, { loader: "ts" });
/** @type {typeof import("../examples/postgres-store.js")} */
const { postgresStore } = await import(`data:text/javascript,${encodeURIComponent(code)}`);

/** @param {string} connectionString */
export async function connect(connectionString) {
  const pool = new pg.Pool({ connectionString, allowExitOnIdle: true });
  // An idle connection fails when a test ends it, and the pool then replaces it.
  pool.on("error", () => {});
  return { pool, store: await postgresStore(pool) };
}
