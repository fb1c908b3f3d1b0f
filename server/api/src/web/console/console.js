// Routes, calls, refreshing and the token. A view is an async function from a route and `call` to its content.
// A slow view may first hand a part of that to its third argument.

import { failure, h, heading, href, localTime, morph, notice, varied } from "./dom.js";
import { overview } from "./overview.js";
import { pipeList, pipePage } from "./pipes.js";
import { PRUNED, runList, runPage } from "./runs.js";
import { forgetHealth, tableList, tablePage } from "./tables.js";

const VIEWS = new Map([
  ["overview", { title: "Overview", list: overview, page: overview, refreshSeconds: 5 }],
  ["runs", { title: "Runs", list: runList, page: runPage, refreshSeconds: 5 }],
  ["pipes", { title: "Pipes", list: pipeList, page: pipePage, refreshSeconds: 5 }],
  // These read storage, and the others only the ledger.
  ["tables", { title: "Tables", list: tableList, page: tablePage, refreshSeconds: 30, readsStorage: true }],
]);
const TOKEN_KEY = "lakerun.token";
const TIMEOUT_SECONDS = 60;
/** With the pause between two looks, this marks the page of a hung server within ten seconds. */
const PATIENCE_SECONDS = 4;
const PROBE_SECONDS = 5;

const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);
const [live, signOut, stale, updated] = ["live", "sign-out", "stale", "updated"].map(byId);

let token = stored((storage) => storage.getItem(TOKEN_KEY));
/** What is on the screen: its `address`, its `subject` (the address without a query), and whether it `hasData`. */
let shown = {};
let loading;
let timer;

/** A browser may forbid storage, and the token then lasts as long as the page. */
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function setToken(value) {
  token = value;
  forgetHealth();
  stored((storage) => (value ? storage.setItem(TOKEN_KEY, value) : storage.removeItem(TOKEN_KEY)));
}

/** Fails with the server's `status`, `reason` and `message`. With no answer, the status is 503. */
async function call(action, body, signal) {
  const headers = { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) };
  let response, reply;
  try {
    response = await fetch(`api/${action}`, { method: "POST", headers, body: JSON.stringify(body), signal });
    reply = await response.json();
  } catch {
    const message = response ? `The answer (HTTP ${response.status}) is unreadable.` : "The server does not answer.";
    throw Object.assign(new Error(message), { status: response?.status === 401 ? 401 : 503 });
  }
  if (!response.ok) throw Object.assign(new Error(reply.message), { status: response.status, reason: reply.reason });
  return reply;
}

function currentRoute() {
  const [, view, id, search] = /^#?\/?([^/?]*)\/?([^?]*)(.*)$/s.exec(location.hash);
  const query = Object.fromEntries(new URLSearchParams(search));
  try {
    return { view: view || "overview", id: decodeURIComponent(id), query };
  } catch {
    return { view, id, query };
  }
}

function signInForm(error) {
  // The field has no name, so no submission could put it in an address.
  const field = { id: "token", type: "password", required: true, autocomplete: "off" };
  return h("form", { id: "sign-in", "data-key": "sign-in" },
    heading("Sign in"),
    h("p", { class: "quiet" }, "This server needs a bearer token. It is kept in this tab only."),
    token && failure(error),
    h("label", { for: "token" }, "Token"),
    h("input", { ...field, pattern: "[ -~]+", title: "A token has only ASCII letters, digits and punctuation." }),
    h("button", { class: "primary" }, "Sign in"));
}

