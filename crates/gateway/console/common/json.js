// Reads and shows JSON without changing it. `JSON.parse` would round 64-bit numbers, drop the zero of `10.50`, and
// reorder keys that are integers, so these functions work on the text.

import { element } from "./dom.js";

/** A string, a punctuation mark, or a number or literal. */
const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;
/** Longer text is shown without indentation or colours, which need an element for each token. */
const MAX_FORMATTED_LENGTH = 100_000;
const PREVIEW_CHARACTERS = 240;

const opens = (/** @type {string} */ token) => token === "{" || token === "[";
const closes = (/** @type {string} */ token) => token === "}" || token === "]";

/**
 * Parses a response. An integer that a double cannot hold becomes the string of its digits.
 * @param {string} json @returns {any}
 */
export const parseJson = (json) =>
  JSON.parse(
    json.replace(TOKEN, (token) => (/^-?\d+$/.test(token) && !Number.isSafeInteger(+token) ? `"${token}"` : token)),
  );

/**
 * Returns the original text of each member of a JSON object.
 * @param {string} json
 */
export function rawMembers(json) {
  /** @type {Map<string, string>} */
  const members = new Map();
  let [depth, previous, name, start] = [0, "", "", 0];
  for (const { 0: token, index } of json.matchAll(TOKEN)) {
    if (depth === 1 && token === ":") [name, start] = [JSON.parse(previous), index + 1];
    if (depth === 1 && start && (token === "," || token === "}")) members.set(name, json.slice(start, index));
    depth += Number(opens(token)) - Number(closes(token));
    previous = token;
  }
  return members;
}

/** @param {string} token @param {string | undefined} next */
function tokenElement(token, next) {
  if (token === ":") return element("span.colon", token);
  if (token === "," || opens(token) || closes(token)) return element("span", token);
  return element(`bdi.${next === ":" ? "name" : token.startsWith('"') ? "string" : "literal"}`, token);
}

/**
 * Shows a JSON value with one member on each line. The style sheet does the indenting, so the text stays the original.
 * @param {string} json
 */
export function jsonBlock(json) {
  if (json.length > MAX_FORMATTED_LENGTH) return element("code.json", json);
  const tokens = json.match(TOKEN) ?? [];
  const root = element("code.json");
  let line = root;
  for (const [index, token] of tokens.entries()) {
    if (closes(token) && !opens(tokens[index - 1])) line = line.parentElement ?? root;
    line.append(tokenElement(token, tokens[index + 1]));
    if (opens(token) && !closes(tokens[index + 1])) line = line.appendChild(element("span.line"));
    if (token === ",") line = (line.parentElement ?? root).appendChild(element("span.line"));
  }
  return root;
}

/**
 * Shows the beginning of a JSON value. It is cut between whole characters, so an emoji is never split.
 * @param {string} json
 */
export function jsonPreview(json) {
  const characters = new Intl.Segmenter().segment(json.slice(0, 2 * PREVIEW_CHARACTERS));
  const shown = json.slice(0, characters.containing(PREVIEW_CHARACTERS)?.index);
  // Isolating each string keeps right-to-left text from moving the punctuation around it.
  const parts = shown
    .split(/("[^"\\]*(?:\\.[^"\\]*)*"?)/)
    .map((part, index) => (index % 2 ? element("bdi", part) : part));
  return element("code.preview", ...parts, shown !== json && "…");
}
