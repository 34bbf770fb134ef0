// Turns a line that was written for a terminal into text with colours. All other control sequences are dropped.

/** @typedef {{colour: ?number, isBold: boolean}} Pen */
/** @typedef {{text: string, pen: Pen}} Run */

/** @type {Pen} */
export const PLAIN = { colour: null, isBold: false };

// This matches a control sequence, a string such as a title, a short escape, and any of them cut off by the line's end.
// eslint-disable-next-line no-control-regex
const SEQUENCE = /\x1b(?:\[([0-?]*)[ -/]*([@-~]|$)|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~]?)|\r(?=[^\r])/g;
// eslint-disable-next-line no-control-regex
const CONTROL = /[\x00-\x08\x0a-\x1f\x7f-\x9f]/g;

/** Applies the numbers of a sequence that sets colours. @param {Pen} pen @param {string} parameters @returns {Pen} */
function changePen({ colour, isBold }, parameters) {
  const codes = parameters.split(";").map(Number);
  while (codes.length) {
    const code = codes.shift();
    if (code === 0) ({ colour, isBold } = PLAIN);
    else if (code === 1 || code === 22) isBold = code === 1;
    else if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) colour = code % 10;
    else if (code === 39) colour = null;
    else if (code === 38 || code === 48) {
      // An entry of the palette or a true colour follows. Only the first 16 entries are shown.
      const [first, second] = codes.splice(0, codes.shift() === 5 ? 1 : 3);
      if (code === 38) colour = second === undefined && first < 16 ? first % 8 : null;
    }
  }
  return { colour, isBold };
}

/**
 * Splits a line into runs of one pen each, and returns the pen that the next line starts with. After a carriage
 * return only the newer text is kept, as a progress bar wants.
 * @param {string} line @param {Pen} pen @returns {{runs: Run[], pen: Pen}}
 */
export function paint(line, pen) {
  /** @type {Run[]} */
  let runs = [];
  let [at, hasReturned] = [0, false];
  const take = (/** @type {number} */ end) => {
    const text = line.slice(at, end).replace(CONTROL, "");
    if (!text) return;
    if (hasReturned) [runs, hasReturned] = [[], false];
    runs.push({ text, pen });
  };
  for (const match of line.matchAll(SEQUENCE)) {
    take(match.index);
    at = match.index + match[0].length;
    hasReturned ||= match[0] === "\r";
    if (match[2] === "m") pen = changePen(pen, match[1]);
  }
  take(line.length);
  return { runs, pen };
}
