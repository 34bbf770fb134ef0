// Joins pieces of output into lines. A piece may end anywhere, even inside a character or a colour code.

import { PLAIN, paint } from "./colours.js";
import { view } from "./dom.js";
import { size } from "./format.js";

/** @import {Piece} from "./api.js" */
/** @import {Pen, Run} from "./colours.js" */
/** @typedef {{attempt: number, rank: string, stderr: boolean, offset: number, runs: Run[], isGap: boolean}} Line */
/** @typedef {{decoder: TextDecoder, pen: Pen, text: string, open: ?Line}} Stream `text` belongs to the `open` line, which starts with `pen`. */

/** A longer line is broken, so that a rank which never ends one does not fill the page. */
const MAX_LINE_CHARACTERS = 64 << 10;
const NEWLINE = 10;

/** @param {Piece} piece */
export function bytesOf({ data }) {
  const text = atob(data);
  return new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
}

/** @param {Piece} piece */
export const describeGap = ({ length }) => `${size(length)} of output is no longer stored`;

/** Keeps the unfinished line of each stream. */
export class LineJoiner {
  /** @type {Map<string, Stream>} */
  #streams = new Map();

  /** Takes the next piece of a stream. Yields each line that it starts or extends, and whether that has ended. @param {Piece} piece @returns {Generator<[Line, boolean]>} */
  *add(piece) {
    const { attempt, rank, stderr } = piece;
    const name = `${attempt} ${rank} ${stderr}`;
    if (piece.data === null) {
      this.#streams.delete(name);
      yield [{ attempt, rank, stderr, offset: piece.offset, runs: [{ text: describeGap(piece), pen: PLAIN }], isGap: true }, true];
      return;
    }
    const stream = this.#streams.get(name) ?? { decoder: new TextDecoder(), pen: PLAIN, text: "", open: null };
    this.#streams.set(name, stream);
    const bytes = bytesOf(piece);
    for (let at = 0; at < bytes.length; ) {
      const rest = bytes.subarray(at, at + MAX_LINE_CHARACTERS);
      const part = rest.subarray(0, rest.indexOf(NEWLINE) + 1 || rest.length);
      const line = (stream.open ??= { attempt, rank, stderr, offset: piece.offset + at, runs: [], isGap: false });
      at += part.length;
      stream.text += stream.decoder.decode(part, { stream: true });
      const { runs, pen } = paint(stream.text.replace(/\n$/, ""), stream.pen);
      line.runs = runs;
      const hasEnded = part.at(-1) === NEWLINE || stream.text.length > MAX_LINE_CHARACTERS;
      if (hasEnded) Object.assign(stream, { pen, text: "", open: null });
      yield [line, hasEnded];
    }
  }
}

/** @param {Line} line */
export const textOf = (line) => line.runs.map((run) => run.text).join("");

/** @param {Line} line */
export const classOf = (line) => (line.isGap ? "line gap" : line.stderr ? "line stderr" : "line");

/** Describes what a line's element holds. @param {Line} line @param {boolean} isLabelled */
export function contentOf(line, isLabelled) {
  const run = (/** @type {Run} */ { text, pen }) =>
    pen.colour === null && !pen.isBold ? text : view("span", { "data-colour": pen.colour, class: pen.isBold && "bold" }, text);
  return [isLabelled && view("b", {}, `[${line.rank}] `), ...line.runs.map(run)];
}

/** Names a line's stream as a bookmark does. @param {Line} line */
export const streamOf = ({ rank, stderr }) => `${rank}${stderr ? "e" : "o"}`;

/** @param {Piece[]} pieces */
export const bytesIn = (pieces) => pieces.reduce((sum, piece) => sum + piece.length, 0);
