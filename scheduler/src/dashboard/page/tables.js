// The pieces that several pages show: cards, links, meters, and a table for each kind of thing.
"use strict";

/** For each address after `#/`: `load(parameters)`, `draw(answer, parameters)`, and whether it is `still`. */
const views = {};

const href = (view, parameters) => `#/${withQuery(view, parameters)}`;
const link = (view, parameters, text) => h("a", { href: href(view, parameters), title: text }, text);
const taskLink = (key) => (key == null ? "" : link("task", { key }, key));
const workerLink = (name) => (name == null ? "" : link("worker", { name }, name));
const jobLink = (name) => link("job", { name }, name);
const swatch = (name) => h("span.swatch", { style: `background: ${colour(name)}` });
const functionLink = (name) => [swatch(name), link("tasks", { function: name }, name)];
const joined = (nodes) => nodes.map((node, index) => [index > 0 && ", ", node]);
const badge = (state) => h(`span.badge.${state}`, {}, state);
const note = (text) => h("p.dim", {}, text);
const code = (text) => h("pre", { tabindex: 0 }, text);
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
  return !recorded && h("button", { type: "button", click: () => act(label, path, parameters) }, label);
}

const failures = (number, target) => (number ? h("a.bad", { href: target }, count(number)) : "0");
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
  const columns = [
    ["Worker", (worker) => [workerLink(worker.name), " ", worker.status !== "running" && badge(worker.status)]],
    ["Running", (worker) => outOf(worker.running, worker.nthreads), "number"],
    ["CPU", cpu],
    ["Memory", memory],
    ["Spilled", (worker) => bytes(worker.spilled_bytes), "number"],
    ["Finished", (worker) => count(worker.finished), "number"],
  ];
  return table(workers, columns, "No worker has joined.");
}

function functionTable(functions) {
  const bar = (row) => meter(row.total, ["good", row.done], ["bad", row.erred], ["busy", row.running]);
  const columns = [
    ["Function", (row) => functionLink(row.function)],
    ["Progress", bar, "wide"],
    ["Done", (row) => outOf(row.done, row.total), "number"],
    ["Failed", (row) => failures(row.erred, href("tasks", { function: row.function, state: "erred" })), "number"],
    ["Each", (row) => duration(row.median_seconds), "number"],
    ["Left", (row) => duration(row.seconds_left), "number"],
  ];
  return table(functions, columns, "No task has been submitted.");
}

function jobTable(jobs) {
  const columns = [
    ["Job", (job) => [jobLink(job.name), " ", badge(job.state)]],
    ["Progress", (job) => meter(job.total, ["good", job.done], ["bad", job.failed], ["warn", job.cancelled]), "wide"],
    ["Done", (job) => outOf(job.done, job.total), "number"],
    ["Failed", (job) => failures(job.failed, href("job", { name: job.name })), "number"],
    ["Left", (job) => duration(job.seconds_left), "number"],
  ];
  return table(jobs, columns, "There are no jobs.");
}

function gangTable(gangs) {
  return table(gangs, [
    ["Gang", (gang) => [taskLink(gang.key), " ", badge(gang.state)]],
    ["Ranks", (gang) => count(gang.size), "number"],
    ["Workers", (gang) => joined([...new Set(gang.workers)].map(workerLink))],
    ["Why", (gang) => gang.why, "prose"],
  ]);
}

function runningTable(tasks) {
  const columns = [
    ["Task", (task) => [swatch(task.function), taskLink(task.key)]],
    ["Worker", (task) => workerLink(task.worker)],
    ["Running for", (task) => duration(task.seconds), "number"],
  ];
  return table(tasks, columns, "No task has been running for as long as 20 ms.");
}

function transferTable(transfers) {
  const columns = [
    ["At", (transfer) => clock(transfer.at)],
    ["Result", (transfer) => taskLink(transfer.key)],
    ["From", (transfer) => workerLink(transfer.from)],
    ["To", (transfer) => workerLink(transfer.to)],
    ["Size", (transfer) => bytes(transfer.size_bytes), "number"],
  ];
  return table(transfers, columns, "No result has moved between workers.");
}

/** Errors by cause, each with so many examples. */
function causeList(causes, examples) {
  const example = ({ key, arguments: given }) =>
    h("li", {}, h("a", { href: href("task", { key }), title: key }, h("code", {}, given || key)));
  const entry = (cause) =>
    h("div.cause", {},
      h("p", {}, h("span.badge.failed", {}, `${count(cause.count)} ×`), " ", h("b", {}, cause.message),
        h("span.dim", {}, " in ", cause.function, cause.job != null && [", job ", jobLink(cause.job)],
          `, last at ${clock(cause.last)}`, cause.erred < cause.count && `; ${count(cause.erred)} still failed`)),
      h("ul", {}, cause.examples.slice(0, examples).map(example)),
      cause.traceback ? h("details", {}, h("summary", {}, "Traceback"), code(cause.traceback)) : null);
  return causes.length ? causes.map(entry) : note("No task has failed.");
}
