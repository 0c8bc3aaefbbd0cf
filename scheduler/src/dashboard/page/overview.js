// The live page: how the cluster stands, what looks wrong, and what runs.
"use strict";

/** One large figure, over the last two minutes of `field` if `samples` are given. */
function figure(title, value, detail, samples, field) {
  const values = samples?.map((sample) => sample[field]) ?? [];
  const most = Math.max(0, ...values);
  const points = values.map((amount, index) => `${index},${(1 - amount / most).toFixed(2)}`);
  const history = most > 0 && values.length > 1 &&
    h("svg", { viewBox: `0 0 ${values.length - 1} 1`, preserveAspectRatio: "none", "aria-hidden": true },
      h("polygon", { points: `0,1 ${points.join(" ")} ${values.length - 1},1` }));
  return h("section", { "aria-label": title }, h("span.dim", {}, title), h("b", {}, value), h("span.dim", {}, detail), history);
}

/** The figures that a cluster and a worker both have. */
function usageFigures(usage, samples) {
  const limit = usage.memory_limit_bytes ? `of ${bytes(usage.memory_limit_bytes)}` : "no limit";
  return [
    figure("CPU", `${count(usage.cpu_percent)}%`, `of ${count(100 * usage.nthreads)}%`, samples, "cpu_percent"),
    figure("Memory", bytes(usage.memory_bytes), limit, samples, "memory_bytes"),
    figure("Spilled", bytes(usage.spilled_bytes), "on disk", samples, "spilled_bytes"),
  ];
}

function findingList(findings) {
  const target = ({ key, worker }) =>
    key != null ? link("task", { key }, "Open the task") : worker != null && link("worker", { name: worker }, "Open the worker");
  return h("ul", {}, findings.map((finding) => h("li", {}, finding.text, " ", h("span.dim", {}, finding.hint), " ", target(finding))));
}

views[""] = {
  load: ({ seconds }) => ask("overview", { seconds }),
  draw({ cluster, tasks, totals, samples, stream, ...lists }, parameters) {
    const titled = (title, list, view = list) =>
      [title, totals[list] > lists[list].length && link(view, {}, `All ${count(totals[list])}`)];
    const left = tasks.waiting + tasks.queued + tasks.processing;
    const errors = lists.errors.slice(0, 4);
    const cards = [
      card(titled("Progress", "functions"), ".half", functionTable(lists.functions), totals.jobs > 0 && jobTable(lists.jobs)),
      card(titled("Workers", "workers"), ".half", workerTable(lists.workers)),
      card(["Errors", totals.errors > 0 && link("errors", {}, `All ${plural(totals.errors, "cause")}`)], ".half", causeList(errors, 1)),
      card("Running longest", ".half", runningTable(lists.running.slice(0, 10))),
    ];
    return [
      h("div.figures", { "data-name": "figures" },
        figure("Running", outOf(cluster.running, cluster.nthreads), `on ${plural(cluster.workers, "worker")}`),
        figure("Finished", count(tasks.finished), `${count(cluster.tasks_per_second)} a second`, samples, "tasks_per_second"),
        figure("Left", count(left), tasks.erred ? h("a.bad", { href: href("errors") }, `${count(tasks.erred)} failed`) : "none failed"),
        usageFigures(cluster, samples),
        figure("Moving", `${bytes(cluster.transfer_bytes_per_second)}/s`, "between workers", samples, "transfer_bytes_per_second")),
      totals.findings > 0 && card("Findings", ".findings", findingList(lists.findings)),
      streamCard(stream, "", parameters),
      cards,
      totals.gangs > 0 && card(titled("Gangs", "gangs"), "", gangTable(lists.gangs)),
      card(titled("Transfers", "transfers"), "", transferTable(lists.transfers)),
      recorded?.code != null && card("Code", "", h("details", {}, h("summary", {}, "What made this report"), code(recorded.code))),
      h("p.dim", { "data-name": "about" }, `Whimbrel ${cluster.version} at ${cluster.address}, started at ${clock(cluster.started)}.`),
    ];
  },
};
