// The sampling profile, as a flame graph that hangs from its root.
"use strict";

const FLAME_ROW_PX = 21;
/** Frames with less than this share of the shown samples are too thin to see. */
const THINNEST = 0.003;

const frameName = (frame) => `${frame.function} ${frame.file}:${frame.line}`;

views.profile = {
  still: true,
  async load({ function: called, worker }) {
    const [profile, progress] = await Promise.all([ask("profile", { function: called, worker }), ask("progress")]);
    return { ...profile, names: progress.functions.map((row) => row.function) };
  },
  draw({ root, interval_seconds: interval, names }, parameters) {
    const change = (event) => (location.hash = href("profile", { worker: parameters.worker, function: event.target.value }));
    const option = (name) => h("option", { value: name, selected: name === parameters.function }, name);
    const choice = h("select", { "aria-label": "Function", change }, h("option", { value: "" }, "All functions"), names.map(option));
    const body = root.samples
      ? [note(`${duration(root.samples * interval)} of running tasks. Choose a frame to widen it.`), flame(root, interval, parameters)]
      : note("No Python task has run long enough to be sampled.");
    return [heading("Profile", !recorded && [choice, refreshButton()]), card("Where time went", "", body)];
  },
};

function flame(root, interval, parameters) {
  // The frames from the root down to the chosen one, which all get the whole width.
  const chain = [root];
  for (const name of parameters.zoom?.split("\n") ?? []) {
    const next = chain.at(-1).children.find((child) => frameName(child) === name);
    if (next) chain.push(next);
  }
  const whole = chain.at(-1).samples;
  const buttons = [];
  const pending = [{ frame: root, left: 0, path: [] }];
  let rows = 0;
  while (pending.length) {
    const { frame, left, path } = pending.pop();
    const share = Math.min(1, frame.samples / whole);
    const place = frame.file ? `\n${frame.file}:${frame.line}` : "";
    rows = Math.max(rows, path.length + 1);
    buttons.push(h("button", {
      type: "button",
      title: `${frame.function}${place}\n${duration(frame.samples * interval)}, ${count((100 * frame.samples) / root.samples)}%`,
      style: `left: ${100 * left}%; width: ${100 * share}%; top: ${path.length * FLAME_ROW_PX}px; background: ${colour(frame.file)}`,
      click: () => (location.hash = href("profile", { ...parameters, zoom: path.join("\n") })),
    }, frame.function));
    const next = chain[path.length + 1];
    let offset = left;
    const children = (next ? [next] : frame.children).filter((child) => child.samples / whole >= THINNEST).map((child) => {
      const placed = { frame: child, left: offset, path: [...path, frameName(child)] };
      offset += child.samples / whole;
      return placed;
    });
    pending.push(...children.reverse());
  }
  return h("div.flame", { style: `height: ${rows * FLAME_ROW_PX}px` }, buttons);
}
