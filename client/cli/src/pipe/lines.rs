//! From lines of input to messages of events, without those that were committed before.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, anyhow, ensure};
use arrow::array::RecordBatch;
use lakerun_decoders::events::{Debezium, Event, batches};
use tokio::sync::mpsc;

use super::plain::Plain;

const MAX_LINE_BYTES: u64 = 64 << 20;
/// Lines that have arrived together, up to this much, go in one message.
const MESSAGE_BYTES: usize = 4 << 20;

pub enum Decoder {
    Plain(Plain),
    Debezium(Debezium),
}

pub struct Lines {
    pub decoder: Decoder,
    /// That of the next line, unless lines have their own.
    position: i64,
    /// Why a line's number cannot stand for its position, if it cannot.
    numbering_refusal: Option<String>,
    resume: Option<i64>,
    /// The last position in the input so far.
    pub last: Option<i64>,
    pub committed_before: u64,
}

impl Lines {
    /// Events up to `resume` are passed over.
    pub fn new(decoder: Decoder, first_position: i64, numbering_refusal: Option<String>, resume: Option<i64>) -> Self {
        Self { decoder, position: first_position, numbering_refusal, resume, last: None, committed_before: 0 }
    }

    pub fn has_own_positions(&self) -> bool {
        matches!(&self.decoder, Decoder::Plain(plain) if plain.has_own_positions)
    }

    /// `None` for a line that is blank, changes nothing, or was committed before.
    fn event(&mut self, line: &[u8]) -> Result<Option<Event>> {
        let position = self.position;
        self.position = position.checked_add(1).context("the positions have run out")?;
        let text = String::from_utf8_lossy(line);
        let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        let read = match &mut self.decoder {
            _ if text.trim().is_empty() => Ok(None),
            _ if std::str::from_utf8(line).is_err() => Err(anyhow!("it is not UTF-8")),
            Decoder::Debezium(debezium) => debezium.event(text, position),
            Decoder::Plain(plain) => plain.event(text, position).map(Some),
        };
        let event = match (read, &self.decoder) {
            (Ok(None), _) => return Ok(None),
            (Ok(Some(event)), _) => event,
            // With no position, it could not be told from a replay.
            (Err(why), Decoder::Plain(plain)) if plain.expects_position(text) => return Err(why),
            (Err(why), _) => Event::bad(position, String::new(), &why, text)?,
        };
        if let Some(refusal) = &self.numbering_refusal {
            ensure!(self.has_own_positions(), "{refusal}");
        }
        self.last = Some(event.position);
        self.committed_before += u64::from(self.last <= self.resume);
        Ok((self.last > self.resume).then_some(event))
    }

    /// Sends what it has whenever the input pauses. What came before a failure is sent too.
    pub fn read(mut self, input: Box<dyn Read + Send>, to: &mpsc::Sender<Vec<RecordBatch>>) -> Result<Self> {
        let mut input = BufReader::with_capacity(MESSAGE_BYTES, input);
        let mut line = Vec::new();
        let mut events = Vec::new();
        let mut bytes = 0;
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
                to.blocking_send(batches(&std::mem::take(&mut events))?)?;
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
