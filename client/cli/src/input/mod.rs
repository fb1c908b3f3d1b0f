//! The files that commands read.

mod columnar;
mod csv;
pub(crate) mod json;
pub(crate) mod shape;
mod text;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use futures::Stream;
use indicatif::ProgressBar;
use tokio::sync::mpsc;

use self::shape::Members;

/// About what one batch holds.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_ROWS: usize = 1 << 16;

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
    /// The encoding of text files, such as windows-1252 [default: UTF-8, or UTF-16 with a byte-order mark]
    #[arg(long, value_name = "NAME", value_parser = text::encoding)]
    encoding: Option<&'static encoding_rs::Encoding>,
    /// What separates CSV fields [default: the header's comma, semicolon, tab or bar]
    #[arg(long, value_name = "CHARACTER", value_parser = csv::delimiter)]
    delimiter: Option<u8>,
    /// Lines above a CSV file's header
    #[arg(long, value_name = "N", default_value_t = 0)]
    skip_lines: usize,
}

enum Reader {
    Parquet(SchemaRef),
    Arrow(SchemaRef),
    Csv(csv::Csv),
    Json(text::TextFile),
}

struct Input {
    path: PathBuf,
    bytes: u64,
    reader: Reader,
}

fn format_of(path: &Path) -> Result<InputFormat> {
    let mut start = Vec::new();
    File::open(path)?.take(8).read_to_end(&mut start)?;
    let name = path.to_string_lossy().to_lowercase();
    Ok(match (start.as_slice(), name.trim_end_matches(".gz").rsplit('.').next().unwrap_or_default()) {
        (_, "csv" | "tsv") => InputFormat::Csv,
        (_, "json" | "jsonl" | "ndjson") => InputFormat::Jsonl,
        ([b'P', b'A', b'R', b'1', ..], _) | (_, "parquet") => InputFormat::Parquet,
        ([b'A', b'R', b'R', b'O', b'W', b'1', ..] | [0xff, 0xff, 0xff, 0xff, ..], _) => InputFormat::Arrow,
        (_, "arrow" | "arrows" | "feather" | "ipc") => InputFormat::Arrow,
        _ => bail!("its name and content do not show its format: set --input-format"),
    })
}

/// Names the file in an error. Arrow's and Parquet's readers panic on some damaged files.
fn on_file<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let done = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    done.unwrap_or_else(|_| bail!("the file is damaged")).with_context(|| format!("{path:?}"))
}

/// Files that have been checked, with the types that their text has.
pub struct Inputs {
    files: Vec<Input>,
    text_columns: Members,
}

impl Inputs {
    /// Reads text files to their end, so that types come from all rows of all files.
    pub async fn inspect(paths: Vec<PathBuf>, options: InputOptions) -> Result<Self> {
        let mut text_columns = Members::default();
        let inspect = move |path: &Path, columns: &mut Members| {
            let about = path.metadata()?;
            ensure!(about.is_file(), "it is not a regular file");
            let text = text::TextFile { path: path.into(), encoding: options.encoding };
            let reader = match options.input_format.map_or_else(|| format_of(path), Ok)? {
                InputFormat::Parquet => Reader::Parquet(columnar::parquet_schema(path)?),
                InputFormat::Arrow => Reader::Arrow(columnar::arrow_schema(path)?),
                InputFormat::Csv => {
                    Reader::Csv(csv::Csv::inspect(text, options.delimiter, options.skip_lines, columns)?)
                }
                InputFormat::Jsonl => json::inspect(&text, columns).map(|()| Reader::Json(text))?,
            };
            Ok(Input { path: path.into(), bytes: about.len(), reader })
        };
        let all = move || {
            let files =
                paths.iter().map(|path| on_file(path, || inspect(path, &mut text_columns))).collect::<Result<_>>()?;
            Ok(Self { files, text_columns })
        };
        tokio::task::spawn_blocking(all).await?
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).sum()
    }

    /// One for each file. Text that `table` holds in another type is sent as text, which the server reads exactly.
    pub fn sources(self, table: Option<&Schema>) -> Vec<Source> {
        let text = Arc::new(Schema::new(self.text_columns.fields(table.map(Schema::fields))));
        let source = |input: Input| Source {
            name: input.path.file_name().unwrap_or_default().to_string_lossy().into(),
            schema: match &input.reader {
                Reader::Parquet(schema) | Reader::Arrow(schema) => schema.clone(),
                Reader::Csv(_) | Reader::Json(_) => text.clone(),
            },
            files: vec![Arc::new(input)],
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

    pub fn batches(&self, bar: ProgressBar) -> impl Stream<Item = Result<RecordBatch>> + use<> {
        let (send, mut receive) = mpsc::channel(1);
        let (files, schema) = (self.files.clone(), self.schema.clone());
        std::thread::spawn(move || {
            let read = |input: &Arc<Input>| {
                let mut shown = 0;
                let emit: Emit = &mut |batch, position| {
                    bar.inc(position.saturating_sub(std::mem::replace(&mut shown, position)));
                    send.blocking_send(Ok(batch)).ok().context("the stream has ended")
                };
                on_file(&input.path, || match &input.reader {
                    Reader::Parquet(_) => columnar::read_parquet(&input.path, emit),
                    Reader::Arrow(_) => columnar::read_arrow(&input.path, emit),
                    Reader::Csv(csv) => csv.read(&schema, emit),
                    Reader::Json(text) => json::read(text, &schema, emit),
                })
            };
            if let Err(error) = files.iter().try_for_each(read) {
                let _ = send.blocking_send(Err(error));
            }
        });
        futures::stream::poll_fn(move |context| receive.poll_recv(context))
    }
}
