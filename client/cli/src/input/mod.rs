//! The files that commands read.

mod columnar;
mod csv;
mod dialect;
mod find;
mod folders;
pub(crate) mod json;
mod remote;
mod spelling;
mod text;

use std::fs::File;
use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use futures::Stream;
use indicatif::ProgressBar;
use lakerun_client::{Mode, Run};
use lakerun_decoders::shape::{Members, Shape, is_verbatim};
use tokio::sync::mpsc;

use self::spelling::Doubt;
use crate::unused::no_effect;

/// About what one batch holds.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_ROWS: usize = 1 << 16;
const PANDAS_INDEX: &str = "__index_level_0__";

/// Takes a batch, and the number of the file's bytes that have been read so far.
type Emit<'a> = &'a mut dyn FnMut(RecordBatch, u64) -> Result<()>;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum InputFormat {
    Parquet,
    Arrow,
    Csv,
    Jsonl,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Input options")]
pub struct InputOptions {
    /// The files' format [default: by content and extension]
    #[arg(long, value_name = "FORMAT")]
    input_format: Option<InputFormat>,
    /// The encoding of text files, such as windows-1252 [default: UTF-8, UTF-16 or Windows-1252, by content]
    #[arg(long, value_name = "NAME", value_parser = text::encoding)]
    encoding: Option<&'static encoding_rs::Encoding>,
    /// What separates CSV fields [default: a comma, semicolon, tab or bar, by content]
    #[arg(long, value_name = "CHARACTER", value_parser = dialect::delimiter)]
    delimiter: Option<u8>,
    /// Lines above a CSV file's header [default: any title]
    #[arg(long, value_name = "N")]
    skip_lines: Option<usize>,
    /// What separates a CSV number's fraction [default: by content]
    #[arg(long, value_name = "MARK")]
    decimal_mark: Option<spelling::DecimalMark>,
    /// How to read a CSV date such as 01/02/2026 [default: by content]
    #[arg(long, value_name = "ORDER")]
    date_order: Option<spelling::DateOrder>,
    /// A column of CSV or JSON files that stays text, whatever it holds
    #[arg(long, value_name = "NAME")]
    text_column: Vec<String>,
    /// Keep CSV rows whose fields are all empty, as rows of nulls
    #[arg(long)]
    keep_empty_rows: bool,
    /// A CSV value that stands for null, such as NA
    #[arg(long = "null", value_name = "TEXT", allow_hyphen_values = true)]
    nulls: Vec<String>,
    /// Take the spaces off both ends of CSV text
    #[arg(long)]
    trim: bool,
    /// A column of the files to leave out
    #[arg(long, value_name = "NAME")]
    exclude_column: Vec<String>,
}

impl InputOptions {
    /// Warns of each flag that applies to none of `inputs`, which may be empty.
    pub fn warn_of_unused_flags(&self, inputs: &[Inputs]) {
        let readers = || inputs.iter().flat_map(|inputs| &inputs.files).map(|file| &file.reader);
        let csvs = || readers().filter_map(|reader| if let Reader::Csv(csv) = reader { Some(csv) } else { None });
        let has_csv = csvs().next().is_some();
        let has_text = has_csv || readers().any(|reader| matches!(reader, Reader::Json(_)));
        let has_folders =
            inputs.iter().flat_map(|inputs| &inputs.files).any(|it| it.file.folders.names().next().is_some());
        let flags = [
            ("--input-format", self.input_format.is_some(), !inputs.is_empty(), "there is no input"),
            ("--encoding", self.encoding.is_some(), has_text, "no input is CSV or JSON"),
            ("--text-column", !self.text_column.is_empty(), has_text || has_folders, "no input is CSV or JSON"),
            ("--delimiter", self.delimiter.is_some(), has_csv, "no input is CSV"),
            ("--skip-lines", self.skip_lines.is_some(), has_csv, "no input is CSV"),
            ("--decimal-mark", self.decimal_mark.is_some(), has_csv, "no input is CSV"),
            ("--date-order", self.date_order.is_some(), has_csv, "no input is CSV"),
            ("--keep-empty-rows", self.keep_empty_rows, has_csv, "no input is CSV"),
            ("--null", !self.nulls.is_empty(), has_csv, "no input is CSV"),
            ("--trim", self.trim, has_csv, "no input is CSV"),
            ("--exclude-column", !self.exclude_column.is_empty(), !inputs.is_empty(), "there is no input"),
        ];
        for (flag, is_given, applies, why) in flags {
            if is_given && !applies {
                no_effect(flag, why);
            }
        }
        if has_csv && self.delimiter.is_some_and(|given| csvs().all(|csv| csv.delimiter() != given)) {
            no_effect("--delimiter", "a sep= line gives another");
        }
    }
}

enum Reader {
    Parquet(SchemaRef),
    Arrow(SchemaRef),
    Csv(csv::Csv),
    Json(text::TextFile),
}

struct Input {
    file: find::Found,
    bytes: u64,
    reader: Reader,
    /// It has neither rows nor columns, like the file that a failed export leaves.
    is_blank: bool,
    /// From `--exclude-column`.
    excluded: Vec<String>,
}

impl Input {
    fn inspect(mut file: find::Found, options: &InputOptions, columns: &mut Members) -> Result<Self> {
        let path = file.path();
        let text = || text::TextFile::new(path, &file.name, options.encoding);
        let mut json_records = 0;
        let reader = match options.input_format.map_or_else(|| format_of(&file, text), Ok)? {
            InputFormat::Parquet => Reader::Parquet(columnar::parquet_schema(path)?),
            InputFormat::Arrow => Reader::Arrow(columnar::arrow_schema(path)?),
            InputFormat::Csv => Reader::Csv(csv::Csv::inspect(text()?, options, columns)?),
            InputFormat::Jsonl => {
                let text = text()?;
                json_records = json::inspect(&text, columns)?;
                Reader::Json(text)
            }
        };
        let bytes = path.metadata()?.len();
        let mut own_json = Members::default();
        if let (Reader::Json(json_text), Some(_)) = (&reader, file.folders.names().next()) {
            json::inspect(json_text, &mut own_json)?;
        }
        file.folders.forget(|name| match &reader {
            Reader::Parquet(schema) | Reader::Arrow(schema) => schema.column_with_name(name).is_some(),
            Reader::Csv(csv) => csv.has_column(name),
            Reader::Json(_) => own_json.has(name),
        });
        let is_blank = match &reader {
            Reader::Parquet(schema) | Reader::Arrow(schema) => schema.fields().is_empty(),
            Reader::Csv(csv) => !csv.has_columns(),
            Reader::Json(_) => json_records == 0,
        };
        Ok(Self { bytes, file, reader, is_blank, excluded: options.exclude_column.clone() })
    }

    /// The indices of the columns that are not left out.
    fn kept_of(&self, schema: &Schema) -> Vec<usize> {
        (0..schema.fields().len()).filter(|at| !self.excluded.contains(schema.field(*at).name())).collect()
    }

    fn has_typed_column(&self, name: &str) -> bool {
        matches!(&self.reader, Reader::Parquet(schema) | Reader::Arrow(schema) if schema.column_with_name(name).is_some())
    }

    fn read(&self, schema: &SchemaRef, emit: Emit) -> Result<()> {
        let folders = &self.file.folders;
        let own = folders.own(schema)?;
        let emit: Emit = &mut |batch, position| {
            let batch = batch.project(&self.kept_of(batch.schema_ref()))?;
            emit(folders.add_to(batch, schema)?, position)
        };
        on_file(&self.file.name, || match &self.reader {
            Reader::Parquet(_) => columnar::read_parquet(self.file.path(), emit),
            Reader::Arrow(_) => columnar::read_arrow(self.file.path(), emit),
            Reader::Csv(csv) => csv.read(&own, emit),
            Reader::Json(text) => {
                let excluded = self.excluded.iter().map(|name| Arc::new(Field::new(name, DataType::Utf8, true)));
                json::read(
                    text,
                    &Arc::new(Schema::new(Fields::from_iter(own.fields().iter().cloned().chain(excluded)))),
                    emit,
                )
            }
        })
    }
}

fn format_of(file: &find::Found, text: impl Fn() -> Result<text::TextFile>) -> Result<InputFormat> {
    let mut start = Vec::new();
    File::open(file.path())?.take(8).read_to_end(&mut start)?;
    let name = file.name.to_string_lossy().to_lowercase();
    Ok(match (start.as_slice(), name.trim_end_matches(".gz").rsplit('.').next().unwrap_or_default()) {
        (_, "csv" | "tsv") => InputFormat::Csv,
        (_, "json" | "jsonl" | "ndjson") => InputFormat::Jsonl,
        ([b'P', b'A', b'R', b'1', ..], _) | (_, "parquet") => InputFormat::Parquet,
        ([b'A', b'R', b'R', b'O', b'W', b'1', ..] | [0xff, 0xff, 0xff, 0xff, ..], _) => InputFormat::Arrow,
        (_, "arrow" | "arrows" | "feather" | "ipc") => InputFormat::Arrow,
        // A pipe has no name to go by.
        _ if file.copy.is_some() => match text()?.open()?.0.fill_buf()?.trim_ascii_start() {
            [b'{' | b'[', ..] => InputFormat::Jsonl,
            _ => InputFormat::Csv,
        },
        _ => bail!("its name and content do not show its format: set --input-format"),
    })
}

/// Names the file in an error. Arrow's and Parquet's readers panic on some damaged files.
fn on_file<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let done = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    done.unwrap_or_else(|_| bail!("the file is damaged")).with_context(|| format!("{path:?}"))
}

