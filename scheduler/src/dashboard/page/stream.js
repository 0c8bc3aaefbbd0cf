// The task stream: a lane for each slot, and a bar for each attempt, running ones too.
"use strict";

const AXIS_PX = 22;
const WINDOWS = [["Fit", null], ["10 s", 10], ["1 min", 60], ["10 min", 600], ["1 h", 3600]];
const TICKS_S = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600];

/** A press that moves further than this chooses a stretch of time. */
const DRAG_PX = 5;

function streamCard(stream, view, parameters) {
  const show = (times) => (location.hash = href(view, { name: parameters.name, ...times }));
  const choice = ([label, seconds]) => {
    const pressed = String(parameters.since == null && Number(parameters.seconds ?? 0) === (seconds ?? 0));
    return h("button", { type: "button", "aria-pressed": pressed, click: () => show({ seconds }) }, label);
  };
  const names = [...new Set(stream.bars.map((bar) => bar.function))];
  const key = (state) =>
    stream.bars.some((bar) => bar.state === state) && h("span", {}, h(`span.swatch.${state}`, {}), state);
  const legend = h("div.row.dim", {},
    names.slice(0, 12).map((name) => h("span", {}, swatch(name), name)),
    key("failed"), key("stopped"), key("running"),
    stream.more_workers > 0 && h("span", {}, `${plural(stream.more_workers, "more worker")} not drawn.`),
    h("span.aside.minor", {}, "Drag to zoom in."));
  const body = stream.bars.length ? [streamCanvas(stream, show), legend] : note("No task has run in this time.");
  return card(["Task stream", h("div.choices", {}, WINDOWS.slice(0, recorded ? 1 : undefined).map(choice))], "", body);
}

function describeBar(bar) {
  const where = `on ${bar.worker}, from ${clock(bar.start)}`;
  if (bar.key != null) return `${bar.key}\n${bar.state}, ${duration(bar.end - bar.start)} ${where}`;
  const failed = bar.failed ? `, ${count(bar.failed)} failed` : "";
  return `${plural(bar.count, "task")}, mostly ${bar.function}${failed}\n${duration(bar.busy_seconds)} of work ${where}`;
}

function streamCanvas(stream, show) {
  const open = (bar) => {
    if (bar) location.hash = bar.key != null ? href("task", { key: bar.key }) : href("tasks", { function: bar.function });
  };
  const under = ({ target, offsetX: x, offsetY: y }) =>
    target.boxes?.findLast((box) => x >= box.x - 1 && x <= box.x + box.width + 1 && y >= box.y && y <= box.y + box.height)?.bar;
  const zoom = (one, other) => show({ since: Math.min(one, other).toFixed(6), until: Math.max(one, other).toFixed(6) });
  const mousedown = ({ target: canvas, offsetX: x }) => (canvas.press = { x, at: canvas.timeAt(x) });
  const mousemove = (event) => {
    const [canvas, bar] = [event.target, under(event)];
    if (canvas.press && (canvas.press.to != null || Math.abs(event.offsetX - canvas.press.x) > DRAG_PX)) {
      canvas.press = event.buttons ? { ...canvas.press, to: event.offsetX } : null;
      paintStream(canvas, stream);
    }
    canvas.style.cursor = bar ? "pointer" : "";
    showTip(bar && describeBar(bar), event.clientX, event.clientY);
  };
  const click = (event) => {
    const { press, timeAt } = event.target;
    event.target.press = null;
    if (press?.to == null) open(under(event));
    else zoom(press.at, timeAt(press.to));
  };
  // The arrow keys go through the bars in order of their start.
  const keydown = (event) => {
    const canvas = event.target;
    const boxes = canvas.boxes.toSorted((one, other) => one.bar.start - other.bar.start);
    const at = boxes.findIndex((box) => isSameBar(box.bar, canvas.chosen));
    if (event.key === "Enter") return open(boxes[at]?.bar);
    if (event.key === "+" && at >= 0) {
      const reach = (stream.until - stream.since) / 8;
      return zoom(boxes[at].bar.start - reach, boxes[at].bar.start + reach);
    }
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step) return;
    const box = boxes.at((at < 0 ? Math.min(step, 0) : at + step) % boxes.length);
    const { left, top } = canvas.getBoundingClientRect();
    canvas.chosen = box.bar;
    showTip(describeBar(box.bar), left + box.x, top + box.y + box.height);
    paintStream(canvas, stream);
  };
  const hide = () => showTip(null);
  return h("canvas", {
    tabindex: 0,
    role: "img",
    "aria-label": "Attempts by worker and time. The left and right arrows choose one, Enter opens it, and plus zooms in on it.",
    paint: (canvas) => paintStream(canvas, stream),
    click, mousedown, mousemove, keydown, mouseout: hide, focusout: hide,
  });
}

const isSameBar = (bar, other) => other != null && bar.worker === other.worker && bar.lane === other.lane &&
  (bar.key != null ? bar.key === other.key && Math.abs(bar.start - other.start) < 0.05 : bar.start === other.start);

