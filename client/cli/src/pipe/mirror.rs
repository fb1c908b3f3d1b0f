//! `lakerun mirror`: one pipe, on a service in this process.

use std::collections::HashSet;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::{HumanBytes, HumanCount, ProgressBar};
use lakerun_client::{Client, Format, MirrorState, Pipe, PipeState, PipeStatus, Policy};
use lakerun_proto::json;
use tokio::time::Instant;

use super::status::show_synced;
use crate::print::{Printer, printable};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Where the line cannot be redrawn.
const PRINT_EVERY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Mirror {
    /// postgres://USER:PASSWORD@HOST:PORT/DATABASE. The password may be in PGPASSWORD
    #[arg(env = "LAKERUN_MIRROR_URL", hide_env_values = true)]
    pub url: String,
    /// The namespace of the tables
    #[arg(long, value_name = "NAMESPACE")]
    into: String,
    /// A schema to mirror. The tables of any but the first are named SCHEMA_TABLE
    #[arg(long, value_name = "NAME", default_value = "public")]
    schema: Vec<String>,
    /// Tables to leave out, such as "public.tmp%"
    #[arg(long, value_name = "SCHEMA.TABLE")]
    exclude: Vec<String>,
    /// A column to mirror as text, such as one with infinite dates
    #[arg(long, value_name = "SCHEMA.TABLE.COLUMN")]
    pub text_column: Vec<String>,
    /// The format of new tables: iceberg (the default) or delta
    #[arg(long, value_parser = json::parse_enum::<Format>)]
    format: Option<Format>,
    /// When to commit
    #[arg(long, value_name = "POLICY", default_value = "eventcount:1000000,interval:10s")]
    upload_policy: String,
    /// Drop a table when its source is dropped or renamed
    #[arg(long)]
    drop_tables: bool,
    /// The name of the mirror's pipe [default: the namespace's]
    #[arg(long)]
    name: Option<String>,
    /// Stop once the tables have caught up. The database keeps its WAL for the next run
    #[arg(long)]
    pub once: bool,
    /// End the mirror: drop its slot and publications. The tables stay
    #[arg(long, conflicts_with = "once")]
    pub forget: bool,
}

fn in_backticks(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// The copy's progress, and then the lag.
fn progress(status: &PipeStatus) -> String {
    let Some(source) = status.producers.first().filter(|source| source.connected) else {
        return "connecting; a new mirror waits for the database's open transactions to end".into();
    };
    let in_state = |state| source.tables.iter().filter(move |table| table.state() == state);
    let mut parts = Vec::new();
    if let count @ 1.. = in_state(MirrorState::Copying).count() {
        let copied: u64 = in_state(MirrorState::Copying).map(|table| table.copied_rows).sum();
        let estimate: u64 = in_state(MirrorState::Copying).map(|table| table.estimated_rows).sum();
        let of = if estimate > copied { format!(" of about {}", HumanCount(estimate)) } else { String::new() };
        parts.push(format!("copying {count} tables: {}{of} rows", HumanCount(copied)));
    }
    if let count @ 1.. = in_state(MirrorState::Following).count() {
        let lag = in_state(MirrorState::Following).map(|table| table.lag_seconds).fold(0.0, f64::max);
        let changes = HumanCount(source.tables.iter().map(|table| table.committed_events).sum());
        let backlog = HumanBytes(source.backlog);
        parts.push(format!(
            "following {count} tables: lag {lag:.0}s, {backlog} of WAL to read, {changes} changes committed"
        ));
    }
    if let count @ 1.. = in_state(MirrorState::Halted).count() {
        parts.push(format!("{count} halted"));
    }
    if parts.is_empty() { "no table to mirror yet".into() } else { parts.join("; ") }
}

/// Shows the progress until the pipe no longer runs.
async fn watch(client: &Client, name: &str) -> Result<()> {
    let line = if std::io::stderr().is_terminal() { ProgressBar::new_spinner() } else { ProgressBar::hidden() };
    let mut warned = HashSet::new();
    let mut printed = (String::new(), Instant::now());
    loop {
        let status = client.pipe_status(name).await?;
        if status.state() != PipeState::Running {
            bail!("pipe {name} is {}: {}", json::enum_name(status.state()), status.error);
        }
        for warning in status.warnings.iter().filter(|warning| !warned.contains(*warning)) {
            line.suspend(|| eprintln!("warning: {}", printable(warning)));
        }
        warned = status.warnings.iter().cloned().collect();
        let text = progress(&status);
        let is_other_phase = text.split(':').next() != printed.0.split(':').next();
        if line.is_hidden() && text != printed.0 && (is_other_phase || printed.1.elapsed() >= PRINT_EVERY) {
            eprintln!("{text}");
            printed = (text.clone(), Instant::now());
        }
        line.set_message(text);
        line.tick();
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

impl Mirror {
    /// Its source has the pipe's name.
    pub fn pipe(&self) -> Pipe {
        let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
        let name = self.name.clone().unwrap_or_else(|| self.into.chars().map(plain).collect());
        let rule = |(index, schema): (usize, &String)| {
            let table = if index == 0 { "%".into() } else { in_backticks(&format!("{schema}_%")) };
            format!("{}.%,{}.{table}", in_backticks(schema), self.into)
        };
        Pipe {
            source: name.clone(),
            name,
            mapping: Vec::from_iter(self.schema.iter().enumerate().map(rule)).join("; "),
            excluded_tables: self.exclude.join("; "),
            upload_policy: self.upload_policy.clone(),
            format: self.format.map_or(0, Into::into),
            drop_tables: self.drop_tables,
            maintenance: Some(Policy::default()),
            ..Pipe::default()
        }
    }

    /// `start` makes the service run the source. Without `--once` this returns only with an error.
    pub async fn execute(self, client: &Client, json: bool, start: impl FnOnce()) -> Result<()> {
        let out = Printer { json };
        let pipe = self.pipe();
        let name = pipe.name.clone();
        if self.forget {
            return super::delete(client, &name, out).await;
        }
        match client.create_pipe(pipe.clone()).await {
            Err(error) if error.reason() == Some("PIPE_EXISTS") => client.update_pipe(pipe).await?,
            created => created?,
        };
        start();
        tokio::select! {
            watched = watch(client, &name) => watched,
            synced = client.sync_pipe(&name), if self.once => show_synced(&synced?, out),
        }
    }
}
