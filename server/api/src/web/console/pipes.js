// The list of pipes with their lag, and one pipe with its source or producers, and its tables.

import {
  badge, bytes, code, count, duration, empty, errorText, facts, figures, formatName, grid, h, heading, paged, pipeLink,
  properties, quiet, section, tableLink, time, words,
} from "./dom.js";
import { backlog, isMirror, isPast, pipeProblems, problemCard, sourceOf, tablesOf } from "./steps.js";
import { policyText } from "./tables.js";

const PAGE_PIPES = 25;
const PAGE_PRODUCERS = 25;

const total = (items, field) => count(items.reduce((sum, item) => sum + BigInt(item[field]), 0n));
const connected = ({ producers }) => `${producers.filter((it) => it.connected).length} of ${producers.length}`;
const lastCommit = (tables) => time(tables.map((table) => table.committed_at).sort().at(-1));
const errorNote = (error) => (isPast(error) ? h("div", { class: "past" }, error) : errorText(error));

function firstError(status) {
  const errors = [status, sourceOf(status), ...tablesOf(status)].map((it) => it?.error);
  return errors.find((error) => error && !isPast(error));
}

/** That of the table which is furthest behind. */
function lag(tables) {
  const waiting = tables.filter((table) => table.waiting_events !== "0");
  return waiting.length ? duration(waiting.reduce((most, table) => Math.max(most, table.lag_seconds), 0)) : "none";
}

/** A listing has no producers, and a pipe may be deleted between the two calls. */
export async function wholePipes(listed, call) {
  const whole = ({ pipe }) => call("GetPipe", { name: pipe.name }).catch((error) => {
    if (error.reason !== "PIPE_NOT_FOUND") throw error;
  });
  return (await Promise.all(listed.map(whole))).filter(Boolean);
}

export async function pipeList(route, call) {
  const [listed, pages] = paged(route, (await call("ListPipes")).pipes, PAGE_PIPES);
  const pipes = await wholePipes(listed, call);
  return [
    heading("Pipes"),
    pipes.length === 0 ? empty("No pipes to show.") : grid(pipes, (it) => it.pipe.name, [
      ["Pipe", (it) => [pipeLink(it.pipe.name), errorText(firstError(it))], "wide"],
      ["State", (it) => badge(it.state), "tight"],
      ["Source", (it) => it.pipe.source, "tight"],
      ["Mode", (it) => words(it.pipe.mode), "tight"],
      ["Connected", connected, "number"],
      ["Committed", (it) => total(tablesOf(it), "committed_events"), "number"],
      ["Waiting", (it) => total(tablesOf(it), "waiting_events"), "number"],
      ["Lag", (it) => lag(tablesOf(it)), "number"],
      ["Last commit", (it) => lastCommit(tablesOf(it)), "tight"],
    ]),
    pages,
  ];
}

function producerGrid(producers) {
  if (!producers.length) return empty("No producer has connected yet.");
  return grid(producers, (it) => it.name, [
    ["Producer", (it) => [it.name, errorNote(it.error)], "wide"],
    ["State", (it) => badge(it.connected ? "connected" : "disconnected"), "tight"],
    ["Received to", (it) => code(it.received_position), "number"],
    ["Committed to", (it) => code(it.position), "number"],
    ["Ignored", (it) => count(it.ignored_events), "number"],
    ["Replayed", (it) => count(it.replayed_events), "number"],
    ["Dead letters", (it) => count(it.dead_letters), "number"],
    ["Last seen", (it) => time(it.seen_at), "tight"],
  ]);
}

function tableGrid(producers) {
  const tables = producers.flatMap(({ name, tables }) => tables.map((table) => ({ ...table, producer: name })));
  if (!tables.length) return empty("No event has reached a table yet.");
  return grid(tables, (it) => JSON.stringify([it.producer, it.name]), [
    ["Table", (it) => [tableLink(it.name), errorNote(it.error)], "wide"],
    ["Producer", (it) => it.producer],
    ["Position", (it) => code(it.position), "number"],
    ["Committed", (it) => count(it.committed_events), "number"],
    ["Waiting", (it) => count(it.waiting_events), "number"],
    ["Lag", (it) => lag([it]), "number"],
    ["Last commit", (it) => time(it.committed_at), "tight"],
  ]);
}

function copied({ state, copied_rows: rows, estimated_rows: estimate }) {
  return state === "copying" && estimate !== "0" ? `${count(rows)} of about ${count(estimate)}` : count(rows);
}

function mirrorGrid(tables) {
  if (!tables.length) return empty("No table of the database matches the mapping.");
  const reason = (it) => it.state === "copying" && it.copy_reason && h("div", {}, quiet(it.copy_reason));
  return grid(tables, (it) => it.name, [
    ["Table", (it) => [tableLink(it.name), errorNote(it.error) || reason(it)], "wide"],
    ["State", (it) => badge(it.state), "tight"],
    ["Rows copied", copied, "number"],
    ["Committed", (it) => count(it.committed_events), "number"],
    ["Waiting", (it) => count(it.waiting_events), "number"],
    ["Lag", (it) => lag([it]), "number"],
    ["Last commit", (it) => time(it.committed_at), "tight"],
  ]);
}

function sourceFacts(status) {
  const source = sourceOf(status);
  return facts({
    Name: code(status.pipe.source),
    State: badge(source?.connected ? "connected" : "disconnected"),
    "Last seen": time(source?.seen_at),
    "Last error": source && errorNote(source.error),
    "Retained WAL": isMirror(status) && bytes(source.retained_wal_bytes),
    "Committed offsets": Object.keys(source?.lanes ?? {}).length > 0 && properties(source.lanes),
  });
}

export async function pipePage(route, call) {
  const status = await call("GetPipe", { name: route.id });
  const [{ pipe }, tables] = [status, tablesOf(status)];
  const [producers, pages] = paged(route, status.producers, PAGE_PRODUCERS);
  return [
    heading(pipe.name, badge(status.state)),
    pipeProblems(status).map((problem) => problemCard(problem)),
    figures({
      Lag: lag(tables),
      "Waiting events": total(tables, "waiting_events"),
      "Committed events": total(tables, "committed_events"),
      "Dead letters": total(status.producers, "dead_letters"),
      "Producers connected": !pipe.source && connected(status),
      Backlog: backlog(status),
    }),
    section("Tables", isMirror(status) ? mirrorGrid(tables) : tableGrid(producers)),
    pipe.source
      ? section("Source", sourceFacts(status))
      : section("Producers", producerGrid(producers), pages),
    status.warnings.length > 0 && section("Warnings", h("ul", {}, status.warnings.map((it) => h("li", {}, it)))),
    section("Definition", facts({
      Mapping: code(pipe.mapping),
      "Excluded tables": code(pipe.excluded_tables),
      Mode: `${words(pipe.mode)}${pipe.partial_records ? ", with partial records" : ""}`,
      "Upload policy": code(pipe.upload_policy),
      "Schema changes": words(pipe.schema_changes),
      "Dead letter table": pipe.dead_letter_table && tableLink(pipe.dead_letter_table),
      "New tables": pipe.create_tables ? formatName(pipe.format) : "are not created",
      Maintenance: pipe.maintenance && policyText(pipe.maintenance),
      "Defined in": status.configured && "the server's configuration",
    })),
  ];
}