pub fn replaces_rows(run: &Run) -> bool {
    matches!(run.mode(), Mode::Overwrite | Mode::OverwritePartitions)
}

/// Files that have been checked, with the types that their text has.
pub struct Inputs {
    files: Vec<Input>,
    text_columns: Members,
    /// Those that only folders give.
    folder_columns: Members,
    /// From `--text-column`.
    kept_as_text: Vec<String>,
}

impl Inputs {
    /// Reads text files to their end, so that types come from all rows of all files.
    pub async fn inspect(paths: Vec<PathBuf>, options: InputOptions) -> Result<Self> {
        let all = move || {
            let mut files = Vec::new();
            let mut text_columns = Members::default();
            for file in find::files(&paths)? {
                files.push(on_file(&file.name.clone(), || Input::inspect(file, &options, &mut text_columns))?);
            }
            let mut folder_columns = Members::default();
            for input in &files {
                if let Some(name) = input.file.folders.names().find(|name| text_columns.has(name)) {
                    bail!(
                        "{:?} has the column {name:?} only in its folder's name, while other files hold it",
                        input.file.name
                    );
                }
                input.file.folders.widen(&mut folder_columns);
            }
            for name in &options.exclude_column {
                let is_known = text_columns.has(name) || files.iter().any(|file| file.has_typed_column(name));
                ensure!(is_known, "--exclude-column: no file holds a column {name:?}");
            }
            if !options.exclude_column.iter().any(|name| name == PANDAS_INDEX)
                && let Some(input) = files.iter().find(|file| file.has_typed_column(PANDAS_INDEX))
            {
                eprintln!(
                    "note: {:?} has pandas' index as a column; --exclude-column {PANDAS_INDEX} leaves it out",
                    input.file.name
                );
            }
            for name in &options.text_column {
                let columns = if folder_columns.has(name) { &mut folder_columns } else { &mut text_columns };
                ensure!(columns.has(name), "--text-column: no CSV or JSON file has a column {name:?}");
                columns.entry(name).widen(Shape::Text);
            }
            Ok(Self { files, text_columns, folder_columns, kept_as_text: options.text_column })
        };
        tokio::task::spawn_blocking(all).await?
    }

