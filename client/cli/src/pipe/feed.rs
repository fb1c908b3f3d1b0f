//! `lakerun pipe feed`.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow::array::RecordBatch;
use lakerun_client::{Acknowledgement, Client};
use serde_json::value::RawValue;
use tokio::sync::mpsc;

use super::columns::{self, Event, Spelling, Spellings};
use super::debezium::{self, Debezium};
use crate::input::json::entries;
use crate::options::{absolute, pair};
use crate::print::Printer;

const MAX_LINE_BYTES: u64 = 64 << 20;
/// Lines that have arrived together, up to this much, go in one message.
const MESSAGE_BYTES: usize = 4 << 20;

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
    /// The position of the first line, where lines have no "_position"
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    first_position: i64,
    /// For Debezium without schemas: decimal(P,S), VariableScaleDecimal, Date, Timestamp, MicroTimestamp, NanoTimestamp,
    /// ZonedTimestamp, Time, MicroTime, NanoTime or bytes
    #[arg(long, value_name = "[TABLE.]COLUMN=TYPE", value_parser = column_type, requires = "debezium")]
    column_type: Vec<(String, Spelling)>,
}

fn column_type(text: &str) -> Result<(String, Spelling)> {
    let (column, name) = pair(text)?;
    Ok((column, debezium::named(&name).context("it is no type that Debezium writes")?))
}

struct Lines {
    debezium: Option<Debezium>,
    table: Option<String>,
    no_spellings: Arc<Spellings>,
    /// That of the next line, unless lines have their own.
    position: i64,
    has_own_positions: bool,
    resume: Option<i64>,
    /// The last position in the input so far.
    last: Option<i64>,
    committed_before: u64,
}

impl Lines {
    fn plain(&mut self, line: &str, mut position: i64) -> Result<Event> {
        let (mut table, mut columns, mut is_placed) = (self.table.clone(), Vec::<(String, _)>::new(), false);
        for (name, value) in entries(serde_json::from_str::<&RawValue>(line)?)? {
            match name.as_str() {
                "_table" => table = serde_json::from_str(value.get()).context("_table is not text")?,
                "_position" => (position, is_placed) = (value.get().parse().context("_position is no integer")?, true),
                _ => columns.push((name, value.to_owned())),
            }
        }
        self.has_own_positions |= is_placed;
        ensure!(is_placed || !self.has_own_positions, "it has no _position");
        let mut names: Vec<_> = columns.iter().map(|(name, _)| name).collect();
        names.sort();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!("the key {:?} appears twice", pair[0]);
        }
        let table = table.context("it has no _table, and there is no --table")?;
        Ok(Event { position, table, columns, spellings: self.no_spellings.clone() })
    }

    /// `None` for a line that is blank, changes nothing, or was committed before.
    fn event(&mut self, line: &[u8]) -> Result<Option<Event>> {
        let (position, text) = (self.position, String::from_utf8_lossy(line));
        self.position = position.checked_add(1).context("the positions have run out")?;
        let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        let read = match &mut self.debezium {
            _ if text.trim().is_empty() => Ok(None),
            _ if std::str::from_utf8(line).is_err() => Err(anyhow::anyhow!("it is not UTF-8")),
            Some(debezium) => debezium.event(text, position),
            None => self.plain(text, position).map(Some),
        };
        let event = match read {
            Ok(event) => event,
            // With no position, it could not be told from a replay.
            Err(why) if self.has_own_positions || text.contains("\"_position\"") => return Err(why),
            Err(why) => Some(Event::bad(position, String::new(), &why, text)?),
        };
        let Some(event) = event else { return Ok(None) };
        self.last = Some(event.position);
        self.committed_before += u64::from(self.last <= self.resume);
        Ok((self.last > self.resume).then_some(event))
    }

    /// Sends what it has whenever the input pauses. What came before a failure is sent too.
    fn read(mut self, input: Box<dyn Read + Send>, to: &mpsc::Sender<Vec<RecordBatch>>) -> Result<Self> {
        let (mut input, mut line, mut events, mut bytes) =
            (BufReader::with_capacity(MESSAGE_BYTES, input), Vec::new(), Vec::new(), 0);
        for number in 1_u64.. {
            line.clear();
            let mut next = || {
                ensure!(
                    (input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64) < MAX_LINE_BYTES,
                    "it has over 64 MiB"
                );
                if line.is_empty() { Ok(None) } else { self.event(&line) }
            };
            let outcome = next().map(|event| events.extend(event)).with_context(|| format!("line {number}"));
            bytes += line.len();
            let pauses = outcome.is_err() || bytes >= MESSAGE_BYTES || !input.buffer().contains(&b'\n');
            if pauses && !events.is_empty() {
                to.blocking_send(columns::batches(&std::mem::take(&mut events))?)?;
                bytes = 0;
            }
            outcome?;
            if line.is_empty() {
                break;
            }
        }
        Ok(self)
    }
}

impl Feed {
    pub(super) async fn execute(self, client: &Client, out: Printer) -> Result<()> {
        let file = self.file.filter(|file| file.as_os_str() != "-");
        let input: Box<dyn Read + Send> = match &file {
            Some(file) => Box::new(std::fs::File::open(file).with_context(|| format!("cannot read {file:?}"))?),
            None => Box::new(std::io::stdin()),
        };
        let path = file.map(|file| absolute(&file)).transpose()?.map(|path| path.to_string_lossy().into_owned());
        let producer = self.producer.or(path).context("standard input needs --producer")?;
        let mut writer = client.open_pipe(&self.pipe, &producer).await?;
        let lines = Lines {
            debezium: self.debezium.then(|| Debezium::new(self.column_type)),
            table: self.table,
            no_spellings: Arc::default(),
            position: self.first_position,
            has_own_positions: false,
            resume: writer.acknowledged(),
            last: None,
            committed_before: 0,
        };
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
        let Lines { last, resume, committed_before, .. } = reading.await??;
        if let Some((last, resume)) = last.zip(resume).filter(|(last, resume)| last < resume) {
            bail!(
                "nothing was sent: the input ends at position {last}, and {producer:?} is at {resume}. Other input needs another --producer"
            );
        }
        if committed_before > 0 {
            eprintln!(
                "note: {committed_before} events were passed over, since {producer:?} has committed their positions"
            );
        }
        out.show(&Acknowledgement { position }, |_| format!("committed up to position {}", super::shown(position)))
    }
}
