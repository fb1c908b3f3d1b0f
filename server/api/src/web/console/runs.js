// The list of runs, and one run with its streams and attempts.

import {
  badge, bytes, code, contains, count, duration, empty, errorText, facts, figures, filters, formatName, grid, h,
  heading, link, notice, paged, pager, runLink, section, tableLink, tableName, time, unlessNoSuchName, varied, words,
} from "./dom.js";
import { problemCard, runProblem } from "./steps.js";
import { tableRef } from "./tables.js";

const PAGE_RUNS = 50;
const SEARCHED_RUNS = 500;
const PAGE_STREAMS = 100;
const STATES = { "": "All", open: "Open", committing: "Committing", committed: "Committed", aborted: "Aborted" };
const UNFINISHED = ["committing", "open"];
export const PRUNED = "A finished run is kept for 7 days, or as long as limits.keep_runs_seconds says. " +
  "Whatever it committed is still in its table's history.";

const operation = (run) => words(run.task || run.mode);
const outcome = (run) => badge(run.skipped ? "skipped" : run.state);

function elapsed(run) {
  const end = run.finished_at ? Date.parse(run.finished_at) : Date.now();
  return duration((end - Date.parse(run.created_at)) / 1000);
}

function runGrid(runs) {
  return h("div", { class: "runs" }, grid(runs, (run) => run.run_id, [
    ["Run", (run) => runLink(run.run_id), "tight"],
    ["State", outcome, "tight"],
    ["Table", (run) => [tableLink(tableName(run.table)), errorText(run.error)]],
    ["Mode", operation],
    ["Pipeline", (run) => run.pipeline],
    ["Rows", (run) => !run.task && count(run.rows), "number"],
    ["Size", (run) => (run.task ? run.report && bytes(run.report.added_bytes) : bytes(run.bytes)), "number"],
    ["Started", (run) => time(run.created_at), "tight"],
    ["Duration", elapsed, "number"],
  ]));
}

function stateTabs(route) {
  const tab = ([state, label]) =>
    link(varied(route, { state }), label, { "aria-current": state === (route.query.state ?? "") && "true" });
  return h("nav", { class: "tabs", "aria-label": "States" }, Object.entries(STATES).map(tab));
}

/** Lists the runs of the route's table and pipeline. If no run has just those names, they are parts of names. */
async function lister({ query: { table = "", pipeline = "" } }, call) {
  const exact = (more) =>
    call("ListRuns", { table: table ? tableRef(table) : undefined, pipeline, page_size: PAGE_RUNS, ...more });
  const isWhole = !(table || pipeline) || (await exact({ page_size: 1 }).catch(unlessNoSuchName))?.runs.length > 0;
  const matches = (run) => contains(tableName(run.table), table) && contains(run.pipeline, pipeline);
  return isWhole ? exact : async (more) => {
    const reply = await call("ListRuns", { page_size: SEARCHED_RUNS, ...more });
    return { ...reply, runs: reply.runs.filter(matches) };
  };
}

export async function runList(route, call) {
  const { state, table, pipeline, page } = route.query;
  const list = await lister(route, call);
  // A stuck run may be older than any page of recent ones, so unfinished runs are asked for by themselves.
  const pinned = state || page ? [] : UNFINISHED;
  const asked = [list({ state: state || undefined, page_token: page }), ...pinned.map((state) => list({ state }))];
  const [recent, ...unfinished] = await Promise.all(asked);

  const active = new Map(unfinished.flatMap((reply) => reply.runs).map((run) => [run.run_id, run]));
  const others = recent.runs.filter((run) => !active.has(run.run_id));
  const more = (state, at) => unfinished[at].next_page_token &&
    h("p", {}, link(varied(route, { state }), `All ${state} runs`));
  const nothing = active.size ? "No other runs on this page."
    : recent.next_page_token ? "No runs match on this page."
    : state || table || pipeline || page ? "No runs match." : "No runs yet. They appear here when a writer begins one.";
  return [
    heading("Runs"),
    h("div", { class: "toolbar" }, stateTabs(route), filters(route, { table: "Table", pipeline: "Pipeline" })),
    active.size > 0 && section("In progress", runGrid([...active.values()]), pinned.map(more)),
    section("Recent", others.length ? runGrid(others) : empty(nothing), pager(route, recent.next_page_token)),
  ];
}

function streams(route, run) {
  if (!run.streams.length) return empty(run.task ? "The server writes this run's files itself." : "No streams.");
  const rank = (stream) => (stream.attempt === "0" ? 0 : stream.attempts.length > 1 ? 1 : 2);
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  const troubledFirst = run.streams.toSorted((a, b) => rank(a) - rank(b) || byName(a.name, b.name));
  const [some, pages] = paged(route, troubledFirst, PAGE_STREAMS);
  const attempts = some.flatMap((stream) => stream.attempts.map((attempt) => ({ ...attempt, stream })));
  const hasEnded = !UNFINISHED.includes(run.state);
  return [
    grid(attempts, (it) => `${it.attempt} ${it.stream.name}`, [
      ["Stream", (it) => it.stream.name],
      ["Attempt", (it) => it.attempt, "number"],
      ["State", (it) => badge(hasEnded && it.state === "open" ? "never sealed" : it.state), "tight"],
      ["Counts", (it) => (it.attempt === it.stream.attempt ? "yes" : "no"), "tight"],
      ["Rows", (it) => count(it.rows), "number"],
      ["Error", (it) => errorText(it.error), "wide"],
    ]),
    pages,
  ];
}

function streamFigures(run) {
  const attempts = run.streams.flatMap((stream) => stream.attempts);
  return {
    Rows: count(run.rows),
    Files: count(run.files),
    Size: bytes(run.bytes),
    Streams: count(run.streams.length),
    "Failed attempts": count(attempts.filter((attempt) => attempt.state === "failed").length),
  };
}

function taskFigures({ task, report }) {
  if (!report) return {};
  if (task === "rewrite_manifests") return { "Manifests rewritten": count(report.rewritten_manifests) };
  return {
    "Rows deleted": report.deleted_rows !== "0" && count(report.deleted_rows),
    "Files removed": count(report.removed_files),
    "Size removed": bytes(report.removed_bytes),
    "Files added": count(report.added_files),
    "Size added": bytes(report.added_bytes),
  };
}

export async function runPage(route, call) {
  const run = await call("GetRun", { run_id: route.id });
  const { merged } = run;
  const problem = runProblem(run);
  return [
    heading(`Run ${run.run_id}`, outcome(run)),
    problem && problemCard(problem),
    run.warnings.map((warning) => notice("warn", warning)),
    figures({ ...(run.task ? taskFigures(run) : streamFigures(run)), Duration: elapsed(run) }),
    section("Details", facts({
      Table: tableLink(tableName(run.table)),
      Format: formatName(run.table.format),
      Mode: operation(run),
      Version: code(run.version),
      Merged: merged && ["inserted", "updated", "deleted"].map((it) => `${count(merged[it])} ${it}`).join(", "),
      Pipeline: run.pipeline && link({ view: "runs", query: { pipeline: run.pipeline } }, run.pipeline),
      "Idempotency key": code(run.idempotency_key),
      Started: time(run.created_at),
      "Lease ends": time(run.expires_at),
      Finished: time(run.finished_at),
      Location: code(run.location),
    })),
    section("Streams", streams(route, run)),
  ];
}
