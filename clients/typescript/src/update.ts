// Applies a feed's changes in one transaction of a store, and keeps the tallies in step with the rows.

import { type Comparison, digestOfRow, type RunningTally, Tallies } from "./checksum.js";
import type { DeleteEntry, UpsertEntry } from "./entry.js";
import { WRITE_CHARACTERS, WRITE_ROWS } from "./limits.js";
import type { Checkpoint } from "./line.js";
import type { Transaction } from "./store.js";

export class Update {
  readonly tallies: Tallies;
  readonly #transaction: Transaction;
  /** The rows that have not been written yet. The tallies include them, and still include the rows that they replace. */
  readonly #unwritten = new Map<string, { rows: Map<string, string | null>; tally: RunningTally }>();
  #rowCount = 0;
  #characterCount = 0;

  /** `tallies` must be those of the transaction's rows. */
  constructor(transaction: Transaction, tallies: Tallies) {
    this.#transaction = transaction;
    this.tallies = tallies;
  }

  /** Starts from no rows. Others see the old ones until the commit. */
  static async replacing(transaction: Transaction): Promise<Update> {
    await transaction.clear(null);
    return new Update(transaction, new Tallies());
  }

  /** Starts from the stored rows, whose tallies are not known yet. */
  static async scanning(transaction: Transaction, signal: AbortSignal): Promise<Update> {
    const tallies = new Tallies();
    for await (const [collection, id, text] of transaction.scan()) {
      signal.throwIfAborted();
      tallies.of(collection).add(digestOfRow(id, text));
    }
    return new Update(transaction, tallies);
  }

  /** Whether `write` is due. */
  get isFull(): boolean {
    return this.#rowCount >= WRITE_ROWS || this.#characterCount >= WRITE_CHARACTERS;
  }

  add(change: UpsertEntry | DeleteEntry): void {
    const { collection, id } = change;
    let unwritten = this.#unwritten.get(collection);
    if (!unwritten)
      this.#unwritten.set(collection, (unwritten = { rows: new Map(), tally: this.tallies.of(collection) }));
    const { rows, tally } = unwritten;

    const superseded = rows.get(id);
    if (superseded) tally.remove(digestOfRow(id, superseded));
    if (change.operation === "upsert") {
      rows.set(id, change.text);
      tally.add(change.digest);
      this.#characterCount += change.text.length;
    } else {
      rows.set(id, null);
    }
    this.#rowCount++;
  }

  async write(): Promise<void> {
    for (const [collection, { rows, tally }] of this.#unwritten) {
      const replaced = await this.#transaction.get(collection, [...rows.keys()]);
      for (const [id, text] of replaced) tally.remove(digestOfRow(id, text));
      await this.#transaction.write(collection, rows);
    }
    this.#unwritten.clear();
    this.#rowCount = this.#characterCount = 0;
  }

  /** Writes the remaining rows, drops the collections that the checkpoint does not list, and compares the others. */
  async finish(checkpoint: Checkpoint): Promise<Comparison[]> {
    await this.write();
    for (const collection of this.tallies.dropUnlisted(checkpoint.feeds)) await this.#transaction.clear(collection);
    return this.tallies.compare(checkpoint.feeds);
  }
}
