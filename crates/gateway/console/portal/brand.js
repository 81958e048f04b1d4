// Applies the provider's name, logo and colour. Any colour gives text with a contrast of at least 4.5 to 1, which is
// what WCAG requires.

import { icon } from "../common/components.js";
import { element } from "../common/dom.js";

/** @typedef {{name?: string | null, logo?: string | null, color?: string | null}} Branding */
/** @typedef {number[]} Rgb Red, green and blue, from 0 to 255. */

const MIN_CONTRAST = 4.5;
const BLACK = [0, 0, 0];
const WHITE = [255, 255, 255];
/** The backgrounds on which a link is hardest to read. They are `--inset` in the style sheet. */
const LIGHT_BACKGROUND = "#f1f3f6";
const DARK_BACKGROUND = "#20252e";

/** @param {string} hex `#rgb` or `#rrggbb`. @returns {Rgb} */
const parseColor = (hex) =>
  (hex.match(hex.length === 4 ? /\w/g : /\w\w/g) ?? []).map((digits) => parseInt(digits.padEnd(2, digits), 16));

const toCss = (/** @type {Rgb} */ color) => `rgb(${color.join(" ")})`;

/** The relative luminance, as WCAG defines it. @param {Rgb} color */
function luminance(color) {
  const [red, green, blue] = color
    .map((value) => value / 255)
    .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
}

/** @param {Rgb} first @param {Rgb} second */
function contrast(first, second) {
  const values = [luminance(first) + 0.05, luminance(second) + 0.05];
  return Math.max(...values) / Math.min(...values);
}

/**
 * Moves `color` towards `extreme`, until it is readable on `background`.
 * @param {Rgb} color @param {string} background @param {Rgb} extreme
 */
function readableOn(color, background, extreme) {
  for (let share = 0; share < 1; share += 0.02) {
    const mixed = color.map((value, channel) => Math.round(value + share * (extreme[channel] - value)));
    if (contrast(mixed, parseColor(background)) >= MIN_CONTRAST) return mixed;
  }
  return extreme;
}

/** @param {Branding} branding */
export const brandName = ({ name }) => name ?? "Data feeds";

/** @param {Branding} branding */
export function brandLogo({ logo }) {
  const fallback = element("span.monogram", icon("layers"));
  if (!logo) return fallback;
  const image = element("img", { src: logo, alt: "", onerror: () => image.replaceWith(fallback) });
  return image;
}

/** Sets the page's colours and its icon. @param {Branding} branding */
export function applyBrand({ color, logo }) {
  if (logo) document.querySelector("link[rel=icon]")?.setAttribute("href", logo);
  if (!color) return;
  const accent = parseColor(color);
  const onLight = toCss(readableOn(accent, LIGHT_BACKGROUND, BLACK));
  const onDark = toCss(readableOn(accent, DARK_BACKGROUND, WHITE));
  const { style } = document.documentElement;
  style.setProperty("--accent", color);
  style.setProperty("--on-accent", toCss(contrast(accent, WHITE) >= MIN_CONTRAST ? WHITE : BLACK));
  style.setProperty("--link", `light-dark(${onLight}, ${onDark})`);
}
