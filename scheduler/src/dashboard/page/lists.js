// The pages that list all of one kind of thing, a hundred at a time.
"use strict";

const PAGE_ROWS = 100;
const TASK_STATES = ["waiting", "queued", "processing", "memory", "erred", "released"];

function pager({ offset, more, total }, shown, view, parameters) {
  const to = (label, start) => link(view, { ...parameters, offset: start || null }, label);
  const range = shown > 0 && `${count(offset + 1)} to ${count(offset + shown)}${total == null ? "" : ` of ${count(total)}`}`;
  return h("div.row.dim", {}, range, offset > 0 && to("Previous", Math.max(0, offset - PAGE_ROWS)), more && !recorded && to("Next", offset + PAGE_ROWS));
}

function listView(list, title, show, path = list) {
  views[list] = {
    load: ({ offset }) => ask(path, { offset, limit: PAGE_ROWS }),
    draw: (page, parameters) => [card(title, "", show(page[list]), pager(page, page[list].length, list, parameters))],
  };
}

listView("errors", "Errors by cause", (causes) => causeList(causes, 5));
listView("jobs", "Jobs", (jobs) => progressTable([], jobs));
listView("workers", "Workers", workerTable);
listView("functions", "Progress by function", (functions) => progressTable(functions, []), "progress");
listView("gangs", "Gangs", gangTable);
listView("transfers", "Transfers", transferTable);

views.tasks = {
  // A search may walk every task, so it is made once.
  still: true,
  async load(parameters) {
    const page = await ask("tasks", { ...parameters, limit: PAGE_ROWS });
    // A task that has been let go is in no list, and is still found by its whole key.
    const gone = parameters.search && !page.tasks.length ? await askPart("task", { key: parameters.search }) : null;
    return gone?.state === "forgotten" ? { ...page, tasks: [gone] } : page;
  },
  draw(page, parameters) {
    const filtered = (change) => href("tasks", { ...parameters, offset: null, ...change });
    const option = (state) => h("option", { value: state, selected: state === parameters.state }, state);
    const states = h("select", { "aria-label": "State", change: (event) => (location.hash = filtered({ state: event.target.value })) },
      h("option", { value: "" }, "Any state"), TASK_STATES.map(option));
    const filters = ["search", "function", "job", "worker"].filter((name) => parameters[name] != null).map((name) =>
      h("a.badge", { href: filtered({ [name]: null }), title: "Remove this filter" }, `${name}: ${parameters[name]} ×`));
    const columns = [
      ["Task", (task) => [swatch(task.function), taskLink(task.key)]],
      ["State", (task) => badge(task.state)],
      ["Workers", (task) => joined(task.workers.map(workerLink))],
      ["Size", (task) => bytes(task.size_bytes), "number"],
      ["Error", (task) => task.error, "prose"],
    ];
    return [card(["Tasks", ...filters, states, !recorded && refreshButton()], "",
      table(page.tasks, columns, "No task fits."), pager(page, page.tasks.length, "tasks", parameters))];
  },
};
