// The pane of output. It reads windows by offset and only ever adds them at its ends, so what is shown stays where it is.

import { ask, jobPath, oneRank } from "./api.js";
import { build, draw, part, pointerReleased, view } from "./dom.js";
import { count } from "./format.js";
import { LineJoiner, bytesIn, classOf, contentOf, streamOf } from "./lines.js";

/** @import {Choice, OutputWindow} from "./api.js" */
/** @import {Line} from "./lines.js" */

/** One window on the page. `firstLines` has the offset of each stream's first line in it. @typedef {{element: HTMLElement, heading: HTMLElement, attempt: number, firstLines: Map<string, number>, end: string, lines: number, characters: number}} Block */

/** While the reader follows, the oldest blocks are dropped past these. */
const KEPT = { lines: 3000, characters: 1 << 20 };
/** While the reader looks elsewhere nothing is dropped. Past these, nothing is added until they ask. */
const FULL = { lines: 30_000, characters: 8 << 20 };
/** A window of this size that is not the last shows a flood. */
const FLOOD_BYTES = 64 << 10;
/** A new pane reads back until it has this many lines, in at most this many windows. */
const FIRST = { lines: 200, windows: 4 };

export class OutputPane {
  #pane = part("logs");
  /** @type {Block[]} */
  #blocks = [];
  #joiner = new LineJoiner();
  /** The element of each line that may grow. @type {WeakMap<Line, HTMLElement>} */
  #elements = new WeakMap();
  /** The bookmark after the last block. It is absent until the first read. @type {?string} */
  #end = null;
  #edge = { hasEarlier: false, hasLater: false, isComplete: false, streamsLeftOut: 0 };
  /** Whether the reader has asked for one place, and not for the newest lines. */
  #isPinned = false;
  #isClosed = false;
  /** The reads so far. They take turns, since each starts where the last one ended. @type {Promise<unknown>} */
  #turn = Promise.resolve();
  #choice;

  /** @param {Choice} choice */
  constructor(choice) {
    this.#choice = choice;
    this.#pane.replaceChildren();
  }

  /** Empties the pane. Answers that are still on their way are dropped. */
  close() {
    this.#isClosed = true;
    this.#pane.replaceChildren();
    part("earlier").hidden = part("later").hidden = part("newest").hidden = true;
  }

