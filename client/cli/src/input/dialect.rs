//! The records of a CSV file, its delimiter, and where its header is.

use std::cell::Cell;
use std::cmp::Reverse;
use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;
use lakerun_decoders::shape::Shape;

use super::text::{Position, TextFile};

const DELIMITERS: &[u8] = b",;\t|";
/// Follows the file's last line. It is a record of its own unless a quote was left open.
const END_MARK: &str = "\0";
const SAMPLE_RECORDS: usize = 100;
const SAMPLE_BYTES: u64 = 1 << 20;

pub fn delimiter(text: &str) -> Result<u8> {
    match text.as_bytes() {
        b"\\t" | b"tab" => Ok(b'\t'),
        [byte] => Ok(*byte),
        _ => bail!("it must be one ASCII character, or tab"),
    }
}

#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    skip_lines: usize,
    /// Records above the header, after those lines, that are not blank.
    pub titles: usize,
}

/// Hands out a line at a time. The CSV reader's own count of lines is off after CRLF and blank lines.
struct Lines<'a, R> {
    text: R,
    current: &'a Cell<u64>,
    is_at_start: bool,
}

impl<R: BufRead> Read for Lines<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        let text = self.text.fill_buf()?;
        let text = &text[..text.len().min(out.len())];
        let line = text.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
        let count = line.len();
        out[..count].copy_from_slice(line);
        self.current.set(self.current.get() + u64::from(self.is_at_start && count > 0));
        self.is_at_start = line.ends_with(b"\n");
        self.text.consume(count);
        Ok(count)
    }
}

pub fn is_blank(record: &StringRecord) -> bool {
    record.as_slice().trim().is_empty()
}

/// A record among a file's first.
struct Sampled {
    record: StringRecord,
    follows_blank: bool,
}

impl Sampled {
    fn filled(&self) -> usize {
        self.record.iter().filter(|field| !field.trim().is_empty()).count()
    }

    /// Text in the first field alone. `a,` may as well be a header with an unnamed column.
    fn is_title(&self) -> bool {
        self.filled() == 1 && !self.record[0].trim().is_empty() && self.record.len() != 2
    }

    fn could_be_header(&self) -> bool {
        self.filled() > 1 && Shape::of_text(self.record[0].trim()) == Shape::Text
    }
}

/// Where the header is, if what is above it can only be a title: lone texts, or narrower rows and then a blank one.
fn count_titles(rows: &[Sampled]) -> usize {
    let is_header = |at: usize| {
        let above = &rows[..at];
        let header = &rows[at];
        let below = &rows[at + 1..];
        let fitting = below.iter().filter(|row| row.record.len() == header.record.len()).count();
        let is_set_apart = header.follows_blank
            && header.record.iter().all(|name| Shape::of_text(name.trim()) == Shape::Text)
            && above.iter().all(|row| row.filled() < header.filled())
            && (above[0].filled() == 1 || above[0].record.len() < header.record.len());
        header.could_be_header() && 2 * fitting > below.len() && (is_set_apart || above.iter().all(Sampled::is_title))
    };
    (1..rows.len()).find(|at| is_header(*at)).unwrap_or(0)
}

impl Dialect {
    /// What is not given is found from the first records. With `skip_lines`, no title is looked for.
    pub fn find(file: &TextFile, delimiter: Option<u8>, skip_lines: Option<usize>) -> Result<Self> {
        let mut start = Self { delimiter: b',', skip_lines: skip_lines.unwrap_or(0), titles: 0 };
        let mut lines = file.open()?.0.lines().enumerate().skip(start.skip_lines);
        let (at, first) = lines
            .find(|(_, line)| !line.as_ref().is_ok_and(|line| line.trim().is_empty()))
            .context("the file has no header")?;
        let delimiters = match first?.trim_matches('"').as_bytes() {
            // Excel's way to declare it.
            [b's', b'e', b'p', b'=', declared] => {
                start.skip_lines = at + 1;
                vec![*declared]
            }
            _ => delimiter.map_or(DELIMITERS.into(), |given| vec![given]),
        };
        let judge = |delimiter| {
            let mut dialect = Self { delimiter, ..start };
            let rows = dialect.sample(file);
            dialect.titles = if skip_lines.is_none() { count_titles(&rows) } else { 0 };
            let widths = || rows[dialect.titles..].iter().map(|row| row.record.len());
            let width = widths().next().unwrap_or(0);
            let misfits = widths().filter(|other| *other != width).count();
            ((width < 2, if width < 2 { 0 } else { misfits }, dialect.titles, Reverse(width)), dialect)
        };
        Ok(delimiters.into_iter().map(judge).min_by_key(|(rank, _)| *rank).map_or(start, |(_, dialect)| dialect))
    }

    fn sample(&self, file: &TextFile) -> Vec<Sampled> {
        let mut rows = Vec::new();
        let mut next_line = 0;
        // A fault is reported when the whole file is read.
        let _ = self.records(file, SAMPLE_BYTES, |record, line, _| {
            if !is_blank(record) {
                rows.push(Sampled { record: record.clone(), follows_blank: line > next_line });
                next_line = line + 1 + record.as_slice().matches('\n').count() as u64;
            }
            Ok(rows.len() < SAMPLE_RECORDS)
        });
        rows
    }

    /// Visits each record with the line that it starts on, until `visit` returns false.
    pub fn records(
        &self,
        file: &TextFile,
        most_bytes: u64,
        mut visit: impl FnMut(&StringRecord, u64, &Position) -> Result<bool>,
    ) -> Result<()> {
        let (mut text, position) = file.open()?;
        for _ in 0..self.skip_lines {
            text.skip_until(b'\n')?;
        }
        let text = text.take(most_bytes).chain(&b"\n"[..]).chain(END_MARK.as_bytes());
        let current = Cell::new(self.skip_lines as u64);
        let text = Lines { text, current: &current, is_at_start: true };
        let mut reader =
            csv::ReaderBuilder::new().delimiter(self.delimiter).has_headers(false).flexible(true).from_reader(text);
        let mut record = StringRecord::new();
        let mut line = 0;
        while reader.read_record(&mut record)? && record.as_slice() != END_MARK {
            // Lines that end in a lone CR are counted by their records.
            line = current.get().saturating_sub(record.as_slice().matches('\n').count() as u64).max(line + 1);
            ensure!(
                !record.as_slice().ends_with(END_MARK),
                "line {line}, column {}: a quote is never closed",
                record.len()
            );
            if !visit(&record, line, &position)? {
                break;
            }
        }
        Ok(())
    }
}
