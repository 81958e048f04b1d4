// Writes the canonical text from which an object's digest is computed: RFC 8785 with the protocol's integer rule.
//
// A bootstrap spends most of its time here, so this code converts UTF-8 to UTF-8 and builds no values. Most tokens are
// already canonical and are only copied. The members of an object are written in the order in which they come, and are
// then moved into sorted order.

import { decode, encoder } from "./utf8.js";

const [QUOTE, BACKSLASH, COMMA, COLON, MINUS, DOT, ZERO, NINE, SPACE] = encoder.encode('"\\,:-.09 ');
const [OPEN_BRACE, CLOSE_BRACE, OPEN_BRACKET, CLOSE_BRACKET] = encoder.encode("{}[]");

/** A double keeps this many decimal digits, so RFC 8785 changes no digit of a shorter number. */
const EXACT_DIGITS = 15;
/** The server's limit is 100 levels. This one only keeps other input from overflowing the stack. */
const MAX_DEPTH = 1000;
/** Insertion sort is the fastest for the usual objects, but takes quadratic time. */
const MAX_INSERTION_SORT = 128;
/** How much longer a token can get. The worst case is `1e20`, which has 21 digits. */
const MAX_GROWTH = 6;

/** Applies the integer rule and RFC 8785 to the token of a number. */
function canonicalNumber(token: string): string {
  const double = Number(token);
  if (!Number.isFinite(double)) throw new SyntaxError("invalid JSON: a value is malformed, or too large for a double");
  const printed = String(double);
  if (/[.eE]/.test(token)) return printed;
  const [mantissa, exponent = "0"] = printed.split("e+");
  const [whole, fraction = ""] = mantissa.split(".");
  return BigInt(whole + fraction.padEnd(Number(exponent), "0")) === BigInt(token) ? printed : `"${token}"`;
}

/** Returns whether any of a word's four bytes is a quote or a backslash. */
function hasQuoteOrBackslash(word: number): boolean {
  const quotes = word ^ 0x22222222;
  const backslashes = word ^ 0x5c5c5c5c;
  return ((((quotes - 0x01010101) & ~quotes) | ((backslashes - 0x01010101) & ~backslashes)) & 0x80808080) !== 0;
}

const range = (count: number): number[] => [...Array(count).keys()];
const viewOf = (bytes: Uint8Array): DataView => new DataView(bytes.buffer, bytes.byteOffset, bytes.length);

/** Converts JSON to canonical text. One instance serves any number of objects, and reuses its buffers. */
export class Canonicalizer {
  private input: Uint8Array = new Uint8Array();
  private inputView = viewOf(this.input);
  private position = 0;
  private end = 0;

  private output = new Uint8Array();
  private outputView = viewOf(this.output);
  private length = 0;

  /** A stack with the place in `output` at which each member of the open objects starts. */
  private readonly memberStarts: number[] = [];
  private memberCount = 0;
  /**
   * By the number of members, the order of the last such object. A collection's objects mostly have the same keys, so a
   * sort that starts from there has nothing to move.
   */
  private readonly lastOrders = Array.from({ length: MAX_INSERTION_SORT + 1 }, (_, count) => range(count));

  /**
   * Returns the canonical text of `[id, value]`, where the value's JSON is `input` from `start` to `end`. The result is
   * valid until the next call. Throws a `SyntaxError` unless the range has the structure of one JSON value.
   */
  pair(id: string, input: Uint8Array, start: number, end: number): Uint8Array {
    if (input !== this.input) [this.input, this.inputView] = [input, viewOf(input)];
    // Sorting needs room for a second copy of the text.
    const capacity = 2 * MAX_GROWTH * (id.length + end - start + 8);
    if (capacity > this.output.length) {
      this.output = new Uint8Array(capacity);
      this.outputView = viewOf(this.output);
    }
    this.position = start;
    this.end = end;
    this.length = this.memberCount = 0;

    this.output[this.length++] = OPEN_BRACKET;
    this.writeId(id);
    this.output[this.length++] = COMMA;
    this.value(0);
    this.output[this.length++] = CLOSE_BRACKET;
    if (this.peek() !== -1) throw new SyntaxError("invalid JSON: there is text after the value");
    return new Uint8Array(this.output.buffer, 0, this.length);
  }

  private writeId(id: string): void {
    const { output, length } = this;
    for (let i = 0; i < id.length; i++) {
      const code = id.charCodeAt(i);
      if (code < SPACE || code > 0x7f || code === QUOTE || code === BACKSLASH) return this.write(JSON.stringify(id));
      output[length + 1 + i] = code;
    }
    output[length] = output[length + 1 + id.length] = QUOTE;
    this.length += id.length + 2;
  }

  private write(text: string): void {
    this.length += encoder.encodeInto(text, this.output.subarray(this.length)).written;
  }

  /** Skips whitespace, and returns the next byte without consuming it. Returns -1 at the end. */
  private peek(): number {
    while (this.position < this.end && this.input[this.position] <= SPACE) this.position++;
    return this.position < this.end ? this.input[this.position] : -1;
  }

  /** Copies the next byte if it is `expected`, and returns whether it was. */
  private accept(expected: number): boolean {
    if (this.peek() !== expected) return false;
    this.output[this.length++] = expected;
    this.position++;
    return true;
  }

  private expect(expected: number): void {
    if (!this.accept(expected)) throw new SyntaxError(`invalid JSON: expected ${String.fromCharCode(expected)}`);
  }

  private value(depth: number): void {
    const first = this.peek();
    if (first === QUOTE) this.string();
    else if (depth > MAX_DEPTH) throw new SyntaxError("invalid JSON: it is nested too deeply");
    else if (first === OPEN_BRACE) this.object(depth + 1);
    else if (first === OPEN_BRACKET) this.array(depth + 1);
    else this.scalar();
  }