    /// As [`Self::inspect`], for a command that has no other input.
    pub async fn inspect_all(paths: Vec<PathBuf>, options: InputOptions) -> Result<Self> {
        let inputs = Self::inspect(paths, options.clone()).await?;
        options.warn_of_unused_flags(std::slice::from_ref(&inputs));
        Ok(inputs)
    }

    /// Refuses to put nothing in place of a table's rows, unless a file has columns to show that this is meant.
    pub fn check_may_replace_rows(&self) -> Result<()> {
        match self.files.first() {
            Some(first) if self.files.iter().all(|file| file.is_blank) => bail!(
                "{:?} has no rows and no columns, so it cannot replace a table's rows. To empty a table, use \
                 `lakerun table delete TABLE --filter true`",
                first.file.name
            ),
            _ => Ok(()),
        }
    }

    /// Refuses or warns of files that have no rows and no columns.
    pub fn check_for_run(&self, run: &Run) -> Result<()> {
        if replaces_rows(run) {
            self.check_may_replace_rows()?;
        }
        for blank in self.files.iter().filter(|file| file.is_blank) {
            eprintln!("warning: {:?} has no rows and no columns", blank.file.name);
        }
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).sum()
    }

    /// One for each file. Text that `table` holds in another type is sent as text, which the server reads exactly.
    pub fn sources(mut self, table: Option<&Schema>) -> Result<Vec<Source>> {
        let text = Arc::new(Schema::new(self.text_columns.fields(table.map(Schema::fields))));
        for field in text.fields().iter().filter(|it| self.kept_as_text.contains(it.name()) && !is_verbatim(it)) {
            no_effect(&format!("--text-column {}", field.name()), "the table's column has another type");
        }
        let mut csvs: Vec<_> = (self.files.iter_mut())
            .filter_map(
                |input| if let Reader::Csv(csv) = &mut input.reader { Some((&input.file.name, csv)) } else { None },
            )
            .collect();
        let date_orders: Vec<_> = csvs.iter().flat_map(|(_, csv)| csv.date_orders.clone()).collect();
        csvs.iter_mut().try_for_each(|(name, csv)| on_file(name, || csv.settle(&text, &date_orders)))?;
        let is_new = |name: &String| table.is_none_or(|table| table.column_with_name(name).is_none());
        for name in text.fields().iter().filter(|field| is_verbatim(field)).map(|field| field.name()) {
            let stray = csvs.iter().find_map(|(file, csv)| Some((file, csv.stray_value(name)?)));
            if let Some((file, Doubt { line, value })) =
                stray.filter(|_| is_new(name) && !self.kept_as_text.contains(name))
            {
                eprintln!(
                    "note: {file:?}: column {name:?} is text, since line {line} has {value:?} among its numbers; \
                     --null makes such a value null"
                );
            }
        }
        let from_folders = self.folder_columns.fields(table.map(Schema::fields));
        let source = |input: Input| {
            let own = match &input.reader {
                Reader::Parquet(schema) | Reader::Arrow(schema) => schema,
                Reader::Csv(_) | Reader::Json(_) => &text,
            };
            let own = Arc::new(own.project(&input.kept_of(own))?);
            Ok(Source {
                name: input.file.name.file_name().unwrap_or_default().to_string_lossy().into(),
                schema: input.file.folders.extend(&own, &from_folders),
                files: vec![Arc::new(input)],
            })
        };
        self.files.into_iter().map(source).collect()
    }
}