function show(route, content, hasData) {
  const [address, subject] = [href(route), href({ ...route, query: {} })];
  const focused = main.contains(document.activeElement) ? document.activeElement : null;
  const hasMoved = shown.address !== undefined && address !== shown.address;
  if (subject !== shown.subject) main.replaceChildren();
  morph(main, h("main", {}, content));
  if (address !== shown.address) {
    for (const form of main.querySelectorAll("form")) form.reset();
    scrollTo(0, history.state?.scrollY ?? 0);
  }
  if (focused ? !focused.isConnected : hasMoved) {
    // A run that ends moves to another list, and takes the focus along.
    const twin = !hasMoved && [...main.querySelectorAll("a")].find((link) => link.href === focused.href);
    (twin || main.querySelector("h1")).focus({ preventScroll: true });
  }
  shown = { address, subject, hasData };
  document.title = `${main.querySelector("h1").textContent} · lakerun`;
  updated.textContent = hasData ? `Updated ${localTime(new Date()).slice(11)}` : "";
  main.ariaBusy = "false";
  stale.replaceChildren();
}

function markStale(why) {
  morph(stale, h("div", {}, notice("warn", shown.hasData && "This page is out of date. ", why)));
}

function showFailure(route, title, error) {
  if (error.status === 401) {
    show(route, signInForm(error), false);
    setToken(null);
    byId("token").value = "";
    byId("token").focus();
  } else if (error.status >= 500 && shown.hasData && shown.address === href(route)) {
    markStale(error.message);
  } else {
    const note = error.reason === "RUN_NOT_FOUND" && h("p", {}, PRUNED);
    show(route, [heading(title), failure(error), note], false);
  }
}

/** Shows the current route. A later load cancels an earlier one, so a slow answer never replaces a newer page. */
async function load() {
  clearTimeout(timer);
  loading?.abort();
  const own = (loading = new AbortController());
  const signal = AbortSignal.any([own.signal, AbortSignal.timeout(TIMEOUT_SECONDS * 1000)]);
  const route = currentRoute();
  const view = VIEWS.get(route.view);
  main.ariaBusy = String(shown.address !== href(route));
  for (const tab of document.querySelectorAll("header nav a")) {
    tab.ariaCurrent = tab.hash === `#/${route.view}` ? "page" : null;
  }

  const slow = view && !view.readsStorage &&
    setTimeout(() => own.signal.aborted || markStale("The server is slow to answer."), PATIENCE_SECONDS * 1000);
  const showPart = (part) => own.signal.aborted || shown.address === href(route) || show(route, part, true);
  let content, error;
  try {
    if (!view) throw new Error("The console has no such page.");
    const ask = (action, body = {}) => call(action, body, signal);
    content = await (route.id ? view.page : view.list)(route, ask, showPart);
  } catch (caught) {
    error = caught;
  }
  clearTimeout(slow);
  if (own.signal.aborted) return;
  if (error) showFailure(route, view ? route.id || view.title : "Not found", error);
  else show(route, content, true);
  main.ariaBusy = "false";
  signOut.hidden = !token;
  if (view) timer = setTimeout(refreshIfWatched, view.refreshSeconds * 1000);
}

const isWatched = () => live.checked && !document.hidden && !byId("sign-in");

function refreshIfWatched() {
  if (isWatched()) load();
}

/** A view that reads storage refreshes seldom and may rightly be slow, so it asks for the page as a sign of life. */
async function probe() {
  if (!isWatched() || !VIEWS.get(currentRoute().view)?.readsStorage) return;
  try {
    await fetch("./", { method: "HEAD", signal: AbortSignal.timeout(PATIENCE_SECONDS * 1000) });
  } catch {
    markStale("The server does not answer.");
  }
}

main.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target.id === "sign-in") {
    setToken(byId("token").value.trim());
    load();
  } else {
    const fields = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    location.hash = href(varied(currentRoute(), Object.fromEntries(fields)));
  }
});
// The browser would restore the position before the content is back.
history.scrollRestoration = "manual";
document.addEventListener("click", ({ target }) => target.closest("a") && history.replaceState({ scrollY }, ""));
signOut.addEventListener("click", () => {
  setToken(null);
  shown = {};
  main.replaceChildren();
  load();
});
byId("refresh").addEventListener("click", () => {
  forgetHealth();
  load();
});
live.addEventListener("change", refreshIfWatched);
document.addEventListener("visibilitychange", refreshIfWatched);
window.addEventListener("hashchange", load);
setInterval(probe, PROBE_SECONDS * 1000);
load();
