// Shows the view that the address names, keeps it fresh, and says when the scheduler does not answer.
"use strict";

const REFRESH_MS = 1000;
const main = document.querySelector("main");
const search = document.getElementById("search");

/** Counts the refreshes, so that a slow answer cannot replace a later one. */
let turn = 0;
let timer;
let heardAt = null;

function route() {
  const [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { name: Object.hasOwn(views, name) ? name : "", parameters: Object.fromEntries(new URLSearchParams(query)) };
}

function say(banner, text) {
  const element = document.getElementById(banner);
  element.hidden = text == null;
  if (element.textContent !== (text ?? "")) element.textContent = text ?? "";
}

const paint = () => main.querySelectorAll("canvas").forEach((canvas) => canvas.handlers.paint(canvas));
const refreshButton = () => h("button", { type: "button", click: () => refresh() }, "Refresh");

/** With `onlyListen`, it checks the connection and leaves the view as it is. */
async function refresh(onlyListen = false) {
  clearTimeout(timer);
  const [own, { name, parameters }] = [++turn, route()];
  const view = views[name];
  const outcome = await (onlyListen ? ask("findings", { limit: 1 }) : view.load(parameters)).then(
    (answer) => ({ answer }),
    (error) => ({ error }),
  );
  if (own !== turn) return;
  const { answer, error } = outcome;
  const isLost = error != null && !(error instanceof Refusal && error.status !== 401);
  if (!recorded && !document.hidden) timer = setTimeout(refresh, REFRESH_MS, Boolean(view.still) && !isLost);

  document.body.classList.toggle("lost", isLost);
  if (isLost) {
    const cause = error.status === 401 ? "The scheduler no longer takes this link's token." : "The connection to the scheduler is lost.";
    return say("lost", `${cause} ${heardAt ? `These figures are from ${clock(heardAt)}. ` : ""}Trying again…`);
  }
  heardAt = Date.now() / 1000;
  say("lost", null);
  if (onlyListen) return;
  update(main, present(error ? [card("Nothing to show", "", note(error.message))] : view.draw(answer, parameters)));
  paint();
}

async function act(label, path, parameters) {
  const text = await ask(path, parameters, "POST").then(
    ({ tasks }) => `${label}: ${plural(tasks, "task")} changed.`,
    (error) => `${label} failed: ${error.message}`,
  );
  say("notice", text);
  refresh();
}

function navigate(event) {
  const { name, parameters } = route();
  for (const entry of document.querySelectorAll("nav a")) {
    if (entry.hash === `#/${name}`) entry.setAttribute("aria-current", "page");
    else entry.removeAttribute("aria-current");
  }
  document.title = [parameters.key ?? parameters.name ?? name, "Whimbrel"].filter(Boolean).join(" · ");
  say("notice", recorded ? `A report, recorded at ${new Date(recorded.overview.now * 1000).toLocaleString()}.` : null);
  showTip(null);
  // What is left of another page must not be taken for this one, or offer its actions.
  const page = JSON.stringify([name, parameters.key, parameters.name]);
  if (main.dataset.page !== page) {
    main.dataset.page = page;
    main.replaceChildren();
    if (event) main.focus({ preventScroll: true });
  }
  refresh();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  document.getElementById("theme").textContent = theme === "dark" ? "Light" : "Dark";
  paint();
}

/** A notebook's frame has no storage, nor has a browser that blocks cookies. There a choice lasts for the visit. */
const choices = (() => {
  try {
    return localStorage ?? {};
  } catch {
    return {};
  }
})();
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () => setTheme(choices["whimbrel-theme"] ?? (prefersDark.matches ? "dark" : "light"));
prefersDark.addEventListener("change", followTheme);
document.getElementById("theme").addEventListener("click", () => {
  choices["whimbrel-theme"] = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  followTheme();
});

// In a notebook's frame, a link is taken to be relative to the notebook, and no form is submitted.
document.addEventListener("click", (event) => {
  const target = event.target.closest("a")?.getAttribute("href");
  if (target == null || location.protocol !== "about:") return;
  event.preventDefault();
  location.hash = target;
});
search.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  event.preventDefault();
  const target = href("tasks", { search: search.elements.search.value.trim() });
  if (location.hash === target) refresh();
  else location.hash = target;
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    search.elements.search.select();
  }
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("hashchange", navigate);
addEventListener("resize", paint);

followTheme();
navigate();
