// The task graph by groups: a box for each function, to the right of those that it takes inputs from.
"use strict";

const BOX = { width: 190, height: 62, across: 226, down: 84 };
/** Those with work left come first, then those that ran last. */
const MOST_BOXES = 200;
const ALONE_ACROSS = 5;

/** The column of each function. An edge that would close a loop, as iterations make, moves nothing. */
function columnsOf(names, edges) {
  const [columns, open] = [new Map(), new Set()];
  const inputs = Map.groupBy(edges, (edge) => edge.to);
  const place = (name) => {
    if (!columns.has(name)) {
      open.add(name);
      const before = (inputs.get(name) ?? []).filter((edge) => !open.has(edge.from)).map((edge) => place(edge.from));
      columns.set(name, Math.max(-1, ...before) + 1);
      open.delete(name);
    }
    return columns.get(name);
  };
  names.forEach(place);
  return columns;
}

/** The sets of functions that edges join, the largest first. */
function clustersOf(names, edges) {
  const neighbours = Map.groupBy(edges.flatMap(({ from, to }) => [[from, to], [to, from]]), ([name]) => name);
  const seen = new Set();
  const reach = (name) => {
    if (seen.has(name)) return [];
    seen.add(name);
    return [name, ...(neighbours.get(name) ?? []).flatMap(([, other]) => reach(other))];
  };
  return names.map(reach).filter((cluster) => cluster.length).sort((one, other) => other.length - one.length);
}

/** Each cluster has a band of rows to itself. Functions that stand alone share the last. */
function placesOf(names, edges) {
  const [columns, clusters, places] = [columnsOf(names, edges), clustersOf(names, edges), new Map()];
  const alone = clusters.filter((cluster) => cluster.length === 1).flat();
  alone.forEach((name, index) => columns.set(name, index % ALONE_ACROSS));
  let top = 0;
  for (const band of [...clusters.filter((cluster) => cluster.length > 1), alone]) {
    const heights = [];
    for (const name of band) {
      const column = columns.get(name);
      heights[column] ??= 0;
      places.set(name, { x: 4 + column * BOX.across, y: 22 + (top + heights[column]++) * BOX.down });
    }
    top += Math.max(0, ...Object.values(heights));
  }
  return places;
}

function groupBox(row, { x, y }) {
  const inner = BOX.width - 20;
  const part = (look, from, amount) =>
    h(`rect.${look}`, { x: 10 + (inner * from) / (row.total || 1), y: 48, width: (inner * amount) / (row.total || 1), height: 6 });
  return h("svg:a", { href: href("tasks", { function: row.function }) },
    h("g", { transform: `translate(${x} ${y})` },
      h("title", {}, row.function),
      h("rect.box", { width: BOX.width, height: BOX.height, rx: 6 }),
      h("rect", { x: 10, y: 11, width: 10, height: 10, rx: 2, fill: colour(row.function) }),
      h("text.name", { x: 26, y: 21 }, cut(row.function, 21)),
      h("text.dim", { x: 10, y: 40 }, outOf(row.done, row.total), row.errors > 0 && `, ${count(row.errors)} failed`),
      part("track", 0, row.total), part("good", 0, row.done), part("bad", row.done, row.errors)));
}

function groupEdge(edge, from, to) {
  const [x1, y1, x2, y2] = [from.x + BOX.width, from.y + BOX.height / 2, to.x, to.y + BOX.height / 2];
  // A function that takes its own results gets a loop on top.
  const d = from === to
    ? `M${x1 - 20} ${from.y}c0 -22 -30 -22 -30 0m-4 -7l4 7l5 -6`
    : `M${x1} ${y1}C${x1 + 24} ${y1} ${x2 - 28} ${y2} ${x2} ${y2}m-7 -4l7 4l-7 4`;
  return h("path", { d }, h("title", {}, `${edge.to} takes ${plural(edge.count, "input")} from ${edge.from}`));
}

views.graph = {
  load: () => ask("graph"),
  draw({ functions, edges }) {
    const rows = functions.slice(0, MOST_BOXES).toSorted((one, other) => one.function.localeCompare(other.function));
    const names = new Set(rows.map((row) => row.function));
    const drawn = edges.filter((edge) => names.has(edge.from) && names.has(edge.to));
    const places = placesOf([...names], drawn);
    const furthest = (side) => Math.max(0, ...Array.from(places.values(), (place) => place[side]));
    const size = { width: furthest("x") + BOX.width + 4, height: furthest("y") + BOX.height + 4 };
    const picture = h("svg.graph", { ...size, role: "group", "aria-label": "Functions and their inputs" },
      drawn.map((edge) => groupEdge(edge, places.get(edge.from), places.get(edge.to))),
      rows.map((row) => groupBox(row, places.get(row.function))));
    const body = rows.length ? h("div.scroll", { tabindex: 0 }, picture) : note("No task has been submitted.");
    const rest = functions.length > rows.length && note(`${plural(functions.length - rows.length, "more function")} not drawn.`);
    return [heading("Graph"), card("Tasks by function", "", body, rest)];
  },
};
