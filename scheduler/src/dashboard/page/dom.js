// Building elements, bringing the page up to date in place, and spelling figures.
// Text becomes text nodes and nothing else, so what users name or print is never parsed.
"use strict";

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "text", "title", "polygon"]);

/** An element. `tag` may end in `.class`es, and children that are null or false are left out. */
function h(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const isSvg = SVG_TAGS.has(name) || name === "svg:a";
  const element = isSvg
    ? document.createElementNS("http://www.w3.org/2000/svg", name.replace("svg:", ""))
    : document.createElement(name);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") (element.handlers ??= {})[key] = value;
    else if (value != null && value !== false) setAttribute(element, key, value);
  }
  element.append(...present(children));
  return element;
}

const present = (nodes) => nodes.flat(Infinity).filter((node) => node != null && node !== false);

function setAttribute(element, name, value) {
  // The page's policy allows styles only through the object model.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/** Makes `parent`'s children like `fresh`, keeping the nodes that hold focus, selection or scrolling. */
function update(parent, fresh) {
  const names = new Set(fresh.map((node) => node.dataset?.name));
  for (const old of [...parent.children]) if (old.dataset.name && !names.has(old.dataset.name)) old.remove();
  fresh.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old || old.dataset?.name !== node.dataset?.name) parent.insertBefore(node, old ?? null);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node.nodeType !== Node.TEXT_NODE) updateElement(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

function updateElement(old, fresh) {
  old.handlers = fresh.handlers;
  if (old.nodeName === "CANVAS") return;
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  update(old, [...fresh.childNodes]);
}

// Handlers are looked up when an event comes, so that `update` can replace them.
for (const type of ["click", "change", "keydown", "mousedown", "mousemove", "mouseout", "focusout"]) {
  document.addEventListener(type, (event) => {
    event.composedPath().find((node) => node.handlers?.[type])?.handlers[type](event);
  });
}

function showTip(text, x, y) {
  const tip = document.getElementById("tip");
  tip.hidden = text == null;
  if (tip.hidden) return;
  tip.textContent = text;
  tip.style.left = `${Math.max(0, Math.min(x + 12, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${Math.max(0, Math.min(y + 16, innerHeight - tip.offsetHeight - 8))}px`;
}

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const ROUGH = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

const count = (number) => (number == null ? "" : WHOLE.format(number));
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const clock = (at) => (at == null ? "" : CLOCK.format(at * 1000));

function bytes(size) {
  if (size == null) return "";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${ROUGH.format(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  if (seconds == null) return "";
  if (seconds < 0.001) return `${ROUGH.format(seconds * 1e6)} µs`;
  if (seconds < 1) return `${ROUGH.format(seconds * 1000)} ms`;
  if (seconds < 60) return `${ROUGH.format(seconds)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}

// Red is kept for failures, and grey for attempts that were stopped.
const PALETTE = ["#5b9bd5", "#59b98b", "#e0b040", "#a78bdb", "#4fc0c9", "#e08f4f", "#a3bd52", "#d98ec4"];
const colours = new Map();

/** The colour of a function: one that follows from its name, or the next that no other has. */
function colour(name) {
  if (!colours.has(name)) {
    const first = [...name].reduce((hash, letter) => (31 * hash + letter.codePointAt(0)) % 1000003, 0);
    const choices = PALETTE.map((_, step) => PALETTE[(first + step) % PALETTE.length]);
    const taken = colours.size < PALETTE.length ? [...colours.values()] : [];
    colours.set(name, choices.find((choice) => !taken.includes(choice)));
  }
  return colours.get(name);
}
