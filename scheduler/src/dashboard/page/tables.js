// The pieces that several pages show: cards, links, meters, and a table for each kind of thing.
"use strict";

/** For each address after `#/`: `load(parameters)`, `draw(answer, parameters)`, and whether it is `still`. */
const views = {};

const href = (view, parameters) => `#/${withQuery(view, parameters)}`;
const link = (view, parameters, text) => h("a", { href: href(view, parameters), title: text }, text);
/** Most of a key's hash is folded away, so that a cell has room for the end, where keys differ. */
const foldHash = (text) => text.split(/([0-9a-f]{26})(?=[0-9a-f]{6})/).map((part, index) => (index % 2 ? h("span.hash", {}, part) : part));
const taskLink = (key) => (key == null ? "" : h("a", { href: href("task", { key }), title: key, "aria-label": key }, foldHash(key)));
const cut = (text, most) => (text?.length > most ? `${text.slice(0, most - 1)}…` : text);
const workerLink = (name) => (name == null ? "" : link("worker", { name }, name));
const jobLink = (name) => link("job", { name }, name);
const swatch = (name) => h("span.swatch", { style: `background: ${colour(name)}` });
const functionLink = (name) => [swatch(name), link("tasks", { function: name }, name)];
const joined = (nodes) => nodes.map((node, index) => [index > 0 && ", ", node]);
const badge = (state) => h(`span.badge.${state}`, {}, state);
const note = (text) => h("p.dim", {}, text);
/** Long text opens at its end and stays there, since that is where a log, a stack or a traceback matters. */
const code = (text) => h("div.code", { tabindex: 0 }, h("pre", {}, text));
const heading = (title, ...beside) => h("div.row", { "data-name": "heading" }, h("h1", {}, title), beside);

/** `title` may be a list of the title and what stands beside it. `look` is classes. */
function card(title, look, ...body) {
  const [name, ...beside] = [title].flat();
  const top = h("div.row", {}, h("h2", {}, name), beside);
  return h(`section${look}`, { "data-name": name, "aria-label": name }, top, body);
}

/** Each part is a look and its amount. */
function meter(total, ...parts) {
  const fill = ([look, amount]) => h(`span.${look}`, { style: `width: ${(100 * amount) / (total || 1)}%` });
  return h("div.meter", { "aria-hidden": true }, parts.map(fill));
}

/** Each column is a title, the cell of a row, and perhaps a class. */
function table(rows, columns, empty = "None.") {
  if (!rows.length) return note(empty);
  const cell = (tag, look, ...content) => h(look ? `${tag}.${look}` : tag, {}, content);
  const head = h("tr", {}, columns.map(([title, , look]) => cell("th", look, title)));
  const body = rows.map((row) => h("tr", {}, columns.map(([, of, look]) => cell("td", look, of(row)))));
  return h("div.scroll", {}, h("table", {}, h("thead", {}, head), h("tbody", {}, body)));
}

/** A button that posts an action. A report has none. */
function action(label, path, parameters) {
  // Cancel takes the place of Retry at once. It must get neither its focus nor the rest of a double click.
  const click = (event) => event.detail > 1 || act(label, path, parameters);
  return !recorded && h("button", { type: "button", "data-name": label, click }, label);
}

const outOf = (part, whole) => `${count(part)} / ${count(whole)}`;

function workerTable(workers) {
  const memory = ({ memory_bytes: used, memory_limit_bytes: limit }) => [
    limit ? `${bytes(used)} / ${bytes(limit)}` : bytes(used),
    limit != null && meter(limit, [used > 0.8 * limit ? "warn" : "good", used]),
  ];
  const cpu = ({ cpu_percent: used, nthreads }) => [
    `${outOf(used, 100 * nthreads)}%`,
    meter(100 * nthreads, ["busy", used]),
  ];
  const spill = ({ spilled_bytes: used, spill_capacity_bytes: room }) => [
    room ? `${bytes(used)} / ${bytes(room)}` : bytes(used),
    room != null && meter(room, ["warn", used]),
  ];
  const columns = [
    ["Worker", (worker) => [workerLink(worker.name), " ", worker.status !== "running" && badge(worker.status)]],
    ["Running", (worker) => outOf(worker.running, worker.nthreads), "number"],
    ["CPU", cpu],
    ["Memory", memory],
    ["Spilled", spill],
    ["Finished", (worker) => count(worker.finished), "number.minor"],
  ];
  return table(workers, columns, "There are no workers.");
}

