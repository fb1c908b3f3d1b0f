//! Rows on standard output or in a file.

use std::io::{BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use arrow::array::{Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::json::writer::{LineDelimited, WriterBuilder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use futures::TryStreamExt;
use lakerun_client::Rows;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use crate::print::aligned;

/// Text is aligned over this many rows at a time.
const PAGE_ROWS: usize = 1000;
const ROW_GROUP_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OutputFormat {
    Text,
    Csv,
    Jsonl,
    Parquet,
    Arrow,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output options")]
pub struct OutputOptions {
    /// Write to this file, which appears only once it is complete [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// [default: by the file's extension, else jsonl with --json, else text]
    #[arg(long, value_name = "FORMAT")]
    output_format: Option<OutputFormat>,
    /// Stop after this many rows
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

type Out = BufWriter<Box<dyn Write + Send>>;

enum Writer {
    /// With the header and the rows that are not yet printed.
    Text(Out, Vec<Vec<String>>),
    Csv(Out),
    Jsonl(Out),
    Parquet(Box<ArrowWriter<Out>>),
    Arrow(Box<arrow::ipc::writer::StreamWriter<Out>>),
}

/// Hands over each row, with `None` for null.
fn each_row(batch: &RecordBatch, mut take: impl FnMut(Vec<Option<String>>) -> Result<()>) -> Result<()> {
    let options = FormatOptions::new().with_null("NULL");
    let column = |column| Ok((ArrayFormatter::try_new(column, &options)?, Array::logical_nulls(column)));
    let columns: Vec<_> = batch.columns().iter().map(|it| column(it.as_ref())).collect::<Result<_>>()?;
    (0..batch.num_rows()).try_for_each(|row| {
        let cells = columns.iter().map(|(text, nulls)| {
            nulls.as_ref().is_none_or(|it| it.is_valid(row)).then(|| text.value(row).try_to_string())
        });
        take(cells.map(Option::transpose).collect::<Result<_, _>>()?)
    })
}

/// Null is nothing and empty text is `""`. The CSV crate cannot tell the two apart.
fn csv_line(out: &mut Out, cells: Vec<Option<String>>) -> Result<()> {
    let quoted = |text: String| match text.is_empty() || text.contains([',', '"', '\r', '\n']) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text,
    };
    Ok(writeln!(
        out,
        "{}",
        cells.into_iter().map(|cell| cell.map(quoted).unwrap_or_default()).collect::<Vec<_>>().join(",")
    )?)
}

impl Writer {
    fn start(format: OutputFormat, mut out: Out, schema: SchemaRef) -> Result<Self> {
        let names = schema.fields().iter().map(|field| field.name().clone());
        Ok(match format {
            OutputFormat::Text => Self::Text(out, vec![names.collect()]),
            OutputFormat::Csv => csv_line(&mut out, names.map(Some).collect()).map(|()| Self::Csv(out))?,
            OutputFormat::Jsonl => Self::Jsonl(out),
            OutputFormat::Parquet => {
                let properties = WriterProperties::builder().set_compression(Compression::ZSTD(<_>::default()));
                let properties = properties.set_max_row_group_bytes(Some(ROW_GROUP_BYTES)).build();
                Self::Parquet(ArrowWriter::try_new(out, schema, Some(properties))?.into())
            }
            OutputFormat::Arrow => Self::Arrow(arrow::ipc::writer::StreamWriter::try_new(out, &schema)?.into()),
        })
    }

    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        match self {
            Self::Text(out, page) => each_row(batch, |cells| {
                if page.len() > PAGE_ROWS {
                    writeln!(out, "{}", aligned(page))?;
                    page.truncate(1);
                }
                page.push(cells.into_iter().map(|cell| cell.unwrap_or("NULL".into())).collect());
                Ok(())
            }),
            Self::Csv(out) => each_row(batch, |cells| csv_line(out, cells)),
            Self::Jsonl(out) => {
                Ok(WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(out).write(batch)?)
            }
            Self::Parquet(writer) => Ok(writer.write(batch)?),
            Self::Arrow(writer) => Ok(writer.write(batch)?),
        }
    }

    fn finish(self) -> Result<()> {
        let mut out = match self {
            Self::Text(mut out, page) => write!(out, "{}", aligned(&page)).map(|()| out)?,
            Self::Csv(out) | Self::Jsonl(out) => out,
            Self::Parquet(writer) => writer.into_inner()?,
            Self::Arrow(writer) => writer.into_inner()?,
        };
        Ok(out.flush()?)
    }
}

fn format_of(path: &Path) -> Option<OutputFormat> {
    Some(match path.extension()?.to_str()?.to_lowercase().as_str() {
        "txt" => OutputFormat::Text,
        "csv" => OutputFormat::Csv,
        "jsonl" | "ndjson" | "json" => OutputFormat::Jsonl,
        "parquet" => OutputFormat::Parquet,
        "arrow" | "arrows" => OutputFormat::Arrow,
        _ => return None,
    })
}

impl OutputOptions {
    /// The output is opened first, so that a statement does not run only to have nowhere to go.
    pub async fn write(self, json: bool, rows: impl Future<Output = Result<Rows>>) -> Result<()> {
        let format = match (self.output_format, &self.output) {
            (Some(format), _) => format,
            (None, Some(path)) => {
                format_of(path).with_context(|| format!("{path:?} does not show a format: set --output-format"))?
            }
            (None, None) => {
                if json {
                    OutputFormat::Jsonl
                } else {
                    OutputFormat::Text
                }
            }
        };
        let is_binary = matches!(format, OutputFormat::Parquet | OutputFormat::Arrow);
        ensure!(
            !is_binary || self.output.is_some() || !std::io::stdout().is_terminal(),
            "binary output needs --output or a pipe"
        );
        let open = |path: &PathBuf| {
            let folder = std::path::absolute(path)?.with_file_name("");
            ensure!(path.metadata().map_or(true, |it| it.is_file()), "it is not a regular file");
            Ok(tempfile::Builder::new()
                .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666))
                .tempfile_in(folder)?)
        };
        let draft = self
            .output
            .as_ref()
            .map(|path| open(path).with_context(|| format!("cannot write {path:?}")))
            .transpose()?;
        let out: Box<dyn Write + Send> = match &draft {
            Some(draft) => Box::new(draft.as_file().try_clone()?),
            None => Box::new(std::io::stdout()),
        };
        let Rows { schema, mut batches } = rows.await?;
        let (mut writer, mut left) =
            (Writer::start(format, BufWriter::new(out), schema)?, self.limit.unwrap_or(usize::MAX));
        while left > 0
            && let Some(batch) = batches.try_next().await?
        {
            let batch = batch.slice(0, batch.num_rows().min(left));
            left -= batch.num_rows();
            writer.write(&batch)?;
        }
        writer.finish()?;
        if let Some((draft, path)) = draft.zip(self.output) {
            draft.as_file().sync_all()?;
            draft.persist(path)?;
        }
        Ok(())
    }
}
