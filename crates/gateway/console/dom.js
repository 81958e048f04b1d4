// Building the page. Strings only ever become text nodes, so nobody's data can become markup.

/** @typedef {Node | string} Child */

/**
 * @param {string} name A tag, with any classes after dots.
 * @param {Child[]} children
 */
export function make(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children);
  return element;
}

/** @param {string} selector */
export const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** @param {unknown} error Nothing clears the banner. */
export function showProblem(error) {
  if (error instanceof DOMException && error.name === "AbortError") return;
  Object.assign(find("#problem"), { hidden: !error, textContent: error instanceof Error ? error.message : "" });
}

/** @param {string} title @param {Child} aside @param {Child[]} children */
export const card = (title, aside, ...children) => make("section", make("div.heading", make("h2", title), aside), ...children);

/** @param {"good" | "late" | "wrong"} tone @param {string} text */
export const badge = (tone, text) => make(`span.badge.${tone}`, text);

/** @param {number} value */
export const number = (value) => Math.round(value).toLocaleString("en");

/** @param {string | null | undefined} instant */
export const time = (instant) => (instant ? make("time", instant.slice(0, 19).replace("T", " ")) : "never");

/** @param {string} text @param {string} page @param {Record<string, string>} parameters */
export const link = (text, page, parameters) => Object.assign(make("a", text), { href: `#${page}?${new URLSearchParams(parameters)}` });

/** @param {string[]} headings @param {Child[][]} rows @param {string} ifEmpty */
export function table(headings, rows, ifEmpty) {
  if (!rows.length) return make("p.faint", ifEmpty);
  const row = (/** @type {string} */ tag, /** @type {Child[]} */ cells) => make("tr", ...cells.map((cell) => make(tag, cell)));
  return make("table", make("thead", row("th", headings)), make("tbody", ...rows.map((cells) => row("td", cells))));
}

/** @param {string} text @param {() => Promise<void>} action */
export const button = (text, action) => Object.assign(make("button.quiet", text), { onclick: () => action().catch(showProblem) });

/**
 * @param {{placeholder: string, type?: string, value?: string, required?: boolean, autofocus?: boolean}} field
 * @param {string} verb
 * @param {(value: string) => Promise<unknown>} action
 */
export function form(field, verb, action) {
  const input = Object.assign(document.createElement("input"), { ariaLabel: field.placeholder }, field);
  const element = make("form", input, make("button", verb));
  element.onsubmit = (event) => {
    event.preventDefault();
    showProblem(null);
    action(input.value).catch(showProblem);
  };
  return element;
}
