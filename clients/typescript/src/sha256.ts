// SHA-256 and HMAC, without a promise for each call.
//
// Browsers offer only `crypto.subtle`, which is asynchronous, and absent on pages that are not served over HTTPS. They
// therefore use the implementation below. Node uses its own, which is several times faster.

import { nodeHash } from "./node.js";

/** Returns the 32 bytes of a hash as a binary string, with one character for each byte. */
type Hash = (data: Uint8Array) => string;

const BLOCK_BYTES = 64;

// FIPS 180-4 defines the constants as the first 32 bits of the fractions of the first primes' roots.
const PRIMES: number[] = [];
for (let candidate = 2; PRIMES.length < 64; candidate++) {
  if (PRIMES.every((prime) => candidate % prime !== 0)) PRIMES.push(candidate);
}
const fractionBits = (root: number): number => (root % 1) * 2 ** 32;
const INITIAL_STATE = Int32Array.from(PRIMES.slice(0, 8), (prime) => fractionBits(Math.sqrt(prime)));
const ROUND_CONSTANTS = Int32Array.from(PRIMES, (prime) => fractionBits(Math.cbrt(prime)));

// These buffers are reused, because allocating them would take longer than hashing a small object.
const state = new Int32Array(8);
const schedule = new Int32Array(64);
const lastBlocks = new Uint8Array(2 * BLOCK_BYTES);
const lastBlocksView = new DataView(lastBlocks.buffer);

const rotate = (word: number, bits: number): number => (word >>> bits) | (word << (32 - bits));

/** Mixes the block that starts at `offset` into `state`. */
function compress(data: Uint8Array, offset: number): void {
  for (let i = 0, at = offset; i < 16; i++, at += 4) {
    schedule[i] = (data[at] << 24) | (data[at + 1] << 16) | (data[at + 2] << 8) | data[at + 3];
  }
  for (let i = 16; i < 64; i++) {
    const early = schedule[i - 15];
    const late = schedule[i - 2];
    const sigma0 = rotate(early, 7) ^ rotate(early, 18) ^ (early >>> 3);
    const sigma1 = rotate(late, 17) ^ rotate(late, 19) ^ (late >>> 10);
    schedule[i] = schedule[i - 16] + sigma0 + schedule[i - 7] + sigma1;
  }
  let a = state[0],
    b = state[1],
    c = state[2],
    d = state[3],
    e = state[4],
    f = state[5],
    g = state[6],
    h = state[7];
  for (let i = 0; i < 64; i++) {
    const sum1 = rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25);
    const sum0 = rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22);
    const first = (h + sum1 + ((e & f) ^ (~e & g)) + ROUND_CONSTANTS[i] + schedule[i]) | 0;
    const second = (sum0 + ((a & b) ^ (a & c) ^ (b & c))) | 0;
    h = g;
    g = f;
    f = e;
    e = (d + first) | 0;
    d = c;
    c = b;
    b = a;
    a = (first + second) | 0;
  }
  state[0] += a;
  state[1] += b;
  state[2] += c;
  state[3] += d;
  state[4] += e;
  state[5] += f;
  state[6] += g;
  state[7] += h;
}

/** SHA-256 in plain JavaScript. */
export const portableSha256: Hash = (data) => {
  state.set(INITIAL_STATE);
  const rest = data.length % BLOCK_BYTES;
  for (let offset = 0; offset < data.length - rest; offset += BLOCK_BYTES) compress(data, offset);

  // The padding is a one bit, zeros, and the number of bits in 8 bytes.
  const padded = rest + 9 <= BLOCK_BYTES ? BLOCK_BYTES : 2 * BLOCK_BYTES;
  lastBlocks.fill(0).set(data.subarray(data.length - rest));
  lastBlocks[rest] = 0x80;
  lastBlocksView.setBigUint64(padded - 8, BigInt(data.length * 8));
  for (let offset = 0; offset < padded; offset += BLOCK_BYTES) compress(lastBlocks, offset);

  let hash = "";
  for (const word of state)
    hash += String.fromCharCode(word >>> 24, (word >>> 16) & 255, (word >>> 8) & 255, word & 255);
  return hash;
};

/** The fastest SHA-256 that this runtime has. */
export const sha256: Hash = (data) => nodeHash?.("sha256", data, "latin1") ?? portableSha256(data);

/** Converts a binary string to its bytes. */
export const bytesOf = (binary: string): Uint8Array => Uint8Array.from(binary, (character) => character.charCodeAt(0));

/** Returns the HMAC-SHA256 (RFC 2104) of `message`, as a binary string. */
export function hmacSha256(key: Uint8Array, message: Uint8Array): string {
  const shortKey = key.length > BLOCK_BYTES ? bytesOf(sha256(key)) : key;
  const hashWithKey = (mask: number, data: Uint8Array): string => {
    const input = new Uint8Array(BLOCK_BYTES + data.length);
    input.set(shortKey);
    for (let i = 0; i < BLOCK_BYTES; i++) input[i] ^= mask;
    input.set(data, BLOCK_BYTES);
    return sha256(input);
  };
  return hashWithKey(0x5c, bytesOf(hashWithKey(0x36, message)));
}
