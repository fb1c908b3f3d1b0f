// The list of tables, and one table with its file sizes, history and columns.

import {
  bytes, code, count, counted, duration, empty, errorText, facts, failure, figures, filters, formatName, grid, h,
  heading, link, notice, pager, pipeLink, properties, quiet, runLink, section, tableLink, time,
} from "./dom.js";

const PAGE_TABLES = 100;
const PAGE_COMMITS = 20;

/** A path has a slash, and a name cannot. */
export const tableRef = (text) => (text.includes("/") ? { path: text } : { name: text });

export function policyText(policy) {
  const steps = [
    policy.compact && `compacts at ${counted(policy.min_files, "small file")}`,
    policy.retain_seconds !== null && `keeps versions for ${duration(Number(policy.retain_seconds))}`,
  ];
  return `Every ${duration(policy.interval_seconds)}: ${steps.filter(Boolean).join(" and ")}`;
}

export async function tableList(route, call) {
  const { namespace, page } = route.query;
  const reply = await call("ListTables", { namespace, page_size: PAGE_TABLES, page_token: page });
  const nothing = namespace ? "No tables in this namespace." : "No tables to show.";
  return [
    heading("Tables"),
    h("div", { class: "toolbar" }, filters(route, { namespace: "Namespace" })),
    reply.tables.length === 0 ? empty(nothing) : grid(reply.tables, (it) => it.name, [
      ["Table", (it) => tableLink(it.name), "wide"],
      ["Format", (it) => formatName(it.format)],
      ["Runs", (it) => link({ view: "runs", query: { table: it.name } }, "Show runs"), "tight"],
    ]),
    pager(route, reply.next_page_token),
  ];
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
  return [
    heading(route.id,
      h("span", { class: "badge" }, formatName(described.table.format)),
      link({ view: "runs", query: { table: route.id } }, "Show runs", { class: "aside" })),
    health.advice && notice("warn", health.advice),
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
