// Where the page's data comes from: the scheduler, or the answers that a report has recorded.
"use strict";

/** Longer than the scheduler waits for a silent worker, so that such a worker is not taken for a lost scheduler. */
const PATIENCE_MS = 8000;
const token = new URLSearchParams(location.search).get("token");
const recorded = JSON.parse(document.getElementById("recorded")?.textContent ?? "null");

/** An answer that is an error. Anything else that `ask` throws means that there was no answer. */
class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function withQuery(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  const query = given.map(([name, value]) => `${name}=${encodeURIComponent(value)}`).join("&");
  return query ? `${path}?${query}` : path;
}

async function ask(path, parameters = {}, method = "GET") {
  if (recorded) return replay(path, parameters);
  // The address is relative, so that it holds behind a proxy's prefix.
  const response = await fetch(`api/v1/${withQuery(path, parameters)}`, {
    method,
    headers: { Authorization: `Bearer ${token}` },
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  const answer = await response.json();
  if (!response.ok) throw new Refusal(answer.error, response.status);
  return answer;
}

function replay(path, { key, name, state, search, job, worker, since, until, function: called }) {
  const asked = withQuery(path, { key, name });
  if (!Object.hasOwn(recorded, asked)) throw new Refusal("This is not in the report.", 404);
  if (path === "overview" && since != null) {
    const bars = recorded.overview.stream.bars.filter((bar) => bar.end >= since && bar.start <= until);
    return { ...recorded.overview, stream: { ...recorded.overview.stream, bars, since: Number(since), until: Number(until) } };
  }
  if (path !== "tasks") return recorded[asked];
  const fits = (wanted, value) => !wanted || wanted === value;
  const tasks = recorded.tasks.tasks.filter(
    (task) =>
      fits(state, task.state) && fits(job, task.job) && fits(called, task.function) &&
      (!worker || task.workers.includes(worker)) && task.key.includes(search ?? ""),
  );
  return { tasks, total: tasks.length, offset: 0, more: false };
}

/** For a part of a page: the answer, or `{ error }` if it was refused or is slow to come. */
const askPart = (path, parameters) => ask(path, parameters).catch((error) => ({ error: error.message }));
