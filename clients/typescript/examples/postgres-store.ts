import type { Pool, PoolClient } from "pg";
import type { Row, Store, Transaction } from "scrollgate";

/** Creates the tables if they are missing, and returns a store that uses them. */
export async function postgresStore(pool: Pool): Promise<Store> {
  // The lock keeps two processes from creating the tables at once.
  await pool.query(`
    SELECT pg_advisory_xact_lock(hashtext('scrollgate_objects'));
    CREATE TABLE IF NOT EXISTS scrollgate_cursors (replica text PRIMARY KEY, cursor text NOT NULL);
    CREATE TABLE IF NOT EXISTS scrollgate_objects (
      replica text, collection text, id text, object text NOT NULL, PRIMARY KEY (replica, collection, id))`);
  return { begin: async (name) => new PostgresTransaction(await pool.connect(), name).begin() };
}

// Without a listener, a connection that breaks between two queries would end the process. The next query fails instead.
const ignore = (): void => {};

class PostgresTransaction implements Transaction {
  cursor = "";
  readonly #connection: PoolClient;
  readonly #name: string;

  constructor(connection: PoolClient, name: string) {
    this.#connection = connection.on("error", ignore);
    this.#name = name;
  }

  async begin(): Promise<this> {
    try {
      await this.#connection.query("BEGIN");
      // This locks the replica's row, so a second process waits here.
      [[this.cursor]] = await this.#query(`INSERT INTO scrollgate_cursors VALUES ($1, '')
        ON CONFLICT (replica) DO UPDATE SET replica = $1 RETURNING cursor`);
      return this;
    } catch (error) {
      this.rollback();
      throw error;
    }
  }

  async *scan(): AsyncIterable<Row> {
    await this.#query(
      "DECLARE scan CURSOR FOR SELECT collection, id, object FROM scrollgate_objects WHERE replica = $1",
    );
    for (;;) {
      const { rows } = await this.#connection.query<[string, string, string]>({
        text: "FETCH 1000 FROM scan",
        rowMode: "array",
      });
      if (rows.length === 0) break;
      yield* rows;
    }
    await this.#connection.query("CLOSE scan");
  }

  async get(collection: string, ids: string[]): Promise<Map<string, string>> {
    // A subquery for each id uses the primary key, even while the planner takes the table for empty.
    const rows = await this.#query(
      `SELECT wanted, (SELECT object FROM scrollgate_objects
      WHERE (replica, collection, id) = ($1, $2, wanted)) FROM unnest($3::text[]) AS wanted`,
      collection,
      ids,
    );
    return new Map(rows.filter(([, text]) => text !== null).map(([id, text]) => [id, text]));
  }

  async write(collection: string, rows: ReadonlyMap<string, string | null>): Promise<void> {
    await this.#query(
      `INSERT INTO scrollgate_objects
      SELECT $1, $2, id, object FROM unnest($3::text[], $4::text[]) AS changes (id, object) WHERE object IS NOT NULL
      ON CONFLICT (replica, collection, id) DO UPDATE SET object = excluded.object`,
      collection,
      [...rows.keys()],
      [...rows.values()],
    );
    const deleted = [...rows.keys()].filter((id) => rows.get(id) === null);
    if (deleted.length === 0) return;
    await this.#query(
      "DELETE FROM scrollgate_objects WHERE replica = $1 AND collection = $2 AND id = ANY($3)",
      collection,
      deleted,
    );
  }

  async clear(collection: string | null): Promise<void> {
    await this.#query(
      "DELETE FROM scrollgate_objects WHERE replica = $1 AND ($2::text IS NULL OR collection = $2)",
      collection,
    );
  }

  async commit(cursor: string): Promise<void> {
    await this.#query("UPDATE scrollgate_cursors SET cursor = $2 WHERE replica = $1", cursor);
    await this.#connection.query("COMMIT");
    this.#connection.off("error", ignore).release();
  }

  rollback(): void {
    // Closing the connection rolls back, whatever state it is in.
    this.#connection.release(true);
  }

  /** Runs a statement in which $1 is the replica's name. */
  async #query(text: string, ...values: unknown[]): Promise<string[][]> {
    return (await this.#connection.query<string[]>({ text, values: [this.#name, ...values], rowMode: "array" })).rows;
  }
}
