// The live page: how the cluster stands, what looks wrong, and what runs.
"use strict";

/** One large figure, over the last two minutes of `field` if `samples` are given, against its `capacity` if it has one. */
function figure(title, value, detail, samples, field, capacity) {
  const values = samples?.map((sample) => sample[field]) ?? [];
  const most = Math.max(capacity ?? 0, ...values);
  const points = values.map((amount, index) => `${index},${(1 - amount / most).toFixed(2)}`);
  const history = most > 0 && values.length > 1 &&
    h("svg", { viewBox: `0 0 ${values.length - 1} 1`, preserveAspectRatio: "none", "aria-hidden": true },
      h("polygon", { points: `0,1 ${points.join(" ")} ${values.length - 1},1` }));
  return h("section", { "aria-label": title }, h("span.dim", {}, title), h("b", {}, value), h("span.dim", {}, detail), history);
}

/** The figures that a cluster and a worker both have. */
function usageFigures(usage, samples) {
  const limit = usage.memory_limit_bytes ? `of ${bytes(usage.memory_limit_bytes)}` : "no limit";
  const room = usage.spill_capacity_bytes ? `of ${bytes(usage.spill_capacity_bytes)}` : "on disk";
  return [
    figure("CPU", `${count(usage.cpu_percent)}%`, `of ${count(100 * usage.nthreads)}%`, samples, "cpu_percent", 100 * usage.nthreads),
    figure("Memory", bytes(usage.memory_bytes), limit, samples, "memory_bytes", usage.memory_limit_bytes),
    figure("Spilled", bytes(usage.spilled_bytes), room, samples, "spilled_bytes", usage.spill_capacity_bytes),
  ];
}

function findingList(findings) {
  const target = ({ key, worker }) =>
    key != null ? link("task", { key }, "Open the task") : worker != null && link("worker", { name: worker }, "Open the worker");
  return h("ul", {}, findings.map((finding) => h("li", {}, foldHash(finding.text), " ", h("span.dim", {}, finding.hint), " ", target(finding))));
}

views[""] = {
  load: ({ seconds, since, until }) => ask("overview", { seconds, since, until }),
  draw({ cluster, tasks, totals, samples, stream, ...lists }, parameters) {
    const most = { workers: 16, functions: 10, jobs: 5, gangs: 5, errors: 4, running: 5, transfers: 5 };
    for (const [list, length] of Object.entries(most)) lists[list] = lists[list].slice(0, length);
    const rest = (list) => totals[list] > lists[list].length && link(list, {}, `All ${count(totals[list])} ${list}`);
    const titled = (title, ...shown) => [title, ...shown.map(rest)];
    const left = tasks.waiting + tasks.queued + tasks.processing;
    const failed = h(lists.errors.some((cause) => cause.erred) ? "span.bad" : "span", {}, count(tasks.failed));
    const work = h("div.half.column", { "data-name": "work" },
      card(titled("Progress", "jobs", "functions"), "", progressTable(lists.functions, lists.jobs)),
      card(["Errors", totals.errors > 0 && link("errors", {}, `All ${plural(totals.errors, "cause")}`)], "", causeList(lists.errors, 1)));
    const machines = h("div.half.column", { "data-name": "machines" },
      card(titled("Workers", "workers"), "", workerTable(lists.workers)),
      card("Running longest", "", runningTable(lists.running)),
      card(titled("Transfers", "transfers"), "", transferTable(lists.transfers)));
    return [
      h("div.figures", { "data-name": "figures" },
        figure("Running", outOf(cluster.running, cluster.nthreads), `on ${plural(cluster.workers, "worker")}`),
        figure("Finished", count(tasks.finished), `${count(cluster.tasks_per_second)} a second`, samples, "tasks_per_second"),
        figure("Left", count(left), `${count(tasks.waiting)} wait for inputs`),
        figure("Failed", failed, totals.errors ? link("errors", {}, `of ${plural(totals.errors, "cause")}`) : "tasks"),
        usageFigures(cluster, samples),
        figure("Moving", `${bytes(cluster.transfer_bytes_per_second)}/s`, "between workers", samples, "transfer_bytes_per_second")),
      totals.findings > 0 && card("Findings", ".findings", findingList(lists.findings)),
      streamCard(stream, "", parameters),
      totals.gangs > 0 && card(titled("Gangs", "gangs"), "", gangTable(lists.gangs)),
      work,
      machines,
      recorded?.code != null && card("Code", "", h("details", {}, h("summary", {}, "What made this report"), h("pre.scroll", { tabindex: 0 }, recorded.code))),
      h("p.dim", { "data-name": "about" }, `Whimbrel ${cluster.version} at ${cluster.address}, started at ${clock(cluster.started)}.`),
    ];
  },
};
