// Buttons, forms and dialogs. Every action that sends a request runs through `form`, which starts it only once, and
// shows its error next to the fields.

import { messageOf } from "./api.js";
import { notice } from "./components.js";
import { element, update } from "./dom.js";

/** @import { Attributes, Child } from "./dom.js" */
/** @typedef {(values: FormData) => unknown} Action */

const COPIED_LABEL_MS = 2000;

/** The second click of a double click must do nothing, because the first may already have had its effect. */
const isRepeatedClick = (/** @type {MouseEvent} */ event) => event.detail > 1;

/**
 * @param {string} label
 * @param {(button: HTMLElement) => unknown} onClick
 * @param {{style?: "primary" | "plain" | "small", description?: string}} options `description` is for screen readers.
 */
export function button(label, onClick, { style = "plain", description } = {}) {
  const onclick = (/** @type {MouseEvent} */ event) => {
    if (!isRepeatedClick(event)) onClick(/** @type {HTMLElement} */ (event.currentTarget));
  };
  return element(`button.${style}`, { type: "button", "aria-label": description, onclick }, label);
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 * @param {string} [help]
 */
export const field = (label, control, help) =>
  element("label.field", element("span", label), control, help && element("small", help));

/** @param {string} name @param {Attributes} attributes */
export const input = (name, attributes = {}) =>
  element("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

/** @param {string} name @param {[value: string, label: string][]} options @param {string | null} [selected] */
export const select = (name, options, selected) =>
  element(
    "select",
    { name },
    ...options.map(([value, label]) => element("option", { value, selected: value === selected }, label)),
  );

/** @param {string} label @param {Attributes} attributes */
export const checkbox = (label, attributes) =>
  element("label.choice", element("input", { type: "checkbox", ...attributes }), label);

/** @param {FormData} values @param {string} name */
export const valueOf = (values, name) => String(values.get(name) ?? "");

/**
 * @typedef {object} FormOptions
 * @property {Child[]} fields
 * @property {string} submit The label of the submit button.
 * @property {Action} action
 * @property {"primary" | "plain" | "danger"} [style] The style of the submit button.
 * @property {Child} [cancel] A button to show before it.
 */

/** @param {FormOptions} options */
export function form({ fields, submit, action, style = "primary", cancel }) {
  const problem = element("div.problem", { role: "alert" });
  const onclick = (/** @type {MouseEvent} */ event) => !isRepeatedClick(event);
  const buttons = element("div.actions", cancel, element(`button.${style}`, { onclick }, submit));
  const created = /** @type {HTMLFormElement} */ (element("form", ...fields, problem, buttons));
  created.oninput = () => update(problem);
  created.onsubmit = async (event) => {
    event.preventDefault();
    if (created.ariaBusy) return;
    created.ariaBusy = "true";
    update(problem);
    try {
      await action(new FormData(created));
    } catch (error) {
      update(problem, notice("wrong", messageOf(error)));
    } finally {
      created.ariaBusy = null;
    }
  };
  return created;
}

/**
 * Opens a modal dialog. It replaces `confirm`, which a browser may block in another site's frame.
 * @param {string} title
 * @param {(close: () => void) => Child[]} content
 */
export function openDialog(title, content) {
  const dialog = /** @type {HTMLDialogElement} */ (element("dialog", { "aria-label": title }));
  update(dialog, element("h2", title), ...content(() => dialog.close()));
  // Closing the dialog during its action would hide the action's error.
  dialog.oncancel = () => !dialog.querySelector("[aria-busy]");
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
}

/**
 * Opens a dialog with a form, and closes it when the form's action has succeeded.
 * @param {string} title @param {FormOptions} options
 */
export function openForm(title, options) {
  openDialog(title, (close) => {
    const action = async (/** @type {FormData} */ values) => {
      await options.action(values);
      close();
    };
    return [form({ ...options, action, cancel: button("Cancel", close) })];
  });
}

/** @param {string} value @param {string} description What is copied, for screen readers. */
export function copyButton(value, description) {
  const copy = async (/** @type {HTMLElement} */ clicked) => {
    clicked.textContent = (await copyToClipboard(value)) ? "Copied" : "Cannot copy";
    setTimeout(() => (clicked.textContent = "Copy"), COPIED_LABEL_MS);
  };
  return button("Copy", copy, { style: "small", description: `Copy ${description}` });
}

/** @param {string} value */
async function copyToClipboard(value) {
  // `navigator.clipboard` is missing on plain HTTP, and refused in another site's frame. The older command works there.
  const provide = (/** @type {ClipboardEvent} */ event) => {
    event.clipboardData?.setData("text/plain", value);
    event.preventDefault();
  };
  document.addEventListener("copy", provide);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", provide);
  return (
    isCopied ||
    navigator.clipboard?.writeText(value).then(
      () => true,
      () => false,
    )
  );
}

/**
 * Shows code with a button that copies it.
 * @param {string} title @param {string} source @param {Child} content
 */
export const codeBlock = (title, source, content = element("code", source)) =>
  element(
    "figure.code",
    element("figcaption", element("span", title), copyButton(source, title)),
    element("pre", { tabindex: "0" }, content),
  );
