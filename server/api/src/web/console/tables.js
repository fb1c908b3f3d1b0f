// The list of tables, and one table with its file sizes, history and columns.

import {
  bytes, code, contains, count, counted, duration, empty, errorText, facts, failure, figures, filters, formatName, grid,
  h, heading, link, notice, pager, pipeLink, properties, quiet, runLink, section, tableLink, time, unlessNoSuchName,
} from "./dom.js";
import { command, stepList } from "./steps.js";

const PAGE_TABLES = 100;
const SEARCHED_TABLES = 10_000;
const PAGE_COMMITS = 20;
/** A table's health is read from its manifests or its log, so the list asks seldom, and for few at a time. */
const HEALTH_KEPT_MS = 300_000;
const HEALTH_AT_ONCE = 4;
/** What the list can be sorted by, from the greatest down. */
const MEASURES = new Map([
  ["files", (health) => Number(health.files)],
  ["small", (health) => Number(health.small_files)],
  ["size", (health) => Number(health.bytes)],
  ["advice", (health) => (health.advice ? 1 + Number(health.small_files) : 0)],
]);

/** By table: its `health` or an `error`, and when that was read. */
const healths = new Map();
export const forgetHealth = () => healths.clear();

/** A path has a slash, and a name cannot. */
export const tableRef = (text) => (text.includes("/") ? { path: text } : { name: text });

export function policyText(policy) {
  const steps = [
    policy.compact && `compacts at ${counted(policy.min_files, "small file")}`,
    policy.retain_seconds !== null && `keeps versions for ${duration(Number(policy.retain_seconds))}`,
  ];
  return `Every ${duration(policy.interval_seconds)}: ${steps.filter(Boolean).join(" and ")}`;
}

/** A page of the namespace's tables. If it has none, the filter is a part of a table's name. */
async function findTables({ query: { namespace, page } }, call) {
  const exact = call("ListTables", { namespace, page_size: PAGE_TABLES, page_token: page });
  const reply = await (namespace ? exact.catch(unlessNoSuchName) : exact);
  if (!namespace || reply?.tables.length) return reply;
  const all = await call("ListTables", { page_size: SEARCHED_TABLES });
  const matches = all.tables.filter((table) => contains(table.name, namespace));
  return { tables: matches.slice(0, PAGE_TABLES), isCut: matches.length > PAGE_TABLES || all.next_page_token !== "" };
}

async function readHealth(tables, call) {
  for (const [name, { readAt }] of healths) if (Date.now() - readAt > HEALTH_KEPT_MS) healths.delete(name);
  const queue = tables.filter((table) => !healths.has(table.name));
  const work = async () => {
    while (queue.length) {
      const { name } = queue.shift();
      try {
        healths.set(name, { health: await call("GetTableHealth", { table: { name } }), readAt: Date.now() });
      } catch (error) {
        // Without a reason there was no answer, which says nothing about this table.
        if (!error.reason || error.status === 401) throw error;
        healths.set(name, { error, readAt: Date.now() });
      }
    }
  };
  await Promise.all(Array.from({ length: HEALTH_AT_ONCE }, work));
}

function tableGrid(route, tables) {
  const rows = tables.map((table) => ({ ...table, ...healths.get(table.name) }));
  const measure = MEASURES.get(route.query.sort);
  const rank = ({ health }) => (health ? measure(health) : -1);
  if (measure) rows.sort((a, b) => rank(b) - rank(a));
  const sortBy = (sort) => ({
    route: { ...route, query: { ...route.query, sort } },
    order: sort === (route.query.sort ?? "") && (sort ? "descending" : "ascending"),
  });
  const advice = ({ health, error }) => (error ? quiet(error.reason) : health?.advice);
  return grid(rows, (it) => it.name, [
    ["Table", (it) => tableLink(it.name), "", sortBy("")],
    ["Format", (it) => formatName(it.format), "tight"],
    ["Files", ({ health }) => health && count(health.files), "number", sortBy("files")],
    ["Small files", ({ health }) => health && count(health.small_files), "number", sortBy("small")],
    ["Size", ({ health }) => health && bytes(health.bytes), "number", sortBy("size")],
    ["Advice", advice, "wide", sortBy("advice")],
    ["Runs", (it) => link({ view: "runs", query: { table: it.name } }, "Show runs"), "tight"],
  ]);
}

export async function tableList(route, call, showPart) {
  const { tables, next_page_token: next, isCut } = await findTables(route, call);
  const nothing = route.query.namespace ? "No tables match." : "No tables to show.";
  const content = () => [
    heading("Tables"),
    h("div", { class: "toolbar" }, filters(route, { namespace: "Namespace or name" })),
    isCut && notice("warn", "More tables may match. Type more of the name, or a whole namespace."),
    route.query.sort && (next || route.query.page) && notice("warn", "Each page is sorted by itself."),
    tables.length === 0 ? empty(nothing) : tableGrid(route, tables),
    pager(route, next),
  ];
  showPart(content());
  await readHealth(tables, call);
  return content();
}

