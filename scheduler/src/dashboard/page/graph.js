// The task graph by groups: a box for each function, to the right of those that it takes inputs from.
"use strict";

const BOX = { width: 190, height: 62, across: 250, down: 84 };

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

function groupBox(row, { x, y }) {
  const inner = BOX.width - 20;
  const part = (look, from, amount) =>
    h(`rect.${look}`, { x: 10 + (inner * from) / (row.total || 1), y: 48, width: (inner * amount) / (row.total || 1), height: 6 });
  const name = row.function.length > 22 ? `${row.function.slice(0, 21)}…` : row.function;
  return h("svg:a", { href: href("tasks", { function: row.function }) },
    h("g", { transform: `translate(${x} ${y})` },
      h("title", {}, row.function),
      h("rect.box", { width: BOX.width, height: BOX.height, rx: 6 }),
      h("rect", { x: 10, y: 11, width: 10, height: 10, rx: 2, fill: colour(row.function) }),
      h("text", { x: 26, y: 21 }, name),
      h("text.dim", { x: 10, y: 40 }, outOf(row.done, row.total), row.erred > 0 && `, ${count(row.erred)} failed`),
      part("track", 0, row.total), part("good", 0, row.done), part("bad", row.done, row.erred)));
}

function groupEdge(edge, from, to) {
  const [x1, y1, x2, y2] = [from.x + BOX.width, from.y + BOX.height / 2, to.x, to.y + BOX.height / 2];
  const bend = from === to ? -BOX.height : 0;
  const d = `M${x1} ${y1}C${x1 + 40} ${y1 + bend} ${x2 - 40} ${y2 + bend} ${x2} ${y2}m-7 -4l7 4l-7 4`;
  return h("path", { d }, h("title", {}, `${edge.to} takes ${plural(edge.count, "input")} from ${edge.from}`));
}

views.graph = {
  load: () => ask("graph"),
  draw({ functions, edges }) {
    const rows = functions.toSorted((one, other) => one.function.localeCompare(other.function));
    const names = new Set(rows.map((row) => row.function));
    const drawn = edges.filter((edge) => names.has(edge.from) && names.has(edge.to));
    const [places, heights] = [new Map(), []];
    for (const [name, column] of columnsOf([...names], drawn)) {
      heights[column] = (heights[column] ?? 0) + 1;
      places.set(name, { x: 16 + column * BOX.across, y: 20 + (heights[column] - 1) * BOX.down });
    }
    const size = { width: heights.length * BOX.across, height: 10 + Math.max(0, ...heights) * BOX.down };
    const picture = h("svg.graph", { ...size, role: "group", "aria-label": "Functions and their inputs" },
      drawn.map((edge) => groupEdge(edge, places.get(edge.from), places.get(edge.to))),
      rows.map((row) => groupBox(row, places.get(row.function))));
    return [heading("Graph"), card("Tasks by function", "", rows.length ? h("div.scroll", {}, picture) : note("No task has been submitted."))];
  },
};
