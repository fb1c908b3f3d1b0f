//! `lakerun run`: one call each, for orchestrating from a shell.

use anyhow::{Result, ensure};
use lakerun_client::{
    Client, CommitRunRequest, CommitRunsRequest, ListRunsRequest, ListRunsResponse, Receipt, ResolveRunRequest, Run,
    RunState, Sequence, TableRef,
};
use lakerun_proto::json;

use crate::options::{self, RunOptions};
use crate::print::{self, Printer};

#[derive(clap::Subcommand)]
pub enum RunCommand {
    /// Open a run and print its id
    Begin {
        /// [catalog.]namespace.table, a saved table, or a path (anything with a /)
        #[arg(value_parser = options::table)]
        table: TableRef,
        #[command(flatten)]
        options: Box<RunOptions>,
    },
    /// Publish a run's rows as one version. Several runs are published together, all or none
    Commit {
        id: String,
        /// Runs on other tables
        #[arg(value_name = "ID", conflicts_with_all = ["expected_streams", "receipt"])]
        others: Vec<String>,
        /// Take tables that cannot be committed at once, and land them one by one
        #[arg(long)]
        allow_partial: bool,
        /// Run the checks, and publish nothing
        #[arg(long)]
        dry_run: bool,
        /// Refuse unless exactly this many streams are sealed
        #[arg(long, value_name = "N")]
        expected_streams: Option<u32>,
        /// Commit exactly these attempts, each as `write --run --json` printed it
        #[arg(long, value_name = "JSON", value_parser = |text: &str| json::from_bytes::<Receipt>(text.as_bytes()))]
        receipt: Vec<Receipt>,
        /// Skip the run if the table has this writer's number or a later one
        #[arg(long, value_name = "WRITER=N", value_parser = sequence)]
        sequence: Option<Sequence>,
        /// A condition over the views `run` and `current` that must hold, such as "id IS NOT NULL". With several runs,
        /// those are the first one's, and `run_2` and `current_2` the second one's
        #[arg(long, value_name = "SQL")]
        check: Vec<String>,
    },
    /// End a run and delete its files
    Abort {
        id: String,
        /// Recorded with the run
        #[arg(long)]
        reason: Option<String>,
    },
    /// Decide a run that is stuck at OUTCOME_UNKNOWN, once you have looked for its rows in the table
    #[command(group = clap::ArgGroup::new("word").required(true))]
    Resolve {
        id: String,
        /// Its rows were in the table: make it committed
        #[arg(long, group = "word")]
        landed: bool,
        /// They never were: let it be committed or aborted
        #[arg(long, group = "word")]
        not_landed: bool,
        /// The version that it made
        #[arg(long, value_name = "N", conflicts_with = "not_landed")]
        version: Option<i64>,
    },
    /// Describe a run, with its streams and attempts
    Show { id: String },
    /// Extend a run's lease
    Renew {
        id: String,
        /// The new lease [default: its present length]
        #[arg(long, value_name = "N")]
        lease_seconds: Option<u32>,
    },
    /// List runs, newest first
    List {
        /// Only this table's
        #[arg(long, value_parser = options::table)]
        table: Option<TableRef>,
        /// Only those that are open, committing, committed or aborted
        #[arg(long, value_parser = json::parse_enum::<RunState>)]
        state: Option<RunState>,
        /// Only this pipeline's
        #[arg(long)]
        pipeline: Option<String>,
        /// At most this many
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: u32,
    },
}

fn sequence(text: &str) -> Result<Sequence> {
    let (writer, number) = options::pair(text)?;
    Ok(Sequence { writer, number: number.parse()? })
}

async fn commit_together(client: &Client, request: CommitRunsRequest, out: Printer) -> Result<()> {
    let dry_run = request.dry_run;
    let reply = client.commit_runs(request).await?;
    let has_landed = |run: &Run| run.state() == RunState::Committed;
    let line = |run: &Run| match run.state() {
        RunState::Committed => print::outcome(run),
        _ if dry_run => format!("run {} would be committed", run.run_id),
        state => format!("run {} is {}: {}", run.run_id, json::enum_name(state), print::printable(&run.error)),
    };
    out.show(&reply, |reply| Vec::from_iter(reply.runs.iter().map(line)).join("\n"))?;
    ensure!(dry_run || reply.runs.iter().all(has_landed), "only some of the runs have landed");
    Ok(())
}

impl RunCommand {
    pub(crate) async fn execute(self, client: &Client, out: Printer) -> Result<()> {
        match self {
            Self::Begin { table, options } => {
                let run = client.begin(options.request(table)).await?;
                print::warn(&run.warnings);
                if run.replayed {
                    let state = json::enum_name(run.state());
                    eprintln!("replayed: the idempotency key is an earlier run's, which is {state}");
                }
                out.show(&run, |run| run.run_id.clone())
            }
            Self::Commit { id, others, allow_partial, dry_run, expected_streams, receipt, sequence, check } => {
                let request =
                    CommitRunRequest { run_id: id, expected_streams, receipts: receipt, sequence, checks: check };
                if others.is_empty() && !dry_run {
                    return out.show(&client.commit(request).await?, print::outcome);
                }
                let other =
                    |run_id| CommitRunRequest { run_id, sequence: request.sequence.clone(), ..Default::default() };
                let runs = [request.clone()].into_iter().chain(others.into_iter().map(other)).collect();
                commit_together(client, CommitRunsRequest { runs, allow_partial, dry_run }, out).await
            }
            Self::Abort { id, reason } => {
                out.show(&client.abort(&id, &reason.unwrap_or_default()).await?, print::details)
            }
            Self::Resolve { id, landed, version, .. } => {
                let request = ResolveRunRequest { run_id: id, landed: Some(landed), version };
                out.show(&client.resolve(request).await?, print::details)
            }
            Self::Show { id } => out.show(&client.get(&id).await?, print::details),
            Self::Renew { id, lease_seconds } => {
                out.show(&client.renew(&id, lease_seconds.unwrap_or(0)).await?, print::details)
            }
            Self::List { table, state, pipeline, limit } => {
                let state = state.unwrap_or_default().into();
                let pipeline = pipeline.unwrap_or_default();
                let filter = ListRunsRequest { table, state, pipeline, ..Default::default() };
                let mut found = ListRunsResponse::default();
                while let page_size @ 1.. = limit.saturating_sub(found.runs.len() as u32) {
                    let page = client
                        .list(ListRunsRequest { page_size, page_token: found.next_page_token, ..filter.clone() })
                        .await?;
                    found.runs.extend(page.runs);
                    found.next_page_token = page.next_page_token;
                    if found.next_page_token.is_empty() {
                        break;
                    }
                }
                out.show(&found, |found| print::listing(&found.runs))
            }
        }
    }
}
