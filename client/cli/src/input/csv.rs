//! CSV with a header row. An empty field is null.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use arrow::array::{RecordBatch, StringArray};
use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use csv::StringRecord;
use lakerun_decoders::shape::{Members, Shape, convert, is_verbatim};

use super::dialect::{Dialect, is_blank};
use super::spelling::{COMMA, DateOrder, Doubt, POINT, Readings, Spelling};
use super::text::{Position, TextFile};
use super::{BATCH_BYTES, BATCH_ROWS, Emit, InputOptions};

pub struct Csv {
    file: TextFile,
    dialect: Dialect,
    keeps_empty_rows: bool,
    /// From `--null`.
    nulls: Vec<String>,
    trims: bool,
    width: usize,
    columns: HashMap<String, Column>,
    /// The orders that some column's dates prove.
    pub date_orders: Vec<DateOrder>,
}

struct Column {
    at: usize,
    spelling: Spelling,
    /// Another spelling fits as well, and would give other values.
    doubt: Option<Doubt>,
    /// The first value that is no number, if most are.
    stray: Option<Doubt>,
}

/// The value that all of `values` have.
fn agreed<T: Copy + PartialEq>(values: &[T]) -> Option<T> {
    values.first().copied().filter(|first| values.iter().all(|value| value == first))
}

impl Csv {
    /// Adds the file's columns to `members`.
    pub fn inspect(file: TextFile, options: &InputOptions, members: &mut Members) -> Result<Self> {
        let dialect = Dialect::find(&file, options.delimiter, options.skip_lines)?;
        let keeps_empty_rows = options.keep_empty_rows;
        let mut csv = Self {
            file,
            dialect,
            keeps_empty_rows,
            nulls: options.nulls.clone(),
            trims: options.trim,
            width: 0,
            columns: HashMap::new(),
            date_orders: vec![],
        };
        let (usual, usual_mark) = if dialect.delimiter == b';' { (COMMA, ',') } else { (POINT, '.') };
        let mut names = Vec::new();
        let mut readings = Vec::new();
        csv.each_record(|record, line, _| {
            if names.is_empty() {
                names = record.iter().map(|name| name.trim().to_owned()).collect();
                readings = vec![Readings::default(); names.len()];
                let is_title = names.len() > 2 && names.iter().filter(|name| !name.is_empty()).count() == 1;
                ensure!(
                    !is_title,
                    "line {line} names one column of {}; --skip-lines skips lines above the header",
                    names.len()
                );
                if dialect.titles > 0 {
                    eprintln!(
                        "note: {:?}: line {line} is the header, and what is above it is left out (--skip-lines)",
                        csv.file.name
                    );
                }
                return Ok(());
            }
            for (field, column) in record.iter().zip(&mut readings) {
                csv.value_of(field).into_iter().for_each(|text| column.observe(text.trim(), line, usual_mark));
            }
            Ok(())
        })?;
        csv.width = names.len();

        let is_allowed = |spelling| match spelling {
            Spelling::Number(mark) => options.decimal_mark.is_none_or(|given| given == mark),
            Spelling::Date(order) => options.date_order.is_none_or(|given| given == order),
        };
        // Between commas, "1,2" is as likely a list. It is a number only if a flag or the table says so.
        let shape = |column: &Readings, spelling| match spelling {
            COMMA if dialect.delimiter == b',' && options.decimal_mark.is_none() => Shape::Text,
            _ => column.shape(spelling),
        };
        let mut marks = Vec::new();
        for column in &readings {
            match column.best(is_allowed)[..] {
                [only] if shape(column, only) == Shape::Text => {}
                [Spelling::Date(order)] => csv.date_orders.push(order),
                [mark] => marks.push(mark),
                _ => {}
            }
        }
        for (at, (name, column)) in names.into_iter().zip(readings).enumerate() {
            if name.is_empty() && column.shape(POINT) == Shape::Null {
                continue;
            }
            let (spelling, doubt) = match (&column.best(is_allowed)[..], agreed(&marks)) {
                ([POINT, COMMA, ..], Some(mark)) => (mark, None),
                ([POINT, COMMA, ..], None) => (usual, column.number_doubt.clone()),
                ([first @ Spelling::Date(_), _], _) => (*first, column.date_doubt.clone()),
                (best, _) => (best.first().copied().unwrap_or(POINT), None),
            };
            let name = if name.is_empty() { format!("column_{}", at + 1) } else { name };
            members.entry(&name).widen(shape(&column, spelling));
            let twin = csv.columns.insert(name.clone(), Column { at, spelling, doubt, stray: column.stray_value() });
            ensure!(twin.is_none(), "the header has the column {name:?} twice");
        }
        Ok(csv)
    }

