// Conversions between text and UTF-8.

import { NodeBuffer } from "./node.js";

export const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

/** Decodes a range of `bytes`. */
export const decode = (bytes: Uint8Array, start = 0, end = bytes.length): string =>
  NodeBuffer?.isBuffer(bytes)
    ? NodeBuffer.prototype.toString.call(bytes, "utf8", start, end)
    : decoder.decode(bytes.subarray(start, end));

/** Returns a view of the same bytes that is faster to search and to decode, if the runtime has one. */
export const fastView = (bytes: Uint8Array): Uint8Array =>
  NodeBuffer?.from(bytes.buffer, bytes.byteOffset, bytes.length) ?? bytes;

/** Returns the bytes of all `parts`, one after another. */
export function concatenate(parts: readonly Uint8Array[]): Uint8Array<ArrayBuffer> {
  const whole = new Uint8Array(parts.reduce((length, part) => length + part.length, 0));
  let offset = 0;
  for (const part of parts) {
    whole.set(part, offset);
    offset += part.length;
  }
  return whole;
}

/** Returns the number of bytes that a well-formed text has in UTF-8. */
export function utf8Length(text: string): number {
  if (NodeBuffer) return NodeBuffer.byteLength(text);
  let length = text.length;
  for (let i = 0; i < text.length; i++) {
    const unit = text.charCodeAt(i);
    // Each half of a surrogate pair accounts for two bytes.
    if (unit >= 0x80) length += unit < 0x800 || (unit >= 0xd800 && unit <= 0xdfff) ? 1 : 2;
  }
  return length;
}
