// Draws the job that is open, apart from its output.

import { address, oneRank } from "./api.js";
import { charts } from "./chart.js";
import { draw, part, view } from "./dom.js";
import { count, state } from "./format.js";
import { SMALL_JOB, drawRanks } from "./ranks.js";

/** @import {Choice, Cluster, Job} from "./api.js" */

/** These facts have a place of their own. */
const SHOWN_ABOVE = new Set(["Name", "Command", "Verdict"]);

/** Says what to show of a job that the reader has just opened. @param {Job} job @returns {Choice} */
export function firstChoice(job) {
  if (job.size <= SMALL_JOB || job.array) return { rank: "all" };
  return job.failedRank ? { rank: job.failedRank, stream: "stderr" } : { rank: "0" };
}

/** Says why a job's output is not shown, if it is not. @param {Job} job @param {Choice} choice @param {Cluster} cluster */
export function whyNoOutput(job, choice, { viewer, links }) {
  if (oneRank(choice) && !job.hasRank) return `This job has no rank ${choice.rank}.`;
  if (!links) return `This page shows states only. Read the output with "mpictl logs ${job.label}".`;
  if (!viewer) return "The command and the output need a link from \"mpictl web\".";
  if (!job.private) return `This job belongs to ${job.user}. Only they or an admin can see its command and output.`;
  return job.array ? "An array has no output of its own. Open one of its members." : "";
}

/** Empties the job's pane, and says why. @param {string} message */
export function drawNoJob(message) {
  document.title = "mpictl";
  part("job").hidden = !message;
  part("details").hidden = true;
  draw(part("title"), [message]);
  for (const id of ["about", "charts", "grid", "rank-table"]) draw(part(id), []);
}

/** @param {Job} job @param {string} label @param {number[]} indices */
function memberLinks(job, label, indices) {
  const link = (/** @type {number} */ index) => view("a", { key: index, href: address({ job: `${job.id}_${index}` }) }, `${index}`);
  return indices.length > 0 && view("p", { key: label, class: "members" }, label, indices.map(link));
}

/** @param {Job} job @param {Choice} choice */
export function drawJob(job, choice) {
  const title = [job.private?.name, job.label, !job.array && count(job.size, "rank")].filter(Boolean).join(" · ");
  document.title = `${job.state} ${job.private?.name || job.label} · mpictl`;
  part("job").hidden = part("details").hidden = false;
  draw(part("title"), [view("bdi", {}, title), " ", state(job.state)]);

  const facts = [...Map.groupBy(job.facts.filter(([label]) => !SHOWN_ABOVE.has(label)), ([label]) => label)];
  const isShown = choice.rank === job.failedRank && choice.stream === "stderr";
  const toFailure = address({ job: choice.job, rank: job.failedRank, stream: "stderr" });
  draw(part("about"), [
    job.private && view("p", { id: "command" }, job.private.command),
    !!job.private?.exitCode && view("p", { class: "verdict" }, `Exit code ${job.private.exitCode}: ${job.private.verdict}`),
    job.private && job.failedRank && !isShown && view("p", {}, view("a", { href: toFailure }, `Show the stderr of rank ${job.failedRank}`)),
    view("dl", {}, facts.map(([label, texts]) =>
      view("div", { key: label }, view("dt", {}, label), view("dd", {}, texts.map(([, text]) => view("p", {}, text)))))),
    job.array && memberLinks(job, "Open a live member:", job.array.live),
    job.array && memberLinks(job, "Open a failed member:", job.array.failed),
  ]);
  part("member-form").hidden = !job.array;
  part("rank-form").hidden = !!job.array;
  draw(part("charts"), [...charts("the job", job.samples), ...charts(`rank ${choice.rank}`, job.rankSamples)]);
  drawRanks(job, choice);
}
