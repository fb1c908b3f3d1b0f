// The list of pipes with their lag, and one pipe with its producers and tables.

import {
  badge, code, count, duration, empty, errorText, facts, figures, formatName, grid, heading, notice, paged, pipeLink,
  section, tableLink, time, words,
} from "./dom.js";
import { policyText } from "./tables.js";

const PAGE_PIPES = 25;
const PAGE_PRODUCERS = 25;

const tablesOf = (status) => status.producers.flatMap((producer) => producer.tables);
const total = (items, field) => count(items.reduce((sum, item) => sum + BigInt(item[field]), 0n));
const connected = ({ producers }) => `${producers.filter((it) => it.connected).length} of ${producers.length}`;
const lastCommit = (tables) => time(tables.map((table) => table.committed_at).sort().at(-1));
const firstError = (status) => [status, ...tablesOf(status)].find((it) => it.error)?.error;

/** That of the table which is furthest behind. */
function lag(tables) {
  const waiting = tables.filter((table) => table.waiting_events !== "0");
  return waiting.length ? duration(waiting.reduce((most, table) => Math.max(most, table.lag_seconds), 0)) : "none";
}

export async function pipeList(route, call) {
  const [listed, pages] = paged(route, (await call("ListPipes")).pipes, PAGE_PIPES);
  // A listing has no producers, and a pipe may be deleted between the two calls.
  const whole = ({ pipe }) => call("GetPipe", { name: pipe.name }).catch((error) => {
    if (error.reason !== "PIPE_NOT_FOUND") throw error;
  });
  const pipes = (await Promise.all(listed.map(whole))).filter(Boolean);
  return [
    heading("Pipes"),
    pipes.length === 0 ? empty("No pipes to show.") : grid(pipes, (it) => it.pipe.name, [
      ["Pipe", (it) => [pipeLink(it.pipe.name), errorText(firstError(it))], "wide"],
      ["State", (it) => badge(it.state), "tight"],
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
  return grid(producers, (it) => it.name, [
    ["Producer", (it) => [it.name, errorText(it.error)], "wide"],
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
    ["Table", (it) => [tableLink(it.name), errorText(it.error)], "wide"],
    ["Producer", (it) => it.producer],
    ["Position", (it) => code(it.position), "number"],
    ["Committed", (it) => count(it.committed_events), "number"],
    ["Waiting", (it) => count(it.waiting_events), "number"],
    ["Lag", (it) => lag([it]), "number"],
    ["Last commit", (it) => time(it.committed_at), "tight"],
  ]);
}

export async function pipePage(route, call) {
  const status = await call("GetPipe", { name: route.id });
  const [{ pipe }, tables] = [status, tablesOf(status)];
  const [producers, pages] = paged(route, status.producers, PAGE_PRODUCERS);
  return [
    heading(pipe.name, badge(status.state)),
    status.error && notice("bad", status.error),
    figures({
      Lag: lag(tables),
      "Waiting events": total(tables, "waiting_events"),
      "Committed events": total(tables, "committed_events"),
      "Dead letters": total(status.producers, "dead_letters"),
      "Producers connected": connected(status),
    }),
    section("Tables", tableGrid(producers)),
    section("Producers", producers.length ? producerGrid(producers) : empty("No producer has connected yet."), pages),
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
