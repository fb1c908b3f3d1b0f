// The first page: what needs an operator, and what to type.

import { count, empty, figures, h, heading, link, pipeLink, section, tableName } from "./dom.js";
import { wholePipes } from "./pipes.js";
import { command, pipeProblems, problemCard, runProblem, stepList } from "./steps.js";

const MOST_UNFINISHED = 1000;
const MOST_ENDED = 200;
const MOST_SHOWN = 50;
const DAY_MS = 86_400_000;

const jobOf = (run) => JSON.stringify([tableName(run.table), run.pipeline]);
/** A pipe and a policy try again by themselves. */
const isServersOwn = (run) => run.pipeline.startsWith("pipe/") || run.pipeline === "maintenance";
const isOfToday = (run) => Date.now() - Date.parse(run.finished_at) < DAY_MS;

/** The newest aborted run of each table and pipeline, unless a later one has been committed. */
async function failedJobs(aborted, call) {
  const recent = aborted.filter((run) => isOfToday(run) && !isServersOwn(run));
  const newest = new Map(recent.toReversed().map((run) => [jobOf(run), run]));
  const unlessMadeGood = async (run) => {
    const filter = { table: run.table, pipeline: run.pipeline, state: "committed", page_size: 10 };
    // Its catalog may be gone, and the run is still worth showing.
    const { runs } = await call("ListRuns", filter).catch(() => ({ runs: [] }));
    return !runs.some((other) => other.run_id > run.run_id && jobOf(other) === jobOf(run)) && run;
  };
  const jobs = recent.filter((run) => newest.get(jobOf(run)) === run).slice(0, MOST_SHOWN);
  return (await Promise.all(jobs.map(unlessMadeGood))).filter(Boolean);
}

function firstSteps() {
  return section("No runs yet", stepList([
    ["Put this server's gRPC address in LAKERUN_SERVER."],
    ["Write a file to a table:", command("write db.sales sales.csv")],
    ["Then read it:", command("sql", "SELECT count(*) FROM db.sales")],
  ]));
}

export async function overview(_route, call) {
  const list = async (state, size) => (await call("ListRuns", { state, page_size: size })).runs;
  const [committing, open, failed, latest, pipes] = await Promise.all([
    list("committing", MOST_UNFINISHED),
    list("open", MOST_UNFINISHED),
    list("aborted", MOST_ENDED).then((runs) => failedJobs(runs, call)),
    list(undefined, 1),
    call("ListPipes").then((reply) => wholePipes(reply.pipes, call)),
  ]);
  const ofRun = (run) => problemCard(runProblem(run), link({ view: "runs", id: run.run_id }, tableName(run.table)));
  const ofPipe = (status) => pipeProblems(status).map((problem) => problemCard(problem, pipeLink(status.pipe.name)));
  const cards = [
    ...committing.filter(runProblem).map(ofRun),
    ...pipes.flatMap(ofPipe),
    ...[...open, ...failed].filter(runProblem).map(ofRun),
  ];
  const runsIn = (state, runs) =>
    link({ view: "runs", query: { state } }, `${count(runs.length)}${runs.length === MOST_UNFINISHED ? "+" : ""}`);
  const running = pipes.filter((status) => status.state === "running");
  return [
    heading("Overview"),
    figures({
      "Needs attention": count(cards.length),
      "Open runs": runsIn("open", open),
      "Committing runs": runsIn("committing", committing),
      "Pipes running": link({ view: "pipes" }, `${running.length} of ${pipes.length}`),
    }),
    section("Needs attention",
      cards.length ? cards.slice(0, MOST_SHOWN) : empty("No run or pipe needs you."),
      cards.length > MOST_SHOWN && h("p", {}, `There are ${count(cards.length - MOST_SHOWN)} more.`),
      cards.length > 0 && h("p", { class: "quiet" }, "Commands need this server's gRPC address in LAKERUN_SERVER."),
      h("p", {}, link({ view: "tables", query: { sort: "advice" } }, "See which tables need compacting"))),
    latest.length === 0 && pipes.length === 0 && firstSteps(),
  ];
}
