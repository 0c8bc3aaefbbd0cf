// The page of one task, one worker or one job.
"use strict";

function stackText({ frames }) {
  return frames.map((frame) => `${frame.file}:${frame.line} in ${frame.function}`).join("\n");
}

function logList({ attempts, error }, started) {
  if (error) return note(error);
  // Attempts that wrote nothing are not listed, and would throw out the numbers.
  const title = (index) => (attempts.length === started ? `Attempt ${index + 1}` : "An attempt");
  const written = (attempt, index) => (attempt.stdout || attempt.stderr) && [
    h("h3", {}, `${title(index)}, on worker ${attempt.worker}`),
    attempt.stdout ? code(attempt.stdout) : null,
    attempt.stderr ? [note("Standard error"), code(attempt.stderr)] : null,
  ];
  const parts = attempts.map(written).filter(Boolean);
  return parts.length ? parts : note("It has written nothing.");
}

function failureCard({ key, failure }) {
  return card("Failure", "",
    h("p.bad", {}, h("b", {}, failure.message)),
    failure.origin != null && failure.origin !== key && h("p", {}, "It began in ", taskLink(failure.origin), "."),
    failure.arguments ? [h("h3", {}, "Arguments"), code(failure.arguments)] : null,
    failure.traceback ? [h("h3", {}, "Traceback"), code(failure.traceback)] : null);
}

function neighbourCard(title, tasks, total) {
  const columns = [
    ["Task", (task) => taskLink(task.key)],
    ["State", (task) => badge(task.state)],
    ["Size", (task) => bytes(task.size_bytes), "number"],
  ];
  const rest = total > tasks.length && note(`And ${count(total - tasks.length)} more.`);
  return card(title, ".half", table(tasks, columns), rest);
}

views.task = {
  async load({ key }) {
    const task = await ask("task", { key });
    const isRunning = task.state === "processing" && task.running_seconds != null;
    const [logs, stack] = await Promise.all([askPart("logs", { key }), isRunning && askPart("stack", { key })]);
    return { ...task, logs, stack };
  },
  draw(task) {
    const { key, stack } = task;
    const actions = [task.can_retry && action("Retry", "task/retry", { key }), task.can_cancel && action("Cancel", "task/cancel", { key })];
    // A gang's own task only lists the results of its ranks, which are its inputs.
    if (task.inputs[0] === `${key}-rank-0`) {
      return [
        heading(`Gang ${key}`, actions),
        card("Why", "", h("p", {}, task.why)),
        task.failure != null && failureCard(task),
        neighbourCard("Ranks", task.input_tasks, task.input_count),
        neighbourCard("Consumers", task.consumer_tasks, task.consumer_count),
      ];
    }
    const attempts = [
      ["Worker", (attempt) => workerLink(attempt.worker)],
      ["Started", (attempt) => clock(attempt.start)],
      ["Took", (attempt) => duration(attempt.end == null ? task.running_seconds : attempt.end - attempt.start), "number"],
      ["Outcome", (attempt) => [badge(attempt.state), " ", attempt.error], "prose"],
    ];
    const history = [
      ["At", (entry) => clock(entry.at)],
      ["Event", (entry) => entry.event],
      ["Worker", (entry) => workerLink(entry.worker)],
      ["Detail", (entry) => entry.detail, "prose"],
    ];
    return [
      heading(key, badge(task.state), actions),
      card("Why", "", h("p", {}, task.why),
        h("p.dim", {}, "A task of ", functionLink(task.function), task.job != null && [", in the job ", jobLink(task.job)], "."),
        task.arguments != null && task.failure == null && [h("h3", {}, "Arguments"), code(task.arguments)]),
      task.failure != null && failureCard(task),
      stack && card("Stack", "", stack.error ? note(stack.error) : [note("The innermost call is last."), code(stackText(stack))]),
      card("Logs", "", logList(task.logs, task.attempts.length)),
      card("Attempts", ".half", table(task.attempts, attempts, "It has not started.")),
      card("History", ".half", table(task.history, history)),
      neighbourCard("Inputs", task.input_tasks, task.input_count),
      neighbourCard("Consumers", task.consumer_tasks, task.consumer_count),
    ];
  },
};

views.worker = {
  async load({ name, seconds, since, until }) {
    const worker = await ask("worker", { name });
    if (recorded) return worker;
    const part = { worker: worker.name, seconds, since, until };
    const [stream, log] = await Promise.all([ask("stream", part), askPart("worker/log", { name })]);
    return { ...worker, stream, log };
  },
  draw(worker, parameters) {
    const pairs = (object) => Object.entries(object).map(([name, value]) => `${name} ${value}`).join(", ");
    const facts = [
      ["Address", worker.address],
      ["Host", `${worker.host}, process ${worker.pid}`],
      ["Last heard", `${duration(worker.silent_seconds)} ago`],
      ["Leaves in", duration(worker.seconds_left)],
      ["Resources", pairs(worker.resources)],
      ["Results", `${count(worker.results)}, with ${bytes(worker.stored_bytes)} in memory`],
      ["Executor memory", bytes(worker.executor_bytes)],
      ["Received", bytes(worker.received_bytes)],
      ["Spills to", worker.local_directory],
      ["Versions", pairs(worker.versions)],
    ];
    const only = { worker: worker.name };
    return [
      heading(`Worker ${worker.name}`, badge(worker.status), link("tasks", only, "Its tasks"), !recorded && link("profile", only, "Its profile")),
      h("div.figures", { "data-name": "figures" },
        figure("Running", outOf(worker.running, worker.nthreads), `${count(worker.processing)} given to it`),
        figure("Finished", count(worker.finished), "tasks", worker.samples, "tasks_per_second"),
        usageFigures(worker, worker.samples)),
      worker.stream && streamCard(worker.stream, "worker", parameters),
      card("Running longest", ".half", runningTable(worker.running_tasks)),
      card("About", ".half", table(facts.filter(([, value]) => value), [["Fact", ([name]) => name], ["Value", ([, value]) => value, "prose"]])),
      worker.log?.lines?.length > 0 &&
        card("Log", "", code(worker.log.lines.map((line) => `${clock(line.at)} ${line.level} ${line.message}`).join("\n"))),
    ];
  },
};

views.job = {
  load: ({ name }) => ask("job", { name }),
  draw(job) {
    const { name } = job;
    return [
      heading(`Job ${name}`,
        job.failed + job.cancelled > 0 && action("Retry", "job/retry", { name }), job.pending > 0 && action("Cancel", "job/cancel", { name }),
        link("tasks", { job: name }, "Its tasks")),
      card("Progress", "", progressTable([], [job])),
      card("Errors", "", causeList(job.errors, 5)),
    ];
  },
};
