// Describes elements as plain values, and brings the document into line with them in place. An element that
// keeps its key is never rebuilt, so it keeps its focus, its selection and its scroll position.
// Text is never parsed as HTML.

/** @typedef {{[name: string]: string | number | boolean | null | undefined}} Attributes */
/** @typedef {{tag: string, attributes: Attributes, children: Child[]}} View */
/** @typedef {View | string | false | null | undefined} Child Nothing is drawn for an empty one. */

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path"]);

/** The key and the attributes that each node was last drawn with. @type {WeakMap<Node, {key: string, attributes: Attributes}>} */
const drawn = new WeakMap();

/**
 * Describes an element. The attribute `key` names it among its siblings. Without one, its position does.
 * @param {string} tag @param {Attributes} attributes @param {...(Child | Child[])} children @returns {View}
 */
export const view = (tag, attributes, ...children) => ({ tag, attributes, children: children.flat() });

/** @param {string} id @returns {HTMLElement} */
export const part = (id) => document.getElementById(id);

/** @param {string} id @returns {HTMLInputElement} */
export const field = (id) => /** @type {HTMLInputElement} */ (part(id));

/** Makes an element's children match these. @param {Element} parent @param {Child[]} children */
export function draw(parent, children) {
  const unused = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.key, node]));
  const nodes = children.flatMap((child, position) => {
    if (!child) return [];
    const key = typeof child === "string" ? `#${position}` : `${child.tag} ${child.attributes.key ?? `#${position}`}`;
    const node = unused.get(key) ?? create(child);
    unused.delete(key);
    update(node, child, key);
    return [node];
  });
  for (const node of unused.values()) node.remove();
  arrange(parent, nodes);
}

/** Makes an element that is not drawn again as a whole. @param {View} description @returns {HTMLElement} */
export function build(description) {
  const node = create(description);
  update(node, description, "");
  return /** @type {HTMLElement} */ (node);
}

/** @param {View | string} child @returns {ChildNode} */
function create(child) {
  if (typeof child === "string") return new Text();
  return SVG_TAGS.has(child.tag) ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

/** @param {ChildNode} node @param {View | string} child @param {string} key */
function update(node, child, key) {
  const before = drawn.get(node)?.attributes ?? {};
  drawn.set(node, { key, attributes: typeof child === "string" ? {} : child.attributes });
  if (typeof child === "string") {
    const text = /** @type {Text} */ (node);
    // Appending keeps a selection in the text, and replacing does not.
    if (!child.startsWith(text.data)) text.data = child;
    else if (child.length > text.length) text.appendData(child.slice(text.length));
    return;
  }
  const element = /** @type {Element} */ (node);
  for (const name in { ...before, ...child.attributes }) {
    const value = child.attributes[name];
    if (name === "key" || value === before[name]) continue;
    if (value === false || value === null || value === undefined) element.removeAttribute(name);
    else element.setAttribute(name, `${value}`);
  }
  if (child.children.length || element.firstChild) draw(element, child.children);
}

/**
 * Puts nodes in order. Moving a node takes its focus and its selection away, so the others move around such a one.
 * @param {Element} parent @param {ChildNode[]} nodes
 */
function arrange(parent, nodes) {
  let next = parent.firstChild;
  for (const node of nodes) {
    const isInUse = () => node.parentNode && (node.contains(document.activeElement) || node.contains(getSelection().anchorNode));
    if (node === next || isInUse()) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Resolves once no mouse button is held. @type {Promise<void>} */
let release = Promise.resolve();
/** A press is taken to have ended after this long, since its end can be missed. */
const LONGEST_PRESS_MS = 10_000;

addEventListener("pointerdown", ({ button }) => {
  if (button !== 0) return;
  release = new Promise((resolve) => {
    const ended = new AbortController();
    // The click comes after the release, in the same task.
    const end = () => (ended.abort(), setTimeout(resolve));
    for (const name of ["pointerup", "pointercancel"]) addEventListener(name, end, { signal: ended.signal });
    setTimeout(end, LONGEST_PRESS_MS);
  });
});

/** Waits until the reader is not in the middle of a click or a drag. Nothing may move under the pointer before. */
export const pointerReleased = () => release;