  /** Adds what the ranks have written since the last call. @param {number} attempts How many the job has had. */
  follow(attempts) {
    return this.#inTurn(async () => {
      this.#pane.classList.toggle("attempts", attempts > 1);
      if (this.#end === null) return this.#choice.at ? this.#openAt(this.#choice.at) : this.#openNewest(await this.#read({}));
      const isDone = this.#edge.isComplete && !this.#edge.hasLater;
      if (isDone || (this.#isPinned && this.#edge.hasLater) || (this.#exceeds(FULL) && !this.#isFollowing())) return;
      const window = await this.#read({ after: this.#end });
      const isFollowing = this.#isFollowing();
      // A flood is skipped. What is skipped is then earlier output.
      if (isFollowing && window.hasLater && bytesIn(window.pieces) >= FLOOD_BYTES) {
        const newest = await this.#read({});
        return this.#isFollowing() ? this.#openNewest(newest) : this.#append(window);
      }
      this.#append(window);
      if (!isFollowing) return;
      this.#trim(KEPT, "oldest");
      this.#pane.scrollTop = this.#pane.scrollHeight;
    });
  }

  showEarlier() {
    return this.#inTurn(async () => {
      await this.#prepend();
      this.#trim(FULL, "newest");
      this.#pane.scrollTop = (this.#blocks[0]?.element.offsetHeight ?? 0) - this.#pane.clientHeight / 2;
    });
  }

  showLater() {
    return this.#inTurn(async () => {
      this.#append(await this.#read({ after: this.#end }));
      this.#trim(FULL, "oldest");
    });
  }

  showNewest() {
    return this.#inTurn(async () => this.#openNewest(await this.#read({})));
  }

  /** Shows the buttons and the note that fit what the pane holds. */
  drawControls() {
    if (this.#isClosed || this.#end === null) return;
    const { hasEarlier, hasLater, isComplete, streamsLeftOut } = this.#edge;
    part("earlier").hidden = !hasEarlier;
    part("later").hidden = !hasLater;
    part("newest").hidden = !hasLater && this.#isAtBottom();
    const none = `Nothing ${isComplete ? "was written" : "has been written"}${this.#choice.stream ? ` to ${this.#choice.stream}` : ""}${isComplete ? "" : " yet"}.`;
    const leftOut = `Left out here: ${count(streamsLeftOut, "stream")} of the higher ranks. Choose a rank, or search them all.`;
    draw(part("output-note"), [!this.#blocks.length ? none : streamsLeftOut > 0 && leftOut]);
  }

  /** @param {() => Promise<unknown>} work */
  #inTurn(work) {
    const done = this.#turn.then(() => this.#isClosed || work()).then(() => this.drawControls(), (error) => {
      if (!this.#isClosed) throw error;
    });
    this.#turn = done.catch(() => {});
    return done;
  }

  /** @param {{before?: string, after?: string}} place @returns {Promise<OutputWindow>} */
  async #read(place) {
    const { job, stream } = this.#choice;
    const window = await ask(`${jobPath(job)}/output`, { rank: oneRank(this.#choice), stream, ...place });
    await pointerReleased();
    if (this.#isClosed) throw new Error("the pane is closed");
    return window;
  }

  /** Starts again with one window. @param {OutputWindow} window */
  #reset(window) {
    this.#pane.replaceChildren();
    [this.#blocks, this.#joiner, this.#edge.hasEarlier] = [[], new LineJoiner(), window.hasEarlier];
    this.#append(window);
  }

  /** @param {OutputWindow} newest */
  async #openNewest(newest) {
    this.#reset(newest);
    this.#isPinned = false;
    this.#pane.scrollTop = this.#pane.scrollHeight;
    for (let windows = 1; windows < FIRST.windows && this.#sum("lines") < FIRST.lines; windows++) await this.#prepend();
  }

  /** Shows the line that starts at a bookmark, with those around it. @param {string} bookmark */
  async #openAt(bookmark) {
    this.#reset(await this.#read({ after: bookmark }));
    this.#isPinned = true;
    const line = this.#pane.querySelector(".line");
    await this.#prepend();
    line?.classList.add("found");
    line?.scrollIntoView({ block: "center" });
  }

  /** @param {OutputWindow} window */
  #append(window) {
    const { hasLater, isComplete, streamsLeftOut } = window;
    Object.assign(this.#edge, { hasLater, isComplete, streamsLeftOut });
    this.#end = window.end;
    if (!window.pieces.length) return;
    const block = this.#makeBlock(window, this.#joiner);
    this.#blocks.push(block);
    this.#pane.append(block.element);
    this.#drawHeadings();
  }

  /** Returns the bookmark before the lines that are shown. A dropped line may have had its end in a block that is kept. */
  #top() {
    const blocks = this.#blocks.filter((block) => block.attempt === this.#blocks[0].attempt);
    const [attempt, ...ends] = (blocks.at(-1)?.end ?? this.#end).split(",");
    const offsets = new Map(ends.map((end) => /** @type {[string, string | number]} */ (end.split(/(?<=[oe])/))));
    for (const block of blocks.toReversed()) block.firstLines.forEach((offset, stream) => offsets.set(stream, offset));
    return [attempt, ...[...offsets].map(([stream, offset]) => stream + offset)].join();
  }

  async #prepend() {
    if (!this.#edge.hasEarlier) return;
    const window = await this.#read({ before: this.#top() });
    const block = this.#makeBlock(window, new LineJoiner());
    this.#edge.hasEarlier = window.hasEarlier;
    this.#keepingPlace(() => {
      this.#blocks.unshift(block);
      this.#pane.prepend(block.element);
    });
  }

  /** Drops blocks from one end until the rest is within a limit. @param {typeof KEPT} limit @param {"oldest" | "newest"} end */
  #trim(limit, end) {
    // The last block to come is never the only one, so that the reader keeps what they were looking at.
    while (this.#blocks.length > 2 && this.#exceeds(limit)) {
      if (end === "oldest") {
        this.#keepingPlace(() => this.#blocks.shift().element.remove());
        this.#edge.hasEarlier = true;
      } else {
        this.#blocks.pop().element.remove();
        [this.#end, this.#joiner, this.#edge.hasLater, this.#isPinned] = [this.#blocks.at(-1).end, new LineJoiner(), true, true];
      }
    }
  }

  /** Changes the top of the pane, and leaves the visible lines where they are. @param {() => void} change */
  #keepingPlace(change) {
    const belowTop = this.#pane.scrollHeight - this.#pane.scrollTop;
    change();
    this.#drawHeadings();
    this.#pane.scrollTop = this.#pane.scrollHeight - belowTop;
  }

  /** Makes the block of a window. Its first pieces may extend lines of earlier blocks. @param {OutputWindow} window @param {LineJoiner} joiner @returns {Block} */
  #makeBlock({ pieces, attempt, end }, joiner) {
    const heading = build(view("h4", {}, `Attempt ${attempt}`));
    const block = { element: build(view("div", {})), heading, attempt, firstLines: new Map(), end, lines: 0, characters: 0 };
    block.element.append(heading);
    for (const piece of pieces) {
      block.characters += piece.data?.length ?? 0;
      for (const [line] of joiner.add(piece)) {
        // A line whose element was dropped is shown again, since it has grown.
        const known = this.#elements.get(line);
        if (!known?.isConnected && known?.parentNode !== block.element) {
          this.#elements.set(line, block.element.appendChild(build(view("div", { class: classOf(line) }))));
          block.lines++;
          if (!block.firstLines.has(streamOf(line))) block.firstLines.set(streamOf(line), line.offset);
        }
        draw(this.#elements.get(line), contentOf(line, !oneRank(this.#choice)));
      }
    }
    return block;
  }

  #drawHeadings() {
    this.#blocks.forEach((block, at) => (block.heading.hidden = block.attempt === this.#blocks[at - 1]?.attempt));
  }

  /** @param {"lines" | "characters"} measure */
  #sum(measure) {
    return this.#blocks.reduce((sum, block) => sum + block[measure], 0);
  }

  /** @param {typeof KEPT} limit */
  #exceeds(limit) {
    return this.#sum("lines") > limit.lines || this.#sum("characters") > limit.characters || this.#blocks.length > limit.lines;
  }

  #isAtBottom() {
    return this.#pane.scrollTop + this.#pane.clientHeight >= this.#pane.scrollHeight - 4;
  }

  /** Whether the reader is at the newest line, and has selected nothing. */
  #isFollowing() {
    const selection = getSelection();
    return this.#isAtBottom() && (selection.isCollapsed || !selection.containsNode(this.#pane, true));
  }
}