/** A bar for each class of size. It is a list, so a screen reader gets the same figures. */
function sizeChart({ sizes, target_file_bytes: target }) {
  const most = Math.max(...sizes.map((size) => Number(size.files)));
  const bar = (size, at) => {
    const [from, below] = [Number(sizes[at - 1]?.below_bytes ?? 0), Number(size.below_bytes) || Infinity];
    const percent = size.files === "0" ? 0 : Math.max(2, (100 * Number(size.files)) / most);
    const y = `${100 - percent}%`;
    return h("li", { class: percent === 0 && "quiet", title: `${counted(size.files, "file")}, ${bytes(size.bytes)}` },
      h("span", { class: "class" }, below === Infinity ? `≥ ${bytes(from)}` : `< ${bytes(below)}`),
      h("svg", { role: "img", "aria-label": counted(size.files, "file") },
        h("rect", { y, width: "100%", height: `${percent}%`, rx: 2 }),
        h("text", { x: "50%", y, dy: -6 }, count(size.files))),
      from <= Number(target) && Number(target) < below && h("span", { class: "target" }, "target"));
  };
  return h("ol", { class: "chart", "aria-label": "Data files by size" }, sizes.map(bar));
}

function fileSizes(health) {
  if (health instanceof Error) return failure(health);
  if (health.files === "0") return empty("This table has no data files.");
  const verdict = health.advice ? "" : " It needs no compacting.";
  const caption = `Data files by size. The table's target is ${bytes(health.target_file_bytes)}.${verdict}`;
  return h("figure", {}, sizeChart(health), h("figcaption", { class: "quiet" }, caption));
}

function maintenance({ policy, pipe, ran_at: ranAt, report, error }) {
  return section("Maintenance", facts({
    Policy: policyText(policy),
    "From the pipe": pipe && pipeLink(pipe),
    "Last round": time(ranAt) || "none yet",
    Packed: report && counted(report.removed_files, "file"),
    Expired: report && counted(report.expired_versions, "version"),
    Error: errorText(error),
  }));
}

/** A figure from Iceberg's summary or Delta's metrics. Any engine may have written those, so it may be anything. */
function metric({ properties: summary }, ...keys) {
  let metrics;
  try {
    metrics = JSON.parse(summary.operationMetrics);
  } catch {
    metrics = summary;
  }
  const value = keys.map((key) => metrics?.[key]).find((it) => typeof it === "string" && /^\d+$/.test(it));
  return value && count(value);
}

function commitProperties(commit) {
  const { length } = Object.keys(commit.properties);
  const summary = h("summary", {}, length === 1 ? "1 property" : `${length} properties`);
  return length > 0 && h("details", {}, summary, properties(commit.properties));
}

/** `reply` has one commit more than a page, at which the next page starts. */
function commits(route, reply) {
  if (reply instanceof Error) return [failure(reply), pager(route)];
  if (!reply.commits.length) return empty("This table has no commits.");
  return [
    grid(reply.commits.slice(0, PAGE_COMMITS), (it) => it.version, [
      ["Version", (it) => code(it.version), "tight"],
      ["Committed", (it) => time(it.committed_at), "tight"],
      ["Operation", (it) => it.operation, "tight"],
      ["Run", (it) => runLink(it.run_id) || quiet("other"), "tight"],
      ["Pipeline", (it) => it.properties["lakerun.pipeline"]],
      ["Rows written", (it) => metric(it, "added-records", "numOutputRows"), "number"],
      ["Files added", (it) => metric(it, "added-data-files", "numFiles", "numAddedFiles"), "number"],
      ["Details", commitProperties],
    ]),
    pager(route, reply.commits[PAGE_COMMITS]?.version),
  ];
}

export async function tablePage(route, call) {
  const table = tableRef(route.id);
  // A damaged manifest or an expired version spoils one section, and the others are still worth showing.
  const orError = (error) => error;
  const [described, health, history] = await Promise.all([
    call("DescribeTable", { table }),
    call("GetTableHealth", { table }).catch(orError),
    call("GetTableHistory", { table, version: route.query.page || undefined, limit: PAGE_COMMITS + 1 }).catch(orError),
  ]);
  healths.delete(route.id);
  return [
    heading(route.id,
      h("span", { class: "badge" }, formatName(described.table.format)),
      link({ view: "runs", query: { table: route.id } }, "Show runs", { class: "aside" })),
    health.advice && notice("warn", health.advice),
    health.advice && stepList([
      ["To compact it now:", command("table compact", route.id)],
      ...(health.policy ? [] : [["To have that done from now on:", command("table policy", route.id)]]),
    ]),
    !(health instanceof Error) && figures({
      "Data files": count(health.files),
      Size: bytes(health.bytes),
      Partitions: count(health.partitions),
      "Small files": count(health.small_files),
      "Files with deletes": count(health.files_with_deletes),
    }),
    section("File sizes", fileSizes(health)),
    section("History", commits(route, history)),
    health.policy && maintenance(health.policy),
    section("Columns", grid(described.columns, (it) => it.name, [
      ["Name", (it) => it.name],
      ["Type", (it) => code(it.type), "wide"],
      ["Nulls", (it) => (it.nullable ? "allowed" : "not allowed"), "tight"],
    ])),
    section("Details", facts({
      Location: code(described.location),
      Version: code(described.version),
      "Partitioned by": code(described.partition_by.join(", ")),
      Properties: Object.keys(described.properties).length > 0 && properties(described.properties),
    })),
  ];
}