    /// `None` for a null.
    fn value_of<'a>(&self, field: &'a str) -> Option<&'a str> {
        let text = if self.trims { field.trim() } else { field };
        (!text.is_empty() && !self.nulls.iter().any(|null| null == text.trim())).then_some(text)
    }

    /// What keeps a column of mostly numbers from being one.
    pub fn stray_value(&self, column: &str) -> Option<&Doubt> {
        self.columns.get(column)?.stray.as_ref()
    }

    pub fn has_columns(&self) -> bool {
        !self.columns.is_empty()
    }

    pub fn delimiter(&self) -> u8 {
        self.dialect.delimiter
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.columns.contains_key(name)
    }

    /// Refuses to guess at a column that does not stay text. `date_orders` are those of all files.
    pub fn settle(&mut self, schema: &Schema, date_orders: &[DateOrder]) -> Result<()> {
        let order = agreed(&self.date_orders).or(agreed(date_orders));
        for field in schema.fields().iter().filter(|field| !is_verbatim(field)) {
            let Some(column) = self.columns.get_mut(field.name()) else { continue };
            let Some(Doubt { line, value }) = &column.doubt else { continue };
            let (cause, flag) = match (column.spelling, order) {
                (Spelling::Date(_), Some(order)) => {
                    column.spelling = Spelling::Date(order);
                    continue;
                }
                (Spelling::Date(_), None) => ("its day or its month first", "--date-order day-first or month-first"),
                _ => ("a decimal mark or a thousands separator", "--decimal-mark point or comma"),
            };
            let name = field.name();
            bail!("line {line}, column {name:?}: {value:?} may have {cause}, and no other value tells: set {flag}");
        }
        Ok(())
    }

    /// Visits the header and then each row, with its line.
    fn each_record(&self, mut visit: impl FnMut(&StringRecord, u64, &Position) -> Result<()>) -> Result<()> {
        let mut titles = self.dialect.titles;
        let mut width = None;
        self.dialect.records(&self.file, u64::MAX, |record, line, position| {
            let fields = record.len();
            // In a file of one column, only `""` can say null.
            let is_null = (fields == 1 && record[0].is_empty()) || self.keeps_empty_rows;
            if is_blank(record) && !(is_null && width == Some(fields)) {
                return Ok(true);
            } else if titles > 0 {
                titles -= 1;
                return Ok(true);
            }
            let width = *width.get_or_insert(fields);
            ensure!(
                fields == width,
                "line {line}, column {}: the line has {fields} fields, and the header has {width}; see --delimiter and --skip-lines",
                fields.min(width) + 1
            );
            visit(record, line, position).map(|()| true)
        })
    }

    /// The line on which a row starts. The first row is 0.
    pub fn line_of(&self, row: u64) -> Result<Option<u64>> {
        let mut records = 0..;
        let mut found = None;
        self.each_record(|_, line, _| {
            found = found.or((records.next() == Some(row + 1)).then_some(line));
            Ok(())
        })?;
        Ok(found)
    }

    pub fn read(&self, schema: &SchemaRef, emit: Emit) -> Result<()> {
        let mut rows = Vec::new();
        let mut bytes = 0;
        let mut is_header = true;
        self.each_record(|record, _, position| {
            ensure!(record.len() == self.width, "the file changed while it was being read");
            if !std::mem::take(&mut is_header) {
                rows.push(record.clone());
                bytes += record.as_slice().len() + 8 * schema.fields().len();
            }
            if bytes >= BATCH_BYTES || rows.len() >= BATCH_ROWS {
                bytes = 0;
                emit(self.batch(&std::mem::take(&mut rows), schema)?, position.get()?)?;
            }
            Ok(())
        })?;
        emit(self.batch(&rows, schema)?, self.file.path.metadata()?.len())
    }

    fn batch(&self, rows: &[StringRecord], schema: &SchemaRef) -> Result<RecordBatch> {
        let column = |field: &FieldRef| {
            let Some(column) = self.columns.get(field.name()) else {
                return convert(StringArray::new_null(rows.len()), field.data_type());
            };
            let is_verbatim = is_verbatim(field);
            // Padding around a number, date or boolean is not part of it. Text keeps its own.
            let value = |row| -> Option<Cow<'_, str>> {
                let text = self.value_of(StringRecord::get(row, column.at)?)?;
                let standard = || column.spelling.standard(text.trim()).unwrap_or(text.trim().into());
                Some(if is_verbatim { text.into() } else { standard() })
            };
            convert(rows.iter().map(value).collect(), field.data_type())
        };
        Ok(RecordBatch::try_new(schema.clone(), schema.fields().iter().map(column).collect::<Result<_>>()?)?)
    }
}
