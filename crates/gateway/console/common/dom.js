// Creates and updates elements. Strings always become text nodes, so data is never parsed as HTML.

/** @typedef {Node | string | false | null | undefined} Child A child that is not a node or a string is left out. */
/** @typedef {Record<string, string | boolean | undefined | ((event: any) => unknown)>} Attributes */

/** Characters that have no glyph. Some of them reverse or break the text that follows. */
const INVISIBLE = /((?![\n\t])[\p{Cc}\p{Bidi_Control}\u00ad\u200b\u2028\u2029\u2060\ufeff])/u;
/** Bounds the elements for one string. Any further invisible characters stay unmarked. */
const MAX_MARKERS = 1000;

/**
 * Wraps each invisible character in a marker, which shows its code point and confines its effect. The label is drawn
 * by the style sheet, so copying the text gives the original.
 * @param {string} text @returns {Node[]}
 */
function markInvisible(text) {
  const parts = text.split(INVISIBLE);
  const unmarked = parts.splice(2 * MAX_MARKERS).join("");
  const nodes = parts.map((part, index) => {
    if (index % 2 === 0) return new Text(part);
    const marker = Object.assign(document.createElement("span"), { className: "invisible", textContent: part });
    marker.dataset.code = `U+${part.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
    return marker;
  });
  return unmarked ? [...nodes, new Text(unmarked)] : nodes;
}

/** @param {Child[]} children */
const toNodes = (children) =>
  children.flatMap((child) => (!child ? [] : typeof child === "string" ? markInvisible(child) : [child]));

/**
 * Creates an element.
 * @param {string} name The tag, optionally followed by classes, as in `span.badge.good`.
 * @param {Attributes | Child} [first] The attributes and event handlers, or the first child.
 * @param {Child[]} children
 */
export function element(name, first, ...children) {
  const [tag, ...classes] = name.split(".");
  const created = document.createElement(tag);
  if (classes.length) created.className = classes.join(" ");
  if (!first || typeof first === "string" || first instanceof Node) {
    children.unshift(first);
  } else {
    for (const [attribute, value] of Object.entries(first)) {
      if (typeof value === "function") Object.assign(created, { [attribute]: value });
      else if (typeof value === "string") created.setAttribute(attribute, value);
      else if (value) created.setAttribute(attribute, "");
    }
  }
  created.append(...toNodes(children));
  return created;
}

/** @param {string} tag @param {Record<string, string>} attributes @param {SVGElement[]} children */
export function svgElement(tag, attributes, ...children) {
  const created = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) created.setAttribute(name, value);
  created.append(...children);
  return created;
}

/** @param {Node} node */
const keyOf = (node) => (node instanceof HTMLElement ? node.dataset.key : undefined);

/**
 * Makes `children` the content of `parent`. Nodes that have not changed stay in place, so that a refresh does not lose
 * the focus, a text selection or a click. An element with `data-key` also stays when others are added before it.
 * @param {Node} parent @param {Child[]} children
 */
export const update = (parent, ...children) => updateNodes(parent, toNodes(children));

/** @param {Node} parent @param {Node[]} wanted */
function updateNodes(parent, wanted) {
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) {
    if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  }
  for (const [index, node] of wanted.entries()) {
    const old = parent.childNodes.item(index);
    if (old?.cloneNode().isEqualNode(node.cloneNode())) {
      if (old instanceof HTMLElement && node instanceof HTMLElement) old.onclick = node.onclick;
      updateNodes(old, [...node.childNodes]);
    } else if (old && !keyOf(old)) {
      old.replaceWith(node);
    } else {
      parent.insertBefore(node, old);
    }
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}