/// Rows of one schema, which can be read again from their start.
pub struct Source {
    pub name: String,
    pub schema: SchemaRef,
    files: Vec<Arc<Input>>,
}

impl Source {
    pub fn chain(sources: Vec<Self>) -> Result<Self> {
        let columns = |source: &Self| {
            source.schema.fields().iter().map(|f| (f.name().clone(), f.data_type().clone())).collect::<Vec<_>>()
        };
        let mut sources = sources.into_iter();
        sources.next().context("there is no file").and_then(|first| {
            sources.try_fold(first, |mut all, next| {
                ensure!(
                    columns(&all) == columns(&next),
                    "{:?} and {:?} have different columns, so each needs its own stream",
                    all.name,
                    next.name
                );
                all.schema = Arc::new(Schema::try_merge(
                    [&all, &next].map(|source| Schema::new(source.schema.fields().clone())),
                )?);
                all.files.extend(next.files);
                Ok(all)
            })
        })
    }

    /// The file that holds a row, and the row's place in it. The first row is 0.
    pub fn locate(&self, mut row: u64) -> Option<String> {
        for input in &self.files {
            let mut count = 0;
            let emit: Emit = &mut |batch, _| {
                count += batch.num_rows() as u64;
                Ok(())
            };
            input.read(&self.schema, emit).ok()?;
            let place = match &input.reader {
                _ if row >= count => {
                    row -= count;
                    continue;
                }
                Reader::Csv(csv) => format!("line {}", csv.line_of(row).ok()??),
                Reader::Json(text) => json::place_of(text, row).ok()?,
                _ => format!("row {}", row + 1),
            };
            return Some(format!("{:?}: {place}", input.file.name));
        }
        None
    }

    pub fn batches(&self, bar: ProgressBar) -> impl Stream<Item = Result<RecordBatch>> + use<> {
        let (send, mut receive) = mpsc::channel(1);
        let files = self.files.clone();
        let schema = self.schema.clone();
        std::thread::spawn(move || {
            let read = |input: &Arc<Input>| {
                let mut shown = 0;
                let emit: Emit = &mut |batch, position| {
                    bar.inc(position.saturating_sub(std::mem::replace(&mut shown, position)));
                    send.blocking_send(Ok(batch)).ok().context("the stream has ended")
                };
                input.read(&schema, emit)
            };
            if let Err(error) = files.iter().try_for_each(read) {
                let _ = send.blocking_send(Err(error));
            }
        });
        futures::stream::poll_fn(move |context| receive.poll_recv(context))
    }
}