  /** Copies a string, four bytes at a time. */
  private string(): void {
    const { input, inputView, output, outputView, end } = this;
    let from = this.position + 1;
    let to = this.length;
    output[to++] = QUOTE;
    for (; from + 4 <= end; from += 4, to += 4) {
      const word = inputView.getInt32(from, true);
      if (hasQuoteOrBackslash(word)) break;
      outputView.setInt32(to, word, true);
    }
    while (from < end && input[from] !== BACKSLASH) {
      if ((output[to++] = input[from++]) === QUOTE) {
        this.position = from;
        this.length = to;
        return;
      }
    }
    this.escapedString();
  }

  /** Rewrites a string that has escapes. RFC 8785 escapes exactly as `JSON.stringify` does. */
  private escapedString(): void {
    const { input, position } = this;
    let close = position + 1;
    while (close < this.end && input[close] !== QUOTE) close += input[close] === BACKSLASH ? 2 : 1;
    if (close >= this.end) throw new SyntaxError("invalid JSON: a string has no end");
    this.write(JSON.stringify(JSON.parse(decode(input, position, close + 1))));
    this.position = close + 1;
  }

  /** Copies a number, `true`, `false` or `null`, and rewrites a number that may not be canonical. */
  private scalar(): void {
    const { input, output, end, position: start } = this;
    let from = start;
    let to = this.length;
    let hasDot = false;
    let hasLetters = false;
    for (; from < end; from++) {
      const byte = input[from];
      if (byte === COMMA || byte === CLOSE_BRACE || byte === CLOSE_BRACKET || byte <= SPACE) break;
      if (byte === DOT) hasDot = true;
      else if (byte > NINE) hasLetters = true;
      output[to++] = byte;
    }
    if (from === start) throw new SyntaxError("invalid JSON: expected a value");
    this.position = from;

    const digits = input[start] === MINUS ? start + 1 : start;
    const isLiteral = input[start] > NINE;
    // These may change: `-0`, a fraction that ends in a zero, and a small fraction, which gets an exponent.
    const hasDoubtfulZero = hasDot
      ? input[from - 1] === ZERO || (input[digits] === ZERO && input[digits + 2] === ZERO)
      : digits > start && input[digits] === ZERO;
    if (isLiteral || (!hasLetters && !hasDoubtfulZero && from - digits <= EXACT_DIGITS)) this.length = to;
    else this.write(canonicalNumber(decode(input, start, from)));
  }

  private array(depth: number): void {
    this.expect(OPEN_BRACKET);
    if (this.accept(CLOSE_BRACKET)) return;
    do this.value(depth);
    while (this.accept(COMMA));
    this.expect(CLOSE_BRACKET);
  }

  private object(depth: number): void {
    this.expect(OPEN_BRACE);
    if (this.accept(CLOSE_BRACE)) return;
    const first = this.memberCount;
    do {
      if (this.peek() !== QUOTE) throw new SyntaxError("invalid JSON: expected a key");
      this.memberStarts[this.memberCount++] = this.length;
      this.string();
      this.expect(COLON);
      this.value(depth);
    } while (this.accept(COMMA));
    this.expect(CLOSE_BRACE);
    this.memberStarts[this.memberCount] = this.length;
    this.moveMembers(first, this.sortMembers(first));
    this.memberCount = first;
  }

  /** Returns the indexes of the members from `first` on, counted from there, in the order of their keys. */
  private sortMembers(first: number): number[] {
    const count = this.memberCount - first;
    if (count > MAX_INSERTION_SORT) return range(count).sort((a, b) => this.compareKeys(first + a, first + b));
    const order = this.lastOrders[count];
    for (let sorted = 1; sorted < count; sorted++) {
      for (
        let place = sorted;
        place > 0 && this.compareKeys(first + order[place - 1], first + order[place]) > 0;
        place--
      ) {
        const smaller = order[place];
        order[place] = order[place - 1];
        order[place - 1] = smaller;
      }
    }
    return order;
  }

  /** Compares two members' keys by their UTF-16 code units. */
  private compareKeys(a: number, b: number): number {
    const { output, memberStarts } = this;
    for (let left = memberStarts[a] + 1, right = memberStarts[b] + 1; ; left++, right++) {
      const x = output[left];
      const y = output[right];
      // Bytes have another order than code units in an escape, and in characters from U+E000 on.
      if (x === BACKSLASH || y === BACKSLASH || x >= 0xee || y >= 0xee) return this.key(a) < this.key(b) ? -1 : 1;
      if (x === QUOTE) return -1;
      if (y === QUOTE) return 1;
      if (x !== y) return x - y;
    }
  }

  private key(member: number): string {
    const start = this.memberStarts[member];
    let close = start + 1;
    while (this.output[close] !== QUOTE) close += this.output[close] === BACKSLASH ? 2 : 1;
    return JSON.parse(decode(this.output, start, close + 1)) as string;
  }

  /** Copies the members in `order` to the free space after the text, and from there back over the unsorted ones. */
  private moveMembers(first: number, order: number[]): void {
    const { output, outputView, memberStarts, length } = this;
    let to = length;
    for (let index = 0; index < order.length; index++) {
      const start = memberStarts[first + order[index]];
      const size = memberStarts[first + order[index] + 1] - start;
      for (let offset = 0; offset < size; offset += 4) {
        outputView.setInt32(to + offset, outputView.getInt32(start + offset, true), true);
      }
      to += size;
      output[to - 1] = COMMA;
    }
    output[to - 1] = CLOSE_BRACE;
    output.copyWithin(memberStarts[first], length, to);
  }
}
