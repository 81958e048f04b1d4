// The store of a replica that is kept in memory, and the maps through which callers read it.

import { parseJson } from "./json.js";
import type { Row, Store, Transaction } from "./store.js";

/** Each object's text, by its id. */
type Texts = Map<string, string>;

/** Belongs to one replica, which opens one transaction at a time. */
export class MemoryStore implements Store {
  cursor = "";
  collections = new Map<string, Texts>();

  begin(): Transaction {
    return new MemoryTransaction(this);
  }
}

/** Collects its changes beside the committed rows, which stay readable until the commit. */
class MemoryTransaction implements Transaction {
  readonly cursor: string;
  readonly #store: MemoryStore;
  /** The committed collections that have not been cleared. */
  readonly #kept: Map<string, Texts>;
  readonly #changes = new Map<string, { written: Texts; deleted: Set<string> }>();

  constructor(store: MemoryStore) {
    this.cursor = store.cursor;
    this.#store = store;
    this.#kept = new Map(store.collections);
  }

  *scan(): Iterable<Row> {
    for (const [collection, texts] of this.#kept) {
      const changes = this.#changes.get(collection);
      for (const [id, text] of texts)
        if (!changes?.written.has(id) && !changes?.deleted.has(id)) yield [collection, id, text];
    }
    for (const [collection, { written }] of this.#changes)
      for (const [id, text] of written) yield [collection, id, text];
  }

  get(collection: string, ids: string[]): Texts {
    const changes = this.#changes.get(collection);
    const kept = this.#kept.get(collection);
    const found: Texts = new Map();
    for (const id of ids) {
      const text = changes?.written.get(id) ?? (changes?.deleted.has(id) ? undefined : kept?.get(id));
      if (text !== undefined) found.set(id, text);
    }
    return found;
  }

  write(collection: string, rows: ReadonlyMap<string, string | null>): void {
    const changes = this.#changes.get(collection) ?? { written: new Map(), deleted: new Set() };
    this.#changes.set(collection, changes);
    rows.forEach((text, id) => {
      if (text !== null) {
        changes.written.set(id, text);
      } else {
        changes.written.delete(id);
        if (this.#kept.get(collection)?.has(id)) changes.deleted.add(id);
      }
    });
  }

  clear(collection: string | null): void {
    for (const byCollection of [this.#kept, this.#changes]) {
      if (collection === null) byCollection.clear();
      else byCollection.delete(collection);
    }
  }

  commit(cursor: string): void {
    for (const [collection, { written, deleted }] of this.#changes) {
      const texts = this.#kept.get(collection);
      if (texts) {
        for (const id of deleted) texts.delete(id);
        for (const [id, text] of written) texts.set(id, text);
      } else {
        this.#kept.set(collection, written);
      }
    }
    this.#store.collections = this.#kept;
    this.#store.cursor = cursor;
  }

  rollback(): void {}
}

/**
 * A read-only map of one collection's committed objects, which stays current across commits and rebuilds.
 *
 * It parses an object at each lookup. The caller may therefore change the result, and a bootstrap builds no objects.
 */
export class ObjectMap<T> implements ReadonlyMap<string, T> {
  readonly #store: MemoryStore;
  readonly #collection: string;

  constructor(store: MemoryStore, collection: string) {
    this.#store = store;
    this.#collection = collection;
  }

  get #texts(): Texts {
    return this.#store.collections.get(this.#collection) ?? new Map();
  }

  get size(): number {
    return this.#texts.size;
  }

  has(id: string): boolean {
    return this.#texts.has(id);
  }

  get(id: string): T | undefined {
    const text = this.#texts.get(id);
    return text === undefined ? undefined : (parseJson(text) as T);
  }

  keys(): MapIterator<string> {
    return this.#texts.keys();
  }

  *values(): MapIterator<T> {
    for (const text of this.#texts.values()) yield parseJson(text) as T;
  }

  *entries(): MapIterator<[string, T]> {
    for (const [id, text] of this.#texts) yield [id, parseJson(text) as T];
  }

  [Symbol.iterator](): MapIterator<[string, T]> {
    return this.entries();
  }

  forEach(visit: (object: T, id: string, map: ReadonlyMap<string, T>) => void, thisArgument?: unknown): void {
    for (const [id, object] of this) visit.call(thisArgument, object, id, this);
  }

  /** Lets serialisers and test libraries see a map, and not an object without members. */
  get [Symbol.toStringTag](): string {
    return "Map";
  }

  /** Makes Node's `console.log` show the objects. */
  [Symbol.for("nodejs.util.inspect.custom")](): Map<string, T> {
    return new Map(this);
  }
}