/** Jobs, then functions, in one table. */
function progressTable(functions, jobs) {
  const ofJob = (job) => ({
    ...job,
    title: [jobLink(job.name), " ", h(`span.badge.${job.state}`, {}, `${job.state} job`)],
    errors: job.failed,
    running: 0,
    failures: href("job", { name: job.name }),
  });
  const ofFunction = (row) => ({
    ...row,
    title: functionLink(row.function),
    failures: row.erred ? href("tasks", { function: row.function, state: "erred" }) : href("errors"),
  });
  const rows = [...jobs.map(ofJob), ...functions.map(ofFunction)];
  const bar = (row) => meter(row.total, ["good", row.done], ["bad", row.errors], ["warn", row.cancelled], ["busy", row.running]);
  const columns = [
    ["Name", (row) => row.title],
    ["Progress", bar, "wide"],
    ["Done", (row) => outOf(row.done, row.total), "number"],
    ["Failed", (row) => (row.errors ? h("a.bad", { href: row.failures }, count(row.errors)) : "0"), "number"],
    rows.some((row) => row.cancelled) && ["Cancelled", (row) => count(row.cancelled), "number"],
    functions.length > 0 && ["Each", (row) => duration(row.median_seconds), "number.minor"],
    ["Time left", (row) => duration(row.seconds_left), "number"],
  ];
  return table(rows, columns.filter(Boolean), "There is no work to show.");
}

function gangTable(gangs) {
  const rank = (gang, number) => link("task", { key: `${gang.key}-rank-${number}` }, String(number));
  const ranks = (gang) => joined(Array.from({ length: Math.min(gang.size, 8) }, (_, number) => rank(gang, number)));
  return table(gangs, [
    ["Gang", (gang) => taskLink(gang.key)],
    ["State", (gang) => badge(gang.state)],
    ["Size", (gang) => count(gang.size), "number"],
    ["Ranks", (gang) => [ranks(gang), gang.size > 8 && ", …"], "minor"],
    ["Workers", (gang) => joined([...new Set(gang.workers)].map(workerLink)), "minor"],
    ["Why", (gang) => (gang.why.startsWith(gang.key) ? `It${gang.why.slice(gang.key.length)}` : gang.why), "prose"],
  ]);
}

function runningTable(tasks) {
  const columns = [
    ["Task", (task) => [swatch(task.function), taskLink(task.key)]],
    ["Worker", (task) => workerLink(task.worker)],
    ["Running for", (task) => duration(task.seconds), "number"],
  ];
  return table(tasks, columns, "No task has been running for 20 ms or more.");
}

function transferTable(transfers) {
  const columns = [
    ["At", (transfer) => clock(transfer.at), "minor"],
    ["Result", (transfer) => taskLink(transfer.key)],
    ["From", (transfer) => workerLink(transfer.from) || "a holder"],
    ["To", (transfer) => workerLink(transfer.to)],
    ["Size", (transfer) => bytes(transfer.size_bytes), "number"],
  ];
  return table(transfers, columns, "No result has moved between workers.");
}

/** Errors by cause, each with so many examples. */
function causeList(causes, examples) {
  const longest = examples > 1 ? 500 : 160;
  const example = ({ key, arguments: given }) =>
    h("li", {}, h("a", { href: href("task", { key }), title: key }, h("code", {}, cut(given || key, longest))));
  const entry = (cause) =>
    h("div.cause", {},
      h("p", {}, h("span.badge.failed", {}, `${count(cause.count)} ×`), " ", h("b", {}, cut(cause.message, longest)),
        h("span.dim", {}, " in ", cause.function, cause.job != null && [", job ", jobLink(cause.job)],
          `, last at ${clock(cause.last)}`, cause.erred < cause.count && `; ${count(cause.erred)} still failed`)),
      h("ul", {}, cause.examples.slice(0, examples).map(example)),
      cause.traceback ? h("details", {}, h("summary", {}, "Traceback"), code(cause.traceback)) : null);
  return causes.length ? causes.map(entry) : note("No task has failed.");
}
