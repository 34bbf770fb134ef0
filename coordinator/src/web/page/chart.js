// Draws CPU and memory over time.

import { view } from "./dom.js";
import { cores, size, span } from "./format.js";

/** @import {Point} from "./api.js" */

/**
 * Draws one column of the points, from zero to its highest value or to `lowestTop`.
 * @param {string} title @param {Point[]} points @param {1 | 2} column @param {number} lowestTop @param {(value: number) => string} format
 */
function chart(title, points, column, lowestTop, format) {
  const values = points.map((point) => point[column]);
  const highest = Math.max(...values);
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const place = (/** @type {Point} */ point) =>
    `${((100 * (point[0] - first)) / (last - first)).toFixed(2)},${(100 - (96 * point[column]) / Math.max(highest, lowestTop)).toFixed(2)}`;
  const line = `M${points.map(place).join("L")}`;
  return view("figure", { key: title },
    view("figcaption", {}, view("b", {}, title), ` ${format(values.at(-1))}`),
    view("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title} over time` },
      view("path", { class: "area", d: `${line}V100H0Z` }),
      view("path", { class: "line", d: line })),
    view("small", {}, view("span", {}, `highest ${format(highest)}`), view("span", {}, `over ${span(1000 * Math.round(last - first))}`)));
}

/** Draws two charts, or none if there are too few points. @param {string} subject @param {Point[]} points */
export function charts(subject, points) {
  if (points.length < 2) return [];
  return [chart(`CPU of ${subject}`, points, 1, 1, cores), chart(`Memory of ${subject}`, points, 2, 1, size)];
}
