// Searches and downloads all of the chosen output that the coordinator has stored.

import { Refusal, address, ask, jobPath, oneRank } from "./api.js";
import { build, draw, part, view } from "./dom.js";
import { count, size } from "./format.js";
import { LineJoiner, bytesIn, bytesOf, classOf, contentOf, describeGap, streamOf, textOf } from "./lines.js";

/** @import {Choice, Piece, ScanPart} from "./api.js" */
/** @import {Line} from "./lines.js" */

/** More than this is refused, since it passes through the browser's memory. */
const MAX_BYTES = 256 << 20;
const MAX_MATCHES = 500;
/** How long the browser gets to begin saving a download. */
const SAVING_MS = 60_000;

/** Counts the scans that have begun. Only the last one goes on. */
let scans = 0;

/** Stops any search or download, and removes what it has shown. */
export function clearScan() {
  scans++;
  draw(part("scan-note"), []);
  draw(part("matches"), []);
}

/**
 * Passes each part of the output to `take`, until that returns false. Then it shows what `finish` returns.
 * @param {Choice} choice @param {(part: ScanPart) => boolean} take @param {() => string} finish
 */
async function scan(choice, take, finish) {
  clearScan();
  const own = scans;
  const say = (/** @type {string} */ text) => own === scans && draw(part("scan-note"), [text]);
  let [after, read] = [null, 0];
  try {
    do {
      say(`Reading… ${size(read)}`);
      /** @type {ScanPart} */
      const next = await ask(`${jobPath(choice.job)}/scan`, { rank: oneRank(choice), stream: choice.stream, after });
      if (own !== scans) return;
      if (next.storedBytes > MAX_BYTES) {
        throw new Refusal(`This output is ${size(next.storedBytes)}, and the page reads at most ${size(MAX_BYTES)}. Choose a rank, or use "mpictl logs".`);
      }
      read += bytesIn(next.pieces);
      after = take(next) && next.next;
    } while (after);
    say(finish());
  } catch (error) {
    say(error instanceof Refusal ? error.message : "The coordinator stopped answering. Try again.");
  }
}

/** Describes a link to a line. @param {Choice} choice @param {Line} line */
function match({ job }, line) {
  const { attempt, rank, stderr, offset } = line;
  const href = address({ job, rank, stream: stderr ? "stderr" : "stdout", at: `${attempt},${streamOf(line)}${offset}` });
  return view("a", { href, class: classOf(line) }, attempt > 1 && view("b", {}, `Attempt ${attempt} `), contentOf(line, true));
}

/** Lists the lines that hold this text, in any letter case. @param {Choice} choice @param {string} text */
export async function search(choice, text) {
  if (!text) return clearScan();
  const [joiner, wanted] = [new LineJoiner(), text.toLowerCase()];
  /** @type {Set<Line>} */
  const found = new Set();
  const take = (/** @type {ScanPart} */ { pieces }) => {
    for (const piece of pieces) {
      for (const [line] of joiner.add(piece)) {
        if (found.size <= MAX_MATCHES && !line.isGap && textOf(line).toLowerCase().includes(wanted)) found.add(line);
      }
    }
    draw(part("matches"), [...found].slice(0, MAX_MATCHES).map((line) => match(choice, line)));
    return found.size <= MAX_MATCHES;
  };
  await scan(choice, take, () => (found.size > MAX_MATCHES ? `The first ${MAX_MATCHES} matching lines` : count(found.size, "matching line")));
}

/** Saves the output as a file. One stream is saved byte for byte, and each of several gets a heading. @param {Choice} choice */
export async function download(choice) {
  /** @type {{title: string, parts: BlobPart[]}[]} */
  const streams = [];
  const add = (/** @type {Piece} */ piece) => {
    const title = `attempt ${piece.attempt}, rank ${piece.rank}, ${piece.stderr ? "stderr" : "stdout"}`;
    if (streams.at(-1)?.title !== title) streams.push({ title, parts: [] });
    streams.at(-1).parts.push(piece.data === null ? `\n==> ${describeGap(piece)} <==\n` : bytesOf(piece));
  };
  await scan(choice, ({ pieces }) => (pieces.forEach(add), true), () => {
    const parts = streams.flatMap(({ title, parts }, at) => (streams.length > 1 ? [`${at ? "\n" : ""}==> ${title} <==\n`, ...parts] : parts));
    const file = new Blob(parts, { type: "application/octet-stream" });
    const name = `${[choice.job, oneRank(choice), choice.stream].filter(Boolean).join(".")}.log`;
    const href = URL.createObjectURL(file);
    build(view("a", { href, download: name })).click();
    setTimeout(() => URL.revokeObjectURL(href), SAVING_MS);
    return `Saved ${size(file.size)} as ${name}`;
  });
}
