// The options that several classes share, and the checks for callers that have no type checker.

import { kindOf } from "./json.js";

/** The options of a client or a producer. Times are in milliseconds. */
export interface ConnectionOptions {
  /** How long consecutive failures are retried. The default is 30 s, and no limit in `follow`. */
  retryFor?: number | undefined;
  /** How long a response may be silent before it counts as failed. The default is 45 s. */
  idleTimeout?: number | undefined;
  /** Called before each retry, with the failure and the time until the next attempt. Use it for logging. */
  onRetry?: ((error: Error, delay: number) => void) | undefined;
  /** Replaces the global `fetch`, for example to use a proxy. */
  fetch?: ((url: string, init: RequestInit) => Promise<Response>) | undefined;
}

export interface CallOptions {
  /** Cancels the call, which then fails with the signal's reason. */
  signal?: AbortSignal | undefined;
}

/**
 * Throws unless `options` is an object with only `known` members. A misspelt `version`, or a `Date` or a signal in the
 * place of the options, would otherwise be ignored.
 */
export function checkOptions(options: object, known: readonly string[]): void {
  if (kindOf(options) !== "Object")
    throw new TypeError(`pass options as an object: { ${known.join(", ")} }`);
  const unknown = Object.keys(options).find((name) => !known.includes(name));
  if (unknown !== undefined) throw new TypeError(`unknown option "${unknown}"; the options are ${known.join(", ")}`);
}

/** Checks the options of a call that takes only a signal, and returns the signal. */
export function signalOf(options: CallOptions): AbortSignal | undefined {
  checkOptions(options, ["signal"]);
  return options.signal;
}

/** Throws unless `value` is absent, or a number of at least `minimum`. */
export function checkNumber(name: string, value: number | undefined, minimum: number): void {
  if (value !== undefined && !(typeof value === "number" && value >= minimum)) {
    throw new TypeError(`${name} must be a number of at least ${minimum}`);
  }
}

export const CONNECTION_OPTIONS = ["retryFor", "idleTimeout", "onRetry", "fetch"];
