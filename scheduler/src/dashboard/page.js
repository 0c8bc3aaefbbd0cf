// Fills the tables once a second. Names come from users, so they are only ever added as text.
const token = new URLSearchParams(location.search).get("token");

async function get(path) {
  const headers = { Authorization: `Bearer ${token}` };
  const response = await fetch(`api/v1/${path}`, { headers, signal: AbortSignal.timeout(5000) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

function size(bytes) {
  if (bytes === null) return "none";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function fill(id, rows) {
  const body = document.getElementById(id);
  body.replaceChildren();
  for (const cells of rows.length ? rows : [["None yet"]]) {
    const row = body.insertRow();
    for (const cell of cells) row.insertCell().append(typeof cell === "number" ? cell.toLocaleString() : cell);
  }
}

function bar(group) {
  const value = group.finished + group.erred;
  const max = value + group.waiting + group.queued + group.processing;
  return Object.assign(document.createElement("progress"), { max: max || 1, value: max ? value : 1 });
}

async function refresh() {
  const lost = document.getElementById("lost");
  try {
    const [{ workers }, { functions }] = await Promise.all([get("workers"), get("progress")]);
    fill("workers", workers.map((w) => [
      w.name, w.address, w.status, w.nthreads, `${Math.round(w.cpu_percent)}%`,
      size(w.stored_bytes + w.executor_bytes), size(w.memory_limit_bytes), size(w.spilled_bytes),
      w.processing, w.finished,
    ]));
    fill("progress", functions.map((f) => [f.function, bar(f), f.waiting, f.queued, f.processing, f.finished, f.erred]));
    lost.hidden = true;
  } catch {
    lost.hidden = false;
  }
  setTimeout(refresh, 1000);
}

refresh();
