// Formats numbers and states.

import { view } from "./dom.js";

/** @param {number} number */
export const digits = (number) => number.toLocaleString("en");

/** @param {number} number @param {string} noun */
export const count = (number, noun) => `${digits(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {?number} bytes */
export function size(bytes) {
  if (bytes === null) return "";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {?number} ms */
export function span(ms) {
  if (ms === null) return "";
  if (ms < 60_000) return `${+(ms / 1000).toFixed(1)}s`;
  const minutes = Math.floor(ms / 60_000);
  return minutes < 60 ? `${minutes}m${Math.floor(ms / 1000) % 60}s` : `${Math.floor(minutes / 60)}h${minutes % 60}m`;
}

/** @param {?number} number */
export const cores = (number) => (number === null ? "" : count(+number.toFixed(number < 10 ? 2 : 0), "core"));

/** Shows a state with its colour. @param {string} name @param {string} [text] */
export const state = (name, text = name) => view("span", { key: name, "data-state": name }, text);
