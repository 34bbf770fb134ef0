// Asks the coordinator, and keeps the link's key and the reader's choice. Addresses are relative, since YARN
// serves the page under a prefix.

/** @typedef {[rank: string, node: string, state: string, cpuMs: ?number, peakBytes: ?number, cores: ?number, bytes: ?number, pid: ?number, exitCode: ?number]} Rank */
/** @typedef {[seconds: number, cores: number, bytes: number]} Point */
/** @typedef {{name: string, command: string, progress: string, exitCode: ?number, verdict: ?string}} Private */
/** @typedef {{id: string, label: string, user: string, state: string, size: number, attempt: number, ended: ?number, time: ?string, queue: ?string, members: ?string, private: ?Private}} Summary */
/** @typedef {Summary & {facts: [string, string][], ranks: Rank[], rankCount: number, hasRank: boolean, chosen: ?Rank, failedRank: ?string, array: ?{live: number[], failed: number[]}, samples: Point[], rankSamples: Point[]}} Job */
/** @typedef {{name: string, state: string, jobs: number, cores: number, freeCores: number, memory: number, freeMemory: number, reason: ?string}} Host */
/** @typedef {{nodes: number, cores: number, freeCores: number, running: number}} Totals */
/** @typedef {{nodes: number, running: number, waiting: number, ended: number}} LeftOut */
/** @typedef {{viewer: ?string, links: boolean, totals: Totals, nodes: Host[], jobs: Summary[], leftOut: LeftOut}} Cluster */
/** @typedef {{attempt: number, rank: string, stderr: boolean, offset: number, length: number, data: ?string}} Piece */
/** @typedef {{pieces: Piece[], attempt: number, start: string, end: string, hasEarlier: boolean, hasLater: boolean, isComplete: boolean, streamsLeftOut: number}} OutputWindow */
/** @typedef {{pieces: Piece[], next: ?string, streams: number, storedBytes: number}} ScanPart */

/**
 * What the address says that the reader looks at. `rank` is `all` or one rank, and is absent until the page has
 * chosen for the reader. `at` is a bookmark in the output.
 * @typedef {{job?: string, rank?: string, stream?: string, at?: string}} Choice
 */

const REQUEST_TIMEOUT_MS = 20_000;
const KEY = "mpictl-key";

/** The coordinator has answered, and has refused. Any other error means that it has not answered. */
export class Refusal extends Error {}

/** @param {{[name: string]: ?(string | number)}} values Those that are absent or empty are left out. */
const encode = (values) => new URLSearchParams(Object.entries(values).flatMap(([name, value]) => (value ? [[name, `${value}`]] : [])));

/** When the coordinator last answered, when it was first asked after that, and whether a request has failed since. @type {{answeredAt: ?number, askedAt: ?number, hasFailed: boolean}} */
export const contact = { answeredAt: null, askedAt: null, hasFailed: false };

/** Fetches a route's JSON. @param {string} path @param {{[name: string]: ?(string | number)}} query @returns {Promise<any>} */
export async function ask(path, query) {
  const key = localStorage.getItem(KEY);
  contact.askedAt ??= performance.now();
  const response = await fetch(`api/${path}?${encode(query)}`, {
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  });
  // A proxy's own error is a page of HTML.
  if (!response.ok && !response.headers.get("Content-Type")?.startsWith("text/plain")) throw new Error(response.statusText);
  const answer = await (response.ok ? response.json() : response.text());
  Object.assign(contact, { answeredAt: performance.now(), askedAt: null, hasFailed: false });
  if (!response.ok) throw new Refusal(answer);
  return answer;
}

/** @param {string} job */
export const jobPath = (job) => `jobs/${encodeURIComponent(job)}`;

/** The rank that a choice names, if it names one. @param {Choice} choice */
export const oneRank = ({ rank }) => (rank === "all" ? undefined : rank);

/** @returns {Choice} */
export const readChoice = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** @param {Choice} choice */
export const address = (choice) => `#${encode(choice)}`;

/** Changes the address without a step in the browser's history. @param {Choice} choice */
export const replaceChoice = (choice) => history.replaceState(null, "", address(choice));

/** Takes the key out of the address, and so out of bookmarks and screenshots. All tabs of the browser share it. */
export function takeKey() {
  const { key, ...rest } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (key === undefined) return;
  localStorage.setItem(KEY, encodeURIComponent(key));
  replaceChoice(rest);
}

export const hasKey = () => localStorage.getItem(KEY) !== null;

export const forgetKey = () => localStorage.removeItem(KEY);