function paintStream(canvas, stream) {
  const lanes = stream.workers.reduce((sum, worker) => sum + worker.lanes, 0);
  const lanePx = Math.max(3, Math.min(26, Math.floor(380 / lanes)));
  const [width, height] = [canvas.clientWidth, lanes * lanePx + AXIS_PX];
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const theme = Object.fromEntries(["ink", "dim", "line", "bad", "card"].map((name) => [name, style.getPropertyValue(`--${name}`)]));
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";

  const left = Math.min(width / 4, Math.max(0, ...stream.workers.map(({ name }) => pen.measureText(workerLabel(name)).width))) + 10;
  const span = Math.max(stream.until - stream.since, 0.001);
  const xOf = (at) => left + ((width - left) * Math.max(0, Math.min(at - stream.since, span))) / span;
  canvas.timeAt = (x) => stream.since + (span * (x - left)) / (width - left);
  const tops = paintWorkers(pen, theme, stream.workers, lanePx, left, width);
  paintAxis(pen, theme, stream, xOf, span / (width - left), height - AXIS_PX);

  const gap = lanePx > 6 ? 2 : 0;
  canvas.boxes = stream.bars.map((bar) => {
    const [x, y] = [xOf(bar.start), tops.get(bar.worker) + bar.lane * lanePx + gap];
    return { bar, x, y, width: Math.max(1, xOf(bar.end) - x - 0.5), height: lanePx - 1.5 * gap };
  });
  for (const box of canvas.boxes) paintBar(pen, theme, box, isSameBar(box.bar, canvas.chosen));
  if (canvas.press?.to != null) {
    Object.assign(pen, { fillStyle: theme.ink, globalAlpha: 0.2 });
    pen.fillRect(xOf(canvas.press.at), 0, canvas.press.to - xOf(canvas.press.at), height);
  }
}

/** A local cluster's workers are only numbered. */
const workerLabel = (name) => (/^\d+$/.test(name) ? `worker ${name}` : name);

/** Gives the top of each worker's lanes. */
function paintWorkers(pen, theme, workers, lanePx, left, width) {
  const tops = new Map();
  let [top, labelledTo] = [0, -Infinity];
  for (const { name, lanes } of workers) {
    tops.set(name, top);
    const middle = top + (lanes * lanePx) / 2;
    top += lanes * lanePx;
    pen.fillStyle = theme.line;
    pen.fillRect(0, top, width, 1);
    if (middle - labelledTo < 12) continue;
    labelledTo = middle;
    // Addresses differ at their ends.
    let label = workerLabel(name);
    while (label.length > 2 && pen.measureText(label).width > left - 9) label = `…${label.slice(2)}`;
    pen.fillStyle = theme.ink;
    pen.fillText(label, 0, middle);
  }
  return tops;
}

function paintAxis(pen, theme, { since, until }, xOf, perPx, bottom) {
  const step = TICKS_S.find((seconds) => seconds / perPx >= 100) ?? 3600 * Math.ceil(perPx / 36);
  for (let tick = Math.ceil(since / step); tick * step <= until; tick++) {
    const [ms, x] = [Math.round(tick * step * 1000), Math.round(xOf(tick * step))];
    pen.fillStyle = theme.line;
    pen.fillRect(x, 0, 1, bottom + 5);
    pen.fillStyle = theme.dim;
    const fraction = step < 1 ? `.${String(ms % 1000).padStart(3, "0")}` : "";
    const label = clock(Math.floor(ms / 1000)) + fraction;
    if (x + 3 + pen.measureText(label).width <= xOf(until)) pen.fillText(label, x + 3, bottom + 13);
  }
}

function paintBar(pen, theme, { bar, x, y, width, height }, isChosen) {
  pen.fillStyle = bar.state === "failed" ? theme.bad : bar.state === "stopped" ? theme.dim : colour(bar.function);
  pen.fillRect(x, y, width, height);
  if (bar.state === "running") {
    pen.save();
    pen.beginPath();
    pen.rect(x, y, width, height);
    pen.clip();
    pen.beginPath();
    for (let at = x - height; at < x + width; at += 9) {
      pen.moveTo(at, y + height);
      pen.lineTo(at + height, y);
    }
    Object.assign(pen, { strokeStyle: "#fff", globalAlpha: 0.45, lineWidth: 3 });
    pen.stroke();
    pen.globalAlpha = 1;
    // Some stripes must stay in sight.
    const age = duration(bar.end - bar.start);
    const label = [`${age}  ${bar.key}`, age].find((text) => pen.measureText(text).width + 50 < width);
    if (height > 12 && label) {
      pen.fillRect(x, y, pen.measureText(label).width + 10, height);
      pen.fillStyle = "#10151a";
      pen.fillText(label, x + 5, y + height / 2);
    }
    pen.restore();
  }
  if (isChosen) {
    Object.assign(pen, { strokeStyle: theme.ink, lineWidth: 2 });
    pen.strokeRect(x, y, width, height);
  }
}
