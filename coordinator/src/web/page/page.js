// Asks the coordinator once a second, and passes the answers to the parts of the page.

import { Refusal, address, ask, contact, forgetKey, jobPath, oneRank, readChoice, replaceChoice, takeKey } from "./api.js";
import { draw, field, part, pointerReleased } from "./dom.js";
import { span } from "./format.js";
import { drawJob, drawNoJob, firstChoice, whyNoOutput } from "./job.js";
import { drawCluster, listQuery, watchLists } from "./lists.js";
import { OutputPane } from "./output.js";
import { watchRanks } from "./ranks.js";
import { clearScan, download, search } from "./scan.js";

/** @import {Choice, Cluster, Job} from "./api.js" */

const INTERVAL_MS = 1000;
const FILTER_INTERVAL_MS = 10_000;
/** After waiting this long for an answer, the page warns that what it shows is old. */
const WARN_AFTER_MS = 3000;

/** The job that is drawn, as the address names it. @type {?string} */
let shownJob = null;
/** The pane of output, and the address that it was made for. @type {?{pane: OutputPane, address: string}} */
let output = null;
/** The last answer about the lists. @type {?{asked: string, answer: Cluster | Refusal, at: number}} */
let lists = null;
/** Ends the pause before the next refresh, or leaves it out if a refresh is under way. */
let wake = () => {};

/** Asks a route. A refusal is an answer too. @type {(path: string, query: Parameters<typeof ask>[1]) => Promise<any>} */
async function askOrRefusal(path, query) {
  const answer = await ask(path, query).catch((error) => (error instanceof Refusal ? error : Promise.reject(error)));
  drawWarning();
  await pointerReleased();
  return answer;
}

function drawWarning() {
  const { answeredAt, askedAt, hasFailed } = contact;
  const isSilent = hasFailed || (askedAt !== null && performance.now() - askedAt > WARN_AFTER_MS);
  const age = answeredAt === null ? "" : ` What you see is ${span(1000 * Math.round((performance.now() - answeredAt) / 1000))} old.`;
  document.body.classList.toggle("stale", isSilent);
  part("trouble").hidden = !isSilent;
  draw(part("trouble-age"), [isSilent && age]);
}

/** @param {string} note */
function closeOutput(note) {
  output?.pane.close();
  output = null;
  part("output").hidden = true;
  draw(part("output-note"), [note]);
}

/** @param {string} message */
function closeJob(message) {
  shownJob = null;
  closeOutput("");
  clearScan();
  drawNoJob(message);
}

/** @param {Job} job @param {Choice} choice @param {Cluster} cluster */
async function refreshOutput(job, choice, cluster) {
  const whyNot = whyNoOutput(job, choice, cluster);
  if (whyNot) {
    clearScan();
    return closeOutput(whyNot);
  }
  if (output?.address !== address(choice)) {
    closeOutput("");
    // The list of matches stays while the reader goes through it.
    if (!choice.at) clearScan();
    output = { pane: new OutputPane(choice), address: address(choice) };
    field("stream").value = choice.stream ?? "";
    field("rank").value = oneRank(choice) ?? "";
    draw(part("output-title"), [oneRank(choice) ? `Output of rank ${choice.rank}` : "Output of all ranks"]);
  }
  part("output").hidden = false;
  await output.pane.follow(job.attempt).catch(noteFailure);
}

/** @param {Cluster} cluster */
async function refreshJob(cluster) {
  const [asked, choice] = [location.hash, readChoice()];
  if (!choice.job) return closeJob("");
  /** @type {Job | Refusal} */
  const job = await askOrRefusal(jobPath(choice.job), { rank: oneRank(choice) });
  if (asked !== location.hash) return;
  if (job instanceof Refusal) return closeJob(job.message.replace(/^./, (first) => first.toUpperCase()));
  if (!choice.rank) {
    replaceChoice({ ...firstChoice(job), ...choice });
    return refreshJob(cluster);
  }
  shownJob = choice.job;
  // A job's end must not show before its last lines. A new choice shows at once.
  if (output?.address !== address(choice)) drawJob(job, choice);
  await refreshOutput(job, choice, cluster);
  if (asked === location.hash) drawJob(job, choice);
}

/** Asks for the lists. A filter reads every job that is kept, so its answer is used for longer. @param {ReturnType<typeof listQuery>} query @returns {Promise<Cluster | Refusal>} */
async function askForLists(query) {
  const asked = JSON.stringify(query);
  if (!query.search || lists?.asked !== asked || performance.now() - lists.at > FILTER_INTERVAL_MS) {
    lists = { asked, answer: await askOrRefusal("cluster", query), at: performance.now() };
  }
  return lists.answer;
}

async function refresh() {
  takeKey();
  const query = listQuery();
  const cluster = await askForLists(query);
  if (cluster instanceof Refusal) return closeJob(cluster.message);
  takeKey();
  // The plain link opens the first job, and the address then holds it there.
  if (!readChoice().job && cluster.jobs.length) replaceChoice({ job: cluster.jobs[0].id });
  if (JSON.stringify(query) === JSON.stringify(listQuery())) drawCluster(cluster, readChoice().job);
  await refreshJob(cluster);
}

/** @param {unknown} error */
function noteFailure(error) {
  if (error instanceof Refusal) return closeOutput(error.message);
  contact.hasFailed = true;
  drawWarning();
}

/** @param {string} id @param {() => void} action */
function onSubmit(id, action) {
  part(id).onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

function watchReader() {
  watchLists(() => wake());
  watchRanks(() => wake());
  document.onvisibilitychange = () => wake();
  addEventListener("hashchange", () => {
    const { job } = readChoice();
    if (job && job !== shownJob) {
      closeJob(`Opening job ${job}…`);
      part("title").scrollIntoView({ block: "nearest" });
    }
    wake();
  });
  part("forget").onclick = () => (forgetKey(), (lists = null), wake());
  part("to-job").onclick = () => part("job").focus();
  part("to-lists").onclick = () => part("lists").focus();
  part("stream").onchange = () => (location.hash = address({ ...readChoice(), stream: field("stream").value, at: undefined }));
  part("logs").onscroll = () => output?.pane.drawControls();
  part("earlier").onclick = () => output?.pane.showEarlier().catch(noteFailure);
  part("later").onclick = () => output?.pane.showLater().catch(noteFailure);
  part("newest").onclick = () => output?.pane.showNewest().catch(noteFailure);
  part("download").onclick = () => download(readChoice());
  onSubmit("search-form", () => search(readChoice(), field("search").value));
  onSubmit("member-form", () => (location.hash = address({ job: `${shownJob}_${field("member").value}` })));
}

watchReader();
setInterval(drawWarning, INTERVAL_MS);
for (;;) {
  const woken = new Promise((resolve) => (wake = () => resolve()));
  if (!document.hidden) await refresh().catch(noteFailure);
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, INTERVAL_MS))]);
}
