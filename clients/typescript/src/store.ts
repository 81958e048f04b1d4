// The interface through which a replica keeps its rows and its cursor in the caller's database.

/** One stored object. `text` is its JSON, exactly as it was written. */
export type Row = readonly [collection: string, id: string, text: string];

/** A place for replicas' rows and cursors. */
export interface Store {
  /**
   * Starts a transaction, and waits while another one is open for the same name. `name` tells apart the replicas that
   * share the store.
   */
  begin(name: string): Transaction | Promise<Transaction>;
}

/** A change from one checkpoint to the next. Its methods are called one at a time, ending with `commit` or `rollback`. */
export interface Transaction {
  /** The saved cursor, or an empty string if there is none. */
  readonly cursor: string;
  /** Yields every row, including this transaction's writes. */
  scan(): Iterable<Row> | AsyncIterable<Row>;
  /** Returns the text of those of the ids that exist, including this transaction's writes. */
  get(collection: string, ids: string[]): ReadonlyMap<string, string> | Promise<ReadonlyMap<string, string>>;
  /** Applies a map from id to text, in which `null` means a delete. It has at most 1,000 entries. */
  write(collection: string, rows: ReadonlyMap<string, string | null>): void | Promise<void>;
  /** Deletes the rows of one collection, or all rows if it is `null`. */
  clear(collection: string | null): void | Promise<void>;
  /** Saves the cursor, and commits. */
  commit(cursor: string): void | Promise<void>;
  /** Discards the transaction. It is also called after a `commit` that failed. */
  rollback(): void | Promise<void>;
}
