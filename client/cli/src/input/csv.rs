//! CSV with a header row. An empty field is null.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use arrow::array::{RecordBatch, StringArray};
use arrow::datatypes::SchemaRef;
use csv::StringRecord;

use super::shape::{Members, Shape, convert};
use super::text::TextFile;
use super::{BATCH_BYTES, BATCH_ROWS, Emit};

const DELIMITERS: &[u8] = b"|\t;,";
/// Follows the file's last line. It is a record of its own unless a quote was left open.
const END_MARK: &str = "\0";

pub fn delimiter(text: &str) -> Result<u8> {
    match text.as_bytes() {
        b"\\t" | b"tab" => Ok(b'\t'),
        [byte] => Ok(*byte),
        _ => bail!("it must be one ASCII character, or tab"),
    }
}

pub struct Csv {
    file: TextFile,
    delimiter: u8,
    skip_lines: usize,
    width: usize,
    /// Each column's position, and whether its numbers have decimal commas.
    columns: HashMap<String, (usize, bool)>,
}

/// Padding around a number, date or boolean is not part of it. Text keeps its own.
fn cleaned(field: &str, decimal_comma: bool) -> Cow<'_, str> {
    if decimal_comma { field.trim().replace(',', ".").into() } else { field.trim().into() }
}

impl Csv {
    /// Adds the file's columns to `members`.
    pub fn inspect(file: TextFile, delimiter: Option<u8>, skip_lines: usize, members: &mut Members) -> Result<Self> {
        let mut csv = Self { file, delimiter: b',', skip_lines, width: 0, columns: HashMap::new() };
        let mut lines = csv.file.open()?.0.lines().enumerate().skip(skip_lines);
        let (at, first) = lines
            .find(|(_, line)| !line.as_ref().is_ok_and(|line| line.trim().is_empty()))
            .context("the file has no header")?;
        let first = first?;
        csv.delimiter = match first.trim_matches('"').as_bytes() {
            // Excel's way to declare it.
            [b's', b'e', b'p', b'=', declared] => {
                csv.skip_lines = at + 1;
                *declared
            }
            _ => {
                let header: String = first.split('\r').next().unwrap_or_default().split('"').step_by(2).collect();
                let count = |delimiter: &u8| header.bytes().filter(|byte| byte == delimiter).count();
                delimiter.or(DELIMITERS.iter().copied().max_by_key(count)).unwrap_or(b',')
            }
        };

        let (mut names, mut shapes) = (Vec::new(), Vec::new());
        let may_have_decimal_commas = csv.delimiter == b';';
        csv.each_record(|record, _| {
            if names.is_empty() {
                names = record.iter().map(|name| name.trim().to_owned()).collect();
                shapes = vec![(Shape::Null, Shape::Null); names.len()];
                let is_title = names.len() > 2 && names.iter().filter(|name| !name.is_empty()).count() == 1;
                ensure!(
                    !is_title,
                    "the header names one column of {}; --skip-lines skips lines above the header",
                    names.len()
                );
                return Ok(());
            }
            for (field, (plain, with_commas)) in record.iter().zip(&mut shapes).filter(|(field, _)| !field.is_empty()) {
                if *plain != Shape::Text {
                    plain.widen(Shape::of_text(field.trim()));
                }
                if may_have_decimal_commas && *with_commas != Shape::Text {
                    let number = Shape::of_number(&cleaned(field, true)).filter(|_| !field.contains('.'));
                    with_commas.widen(number.unwrap_or(Shape::Text));
                }
            }
            Ok(())
        })?;
        csv.width = names.len();
        let mut seen = HashSet::new();
        for (at, (name, (plain, with_commas))) in names.into_iter().zip(shapes).enumerate() {
            if name.is_empty() && plain == Shape::Null {
                continue;
            }
            let name = if name.is_empty() { format!("column_{}", at + 1) } else { name };
            ensure!(seen.insert(name.clone()), "the header has the column {name:?} twice");
            let decimal_comma = plain == Shape::Text && with_commas == Shape::Double;
            members.entry(&name).widen(if decimal_comma { with_commas } else { plain });
            csv.columns.insert(name, (at, decimal_comma));
        }
        Ok(csv)
    }

    /// Visits the header and then each row, with the bytes read so far. Blank lines are not rows.
    fn each_record(&self, mut visit: impl FnMut(&StringRecord, &dyn Fn() -> Result<u64>) -> Result<()>) -> Result<()> {
        let (mut text, position) = self.file.open()?;
        for _ in 0..self.skip_lines {
            text.skip_until(b'\n')?;
        }
        let text = text.chain(&b"\n"[..]).chain(END_MARK.as_bytes());
        let mut reader =
            csv::ReaderBuilder::new().delimiter(self.delimiter).has_headers(false).flexible(true).from_reader(text);
        let (mut record, mut width) = (StringRecord::new(), None);
        while reader.read_record(&mut record)? && record.as_slice() != END_MARK {
            let line = record.position().map_or(0, csv::Position::line) + self.skip_lines as u64;
            ensure!(!record.as_slice().ends_with(END_MARK), "a quote in line {line} is never closed");
            if record.as_slice().trim().is_empty() && width != Some(record.len()) {
                continue;
            }
            let (fields, width) = (record.len(), *width.get_or_insert(record.len()));
            ensure!(
                fields == width,
                "line {line} has {fields} fields, and the header has {width}; see --delimiter and --skip-lines"
            );
            visit(&record, &|| position.get())?;
        }
        Ok(())
    }

    pub fn read(&self, schema: &SchemaRef, emit: Emit) -> Result<()> {
        let (mut rows, mut bytes, mut is_header) = (Vec::new(), 0, true);
        self.each_record(|record, position| {
            ensure!(record.len() == self.width, "the file changed while it was being read");
            if !std::mem::take(&mut is_header) {
                rows.push(record.clone());
                bytes += record.as_slice().len() + 8 * schema.fields().len();
            }
            if bytes >= BATCH_BYTES || rows.len() >= BATCH_ROWS {
                bytes = 0;
                emit(self.batch(&std::mem::take(&mut rows), schema)?, position()?)?;
            }
            Ok(())
        })?;
        emit(self.batch(&rows, schema)?, self.file.path.metadata()?.len())
    }

    fn batch(&self, rows: &[StringRecord], schema: &SchemaRef) -> Result<RecordBatch> {
        let column = |field: &arrow::datatypes::FieldRef| {
            let Some(&(at, decimal_comma)) = self.columns.get(field.name()) else {
                return convert(StringArray::new_null(rows.len()), field.data_type());
            };
            let is_verbatim = super::shape::is_verbatim(field);
            let value = |row| -> Option<Cow<'_, str>> {
                let text = StringRecord::get(row, at).filter(|text| !text.is_empty())?;
                Some(if is_verbatim { text.into() } else { cleaned(text, decimal_comma) })
            };
            convert(rows.iter().map(value).collect(), field.data_type())
        };
        Ok(RecordBatch::try_new(schema.clone(), schema.fields().iter().map(column).collect::<Result<_>>()?)?)
    }
}
