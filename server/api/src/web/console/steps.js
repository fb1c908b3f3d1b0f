// What is wrong with a run or a pipe, and the commands that deal with it.
// A problem has a `tone`, a `title`, perhaps an `error`, and `steps`. A step is `[when, command]`.

import { bytes, counted, duration, h, tableName } from "./dom.js";

/** The server puts this before an error that a resume has left behind. */
const PAST = "before the last resume: ";
/** These two are the thresholds of the alerts. */
const LAG_SECONDS = 900;
const RETAINED_WAL_BYTES = 10 * 2 ** 30;

export const isPast = (error) => error.startsWith(PAST);
export const tablesOf = (status) => status.producers.flatMap((producer) => producer.tables);
export const sourceOf = (status) => status.pipe.source && status.producers.find((it) => it.name === "source");
export const isMirror = (status) => Boolean(sourceOf(status)?.retained_wal_bytes);

/** One word for a POSIX shell. People paste these commands, and anybody's text may be in a name. */
const word = (text) => (/^[\w./:@%+=,-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** `lakerun`, its own `words`, and then names. After `--`, a name that starts with a dash is not an option. */
export function command(words, ...names) {
  const end = names.some((name) => name.startsWith("-")) ? ["--"] : [];
  return ["lakerun", words, ...end, ...names.map(word)].join(" ");
}

export function stepList(steps) {
  const step = ([when, text]) => h("li", {}, when, text && h("code", { class: "code" }, text));
  return steps.length > 0 && h("ul", { class: "steps", "aria-label": "What to do" }, steps.map(step));
}

/** `subject` is a link to what has the problem. */
export function problemCard({ tone, title, error, steps }, subject) {
  return h("article", { class: `problem ${tone}`, "data-key": `${subject?.href} ${title}` },
    h("h3", {}, subject && [subject, ": "], title),
    error && h("p", { role: subject ? null : "alert" }, error),
    stepList(steps));
}

function stuckSteps({ run_id: id, error }) {
  if (error.includes("history no longer shows")) {
    return [
      ["If the table has the run's rows:", command("run resolve --landed", id)],
      ["If it does not:", command("run resolve --not-landed", id)],
    ];
  }
  if (error.startsWith("OUTCOME_UNKNOWN")) {
    return [["A replica settles it when the outage ends. To try now:", command("run commit", id)]];
  }
  return [["Mend the cause, then:", command("run commit", id)], ["Or give it up:", command("run abort", id)]];
}

export function runProblem(run) {
  const { run_id: id, state, error } = run;
  if (!error) return null;
  if (state === "committing") return { tone: "bad", title: "The commit is stuck", error, steps: stuckSteps(run) };
  if (state === "open") {
    // `run commit` is not offered, because on its own it would publish the rows that were refused.
    const steps = [
      ["To keep it open while you mend it and repeat the commit:", command("run renew", id)],
      ["Or give it up:", command("run abort", id)],
    ];
    return { tone: "warn", title: "The commit was refused", error, steps };
  }
  const steps = [["Run the job again. To see what the table has:", command("table history", tableName(run.table))]];
  return { tone: "bad", title: "The run published nothing", error, steps };
}

function haltSteps(status) {
  const { name } = status.pipe;
  const resume = ["Mend the cause, then:", command("pipe resume", name)];
  return isMirror(status)
    ? [resume, ["Or copy every table again:", command("pipe recopy", name)]]
    : [resume, ["Or give up the event that it halted at:", command("pipe resume --skip", name)]];
}

function stateProblem(status) {
  const { pipe, state, error } = status;
  if (state === "halted") return { tone: "bad", title: "The pipe has halted", error, steps: haltSteps(status) };
  if (state !== "running") {
    return { tone: "warn", title: `The pipe is ${state}`, steps: [["To go on:", command("pipe resume", pipe.name)]] };
  }
  const source = sourceOf(status);
  return pipe.source && !source?.connected && {
    tone: "bad",
    title: `The source ${pipe.source} is not being read`,
    error: source && !isPast(source.error) && source.error,
    steps: [["The server keeps trying. To see what stands in the way, with its configuration:", command("check")]],
  };
}

export function pipeProblems(status) {
  const { name } = status.pipe;
  const tables = tablesOf(status);
  const haltedTables = tables.filter((table) => table.state === "halted").map((table) => ({
    tone: "bad",
    title: `The table ${table.name} has halted`,
    error: table.error,
    steps: [["Mend the cause, then:", command("pipe recopy", name, table.name)]],
  }));
  const lag = tables.reduce((most, table) => Math.max(most, table.lag_seconds), 0);
  const behind = status.state === "running" && lag > LAG_SECONDS && {
    tone: "warn",
    title: "The pipe is behind",
    error: `Its oldest waiting event is ${duration(lag)} old.`,
    steps: [["To see which table waits, and why:", command("pipe status", name)]],
  };
  const retained = Number(sourceOf(status)?.retained_wal_bytes ?? 0);
  const fillsDisk = retained > RETAINED_WAL_BYTES && {
    tone: "bad",
    title: "PostgreSQL's disk may fill",
    error: `It keeps ${bytes(retained)} of WAL for this pipe.`,
    steps: [["Get the pipe going. If it is no longer wanted, this frees the WAL:", command("pipe delete", name)]],
  };
  return [stateProblem(status), ...haltedTables, behind, fillsDisk].filter(Boolean);
}

/** A PostgreSQL source counts what it has not sent in bytes, and Kafka in records. */
export function backlog(status) {
  const source = sourceOf(status);
  return source && (isMirror(status) ? bytes(source.backlog) : counted(source.backlog, "record"));
}
