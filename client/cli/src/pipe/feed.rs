//! `lakerun pipe feed`.

use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use lakerun_base::envelope::is_reserved;
use lakerun_client::{Acknowledgement, Client};
use lakerun_decoders::events::{Debezium, Placeholder, Spelling};
use tokio::sync::mpsc;

use super::lines::{Decoder, Lines};
use super::notes;
use super::plain::Plain;
use crate::options::{absolute, pair};
use crate::print::{Printer, warn};
use crate::unused::no_effect;

#[derive(clap::Args)]
pub struct Feed {
    pipe: String,
    /// One event on each line [default: standard input]
    file: Option<PathBuf>,
    /// The name under which positions are kept. Other input needs another name [default: the file's path]
    #[arg(long, value_name = "NAME", required_unless_present = "file")]
    producer: Option<String>,
    /// The lines are Debezium's change events, each with or without its key and a tab before it
    #[arg(long)]
    debezium: bool,
    /// The source table of lines that have no "_table", such as src.emp
    #[arg(long, value_name = "NAME", conflicts_with = "debezium")]
    table: Option<String>,
    /// A key, such as _time or _op, that is the source's own column and no part of the envelope
    #[arg(long, value_name = "NAME", conflicts_with = "debezium")]
    source_column: Vec<String>,
    /// The position of the first line, where lines have no "_position". Standard input needs it once the producer has
    /// committed anything [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    first_position: Option<i64>,
    /// For Debezium without schemas: decimal(P,S), VariableScaleDecimal, Date, Timestamp, MicroTimestamp, NanoTimestamp,
    /// ZonedTimestamp, Time, MicroTime, NanoTime or bytes
    #[arg(long, value_name = "[TABLE.]COLUMN=TYPE", value_parser = column_type, requires = "debezium")]
    column_type: Vec<(String, Spelling)>,
    /// The connector's unavailable.value.placeholder, as text or hex:BYTES [default: __debezium_unavailable_value]
    #[arg(long, value_name = "TEXT", value_parser = Placeholder::parse, requires = "debezium")]
    unavailable_value_placeholder: Option<Placeholder>,
}

fn column_type(text: &str) -> Result<(String, Spelling)> {
    let (column, name) = pair(text)?;
    Ok((column, Spelling::named(&name).context("it is no type that Debezium writes")?))
}

fn ask_for_first_position(producer: &str, acknowledged: Option<i64>) -> String {
    let advice = match acknowledged {
        Some(last) => format!(
            "It is at position {last}. Give --first-position {} if the input goes on right after that line, or the \
             first line's earlier position if it starts again",
            last.saturating_add(1)
        ),
        None => "Send the same input again, with --first-position 1 or whatever it was before".into(),
    };
    format!(
        "{producer:?} has committed events, and this input has no positions that would tell new events from replays. \
         {advice}"
    )
}

impl Feed {
    fn decoder(&self) -> Decoder {
        if self.debezium {
            let placeholder = self.unavailable_value_placeholder.clone().unwrap_or_default();
            return Decoder::Debezium(Debezium::new(self.column_type.clone()).with_placeholder(placeholder));
        }
        for name in self.source_column.iter().filter(|name| !is_reserved(name)) {
            no_effect(&format!("--source-column {name}"), "the envelope has no such key");
        }
        Decoder::Plain(Plain::new(self.table.clone(), self.source_column.clone()))
    }

    fn warn_of_unused_flags(&self, lines: &Lines) {
        match &lines.decoder {
            Decoder::Plain(plain) => plain.warn_of_unused_flags(),
            Decoder::Debezium(debezium) => {
                for name in debezium.unused_types() {
                    no_effect(&format!("--column-type {name}"), "no event without a schema has that column");
                }
            }
        }
        if self.first_position.is_some() && lines.has_own_positions() {
            no_effect("--first-position", "the lines have a _position");
        }
    }

    pub(super) async fn execute(self, client: &Client, out: Printer) -> Result<()> {
        let file = self.file.as_deref().filter(|file| file.as_os_str() != "-");
        let input: Box<dyn Read + Send> = match file {
            Some(file) => Box::new(std::fs::File::open(file).with_context(|| format!("cannot read {file:?}"))?),
            None => Box::new(std::io::stdin()),
        };
        let path = file.map(absolute).transpose()?.map(|path| path.to_string_lossy().into_owned());
        let producer = self.producer.clone().or(path).context("standard input needs --producer")?;
        let mut writer = client.open_pipe(&self.pipe, &producer).await?;
        let resume = writer.acknowledged();
        let status = client.pipe_status(&self.pipe).await?;
        warn(&status.warnings);

        // A file starts with the same line each time. Standard input and named pipes may start anywhere.
        let knows_start = self.first_position.is_some() || file.is_some_and(|file| file.is_file());
        // A table can be ahead of the acknowledgement, if a commit of several tables was cut short.
        let tables = notes::producer_in(&status, &producer).tables;
        let has_committed = resume.is_some() || tables.iter().any(|table| table.position.is_some());
        let numbering_refusal = (has_committed && !knows_start).then(|| ask_for_first_position(&producer, resume));
        // Debezium's events never have positions, so nothing is taken from the input first.
        if let Some(refusal) = numbering_refusal.as_ref().filter(|_| self.debezium) {
            writer.finish().await?;
            bail!("{refusal}");
        }

        let lines = Lines::new(self.decoder(), self.first_position.unwrap_or(1), numbering_refusal, resume);
        let (to, mut messages) = mpsc::channel(1);
        let reading = tokio::task::spawn_blocking(move || lines.read(input, &to));
        loop {
            tokio::select! {
                batches = messages.recv() => match batches {
                    Some(batches) => writer.send(&batches).await?,
                    None => break,
                },
                waited = writer.wait() => waited?,
            }
        }
        let position = writer.finish().await?;
        let lines = reading.await??;
        if let Some((last, resume)) = lines.last.zip(resume).filter(|(last, resume)| last < resume) {
            bail!(
                "nothing was sent: the input ends at position {last}, and {producer:?} is at {resume}. Other input needs another --producer"
            );
        }
        if lines.last.is_some() {
            self.warn_of_unused_flags(&lines);
        }
        if let count @ 1.. = lines.committed_before {
            eprintln!("note: {count} events were passed over, since {producer:?} has committed their positions");
        }
        // Everything is committed, so a failure here is not the feed's.
        if let Ok(after) = client.pipe_status(&self.pipe).await {
            notes::show_changes(&status, &after, &producer);
        }
        out.show(&Acknowledgement { position }, |_| format!("committed up to position {}", super::shown(position)))
    }
}
