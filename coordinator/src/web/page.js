// Asks the coordinator once a second, and draws the answers. Text is never parsed as HTML.
// Addresses are relative, since YARN serves the page under a prefix.

/** @typedef {[rank: string, node: string, state: string, cpuMs: ?number, peakBytes: ?number]} Rank */
/** @typedef {{name: string, command: string, progress: string, exitCode: ?number, verdict: ?string}} Private */
/** @typedef {{id: string, user: string, state: string, size: number, started: ?number, ended: ?number, ranks: Rank[], private: ?Private}} Job */
/** @typedef {{name: string, state: string, jobs: number, cores: number, freeCores: number, memory: number, freeMemory: number}} Host */
/** @typedef {{nodes: number, cores: number, freeCores: number, running: number}} Totals */
/** @typedef {{viewer: ?string, links: boolean, totals: Totals, nodes: Host[], jobs: Job[]}} Cluster */
/** @typedef {{rank: string, stderr: boolean, text: string}} Piece */

const INTERVAL_MS = 1000;
/** Up to this many ranks, each has a row and the output of all is shown. */
const SMALL_JOB = 16;

/** @param {string} id */
const part = (id) => document.getElementById(id);
const choice = () => new URLSearchParams(location.hash.slice(1));
/** @param {number} number @param {string} noun */
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** @param {string} tag @param {object} properties @param {...(Node|string)} children */
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** @param {string} name @param {string} [text] */
function state(name, text = name) {
  const element = make("span", {}, text);
  element.dataset.state = name;
  return element;
}

/** Makes a table row. A cell wrapped in an array is a number, and is aligned right. @param {(Node|string|string[])[]} cells */
function row(cells, chosen = false) {
  const cell = (it) => (Array.isArray(it) ? make("td", { className: "number" }, ...it) : make("td", {}, it));
  return make("tr", { className: chosen ? "chosen" : "" }, ...cells.map(cell));
}

/** Sets an element's children. Unchanged ones stay, so that selected text stays selected. @param {string} id @param {Node[]} children */
function fill(id, children) {
  const old = part(id).childNodes;
  children.forEach((child, at) => {
    if (!old[at]) part(id).append(child);
    else if (!old[at].isEqualNode(child)) old[at].replaceWith(child);
  });
  while (old.length > children.length) part(id).lastChild.remove();
}

/** @param {string} id @param {string} text */
const say = (id, text) => fill(id, text ? [new Text(text)] : []);

