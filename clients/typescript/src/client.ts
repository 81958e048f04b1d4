// The entry point for tenants and partners.

import type { Credential } from "./credential.js";
import { ProtocolError } from "./errors.js";
import { followLines } from "./follow.js";
import type { JsonObject } from "./json.js";
import { PAGE_ITEMS } from "./limits.js";
import type { Line } from "./line.js";
import { type CallOptions, checkOptions, CONNECTION_OPTIONS, type ConnectionOptions, signalOf } from "./options.js";
import { FeedReader, select } from "./reader.js";
import { Replica } from "./replica.js";
import { Scope } from "./scope.js";
import type { Store } from "./store.js";
import { type Request, Transport } from "./transport.js";

export interface ClientOptions extends ConnectionOptions {
  /** The tenant that a partner key reads. */
  tenant?: string | undefined;
}

export interface ReplicaOptions {
  /** Where the rows and the cursor are kept. The default is memory. */
  store?: Store | undefined;
  /** Narrows the feed `_all` to these collections. */
  collections?: readonly string[] | undefined;
}

export interface FollowOptions extends CallOptions {
  /** Continue after the line with this cursor. `"now"` is the end of the feed. The default is its beginning. */
  cursor?: string | null | undefined;
  /** Start at the first retained change at or after this time. A string must be in RFC 3339 format. */
  since?: Date | string | undefined;
  /** Narrows the feed `_all` to these collections. */
  collections?: readonly string[] | undefined;
  /** With `false`, a read from the beginning keeps no digests in memory, and verifies nothing. */
  verify?: boolean | undefined;
}

/** A feed that the key may read. One that is loading or damaged has no cursor, count or checksum. */
export interface FeedInfo {
  collection: string;
  cursor?: string;
  count?: number;
  checksum?: string;
  loading: boolean;
  damaged: boolean;
}

/** A tenant of a partner key. */
export interface TenantInfo {
  tenant: string;
  /** Changes when the tenant's feeds do. Compare it with its previous value, but read from your own cursor. */
  cursor: string;
  loading: boolean;
  damaged: boolean;
}

function timeText(since: FollowOptions["since"]): string | undefined {
  if (since == null || typeof since === "string") return since;
  if (since instanceof Date && !Number.isNaN(since.getTime())) return since.toISOString();
  throw new TypeError("since must be a valid Date, or a string in RFC 3339 format");
}

/** Reads a tenant's feeds. */
export class Client {
  #transport: Transport;
  #scope = new Scope();
  #tenant: string | undefined;
  readonly #url: string;
  readonly #key: Credential;

  /** `url` is that of the public listener, and may have a path prefix. No request is sent yet. */
  constructor(url: string | URL, key: Credential, options: ClientOptions = {}) {
    checkOptions(options, ["tenant", ...CONNECTION_OPTIONS]);
    this.#transport = Transport.create(url, key, options);
    this.#url = String(url);
    this.#key = key;
    if (options.tenant !== undefined) this.#chooseTenant(this.#transport, options.tenant);
  }

  /** Creates a copy of a collection's feed, or of the whole account if `feed` is `"_all"`. It is empty until `sync`. */
  replica<T = JsonObject>(feed: string, options: ReplicaOptions = {}): Replica<T> {
    if (typeof options === "object" && "begin" in options)
      throw new TypeError("pass the store as an option: { store }");
    checkOptions(options, ["store", "collections"]);
    return new Replica(this.#transport, select(feed, options.collections), this.#scope, this.#tenant, options.store);
  }

  /**
   * Yields the lines of a collection's feed, or of the whole account if `feed` is `"_all"`, as they are committed.
   * A read from the beginning verifies every checkpoint.
   */
  follow<T = JsonObject>(feed: string, options: FollowOptions = {}): AsyncGenerator<Line<T>, void, undefined> {
    checkOptions(options, ["cursor", "since", "collections", "verify", "signal"]);
    const selection = select(feed, options.collections);
    const cursor = options.cursor ?? "";
    const since = timeText(options.since);
    if (cursor && since) throw new TypeError("since cannot be combined with cursor");
    const verify = (options.verify ?? true) && !cursor && !since;
    return this.#scope.iterate(options.signal, (signal) =>
      followLines<T>(new FeedReader(this.#transport, selection, "stream", { cursor, since }, signal), verify),
    );
  }

  /** Lists the feeds that the key may read. */
  feeds(options: CallOptions = {}): Promise<FeedInfo[]> {
    return this.#list("feeds", { path: "feed" }, options);
  }

  /** Lists all tenants of a partner key, sorted by name. */
  tenants(options: CallOptions = {}): Promise<TenantInfo[]> {
    return this.#list("tenants", { path: "tenants", query: { limit: String(PAGE_ITEMS) } }, options);
  }

  /** Returns a client for one tenant of a partner key. It shares this client's credential, and is closed with it. */
  forTenant(tenant: string): Client {
    const client = new Client(this.#url, this.#key);
    client.#chooseTenant(this.#transport, tenant);
    client.#scope = new Scope(this.#scope);
    return client;
  }

  /** Ends the iterators, cancels the calls in progress, and sends the replicas' last reports. */
  close(): Promise<void> {
    return this.#scope.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #chooseTenant(transport: Transport, tenant: string): void {
    if (typeof tenant !== "string" || tenant === "") throw new TypeError("the tenant must be a name");
    this.#transport = transport.forTenant(tenant);
    this.#tenant = tenant;
  }

  /** Requests every page of a list, whose items are in the member `name`. */
  #list<Item>(name: string, { path, query }: Request, options: CallOptions): Promise<Item[]> {
    return this.#scope.run(signalOf(options), async (signal) => {
      const items: Item[] = [];
      const links = new Set<string>();
      const backoff = this.#transport.backoff();
      for (;;) {
        try {
          const exchange = await this.#transport.send({ path, query }, signal);
          await exchange.expectSuccess();
          const page = (await exchange.json())[name];
          if (!Array.isArray(page)) throw new ProtocolError(`the response is not a list of ${name}; check the URL`);
          for (const item of page) items.push({ loading: false, damaged: false, ...(item as JsonObject) } as Item);

          const link = exchange.nextPage();
          if (!link) return items;
          if (links.has(String(link))) throw new ProtocolError(`the list of ${name} has no end`);
          links.add(String(link));
          query = Object.fromEntries(link);
          backoff.reset();
        } catch (error) {
          await backoff.wait(error, signal);
        }
      }
    });
  }
}
