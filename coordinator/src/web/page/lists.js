// Draws the header and the lists of jobs and nodes, and keeps the reader's place among the ended jobs.

import { address, hasKey } from "./api.js";
import { draw, field, part, view } from "./dom.js";
import { count, digits, size, state } from "./format.js";

/** @import {Cluster, Host, Summary} from "./api.js" */
/** @import {Child} from "./dom.js" */
/** @typedef {{until?: number, skip?: number}} EndedFrom */

/** A longer title loses its middle, since titles often differ only at their ends. */
const MAX_TITLE_CHARACTERS = 260;

/** Where each page of ended jobs starts, up to the one that is shown. @type {EndedFrom[]} */
let pages = [{}];
/** Where the page after that one starts. @type {?EndedFrom} */
let olderPage = null;

/** Returns the query for the lists that the reader wants. */
export const listQuery = () => ({ search: field("filter").value, ...pages.at(-1) });

/** Calls `changed` whenever that query changes. @param {() => void} changed */
export function watchLists(changed) {
  part("filter").oninput = () => {
    pages = [{}];
    changed();
  };
  part("older").onclick = () => {
    if (olderPage) pages.push(olderPage);
    olderPage = null;
    changed();
  };
  part("newer").onclick = () => {
    if (pages.length > 1) pages.pop();
    changed();
  };
}

/** @param {string} text */
function shorten(text) {
  const characters = [...text];
  const half = MAX_TITLE_CHARACTERS / 2;
  return characters.length > MAX_TITLE_CHARACTERS ? [...characters.slice(0, half), " … ", ...characters.slice(-half)].join("") : text;
}

/** @param {Summary} job @param {boolean} isChosen */
function jobRow(job, isChosen) {
  const details = [job.user, job.members ? `array, ${job.members}` : count(job.size, "rank"), job.time, job.attempt > 1 && `attempt ${job.attempt}`];
  const exit = job.private?.exitCode && `exit code ${job.private.exitCode}`;
  const reason = [job.queue, job.private?.progress].filter(Boolean).join(": ");
  return view("a", { key: job.id, class: "row", href: address({ job: job.id }), "aria-current": isChosen },
    job.private && view("bdi", { class: job.private.name ? "name" : "name code" }, shorten(job.private.name || job.private.command)),
    view("span", { class: "details" }, state(job.state), " ", view("code", {}, job.id), " ", view("span", {}, [...details, exit].filter(Boolean).join(" · "))),
    reason && view("span", { class: "reason" }, reason));
}

/** @param {Host} node */
function nodeRow(node) {
  const booked = `${node.cores - node.freeCores} of ${count(node.cores, "core")} in use`;
  const memory = `${size(node.memory - node.freeMemory)} of ${size(node.memory)} booked`;
  return view("div", { key: node.name, class: "row" },
    view("span", { class: "details" }, view("b", {}, node.name), " ", state(node.state), " ", view("span", {}, `${count(node.jobs, "job")} · ${booked} · ${memory}`)),
    node.reason && view("bdi", { class: "reason" }, `Drained: ${node.reason}`));
}

/** @param {string} key @param {string | false} text @returns {Child} */
const note = (key, text) => text && view("p", { key, class: "note" }, text);

/** @param {Cluster} cluster @param {?string} chosen */
function drawJobs({ jobs, leftOut }, chosen) {
  const groups = Object.groupBy(jobs, (job) => (job.ended !== null ? "ended" : job.state === "PENDING" ? "waiting" : "running"));
  // All groups are in one list, so that a job which changes its group keeps its element.
  const rows = Object.entries({ running: "Running", waiting: "Queue", ended: "Ended" }).flatMap(([group, title]) => [
    groups[group] && view("h3", { key: group }, title),
    ...(groups[group] ?? []).map((job) => jobRow(job, job.id === chosen)),
    note(group, group !== "ended" && leftOut[group] > 0 && `${count(leftOut[group], `more ${group} job`)}. Use the filter to find one.`),
  ]);
  const none = listQuery().search.trim() ? "No job matches the filter." : "No jobs yet. Start one with \"mpictl run\".";
  draw(part("jobs"), [...rows, note("none", !jobs.length && none)]);

  const { until, skip } = pages.at(-1);
  const oldest = groups.ended?.at(-1).ended;
  const tied = groups.ended?.filter((job) => job.ended === oldest).length;
  olderPage = leftOut.ended ? { until: oldest, skip: tied + (oldest === until ? skip : 0) } : null;
  part("pages").hidden = !leftOut.ended && pages.length === 1;
  part("older").ariaDisabled = `${!olderPage}`;
  part("newer").ariaDisabled = `${pages.length === 1}`;
  draw(part("older-count"), [`${count(leftOut.ended, "older job")}`]);
}

/** @param {Cluster} cluster */
function describeViewer({ viewer, links }) {
  if (viewer) return viewer;
  if (!links) return "States only";
  return `${hasKey() ? "Your link has expired. " : ""}Run "mpictl web" to see commands and output.`;
}

/** @param {Cluster} cluster @param {?string} chosen The id of the job that is open. */
export function drawCluster(cluster, chosen) {
  const { totals, nodes, leftOut } = cluster;
  draw(part("totals"), [`${count(totals.nodes, "node")}, ${digits(totals.freeCores)} of ${count(totals.cores, "core")} free, ${count(totals.running, "job")} running`]);
  draw(part("viewer"), [describeViewer(cluster)]);
  part("forget").hidden = !hasKey();
  drawJobs(cluster, chosen);
  draw(part("nodes"), [
    ...nodes.map(nodeRow),
    note("more", leftOut.nodes > 0 && `${count(leftOut.nodes, "more node")}. "mpictl nodes" lists them all.`),
    note("none", !nodes.length && (cluster.links ? "No nodes yet. Make a token with \"mpictl token create\", and give it to \"mpictl agent\"." : "No node has joined yet.")),
  ]);
}