/** @param {?number} bytes */
function size(bytes) {
  if (bytes === null) return "";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {?number} ms */
function span(ms) {
  if (ms === null) return "";
  if (ms < 60_000) return `${(Math.max(ms, 0) / 1000).toFixed(1)}s`;
  const minutes = Math.floor(ms / 60_000);
  return minutes < 60 ? `${minutes}m${Math.floor(ms / 1000) % 60}s` : `${Math.floor(minutes / 60)}h${minutes % 60}m`;
}

/** @param {string} path */
async function ask(path) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(`api/${path}`, { headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** @param {Cluster} cluster @param {?string} chosen */
function drawCluster({ viewer, links, totals, nodes, jobs }, chosen) {
  say("totals", `${count(totals.nodes, "node")}, ${totals.freeCores} of ${count(totals.cores, "core")} free, ${count(totals.running, "job")} running`);
  const expired = sessionStorage.getItem("key") ? "Your link has expired. " : "";
  say("viewer", viewer ?? (links ? `${expired}Run "mpictl web" to see commands and logs.` : "States only"));
  fill("jobs", jobs.map((job) => {
    const time = span(job.started && (job.ended ?? Date.now()) - job.started);
    const name = job.private?.name || job.private?.command || "";
    return row([make("a", { href: `#job=${job.id}` }, job.id), job.user, state(job.state), [`${job.size}`], [time], name], job.id === chosen);
  }));
  fill("nodes", nodes.map((node) => {
    const memory = `${size(node.memory - node.freeMemory)} of ${size(node.memory)}`;
    return row([node.name, state(node.state), [`${node.jobs}`], [`${node.cores - node.freeCores} of ${node.cores}`], [memory]]);
  }));
}

/** @param {Job} job @param {?string} chosen */
function drawJob(job, chosen) {
  say("title", [job.private?.name, job.id, count(job.size, "rank")].filter(Boolean).join(" · "));
  say("command", job.private?.command ?? "");
  const exit = job.private?.exitCode ? `Exit code ${job.private.exitCode}: ${job.private.verdict}` : "";
  const cut = job.ranks.length && job.ranks.length < job.size ? `The first ${job.ranks.length} ranks are drawn.` : "";
  say("news", [exit, job.private?.progress, cut].filter(Boolean).join(" "));
  const byState = Map.groupBy(job.ranks, (rank) => rank[2]);
  fill("legend", [...byState].map(([name, ranks]) => state(name, `${name} ${ranks.length.toLocaleString("en")}`)));
  part("grid").className = job.ranks.length > 1024 ? "crowd" : job.ranks.length > 64 ? "many" : "";
  fill("grid", job.ranks.map(([rank, node, name]) => {
    const cell = make("i", { title: `rank ${rank} on ${node}: ${name}`, className: rank === chosen ? "chosen" : "" });
    Object.assign(cell.dataset, { rank, state: name });
    return cell;
  }));
  // A large job lists the chosen rank, then those that failed, then those with the most memory.
  const weight = ([rank, , name, , peak]) => (rank === chosen ? 2 ** 52 : name === "ERROR_FINISHED" ? 2 ** 51 : peak ?? 0);
  const listed = job.ranks.length > SMALL_JOB ? job.ranks.toSorted((a, b) => weight(b) - weight(a)).slice(0, 5) : job.ranks;
  fill("ranks", listed.map(([rank, node, name, cpu, peak]) =>
    row([make("a", { href: `#job=${job.id}&rank=${rank}` }, rank), node, state(name), [span(cpu)], [size(peak)]], rank === chosen)));
}

/** @param {Piece[]} pieces */
function drawLogs(pieces) {
  const logs = part("logs");
  const following = logs.scrollTop + logs.clientHeight >= logs.scrollHeight - 4;
  fill("logs", pieces.flatMap(({ rank, stderr, text }) => text.replace(/\n$/, "").split("\n").map((line) =>
    make("span", { className: stderr ? "stderr" : "" }, make("b", {}, `[${rank}] `), `${line}\n`))));
  if (following) logs.scrollTop = logs.scrollHeight;
}

async function refresh() {
  if (choice().has("key")) {
    // Take the key out of the address bar, and so out of bookmarks and screenshots.
    const rest = choice();
    sessionStorage.setItem("key", rest.get("key"));
    rest.delete("key");
    history.replaceState(null, "", `#${rest}`);
  }
  const asked = location.hash;
  /** @type {Cluster} */
  const cluster = await ask("cluster");
  const id = choice().get("job") ?? cluster.jobs[0]?.id;
  drawCluster(cluster, id);
  part("job").hidden = !id;
  if (!id) return;
  /** @type {Job} */
  const job = await ask(`jobs/${encodeURIComponent(id)}`);
  const rank = choice().get("rank") ?? (job.size > SMALL_JOB ? "0" : null);
  const pieces = job.private ? await ask(`jobs/${job.id}/logs?${new URLSearchParams(rank ? { rank } : {})}`) : [];
  if (asked !== location.hash) return;
  part("grid").onclick = ({ target }) => {
    const clicked = target instanceof HTMLElement && target.dataset.rank;
    if (clicked) location.hash = `job=${job.id}${clicked === rank ? "" : `&rank=${clicked}`}`;
  };
  drawJob(job, rank);
  part("output").hidden = part("logs").hidden = !job.private;
  say("output", rank ? `Output of rank ${rank}` : "Output");
  drawLogs(pieces);
}

async function tryRefresh() {
  const trouble = await refresh().then(() => "", (error) => (error instanceof TypeError ? "The coordinator does not answer." : error.message));
  part("trouble").hidden = !trouble;
  say("trouble", trouble);
}

addEventListener("hashchange", tryRefresh);
(async () => {
  for (;;) {
    if (!document.hidden) await tryRefresh();
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
})();
