// Draws a job's ranks as a grid and a short table, and lets the reader choose one.

import { address, oneRank, readChoice } from "./api.js";
import { draw, field, part, view } from "./dom.js";
import { cores, digits, size, span, state } from "./format.js";

/** @import {Choice, Job, Rank} from "./api.js" */
/** @typedef {{title: string, of: (rank: Rank) => ?number, format: (value: number) => string}} Measure */

/** Up to this many ranks, each has a row. */
export const SMALL_JOB = 16;
/** How many rows a larger job has for each of its failed, its highest and its lowest ranks. */
const EXTREMES = 2;
/** How many shades the scale has. page.css has a rule for each. */
const SHADES = 8;

/** What the grid is coloured by while a job runs, and afterwards. @type {{[name: string]: [Measure, Measure]}} */
const MEASURES = {
  cpu: [{ title: "CPU now", of: (rank) => rank[5], format: cores }, { title: "CPU time", of: (rank) => rank[3], format: span }],
  memory: [{ title: "Memory now", of: (rank) => rank[6], format: size }, { title: "Peak memory", of: (rank) => rank[4], format: size }],
};

/** @param {string} rank @returns {Choice} */
function withRank(rank) {
  const { job, stream } = readChoice();
  return { job, rank, stream };
}

/** @param {string} rank */
function choose(rank) {
  location.hash = address(withRank(rank));
}

/** Moves the choice through the grid with the arrow keys, Home and End. @param {KeyboardEvent} event */
function moveInGrid(event) {
  const cells = /** @type {HTMLElement[]} */ ([...part("grid").children]);
  const columns = getComputedStyle(part("grid")).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns, Home: -cells.length, End: cells.length }[event.key];
  if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const at = cells.findIndex((cell) => cell.dataset.rank === readChoice().rank);
  location.replace(address(withRank(cells[Math.max(0, Math.min(cells.length - 1, at + step))].dataset.rank)));
}

/** Takes the reader's choices, and calls `recolour` when the grid is to have other colours. @param {() => void} recolour */
export function watchRanks(recolour) {
  part("colouring").onchange = recolour;
  part("grid").onkeydown = moveInGrid;
  part("grid").onclick = ({ target }) => {
    const rank = target instanceof HTMLElement && target.dataset.rank;
    if (rank) choose(rank === readChoice().rank ? "all" : rank);
  };
  part("rank-form").onsubmit = (event) => {
    event.preventDefault();
    choose(field("rank").value.trim() || "all");
  };
}

/** Picks the ranks that get a row: the chosen one, those that failed, and the extremes. @param {Job} job @param {Measure} measure */
function listedRanks(job, measure) {
  if (job.ranks.length <= SMALL_JOB) return job.ranks;
  const failed = job.ranks.filter((rank) => rank[2] === "ERROR_FINISHED").slice(0, EXTREMES);
  const sorted = job.ranks.filter((rank) => measure.of(rank) !== null).sort((a, b) => measure.of(b) - measure.of(a));
  const listed = [job.chosen, ...failed, ...sorted.slice(0, EXTREMES), ...sorted.slice(-EXTREMES)].filter(Boolean);
  return [...new Map(listed.map((rank) => [rank[0], rank])).values()];
}

/** @param {Job} job @param {Measure} measure @param {?string} chosen */
function drawTable(job, measure, chosen) {
  const isLive = job.ended === null;
  const numbers = (/** @type {string} */ tag, /** @type {(string | false)[]} */ cells) =>
    cells.map((text) => text !== false && view(tag, { class: "number" }, text));
  const row = (/** @type {Rank} */ [rank, node, name, cpuMs, peak, coresNow, bytes, pid, exitCode]) =>
    view("tr", { key: rank, "aria-current": rank === chosen },
      view("td", {}, view("a", { href: address(withRank(rank)) }, rank)), view("td", {}, node), view("td", {}, state(name)),
      numbers("td", [isLive && cores(coresNow), isLive && size(bytes), span(cpuMs), size(peak), !!job.private && `${pid ?? ""}`, !!job.private && `${exitCode ?? ""}`]));
  draw(part("rank-table"), [
    job.ranks.length > SMALL_JOB && view("caption", {}, `The chosen rank, any that failed, and the highest and lowest in ${measure.title.replace(/^[MP]/, (it) => it.toLowerCase())}`),
    view("thead", {}, view("tr", {}, ["Rank", "Node", "State"].map((title) => view("th", {}, title)),
      numbers("th", [isLive && "CPU now", isLive && "Memory now", "CPU time", "Peak memory", !!job.private && "PID", !!job.private && "Exit"]))),
    view("tbody", {}, listedRanks(job, measure).map(row)),
  ]);
}

/** @param {Job} job @param {Choice} choice */
export function drawRanks(job, choice) {
  const [chosen, colouring] = [oneRank(choice), field("colouring").value];
  const measure = MEASURES[colouring === "state" ? "memory" : colouring][job.ended === null ? 0 : 1];
  const highest = job.ranks.reduce((most, rank) => Math.max(most, measure.of(rank) ?? 0), 0);
  const cell = (/** @type {Rank} */ rank) => {
    const value = colouring === "state" ? null : measure.of(rank);
    return view("i", {
      key: rank[0], id: `rank-${rank[0]}`, role: "option", "aria-selected": rank[0] === chosen, "data-rank": rank[0],
      title: `rank ${rank[0]} on ${rank[1]}: ${value === null ? rank[2] : measure.format(value)}`,
      "data-state": colouring === "state" && rank[2],
      "data-shade": value !== null && Math.round(((SHADES - 1) * value) / (highest || 1)),
    });
  };
  part("ranks").hidden = !job.ranks.length;
  part("grid").className = job.ranks.length > 1024 ? "crowd" : job.ranks.length > 64 ? "many" : "";
  part("grid").setAttribute("aria-activedescendant", job.chosen ? `rank-${job.chosen[0]}` : "");
  draw(part("grid"), job.ranks.map(cell));

  const states = [...Map.groupBy(job.ranks, (rank) => rank[2])].map(([name, ranks]) => state(name, `${name} ${digits(ranks.length)}`));
  const shades = Array.from({ length: SHADES }, (_, shade) => view("i", { "data-shade": shade }));
  const scale = view("span", { key: "scale", class: "scale" }, `${measure.title}: 0 `, shades, ` ${measure.format(highest)}`);
  const cut = job.ranks.length < job.rankCount && view("span", { key: "cut" }, `The first ${digits(job.ranks.length)} ranks are drawn.`);
  draw(part("legend"), [...(colouring === "state" ? states : [scale]), cut]);
  drawTable(job, measure, chosen);
}
